#include "Driver/RegionPlan.h"

#include "Driver/Targets.h"
#include "Driver/Views.h"

namespace fly {
namespace {

using runtime::Argument, runtime::Guard, runtime::View;
using Stride = Specialization::Stride;
using Formulas = std::vector<SizeFormula>;

SizeFormula constant(int64_t value) { return SizeFormula::constant(value); }

runtime::Buffer bufferOf(const RegionNode &node, ArrayRef<int64_t> order) {
  Formulas strides(order.size());
  SizeFormula stride = constant(1);
  for (int64_t dim : llvm::reverse(order)) {
    strides[dim] = stride;
    stride = stride * SizeFormula::combine(SizeFormula::Kind::Max, node.shape[dim], constant(1));
  }
  return {&runtime::ScalarType::named(node.dtype->name),
          {node.shape.begin(), node.shape.end()},
          strides};
}

runtime::Buffer productBuffer(const RegionGraph &region) {
  return bufferOf(*region.product(), region.outputs.front().order);
}

SizeFormula countOf(ArrayRef<SizeFormula> shape) {
  return std::accumulate(shape.begin(), shape.end(), constant(1), std::multiplies());
}

class Planner {
public:
  Planner(const RegionGraph &region, runtime::Integers sizes, std::vector<KernelRequest> &kernels)
      : sizes(sizes), kernels(kernels) {
    int64_t symbol = region.symbolCount;
    for (int64_t node : region.inputs) {
      View &view = views.emplace_back(View{std::ssize(views)});
      alignments.push_back(SizeFormula::symbol(symbol++));
      for (const SizeFormula &size : region.nodes[node].shape) {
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

  std::vector<int64_t> addOutputs(const RegionGraph &region) {
    std::vector<int64_t> outputs;
    for (const RegionOutput &output : region.outputs)
      outputs.push_back(add(bufferOf(region.nodes[output.node], output.order)));
    return outputs;
  }

  /// Takes and gives buffers.
  std::vector<int64_t> launch(const RegionGraph &region, const Specialization &specialization,
                              ArrayRef<size_t> inputs) {
    std::vector<int64_t> outputs = addOutputs(region);
    std::vector<Argument> arguments, scalars;
    for (auto [node, buffer] : llvm::zip_equal(region.inputs, inputs)) {
      if (region.nodes[node].op == "input")
        arguments.push_back({Argument::Kind::Address, static_cast<int64_t>(buffer)});
      else
        scalars.push_back({Argument::Kind::HostScalar, static_cast<int64_t>(buffer)});
    }
    for (int64_t output : outputs)
      arguments.push_back({Argument::Kind::Address, output});
    Formulas passed = guardSizes(region, specialization);
    for (auto [position, buffer] : llvm::enumerate(inputs))
      llvm::append_range(passed, guardLayout(specialization, position, buffer));
    for (const SizeFormula &size : passed)
      arguments.push_back({Argument::Kind::Size, 0, size});
    for (int64_t integer = 0; integer < region.integerCount; ++integer)
      arguments.push_back({Argument::Kind::Integer, integer});
    llvm::append_range(arguments, scalars);
    plan.steps.emplace_back(runtime::Launch{std::ssize(kernels), arguments});
    kernels.push_back({&region, specialization});
    return outputs;
  }

  runtime::Plan plan;
  /// By buffer.
  std::vector<View> views;

private:
  void requireEqual(const SizeFormula &left, const SizeFormula &right) {
    require({left - right, 0, 0});
  }

  void requireNarrow(const Specialization &specialization, const SizeFormula &count) {
    if (!specialization.wide)
      require({.value = count, .most = kNarrowLimit - 1});
  }

  /// Gives the symbols that are passed at launch.
  Formulas guardSizes(const RegionGraph &region, const Specialization &specialization) {
    Formulas passed;
    for (auto [position, fixed] : llvm::enumerate(specialization.symbols)) {
      SizeFormula symbol = SizeFormula::symbol(static_cast<int64_t>(position));
      require(fixed ? Guard{symbol, *fixed, *fixed} : Guard{symbol, 1});
      if (!fixed)
        requireNarrow(specialization, passed.emplace_back(symbol));
    }
    for (const RegionNode &node : region.nodes) {
      // A smaller size has had its symbols built in.
      for (const SizeFormula &size : node.shape)
        if (size.evaluate(sizes) > 1)
          require({size, 2});
      requireNarrow(specialization, countOf(node.shape));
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
      if (known.kind == Stride::Kind::Runtime)
        require({passed.emplace_back(stride), 1});
      else if (known.kind == Stride::Kind::Spans)
        requireEqual(stride, view.sizes[known.value] * view.strides[known.value]);
      else
        requireEqual(stride, constant(known.value));
    }
    requireNarrow(specialization, span);
    return passed;
  }

  runtime::Integers sizes;
  std::vector<KernelRequest> &kernels;
  /// By buffer.
  Formulas alignments;
};

void planUnfused(Planner &planner, const KnownRegion &known, const Choice &choice) {
  const UnfusedProduct &parts = *known.parts;
  // The buffer after the inputs is the product, as `RegionPart` has it.
  int64_t result = planner.add(productBuffer(known.whole.region));
  int64_t weights = planner.launch(known.decode->region, *choice.decode, parts.decode.inputs)[0];
  runtime::Product product = {{planner.views[result]}};
  for (std::optional<size_t> operand : parts.operands)
    product.views.push_back(planner.views[operand.value_or(weights)]);
  planner.plan.steps.emplace_back(product);
  planner.plan.outputs = parts.epilogue ? planner.launch(known.epilogue->region, *choice.epilogue,
                                                         parts.epilogue->inputs)
                                        : std::vector{result};
}

} // namespace

KnownRegion::KnownRegion(RegionGraph graph) : whole(std::move(graph)) {
  if (!whole.region.product())
    return;
  parts.emplace(whole.region);
  decode.emplace(parts->decode.region);
  if (parts->epilogue)
    epilogue.emplace(parts->epilogue->region);
}

Choice choose(KnownRegion &known, StringRef chip, const runtime::Example &call, bool remembers) {
  const RegionGraph &region = known.whole.region;
  auto specialize = [&](Fused &fused, ArrayRef<TensorView> inputs) {
    if (!remembers)
      return fused.specializer.specialize(inputs, call.sizes, call.general);
    auto lock = runtime::lockTables();
    return fused.specializer.specialize(inputs, call.sizes);
  };
  Choice choice;
  if (llvm::is_contained(evaluate(region.nodes[region.outputs[0].node].shape, call.sizes), 0))
    return choice;
  SmallVector<TensorView> views = viewsOf(call.inputs);
  choice.whole = specialize(known.whole, views);
  if (!known.parts || !prefersUnfused(region, *choice.whole, createTarget(chip)->machine))
    return choice;

  runtime::Buffer product = productBuffer(region);
  std::vector<int64_t> sizes = evaluate(product.sizes, call.sizes);
  std::vector<int64_t> strides = evaluate(product.strides, call.sizes);
  views.push_back({nullptr, region.product()->dtype, sizes, strides});
  auto inputsOf = [&](const RegionPart &part) {
    return llvm::map_to_vector(part.inputs, [&](size_t input) { return views[input]; });
  };
  choice.decode = specialize(*known.decode, inputsOf(known.parts->decode));
  if (known.epilogue)
    choice.epilogue = specialize(*known.epilogue, inputsOf(*known.parts->epilogue));
  return choice;
}

runtime::Plan planFor(const KnownRegion &known, const Choice &choice, runtime::Integers sizes,
                      std::vector<KernelRequest> &kernels) {
  const RegionGraph &region = known.whole.region;
  Planner planner(region, sizes, kernels);
  if (!choice.whole) {
    planner.require({countOf(region.nodes[region.outputs[0].node].shape), 0, 0});
    planner.plan.outputs = planner.addOutputs(region);
    return planner.plan;
  }
  if (const RegionNode *product = region.product()) {
    int64_t batch = choice.whole->batch;
    Guard served = {batchAndRows(*product).first, batch / 2 + 1};
    if (!choice.decode && batch < kLargestBatch)
      served.most = batch;
    planner.require(served);
  }
  if (choice.decode)
    planUnfused(planner, known, choice);
  else
    planner.plan.outputs =
        planner.launch(region, *choice.whole, llvm::to_vector(llvm::seq(region.inputs.size())));
  return planner.plan;
}

} // namespace fly
