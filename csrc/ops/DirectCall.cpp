#include "ops/DirectCall.h"

#include <list>

namespace fly {
namespace {

struct ReadyProgram {
  Program program;
  /// By step.
  std::vector<runtime::Runner *> runners;
};

auto &programs = runtime::lasting<runtime::RecentMap<ReadyProgram, 512>>();

ReadyProgram prepare(Program program) {
  std::vector<runtime::Runner *> runners;
  runners.reserve(program.steps.size());
  for (Program::Step &step : program.steps)
    runners.push_back(&runnerOf(std::exchange(step.description, {})));
  return {std::move(program), std::move(runners)};
}

} // namespace

DirectCall::DirectCall() : facts(&memory), slots(memory, 8) { facts.reserve(96); }

void DirectCall::note(std::string_view text) {
  note(std::ssize(text));
  size_t start = facts.size();
  facts.resize(start + text.size() / sizeof(int64_t) + 1);
  std::memcpy(&facts[start], text.data(), text.size());
}

void DirectCall::note(const Tensor &tensor) {
  runtime::Tensor layout = layoutOf(tensor);
  auto [type, index] = Place::of(tensor);
  size_t start = facts.size();
  facts.resize(start + 4 + 2 * layout.sizes.size());
  int64_t head[] = {reinterpret_cast<int64_t>(layout.type), type, index, std::ssize(layout.sizes)};
  runtime::append(runtime::append(runtime::append(&facts[start], head), layout.sizes),
                  layout.strides);
  slots.add(tensor, layout);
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

std::optional<std::vector<Tensor>> DirectCall::run(const std::function<Program()> &write) {
  std::shared_ptr<const ReadyProgram> ready = programs.get(facts, [&] { return prepare(write()); });
  const Program &program = ready->program;
  if (program.isPlain)
    return std::nullopt;
  int64_t argumentCount = std::ssize(slots.owners);
  // Its elements stay in place as it grows.
  std::pmr::list<Tensor> made(&memory);
  for (size_t position = 0; position < program.steps.size(); ++position) {
    const Program::Step &step = program.steps[position];
    Inputs inputs(memory, step.inputs.size());
    for (const auto &[slot, isWhole, sizes, strides, offset] : step.inputs) {
      const runtime::Tensor &whole = slots.layouts.at(slot);
      void *data =
          whole.data ? static_cast<char *>(whole.data) + offset * whole.type->bytes : nullptr;
      inputs.add(*slots.owners[slot], {data, whole.type, sizes, strides});
    }
    try {
      if (program.outputs.size() == 1 && position + 1 == program.steps.size() &&
          program.outputs.front().slot == std::ssize(slots.owners))
        return fly::run(*ready->runners[position], inputs, step.numbers, &program.outputs.front());
      for (Tensor &output : fly::run(*ready->runners[position], inputs, step.numbers)) {
        made.push_back(std::move(output));
        slots.add(made.back(), layoutOf(made.back()));
      }
    } catch (const std::out_of_range &error) {
      throw std::out_of_range(program.fault + ": " + error.what());
    }
  }
  std::vector<Tensor> results;
  results.reserve(program.outputs.size());
  for (const auto &[slot, isWhole, sizes, strides, offset] : program.outputs) {
    const Tensor &owner = *slots.owners.at(slot);
    // A result is never the tensor of an argument.
    results.push_back(isWhole && slot >= argumentCount ? owner
                                                       : viewOf(owner, sizes, strides, offset));
  }
  return results;
}

} // namespace fly
