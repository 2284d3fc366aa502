// For a few columns. A row's codes go from memory straight into the dot products, whose lanes lie
// along the terms. So memory is read in one stream, and each lane of a sum has its group's scale.
#include "Schedule/Contract/CpuBytes.h"
#include "Schedule/Contract/RowPrefetch.h"

namespace fly {
namespace {

constexpr int64_t kRows = 16, kTermsInLane = 4;
/// Some 6 KiB of 4-bit codes, which stay in the first cache until they are read.
constexpr int64_t kTermsAhead = 12288;

class DotsAlong {
public:
  explicit DotsAlong(const ByteProduct &bytes)
      : bytes(bytes), product(bytes.product), kernel(product.kernel), b(kernel.b), plan(bytes.plan),
        order(bytes.cheapestOrder(kTermsInLane, /*byGroups=*/false)),
        width(bytes.lanes / kTermsInLane),
        columns(std::min<int64_t>(product.typicalColumns(), kernel.machine.vectorRegisters / 4)) {
    for (int64_t first = 0; first < plan.tileSize(); first += bytes.lanes) {
      auto groups = llvm::map_to_vector(llvm::seq(width), [&](int64_t lane) {
        return order[first + lane * kTermsInLane] / bytes.group;
      });
      auto *same = std::ranges::find(bundles, groups, &Bundle::groups);
      (same == bundles.end() ? bundles.emplace_back(Bundle{groups, {}}) : *same)
          .firsts.push_back(first);
    }
    vectorsInBundle = std::ssize(bytes.lifts) + (bytes.activation.scale ? 1 : 0);
    groupSumsAt = plan.tileSize() + std::ssize(bundles) * vectorsInBundle * bytes.lanes;
    tileBytes = llvm::alignTo(groupSumsAt + (bytes.hasOffsets() ? 4 * bytes.groupsInTile() : 0),
                              kLineBytes);
    sumsAt = plan.tiles() * columns * tileBytes;
  }

  void run() {
    kernel.reserveShared(sumAt(product.accumulators(), 0, 0).getConstant());
    finishWithItems(
        product, kRows, columns, product.depth * kRows * columns * product.accumulators(),
        [&](const Place &corner) { stageColumns(corner); },
        [&](const Place &corner, const IndexExpr &) {
          forEachBelow(kernel, kRows, [&](const IndexExpr &row) { sumRow(corner, row); });
          bytes.finishItem(corner, kRows, columns,
                           [&](int64_t accumulator, const IndexExpr &row, const IndexExpr &column) {
                             return sumAt(accumulator, row, column);
                           });
        });
  }

private:
  using Sums = SmallVector<Value>;

  /// The vectors of a tile whose lanes have the same groups, and which therefore add up as
  /// integers.
  struct Bundle {
    SmallVector<int64_t> groups, firsts;
  };

  /// A tile of a column has its codes; for each bundle, the sums for each lift and then the scales;
  /// and the sum of each group.
  IndexExpr stagedAt(const IndexExpr &tile, const IndexExpr &column) const {
    return (tile * columns + column) * tileBytes;
  }
  int64_t vectorAt(size_t bundle, int64_t position) const {
    return plan.tileSize() +
           (static_cast<int64_t>(bundle) * vectorsInBundle + position) * bytes.lanes;
  }
  IndexExpr sumAt(int64_t accumulator, const IndexExpr &row, const IndexExpr &column) const {
    return ((column + accumulator * columns) * kRows + row) * 4 + sumsAt;
  }

  LaneIndex termsAt(const IndexExpr &tile, int64_t first) const {
    return bytes.termsAt(tile, ArrayRef(order).slice(first, bytes.lanes));
  }

  /// Of a value with a lane for each group.
  Value spread(Value byGroup, const Bundle &bundle) {
    if (llvm::all_equal(bundle.groups) || laneCount(byGroup.getType()) == 1)
      return b.broadcast(b.lane(byGroup, bundle.groups.front()), width);
    return b.pick(byGroup, bundle.groups);
  }

  void stageTile(const Place &place, const IndexExpr &tile, const IndexExpr &start) {
    Value scales = bytes.activation.scale ? bytes.emitActivationScales(place, tile) : Value();
    SmallVector<Value> laneSums;
    SmallVector<SmallVector<int64_t>> lanesOfGroups(bytes.groupsInTile());
    for (auto [position, bundle] : llvm::enumerate(bundles)) {
      DotChain chain(bytes, width);
      for (int64_t first : bundle.firsts) {
        Value codes = bytes.emitActivations(place, termsAt(tile, first));
        writeOwn(kernel, codes, start + first);
        chain.addActivations(codes);
      }
      laneSums.push_back(chain.finish());
      for (auto [which, lift] : llvm::enumerate(bytes.lifts))
        writeOwn(kernel, b.mul(laneSums.back(), lift), start + vectorAt(position, which));
      if (scales)
        writeOwn(kernel, spread(scales, bundle), start + vectorAt(position, vectorsInBundle - 1));
      for (auto [lane, group] : llvm::enumerate(bundle.groups))
        lanesOfGroups[group].push_back(position * width + lane);
    }
    if (!bytes.hasOffsets())
      return;
    Value all = b.concatenate(laneSums);
    Value sums =
        b.fromLanes(llvm::map_to_vector(lanesOfGroups, [&](ArrayRef<int64_t> lanes) -> Value {
          Value own = b.pick(all, lanes);
          return lanes.size() == 1
                     ? own
                     : vector::ReductionOp::create(b, vector::CombiningKind::ADD, own);
        }));
    writeOwn(kernel, bytes.addScaled(sums, scales, Value()), start + groupSumsAt);
  }

  void stageColumns(const Place &corner) {
    product.statistics.emit(product, corner, columns);
    forEachBelow(kernel, columns * plan.tiles(), [&](const IndexExpr &job) {
      Indices at = delinearize(job, {columns, plan.tiles()});
      stageTile({corner.batch, 0, kernel.clampBelow(corner.column + at[0], product.columns)}, at[1],
                stagedAt(at[1], at[0]));
    });
  }

  /// For each column, what a tile adds.
  Sums sumTile(const ByteOperand &weight, const Place &place, const IndexExpr &tile) {
    Type i32 = b.getI32Type(), f32 = b.getF32Type();
    Value scales = weight.scale ? bytes.emitForGroups(weight.scale, place, tile) : Value();
    Sums sums(columns);
    for (auto [position, bundle] : llvm::enumerate(bundles)) {
      auto codes = llvm::map_to_vector(bundle.firsts, [&](int64_t first) {
        return bytes.emitWeights(weight, place, termsAt(tile, first));
      });
      Value scale = scales ? spread(scales, bundle) : Value();
      for (auto [column, sum] : llvm::enumerate(sums)) {
        IndexExpr start = stagedAt(tile, static_cast<int64_t>(column));
        DotChain chain(
            bytes, weight.range,
            weight.lift == 0
                ? b.zeros(Builder::withLanes(i32, width))
                : readOwn(kernel, i32, width, start + vectorAt(position, bytes.liftOf(weight))));
        for (auto [own, first] : llvm::zip_equal(codes, bundle.firsts))
          chain.add(own, readOwn(kernel, b.getI8Type(), bytes.lanes, start + first));
        Value both = scale;
        if (bytes.activation.scale) {
          both = readOwn(kernel, f32, width, start + vectorAt(position, vectorsInBundle - 1));
          both = scale ? b.binary<arith::MulFOp>(both, scale) : both;
        }
        sum = bytes.addScaled(chain.finish(), both, sum);
      }
    }
    if (!weight.offset)
      return sums;
    int64_t groups = bytes.groupsInTile();
    Value offsets = b.broadcast(bytes.emitForGroups(weight.offset, place, tile), groups);
    for (auto [column, sum] : llvm::enumerate(sums)) {
      Value staged =
          readOwn(kernel, f32, groups, stagedAt(tile, static_cast<int64_t>(column)) + groupSumsAt);
      Value terms = b.binary<arith::MulFOp>(offsets, staged);
      for (int64_t first = 0; first < groups; first += width)
        sum = b.plus(sum, b.slice(terms, first, width));
    }
    return sums;
  }

  void sumRow(const Place &corner, const IndexExpr &row) {
    Place place = {corner.batch, kernel.clampBelow(corner.row + row, product.rows)};
    RowPrefetch nextRows(product, plan, place,
                         {.rows = 1,
                          .steps = plan.tiles(),
                          .groupsAhead = llvm::divideCeilSigned(kTermsAhead, product.depth),
                          .readsOnce = product.typicalColumns() == columns});
    Sums zeros(product.accumulators() * columns,
               b.zeros(Builder::withLanes(product.sumType(), width)));
    Sums totals = sumSteps(kernel, plan.tiles(), longestChain(product.operandType()), zeros,
                           [&](const IndexExpr &tile, Sums sums) {
                             nextRows.emitShare(tile);
                             Value *total = sums.begin();
                             for (const ByteOperand &weight : bytes.weights)
                               for (Value sum : sumTile(weight, place, tile))
                                 *total = b.plus(*total, sum), ++total;
                             return sums;
                           });
    for (auto [position, total] : llvm::enumerate(totals))
      writeOwn(kernel, addLanes(b, total), sumAt(0, row, static_cast<int64_t>(position)));
  }

  const ByteProduct &bytes;
  Product &product;
  ScheduledKernel &kernel;
  Builder &b;
  const TermPlan &plan;
  SmallVector<int64_t> order;
  SmallVector<Bundle, 4> bundles;
  /// The lanes of a sum.
  int64_t width, columns;
  int64_t vectorsInBundle, groupSumsAt, tileBytes, sumsAt;
};

} // namespace

void scheduleDotsAlong(const ByteProduct &bytes) { DotsAlong(bytes).run(); }

} // namespace fly
