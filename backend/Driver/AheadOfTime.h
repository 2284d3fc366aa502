// Which kernels an executable needs, if nothing can be compiled later.
#pragma once

#include "Driver/RegionPlan.h"

namespace fly {

/// The distinct choices for the examples, each with the first example that needs it. Examples that
/// one general kernel would serve get it, unless one specific kernel serves them as well.
std::vector<std::pair<Choice, const runtime::Example *>>
chooseAhead(KnownRegion &known, StringRef chip, ArrayRef<runtime::Example> examples);

/// Makes the plans share equal kernels. Throws if too many remain.
void dropRepeats(std::vector<KernelRequest> &kernels, MutableArrayRef<runtime::Plan> plans);

} // namespace fly
