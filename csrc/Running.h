// Running a region on torch's tensors.
#pragma once

#include "Driver/RegionRunner.h"
#include "Torch.h"

namespace fly {

/// Handles that are deleted with this, unless they have been popped.
class OwnedTensors : public SmallVector<abi::Handle, 8> {
public:
  OwnedTensors() = default;
  OwnedTensors(const OwnedTensors &) = delete;
  OwnedTensors &operator=(const OwnedTensors &) = delete;
  ~OwnedTensors() {
    for (abi::Handle tensor : *this)
      torch.aoti_torch_delete_tensor_object(tensor);
  }

  /// Gives them all to a list for the dispatcher.
  abi::StackValue releaseAsList();

private:
  const Torch &torch = Torch::get();
};

/// Allocates the outputs at the end of `results`, and launches on torch's stream or threads.
void runRegion(RegionRunner &runner, ArrayRef<abi::Handle> inputs, ArrayRef<int64_t> numbers,
               OwnedTensors &results);

} // namespace fly
