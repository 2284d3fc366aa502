#include "Runtime/Runner.h"

#include "Runtime/Error.h"

#include <algorithm>
#include <cstring>
#include <memory_resource>
#include <utility>

namespace fly::runtime {
namespace {

size_t countSymbols(std::span<const Tensor> inputs, Integers sizes) {
  size_t count = sizes.size();
  for (const Tensor &input : inputs)
    count += 1 + 2 * input.sizes.size();
  return count;
}

/// Gives their end.
int64_t *writeSymbols(int64_t *next, std::span<const Tensor> inputs, Integers sizes) {
  next = append(next, sizes);
  for (const Tensor &input : inputs) {
    *next++ = alignmentOf(input.data);
    next = append(append(next, input.sizes), input.strides);
  }
  return next;
}

void checkInputs(const Executable &executable, std::span<const Tensor> inputs) {
  if (inputs.size() != executable.inputs.size())
    refuse("the kernel takes ", executable.inputs.size(), " tensors, but got ", inputs.size());
  for (size_t position = 0; position < inputs.size(); ++position) {
    const Input &expected = executable.inputs[position];
    const Tensor &input = inputs[position];
    if (input.type != expected.type || std::ssize(input.sizes) != expected.rank)
      refuse("input ", position, " should be ", expected.type->name, " in ", expected.rank,
             " dimensions, but is ", describe(*input.type, input.sizes));
  }
}

/// From the first element to the end of the last.
int64_t bytesSpanned(const ScalarType &type, Integers sizes, Integers strides) {
  int64_t last = 0;
  for (size_t axis = 0; axis < sizes.size(); ++axis)
    last += std::max<int64_t>(sizes[axis] - 1, 0) * strides[axis];
  return (last + 1) * type.bytes;
}

const Plan &choosePlan(const Executable &executable, std::span<const Tensor> inputs,
                       Integers symbols) {
  auto holds = [&](const Guard &guard) {
    int64_t value = guard.value.evaluate(symbols);
    return guard.least <= value && value <= guard.most;
  };
  for (const Plan &plan : executable.plans)
    if (std::ranges::all_of(plan.guards, holds))
      return plan;
  std::string given;
  for (const Tensor &input : inputs)
    given += (given.empty() ? "" : ", ") + describe(*input.type, input.sizes);
  throw NoPlan("no kernel was compiled for the sizes or strides of these inputs: " + given);
}

} // namespace

std::vector<int64_t> symbolsOf(std::span<const Tensor> inputs, Integers sizes) {
  std::vector<int64_t> symbols(countSymbols(inputs, sizes));
  writeSymbols(symbols.data(), inputs, sizes);
  return symbols;
}

/// A plan with its formulas worked out and its kernels loaded: all of a call but its addresses.
struct Runner::BoundPlan {
  struct Allocation {
    size_t buffer;
    const ScalarType *type;
    std::vector<int64_t> sizes, strides;
    bool isFirstResult;
  };

  struct BoundArgument {
    Argument::Kind kind;
    int64_t position, value;
  };

  struct Action {
    std::vector<Allocation> before;
    const Launcher *launcher = nullptr;
    int64_t work = 0;
    std::vector<BoundArgument> arguments;
    std::vector<Window> product;
    std::vector<size_t> freedAfter;
  };

  BoundPlan(const Executable &executable, const Plan &plan, std::span<const Tensor> tensors,
            Integers symbols, Device &device)
      : inputs(executable.inputs), fault(executable.fault), outputs(plan.outputs) {
    for (const Tensor &each : tensors)
      bufferBytes.push_back(bytesSpanned(*each.type, each.sizes, each.strides));
    for (const Buffer &each : plan.buffers)
      bufferBytes.push_back(
          bytesSpanned(*each.type, evaluate(each.sizes, symbols), evaluate(each.strides, symbols)));
    // The last action only allocates the outputs that no step writes.
    actions.resize(plan.steps.size() + 1);
    std::map<size_t, Action *> lastUses;
    auto use = [&](size_t buffer, Action &action) {
      if (buffer < inputs.size() || !lastUses.insert_or_assign(buffer, &action).second)
        return;
      const Buffer &wanted = plan.buffers.at(buffer - inputs.size());
      action.before.push_back({buffer, wanted.type, evaluate(wanted.sizes, symbols),
                               evaluate(wanted.strides, symbols),
                               !outputs.empty() && std::cmp_equal(outputs.front(), buffer)});
    };
    for (size_t position = 0; position < plan.steps.size(); ++position) {
      Action &action = actions[position];
      if (const auto *launch = std::get_if<Launch>(&plan.steps[position]))
        bindLaunch(action, *launch, executable.kernels.at(launch->kernel), symbols, device);
      else
        for (const View &view : std::get<Product>(plan.steps[position]).views)
          action.product.push_back({view.buffer, evaluate(view.sizes, symbols),
                                    evaluate(view.strides, symbols),
                                    view.offset.evaluate(symbols)});
      for (const BoundArgument &argument : action.arguments)
        if (argument.kind == Argument::Kind::Address)
          use(argument.position, action);
      for (const Window &window : action.product)
        use(window.buffer, action);
    }
    for (int64_t output : outputs)
      use(output, actions.back());
    for (auto [buffer, action] : lastUses)
      if (action != &actions.back())
        action->freedAfter.push_back(buffer);
  }

  static void bindLaunch(Action &action, const Launch &launch, const KernelBinary &kernel,
                         Integers symbols, Device &device) {
    std::vector<int64_t> sizes;
    for (const Argument &argument : launch.arguments) {
      int64_t value = argument.value.evaluate(symbols);
      action.arguments.push_back({argument.kind, argument.position, value});
      if (argument.kind == Argument::Kind::Size)
        sizes.push_back(value);
    }
    action.work = kernel.work.evaluate(sizes);
    action.launcher = &device.launcher(kernel);
  }

  void run(std::span<const Tensor> tensors, Integers integers, Framework &framework,
           std::pmr::memory_resource &memory) const {
    std::pmr::vector<void *> addresses(bufferBytes.size(), &memory);
    for (size_t position = 0; position < inputs.size(); ++position) {
      framework.checkPlace(position, inputs[position].isHostScalar);
      addresses[position] = tensors[position].data;
    }
    auto valueOf = [&](const BoundArgument &argument) -> int64_t {
      int64_t bits = 0;
      switch (argument.kind) {
      case Argument::Kind::Address:
        return reinterpret_cast<intptr_t>(addresses[argument.position]) + argument.value;
      case Argument::Kind::Integer:
        return integers[argument.position];
      case Argument::Kind::HostScalar:
        std::memcpy(&bits, addresses[argument.position], inputs[argument.position].type->bytes);
        return bits;
      default:
        return argument.value;
      }
    };
    auto extentOf = [&](const BoundArgument &argument) -> Extent {
      if (argument.kind != Argument::Kind::Address)
        return {};
      auto begin = reinterpret_cast<intptr_t>(addresses[argument.position]);
      return {begin, begin + bufferBytes[argument.position]};
    };
    std::pmr::vector<int64_t> arguments(&memory);
    std::pmr::vector<Extent> extents(&memory);
    for (const Action &action : actions) {
      for (const auto &[buffer, type, sizes, strides, isFirstResult] : action.before) {
        addresses[buffer] = framework.allocate(buffer, *type, sizes, strides, isFirstResult);
        if (alignmentOf(addresses[buffer]) < kFullAlignment)
          refuse("the allocator gave memory that is not aligned to 16 bytes");
      }
      if (action.work > 0) {
        arguments.resize(action.arguments.size());
        std::ranges::transform(action.arguments, arguments.begin(), valueOf);
        extents.resize(action.arguments.size());
        std::ranges::transform(action.arguments, extents.begin(), extentOf);
        (*action.launcher)(arguments, extents, action.work, framework.queue());
      } else if (!action.product.empty()) {
        framework.multiply(action.product);
      }
      for (size_t buffer : action.freedAfter)
        framework.release(buffer);
    }
    for (int64_t output : outputs)
      framework.yield(output);
  }

  std::vector<Input> inputs;
  std::string fault;
  std::vector<int64_t> outputs;
  std::vector<int64_t> bufferBytes;
  std::vector<Action> actions;
};

Runner::Runner(Executable executable, Device &device)
    : Runner(nullptr, executable.sizeCount, executable.integerCount, device) {
  device.checkRuns(executable.chip);
  source = [only = std::make_shared<const Executable>(std::move(executable))](auto, auto) {
    return only;
  };
}

void Runner::run(std::span<const Tensor> inputs, Integers numbers, Framework &framework) {
  if (std::ssize(numbers) != sizeCount + integerCount)
    refuse("the kernel takes ", sizeCount + integerCount, " integers, but got ", numbers.size());
  Integers sizes = numbers.first(sizeCount);

  // A warm call stays off the heap.
  std::array<int64_t, 384> room;
  std::pmr::monotonic_buffer_resource memory(room.data(), sizeof(room));
  std::pmr::vector<int64_t> facts(countSymbols(inputs, sizes) + 2 * inputs.size() + 1, &memory);
  int64_t *next = writeSymbols(facts.data(), inputs, sizes);
  for (const Tensor &input : inputs) {
    *next++ = reinterpret_cast<intptr_t>(input.type);
    *next++ = std::ssize(input.sizes);
  }
  *next = std::ssize(inputs);

  std::shared_ptr<const BoundPlan> plan = plans.get(facts, [&] {
    std::shared_ptr<const Executable> executable = source(inputs, sizes);
    checkInputs(*executable, inputs);
    std::vector<int64_t> symbols = symbolsOf(inputs, sizes);
    return BoundPlan(*executable, choosePlan(*executable, inputs, symbols), inputs, symbols,
                     device);
  });
  try {
    plan->run(inputs, numbers.subspan(sizeCount), framework, memory);
  } catch (const std::out_of_range &error) {
    if (plan->fault.empty())
      throw;
    throw std::out_of_range(plan->fault + ": " + error.what());
  }
}

} // namespace fly::runtime
