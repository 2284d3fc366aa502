#include "Driver/Regions.h"

#include "Driver/AheadOfTime.h"
#include "Driver/Compilation.h"
#include "Driver/Compiler.h"
#include "Driver/Description.h"
#include "Driver/FuseGraph.h"
#include "Driver/RegionPlan.h"
#include "Driver/Targets.h"
#include "Driver/Threads.h"
#include "Driver/Views.h"
#include "Support/Digest.h"
#include "Support/Error.h"

namespace fly {
namespace {

using runtime::Example, runtime::Executable;

static_assert(kDigestLength == runtime::kDescriptionDigestLength);

/// A name that says something in a profile: the dtypes that go in and come out.
std::string nameOf(const KernelInterface &region, StringRef text) {
  std::string name = region.attention ? "fly_attention_" : "fly_";
  if (!region.inputs.empty())
    name += (region.inputs.front().dtype->name + "_to_").str();
  return (name + region.outputs.front().dtype->name + "_" + digest(text).substr(0, 8)).str();
}

std::vector<KernelText> importKernels(ArrayRef<KernelRequest> requests) {
  std::vector<KernelText> texts(requests.size());
  onCompilerThreads(requests.size(), [&](size_t position) {
    Compilation compilation;
    OwningOpRef<ModuleOp> module = importRequest(compilation, requests[position]);
    kernelOf(*module).setSymName(nameOf(requests[position].source->interface, print(*module)));
    texts[position] = {print(*module), printWithLocations(*module)};
  });
  return texts;
}

template <typename Use>
auto withKernel(std::string_view description, Use use) {
  MLIRContext context(MLIRContext::Threading::DISABLED);
  return use(*parseDescription(context, description));
}

Executable assemble(const KernelInterface &region, StringRef chip, std::vector<runtime::Plan> plans,
                    ArrayRef<KernelRequest> requests) {
  Executable executable = {describeChip(chip), region.symbolCount, region.integerCount};
  executable.fault = region.fault;
  for (const KernelInterface::Input &input : region.inputs)
    executable.inputs.push_back({&runtime::ScalarType::named(input.dtype->name),
                                 std::ssize(input.shape), input.isHostScalar});
  std::vector<runtime::KernelBinary> binaries = compileKernels(importKernels(requests), chip);
  std::vector<runtime::KernelBinary> &distinct = executable.kernels;
  for (runtime::Plan &plan : plans) {
    for (runtime::Step &step : plan.steps) {
      auto *launch = std::get_if<runtime::Launch>(&step);
      if (!launch)
        continue;
      const runtime::KernelBinary &binary = binaries[launch->kernel];
      launch->kernel =
          std::ranges::find(distinct, binary.key, &runtime::KernelBinary::key) - distinct.begin();
      if (launch->kernel == std::ssize(distinct))
        distinct.push_back(binary);
    }
  }
  executable.plans = std::move(plans);
  return executable;
}

class RegionCompiler final : public runtime::Regions {
public:
  runtime::FusedGraph fuse(std::string_view module) override {
    runtime::DelayFork delay;
    runtime::FusedGraph fused;
    onCompilerThread([&] { fused = fuseGraph(module); });
    return fused;
  }

  std::string onDevice(std::string_view description, const std::string &device,
                       runtime::Integers hostScalars) override {
    return withKernel(description, [&](graph::KernelOp kernel) {
      kernel.setDevice(device);
      kernel.setHostScalars(ArrayRef(hostScalars.data(), hostScalars.size()));
      return describe(kernel);
    });
  }

  std::string reordered(std::string_view description, runtime::Integers order) override {
    return withKernel(description, [&](graph::KernelOp kernel) {
      reorderTensors(kernel, {order.data(), order.size()});
      return describe(kernel);
    });
  }

  std::string withVariant(std::string_view description, runtime::Integers sizes,
                          int64_t variant) override {
    return withKernel(description, [&](graph::KernelOp kernel) {
      for (graph::ProductOp product : kernel.getOps<graph::ProductOp>()) {
        product.setTunedBatch(
            typicalBatch(KernelInterface(kernel).product->batch, {sizes.data(), sizes.size()}));
        product.setVariant(variant);
      }
      return describe(kernel);
    });
  }

  bool attends(const std::string &chip, const std::string &dtype, int64_t queries, int64_t depth,
               int64_t columns) override {
    runtime::DelayFork delay;
    return hasSchedule({{}, {}, queries, depth, columns, &DType::named(dtype)},
                       createTarget(chip)->machine);
  }

  Signature signatureOf(std::string_view description) override {
    const KernelInterface &region = find(description).known.whole.interface;
    int ordinal = 0;
    StringRef(region.device).split(':').second.consumeInteger(10, ordinal);
    return {region.device == "cpu" ? std::nullopt : std::optional(ordinal), region.symbolCount,
            region.integerCount};
  }

  Interface interfaceOf(std::string_view description) override {
    const KernelInterface &region = find(description).known.whole.interface;
    Interface interface = {region.device, region.symbolCount, {}, 0, region.product.has_value()};
    for (const KernelInterface::Output &output : region.outputs) {
      if (output.overwrites)
        ++interface.targetCount;
      else
        interface.outputs.push_back({output.dtype->name.str(), output.shape, output.order});
    }
    return interface;
  }

  Sources sourcesOf(std::string_view description, const std::string &chip,
                    const Example &example) override {
    runtime::DelayFork delay;
    // A like region that came before has other source lines.
    std::unique_ptr<Entry> entry = read(description);
    KnownRegion &known = entry->known;
    Choice choice = choose(known, chip, example, /*remembers=*/false);
    std::vector<KernelRequest> requests;
    runtime::Plan plan = planFor(known, choice, example.sizes, requests);
    std::vector<KernelText> texts = importKernels(requests);
    std::vector<int64_t> symbols = runtime::symbolsOf(example.inputs, example.sizes);
    Sources sources = {.unfused = choice.leavesProducts(known)};
    if (choice.phases && !choice.division)
      for (const runtime::Buffer &buffer : ArrayRef(plan.buffers).drop_front(plan.outputs.size()))
        sources.workspace.push_back(buffer.sizes.front().evaluate(symbols) * buffer.type->bytes);
    if (choice.division && !sources.unfused)
      for (const Cut::Step &step : choice.division->cut.steps)
        sources.parts.emplace_back(std::get<Cut::Part>(step).description,
                                   ArrayRef(std::get<Cut::Part>(step).inputs).vec());
    for (const runtime::Step &step : plan.steps) {
      const auto *launch = std::get_if<runtime::Launch>(&step);
      if (!launch)
        continue;
      const auto &[plain, located] = texts[launch->kernel];
      Sources::Kernel &kernel = sources.kernels.emplace_back(Sources::Kernel{plain, located});
      for (const runtime::Argument &argument : launch->arguments)
        if (argument.kind == runtime::Argument::Kind::Size)
          kernel.sizes.push_back(argument.value.evaluate(symbols));
    }
    return sources;
  }

  std::shared_ptr<const Executable> build(std::string_view description, const std::string &chip,
                                          std::span<const runtime::Tensor> inputs,
                                          runtime::Integers sizes) override {
    runtime::DelayFork delay;
    Entry &entry = find(description);
    Choice choice = choose(entry.known, chip, {inputs, sizes}, /*remembers=*/true);
    return entry.built.get({chip, choice}, [&] {
      std::vector<KernelRequest> requests;
      std::vector<runtime::Plan> plans = {planFor(entry.known, choice, sizes, requests)};
      if (std::optional<Choice> other = forOtherLengths(entry.known, chip, {inputs, sizes}, choice))
        plans.push_back(planFor(entry.known, *other, sizes, requests));
      if (entry.known.whole.interface.product && choice.whole &&
          !choice.leavesProducts(entry.known)) {
        FirstCall call = firstCall(entry.known.whole.interface, inputs, sizes);
        auto lock = runtime::lockTables();
        products.push_back({chip, &entry.known.whole, std::move(call), requests});
      }
      return std::make_shared<const Executable>(
          assemble(entry.known.whole.interface, chip, plans, requests));
    });
  }

  std::vector<FirstCall> productsBuilt(const std::string &chip) override {
    runtime::DelayFork delay;
    std::vector<BuiltProduct> built = [&] {
      auto lock = runtime::lockTables();
      return products;
    }();
    std::vector<FirstCall> calls;
    for (auto &[builtFor, region, call, requests] : built) {
      if (builtFor != chip)
        continue;
      call.description = region->description;
      std::erase_if(requests,
                    [](const KernelRequest &it) { return !it.source->interface.product; });
      for (const KernelText &text : importKernels(requests))
        call.kernels.push_back(text.plain);
      calls.push_back(call);
    }
    return calls;
  }

  Executable buildAhead(std::string_view description, const std::string &chip,
                        std::span<const Example> examples) override {
    runtime::DelayFork delay;
    KnownRegion &known = find(description).known;
    std::vector<runtime::Plan> plans;
    std::vector<KernelRequest> requests;
    for (const auto &[choice, example] : chooseAhead(known, chip, examples))
      plans.push_back(planFor(known, choice, example->sizes, requests));
    dropRepeats(requests, plans);
    return assemble(known.whole.interface, chip, std::move(plans), requests);
  }

private:
  struct Entry {
    Entry(StringRef description, graph::KernelOp kernel) : known(description, kernel) {}

    KnownRegion known;
    runtime::OnceMap<std::pair<std::string, Choice>, std::shared_ptr<const Executable>> built;
  };

  /// The texts are left out until they are asked for.
  struct BuiltProduct {
    std::string chip;
    const Fused *region;
    FirstCall call;
    std::vector<KernelRequest> requests;
  };

  static FirstCall firstCall(const KernelInterface &region, std::span<const runtime::Tensor> inputs,
                             runtime::Integers sizes) {
    FirstCall call;
    call.numbers.assign(sizes.begin(), sizes.end());
    call.numbers.resize(sizes.size() + region.integerCount);
    for (auto [input, tensor] : llvm::zip(region.inputs, inputs))
      call.inputs.push_back({std::string(tensor.type->name),
                             {tensor.sizes.begin(), tensor.sizes.end()},
                             {tensor.strides.begin(), tensor.strides.end()},
                             input.isHostScalar});
    return call;
  }

  static std::unique_ptr<Entry> read(std::string_view description) {
    runtime::DelayFork delay;
    return withKernel(description, [&](graph::KernelOp kernel) {
      return std::make_unique<Entry>(description, kernel);
    });
  }

  Entry &find(std::string_view description) {
    return *entries.get(std::string(description.substr(0, kDigestLength)),
                        [&] { return read(description); });
  }

  runtime::OnceMap<std::string, std::unique_ptr<Entry>> entries;
  std::vector<BuiltProduct> products;
};

auto &instance = runtime::lasting<RegionCompiler>();

} // namespace

runtime::Regions &regionCompiler() { return instance; }

} // namespace fly
