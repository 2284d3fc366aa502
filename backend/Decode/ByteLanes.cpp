#include "Decode/ByteLanes.h"

namespace fly {
namespace {

constexpr unsigned kQuad = 4;

/// Four copies of `field`, `distance` bits apart.
uint32_t repeated(uint32_t field, int64_t distance) {
  return field | field << distance | field << 2 * distance | field << 3 * distance;
}

/// Whether one multiplication moves four fields that are `distance` bits apart into four bytes.
bool spreadsWithoutCarry(unsigned width, int64_t distance) {
  auto field = static_cast<uint32_t>(llvm::maxUIntN(width));
  uint32_t sources = repeated(field, distance);
  for (uint32_t bits = sources; bits != 0; bits = (bits - 1) & sources) {
    uint32_t wanted = 0;
    for (unsigned slot = 0; slot < kQuad; ++slot)
      wanted |= (bits >> slot * distance & field) << 8 * slot;
    if ((bits * repeated(1, 8 - distance) & repeated(field, 8)) != wanted)
      return false;
  }
  return true;
}

} // namespace

ByteLanes::ByteLanes(DecodeEmitter &emitter, Value code, bool takesOneField)
    : emitter(emitter), analysis(emitter.analysis), b(emitter.kernel.b), code(code) {
  if (!emitter.kernel.machine.isGpu() || analysis.lanes % kQuad != 0 ||
      !code.getType().isInteger() || analysis.of(code).uniform || activeBits(code) > 8)
    return;
  std::optional<FieldLayout> layout = analysis.fieldsOf(code);
  if (!layout || layout->fields.size() > 1 || takesOneField)
    recipe = bytesOf(code);
}

unsigned ByteLanes::activeBits(Value value) const {
  return analysis.context.facts.of(value).range.getActiveBits();
}

SmallVector<int64_t> ByteLanes::positions() const {
  SmallVector<int64_t> bits(order.size());
  for (auto [byte, lane] : llvm::enumerate(order))
    bits[lane] = 8 * static_cast<int64_t>(byte);
  return bits;
}

Value ByteLanes::emit() {
  Value bytes = UnpackOp::create(b, Builder::withLanes(b.getI8Type(), analysis.lanes), emitWords(),
                                 positions(), std::max(activeBits(code), 1U));
  return b.resize(bytes, elementBits(code.getType()));
}

Value ByteLanes::inEachByte(Value number) {
  return b.mul(b.bitAnd(b.resize(number, 32), 0xFF), kEachByte);
}

ByteLanes::Recipe ByteLanes::bytesOf(Value value) {
  const LaneInfo &info = analysis.of(value);
  if (opsLeft-- <= 0 || !value.getType().isInteger() || elementBits(value.getType()) < 8)
    return nullptr;
  if (info.uniform)
    return [this, value] { return inEachByte(emitter.emit(value)); };
  if (info.alias)
    return bytesOf(info.alias);
  if (std::optional<FieldLayout> layout = analysis.fieldsOf(value))
    return bytesOfFields(*layout);

  Operation *op = value.getDefiningOp();
  if (isa_and_present<arith::ExtUIOp, arith::TruncIOp>(op))
    return bytesOf(op->getOperand(0));
  if (isa_and_present<arith::ShLIOp, arith::ShRUIOp>(op))
    return bytesOfShift(op);
  if (!isa_and_present<arith::AndIOp, arith::OrIOp, arith::XOrIOp>(op))
    return nullptr;
  Recipe left = bytesOf(op->getOperand(0)), right = left ? bytesOf(op->getOperand(1)) : nullptr;
  if (!right)
    return nullptr;
  return [this, op, left, right] {
    Value first = left(), second = right();
    return isa<arith::AndIOp>(op)  ? b.bitAnd(first, second)
           : isa<arith::OrIOp>(op) ? b.bitOr(first, second)
                                   : b.bitXor(first, second);
  };
}

ByteLanes::Recipe ByteLanes::bytesOfShift(Operation *op) {
  Value source = op->getOperand(0), amount = op->getOperand(1);
  bool goesLeft = isa<arith::ShLIOp>(op);
  if (!analysis.of(amount).uniform || activeBits(amount) > 3 ||
      (!goesLeft && activeBits(source) > 8))
    return nullptr;
  Recipe bytes = bytesOf(source);
  if (!bytes)
    return nullptr;
  return [this, bytes, amount, goesLeft] {
    Value count = b.resize(emitter.emit(amount), 32);
    auto shift = [&](Value bits) {
      return goesLeft ? b.shiftLeft(bits, count) : b.shiftRight(bits, count);
    };
    Value moved = shift(bytes());
    return b.bitAnd(moved, inEachByte(shift(b.integer(b.getI32Type(), 0xFF))));
  };
}

ByteLanes::Recipe ByteLanes::bytesOfFields(const FieldLayout &layout) {
  if (layout.fields.empty() || layout.usedBits() > 8 || !layout.constantBits.isUniform())
    return nullptr;
  if (order.empty()) {
    const PerLane<int64_t> &positions = layout.fields.front().positions;
    order = llvm::to_vector(llvm::seq(analysis.lanes));
    std::ranges::sort(order, {}, [&](unsigned lane) {
      return std::tuple(positions[lane] & 7, positions[lane], lane);
    });
  }
  SmallVector<SmallVector<Recipe, 3>> quads;
  for (unsigned first = 0; first < analysis.lanes; first += kQuad) {
    quads.push_back(llvm::map_to_vector<3>(layout.fields, [&](const Field &field) {
      return bytesOfQuad(field, ArrayRef(order).slice(first, kQuad));
    }));
    if (llvm::is_contained(quads.back(), nullptr))
      return nullptr;
  }
  return [this, quads, constant = layout.constantBits[0].getZExtValue()] {
    return b.fromLanes(llvm::map_to_vector(quads, [&](ArrayRef<Recipe> fields) {
      Value word = b.integer(b.getI32Type(), static_cast<int64_t>(constant) * kEachByte);
      for (const Recipe &field : fields)
        word = b.bitOr(field(), word);
      return word;
    }));
  };
}

ByteLanes::Recipe ByteLanes::bytesOfQuad(const Field &field, ArrayRef<unsigned> lanes) {
  int64_t first = field.positions[lanes[0]], distance = field.positions[lanes[1]] - first;
  for (auto [slot, lane] : llvm::enumerate(lanes))
    if (field.positions[lane] != first + distance * static_cast<int64_t>(slot))
      return nullptr;
  int origin = field.origin;
  int64_t inByte = first & 7, firstBit = field.firstBit, width = field.width;
  auto ones = static_cast<uint32_t>(llvm::maxUIntN(width));
  int64_t wanted = repeated(ones << firstBit, 8);
  if (distance == 8 && inByte + width <= 8)
    return [=, this] {
      Value word = emitter.emitBits(origin, first - inByte, 32, b.getI32Type());
      return b.bitAnd(b.shiftBy(word, firstBit - inByte), wanted);
    };
  if (distance < width || distance >= 8 || width > 2 || !spreadsWithoutCarry(width, distance))
    return nullptr;
  return [=, this] {
    Value word = emitter.emitBits(origin, first, 3 * distance + width, b.getI32Type());
    int64_t copies = repeated(1U << firstBit, 8 - distance);
    return b.bitAnd(b.mul(b.bitAnd(word, int64_t(repeated(ones, distance))), copies), wanted);
  };
}

} // namespace fly
