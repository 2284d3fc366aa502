#pragma once

#include "Dialect/Builder.h"
#include "Target/Target.h"

namespace fly {

/// A signal is an `mbarrier`. False if the op is neither a signal's nor a bulk copy.
bool lowerBulkCopies(Builder &b, Operation *op, Target::AddressOf addressOf);

} // namespace fly
