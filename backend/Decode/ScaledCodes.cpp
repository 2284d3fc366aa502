#include "Decode/ScaledCodes.h"

namespace fly {

ScaledCodes::ScaledCodes(DecodeEmitter &emitter, Value weight)
    : emitter(emitter), b(emitter.kernel.b), weight(weight) {
  constexpr size_t kMaxSteps = 10;
  LaneAnalysis &analysis = emitter.analysis;
  if (emitter.kernel.machine.conversions.empty())
    return;
  for (Value value = weight; steps.size() <= kMaxSteps && !value.getType().isF64();) {
    value = analysis.unaliased(value);
    source = findSource(value);
    Operation *op = value.getDefiningOp();
    if (source || !isa_and_present<arith::MulFOp, arith::AddFOp, arith::SubFOp, arith::ExtFOp,
                                   arith::TruncFOp>(op))
      return;
    auto varying = llvm::filter_to_vector(op->getOperands(),
                                          [&](Value each) { return !analysis.of(each).uniform; });
    if (varying.size() != 1 || (isa<arith::SubFOp>(op) && varying.front() != op->getOperand(0)))
      return;
    steps.push_back(op);
    value = varying.front();
  }
}

std::optional<ScaledCodes::Source> ScaledCodes::findSource(Value value) {
  Tabulator &tables = emitter.tables();
  if (std::optional<CodeTable> table = tables.constantTable(value))
    if (std::optional<Source> found = findConverted(*table))
      return found;
  // A whole number less a zero point, where the difference does not wrap.
  auto convert = value.getDefiningOp<arith::SIToFPOp>();
  auto difference = convert ? convert.getIn().getDefiningOp<arith::SubIOp>() : nullptr;
  if (difference && emitter.analysis.of(difference.getRhs()).uniform) {
    auto isShort = [&](Value integer) {
      int64_t limit = elementBits(integer.getType()) == 8 ? 63 : 1 << 12;
      Interval range = emitter.analysis.context.facts.of(integer).signedInterval();
      return range.low >= -limit && range.high <= limit;
    };
    std::optional<CodeTable> table = tables.constantTable(difference.getLhs());
    std::optional<Source> found = table ? findConverted(*table) : std::nullopt;
    if (found && llvm::all_of(difference->getOperands(), isShort)) {
      found->zero = difference.getRhs();
      return found;
    }
  }
  if (value.getType().isF32() && tables.planAcrossWave(value))
    return Source{.value = value, .codes = CodeTable()};
  return std::nullopt;
}

std::optional<ScaledCodes::Source> ScaledCodes::findConverted(const CodeTable &table) {
  ArrayRef<CodeFormat> formats = emitter.kernel.machine.conversions;
  if (!llvm::all_of(table.values, [](std::optional<double> entry) { return entry.has_value(); }))
    return std::nullopt;
  auto values = llvm::map_to_vector(table.values, [](auto entry) { return *entry; });
  uint32_t top = values.size() / 2;
  // No sum shows the sign of a zero.
  SmallVector<double> withSign(values);
  if (withSign[top] == 0)
    withSign[top] = -0.0;
  if (std::optional<Conversion> whole = findFloatConversion(formats, withSign))
    return Source{.codes = table, .format = whole->format, .isNative = true, .scale = whole->scale};

  // A format's subnormals and first normal values are evenly spaced, as whole numbers are.
  auto whole = llvm::to_vector_of<double>(llvm::seq(values.size()));
  std::optional<FieldLayout> layout = emitter.analysis.fieldsOf(table.code);
  bool isPacked = layout && layout->fields.size() == 1 && table.first.isZero();
  Conversion ramp = *findConversion(isPacked ? formats : ArrayRef(CodeFormat::Byte), whole);
  for (uint32_t flip : {0U, top}) {
    double base = values[flip], step = values[flip ^ 1] - base;
    if (static_cast<float>(step) == step &&
        llvm::all_of(llvm::seq<uint32_t>(values.size()),
                     [&](uint32_t code) { return values[code] == base + step * (code ^ flip); }))
      return Source{.codes = table,
                    .format = ramp.format,
                    .flip = flip,
                    .scale = step * ramp.scale,
                    .offset = base};
  }
  return std::nullopt;
}

/// The lanes in the pairs that conversions give, which arithmetic on pairs then need not move.
SmallVector<int64_t> ScaledCodes::convertedOrder() {
  auto order = llvm::to_vector(llvm::seq<int64_t>(emitter.analysis.lanes));
  std::optional<FieldLayout> layout =
      source->format ? emitter.analysis.fieldsOf(source->codes.code) : std::nullopt;
  if (!layout || layout->fields.size() != 1 || source->format == CodeFormat::Byte)
    return order;
  const PerLane<int64_t> &positions = layout->fields.front().positions;
  int64_t slot = bitsOf(*source->format), lowest = *llvm::min_element(positions.all());
  auto key = [&](int64_t lane) {
    return std::pair((positions[lane] - lowest) % slot, positions[lane]);
  };
  llvm::sort(order, [&](int64_t first, int64_t second) { return key(first) < key(second); });
  return order;
}

ScaledCodes::Affine ScaledCodes::emitSource() {
  Type f32 = b.getF32Type();
  if (!source->format)
    return {.values = emitter.emitAcrossWave(source->value)};
  const CodeTable &codes = source->codes;
  Value position = b.sub(emitter.emit(codes.code), b.constant(codes.code.getType(), codes.first));
  position = b.bitXor(b.resize(position, 8), source->flip);
  auto entries = llvm::map_to_vector(llvm::seq<uint32_t>(codes.values.size()), [&](uint32_t code) {
    return APInt::floatToBits(static_cast<float>(valueOf(*source->format, code)));
  });
  Affine affine;
  if (source->format == CodeFormat::Byte && !emitter.analysis.fieldsOf(codes.code))
    affine.values = arith::UIToFPOp::create(b, Builder::shapedLike(f32, position), position);
  else
    affine.values =
        LookupOp::create(b, Builder::shapedLike(f32, position),
                         b.constant(Builder::withLanes(f32, entries.size()), entries), position);
  if (source->scale != 1)
    affine.scale = b.real(f32, source->scale);
  if (source->offset != 0 || source->zero)
    affine.offset = b.real(f32, source->offset);
  if (source->zero) {
    Value zero = b.resize(emitter.emit(source->zero), 32, /*isSigned=*/true);
    affine.offset = b.binary<arith::SubFOp>(affine.offset, arith::SIToFPOp::create(b, f32, zero));
  }
  affine.hasShortOffset =
      std::abs(source->offset) <= 4096 && source->offset == std::floor(source->offset);
  return affine;
}

ScaledCodes::Affine ScaledCodes::apply(Affine affine, Operation *op) {
  Type type = op->getResult(0).getType();
  if (isa<arith::ExtFOp>(op) ||
      (isa<arith::TruncFOp>(op) &&
       emitter.tables().isExact(op->getOperand(0), cast<FloatType>(type))))
    return affine;
  if (isa<arith::TruncFOp>(op)) {
    Value values = evaluate(affine);
    if (type.isBF16() && !emitter.kernel.machine.roundsToBFloat)
      return {.values = roundToBFloat(values)};
    Value rounded = arith::TruncFOp::create(b, Builder::shapedLike(type, values), values);
    return {.values = arith::ExtFOp::create(b, values.getType(), rounded)};
  }

  Value shared = op->getOperand(emitter.analysis.of(op->getOperand(0)).uniform ? 0 : 1);
  Value number = emitter.emit(shared);
  bool multiplies = isa<arith::MulFOp>(op);
  if (affine.offset &&
      !(multiplies && affine.hasShortOffset && shared.getDefiningOp<arith::ExtFOp>()))
    affine = {.values = evaluate(affine)};
  affine.hasShortOffset = false;
  if (!multiplies) {
    affine.offset = isa<arith::SubFOp>(op) ? negate(number) : number;
    return affine;
  }
  auto extended = shared.getDefiningOp<arith::ExtFOp>();
  overflows |= (affine.scale || affine.offset) && !(extended && extended.getIn().getType().isF16());
  affine.scale = affine.scale ? b.binary<arith::MulFOp>(affine.scale, number) : number;
  if (affine.offset)
    affine.offset = b.binary<arith::MulFOp>(affine.offset, number);
  return affine;
}

/// A plain negation would become a modifier of a float16 source, which AMD's emulator misreads.
Value ScaledCodes::negate(Value number) {
  Value zero = b.real(number.getType(), 0);
  auto product = number.getDefiningOp<arith::MulFOp>();
  if (!product || !product.getLhs().getDefiningOp<arith::UIToFPOp>())
    return b.binary<arith::SubFOp>(zero, number);
  return math::FmaOp::create(b, arith::NegFOp::create(b, product.getLhs()), product.getRhs(), zero);
}

Value ScaledCodes::evaluate(const Affine &affine) {
  if (!affine.scale && !affine.offset)
    return affine.values;
  return fma(affine.values, affine.scale ? affine.scale : b.real(b.getF32Type(), 1),
             affine.offset ? affine.offset : b.real(b.getF32Type(), -0.0));
}

Value ScaledCodes::fma(Value left, Value right, Value addend) {
  unsigned lanes = laneCount(left.getType());
  return math::FmaOp::create(b, left, b.broadcast(right, lanes), b.broadcast(addend, lanes));
}

/// Beside 2^16 times itself, a float32 keeps only a bfloat16's bits, rounded to nearest even.
Value ScaledCodes::roundToBFloat(Value values) {
  overflows = true;
  Value shift = b.real(b.getF32Type(), 0x1p16), back = b.real(b.getF32Type(), 1 - 0x1p16);
  return fma(values, shift, evaluate({.values = values, .scale = back}));
}

Value ScaledCodes::emit() {
  Affine affine = emitSource();
  SmallVector<int64_t> order = convertedOrder(), back(order.size());
  for (auto [position, lane] : llvm::enumerate(order))
    back[lane] = static_cast<int64_t>(position);
  affine.values = b.pick(b.broadcast(affine.values, order.size()), order);
  // The last rounding packs any two lanes.
  bool endsInRounding = !steps.empty() && isa<arith::TruncFOp>(steps.front()) &&
                        (weight.getType().isF16() || emitter.kernel.machine.roundsToBFloat);
  for (Operation *op : llvm::reverse(ArrayRef(steps).drop_front(endsInRounding ? 1 : 0)))
    affine = apply(affine, op);
  Value values = b.pick(evaluate(affine), back);
  if (weight.getType().isF32())
    return values;
  if (weight.getType().isBF16() && !endsInRounding)
    return b.topHalves(values);
  return b.asBits(
      arith::TruncFOp::create(b, Builder::shapedLike(weight.getType(), values), values));
}

} // namespace fly
