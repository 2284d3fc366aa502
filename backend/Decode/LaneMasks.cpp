#include "Decode/LaneMasks.h"

#include "Analysis/Evaluate.h"

namespace fly {
namespace {

/// Bounds the work for each condition.
constexpr size_t kMostMaskOps = 32;

} // namespace

LaneMasks::LaneMasks(DecodeEmitter &emitter, Value value) : LaneMasks(emitter) {
  const Machine &machine = emitter.kernel.machine;
  if (machine.isGpu() || !machine.permutesOnlyBytes || analysis.lanes != machine.vectorFloats ||
      !value.getDefiningOp<arith::CmpIOp>() || analysis.of(value).uniform || !emitter.standsAlone())
    return;
  Value shared = findShared(value);
  if (Value code = shared ? findCode(shared) : Value())
    plan = Tabulator(analysis, machine).entriesOf(code);
  if (plan)
    tabulate(value);
}

std::optional<SharedBits> LaneMasks::bitsOf(DecodeEmitter &emitter, Value condition) {
  LaneMasks masks(emitter);
  SharedBits bits = {masks.findShared(condition), {}};
  if (!bits.shared || !bits.shared.getType().isInteger() ||
      emitter.analysis.context.facts.of(bits.shared).range.getActiveBits() > 8)
    return std::nullopt;
  masks.plan = emitter.tables().entriesOf(bits.shared);
  if (masks.plan)
    masks.tabulate(condition);
  if (!masks)
    return std::nullopt;
  unsigned lanes = emitter.analysis.lanes;
  auto follows = [&](unsigned lane, unsigned bit, bool isFlipped) {
    return llvm::all_of(llvm::seq(masks.plan->length), [&](size_t entry) {
      bool isSet = (masks.plan->entries[entry].getZExtValue() >> bit & 1) != 0;
      return (isSet != isFlipped) == masks.rows[entry * lanes + lane].isAllOnes();
    });
  };
  for (bool isFlipped : {false, true}) {
    bits = {bits.shared, {}, uint8_t(isFlipped ? 0xFF : 0)};
    for (unsigned lane = 0; lane < lanes; ++lane)
      for (unsigned bit = 0; bit < 8 && bits.positions.size() == lane; ++bit)
        if (follows(lane, bit, isFlipped))
          bits.positions.push_back(bit);
    if (bits.positions.size() == lanes)
      return bits;
  }
  return std::nullopt;
}

Value LaneMasks::findShared(Value condition) {
  Value shared;
  llvm::SetVector<Value> behind;
  behind.insert(condition);
  for (size_t next = 0; next < behind.size(); ++next) {
    Value value = behind[next];
    const LaneInfo &info = analysis.of(value);
    Operation *op = value.getDefiningOp();
    if (info.constant) {
      if (!info.uniform)
        constants.push_back(value);
    } else if (info.uniform && !shared) {
      shared = value;
    } else if (info.uniform || !op || !isArithmetic(op) || next > kMostMaskOps) {
      return {};
    } else if (info.alias) {
      behind.insert(info.alias);
    } else {
      behind.insert_range(op->getOperands());
    }
  }
  return shared;
}

Value LaneMasks::findCode(Value shared) {
  Value earliest;
  llvm::SetVector<Value> inputs;
  inputs.insert(shared);
  for (size_t steps = 0; steps < kMostMaskOps && !inputs.empty(); ++steps) {
    if (llvm::any_of(inputs, [&](Value each) {
          return !each.getDefiningOp() || each.getParentBlock() != shared.getParentBlock();
        }))
      break;
    Value last = *llvm::max_element(inputs, [](Value first, Value second) {
      return first.getDefiningOp()->isBeforeInBlock(second.getDefiningOp());
    });
    if (inputs.size() == 1 && last.getType().isInteger() &&
        !analysis.context.facts.of(last).range.isSizeLargerThan(kMaxEntries))
      earliest = last;
    if (!isArithmetic(last.getDefiningOp()))
      break;
    inputs.remove(last);
    for (Value operand : last.getDefiningOp()->getOperands())
      if (!analysis.of(operand).constant)
        inputs.insert(operand);
  }
  return earliest;
}

void LaneMasks::tabulate(Value condition) {
  size_t lanes = analysis.lanes, count = lanes * plan->length;
  LaneAnalysis all(analysis.context, count, &analysis, [&](Value each) {
    const LaneInfo &info = analysis.of(each);
    return info.constant && info.uniform;
  });
  all.bindConstant(plan->code, PerLane<APInt>::build(count, [&](size_t entry) {
                     return plan->entries[entry / lanes];
                   }));
  for (Value each : constants) {
    const PerLane<APInt> &byLane = *analysis.of(each).constant;
    all.bindConstant(
        each, PerLane<APInt>::build(count, [&](size_t entry) { return byLane[entry % lanes]; }));
  }
  if (const std::optional<PerLane<APInt>> &results = all.of(condition).constant)
    for (size_t entry = 0; entry < count; ++entry)
      rows.push_back((*results)[entry].sext(8));
}

Value LaneMasks::emit() {
  Builder &b = emitter.kernel.b;
  int64_t lanes = analysis.lanes;
  auto matrix = RankedTensorType::get({std::ssize(rows) / lanes, lanes}, b.getI8Type());
  Value row =
      TableRowOp::create(b, Builder::withLanes(b.getI8Type(), lanes),
                         DenseIntElementsAttr::get(matrix, rows), emitter.emitPosition(*plan));
  return b.compare(Builder::Predicate::slt, row, 0);
}

} // namespace fly
