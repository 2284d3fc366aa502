// Each wave keeps a running softmax over its share of the keys. At the end the waves' figures meet
// in shared memory, in a fixed order. AttentionBlocking.h says what each lane holds.
#include "Decode/WeightEmitter.h"
#include "Schedule/Accesses.h"
#include "Schedule/Attend/Attention.h"
#include "Support/Error.h"
#include "Transforms/Transforms.h"

#include <numbers>

namespace fly {
namespace {

using Values = SmallVector<Value>;

/// A lane's neighbouring elements of one operand, in the order that is cheapest to decode.
struct Runs {
  int64_t length;
  SmallVector<int64_t> order;

  int64_t offsetOf(int64_t lane) const {
    int64_t period = std::ssize(order);
    return lane - lane % period + order[lane % period];
  }

  LaneIndex from(const IndexExpr &first) const {
    return *LaneIndex::of(llvm::map_to_vector(
        llvm::seq(length), [&](int64_t lane) { return first + offsetOf(lane); }));
  }
};

/// What a lane carries from turn to turn.
struct Running {
  /// For each of its queries. The total is of its own keys alone.
  Values tops, totals;
  /// For each of its line's columns, the sums of a matrix step.
  Values sums;

  Values flat() const {
    return llvm::to_vector_of<Value>(llvm::concat<const Value>(tops, totals, sums));
  }
  static Running of(ArrayRef<Value> flat, size_t queries) {
    return {Values(flat.take_front(queries)), Values(flat.slice(queries, queries)),
            Values(flat.drop_front(2 * queries))};
  }
};

class GpuAttention {
public:
  GpuAttention(ScheduledKernel &kernel, AttendOp op, const AttentionShape &shape,
               const AttentionBlocking &blocking)
      : kernel(kernel), b(kernel.b), op(op), shape(shape), blocking(blocking),
        unit(blocking.unit()), groups(kernel.sizeOf(op.getGroups())),
        keys(kernel.sizeOf(op.getN())), columnsInBlock(shape.columns / blocking.slices),
        columnsInLine(columnsInBlock / unit.lines),
        queriesInLane(llvm::divideCeilSigned(shape.queries, unit.lines)),
        termRuns(planRuns(op.getKey(), shape.depth / unit.slots)),
        columnRuns(planRuns(op.getValue(), columnsInLine)) {}

  void emit() {
    kernel.threads = blocking.waves * kernel.machine.waveSize;
    kernel.reserveShared(figureAt(blocking.waves, 0, 0).getConstant());
    Indices grid = {groups, shape.parts, blocking.slices};
    Value block = kernel.toIndex(BlockIdOp::create(b));
    kernel.ifThen(kernel.isBelow(block, product(grid)), [&] {
      locate(delinearize(kernel.bindCounter(block, product(grid)), grid));
      Running state = emitTurns();
      if (kernel.machine.overlapsLaunches)
        AdmitNextOp::create(b);
      share(state);
      BarrierOp::create(b);
      emitOutputs();
    });
    kernel.finish(product(grid), 1);
  }

private:
  /// Runs as long as fill a wide read, of which `count` elements are whole ones.
  Runs planRuns(Region &region, int64_t count) {
    constexpr int64_t kLongest = 32, kWideBits = 128, kPlainBits = 16;
    auto any = [&](const IndexExpr &extent) {
      return IndexExpr::counter(kernel.context.newVariable(), extent);
    };
    for (Runs runs = {std::gcd(count, kLongest), {0}};; runs.length /= 2) {
      IndexExpr pieces = kernel.sizeOf(extentsOf(region).back()).floorDiv(runs.length);
      DecodeEmitter probe(kernel, runs.length, region,
                          {*LaneIndex::of(any(groups)), *LaneIndex::of(any(keys)),
                           runs.from(any(pieces) * runs.length)});
      WeightEmitter decode(probe, yieldedBy(region));
      bool isPlain = yieldedBy(region).getDefiningOp<LoadOp>();
      if (runs.length * (isPlain ? kPlainBits : decode.storedBits()) <= kWideBits ||
          runs.length <= 8)
        return {runs.length, decode.decodesPairs() ? decode.cheapestOrder() : runs.order};
    }
  }

  void locate(const Indices &inGrid) {
    group = inGrid[0];
    part = inGrid[1];
    slice = inGrid[2];
    int64_t size = kernel.machine.waveSize;
    thread = kernel.bindCounter(kernel.toIndex(ThreadIdOp::create(b)), kernel.threads);
    auto named = [&](const IndexExpr &value, int64_t extent) {
      return kernel.bindCounter(kernel.emit(value), extent);
    };
    IndexExpr lane = thread.mod(size);
    wave = named(thread.floorDiv(size), blocking.waves);
    line =
        named(unit.lanesShareRows ? lane.floorDiv(unit.slots) : lane.mod(unit.lines), unit.lines);
    slot =
        named(unit.lanesShareRows ? lane.mod(unit.slots) : lane.floorDiv(unit.lines), unit.slots);
  }

  /// The line whose key, or column, a lane's sum belongs to.
  IndexExpr lineOfSum(int64_t position) const {
    return slot * unit.laneStep + position * unit.sumStep;
  }

  /// Those past the last one repeat it.
  IndexExpr queryOf(int64_t which) {
    return kernel.clampBelow(line + which * unit.lines, shape.queries);
  }

  /// Pairs of 16-bit floats. A decode that could overflow where eager's does not is passed over, as
  /// no sum is redone here.
  Value wordsOf(Region &region, const IndexExpr &row, const Runs &runs, int64_t count,
                function_ref<IndexExpr(int64_t)> startOf) {
    Values pieces;
    for (int64_t run = 0; run < count / runs.length; ++run) {
      DecodeEmitter emitter(kernel, runs.length, region,
                            {*LaneIndex::of(group), *LaneIndex::of(row), runs.from(startOf(run))});
      WeightEmitter decode(emitter, yieldedBy(region));
      pieces.push_back(
          decode.decodesPairs() && !decode.mayOverflow()
              ? decode.emitWords()
              : b.regroup(b.broadcast(emitter.emit(yieldedBy(region)), runs.length), 32));
    }
    return b.concatenate(pieces);
  }

  Value termsOf(Region &region, const IndexExpr &row) {
    return wordsOf(region, row, termRuns, shape.depth / unit.slots,
                   [&](int64_t run) { return (slot + run * unit.slots) * termRuns.length; });
  }

  IndexExpr startOfColumns(const IndexExpr &ofLine, int64_t run) const {
    return (ofLine + run * unit.lines) * columnRuns.length;
  }

  Value columnsOf(const IndexExpr &key) {
    Value words = wordsOf(op.getValue(), key, columnRuns, columnsInLine, [&](int64_t run) {
      return slice * columnsInBlock + startOfColumns(line, run);
    });
    return b.regroup(words, 16);
  }

  /// `own` has words for each of the lane's queries.
  Value multiply(ArrayRef<Value> own, Value others, Value sums) {
    int64_t words = unit.depth / 2;
    for (int64_t first = 0; first < laneCount(others.getType()); first += words) {
      Values rows =
          llvm::map_to_vector<6>(own, [&](Value it) { return b.slice(it, first, words); });
      rows.resize(unit.rowsPerLine, b.integer(rows.front().getType(), 0));
      Value left = b.concatenate(rows), right = b.slice(others, first, words);
      if (!unit.lanesShareRows)
        std::swap(left, right);
      sums = MatrixStepOp::create(b, left, right, sums, blocking.instruction->name, ValueRange());
    }
    return sums;
  }

  Value zeros() { return b.real(Builder::withLanes(b.getF32Type(), unit.sumsPerLane), 0); }

  /// e to the power of `score - top`.
  Value weightOf(Value score, Value top) {
    Value below = b.binary<arith::SubFOp>(score, top);
    return math::Exp2Op::create(
        b, b.binary<arith::MulFOp>(below, b.real(b.getF32Type(), std::numbers::log2e)));
  }

  template <typename Op>
  Value acrossLine(Value value) {
    for (int64_t mask = 1; mask < unit.slots; mask *= 2) {
      Value other =
          ShuffleXorOp::create(b, b.asBits(value), unit.lanesShareRows ? mask : mask * unit.lines);
      value = b.binary<Op>(value, b.bitcast(other, b.getF32Type()));
    }
    return value;
  }

  Value scoreOf(int64_t query, const IndexExpr &key, Value product) {
    Region &region = op.getScore();
    DecodeEmitter emitter(kernel, 1, region,
                          inEveryLane({group, queryOf(query), kernel.clampBelow(key, keys)}));
    emitter.define(region.getArguments().back(), product);
    return b.select(kernel.isBelow(kernel.emit(key), keys), emitter.emit(yieldedBy(region)),
                    b.real(b.getF32Type(), -INFINITY));
  }

  Running emitTurn(const IndexExpr &firstKey, ArrayRef<Value> queries, Running state) {
    int64_t each = blocking.sumsInStep();
    Indices ownKeys;
    Values lineKeys, columns, weights, factors;
    for (int64_t tile = 0; tile < blocking.keyTiles; ++tile) {
      IndexExpr first = firstKey + tile * unit.lines;
      lineKeys.push_back(termsOf(op.getKey(), kernel.clampBelow(first + line, keys)));
      for (int64_t position = 0; position < each; ++position)
        ownKeys.push_back(first + lineOfSum(position));
    }
    for (const IndexExpr &key : ownKeys)
      columns.push_back(columnsOf(kernel.clampBelow(key, keys)));
    auto products = llvm::map_to_vector(
        lineKeys, [&](Value terms) { return multiply(queries, terms, zeros()); });

    for (int64_t query = 0; query < queriesInLane; ++query) {
      Values scores;
      Value top = state.tops[query];
      for (auto [position, key] : llvm::enumerate(ownKeys)) {
        Value product = b.lane(products[position / each], query * each + position % each);
        top = b.binary<arith::MaxNumFOp>(top, scores.emplace_back(scoreOf(query, key, product)));
      }
      top = acrossLine<arith::MaxNumFOp>(top);
      factors.append(each, weightOf(std::exchange(state.tops[query], top), top));
      Value &total = state.totals[query];
      total = b.binary<arith::MulFOp>(total, factors.back());
      for (Value &score : scores)
        total = b.binary<arith::AddFOp>(total, score = weightOf(score, top));
      Value rounded = arith::TruncFOp::create(b, Builder::withLanes(shape.operands, scores.size()),
                                              b.fromLanes(scores));
      weights.push_back(b.regroup(b.asBits(rounded), 32));
    }

    factors.resize(unit.sumsPerLane, b.real(b.getF32Type(), 1));
    for (auto [column, sums] : llvm::enumerate(state.sums)) {
      auto halves =
          llvm::map_to_vector(columns, [&](Value ofKey) { return b.lane(ofKey, column); });
      sums = multiply(weights, b.regroup(b.fromLanes(halves), 32),
                      b.binary<arith::MulFOp>(sums, b.fromLanes(factors)));
    }
    return state;
  }

  Running emitTurns() {
    Values queries;
    for (int64_t query = 0; query < queriesInLane; ++query)
      queries.push_back(termsOf(op.getQuery(), queryOf(query)));
    Running initial = {
        Values(queriesInLane, b.real(b.getF32Type(), std::numeric_limits<float>::lowest())),
        Values(queriesInLane, b.real(b.getF32Type(), 0)), Values(columnsInLine, zeros())};
    IndexExpr turns = keys.ceilDiv(blocking.keysInTurn());
    Value begin = kernel.emit(wave * shape.parts + part), end = kernel.emit(turns);
    auto emitLoop = [&] {
      Values last = kernel.loop(
          begin, end, shape.parts * blocking.waves, initial.flat(),
          [&](Value turn, ValueRange old) {
            IndexExpr firstKey = kernel.bindCounter(turn, turns) * blocking.keysInTurn();
            return emitTurn(firstKey, queries, Running::of(Values(old), queriesInLane)).flat();
          });
      if (blocking.prefetches)
        last.front().getDefiningOp()->setAttr(kPrefetchAttribute, b.getUnitAttr());
      return last;
    };
    // A prefetched loop reads its first turn in any case.
    Values last =
        b.valuesIf(b.compare(Builder::Predicate::ult, begin, end), initial.flat(), emitLoop);
    return Running::of(last, queriesInLane);
  }

  /// In bytes. After a query's columns come its total and its top.
  IndexExpr figureAt(const IndexExpr &ofWave, const IndexExpr &query,
                     const IndexExpr &column) const {
    return ((ofWave * shape.queries + query) * (columnsInBlock + 2) + column) * 4;
  }

  void share(const Running &state) {
    int64_t each = blocking.sumsInStep();
    for (int64_t which = 0; which < queriesInLane; ++which) {
      Value total = acrossLine<arith::AddFOp>(state.totals[which]);
      IndexExpr query = line + which * unit.lines;
      auto write = [&](const IndexExpr &column, Value figure) {
        IndexExpr offset = figureAt(wave, query, column);
        WriteOp::create(b, b.asBits(figure), kernel.shared, kernel.emit(offset.withoutConstant()),
                        offset.getConstant(), 4);
      };
      kernel.ifThen(kernel.isBelow(kernel.emit(query), shape.queries), [&] {
        for (int64_t column = 0; column < columnsInLine; ++column)
          for (int64_t position = 0; position < each; ++position)
            write(startOfColumns(lineOfSum(position), column / columnRuns.length) +
                      columnRuns.offsetOf(column % columnRuns.length),
                  b.lane(state.sums[column], which * each + position));
        kernel.ifThen(kernel.isBelow(kernel.emit(slot), 1), [&] {
          write(columnsInBlock, total);
          write(columnsInBlock + 1, state.tops[which]);
        });
      });
    }
  }

  void emitOutput(const IndexExpr &query, const IndexExpr &column) {
    auto read = [&](int64_t ofWave, const IndexExpr &figure) {
      Value bits =
          ReadOp::create(b, b.getI32Type(), kernel.shared, kernel.emit(figureAt(0, query, figure)),
                         figureAt(ofWave, 0, 0).getConstant(), 4);
      return b.bitcast(bits, b.getF32Type());
    };
    Values tops;
    Value top, sum = b.real(b.getF32Type(), 0), total = sum;
    for (int64_t other = 0; other < blocking.waves; ++other) {
      tops.push_back(read(other, columnsInBlock + 1));
      top = top ? b.binary<arith::MaxNumFOp>(top, tops.back()) : tops.back();
    }
    for (int64_t other = 0; other < blocking.waves; ++other) {
      Value weight = weightOf(tops[other], top);
      sum = math::FmaOp::create(b, read(other, column), weight, sum);
      total = math::FmaOp::create(b, read(other, columnsInBlock), weight, total);
    }
    finishAttention(kernel, op, {group, query, slice * columnsInBlock + column, part}, sum, total,
                    top);
  }

  void emitOutputs() {
    Indices extents = {shape.queries, columnsInBlock};
    Value begin = kernel.emit(thread), end = kernel.emit(product(extents));
    kernel.loop(begin, end, kernel.threads, {}, [&](Value output, ValueRange) {
      Indices at = delinearize(kernel.bindCounter(output, product(extents)), extents);
      emitOutput(at[0], at[1]);
      return Values();
    });
  }

  ScheduledKernel &kernel;
  Builder &b;
  AttendOp op;
  const AttentionShape &shape;
  const AttentionBlocking &blocking;
  const MatrixUnit &unit;
  const IndexExpr groups, keys;
  const int64_t columnsInBlock, columnsInLine, queriesInLane;
  const Runs termRuns, columnRuns;
  IndexExpr group, part, slice, thread, wave, line, slot;
};

} // namespace

void scheduleGpuAttention(ScheduledKernel &kernel, AttendOp op, const AttentionShape &shape) {
  std::optional<AttentionBlocking> blocking = AttentionBlocking::choose(kernel.machine, shape);
  if (!blocking)
    fail("this chip has no matrix instruction that suits the fly.attend");
  GpuAttention(kernel, op, shape, *blocking).emit();
}

} // namespace fly
