#include "Target/NVPTX/TensorCores.h"

#include "Target/NVPTX/Operands.h"

namespace fly {
namespace {

/// The instructions take both rows' first words, and then their second ones.
SmallVector<Value> weightWords(Builder &b, Value weights) {
  return llvm::map_to_vector(ArrayRef<unsigned>{0, 2, 1, 3},
                             [&](unsigned word) { return b.lane(weights, word); });
}

SmallVector<Value> lanesOf(Builder &b, Value vector) {
  return llvm::map_to_vector(llvm::seq(laneCount(vector.getType())),
                             [&](unsigned lane) { return b.lane(vector, lane); });
}

/// Assembly that updates `sums` in place, as its first operands. `others` come after twice as many.
Value updateSums(Builder &b, const std::string &text, Value sums, StringRef constraints,
                 ValueRange others) {
  SmallVector<Value> operands = lanesOf(b, sums);
  std::string outputs, ties;
  for (size_t sum = 0; sum < operands.size(); ++sum) {
    outputs += "=f,";
    ties += std::to_string(sum) + ",";
  }
  llvm::append_range(operands, others);
  return structToVector(b, b.assembly(text, outputs + ties + constraints.str() + "~{memory}",
                                      structLike(sums.getType()), operands, /*hasEffects=*/true));
}

} // namespace

Value emitMma(Builder &b, MatrixStepOp step) {
  bool isBFloat = step.getRow().takesBits;
  SmallVector<Value> operands = weightWords(b, step.getWeights());
  operands.append(lanesOf(b, step.getActivations()));
  if (!isBFloat)
    for (Value &word : operands)
      word = asPair(b, word, b.getF16Type());
  operands.append(lanesOf(b, step.getSums()));
  std::string name = "llvm.nvvm.mma.m16n8k16.row.col.";
  return structToVector(
      b, b.intrinsic(name + (isBFloat ? "bf16" : "f32.f32"), structLike(step.getType()), operands));
}

Value startWgmma(Builder &b, MatrixStartOp start, Value activations) {
  // A descriptor holds the address and two strides in units of 16 bytes: from the first eight terms
  // to the next, and from eight columns to the next.
  constexpr int64_t kAddressMask = 0x3FFF, kEightColumns = 8;
  size_t sums = laneCount(start.getType());
  int64_t columns = 2 * static_cast<int64_t>(sums);
  Value address = LLVM::PtrToIntOp::create(b, b.getI32Type(), activations);
  Value low = b.add(b.bitAnd(b.shiftRight(address, 4), kAddressMask),
                    start.getDisplacementAttr().getInt() / 16 + (columns << 16));
  SmallVector<Value> operands = weightWords(b, start.getWeights());
  operands.push_back(b.bitOr(b.resize(low, 64), kEightColumns << 32));
  std::string text = llvm::formatv(
      "wgmma.fence.sync.aligned;\n\twgmma.mma_async.sync.aligned.m64n{0}k16.f32.{1}.{1} "
      "{2}, {3}, ${4}, 1, 1, 1, 0;\n\twgmma.commit_group.sync.aligned;",
      columns, start.getRow().weights(b.getContext()).isBF16() ? "bf16" : "f16",
      operandList(0, sums), operandList(2 * sums, 4), 2 * sums + 4);
  return updateSums(b, text, start.getSums(), "r,r,r,r,l,", operands);
}

Value waitForWgmma(Builder &b, MatrixWaitOp wait) {
  return updateSums(b, "wgmma.wait_group.sync.aligned 0;", wait.getSums(), "", {});
}

void fenceForWgmma(Builder &b) {
  b.assembly("fence.proxy.async.shared::cta;", "~{memory}", Type(), {}, /*hasEffects=*/true);
}

} // namespace fly
