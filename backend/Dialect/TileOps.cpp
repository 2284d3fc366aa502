#include "Dialect/Fly.h"

namespace fly {
namespace {

LogicalResult verifyFields(Operation *op, ArrayRef<int64_t> positions, unsigned width) {
  Type type = op->getResult(0).getType();
  if (positions.size() != laneCount(type))
    return op->emitOpError("needs one position for each lane");
  if (width == 0 || width > elementBits(type))
    return op->emitOpError() << "cannot hold " << width << " bits in " << type;
  return success();
}

} // namespace

LogicalResult ReadFieldsOp::verify() { return verifyFields(*this, getPositions(), getWidth()); }

LogicalResult UnpackOp::verify() {
  int64_t available = 0;
  for (Type piece : getPieces().getTypes())
    available += totalBits(piece);
  for (int64_t position : getPositions())
    if (position < 0 || position + getWidth() > available)
      return emitOpError() << "has a field at " << position << ", outside its pieces";
  return verifyFields(*this, getPositions(), getWidth());
}

} // namespace fly
