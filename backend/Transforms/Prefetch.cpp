// A GPU thread stalls only when it uses what it has asked for. So a loop that asks for the next
// turn's data before it computes keeps the memory busy. One turn ahead is all that registers give:
// NVIDIA's assembler waits for all of a loop's loads at once.
#include "Dialect/Builder.h"
#include "Transforms/Transforms.h"

#include "mlir/Dialect/SCF/Utils/Utils.h"
#include "mlir/Dialect/UB/IR/UBOps.h"
#include "mlir/IR/IRMapping.h"

namespace fly {
namespace {

constexpr int64_t kMaxRegisters = 96;

bool readsDeviceMemory(Operation *op) {
  auto read = dyn_cast<ReadOp>(op);
  return read && !read.getPointer().getType().getShared();
}

bool isPlain(Operation *op) { return op->getNumRegions() == 0 && isMemoryEffectFree(op); }

class Prefetcher {
public:
  /// `barrier` is where a turn waits for its activations, or null if it does not.
  Prefetcher(scf::ForOp loop, Operation *barrier, const Machine &machine)
      : loop(loop), barrier(barrier), machine(machine), b(loop) {}

  /// Gives the loop that takes the old one's place.
  scf::ForOp run() {
    hoistInvariants();
    findEarlyOps();
    SmallVector<Value> carried(loop.getInitArgs());
    carried.append(fetch(loop.getLowerBound()));
    putPreludeAfter(ArrayRef(carried).take_back(reads.size()));
    // Reads are counted in order. With these in flight, each turn would wait for the next one's.
    if (!machine.putsReadsOff)
      for (Value first : ArrayRef(carried).take_back(reads.size()))
        AwaitOp::create(b, first);
    carried = b.loop(loop.getLowerBound(), loop.getUpperBound(), loop.getStep(), carried,
                     [&](Value turn, ValueRange both) { return emitTurn(turn, both); });
    loop->replaceAllUsesWith(ArrayRef(carried).take_front(loop.getNumResults()));
    loop.erase();
    return carried.front().getDefiningOp<scf::ForOp>();
  }

private:
  /// What the block works out together before the loop can overlap the first turn's reads.
  void putPreludeAfter(ValueRange fetched) {
    Block *block = loop->getBlock();
    auto before = llvm::to_vector(
        llvm::make_pointer_range(llvm::make_range(block->begin(), loop->getIterator())));
    if (llvm::none_of(before, llvm::IsaPred<BarrierOp>))
      return;
    DenseSet<Value> needed(fetched.begin(), fetched.end());
    Operation *place = loop;
    for (Operation *op : llvm::reverse(before)) {
      if (llvm::any_of(op->getResults(), [&](Value each) { return needed.contains(each); })) {
        op->walk([&](Operation *inner) { needed.insert_range(inner->getOperands()); });
      } else {
        op->moveBefore(place);
        place = op;
      }
    }
  }

  /// The loop runs at least once, and no kernel writes what it reads from device memory.
  void hoistInvariants() {
    for (Operation &op : llvm::make_early_inc_range(loop.getBody()->without_terminator()))
      if ((isPlain(&op) || readsDeviceMemory(&op) || isa<AssertOp>(op)) &&
          llvm::all_of(op.getOperands(), [&](Value v) { return loop.isDefinedOutsideOfLoop(v); })) {
        markFirstTurn(&op, &op);
        op.moveBefore(loop);
      }
  }

  /// The reads whose addresses follow from the turn alone, and the arithmetic that may lead there.
  void findEarlyOps() {
    int64_t registers = 0;
    DenseSet<Value> known = {loop.getInductionVar()};
    auto isKnown = [&](Value v) { return known.contains(v) || loop.isDefinedOutsideOfLoop(v); };
    for (Operation &op : loop.getBody()->without_terminator()) {
      if (!llvm::all_of(op.getOperands(), isKnown))
        continue;
      if (readsDeviceMemory(&op)) {
        registers += llvm::divideCeil(totalBits(op.getResult(0).getType()), 32);
        if (registers <= kMaxRegisters)
          reads.insert(&op);
      } else if (isPlain(&op)) {
        addressing.push_back(&op);
        known.insert_range(op.getResults());
      }
    }
  }

  bool isStaged(Operation *read) const { return barrier && read->isBeforeInBlock(barrier); }

  void markFirstTurn(Operation *copy, Operation *inLoop) {
    if (readsDeviceMemory(inLoop) && !isStaged(inLoop))
      copy->setAttr(kFirstTurnAttribute, b.getUnitAttr());
  }

  /// What is staged is shared with other blocks. Narrow reads, chunks and an odd number of wide
  /// reads share their cache lines with later reads.
  bool isReadOnce(ReadOp read) {
    auto alike = llvm::filter_to_vector(reads, [&](Operation *other) {
      return cast<ReadOp>(other).getPointer() == read.getPointer();
    });
    return !isStaged(read) && !read->hasAttr(kChunksAttribute) &&
           llvm::isPowerOf2_64(alike.size()) && llvm::all_of(alike, [](Operation *op) {
             return totalBits(op->getResult(0).getType()) == 128;
           });
  }

  SmallVector<Value> fetch(Value turn) {
    IRMapping mapping;
    mapping.map(loop.getInductionVar(), turn);
    for (Operation *op : addressing)
      b.clone(*op, mapping);
    return llvm::map_to_vector(reads, [&](Operation *read) -> Value {
      auto copy = cast<ReadOp>(b.clone(*read, mapping));
      copy.setEarly(true);
      if (turn == loop.getLowerBound())
        markFirstTurn(copy, read);
      copy.setOnce(isReadOnce(cast<ReadOp>(read)));
      return copy;
    });
  }

  /// `carried` is the loop's own state, and then what has been fetched for this turn.
  SmallVector<Value> emitTurn(Value turn, ValueRange carried) {
    ValueRange state = carried.drop_back(reads.size()), fetched = carried.take_back(reads.size());
    IRMapping mapping;
    mapping.map(loop.getInductionVar(), turn);
    mapping.map(loop.getRegionIterArgs(), state);
    for (auto [read, value] : llvm::zip_equal(reads, fetched))
      mapping.map(read->getResult(0), value);
    auto copy = [&](Block::iterator first, Block::iterator last) {
      for (Operation &op : llvm::make_range(first, last))
        if (!reads.contains(&op))
          b.clone(op, mapping);
    };

    Block::iterator rest = barrier ? barrier->getIterator() : loop.getBody()->begin();
    copy(loop.getBody()->begin(), rest);
    Value next = b.add(turn, loop.getStep());
    // After the last turn any values will do, and undefined ones cost no copies.
    SmallVector<Value> unused(fetched);
    if (!machine.putsReadsOff)
      for (Value &value : unused)
        value = ub::PoisonOp::create(b, value.getType());
    SmallVector<Value> coming =
        b.valuesIf(b.compare(Builder::Predicate::slt, next, loop.getUpperBound()), unused,
                   [&] { return fetch(next); });
    if (barrier)
      b.clone(*rest++, mapping);
    auto compute = [&] {
      copy(rest, std::prev(loop.getBody()->end()));
      return llvm::map_to_vector(loop.getYieldedValues(),
                                 [&](Value value) { return mapping.lookupOrDefault(value); });
    };
    SmallVector<Value> results =
        machine.putsReadsOff
            ? b.valuesIf(isBelowUnseen(b, turn, loop.getUpperBound()), state, compute)
            : compute();
    results.append(coming);
    return results;
  }

  scf::ForOp loop;
  Operation *barrier;
  const Machine &machine;
  Builder b;
  llvm::SetVector<Operation *> reads;
  SmallVector<Operation *> addressing;
};

/// Each turn ends by copying what it has fetched. Two turns in one body swap registers instead,
/// which is worth twice the code where a chip has few instructions for each byte.
bool takeTurnsInPairs(scf::ForOp loop, const Machine &machine) {
  constexpr double kFewInstructions = 6;
  if (machine.putsReadsOff || machine.lanesInCycle > kFewInstructions * machine.bytesInCycle)
    return false;
  std::optional<APInt> turns = loop.getStaticTripCount();
  return turns && turns->ugt(2) && turns->urem(2) == 0 && succeeded(loopUnrollByFactor(loop, 2));
}

} // namespace

Value isBelowUnseen(Builder &b, Value index, Value limit) {
  Value block = b.resize(BlockIdOp::create(b), elementBits(index.getType()));
  return b.compare(Builder::Predicate::ne, b.add(block, limit), index);
}

void prefetchReads(KernelOp kernel, const Machine &machine) {
  SmallVector<scf::ForOp> loops;
  kernel.walk([&](scf::ForOp loop) {
    auto barrier = llvm::find_if(*loop.getBody(), llvm::IsaPred<BarrierOp, SignalWaitOp>);
    if (loop->hasAttr(kPrefetchAttribute) && loop.getNumResults() != 0)
      loops.push_back(
          Prefetcher(loop, barrier == loop.getBody()->end() ? nullptr : &*barrier, machine).run());
  });
  if (loops.size() == 1 && takeTurnsInPairs(loops.front(), machine))
    kernel.setTurnSize(2 * kernel.getTurnSize().value_or(0));
  if (!loops.empty())
    cleanUp(kernel);
}

} // namespace fly
