// The part of LaneAnalysis that follows each bit from memory through masks, shifts and casts.
#include "Analysis/LaneAnalysis.h"

namespace fly {
namespace {

using Bits = SmallVector<BitSource, 8>;
using MaybeBits = std::optional<Bits>;

constexpr BitSource kZero = {BitSource::kConstant, 0};
constexpr BitSource kOne = {BitSource::kConstant, 1};
constexpr size_t kMaxFields = 3;
constexpr size_t kMaxOrigins = 1 << 14;
constexpr int64_t kFarthestElement = int64_t(1) << 40;

Bits bitsInLane(const LaneInfo &info, size_t lane) {
  if (!info.constant)
    return (*info.bits)[lane];
  const APInt &value = (*info.constant)[lane];
  return llvm::map_to_vector<8>(llvm::seq(value.getBitWidth()),
                                [&](unsigned bit) { return value[bit] ? kOne : kZero; });
}

/// Bit i of the result is bit i + `from` of the source, or `above` past its top.
Bits window(const Bits &source, int64_t from, unsigned width, BitSource above) {
  return llvm::map_to_vector<8>(llvm::seq<int64_t>(from, from + width), [&](int64_t bit) {
    return bit < 0 ? kZero : bit < std::ssize(source) ? source[bit] : above;
  });
}

/// A bitwise op for which `neutral` keeps the other bit and `absorbing`, if any, overrides it.
MaybeBits overlay(const Bits &left, const Bits &right, BitSource neutral,
                  std::optional<BitSource> absorbing) {
  Bits result;
  for (auto [a, b] : llvm::zip_equal(left, right)) {
    if (a == neutral || b == neutral)
      result.push_back(a == neutral ? b : a);
    else if (absorbing && (a == b || a == *absorbing || b == *absorbing))
      result.push_back(a == b ? a : *absorbing);
    else
      return std::nullopt;
  }
  return result;
}

MaybeBits moveBits(Operation *op, ArrayRef<const LaneInfo *> operands, size_t lane) {
  unsigned width = elementBits(op->getResult(0).getType());
  if (isa<arith::SelectOp>(op)) {
    if (!operands[0]->constant)
      return std::nullopt;
    return bitsInLane(*operands[(*operands[0]->constant)[lane].isOne() ? 1 : 2], lane);
  }
  Bits left = bitsInLane(*operands.front(), lane);
  if (isa<arith::ExtUIOp, arith::ExtSIOp, arith::TruncIOp, arith::BitcastOp>(op))
    return window(left, 0, width, isa<arith::ExtSIOp>(op) ? left.back() : kZero);
  if (isa<arith::AndIOp>(op))
    return overlay(left, bitsInLane(*operands[1], lane), kOne, kZero);
  if (isa<arith::OrIOp>(op))
    return overlay(left, bitsInLane(*operands[1], lane), kZero, kOne);
  if (isa<arith::XOrIOp, arith::AddIOp>(op))
    return overlay(left, bitsInLane(*operands[1], lane), kZero, std::nullopt);

  if (operands.size() != 2 || !operands[1]->constant)
    return std::nullopt;
  const APInt &number = (*operands[1]->constant)[lane];
  auto count = static_cast<int64_t>(number.getLimitedValue(width));
  if (isa<arith::ShLIOp>(op))
    return window(left, -count, width, kZero);
  if (isa<arith::ShRUIOp, arith::ShRSIOp>(op))
    return window(left, count, width, isa<arith::ShRSIOp>(op) ? left.back() : kZero);
  if (!number.isPowerOf2())
    return std::nullopt;
  int64_t exponent = number.logBase2();
  if (isa<arith::MulIOp, arith::DivUIOp>(op))
    return window(left, isa<arith::MulIOp>(op) ? -exponent : exponent, width, kZero);
  if (isa<arith::RemUIOp>(op))
    return window(window(left, 0, exponent, kZero), 0, width, kZero);
  return std::nullopt;
}

} // namespace

unsigned FieldLayout::usedBits() const {
  unsigned used = fields.empty() ? 0 : fields.back().firstBit + fields.back().width;
  for (const APInt &bits : constantBits.all())
    used = std::max(used, bits.getActiveBits());
  return used;
}

std::optional<LaneBits> LaneAnalysis::loadedBits(LoadOp load, const LaneIndex &offset) {
  auto [lowest, highest] = std::ranges::minmax(offset.offsets.all());
  if (elementBits(load.getType()) == 1 || context.origins.size() >= kMaxOrigins ||
      std::max(-lowest, highest) > kFarthestElement)
    return std::nullopt;
  const Origin *found = llvm::find_if(context.origins, [&](const Origin &origin) {
    return origin.buffer == load.getBuffer() && origin.offset == offset.base;
  });
  int64_t origin = found - context.origins.begin(), width = elementBits(load.getType());
  if (found == context.origins.end())
    context.origins.push_back({load.getBuffer(), offset.base});
  return LaneBits::build(offset.offsets.size(), [&](size_t lane) {
    return llvm::map_to_vector<8>(llvm::seq(width), [&](int64_t bit) {
      return BitSource{origin, offset.offsets[lane] * width + bit};
    });
  });
}

std::optional<LaneBits> LaneAnalysis::bitsOf(Operation *op, Operands operands) {
  if (auto load = dyn_cast<LoadOp>(op))
    return operands[1]->index ? loadedBits(load, *operands[1]->index) : std::nullopt;
  if (op->getResult(0).getType().isIndex() || elementBits(op->getResult(0).getType()) == 1)
    return std::nullopt;
  size_t count = 1;
  for (const LaneInfo *operand : operands) {
    if (!operand->constant && !operand->bits)
      return std::nullopt;
    count = std::max(count, operand->constant ? operand->constant->size() : operand->bits->size());
  }
  SmallVector<Bits, 1> result;
  for (size_t lane = 0; lane < count; ++lane) {
    MaybeBits moved = moveBits(op, operands, lane);
    if (!moved)
      return std::nullopt;
    result.push_back(std::move(*moved));
  }
  return LaneBits(std::move(result));
}

std::optional<Field> LaneAnalysis::soleFieldOf(Value value) {
  std::optional<FieldLayout> layout = fieldsOf(value);
  if (!layout || layout->fields.size() != 1 || layout->fields.front().firstBit != 0 ||
      std::ranges::any_of(layout->constantBits.all(), std::not_fn(&APInt::isZero)))
    return std::nullopt;
  return layout->fields.front();
}

std::optional<FieldLayout> LaneAnalysis::fieldsOf(Value value) {
  const std::optional<LaneBits> &bits = of(value).bits;
  if (!bits)
    return std::nullopt;
  FieldLayout layout;
  unsigned width = elementBits(value.getType());
  SmallVector<APInt, 1> constants(bits->size(), APInt(width, 0));
  for (unsigned bit = 0; bit < width; ++bit) {
    int origin = static_cast<int>((*bits)[0][bit].origin);
    Field *last = layout.fields.empty() ? nullptr : &layout.fields.back();
    bool continues = last && last->origin == origin && last->firstBit + last->width == bit;
    for (auto [lane, sources] : llvm::enumerate(bits->all())) {
      if (sources[bit].origin != origin)
        return std::nullopt;
      constants[lane].setBitVal(bit, sources[bit] == kOne);
      continues = continues && sources[bit].position == last->positions[lane] + last->width;
    }
    if (continues)
      ++last->width;
    else if (origin != BitSource::kConstant)
      layout.fields.push_back({origin, bit, 1, PerLane<int64_t>::build(bits->size(), [&](size_t i) {
                                 return int64_t((*bits)[i][bit].position);
                               })});
    if (layout.fields.size() > kMaxFields)
      return std::nullopt;
  }
  layout.constantBits = PerLane<APInt>(constants);
  return layout;
}

} // namespace fly
