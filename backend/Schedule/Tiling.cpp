#include "Schedule/Tiling.h"

#include "Schedule/Accesses.h"

namespace fly {
namespace {

/// Digits this short are unrolled whole when that lets a tile reuse what it loads.
constexpr int64_t kShortDigit = 16;
constexpr int kMaxSplits = 24;
constexpr int64_t kTransposedRun = 8;

class Planner {
public:
  /// Tiles the indices that follow the `fixed` ones.
  Planner(ScheduledKernel &kernel, Region &region, LaneAnalysis *outer,
          ArrayRef<IndexExpr> fixed = {})
      : kernel(kernel), machine(kernel.machine), region(region), outer(outer), fixed(fixed),
        rank(extentsOf(region).size() - fixed.size()), maxTile(machine.maxTile) {
    SmallVector<Value> extents = extentsOf(region);
    for (size_t dim = 0; dim < rank; ++dim)
      if (IndexExpr extent = kernel.sizeOf(extents[fixed.size() + dim]); extent != 1)
        digits.push_back(newDigit(dim, 1, extent));
    accesses = analyze(digits);
  }

  Tiling run(std::optional<int64_t> terms = std::nullopt) {
    for (int splits = 0; splits < kMaxSplits && splitOneDigit(); ++splits)
      accesses = analyze(digits);
    mergeDigits();
    if (terms)
      unrollTerms(*terms);
    else
      unrollDigits();
    Tiling tiling = build();
    if (const Access *load = heaviestLoad(); load && transposes(*load))
      walkInPatches(tiling.whole, *load);
    return tiling;
  }

private:
  struct Planned : Digit {
    int64_t id;
    /// While planning, `count` is the digit's whole extent.
    IndexExpr value;
  };

  Planned newDigit(size_t dim, const IndexExpr &weight, const IndexExpr &extent) {
    int64_t id = kernel.context.newVariable();
    return {{dim, weight, extent}, id, IndexExpr::counter(id, extent)};
  }

  Accesses analyze(const std::vector<Planned> &some) {
    Indices at(rank);
    for (const Planned &digit : some)
      at[digit.dim] = at[digit.dim] + digit.value * digit.weight;
    at.insert(at.begin(), fixed.begin(), fixed.end());
    return findAccesses(kernel, region, at, outer);
  }

  /// A factor of the digit's extent at which `atom`, a division, carries.
  static int64_t carryPoint(const Planned &digit, const IndexAtom &atom) {
    int64_t step = atom.left.coefficientOf(digit.id), divisor = atom.right.knownDivisor();
    if (step == 0)
      return 1;
    int64_t period = divisor / std::gcd(step, divisor), extent = digit.count.knownDivisor();
    int64_t factor = std::gcd(period, extent);
    if (digit.count == factor && atom.left.getConstant() % step == 0)
      factor = std::gcd(factor, atom.left.getConstant() / step);
    return digit.count == factor ? 1 : factor;
  }

  bool splitOneDigit() {
    for (auto [position, digit] : llvm::enumerate(digits)) {
      int64_t factor = 1;
      for (const IndexExpr &form : accesses.forms)
        form.walk([&](const IndexAtom &atom) {
          if (atom.isDivision())
            factor = std::max(factor, carryPoint(digit, atom));
        });
      if (factor == 1)
        continue;
      Planned low = newDigit(digit.dim, digit.weight, factor);
      digit = newDigit(digit.dim, digit.weight * factor, digit.count.floorDiv(factor));
      digits.insert(digits.begin() + position + 1, low);
      return true;
    }
    return false;
  }

  static size_t divisionsIn(const Accesses &some) {
    size_t count = 0;
    for (const IndexExpr &form : some.forms)
      form.walk([&](const IndexAtom &atom) { count += atom.isDivision(); });
    return count;
  }

  /// Where counting past the end of one digit acts just as a step of the next would, as over the
  /// rows of contiguous tensors, and needs no division, the two become one. The test is to try it.
  void mergeDigits() {
    for (size_t low = digits.size(); low-- > 1;) {
      std::vector<Planned> trial = digits;
      trial[low].value = trial[low].value + trial[low - 1].value * trial[low].count;
      trial.erase(trial.begin() + low - 1);
      if (analyze(trial).forms != accesses.forms)
        continue;
      trial[low - 1] =
          newDigit(digits[low].dim, digits[low].weight, digits[low].count * digits[low - 1].count);
      Accesses merged = analyze(trial);
      if (divisionsIn(merged) > divisionsIn(accesses))
        continue;
      digits = trial;
      accesses = merged;
    }
  }

  int64_t tileSize() const {
    int64_t size = 1;
    for (const Planned &digit : digits)
      size *= digit.unroll;
    return size;
  }

  static bool isRagged(const Digit &digit) {
    return digit.count.knownDivisor() % digit.unroll != 0;
  }

  /// Unrolls more of a digit, if it has more and the tile has room.
  bool grow(Planned &digit) {
    std::optional<int64_t> extent = digit.count.asConstant();
    int64_t unroll = digit.unroll * 2;
    if (digit.count.knownDivisor() % unroll != 0) {
      bool otherIsRagged = llvm::any_of(
          digits, [&](const Planned &other) { return &other != &digit && isRagged(other); });
      if (extent && *extent < 8 * digit.unroll && !isRagged(digit))
        unroll = *extent;
      else if (otherIsRagged || (extent && *extent < 2 * unroll))
        return false;
    }
    if (unroll <= digit.unroll || tileSize() / digit.unroll * unroll > maxTile)
      return false;
    digit.unroll = unroll;
    return true;
  }

  /// Unrolls the innermost digits until they hold `elements`.
  void growInnermost(int64_t elements) {
    growInnermostWhile([&](const Digit &) { return tileSize() < elements; });
  }

  void growInnermostWhile(function_ref<bool(const Digit &)> wanted) {
    for (Planned &digit : llvm::reverse(digits)) {
      while (wanted(digit) && grow(digit)) {
      }
      if (digit.count != digit.unroll)
        return;
    }
  }

  /// Unrolls the digits that step through `load` most finely until it spans a wide read.
  void growLoad(const Access &load) {
    auto strideOf = [&](const Planned &digit) { return Planner::strideOf(load, digit); };
    auto order = llvm::filter_to_vector(llvm::make_pointer_range(digits),
                                        [&](Planned *digit) { return strideOf(*digit) != 0; });
    std::ranges::sort(order, {},
                      [&](Planned *digit) { return std::pair(strideOf(*digit), digit); });
    for (Planned *digit : order) {
      while (strideOf(*digit) * digit->unroll < machine.tileLoadBytes && grow(*digit)) {
      }
      if (digit->count != digit->unroll)
        return;
    }
  }

  /// The load that reads the most bytes over the whole space.
  const Access *heaviestLoad() const {
    auto weigh = [&](const Access &load) {
      double bytes = load.bytes;
      for (const Planned &digit : digits)
        if (load.offset.dependsOn(digit.id))
          bytes *= static_cast<double>(digit.count.asConstant().value_or(1 << 10));
      return bytes;
    };
    auto found = std::ranges::max_element(accesses.loads, {}, weigh);
    return found == accesses.loads.end() ? nullptr : found;
  }

  static int64_t strideOf(const Access &load, const Planned &digit) {
    return std::abs(load.offset.coefficientOf(digit.id)) * load.bytes;
  }

  /// Whether neighbouring outputs read different lines, and other outputs read their neighbours.
  bool transposes(const Access &load) const {
    return isa<MapOp>(region.getParentOp()) && !digits.empty() &&
           strideOf(load, digits.back()) >= kLineBytes &&
           llvm::any_of(digits, [&](auto &digit) { return strideOf(load, digit) == load.bytes; });
  }

  void unrollDigits() {
    int64_t elements = machine.minLanes;
    for (const Access &store : accesses.stores)
      elements = std::max<int64_t>(elements, machine.tileStoreBytes / store.bytes);
    const Access *load = heaviestLoad();
    // A short run leaves the tile room for wide reads as well as wide writes.
    if (load && transposes(*load))
      elements = std::min<int64_t>(elements, kTransposedRun);
    growInnermost(elements);
    if (!load)
      return;
    unrollRereadingDigits(*load, machine.maxTileReach);
    growLoad(*load);
  }

  /// Takes in the short digits, up to `reach` apart, whose steps read the same bytes again.
  void unrollRereadingDigits(const Access &load, int64_t reach) {
    for (Planned &digit : llvm::reverse(digits)) {
      int64_t extent = digit.count.asConstant().value_or(kShortDigit + 1);
      if (extent <= kShortDigit && !load.offset.dependsOn(digit.id) &&
          digit.weight.getConstant() < reach && tileSize() / digit.unroll * extent <= maxTile)
        digit.unroll = extent;
    }
  }

  void unrollTerms(int64_t elements) {
    constexpr int64_t kMaxTerms = 256;
    maxTile = kMaxTerms;
    growInnermostWhile([&](const Digit &) { return tileSize() % kTermPiece != 0; });
    maxTile = std::max<int64_t>(2 * elements, machine.maxTile);
    if (const Access *load = heaviestLoad())
      unrollRereadingDigits(*load, std::numeric_limits<int64_t>::max());
    // A term that is left over costs as much as dozens in a tile.
    growInnermostWhile([&](const Digit &digit) {
      return tileSize() < elements && digit.count.knownDivisor() % (2 * digit.unroll) == 0;
    });
  }

  int64_t span() const {
    int64_t contiguous = 1;
    for (const Planned &digit : llvm::reverse(digits)) {
      contiguous *= digit.unroll;
      if (digit.count != digit.unroll)
        break;
    }
    return contiguous;
  }

  /// The longest run of elements that are neighbours, and fit a vector.
  unsigned chooseLanes(int64_t contiguous) const {
    int64_t lanes = std::gcd<int64_t>(contiguous, machine.maxLanes);
    return contiguous <= machine.maxLanes && lanes < 8 ? contiguous : lanes;
  }

  /// In a transpose, tiles that follow each other would read far apart, and use a sliver of each
  /// line. So a few steps along the load's own rows come innermost.
  void walkInPatches(TileSpace &space, const Access &load) const {
    auto isFinest = [&](const Planned &digit) { return strideOf(load, digit) == load.bytes; };
    auto finest = llvm::find_if(digits, isFinest) - digits.begin();
    Digit whole = space.digits[finest];
    int64_t steps = std::gcd(whole.count.knownDivisor(),
                             std::max<int64_t>(kLineBytes / (load.bytes * whole.unroll), 1));
    if (steps == 1)
      return;
    space.digits[finest].count = 1;
    IndexExpr step = whole.weight * whole.unroll;
    space.digits.insert(space.digits.begin() + finest,
                        {whole.dim, step * steps, whole.count.floorDiv(steps)});
    space.digits.push_back({whole.dim, step, steps});
  }

  Tiling build() const {
    Tiling tiling = {{rank, {}}, std::nullopt};
    TileSpace rest = {rank, {}};
    bool hasRest = false;
    for (const Digit &digit : digits) {
      IndexExpr tiles = digit.count.floorDiv(digit.unroll);
      tiling.whole.digits.push_back({digit.dim, digit.weight, tiles, digit.unroll});
      hasRest |= isRagged(digit);
      rest.digits.push_back(isRagged(digit)
                                ? Digit{digit.dim, digit.weight, digit.count.mod(digit.unroll), 1,
                                        tiles * digit.unroll}
                                : Digit{digit.dim, digit.weight, digit.count});
    }
    tiling.whole.lanes = chooseLanes(span());
    tiling.whole.span = span();
    if (hasRest)
      tiling.ragged = rest;
    return tiling;
  }

  ScheduledKernel &kernel;
  const Machine &machine;
  Region &region;
  LaneAnalysis *outer;
  ArrayRef<IndexExpr> fixed;
  size_t rank;
  std::vector<Planned> digits;
  Accesses accesses;
  int64_t maxTile;
};

} // namespace

IndexExpr TileSpace::tileCount() const {
  return product(llvm::map_to_vector(digits, [](const Digit &digit) { return digit.count; }));
}

int64_t TileSpace::tileSize() const {
  int64_t size = 1;
  for (const Digit &digit : digits)
    size *= digit.unroll;
  return size;
}

Indices TileSpace::indexOf(const IndexExpr &tile, const IndexExpr &element) const {
  Indices counts, unrolls, at(rank);
  for (const Digit &digit : digits) {
    counts.push_back(digit.count);
    unrolls.push_back(digit.unroll);
  }
  for (auto [digit, corner, within] :
       llvm::zip_equal(digits, delinearize(tile, counts), delinearize(element, unrolls)))
    at[digit.dim] = at[digit.dim] + (digit.start + corner * digit.unroll + within) * digit.weight;
  return at;
}

std::vector<Run> TileSpace::runsOf(const IndexExpr &tile) const {
  Indices corner = indexOf(tile, 0);
  std::vector<Run> runs;
  for (int64_t first = 0; first < tileSize(); first += lanes) {
    SmallVector<SmallVector<IndexExpr>> byDim;
    for (const IndexExpr &index : corner)
      byDim.emplace_back(lanes, index);
    for (unsigned lane = 0; lane < lanes; ++lane) {
      int64_t element = first + lane;
      for (const Digit &digit : llvm::reverse(digits)) {
        byDim[digit.dim][lane] = byDim[digit.dim][lane] + digit.weight * (element % digit.unroll);
        element /= digit.unroll;
      }
    }
    // Lanes stay within digits of constant weight, so they differ by constants.
    runs.push_back(
        llvm::map_to_vector<4>(byDim, [](auto &lanes) { return *LaneIndex::of(lanes); }));
  }
  return runs;
}

Run firstOfEach(ArrayRef<Run> runs) {
  Run firsts;
  for (size_t dim = 0; dim < runs.front().size(); ++dim)
    firsts.push_back(
        *LaneIndex::of(llvm::map_to_vector(runs, [&](auto &run) { return run[dim][0]; })));
  return firsts;
}

Tiling planTermTiles(ScheduledKernel &kernel, Region &prologue, ArrayRef<IndexExpr> fixed,
                     int64_t elements) {
  return Planner(kernel, prologue, nullptr, fixed).run(elements);
}

Tiling planTiles(ScheduledKernel &kernel, Operation *op, LaneAnalysis *outer) {
  return Planner(kernel, op->getRegion(0), outer).run();
}

TileSpace singleElements(ArrayRef<IndexExpr> extents) {
  TileSpace space = {extents.size(), {}};
  for (auto [dim, extent] : llvm::enumerate(extents))
    space.digits.push_back({dim, 1, extent});
  return space;
}

} // namespace fly
