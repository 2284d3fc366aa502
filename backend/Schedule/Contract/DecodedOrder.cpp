#include "Schedule/Contract/DecodedOrder.h"

namespace fly {

DecodedOrder::DecodedOrder(const ByteProduct &bytes, int64_t depth, bool byGroups) {
  if (!arrange(bytes, depth, byGroups))
    arrange(bytes, depth, /*byGroups=*/true);
}

/// False unless `offsetOf` finds every step.
bool DecodedOrder::arrange(const ByteProduct &bytes, int64_t depth, bool byGroups) {
  decoded = bytes.cheapestOrder(depth, byGroups);
  starts.assign(bytes.groupsInTile(), {});
  for (int64_t start = 0; start < std::ssize(decoded); start += depth)
    starts[decoded[start] / bytes.group].push_back(start);
  multiplied.clear();
  bool findsAll = true;
  for (auto [group, own] : llvm::enumerate(starts)) {
    for (auto [step, start] : llvm::enumerate(own)) {
      llvm::append_range(multiplied, ArrayRef(decoded).slice(start, depth));
      findsAll &= offsetOf(static_cast<int64_t>(group), static_cast<int64_t>(step)) == start;
    }
  }
  return findsAll;
}

/// Each digit of a group's number moves its steps by a fixed distance.
IndexExpr DecodedOrder::offsetOf(const IndexExpr &group, int64_t step) const {
  int64_t count = std::ssize(starts);
  auto distanceTo = [&](int64_t other) {
    return other == count ? std::ssize(decoded) : starts[other].front() - starts.front().front();
  };
  IndexExpr offset = starts.front()[step];
  for (int64_t unit = 1;;) {
    int64_t digits = 1;
    while (unit * digits <= count && distanceTo(unit * digits) == digits * distanceTo(unit))
      ++digits;
    if (unit * digits > count)
      return offset + group.floorDiv(unit) * distanceTo(unit);
    offset = offset + group.floorDiv(unit).mod(digits) * distanceTo(unit);
    unit *= digits;
  }
}

} // namespace fly
