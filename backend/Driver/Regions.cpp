#include "Driver/Regions.h"

#include "Driver/AheadOfTime.h"
#include "Driver/Compilation.h"
#include "Driver/Compiler.h"
#include "Driver/RegionPlan.h"
#include "Driver/Targets.h"
#include "Driver/Threads.h"
#include "Driver/Views.h"
#include "Import/Importer.h"
#include "Support/Digest.h"

#include "llvm/Support/Base64.h"

namespace fly {
namespace {

using runtime::Example, runtime::Executable;

static_assert(kDigestLength == runtime::kDescriptionDigestLength);

/// A name that says something in a profile: the dtypes that go in and come out.
std::string nameOf(const RegionGraph &region, StringRef text) {
  std::string name = "fly_";
  if (!region.inputs.empty())
    name += (region.nodes[region.inputs.front()].dtype->name + "_to_").str();
  return (name + region.nodes[region.outputs.front().node].dtype->name + "_" +
          digest(text).substr(0, 8))
      .str();
}

/// The text of each `fly.kernel`, which is the same for every chip.
std::vector<std::string> importKernels(ArrayRef<KernelRequest> requests) {
  std::vector<std::string> texts(requests.size());
  onCompilerThreads(requests.size(), [&](size_t position) {
    const auto &[region, specialization] = requests[position];
    Compilation compilation;
    OwningOpRef<ModuleOp> module = importRegion(&compilation.context, *region, specialization);
    compilation.verify(*module, "import");
    compilation.run(*module, buildKernelPipeline);
    kernelOf(*module).setSymName(nameOf(*region, print(*module)));
    texts[position] = print(*module);
  });
  return texts;
}

RegionGraph parseDescription(StringRef description) {
  std::vector<char> text;
  if (llvm::errorToBool(llvm::decodeBase64(description.substr(kDigestLength), text)) ||
      !description.starts_with(digest({text.data(), text.size()})))
    fail("a kernel's description is damaged; delete Inductor's cache");
  return RegionGraph::parse({text.data(), text.size()});
}

Executable assemble(const RegionGraph &region, StringRef chip, std::vector<runtime::Plan> plans,
                    ArrayRef<KernelRequest> requests) {
  Executable executable = {describeChip(chip), region.symbolCount, region.integerCount};
  for (int64_t id : region.inputs) {
    const RegionNode &node = region.nodes[id];
    executable.inputs.push_back({&runtime::ScalarType::named(node.dtype->name),
                                 std::ssize(node.shape), node.op != "input"});
  }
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
  std::string describe(std::string_view region) override {
    return digest(region) + llvm::encodeBase64(region);
  }

  Signature signatureOf(std::string_view description) override {
    const RegionGraph &region = find(description).known.whole.region;
    return {region.onGpu ? std::optional<int>(region.deviceIndex) : std::nullopt,
            region.symbolCount, region.integerCount};
  }

  std::optional<Rejection> check(std::string_view description, const Example &example) override {
    RegionGraph region = parseDescription(description);
    Specialization specialization =
        Specializer(region).specialize(viewsOf(example.inputs), example.sizes, example.general);
    try {
      onCompilerThread([&] {
        Compilation compilation;
        importRegion(&compilation.context, region, specialization);
      });
    } catch (const NodeError &error) {
      return Rejection{error.node, error.what(), error.eagerRefuses};
    }
    return std::nullopt;
  }

  Sources sourcesOf(std::string_view description, const std::string &chip,
                    const Example &example) override {
    runtime::DelayFork delay;
    KnownRegion &known = find(description).known;
    Choice choice = choose(known, chip, example, /*remembers=*/false);
    std::vector<KernelRequest> requests;
    runtime::Plan plan = planFor(known, choice, example.sizes, requests);
    std::vector<std::string> texts = importKernels(requests);
    std::vector<int64_t> symbols = runtime::symbolsOf(example.inputs, example.sizes);
    Sources sources = {.unfused = choice.decode.has_value()};
    for (const runtime::Step &step : plan.steps) {
      const auto *launch = std::get_if<runtime::Launch>(&step);
      if (!launch)
        continue;
      Sources::Kernel &kernel =
          sources.kernels.emplace_back(Sources::Kernel{texts[launch->kernel]});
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
      runtime::Plan plan = planFor(entry.known, choice, sizes, requests);
      return std::make_shared<const Executable>(
          assemble(entry.known.whole.region, chip, {plan}, requests));
    });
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
    return assemble(known.whole.region, chip, std::move(plans), requests);
  }

private:
  struct Entry {
    explicit Entry(RegionGraph graph) : known(std::move(graph)) {}

    KnownRegion known;
    runtime::OnceMap<std::pair<std::string, Choice>, std::shared_ptr<const Executable>> built;
  };

  Entry &find(std::string_view description) {
    return *entries.get(std::string(description.substr(0, kDigestLength)),
                        [&] { return std::make_unique<Entry>(parseDescription(description)); });
  }

  runtime::OnceMap<std::string, std::unique_ptr<Entry>> entries;
};

auto &instance = runtime::lasting<RegionCompiler>();

} // namespace

runtime::Regions &regionCompiler() { return instance; }

} // namespace fly
