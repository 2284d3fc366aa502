#include "Analysis/IndexExpr.h"

#include "llvm/Support/xxhash.h"

namespace fly {
namespace {

using Kind = IndexAtom::Kind;
constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();
constexpr int64_t kHighest = std::numeric_limits<int64_t>::max();

int64_t saturate(__int128 value) {
  return static_cast<int64_t>(std::clamp<__int128>(value, kLowest, kHighest));
}

Interval addRanges(Interval a, Interval b) {
  return {a.low == kLowest || b.low == kLowest ? kLowest : saturate(__int128(a.low) + b.low),
          a.high == kHighest || b.high == kHighest ? kHighest
                                                   : saturate(__int128(a.high) + b.high)};
}

Interval multiplyRanges(Interval a, Interval b) {
  auto times = [](int64_t x, int64_t y) {
    // Doubling keeps an unbounded end unbounded when it is negated.
    return saturate(__int128(x) * y * (x == kHighest || y == kHighest ? 2 : 1));
  };
  auto [low, high] = std::minmax(
      {times(a.low, b.low), times(a.low, b.high), times(a.high, b.low), times(a.high, b.high)});
  return {low, high};
}

IndexExpr::Key hashWords(ArrayRef<uint64_t> words) {
  llvm::XXH128_hash_t hash = llvm::xxh3_128bits(
      {reinterpret_cast<const uint8_t *>(words.data()), words.size() * sizeof(uint64_t)});
  return {hash.low64, hash.high64};
}

/// Variables come first and in order, so that equal sums are emitted alike.
bool precedes(const AtomRef &a, const AtomRef &b) {
  return std::tie(a->kind, a->id, a->key) < std::tie(b->kind, b->id, b->key);
}

SmallVector<AtomRef> factorsOf(const AtomRef &atom) {
  return atom->kind == Kind::Product ? atom->factors : SmallVector<AtomRef>{atom};
}

/// The atom, if `expr` is that atom plus a constant.
const IndexAtom *soleAtom(const IndexExpr &expr, Kind kind) {
  ArrayRef<IndexExpr::Term> terms = expr.getTerms();
  if (terms.size() == 1 && terms[0].coefficient == 1 && terms[0].atom->kind == kind)
    return terms[0].atom.get();
  return nullptr;
}

} // namespace

struct IndexExpr::Division {
  IndexExpr quotient, remainder;
};

IndexExpr IndexExpr::ofAtom(IndexAtom atom) {
  if (atom.range.low == atom.range.high)
    return atom.range.low;
  SmallVector<uint64_t> words = {static_cast<uint64_t>(atom.kind), static_cast<uint64_t>(atom.id)};
  for (Key part : {atom.left.key(), atom.right.key()})
    words.append({part.first, part.second});
  for (const AtomRef &factor : atom.factors)
    words.append({factor->key.first, factor->key.second});
  atom.key = hashWords(words);
  return ofTerm({std::make_shared<IndexAtom>(std::move(atom)), 1});
}

IndexExpr IndexExpr::ofTerm(const Term &term) {
  IndexExpr expr;
  expr.terms.push_back(term);
  return expr;
}

IndexExpr IndexExpr::ofFactors(SmallVector<AtomRef> factors) {
  if (factors.size() < 2)
    return factors.empty() ? 1 : ofTerm({factors.front(), 1});
  llvm::sort(factors, precedes);
  Interval range = {1, 1};
  for (const AtomRef &factor : factors)
    range = multiplyRanges(range, factor->range);
  return ofAtom({.kind = Kind::Product, .factors = std::move(factors), .range = range});
}

IndexExpr IndexExpr::variable(int64_t id, Interval range) {
  return ofAtom({.id = id, .range = range});
}

IndexExpr IndexExpr::counter(int64_t id, const IndexExpr &extent) {
  int64_t last = std::max<int64_t>(extent.range().high, 1) - 1;
  return ofAtom({.id = id, .right = extent, .range = {0, last}});
}

IndexExpr IndexExpr::scaled(int64_t factor) const {
  if (factor == 0)
    return 0;
  IndexExpr result = *this;
  result.constant *= factor;
  for (Term &term : result.terms)
    term.coefficient *= factor;
  return result;
}

IndexExpr IndexExpr::sum(const IndexExpr &other) const {
  IndexExpr result(constant + other.constant);
  const Term *a = terms.begin(), *b = other.terms.begin();
  while (a != terms.end() || b != other.terms.end()) {
    if (b == other.terms.end() || (a != terms.end() && precedes(a->atom, b->atom))) {
      result.terms.push_back(*a++);
    } else if (a == terms.end() || precedes(b->atom, a->atom)) {
      result.terms.push_back(*b++);
    } else {
      if (int64_t coefficient = a->coefficient + b->coefficient)
        result.terms.push_back({a->atom, coefficient});
      ++a, ++b;
    }
  }
  return result;
}

/// Undoes a division whose halves have met again: d * (e / d) + e % d is e.
IndexExpr IndexExpr::recombined() const {
  if (terms.size() < 2)
    return *this;
  for (const Term &term : terms) {
    const IndexAtom &atom = *term.atom;
    if (atom.kind != Kind::Mod)
      continue;
    IndexExpr whole = (atom.left.floorDiv(atom.right) * atom.right).scaled(term.coefficient);
    IndexExpr rest = sum(whole.sum(ofTerm(term)).scaled(-1));
    if (!whole.terms.empty() && rest.terms.size() + whole.terms.size() + 1 == terms.size())
      return rest + atom.left.scaled(term.coefficient);
  }
  return *this;
}

IndexExpr IndexExpr::operator+(const IndexExpr &other) const {
  IndexExpr result = sum(other);
  return terms.empty() || other.terms.empty() ? result : result.recombined();
}

IndexExpr IndexExpr::operator*(const IndexExpr &other) const {
  IndexExpr result = other.scaled(constant);
  for (const Term &a : terms) {
    result = result.sum(ofTerm(a).scaled(other.constant));
    for (const Term &b : other.terms) {
      SmallVector<AtomRef> factors = factorsOf(a.atom);
      factors.append(factorsOf(b.atom));
      result = result.sum(ofFactors(std::move(factors)).scaled(a.coefficient * b.coefficient));
    }
  }
  return result;
}

bool IndexExpr::operator==(const IndexExpr &other) const {
  return constant == other.constant &&
         llvm::equal(terms, other.terms, [](const Term &a, const Term &b) {
           return a.coefficient == b.coefficient && a.atom->key == b.atom->key;
         });
}

IndexExpr IndexExpr::floorDiv(const IndexExpr &divisor) const { return divide(divisor).quotient; }

IndexExpr IndexExpr::mod(const IndexExpr &divisor) const { return divide(divisor).remainder; }

IndexExpr::Division IndexExpr::divide(const IndexExpr &divisor) const {
  if (std::optional<int64_t> number = divisor.asConstant())
    return divideByConstant(std::max<int64_t>(*number, 1));
  if (isBelow(divisor))
    return {0, *this};
  if (divisor.constant != 0 || divisor.terms.size() != 1)
    return divideOpaquely(divisor);

  const Term &unit = divisor.terms.front();
  SmallVector<AtomRef> unitFactors = factorsOf(unit.atom);
  IndexExpr whole, rest(constant);
  for (const Term &term : terms) {
    SmallVector<AtomRef> factors = factorsOf(term.atom), others;
    if (term.coefficient % unit.coefficient != 0 ||
        !std::ranges::includes(factors, unitFactors, precedes)) {
      rest = rest.sum(ofTerm(term));
      continue;
    }
    std::ranges::set_difference(factors, unitFactors, std::back_inserter(others), precedes);
    whole = whole.sum(ofFactors(others).scaled(term.coefficient / unit.coefficient));
  }
  if (rest.isBelow(divisor))
    return {whole, rest};
  // The parts of a sum that is never negative may well be.
  if (rest.range().low < 0)
    return divideOpaquely(divisor);
  Division tail = rest.divideOpaquely(divisor);
  return {whole.sum(tail.quotient), tail.remainder};
}

IndexExpr::Division IndexExpr::divideByConstant(int64_t divisor) const {
  IndexExpr whole(llvm::divideFloorSigned(constant, divisor)), rest(llvm::mod(constant, divisor));
  for (const Term &term : terms) {
    if (term.coefficient % divisor == 0)
      whole.terms.push_back({term.atom, term.coefficient / divisor});
    else
      rest.terms.push_back(term);
  }

  Interval span = rest.range();
  int64_t carry = llvm::divideFloorSigned(span.low, divisor);
  if (carry == llvm::divideFloorSigned(span.high, divisor))
    return {whole + carry, rest - carry * divisor};

  // With rest = g * high + low and 0 <= low < g, a g that divides the divisor cancels.
  SmallVector<int64_t> granules;
  for (const Term &term : rest.terms)
    granules.push_back(std::gcd(term.coefficient, divisor));
  granules.push_back(std::gcd(rest.withoutConstant().knownDivisor(), divisor));
  llvm::sort(granules, std::greater<>());
  for (int64_t granule : granules) {
    if (granule == 1)
      break;
    IndexExpr high, low(rest.constant);
    for (const Term &term : rest.terms) {
      if (term.coefficient % granule == 0)
        high.terms.push_back({term.atom, term.coefficient / granule});
      else
        low.terms.push_back(term);
    }
    int64_t bucket = llvm::divideFloorSigned(low.range().low, granule);
    if (bucket != llvm::divideFloorSigned(low.range().high, granule))
      continue;
    Division coarse = (high + bucket).divideByConstant(divisor / granule);
    return {whole.sum(coarse.quotient),
            coarse.remainder.scaled(granule).sum(low - bucket * granule)};
  }

  Division tail = rest.divideOpaquely(divisor);
  return {whole.sum(tail.quotient), tail.remainder};
}

IndexExpr::Division IndexExpr::divideOpaquely(const IndexExpr &divisor) const {
  std::optional<int64_t> number = divisor.asConstant();
  const IndexAtom *modulo = soleAtom(*this, Kind::Mod);
  if (std::optional<int64_t> period = modulo ? modulo->right.asConstant() : std::nullopt;
      period && number && *period % *number == 0 && constant == 0) {
    Division inner = modulo->left.divideByConstant(*number);
    return {inner.quotient.mod(*period / *number), inner.remainder};
  }

  Interval span = range();
  Interval by = {std::max<int64_t>(divisor.range().low, 1),
                 std::max<int64_t>(divisor.range().high, 1)};
  IndexExpr remainder =
      ofAtom({.kind = Kind::Mod, .left = *this, .right = divisor, .range = {0, by.high - 1}});
  if (const IndexAtom *inner = soleAtom(*this, Kind::FloorDiv))
    return {inner->left.sum(inner->right.scaled(constant)).floorDiv(inner->right * divisor),
            remainder};
  Interval quotient = {
      span.low == kLowest ? kLowest
                          : llvm::divideFloorSigned(span.low, span.low < 0 ? by.low : by.high),
      span.high == kHighest ? kHighest
                            : llvm::divideFloorSigned(span.high, span.high < 0 ? by.high : by.low)};
  return {ofAtom({.kind = Kind::FloorDiv, .left = *this, .right = divisor, .range = quotient}),
          remainder};
}

std::optional<int64_t> IndexExpr::asConstant() const {
  return terms.empty() ? std::optional(constant) : std::nullopt;
}

int64_t IndexExpr::coefficientOf(int64_t id) const {
  for (const Term &term : terms)
    if (term.atom->kind == Kind::Variable && term.atom->id == id)
      return term.coefficient;
  return 0;
}

Interval IndexExpr::range() const {
  Interval result = {constant, constant};
  for (const Term &term : terms)
    result =
        addRanges(result, multiplyRanges(term.atom->range, {term.coefficient, term.coefficient}));
  return result;
}

/// This expression with each counter and remainder at its symbolic maximum.
IndexExpr IndexExpr::upperBound() const {
  IndexExpr bound(constant);
  for (const Term &term : terms) {
    SmallVector<AtomRef> factors = factorsOf(term.atom);
    bool grows = term.coefficient > 0 &&
                 llvm::all_of(factors, [](const AtomRef &atom) { return atom->range.low >= 0; });
    IndexExpr part(term.coefficient);
    for (const AtomRef &factor : factors) {
      bool hasLimit = factor->kind != Kind::FloorDiv && factor->right != 0;
      part = part * (grows && hasLimit ? factor->right - 1 : ofTerm({factor, 1}));
    }
    bound = bound.sum(part);
  }
  return bound;
}

bool IndexExpr::isBelow(const IndexExpr &limit) const {
  return range().low >= 0 && (limit.sum(scaled(-1)).range().low > 0 ||
                              limit.sum(upperBound().scaled(-1)).range().low > 0);
}

int64_t IndexExpr::knownDivisor() const {
  int64_t divisor = std::abs(constant);
  for (const Term &term : terms)
    divisor = std::gcd(divisor, term.coefficient);
  return divisor;
}

IndexExpr::Key IndexExpr::key() const {
  SmallVector<uint64_t, 16> words = {static_cast<uint64_t>(constant)};
  for (const Term &term : terms)
    words.append(
        {term.atom->key.first, term.atom->key.second, static_cast<uint64_t>(term.coefficient)});
  return hashWords(words);
}

void IndexExpr::walk(function_ref<void(const IndexAtom &)> visit) const {
  llvm::SmallDenseSet<Key, 16> seen;
  SmallVector<const IndexAtom *> pending;
  auto enqueue = [&](const IndexExpr &expr) {
    for (const Term &term : expr.terms)
      pending.push_back(term.atom.get());
  };
  enqueue(*this);
  while (!pending.empty()) {
    const IndexAtom *atom = pending.pop_back_val();
    if (!seen.insert(atom->key).second)
      continue;
    visit(*atom);
    for (const AtomRef &factor : atom->factors)
      pending.push_back(factor.get());
    if (atom->kind != Kind::Variable) {
      enqueue(atom->left);
      enqueue(atom->right);
    }
  }
}

bool IndexExpr::dependsOn(int64_t id) const {
  bool found = false;
  walk([&](const IndexAtom &atom) { found |= atom.kind == Kind::Variable && atom.id == id; });
  return found;
}

AffineExpr IndexExpr::toAffine(MLIRContext *context) const {
  AffineExpr result = getAffineConstantExpr(0, context);
  for (const Term &term : terms) {
    AffineExpr part = getAffineConstantExpr(1, context);
    for (const AtomRef &atom : factorsOf(term.atom)) {
      if (atom->kind == Kind::Variable) {
        part = part * getAffineSymbolExpr(atom->id, context);
        continue;
      }
      AffineExpr left = atom->left.toAffine(context), right = atom->right.toAffine(context);
      part = part * (atom->kind == Kind::Mod ? left % right : left.floorDiv(right));
    }
    result = result + part * term.coefficient;
  }
  return result + constant;
}

IndexExpr product(ArrayRef<IndexExpr> factors) {
  return std::accumulate(factors.begin(), factors.end(), IndexExpr(1), std::multiplies<>());
}

IndexExpr linearize(ArrayRef<IndexExpr> indices, ArrayRef<IndexExpr> extents) {
  IndexExpr position;
  for (auto [index, extent] : llvm::zip_equal(indices, extents))
    position = position * extent + index;
  return position;
}

Indices delinearize(const IndexExpr &position, ArrayRef<IndexExpr> extents) {
  Indices indices(extents.size());
  IndexExpr rest = position;
  for (size_t dim = extents.size(); dim-- > 0;) {
    if (extents[dim] == 1)
      continue;
    // The outermost index needs no remainder: the position is in range.
    bool outermost = product(extents.take_front(dim)) == 1;
    indices[dim] = outermost ? rest : rest.mod(extents[dim]);
    rest = rest.floorDiv(extents[dim]);
  }
  return indices;
}

} // namespace fly
