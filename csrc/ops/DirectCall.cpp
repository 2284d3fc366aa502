#include "ops/DirectCall.h"

namespace fly {
namespace {

struct ReadyProgram {
  Program program;
  /// By step.
  std::vector<runtime::Runner *> runners;
};

auto &programs = runtime::lasting<runtime::RecentMap<ReadyProgram, 4096>>();

ReadyProgram prepare(Program program) {
  std::vector<runtime::Runner *> runners;
  for (Program::Step &step : program.steps)
    runners.push_back(&runnerOf(std::exchange(step.description, {})));
  return {std::move(program), std::move(runners)};
}

} // namespace

DirectCall::DirectCall() {
  facts.reserve(96);
  slots.reserve(8);
}

void DirectCall::note(std::string_view text) {
  note(std::ssize(text));
  size_t start = facts.size();
  facts.resize(start + text.size() / sizeof(int64_t) + 1);
  std::memcpy(&facts[start], text.data(), text.size());
}

void DirectCall::note(const Tensor &tensor) {
  runtime::Tensor layout = layoutOf(tensor);
  Place place = Place::of(tensor);
  for (int64_t fact : {reinterpret_cast<int64_t>(layout.type), int64_t(place.type),
                       int64_t(place.index), std::ssize(layout.sizes)})
    facts.push_back(fact);
  facts.insert(facts.end(), layout.sizes.begin(), layout.sizes.end());
  facts.insert(facts.end(), layout.strides.begin(), layout.strides.end());
  slots.push_back(tensor);
}

TensorArgument DirectCall::describe(const Tensor &tensor) {
  auto [data, type, sizes, strides] = layoutOf(tensor);
  return {type,
          Place::of(tensor).name(),
          {sizes.begin(), sizes.end()},
          {strides.begin(), strides.end()}};
}

DirectArgument DirectCall::describe(const std::vector<Tensor> &tensors) {
  std::vector<TensorArgument> described;
  described.reserve(tensors.size());
  for (const Tensor &tensor : tensors)
    described.push_back(describe(tensor));
  return described;
}

Program DirectCall::plan(std::string_view op, const std::vector<DirectArgument> &arguments) {
  if (!interpreter())
    runtime::refuse("fly::", op,
                    " traces its format in Python: import fly_torch, or run a package "
                    "from fly_torch.compile_and_package");
  return interpreter()->plan(op, arguments);
}

std::vector<Tensor> DirectCall::run(const std::function<Program()> &write) {
  std::shared_ptr<const ReadyProgram> ready = programs.get(facts, [&] { return prepare(write()); });
  const Program &program = ready->program;
  // A result is never the tensor of an argument.
  auto tensorsOf = [&](const std::vector<Program::Operand> &operands, int64_t firstUsable) {
    std::vector<Tensor> tensors;
    tensors.reserve(operands.size());
    for (const auto &[slot, isWhole, sizes, strides, offset] : operands)
      tensors.push_back(isWhole && slot >= firstUsable
                            ? slots.at(slot)
                            : viewOf(slots.at(slot), sizes, strides, offset));
    return tensors;
  };
  int64_t argumentCount = std::ssize(slots);
  for (size_t position = 0; position < program.steps.size(); ++position) {
    const Program::Step &step = program.steps[position];
    std::vector<Tensor> inputs = tensorsOf(step.inputs, 0);
    try {
      for (Tensor &output : fly::run(*ready->runners[position], inputs, step.numbers))
        slots.push_back(std::move(output));
    } catch (const std::out_of_range &error) {
      throw std::out_of_range(program.fault + ": " + error.what());
    }
  }
  return tensorsOf(program.outputs, argumentCount);
}

} // namespace fly
