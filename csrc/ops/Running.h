// Running executables on torch's tensors.
#pragma once

#include "Runtime/Runner.h"
#include "ops/Torch.h"

namespace fly {

/// Allocates through torch, and launches on its current stream or its threads.
std::vector<Tensor> run(runtime::Runner &runner, std::span<const Tensor> inputs,
                        runtime::Integers numbers);

/// It compiles what its calls need. Only the first use of a description reads more than its digest.
runtime::Runner &runnerOf(std::string_view description);

} // namespace fly
