#include "Dialect/Fly.h"

namespace fly {
namespace {

constexpr int64_t kWidestWave = 64, kSharedAlignment = 16;

KernelOp kernelOf(Operation *op) { return op->getParentOfType<KernelOp>(); }

LogicalResult verifyOnCpu(Operation *op) {
  return kernelOf(op).getThreads() ? op->emitOpError("is for a CPU, but its kernel has threads")
                                   : success();
}

LogicalResult verifyFields(Operation *op, ArrayRef<int64_t> positions, unsigned width) {
  Type type = op->getResult(0).getType();
  if (positions.size() != laneCount(type))
    return op->emitOpError("needs one position for each lane");
  if (width == 0 || width > elementBits(type))
    return op->emitOpError() << "cannot hold " << width << " bits in " << type;
  return success();
}

LogicalResult verifyAlignment(Operation *op, unsigned alignment) {
  if (!llvm::isPowerOf2_32(alignment))
    return op->emitOpError() << "has alignment " << alignment << ", which is no power of two";
  return success();
}

LogicalResult verifyAccess(Operation *op, Type bits, unsigned alignment) {
  if (elementBits(bits) % 8 != 0)
    return op->emitOpError() << "moves whole bytes, not " << bits;
  return verifyAlignment(op, alignment);
}

LogicalResult verifyHalves(Operation *op, Type element) {
  if (!element.isF16() && !element.isBF16())
    return op->emitOpError() << "works on pairs of f16 or bf16, not of " << element;
  return success();
}

LogicalResult verifyWords(Operation *op, StringRef operand, Value words, unsigned count,
                          TypeGetter element) {
  unsigned expected = count * elementBits(element(op->getContext())) / 32;
  if (elementBits(words.getType()) != 32 || laneCount(words.getType()) != expected)
    return op->emitOpError() << "needs " << expected << " words of " << operand << ", not "
                             << words.getType();
  return success();
}

LogicalResult verifySignal(auto op) {
  return op.getShared().getType().getShared() ? success()
                                              : op.emitOpError("needs its signal in shared memory");
}

LogicalResult verifyFlag(auto op) {
  return op.getPointer().getType().getShared() ? op.emitOpError("needs its flag in device memory")
                                               : success();
}

/// What fly.matrix_step and fly.matrix_start have in common.
LogicalResult verifyMultiply(auto op, bool inBackground) {
  const MatrixInstruction *row = findMatrixInstruction(op.getInstruction());
  if (!row)
    return op.emitOpError() << "names no matrix instruction: " << op.getInstructionAttr();
  if ((row->waves > 1) != inBackground)
    return op.emitOpError() << "cannot run " << row->name << ", which takes a "
                            << (inBackground ? "fly.matrix_step" : "fly.matrix_start");
  if (*kernelOf(op).getThreads() % row->threads() != 0)
    return op.emitOpError() << "needs a block of a multiple of " << row->threads() << " threads";
  if (Type sum = row->sums(op.getContext()); op.getSums().getType().getElementType() != sum)
    return op.emitOpError() << "needs sums of " << sum;
  return verifyWords(op, "weights", op.getWeights(), row->unit.rowsPerLine * row->unit.depth,
                     row->weights);
}

} // namespace

LogicalResult verifyTileLevel(Operation *op, bool needsThreads) {
  KernelOp kernel = kernelOf(op);
  if (!kernel || !kernel.isScheduled())
    return op->emitOpError("is of the tile level, so it needs a scheduled kernel");
  if (needsThreads && !kernel.getThreads())
    return op->emitOpError("is for a GPU, but its kernel has no threads");
  return success();
}

LogicalResult ReadFieldsOp::verify() {
  return success(succeeded(verifyAlignment(*this, getAlignment())) &&
                 succeeded(verifyFields(*this, getPositions(), getWidth())));
}

LogicalResult UnpackOp::verify() {
  int64_t available = 0;
  for (Type piece : getPieces().getTypes()) {
    if (elementBits(piece) != 32 && !piece.isInteger(8) && !piece.isInteger(16))
      return emitOpError() << "cannot take a piece of " << piece;
    available += totalBits(piece);
  }
  for (int64_t position : getPositions())
    if (position < 0 || position + getWidth() > available)
      return emitOpError() << "has a field at " << position << ", outside its pieces";
  return verifyFields(*this, getPositions(), getWidth());
}

LogicalResult TableRowOp::verify() {
  ShapedType rows = getRows().getType();
  if (rows.getRank() != 2 ||
      getType() != VectorType::get(rows.getDimSize(1), rows.getElementType()))
    return emitOpError() << "cannot take " << getType() << " as a row of " << rows;
  return success();
}

LogicalResult ReadOp::verify() {
  if ((getEarly() || getOnce()) && getPointer().getType().getShared())
    return emitOpError("can be early or once only from device memory");
  return verifyAccess(*this, getType(), getAlignment());
}

LogicalResult WriteOp::verify() {
  return verifyAccess(*this, getValue().getType(), getAlignment());
}

LogicalResult CountOp::verify() {
  return getPointer().getType().getShared() ? success() : emitOpError("counts in shared memory");
}

LogicalResult PrefetchOp::verify() { return verifyOnCpu(*this); }

LogicalResult WorkRangeOp::verify() { return verifyOnCpu(*this); }

LogicalResult SharedOp::verify() {
  if (!getType().getShared())
    return emitOpError("must give a pointer to shared memory");
  KernelOp kernel = kernelOf(*this);
  auto isAnother = [&](SharedOp other) { return WalkResult(success(other == *this)); };
  if (!kernel.getThreads() && kernel.walk(isAnother).wasInterrupted())
    return emitOpError("must be the only one in a CPU's kernel");
  return success();
}

LogicalResult SignalInitOp::verify() { return verifySignal(*this); }

LogicalResult SignalArriveOp::verify() { return verifySignal(*this); }

LogicalResult SignalWaitOp::verify() { return verifySignal(*this); }

LogicalResult BulkCopyOp::verify() {
  if (getSource().getType().getShared() || getBytes() % kSharedAlignment != 0)
    return emitOpError() << "copies a multiple of " << kSharedAlignment
                         << " bytes from device memory";
  return verifySignal(*this);
}

LogicalResult CopyStartOp::verify() {
  if (getSource().getType().getShared() || !getShared().getType().getShared())
    return emitOpError("copies from device memory to shared memory");
  return success();
}

LogicalResult PublishOp::verify() { return verifyFlag(*this); }

LogicalResult AwaitPublishedOp::verify() { return verifyFlag(*this); }

LogicalResult ShuffleXorOp::verify() {
  if (getMask() == 0 || getMask() >= kWidestWave)
    return emitOpError() << "needs a mask from 1 to " << kWidestWave - 1;
  return success();
}

LogicalResult FmaPairOp::verify() { return verifyHalves(*this, getElement()); }

LogicalResult DotPairOp::verify() { return verifyHalves(*this, getElement()); }

bool DotOp::readsAs(ArrayRef<int64_t> range, bool isSigned) {
  auto fits =
      isSigned ? llvm::isIntN : [](unsigned bits, int64_t x) { return llvm::isUIntN(bits, x); };
  return llvm::all_of(range,
                      [&](int64_t end) { return fits(elementBits(getWeights().getType()), end); });
}

LogicalResult DotOp::verify() {
  int64_t lanes = laneCount(getWeights().getType()), sums = laneCount(getType());
  int64_t terms = getSquares() ? 8 : lanes / sums;
  if (totalBits(getWeights().getType()) != totalBits(getType()) || terms < 2 ||
      elementBits(getType()) > 32 || (getSquares() && (lanes != 16 || sums != 4)))
    return emitOpError() << "cannot add the products of " << getWeights().getType() << " to "
                         << getType();
  for (ArrayRef<int64_t> range : {getWeightRange(), getActivationRange()})
    if (range.size() != 2 || range[0] > range[1] ||
        !(readsAs(range, true) || readsAs(range, false)))
      return emitOpError("needs a range for each operand that its lanes can hold");
  for (int64_t weight : getWeightRange())
    for (int64_t activation : getActivationRange())
      if (!llvm::isIntN(elementBits(getType()), terms * weight * activation))
        return emitOpError() << "could saturate: " << terms << " times " << weight << " times "
                             << activation;
  return success();
}

LogicalResult BlockDotOp::verify() {
  if (getTerms() == 0 || getTerms() % (getTerms() < kStepTerms ? 4 : kStepTerms) != 0)
    return emitOpError() << "needs a multiple of 4 terms, and past " << kStepTerms << " of that";
  return success();
}

LogicalResult MatrixStepOp::verify() {
  if (failed(verifyMultiply(*this, /*inBackground=*/false)))
    return failure();
  const MatrixInstruction &row = getRow();
  if (laneCount(getType()) != row.unit.sumsPerLane)
    return emitOpError() << "needs " << row.unit.sumsPerLane << " sums";
  if (getScales().size() != (row.isScaled ? 2 : 0))
    return emitOpError(row.isScaled ? "needs a scale for each operand" : "takes no scales");
  return verifyWords(*this, "activations", getActivations(), row.unit.depth, row.activations);
}

LogicalResult MatrixStartOp::verify() {
  if (failed(verifyMultiply(*this, /*inBackground=*/true)))
    return failure();
  const MatrixInstruction &row = getRow();
  if (laneCount(getType()) % row.unit.sumsPerLane != 0 || getColumns() > row.mostColumns)
    return emitOpError() << "needs " << row.unit.sumsPerLane << " sums for each "
                         << row.unit.columns << " columns, up to " << row.mostColumns;
  if (!getPointer().getType().getShared() || getDisplacement() % kSharedAlignment != 0)
    return emitOpError() << "reads its activations from shared memory, at a multiple of "
                         << kSharedAlignment << " bytes";
  if (getResult().hasNUsesOrMore(2) ||
      !llvm::all_of((*this)->getUsers(), llvm::IsaPred<MatrixStartOp, MatrixWaitOp>))
    return emitOpError("has sums in flight, which only one fly.matrix_start or fly.matrix_wait "
                       "may take");
  return success();
}

unsigned MatrixStartOp::getColumns() {
  return laneCount(getType()) / getRow().unit.sumsPerLane * getRow().unit.columns;
}

LogicalResult MatrixWaitOp::verify() {
  if (!getSums().getDefiningOp<MatrixStartOp>())
    return emitOpError("needs the sums of a fly.matrix_start");
  return success();
}

} // namespace fly
