// For many columns. The lanes of a dot product lie across the columns, which are staged that way.
// A few rows at a time are decoded to bytes, just as they lie, and each step broadcasts some of
// them. So no weight is transposed, and a group's scale costs one multiply-add for a vector of
// columns. A matrix unit reads both operands from those very places.
#include "Schedule/Contract/DecodedOrder.h"
#include "Schedule/Contract/RowPrefetch.h"

namespace fly {
namespace {

constexpr int64_t kSide = BlockDotOp::kSide;
/// A panel's activations should stay in a core's second cache.
constexpr int64_t kPanelBytes = 384 << 10, kMostColumns = 128;

/// What one instruction multiplies.
struct Unit {
  int64_t rows, columns, depth;

  int64_t lanes() const { return rows * columns; }
};

class DotsAcross {
public:
  explicit DotsAcross(const ByteProduct &bytes)
      : bytes(bytes), product(bytes.product), kernel(product.kernel), b(kernel.b), plan(bytes.plan),
        squares(kernel.machine.dotsSquares),
        unit(squares ? Unit{2, 2, 8}
                     : Unit{1, std::max<int64_t>(kernel.machine.dotBytes / 4, 4), 4}),
        groups(plan.tiles() * bytes.groupsInTile()), steps(bytes.group / unit.depth) {
    // A patch has an integer sum and a total for each of its units.
    int64_t units = kernel.machine.vectorRegisters >= 32 ? 12 : 8;
    across = std::clamp<int64_t>(product.typicalColumns() / unit.columns, 1, 2 * unit.rows);
    // Short groups gain nothing from a matrix unit, and it adds all groups in one row.
    takesBlocks = kernel.machine.dotsBlocks && across * unit.columns == kSide &&
                  bytes.group >= kSide && groups <= 16 * longestChain(product.operandType());
    order.emplace(bytes, unit.depth, /*byGroups=*/takesBlocks);
    down = takesBlocks ? kSide : units / across;
    itemRows = takesBlocks ? 2 * kSide : 48;
    vectorBytes = 4 * unit.lanes();
    groupBytes = (steps + std::ssize(bytes.lifts) + 2) * across * vectorBytes;
    int64_t most = across * unit.columns < product.typicalColumns() || across > 1 ? kMostColumns
                                                                                  : stripColumns();
    strips = std::clamp<int64_t>(llvm::bit_floor<uint64_t>(kPanelBytes / (groups * groupBytes)), 1,
                                 most / stripColumns());

    // The padding keeps the rows of a patch out of one set of the cache.
    scalesInRow = llvm::alignTo(groups * bytes.group, kLineBytes);
    rowBytes = llvm::alignTo(scalesInRow + 2 * 4 * groups, 2 * kLineBytes) + kLineBytes;
    rowsAt = strips * groups * groupBytes;
    blockAt = rowsAt + patchRows() * rowBytes;
    sumsAt = blockAt + (takesBlocks ? 4 * kSide * kSide : 0);
  }

  void run() {
    kernel.reserveShared(sumAt(product.accumulators(), 0, 0).getConstant());
    finishWithItems(
        product, itemRows, columns(), product.depth * itemRows * columns() * product.accumulators(),
        [&](const Place &corner) { stageColumns(corner); },
        [&](const Place &corner, const IndexExpr &) {
          IndexExpr used = columnsInUse(corner);
          IndexExpr rows = kernel.clampBelow(product.rows - corner.row, itemRows + 1);
          if (takesBlocks)
            BlockUnitOp::create(b, bytes.group);
          forEachBelow(kernel, rows.ceilDiv(patchRows()), [&](const IndexExpr &patch) {
            for (int64_t accumulator = 0; accumulator < product.accumulators(); ++accumulator)
              sumRows(accumulator, corner, patch * patchRows(), used.ceilDiv(stripColumns()));
          });
          if (takesBlocks)
            BlockUnitOp::create(b, 0);
          bytes.finishItem(corner, itemRows, used,
                           [&](int64_t accumulator, const IndexExpr &row, const IndexExpr &column) {
                             return sumAt(accumulator, row, column);
                           });
        });
  }

private:
  /// By row of units, and then by column.
  using Sums = SmallVector<Value>;

  int64_t stripColumns() const { return across * unit.columns; }
  int64_t columns() const { return strips * stripColumns(); }
  int64_t patchRows() const { return down * unit.rows; }
  IndexExpr columnsInUse(const Place &corner) {
    return kernel.clampBelow(product.columns - corner.column, columns() + 1);
  }

  /// A group of a strip is lines of `across` vectors: one for each step, the sums for each lift,
  /// the sums as scaled floats, and the scales.
  IndexExpr stagedAt(const IndexExpr &strip, const IndexExpr &group, int64_t line,
                     const IndexExpr &vector) const {
    return (strip * groups + group) * groupBytes + (vector + line * across) * vectorBytes;
  }
  int64_t lineOfSums() const { return steps + std::ssize(bytes.lifts); }
  int64_t lineOfScales() const { return lineOfSums() + 1; }

  /// A decoded row has its bytes, then its groups' scales, and then their offsets.
  IndexExpr rowAt(const IndexExpr &row) const { return row * rowBytes + rowsAt; }
  IndexExpr floatAt(const IndexExpr &row, bool isOffset, const IndexExpr &group) const {
    return rowAt(row) + scalesInRow + (group + (isOffset ? groups : 0)) * 4;
  }
  IndexExpr sumAt(int64_t accumulator, const IndexExpr &row, const IndexExpr &column) const {
    return ((row + accumulator * itemRows) * columns() + column) * 4 + sumsAt;
  }

  LaneIndex termsAt(const IndexExpr &tile, ArrayRef<int64_t> elements, int64_t first) const {
    return bytes.termsAt(tile, elements.slice(first, bytes.lanes));
  }

  void stageTile(const Place &place, const IndexExpr &strip, const IndexExpr &column,
                 const IndexExpr &tile) {
    IndexExpr firstGroup = tile * bytes.groupsInTile(), vector = column.floorDiv(unit.columns),
              lane = column.mod(unit.columns);
    for (int64_t first = 0; first < plan.tileSize(); first += bytes.lanes) {
      Value pieces = b.regroup(
          bytes.emitActivations(place, termsAt(tile, order->multiplied, first)), 8 * unit.depth);
      for (int64_t piece = 0; piece < bytes.lanes / unit.depth; ++piece) {
        int64_t step = first / unit.depth + piece;
        writeOwn(kernel, b.lane(pieces, piece),
                 stagedAt(strip, firstGroup + step / steps, step % steps, vector) +
                     lane * unit.depth);
      }
    }
    if (!bytes.activation.scale)
      return;
    Value scales = bytes.emitActivationScales(place, tile);
    for (int64_t group = 0; group < bytes.groupsInTile(); ++group)
      for (int64_t row = 0; row < unit.rows; ++row)
        writeOwn(kernel, b.lane(scales, group),
                 stagedAt(strip, firstGroup + group, lineOfScales(), vector) +
                     (lane + row * unit.columns) * 4);
  }

  Value readStaged(Type element, const IndexExpr &offset) {
    return readOwn(kernel, element, 8 * vectorBytes / elementBits(element), offset);
  }

  void stageSums(const IndexExpr &strip, const IndexExpr &group, const IndexExpr &vector) {
    auto lineAt = [&](int64_t line) { return stagedAt(strip, group, line, vector); };
    DotChain chain(bytes, unit.lanes(), squares);
    for (int64_t step = 0; step < steps; ++step)
      chain.addActivations(readStaged(b.getI8Type(), lineAt(step)));
    Value sums = chain.finish();
    for (auto [which, lift] : llvm::enumerate(bytes.lifts))
      writeOwn(kernel, b.mul(sums, lift), lineAt(steps + which));
    Value scales =
        bytes.activation.scale ? readStaged(b.getF32Type(), lineAt(lineOfScales())) : Value();
    if (bytes.hasOffsets())
      writeOwn(kernel, bytes.addScaled(sums, scales, Value()), lineAt(lineOfSums()));
  }

  void stageColumns(const Place &corner) {
    product.statistics.emit(product, corner, columns());
    forEachBelow(kernel, columnsInUse(corner).ceilDiv(stripColumns()), [&](const IndexExpr &strip) {
      forEachBelow(kernel, plan.tiles() * stripColumns(), [&](const IndexExpr &job) {
        Indices at = delinearize(job, {plan.tiles(), stripColumns()});
        IndexExpr column = corner.column + strip * stripColumns() + at[1];
        stageTile({corner.batch, 0, kernel.clampBelow(column, product.columns)}, strip, at[1],
                  at[0]);
      });
      if (!bytes.lifts.empty() || bytes.hasOffsets())
        forEachBelow(kernel, groups * across, [&](const IndexExpr &job) {
          stageSums(strip, job.floorDiv(across), job.mod(across));
        });
    });
  }

  void decodeRow(const ByteOperand &weight, const Place &place, const IndexExpr &row) {
    forEachBelow(kernel, plan.tiles(), [&](const IndexExpr &tile) {
      for (int64_t first = 0; first < plan.tileSize(); first += bytes.lanes)
        writeOwn(kernel, bytes.emitWeights(weight, place, termsAt(tile, order->decoded, first)),
                 rowAt(row) + tile * plan.tileSize() + first);
      for (auto [value, isOffset] :
           {std::pair(weight.scale, false), std::pair(weight.offset, true)})
        if (value)
          writeOwn(kernel,
                   b.broadcast(bytes.emitForGroups(value, place, tile), bytes.groupsInTile()),
                   floatAt(row, isOffset, tile * bytes.groupsInTile()));
    });
  }

  /// What each row of a unit has at a place, in all the lanes of that row.
  Value readForRows(const IndexExpr &rowUnit, Type element, int64_t copies,
                    function_ref<IndexExpr(const IndexExpr &row)> placeOf) {
    auto rows = llvm::map_to_vector(llvm::seq(unit.rows), [&](int64_t row) {
      return b.broadcast(readOwn(kernel, element, 1, placeOf(rowUnit * unit.rows + row)), copies);
    });
    return b.concatenate(rows);
  }

  Sums readLine(Type element, const IndexExpr &strip, const IndexExpr &group, int64_t line) {
    return llvm::map_to_vector(llvm::seq(across), [&](int64_t vector) {
      return readStaged(element, stagedAt(strip, group, line, vector));
    });
  }

  /// Of a patch.
  Sums dotGroup(const ByteOperand &weight, const IndexExpr &strip, const IndexExpr &group) {
    Type i32 = b.getI32Type();
    Sums starts = weight.lift == 0 ? Sums(across, b.zeros(Builder::withLanes(i32, unit.lanes())))
                                   : readLine(i32, strip, group, steps + bytes.liftOf(weight));
    std::deque<DotChain> chains;
    for (int64_t position = 0; position < down * across; ++position)
      chains.emplace_back(bytes, weight.range, starts[position % across], squares);
    for (int64_t step = 0; step < steps; ++step) {
      Sums activations = readLine(b.getI8Type(), strip, group, step);
      for (int64_t row = 0; row < down; ++row) {
        Value codes = readForRows(
            row, b.getIntegerType(8 * unit.depth), vectorBytes / (unit.rows * unit.depth),
            [&](const IndexExpr &own) { return rowAt(own) + order->offsetOf(group, step); });
        for (int64_t vector = 0; vector < across; ++vector)
          chains[row * across + vector].add(b.regroup(codes, 8), activations[vector]);
      }
    }
    return llvm::map_to_vector(chains, [](DotChain &chain) { return chain.finish(); });
  }

  /// Adds a group's integer sums to the totals, for some rows of units from `first` on.
  Sums addGroup(const ByteOperand &weight, const IndexExpr &strip, const IndexExpr &group,
                const IndexExpr &first, const Sums &integers, Sums totals) {
    Type f32 = b.getF32Type();
    Sums scales = bytes.activation.scale ? readLine(f32, strip, group, lineOfScales()) : Sums();
    Sums sums = weight.offset ? readLine(f32, strip, group, lineOfSums()) : Sums();
    for (int64_t row = 0; row * across < std::ssize(totals); ++row) {
      auto floats = [&](bool isOffset) {
        return readForRows(first + row, f32, unit.columns,
                           [&](const IndexExpr &own) { return floatAt(own, isOffset, group); });
      };
      Value scale = weight.scale ? floats(false) : Value(),
            offset = weight.offset ? floats(true) : Value();
      for (int64_t vector = 0; vector < across; ++vector) {
        Value &total = totals[row * across + vector];
        Value both = scales.empty() ? scale
                     : scale        ? b.binary<arith::MulFOp>(scale, scales[vector])
                                    : scales[vector];
        total = bytes.addScaled(integers[row * across + vector], both, total);
        if (offset)
          total = multiplyAdd(b, offset, sums[vector], total);
      }
    }
    return totals;
  }

  /// `totalsAt` has those of the patch's first row. They stay in memory.
  void sumBlocks(const ByteOperand &weight, const IndexExpr &strip, const IndexExpr &totalsAt,
                 RowPrefetch &nextRows) {
    constexpr int64_t kTogether = 8;
    auto totalAt = [&](const IndexExpr &position) {
      return totalsAt + position.floorDiv(across) * (4 * columns()) +
             position.mod(across) * vectorBytes;
    };
    forEachBelow(kernel, kSide * across, [&](const IndexExpr &position) {
      writeOwn(kernel, b.zeros(Builder::withLanes(product.sumType(), unit.lanes())),
               totalAt(position));
    });
    forEachBelow(kernel, groups, [&](const IndexExpr &group) {
      nextRows.emitShare(group);
      Value start = weight.lift == 0
                        ? Value()
                        : kernel.emit(stagedAt(strip, group, steps + bytes.liftOf(weight), 0));
      BlockDotOp::create(b, kernel.emit(rowAt(0) + group * bytes.group),
                         kernel.emit(stagedAt(strip, group, 0, 0)), kernel.emit(blockAt), start,
                         bytes.group, rowBytes, weight.range.low < 0,
                         bytes.activation.range.low < 0);
      forEachBelow(kernel, kSide / kTogether, [&](const IndexExpr &run) {
        IndexExpr first = run * (kTogether * across);
        Sums integers, totals;
        for (int64_t each = 0; each < kTogether * across; ++each) {
          integers.push_back(readStaged(b.getI32Type(), (first + each) * vectorBytes + blockAt));
          totals.push_back(readStaged(product.sumType(), totalAt(first + each)));
        }
        for (auto [each, total] :
             llvm::enumerate(addGroup(weight, strip, group, run * kTogether, integers, totals)))
          writeOwn(kernel, total, totalAt(first + static_cast<int64_t>(each)));
      });
    });
  }

  void sumRows(int64_t accumulator, const Place &corner, const IndexExpr &first,
               const IndexExpr &stripsInUse) {
    const ByteOperand &weight = bytes.weights[accumulator];
    auto placeOf = [&](const IndexExpr &row) {
      return Place{corner.batch, kernel.clampBelow(corner.row + first + row, product.rows)};
    };
    forEachBelow(kernel, patchRows(),
                 [&](const IndexExpr &row) { decodeRow(weight, placeOf(row), row); });
    RowPrefetch nextRows(product, plan, placeOf(0),
                         {.rows = patchRows(), .steps = groups, .groupsAhead = 1});
    Sums zeros(down * across, b.zeros(Builder::withLanes(product.sumType(), unit.lanes())));
    forEachBelow(kernel, stripsInUse, [&](const IndexExpr &strip) {
      if (takesBlocks)
        return sumBlocks(weight, strip, sumAt(accumulator, first, strip * stripColumns()),
                         nextRows);
      Sums totals = sumSteps(kernel, groups, longestChain(product.operandType()), zeros,
                             [&](const IndexExpr &group, Sums sums) {
                               nextRows.emitShare(group);
                               return addGroup(weight, strip, group, 0,
                                               dotGroup(weight, strip, group), std::move(sums));
                             });
      for (auto [position, total] : llvm::enumerate(totals)) {
        auto [rowUnit, vector] = std::div(static_cast<int64_t>(position), across);
        for (int64_t row = 0; row < unit.rows; ++row)
          writeOwn(kernel, b.slice(total, row * unit.columns, unit.columns),
                   sumAt(accumulator, first + rowUnit * unit.rows + row,
                         strip * stripColumns() + vector * unit.columns));
      }
    });
  }

  const ByteProduct &bytes;
  Product &product;
  ScheduledKernel &kernel;
  Builder &b;
  const TermPlan &plan;
  const bool squares;
  const Unit unit;
  std::optional<DecodedOrder> order;
  /// Of a row, and the instructions that one of them takes.
  const int64_t groups, steps;
  /// The units of a patch, whose sums stay in registers. A strip has the columns of one patch.
  int64_t across, down, strips;
  int64_t vectorBytes, groupBytes, scalesInRow, rowBytes;
  /// The thread's memory holds the strips, the decoded rows of a patch, a matrix unit's sums, and
  /// the item's.
  int64_t rowsAt, blockAt, sumsAt;
  /// A multiple of the rows of any patch, and of the epilogue's lanes.
  int64_t itemRows;
  bool takesBlocks;
};

} // namespace

void scheduleDotsAcross(const ByteProduct &bytes) { DotsAcross(bytes).run(); }

} // namespace fly
