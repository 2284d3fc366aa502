// Running executables on torch's tensors.
#pragma once

#include "Runtime/Runner.h"
#include "ops/Torch.h"

#include <memory_resource>

namespace fly {

/// Room on the stack for the lists of one call.
class CallMemory : public std::pmr::monotonic_buffer_resource {
public:
  CallMemory() : monotonic_buffer_resource(room, sizeof(room)) {}

private:
  std::byte room[3072];
};

/// Tensors, and the part of each that a call reads. A view of torch's own would cost more.
struct Inputs {
  Inputs(CallMemory &memory, size_t count);

  void add(const Tensor &owner, const runtime::Tensor &layout) {
    owners.push_back(&owner);
    layouts.push_back(layout);
  }

  std::pmr::vector<const Tensor *> owners;
  std::pmr::vector<runtime::Tensor> layouts;
};

/// Allocates through torch, and launches on its current stream or its threads. With `asViewed`,
/// gives only that view of the first result.
std::vector<Tensor> run(runtime::Runner &runner, const Inputs &inputs, runtime::Integers numbers,
                        const Program::Operand *asViewed = nullptr);
std::vector<Tensor> run(runtime::Runner &runner, std::span<const Tensor> inputs,
                        runtime::Integers numbers);

/// It compiles what its calls need. Only the first use of a description reads more than its digest.
runtime::Runner &runnerOf(std::string_view description);

} // namespace fly
