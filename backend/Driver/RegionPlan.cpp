#include "Driver/RegionPlan.h"

#include "Driver/Description.h"
#include "Driver/Targets.h"
#include "Driver/Threads.h"
#include "Driver/Views.h"
#include "Import/Importer.h"
#include "Schedule/Blocking.h"

namespace fly {
namespace {

using runtime::Argument, runtime::Guard, runtime::View;
using Stride = Specialization::Stride;
using Formulas = std::vector<SizeFormula>;

/// Up to this many keys, a second launch costs more than the idle processors that it puts to work.
constexpr int64_t kMostKeysInOneLaunch = 2048;
constexpr int64_t kKeyParts[] = {2, 4, 8, 16, 32};

SizeFormula constant(int64_t value) { return SizeFormula::constant(value); }

runtime::Buffer bufferOf(const KernelInterface::Output &output) {
  const ShapeFormula &shape = output.shape;
  Formulas strides(shape.size());
  SizeFormula stride = constant(1);
  for (int64_t dim : llvm::reverse(output.order)) {
    strides[dim] = stride;
    stride = stride * SizeFormula::combine(SizeFormula::Kind::Max, shape[dim], constant(1));
  }
  return {&runtime::ScalarType::named(output.dtype->name), shape, strides};
}

std::vector<runtime::Buffer> buffersOf(const KernelInterface &kernel) {
  std::vector<runtime::Buffer> buffers;
  for (const KernelInterface::Output &output : kernel.outputs)
    if (!output.overwrites)
      buffers.push_back(bufferOf(output));
  return buffers;
}

std::vector<runtime::Buffer> buffersOf(const Cut::Step &step) {
  if (const auto *multiply = std::get_if<Cut::Multiply>(&step))
    return {bufferOf(multiply->result)};
  return buffersOf(std::get<Cut::Part>(step).interface);
}

SizeFormula countOf(ArrayRef<SizeFormula> shape) {
  return std::accumulate(shape.begin(), shape.end(), constant(1), std::multiplies());
}

SizeFormula storedElements(const KernelInterface &kernel) {
  SizeFormula count = constant(0);
  for (const KernelInterface::Output &output : kernel.outputs)
    count = count + countOf(output.shape);
  return count;
}

class Planner {
public:
  Planner(const KernelInterface &region, const Phases &phases, runtime::Integers sizes,
          std::vector<KernelRequest> &kernels)
      : phases(phases), sizes(sizes), kernels(kernels) {
    int64_t symbol = region.symbolCount;
    for (const KernelInterface::Input &input : region.inputs) {
      View &view = views.emplace_back(View{std::ssize(views)});
      alignments.push_back(SizeFormula::symbol(symbol++));
      for (const SizeFormula &size : input.shape) {
        requireEqual(SizeFormula::symbol(symbol++), size);
        view.sizes.push_back(size);
      }
      while (view.strides.size() < view.sizes.size())
        view.strides.push_back(SizeFormula::symbol(symbol++));
    }
  }

  void require(Guard guard) {
    if (!guard.value.isConstant() && !llvm::is_contained(plan.guards, guard))
      plan.guards.push_back(std::move(guard));
  }

  int64_t add(runtime::Buffer buffer) {
    views.push_back({std::ssize(views), buffer.sizes, buffer.strides});
    alignments.push_back(constant(runtime::kFullAlignment));
    plan.buffers.push_back(std::move(buffer));
    return views.back().buffer;
  }

  std::vector<int64_t> addOutputs(const KernelInterface &region) {
    std::vector<int64_t> outputs;
    llvm::transform(buffersOf(region), std::back_inserter(outputs),
                    [&](const runtime::Buffer &buffer) { return add(buffer); });
    return outputs;
  }

  /// Takes and gives buffers.
  std::vector<int64_t> launch(const Fused &source, const Specialization &specialization,
                              ArrayRef<size_t> inputs) {
    const KernelInterface &region = source.interface;
    std::vector<int64_t> outputs = addOutputs(region);
    std::vector<Argument> arguments, scalars;
    for (auto [input, buffer] : llvm::zip_equal(region.inputs, inputs)) {
      if (!input.isHostScalar)
        arguments.push_back({Argument::Kind::Address, static_cast<int64_t>(buffer)});
      else
        scalars.push_back({Argument::Kind::HostScalar, static_cast<int64_t>(buffer)});
    }
    for (int64_t output : outputs)
      arguments.push_back({Argument::Kind::Address, output});
    bool hasPhases = phases && region.product;
    for (int64_t buffer : hasPhases ? addWorkspace(*region.product) : SmallVector<int64_t>())
      arguments.push_back({Argument::Kind::Address, buffer});
    Formulas passed = guardSizes(region, specialization);
    for (auto [position, buffer] : llvm::enumerate(inputs))
      llvm::append_range(passed, guardLayout(specialization, position, buffer));
    for (const SizeFormula &size : passed)
      arguments.push_back({Argument::Kind::Size, 0, size});
    for (int64_t integer = 0; integer < region.integerCount; ++integer)
      arguments.push_back({Argument::Kind::Integer, integer});
    llvm::append_range(arguments, scalars);
    for (Phase phase : hasPhases ? phases.launches() : SmallVector<Phase>{Phase::Multiply}) {
      plan.steps.emplace_back(runtime::Launch{std::ssize(kernels), arguments});
      kernels.push_back({&source, specialization, hasPhases ? phases : Phases(), phase});
    }
    return outputs;
  }

  runtime::Plan plan;
  /// By buffer.
  std::vector<View> views;

private:
  SmallVector<int64_t> addWorkspace(const KernelInterface::Product &product) {
    SmallVector<int64_t> buffers;
    for (const Phases::Section &section : phases.sections) {
      SizeFormula panels = SizeFormula::combine(SizeFormula::Kind::FloorDivide,
                                                product.batch + constant(section.emptySlots),
                                                constant(section.panel));
      for (auto [dtype, forPanel, forColumn, besides] : section.workspace) {
        SizeFormula count =
            panels * constant(forPanel) + product.batch * constant(forColumn) + constant(besides);
        buffers.push_back(add({&runtime::ScalarType::named(dtype->name), {count}, {constant(1)}}));
      }
    }
    return buffers;
  }

  void requireEqual(const SizeFormula &left, const SizeFormula &right) {
    require({left - right, 0, 0});
  }

  void requireNarrow(const Specialization &specialization, const SizeFormula &count) {
    if (!specialization.wide)
      require({.value = count, .most = kNarrowLimit - 1});
  }

  /// Gives the symbols that are passed at launch.
  Formulas guardSizes(const KernelInterface &region, const Specialization &specialization) {
    Formulas passed;
    for (auto [position, fixed] : llvm::enumerate(specialization.symbols)) {
      SizeFormula symbol = SizeFormula::symbol(static_cast<int64_t>(position));
      require(fixed ? Guard{symbol, *fixed, *fixed} : Guard{symbol, 1});
      if (!fixed)
        requireNarrow(specialization, passed.emplace_back(symbol));
    }
    for (const ShapeFormula &shape : region.shapes) {
      for (const SizeFormula &size : shape) {
        int64_t value = size.evaluate(sizes);
        require(value > 1 ? Guard{size, 2} : Guard{size, value, value});
      }
      requireNarrow(specialization, countOf(shape));
    }
    return passed;
  }

  /// Gives the strides that are passed at launch.
  Formulas guardLayout(const Specialization &specialization, size_t input, size_t buffer) {
    const View &view = views[buffer];
    require({alignments[buffer], specialization.alignments[input]});
    Formulas passed;
    if (countOf(view.sizes).evaluate(sizes) == 0)
      return passed;
    SizeFormula span = constant(1);
    for (auto [known, size, stride] :
         llvm::zip_equal(specialization.strides[input], view.sizes, view.strides)) {
      if (size.evaluate(sizes) == 1)
        continue;
      span = span + (size - constant(1)) * stride;
      if (known.kind == Stride::Kind::Runtime) {
        SizeFormula unit = constant(known.value);
        passed.push_back(SizeFormula::combine(SizeFormula::Kind::FloorDivide, stride, unit));
        require({passed.back(), 1});
        requireEqual(stride, passed.back() * unit);
      } else if (known.kind == Stride::Kind::Spans) {
        requireEqual(stride, view.sizes[known.value] * view.strides[known.value]);
      } else {
        requireEqual(stride, constant(known.value));
      }
    }
    requireNarrow(specialization, span);
    return passed;
  }

  const Phases &phases;
  runtime::Integers sizes;
  std::vector<KernelRequest> &kernels;
  /// By buffer.
  Formulas alignments;
};

void planSteps(Planner &planner, const Division &division, ArrayRef<Specialization> parts) {
  size_t next = 0;
  for (const Cut::Step &step : division.cut.steps) {
    if (const auto *part = std::get_if<Cut::Part>(&step)) {
      planner.launch(division.parts[next], parts[next], part->inputs);
      ++next;
      continue;
    }
    int64_t result = planner.add(buffersOf(step).front());
    runtime::Product product = {{planner.views[result]}};
    for (size_t input : std::get<Cut::Multiply>(step).inputs)
      product.views.push_back(planner.views[input]);
    planner.plan.steps.emplace_back(product);
  }
  planner.plan.outputs.assign(division.cut.outputs.begin(), division.cut.outputs.end());
}

/// Larger batches share its kernels.
constexpr int64_t kLargestPhasedBatch = 2048, kLargestGroupedBatch = 16384;

bool mayHavePhases(const KernelInterface::Product &product, const Specialization &specialization,
                   const Machine &machine) {
  if (specialization.general || product.picksWeights)
    return !specialization.general && specialization.batch > 1;
  if (machine.matrixFeatures.empty())
    return false;
  return product.isNarrow ? prefersStoredActivations(specialization, machine)
                          : specialization.batch >= kLeastPanel && product.operands->isHalf();
}

bool needsWideIndices(const Phases::Section &section, int64_t batch) {
  return llvm::any_of(section.workspace, [&](const Phases::Buffer &each) {
    int64_t panels = (batch + section.emptySlots) / section.panel;
    return batch >= kLargestBatch ||
           panels * each.forPanel + batch * each.forColumn + each.besides >= kNarrowLimit;
  });
}

/// With them, `specialization` may get a smaller batch.
Phases phasesOf(Fused &fused, Specialization &specialization, StringRef chip,
                const Machine &machine) {
  const KernelInterface::Product &product = *fused.interface.product;
  if (!mayHavePhases(product, specialization, machine))
    return {};
  Specialization capped = specialization;
  capped.batch =
      std::min(capped.batch, product.picksWeights ? kLargestGroupedBatch : kLargestPhasedBatch);
  Phases phases = fused.phases.get({chip.str(), capped}, [&] {
    Phases chosen;
    onCompilerThread([&] {
      Compilation compilation;
      chosen = choosePhases(kernelOf(*importRequest(compilation, {&fused, capped})), machine,
                            prefersUnfused(product, capped, machine));
    });
    return chosen;
  });
  // A workspace must not be what makes a kernel's indices wide.
  if (llvm::any_of(phases.sections, [&](const Phases::Section &each) {
        return needsWideIndices(each, specialization.batch);
      }))
    return {};
  if (phases)
    specialization = capped;
  return phases;
}

Division *chooseForProduct(KnownRegion &known, Choice &choice, StringRef chip,
                           const Machine &machine) {
  bool isLarge = prefersUnfused(*known.whole.interface.product, *choice.whole, machine);
  if (known.afterActivations && prefersStoredActivations(*choice.whole, machine))
    return isLarge ? &*known.unfused : &*known.afterActivations;
  choice.phases = phasesOf(known.whole, *choice.whole, chip, machine);
  return isLarge && !choice.phases ? &*known.unfused : nullptr;
}

/// The fewest parts that fill most of the chip, or else the most. Null if the groups do.
Division *partsForLongAttention(KnownRegion &known, int64_t groups, const Machine &machine) {
  Division *division = nullptr;
  int64_t blocks = groups;
  for (auto &[parts, each] : known.byParts) {
    if (2 * blocks > machine.processors)
      break;
    division = &each;
    blocks = groups * parts;
  }
  return division;
}

using Specialize = function_ref<Specialization(Fused &, ArrayRef<TensorView>)>;

void divide(Choice &choice, Division &division, const runtime::Example &call,
            Specialize specialize) {
  choice.division = &division;
  SmallVector<TensorView> views = viewsOf(call.inputs);
  std::deque<std::vector<int64_t>> layouts;
  for (const Cut::Step &step : division.cut.steps) {
    if (const auto *part = std::get_if<Cut::Part>(&step)) {
      auto inputs = llvm::map_to_vector(part->inputs, [&](size_t input) { return views[input]; });
      choice.parts.push_back(specialize(division.parts[choice.parts.size()], inputs));
    }
    for (const runtime::Buffer &buffer : buffersOf(step))
      views.push_back({nullptr, &DType::named(buffer.type->name),
                       layouts.emplace_back(evaluate(buffer.sizes, call.sizes)),
                       layouts.emplace_back(evaluate(buffer.strides, call.sizes))});
  }
}

Division *chooseForAttention(KnownRegion &known, Choice &choice, const Machine &machine,
                             runtime::Integers sizes) {
  const KernelInterface::Attention &attention = *known.whole.interface.attention;
  if (!hasSchedule(attention, machine))
    return &*known.aroundScores;
  Division *parts = partsForLongAttention(known, choice.batch, machine);
  if (parts)
    choice.isLong = attention.keys.evaluate(sizes) > kMostKeysInOneLaunch;
  return choice.isLong == true ? parts : nullptr;
}

} // namespace

Division::Division(Cut cut) : cut(std::move(cut)) {
  for (const Cut::Step &step : this->cut.steps)
    if (const auto *part = std::get_if<Cut::Part>(&step))
      parts.emplace_back(part->description, part->interface);
}

KnownRegion::KnownRegion(StringRef description, graph::KernelOp kernel)
    : whole(description.str(), KernelInterface(kernel)) {
  if (whole.interface.attention && (*kernel.getOps<graph::AttentionOp>().begin()).getParts() == 1) {
    aroundScores.emplace(Cut::aroundScores(kernel));
    for (int64_t parts : kKeyParts)
      byParts.try_emplace(parts, Cut::keysInParts(kernel, parts));
  }
  if (!whole.interface.product)
    return;
  unfused.emplace(Cut::aroundProducts(kernel));
  if (std::optional<Cut> cut = Cut::afterActivations(kernel))
    afterActivations.emplace(std::move(*cut));
}

Choice choose(KnownRegion &known, StringRef chip, const runtime::Example &call, bool remembers) {
  const KernelInterface &whole = known.whole.interface;
  Choice choice;
  auto specialize = [&](Fused &fused, ArrayRef<TensorView> inputs) {
    // Once a product's sizes have changed too often, so have those of its parts.
    bool general = call.general || (choice.whole && choice.whole->general);
    if (!remembers || general)
      return fused.specializer.specialize(inputs, call.sizes, general);
    auto lock = runtime::lockTables();
    return fused.specializer.specialize(inputs, call.sizes);
  };
  if (llvm::all_of(whole.outputs, [&](const KernelInterface::Output &output) {
        return llvm::is_contained(evaluate(output.shape, call.sizes), 0);
      }))
    return choice;
  choice.whole = specialize(known.whole, viewsOf(call.inputs));
  choice.batch = choice.whole->batch;
  if (!whole.product && !known.aroundScores)
    return choice;
  Machine machine = createTarget(chip)->machine;
  Division *division = whole.product ? chooseForProduct(known, choice, chip, machine)
                                     : chooseForAttention(known, choice, machine, call.sizes);
  // A CPU has registers for no more columns, so all larger batches share a kernel.
  constexpr int64_t kMostCpuColumns = 8, kMostNarrowColumns = 32;
  if (!machine.isGpu())
    choice.whole->batch =
        std::min(choice.batch,
                 whole.product && whole.product->isNarrow ? kMostNarrowColumns : kMostCpuColumns);
  if (division)
    divide(choice, *division, call, specialize);
  if (division && division->parts.back().interface.product)
    choice.phases = phasesOf(division->parts.back(), choice.parts.back(), chip, machine);
  return choice;
}

std::optional<Choice> forOtherLengths(KnownRegion &known, StringRef chip,
                                      const runtime::Example &call, const Choice &choice) {
  if (!choice.isLong || known.whole.interface.attention->keys.isConstant())
    return std::nullopt;
  Choice other = {.whole = choice.whole,
                  .batch = choice.batch,
                  .isLong = !*choice.isLong,
                  .parts = {},
                  .phases = {}};
  if (*other.isLong)
    divide(other, *partsForLongAttention(known, choice.batch, createTarget(chip)->machine), call,
           [&](Fused &fused, ArrayRef<TensorView> inputs) {
             return fused.specializer.specialize(inputs, call.sizes, choice.whole->general);
           });
  return other;
}

OwningOpRef<ModuleOp> importRequest(Compilation &compilation, const KernelRequest &request) {
  OwningOpRef<ModuleOp> module = importKernel(
      *parseDescription(compilation.context, request.source->description), request.specialization);
  compilation.verify(*module, "import");
  compilation.run(*module, buildKernelPipeline);
  if (request.phases)
    assignPhase(kernelOf(*module), request.phases, request.phase);
  return module;
}

runtime::Plan planFor(const KnownRegion &known, const Choice &choice, runtime::Integers sizes,
                      std::vector<KernelRequest> &kernels) {
  const KernelInterface &region = known.whole.interface;
  Planner planner(region, choice.phases, sizes, kernels);
  if (!choice.whole) {
    planner.require({storedElements(region), 0, 0});
    planner.plan.outputs = planner.addOutputs(region);
    return planner.plan;
  }
  if (choice.isLong)
    planner.require(*choice.isLong ? Guard{region.attention->keys, kMostKeysInOneLaunch + 1}
                                   : Guard{region.attention->keys, 0, kMostKeysInOneLaunch});
  if (region.product || region.attention) {
    int64_t batch = choice.batch;
    Guard served = {region.product ? region.product->batch : region.attention->groups,
                    batch / 2 + 1};
    if (!choice.leavesProducts(known) && batch < kLargestBatch)
      served.most = batch;
    planner.require(served);
  }
  if (choice.division)
    planSteps(planner, *choice.division, choice.parts);
  else
    planner.plan.outputs = planner.launch(known.whole, *choice.whole,
                                          llvm::to_vector(llvm::seq(region.inputs.size())));
  return planner.plan;
}

} // namespace fly
