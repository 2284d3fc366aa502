#include "Target/NVPTX/TensorCores.h"

#include "Target/NVPTX/Nvvm.h"
#include "Target/NVPTX/Operands.h"

namespace fly {
namespace {

SmallVector<Value> lanesOf(Builder &b, Value vector) {
  return llvm::map_to_vector(llvm::seq(laneCount(vector.getType())),
                             [&](unsigned lane) { return b.lane(vector, lane); });
}

/// The instructions take each row's first word, and then each one's next.
SmallVector<Value> weightWords(Builder &b, const MatrixUnit &unit, Value weights) {
  unsigned words = laneCount(weights.getType()), rows = unit.rowsPerLine;
  return llvm::map_to_vector(llvm::seq(words), [&](unsigned position) {
    return b.lane(weights, position % rows * (words / rows) + position / rows);
  });
}

/// Assembly that updates the sums in place, as its first operands. The other operands come after
/// twice as many.
Value updateSums(Builder &b, const std::string &text, Type sums, ValueRange operands,
                 StringRef otherConstraints) {
  std::string outputs, ties;
  for (size_t sum = 0; sum < laneCount(sums); ++sum) {
    outputs += getElementTypeOrSelf(sums).isF32() ? "=f," : "=r,";
    ties += std::to_string(sum) + ",";
  }
  return b.assembly(text, outputs + ties + otherConstraints.str() + "~{memory}", structLike(sums),
                    operands, /*hasEffects=*/true);
}

} // namespace

Value emitMma(Builder &b, MatrixStepOp step) {
  const MatrixInstruction &row = step.getRow();
  SmallVector<Value> weights = weightWords(b, row.unit, step.getWeights());
  SmallVector<Value> activations = lanesOf(b, step.getActivations());
  if (!row.takesBits)
    for (Value &word : llvm::concat<Value>(weights, activations))
      word = asPair(b, word, row.weights(b.getContext()));
  return structToVector(b, nvvm::mma(b, row, structLike(step.getType()), weights, activations,
                                     lanesOf(b, step.getSums())));
}

// nvvm.wgmma.mma_async takes both operands from shared memory, and LLVM has no intrinsic. The form
// with the weights in registers is therefore assembly.
Value startWgmma(Builder &b, MatrixStartOp start, Value activations) {
  // A descriptor holds the address and two strides in units of 16 bytes: from the first eight terms
  // to the next, and from eight columns to the next.
  constexpr int64_t kAddressMask = 0x3FFF, kEightColumns = 8;
  const MatrixInstruction &row = start.getRow();
  size_t sums = laneCount(start.getType());
  int64_t columns = start.getColumns();
  Value address = LLVM::PtrToIntOp::create(b, b.getI32Type(), activations);
  Value low = b.add(b.bitAnd(b.shiftRight(address, 4), kAddressMask),
                    start.getDisplacementAttr().getInt() / 16 +
                        (int64_t(start.getPanel().value_or(columns)) << 16));
  SmallVector<Value> others = weightWords(b, row.unit, start.getWeights());
  others.push_back(b.bitOr(b.resize(low, 64), kEightColumns << 32));
  // Sums that start afresh in each turn would otherwise be cleared one by one.
  bool addsToSums = row.rate == 1 || !(matchPattern(start.getSums(), m_Zero()) ||
                                       matchPattern(start.getSums(), m_PosZeroFloat()));
  SmallVector<Value> operands =
      addsToSums ? lanesOf(b, start.getSums())
                 : SmallVector<Value>(
                       sums, LLVM::UndefOp::create(b, getElementTypeOrSelf(start.getType())));
  operands.append(others);

  auto nameOf = [&](TypeGetter type) { return nvvm::nameOf(type(b.getContext())); };
  // Floats also say that neither operand is negated, and 16-bit ones that none is transposed.
  StringRef options = getElementTypeOrSelf(start.getType()).isInteger() ? ""
                      : row.rate == 1                                   ? ", 1, 1, 0"
                                                                        : ", 1, 1";
  std::string text =
      llvm::formatv("{0}.sync.aligned.m{1}n{2}k{3}.{4}.{5}.{6} {7}, {8}, ${9}, {10}{11};", row.op,
                    row.waves * row.unit.rows(), columns, row.unit.terms(), nameOf(row.sums),
                    nameOf(row.weights), nameOf(row.activations), operandList(0, sums),
                    operandList(2 * sums, 4), 2 * sums + 4, int(addsToSums), options);
  nvvm::wgmmaFence(b);
  Value inFlight = updateSums(b, text, start.getType(), operands, "r,r,r,r,l,");
  nvvm::wgmmaCommit(b);
  return structToVector(b, inFlight);
}

Value waitForWgmma(Builder &b, MatrixWaitOp wait) {
  SmallVector<Value> sums = lanesOf(b, wait.getSums());
  nvvm::wgmmaWaitForAll(b);
  // The wait has no operands. This emits nothing, and keeps LLVM from using a sum before it.
  return structToVector(b, updateSums(b, "", wait.getType(), sums, ""));
}

} // namespace fly
