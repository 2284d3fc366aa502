#include "Program.h"

#include "Support/Json.h"

namespace fly {

Program::Operand::Operand(const json::Value &text)
    : slot(asInteger(field(text, "slot"))), isWhole(field(text, "whole") == true),
      sizes(asIntegers(field(text, "sizes"))), strides(asIntegers(field(text, "strides"))),
      offset(asInteger(field(text, "offset"))) {}

abi::Handle Program::Operand::view(const OwnedTensors &slots) const {
  abi::Handle result = nullptr;
  Torch::check(Torch::get().aoti_torch__reinterpret_tensor(
                   slots[slot], std::ssize(sizes), sizes.data(), strides.data(), offset, &result),
               "viewing a tensor");
  return result;
}

Program::Program(const json::Value &text) : fault(asString(field(text, "fault"))) {
  auto operands = [](const json::Value &list) {
    return std::vector<Operand>(asArray(list).begin(), asArray(list).end());
  };
  for (const json::Value &step : asArray(field(text, "steps"))) {
    StringRef description = asString(field(step, "description"));
    steps.push_back({&RegionRunner::get(description, Torch::get().gpuRuntime),
                     operands(field(step, "inputs")), asIntegers(field(step, "numbers"))});
  }
  outputs = operands(field(text, "outputs"));
}

void Program::run(OwnedTensors &slots, OwnedTensors &results) const {
  for (const Step &step : steps) {
    OwnedTensors views;
    auto inputs = llvm::map_to_vector<8>(step.inputs, [&](const Operand &input) {
      return input.isWhole ? slots[input.slot] : views.emplace_back(input.view(slots));
    });
    try {
      runRegion(*step.runner, inputs, step.numbers, slots);
    } catch (const std::out_of_range &error) {
      throw std::out_of_range(fault + ": " + error.what());
    }
  }
  for (const Operand &output : outputs)
    results.push_back(output.view(slots));
}

} // namespace fly
