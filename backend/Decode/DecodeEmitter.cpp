#include "Decode/DecodeEmitter.h"

#include "Decode/ByteLanes.h"
#include "Decode/LaneMasks.h"
#include "Decode/WideEntries.h"
#include "Schedule/Reduction.h"
#include "Transforms/Transforms.h"

namespace fly {
namespace {

bool isWholeChunks(Value buffer) {
  auto type = cast<BufferType>(buffer.getType());
  AffineExpr span = getAffineConstantExpr(1, type.getContext());
  unsigned symbols = cast<KernelOp>(buffer.getParentBlock()->getParentOp()).getSizeSymbols().size();
  for (auto [size, stride] : llvm::zip_equal(type.getSizes(), type.getStrides()))
    span = span + size * stride - stride;
  return type.getAlignment() % kChunkBytes == 0 &&
         simplifyAffineExpr(span, 0, symbols).isMultipleOf(kChunkBytes / elementBytes(buffer));
}

bool isWorthSharing(Operation *op, DecodeEmitter &acrossRuns) {
  const Machine &machine = acrossRuns.kernel.machine;
  // A CPU converts a vector of halves as fast as one, but runs that share one share its table too.
  if (isa<arith::ExtFOp>(op) && op->getOperand(0).getType().isF16() && !machine.isGpu()) {
    std::optional<FieldLayout> stored = acrossRuns.analysis.fieldsOf(op->getOperand(0));
    return stored && stored->fields.size() == 1 && acrossRuns.analysis.lanes > 1 &&
           stored->fields.front().positions[0] != stored->fields.front().positions[1];
  }
  return isa<arith::MulFOp, arith::AddFOp, arith::SubFOp, arith::DivFOp>(op) ||
         (!machine.isGpu() && isa<arith::SelectOp, arith::BitcastOp>(op));
}

} // namespace

DecodeEmitter::DecodeEmitter(ScheduledKernel &kernel, unsigned lanes, Region &region,
                             ArrayRef<LaneIndex> arguments, DecodeEmitter *parent)
    : kernel(kernel),
      analysis(kernel.context, lanes, parent ? &parent->analysis : nullptr, region, arguments),
      b(kernel.b), parent(parent), region(parent ? nullptr : &region), indices(arguments),
      tabulator(std::in_place, analysis, kernel.machine) {}

DecodeEmitter DecodeEmitter::forLane(unsigned lane) {
  return {kernel, 1, *region, llvm::map_to_vector(indices, [&](const LaneIndex &index) {
            return *LaneIndex::of(index[lane]);
          })};
}

DecodeEmitter::DecodeEmitter(DecodeEmitter &parent, const TablePlan &plan)
    : kernel(parent.kernel),
      analysis(kernel.context, plan.length, &parent.analysis,
               [&parent](Value value) { return parent.analysis.of(value).uniform; }),
      b(kernel.b), parent(&parent) {
  analysis.bindConstant(plan.code, plan.entries);
}

Value DecodeEmitter::emit(Value value) {
  if (analysis.isInherited(value))
    return parent->emit(value);
  if (Value known = values.lookup(value))
    return known;
  Location outer = b.getLoc();
  b.setLoc(value.getLoc());
  Value result = compute(value);
  b.setLoc(outer);
  if (analysis.of(value).uniform)
    result = b.lane(result, 0);
  return values[value] = result;
}

Value DecodeEmitter::emit(const IndexExpr &expr) {
  return kernel.indices.emit(expr, [&](int64_t variable) { return resolve(variable); });
}

Value DecodeEmitter::resolve(int64_t variable) {
  Value value = analysis.opaqueValue(variable);
  if (!value)
    return parent->resolve(variable);
  return b.resize(emit(value), elementBits(kernel.indices.getType()), /*isSigned=*/true);
}

Value DecodeEmitter::compute(Value value) {
  const LaneInfo &info = analysis.of(value);
  Type type = kernel.carrierOf(value.getType());
  if (info.constant) {
    auto lanes = llvm::map_to_vector(
        info.constant->all(), [&](const APInt &bits) { return bits.trunc(elementBits(type)); });
    return b.constant(Builder::withLanes(type, lanes.size()), lanes);
  }
  if (info.alias)
    return emit(info.alias);
  if (info.hasStructure() && value.getType().isIndex())
    return emitIndex(*info.index, type);
  if (isa<BlockArgument>(value))
    return kernel.argument(value);
  if (LaneMasks masks(*this, value); masks)
    return masks.emit();
  if (std::optional<FieldLayout> layout = analysis.fieldsOf(value)) {
    ByteLanes bytes(*this, value);
    return bytes ? bytes.emit() : emitFields(*layout, type);
  }
  if (auto [acrossRuns, lane] = shared; acrossRuns && info.uniform && type.isF32() &&
                                        isWorthSharing(value.getDefiningOp(), *acrossRuns))
    return b.lane(acrossRuns->emit(value), lane);
  if (std::optional<TablePlan> plan =
          tabulator && !info.uniform ? tabulator->plan(value) : std::nullopt)
    return emitTable(*plan, value);
  if (ByteLanes bytes(*this, value); bytes)
    return bytes.emit();
  if (WideEntries entries(*this, value); entries)
    return entries.emit();

  return llvm::TypeSwitch<Operation *, Value>(value.getDefiningOp())
      .Case([&](LoadOp load) { return emitGather(load); })
      .Case([&](ReduceOp reduce) { return emitSerialReduction(*this, reduce); })
      .Case([&](LookupOp lookup) -> Value {
        SmallVector<APInt> entries = *constantBits(lookup.getTable());
        Value table = b.constant(VectorType::get({std::ssize(entries)}, type), entries);
        Value codes = emit(lookup.getCodes());
        return LookupOp::create(b, Builder::shapedLike(type, codes), table, codes);
      })
      .Case([&](CheckIndexOp check) {
        Value inRange = isInRange(check),
              index = b.resize(emit(check.getValue()), elementBits(type));
        if (check->hasAttr(kReportedAttribute))
          return b.select(inRange, index, b.integer(index.getType(), 0));
        return emitCheck(inRange, Fault::IndexOutOfRange, index, 0);
      })
      .Case([&](CheckDivisorOp check) {
        Value divisor = emit(check.getValue());
        return emitCheck(b.compare(Builder::Predicate::ne, divisor, 0), Fault::DivisionByZero,
                         divisor, 1);
      })
      .Default([&](Operation *op) { return emitArithmetic(op); });
}

Value DecodeEmitter::emitIndex(const LaneIndex &index, Type type) {
  if (index.offsets.isUniform())
    return emit(index[0]);
  Value base = emit(index.base);
  return b.add(base, b.integers(type, index.offsets.all()));
}

Value DecodeEmitter::emitBits(int origin, ArrayRef<int64_t> positions, unsigned width,
                              Type container) {
  auto [buffer, offset] = kernel.context.origins[origin];
  auto read = ReadFieldsOp::create(b, Builder::withLanes(container, positions.size()),
                                   kernel.argument(buffer), emit(offset), positions, width,
                                   ScheduledKernel::alignmentOf(buffer, offset));
  if (read.getAlignment() < kernel.machine.accessAlignment && isWholeChunks(buffer))
    read->setAttr(kChunksAttribute, b.getUnitAttr());
  return read;
}

Value DecodeEmitter::emitFields(const FieldLayout &layout, Type type) {
  unsigned bits = std::max<unsigned>(8, llvm::PowerOf2Ceil(layout.usedBits()));
  Type container = b.getIntegerType(bits);
  auto constants = llvm::map_to_vector(layout.constantBits.all(),
                                       [&](const APInt &lane) { return lane.trunc(bits); });
  Value result = b.constant(Builder::withLanes(container, constants.size()), constants);
  for (const Field &field : layout.fields) {
    Value read = emitBits(field.origin, field.positions.all(), field.width, container);
    result = b.bitOr(b.shiftLeft(read, field.firstBit), result);
  }
  return b.bitcast(b.resize(result, elementBits(type)), type);
}

Value DecodeEmitter::emitPosition(const TablePlan &plan) {
  Value code = emit(plan.code);
  return b.resize(b.sub(code, b.constant(plan.code.getType(), plan.first)), 8);
}

Value DecodeEmitter::emitTable(const TablePlan &plan, Value value) {
  Value table = plan.rowCode ? emitTableRow(plan, value) : DecodeEmitter(*this, plan).emit(value);
  if (!isa<VectorType>(table.getType()))
    return table;
  Value position = emitPosition(plan);
  return LookupOp::create(b, Builder::shapedLike(getElementTypeOrSelf(table), position), table,
                          position);
}

Value DecodeEmitter::emitAcrossWave(Value value) {
  Value entries = emitTable(*tabulator->planAcrossWave(value), value);
  if (auto lookup = entries.getDefiningOp<LookupOp>())
    lookup.setAcrossWave(true);
  return b.broadcast(entries, analysis.lanes);
}

Value DecodeEmitter::emitTableRow(const TablePlan &plan, Value value) {
  SmallVector<APInt> rows = tabulateRows(analysis, plan, value);
  Type entry = b.getIntegerType(elementBits(value.getType()));
  auto matrix = RankedTensorType::get({std::ssize(rows) / plan.length, plan.length}, entry);
  Value row = TableRowOp::create(b, Builder::withLanes(entry, plan.length),
                                 DenseIntElementsAttr::get(matrix, rows), emit(plan.rowCode));
  return b.bitcast(row, kernel.carrierOf(value.getType()));
}

SmallVector<Value> DecodeEmitter::emitOffsets(LoadOp load) {
  Value offset = load.getOffset();
  auto stored = offset.getDefiningOp<arith::IndexCastOp>();
  // A CPU reads a stored index faster than it takes one out of a vector.
  if (stored && standsAlone() && !kernel.machine.isGpu() && !analysis.of(offset).uniform &&
      analysis.soleFieldOf(stored.getIn()))
    return llvm::map_to_vector(llvm::seq(analysis.lanes),
                               [&](unsigned lane) { return forLane(lane).emit(offset); });
  Value offsets = emit(offset);
  return llvm::map_to_vector(llvm::seq(laneCount(offsets.getType())),
                             [&](unsigned lane) { return b.lane(offsets, lane); });
}

/// A load whose lanes have no known relation, or a load of bools.
Value DecodeEmitter::emitGather(LoadOp load) {
  Value pointer = kernel.argument(load.getBuffer()), bits;
  unsigned bytes = elementBytes(pointer);
  Type element = b.getIntegerType(bytes * 8);
  if (const std::optional<LaneIndex> &index = analysis.of(load.getOffset()).index) {
    auto positions = llvm::map_to_vector(index->offsets.all(),
                                         [&](int64_t offset) { return offset * bytes * 8; });
    bits = ReadFieldsOp::create(b, Builder::withLanes(element, positions.size()), pointer,
                                emit(index->base), positions, bytes * 8,
                                ScheduledKernel::alignmentOf(load.getBuffer(), index->base));
  } else {
    unsigned alignment = ScheduledKernel::alignmentOf(load.getBuffer(), 1);
    bits = b.fromLanes(llvm::map_to_vector(emitOffsets(load), [&](Value offset) -> Value {
      return ReadOp::create(b, element, pointer, offset, 0, alignment);
    }));
  }
  if (load.getType().isInteger(1))
    return b.compare(Builder::Predicate::ne, bits, 0);
  return b.bitcast(bits, kernel.carrierOf(load.getType()));
}

Value DecodeEmitter::isInRange(CheckIndexOp check) {
  Value position = emit(check.getValue());
  return b.compare(Builder::Predicate::ult, position, b.resize(emit(check.getSize()), 64));
}

Value DecodeEmitter::holdsInEveryLane(Value condition) {
  if (!isa<VectorType>(condition.getType()))
    return condition;
  return vector::ReductionOp::create(b, vector::CombiningKind::AND, condition);
}

Value DecodeEmitter::emitCheck(Value condition, Fault fault, Value value, int64_t fallback) {
  AssertOp::create(b, holdsInEveryLane(condition), fault);
  return b.select(condition, value, b.integer(value.getType(), fallback));
}

/// Of other ops than these, a NaN's payload might lie in the bits that are dropped.
bool DecodeEmitter::needsNoRounding(Operation *op) {
  auto round = dyn_cast<arith::TruncFOp>(op);
  if (!round || kernel.machine.roundsToBFloat || !round.getType().isBF16() ||
      !round.getIn().getType().isF32() ||
      !isa_and_present<arith::MulFOp, arith::SIToFPOp>(round.getIn().getDefiningOp()))
    return false;
  DecodeEmitter *owner = tabulator || !parent ? this : parent;
  return owner->tabulator && owner->tabulator->isExact(round.getIn(), b.getBF16Type());
}

Value DecodeEmitter::emitArithmetic(Operation *op) {
  SmallVector<Value, 3> operands;
  unsigned lanes = 1;
  for (Value operand : op->getOperands()) {
    operands.push_back(emit(operand));
    lanes = std::max(lanes, laneCount(operands.back().getType()));
  }
  Type type = op->getResult(0).getType(), carrier = kernel.carrierOf(type);
  if (isa<arith::SelectOp>(op))
    return b.select(operands[0], operands[1], operands[2]);
  if (isa<arith::BitcastOp>(op))
    return b.bitcast(operands[0], carrier);
  if (isa<arith::IndexCastOp>(op))
    return b.resize(operands[0], elementBits(carrier), /*isSigned=*/true);
  if (needsNoRounding(op))
    return b.topHalves(operands[0]);
  if (isa<arith::ExtFOp>(op))
    operands[0] = b.bitcast(operands[0], op->getOperand(0).getType());

  for (Value &operand : operands)
    operand = b.broadcast(operand, lanes);
  Operation *copy = b.clone(*op);
  copy->setOperands(operands);
  copy->getResult(0).setType(Builder::withLanes(isa<arith::TruncFOp>(op) ? type : carrier, lanes));
  return b.bitcast(copy->getResult(0), carrier);
}

Value DecodeEmitter::storedBits(StoreOp store) {
  Value bits = b.resize(b.asBits(emit(store.getValue())), elementBytes(store.getBuffer()) * 8);
  return b.broadcast(bits, analysis.lanes);
}

void DecodeEmitter::emitStore(StoreOp store) {
  const std::optional<LaneIndex> &index = analysis.of(store.getOffset()).index;
  Value bits = storedBits(store), offsets = index ? emit(index->base) : emit(store.getOffset());
  // A CPU goes on after a fault, and must not overwrite the element that stands in for a bad index.
  Value isSafe;
  llvm::SetVector<Value> behind;
  if (!kernel.machine.isGpu())
    behind.insert(store.getOffset());
  for (size_t next = 0; next < behind.size(); ++next) {
    Operation *op = behind[next].getDefiningOp();
    if (auto check = dyn_cast_if_present<CheckIndexOp>(op)) {
      Value inRange = holdsInEveryLane(isInRange(check));
      isSafe = isSafe ? b.bitAnd(isSafe, inRange) : inRange;
    } else if (op) {
      behind.insert_range(op->getOperands());
    }
  }
  if (isSafe)
    b.ifThen(isSafe, [&] { emitWrites(store, bits, offsets); });
  else
    emitWrites(store, bits, offsets);
}

void DecodeEmitter::emitWrites(StoreOp store, Value bits, Value offsets) {
  Value buffer = store.getBuffer(), pointer = kernel.argument(buffer);
  const std::optional<LaneIndex> &index = analysis.of(store.getOffset()).index;
  if (!index) {
    for (unsigned lane = 0; lane < analysis.lanes; ++lane)
      WriteOp::create(b, b.lane(bits, lane), pointer, b.lane(offsets, lane), 0,
                      ScheduledKernel::alignmentOf(buffer, 1));
    return;
  }
  unsigned bytes = elementBytes(buffer);
  for (unsigned first = 0, count = 0; first < analysis.lanes; first += count) {
    unsigned alignment = ScheduledKernel::alignmentOf(buffer, (*index)[first]);
    unsigned widest =
        alignment < kernel.machine.accessAlignment ? alignment : kernel.machine.widestAccess;
    count = 1;
    while (first + count < analysis.lanes && (count + 1) * bytes <= widest &&
           index->offsets[first + count] == index->offsets[first] + count)
      ++count;
    count = llvm::bit_floor(count);
    WriteOp::create(b, b.slice(bits, first, count), pointer, offsets, index->offsets[first] * bytes,
                    alignment);
  }
}

} // namespace fly
