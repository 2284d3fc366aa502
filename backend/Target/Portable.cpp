#include "Target/Portable.h"

namespace fly {

Value addGlobal(Builder &b, Type type, Attribute value, unsigned addressSpace) {
  Operation *function = b.getInsertionBlock()->getParent()->getParentOfType<LLVM::LLVMFuncOp>();
  auto globals = function->getBlock()->getOps<LLVM::GlobalOp>();
  for (LLVM::GlobalOp global : globals)
    if (value && global.getValueAttr() == value)
      return LLVM::AddressOfOp::create(b, global);
  std::string name =
      llvm::formatv("{0}{1}", value ? "table" : "shared", llvm::range_size(globals)).str();
  Builder outside(function);
  auto global =
      LLVM::GlobalOp::create(outside, type, /*isConstant=*/bool(value), LLVM::Linkage::Internal,
                             name, value, /*alignment=*/value ? 64 : 16, addressSpace);
  return LLVM::AddressOfOp::create(b, global);
}

Value extractBits(Builder &b, UnpackOp unpack, int64_t position, unsigned width, unsigned at) {
  unsigned bits = at + width <= 32 ? 32 : 64;
  Value result = b.integer(b.getIntegerType(bits), 0);
  int64_t start = 0;
  for (Value piece : unpack.getPieces()) {
    int64_t wordBits = elementBits(piece.getType());
    for (unsigned word = 0; word < laneCount(piece.getType()); ++word, start += wordBits)
      if (start < position + width && position < start + wordBits)
        result =
            b.bitOr(b.shiftBy(b.resize(b.lane(piece, word), bits), start - position + at), result);
  }
  return result;
}

Value unpackLaneByLane(Builder &b, UnpackOp unpack) {
  unsigned bits = elementBits(unpack.getType()), width = unpack.getWidth();
  SmallVector<Value> lanes;
  for (int64_t position : unpack.getPositions())
    lanes.push_back(b.resize(b.bitAnd(extractBits(b, unpack, position, width),
                                      static_cast<int64_t>(llvm::maxUIntN(width))),
                             bits));
  return b.fromLanes(lanes);
}

Value lookUpInMemory(Builder &b, LookupOp lookup, unsigned addressSpace) {
  Value codes = b.resize(lookup.getCodes(), 32);
  std::optional<SmallVector<APInt>> entries = constantBits(lookup.getTable());
  SmallVector<Value> lanes;
  if (!entries) {
    for (unsigned lane = 0; lane < laneCount(codes.getType()); ++lane)
      lanes.push_back(LLVM::ExtractElementOp::create(b, lookup.getTable(), b.lane(codes, lane)));
    return b.fromLanes(lanes);
  }

  unsigned bits = elementBits(lookup.getType());
  IntegerType stored = b.getIntegerType(std::max(bits, 8U));
  for (APInt &entry : *entries)
    entry = entry.zext(stored.getWidth());
  auto contents =
      DenseElementsAttr::get(RankedTensorType::get({std::ssize(*entries)}, stored), *entries);
  Value table =
      addGlobal(b, LLVM::LLVMArrayType::get(stored, entries->size()), contents, addressSpace);
  for (unsigned lane = 0; lane < laneCount(codes.getType()); ++lane) {
    Value address = LLVM::GEPOp::create(b, table.getType(), stored, table, b.lane(codes, lane));
    auto load = LLVM::LoadOp::create(b, stored, address);
    load.setInvariant(true);
    lanes.push_back(load);
  }
  return b.bitcast(b.resize(b.fromLanes(lanes), bits), getElementTypeOrSelf(lookup.getType()));
}

Value loadTableRow(Builder &b, TableRowOp row, unsigned addressSpace) {
  auto rowType = LLVM::LLVMArrayType::get(row.getType().getElementType(), laneCount(row.getType()));
  Value rows =
      addGlobal(b, LLVM::LLVMArrayType::get(rowType, row.getRows().getType().getDimSize(0)),
                row.getRows(), addressSpace);
  Value address = LLVM::GEPOp::create(b, rows.getType(), rowType, rows, b.resize(row.getRow(), 32));
  return LLVM::LoadOp::create(b, row.getType(), address, elementBits(row.getType()) / 8);
}

Value tablePlane(Builder &b, Value table, unsigned first, unsigned width) {
  std::optional<SmallVector<APInt>> entries = constantBits(table);
  if (!entries)
    return b.resize(b.shiftRight(b.asBits(table), first), width);
  for (APInt &entry : *entries)
    entry = entry.lshr(first).zextOrTrunc(width);
  return b.constant(Builder::shapedLike(b.getIntegerType(width), table), *entries);
}

std::optional<APInt> splatValue(Value value) {
  std::optional<SmallVector<APInt>> lanes = constantBits(value);
  return lanes && llvm::all_equal(*lanes) ? std::optional(lanes->front()) : std::nullopt;
}

Value dotByMultiplyAdds(Builder &b, DotPairOp dot) {
  auto widen = [&](Value word, unsigned half) -> Value {
    if (dot.getElement().isBF16())
      return b.bitcast(half == 0 ? b.shiftLeft(word, 16) : b.bitAnd(word, -0x10000),
                       b.getF32Type());
    return arith::ExtFOp::create(b, b.getF32Type(), b.lane(asPair(b, word, b.getF16Type()), half));
  };
  Value sum = dot.getSum();
  for (unsigned half : {0, 1}) {
    Value left = widen(dot.getA(), half), right = widen(dot.getB(), half);
    sum = math::FmaOp::create(b, left, right, sum);
  }
  return sum;
}

Value dotByMultiplies(Builder &b, DotOp dot) {
  Value sums = dot.getSums();
  int64_t count = laneCount(sums.getType());
  int64_t terms = dot.getSquares() ? 8 : laneCount(dot.getWeights().getType()) / count;
  auto termOf = [&](Value operand, ArrayRef<int64_t> range, int64_t term, auto firstOf) {
    auto lanes = llvm::map_to_vector(llvm::seq(count), [&](int64_t sum) {
      return (dot.getSquares() ? firstOf(sum) : sum) * terms + term;
    });
    return b.resize(b.pick(operand, lanes), elementBits(sums.getType()), dot.readsAs(range, true));
  };
  for (int64_t term = 0; term < terms; ++term) {
    Value weights =
        termOf(dot.getWeights(), dot.getWeightRange(), term, [](int64_t sum) { return sum / 2; });
    Value activations = termOf(dot.getActivations(), dot.getActivationRange(), term,
                               [](int64_t sum) { return sum % 2; });
    sums = b.add(sums, b.mul(weights, activations));
  }
  return sums;
}

SmallVector<Value> asSignedBytes(Builder &b, Value words, bool isSigned) {
  if (isSigned)
    return {words};
  Value sixtyFours = b.integer(words.getType(), 0x40404040);
  return {b.bitXor(words, 0x80808080), sixtyFours, sixtyFours};
}

Value extendBFloat(Builder &b, Value value) {
  return b.bitcast(b.shiftLeft(b.resize(b.asBits(value), 32), 16), b.getF32Type());
}

Value roundToBFloat(Builder &b, Value value) {
  Value bits = b.asBits(value);
  Value rounded = b.add(b.add(bits, 0x7FFF), b.bitAnd(b.shiftRight(bits, 16), 1));
  rounded = b.select(b.isNaN(value), b.integer(bits.getType(), 0x7FC00000), rounded);
  return b.bitcast(b.resize(b.shiftRight(rounded, 16), 16), b.getBF16Type());
}

} // namespace fly
