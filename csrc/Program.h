// What one call of a direct op comes to, once its format and layouts are known: a few kernels, and
// views between them. python/fly_torch/_ops/planner.py writes it.
#pragma once

#include "Running.h"

namespace fly {

class Program {
public:
  explicit Program(const json::Value &text);

  /// `slots` has the call's tensors, and each kernel adds its outputs.
  void run(OwnedTensors &slots, OwnedTensors &results) const;

private:
  struct Operand {
    explicit Operand(const json::Value &text);
    /// A new handle.
    abi::Handle view(const OwnedTensors &slots) const;

    int64_t slot;
    /// Whether it is the slot's own tensor, and needs no view.
    bool isWhole;
    SmallVector<int64_t> sizes, strides;
    int64_t offset;
  };

  struct Step {
    RegionRunner *runner;
    std::vector<Operand> inputs;
    SmallVector<int64_t> numbers;
  };

  std::vector<Step> steps;
  std::vector<Operand> outputs;
  /// What an index out of range means to the caller.
  std::string fault;
};

} // namespace fly
