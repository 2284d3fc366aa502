// A GPU thread stalls only when it uses what it has asked for. So a loop that asks for its data
// some turns ahead keeps the memory busy while it computes. Moving a register counts as using it,
// which is why the loop is unrolled and each turn ahead has registers of its own.
#include "Dialect/Builder.h"
#include "Transforms/Transforms.h"

#include "mlir/IR/IRMapping.h"

namespace fly {
namespace {

constexpr int64_t kMaxRegisters = 128;

bool readsDeviceMemory(Operation *op) {
  auto read = dyn_cast<ReadOp>(op);
  return read && !read.getPointer().getType().getShared();
}

bool isPlain(Operation *op) { return op->getNumRegions() == 0 && isMemoryEffectFree(op); }

class Prefetcher {
public:
  Prefetcher(scf::ForOp loop, int64_t turns) : loop(loop), b(loop), turns(turns) {}

  void run(int64_t wantedDepth) {
    hoistInvariants();
    findEarlyOps();
    int64_t registers = 1;
    for (Operation *read : reads)
      registers += llvm::divideCeil(totalBits(read->getResult(0).getType()), 32);
    depth = std::clamp<int64_t>(kMaxRegisters / registers, 1, std::min(wantedDepth, turns));

    SmallVector<Value> carried(loop.getInitArgs());
    for (int64_t turn = 0; turn < depth; ++turn)
      carried.append(fetch(number(turn)));
    auto round = [&](Value first, ValueRange state) { return emitRound(first, state); };
    carried = depth == turns ? round(number(0), carried)
                             : b.loop(number(0), number(turns), number(depth), carried, round);
    loop->replaceAllUsesWith(ArrayRef(carried).take_front(loop.getNumResults()));
    loop.erase();
  }

private:
  Value number(int64_t value) { return b.integer(loop.getInductionVar().getType(), value); }

  /// The loop runs at least once, and no kernel writes what it reads from device memory.
  void hoistInvariants() {
    for (Operation &op : llvm::make_early_inc_range(loop.getBody()->without_terminator()))
      if ((isPlain(&op) || readsDeviceMemory(&op) || isa<AssertOp>(op)) &&
          llvm::all_of(op.getOperands(), [&](Value v) { return loop.isDefinedOutsideOfLoop(v); }))
        op.moveBefore(loop);
  }

  /// The reads whose addresses follow from the turn alone, and the arithmetic that may lead there.
  void findEarlyOps() {
    DenseSet<Value> known = {loop.getInductionVar()};
    auto isKnown = [&](Value v) { return known.contains(v) || loop.isDefinedOutsideOfLoop(v); };
    for (Operation &op : loop.getBody()->without_terminator()) {
      if (!llvm::all_of(op.getOperands(), isKnown))
        continue;
      if (readsDeviceMemory(&op)) {
        reads.insert(&op);
      } else if (isPlain(&op)) {
        addressing.push_back(&op);
        known.insert_range(op.getResults());
      }
    }
  }

  SmallVector<Value> fetch(Value turn) {
    IRMapping mapping;
    mapping.map(loop.getInductionVar(), turn);
    for (Operation *op : addressing)
      b.clone(*op, mapping);
    return llvm::map_to_vector(
        reads, [&](Operation *read) -> Value { return b.clone(*read, mapping)->getResult(0); });
  }

  SmallVector<Value> compute(Value turn, ValueRange state, ValueRange fetched) {
    IRMapping mapping;
    mapping.map(loop.getInductionVar(), turn);
    mapping.map(loop.getRegionIterArgs(), state);
    for (auto [read, value] : llvm::zip_equal(reads, fetched))
      mapping.map(read->getResult(0), value);
    for (Operation &op : loop.getBody()->without_terminator())
      if (!reads.contains(&op))
        b.clone(op, mapping);
    return llvm::map_to_vector(loop.getYieldedValues(),
                               [&](Value value) { return mapping.lookupOrDefault(value); });
  }

  SmallVector<Value> ifTurnExists(Value turn, ValueRange otherwise,
                                  function_ref<SmallVector<Value>()> body) {
    if (otherwise.empty())
      return {};
    Value exists = b.compare(Builder::Predicate::ult, turn, turns);
    auto branch = scf::IfOp::create(b, otherwise.getTypes(), exists, /*withElseRegion=*/true);
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPointToStart(branch.thenBlock());
    scf::YieldOp::create(b, body());
    b.setInsertionPointToStart(branch.elseBlock());
    scf::YieldOp::create(b, otherwise);
    return branch.getResults();
  }

  /// `carried` is the loop's own state, and then what has been fetched for each turn of the round.
  SmallVector<Value> emitRound(Value first, ValueRange carried) {
    SmallVector<Value> state(carried.take_front(loop.getNumResults())), ahead;
    for (int64_t position = 0; position < depth; ++position) {
      ValueRange fetched = carried.slice(state.size() + position * reads.size(), reads.size());
      Value turn = b.add(first, position), later = b.add(turn, depth);
      auto step = [&] { return compute(turn, state, fetched); };
      bool alwaysExists = turns % depth == 0 || position < turns % depth;
      state = alwaysExists ? step() : ifTurnExists(turn, state, step);
      if (depth < turns)
        ahead.append(ifTurnExists(later, fetched, [&] { return fetch(later); }));
    }
    state.append(ahead);
    return state;
  }

  scf::ForOp loop;
  Builder b;
  int64_t turns, depth = 1;
  llvm::SetVector<Operation *> reads;
  SmallVector<Operation *> addressing;
};

} // namespace

void prefetchReads(KernelOp kernel, const Machine & /*machine*/) {
  bool changed = false;
  kernel.walk([&](scf::ForOp loop) {
    auto depth = loop->getAttrOfType<IntegerAttr>(kPrefetchAttribute);
    std::optional<int64_t> turns = getConstantIntValue(loop.getUpperBound());
    if (!depth || depth.getInt() < 1 || turns.value_or(0) < 1 || loop.getNumResults() == 0 ||
        !isZeroInteger(loop.getLowerBound()) || !isOneInteger(loop.getStep()))
      return;
    Prefetcher(loop, *turns).run(depth.getInt());
    changed = true;
  });
  if (changed)
    cleanUp(kernel);
}

} // namespace fly
