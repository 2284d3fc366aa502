#include "Driver/AheadOfTime.h"

#include "Support/Error.h"

namespace fly {

std::vector<std::pair<Choice, const runtime::Example *>>
chooseAhead(KnownRegion &known, StringRef chip, ArrayRef<runtime::Example> examples) {
  std::vector<std::pair<Choice, const runtime::Example *>> chosen;
  std::map<Choice, size_t> positions;
  for (const runtime::Example &example : examples) {
    Choice specific = choose(known, chip, example, /*remembers=*/false);
    Choice general =
        choose(known, chip, {example.inputs, example.sizes, true}, /*remembers=*/false);
    auto [found, isNew] = positions.try_emplace(general, chosen.size());
    if (isNew)
      chosen.emplace_back(specific, &example);
    else if (chosen[found->second].first != specific)
      chosen[found->second].first = general;
  }
  return chosen;
}

void dropRepeats(std::vector<KernelRequest> &kernels, MutableArrayRef<runtime::Plan> plans) {
  constexpr size_t kMaxKernels = 128;
  std::vector<KernelRequest> distinct;
  for (runtime::Plan &plan : plans) {
    for (runtime::Step &step : plan.steps) {
      auto *launch = std::get_if<runtime::Launch>(&step);
      if (!launch)
        continue;
      const KernelRequest &wanted = kernels[launch->kernel];
      launch->kernel = llvm::find(distinct, wanted) - distinct.begin();
      if (launch->kernel == std::ssize(distinct))
        distinct.push_back(wanted);
    }
  }
  if (distinct.size() > kMaxKernels)
    fail("its dynamic sizes need over {0} kernels: export them with a smaller `max`", kMaxKernels);
  kernels = std::move(distinct);
}

} // namespace fly
