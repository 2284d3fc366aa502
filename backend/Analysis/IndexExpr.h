// Index arithmetic that simplifies by the ranges of its variables.
//
// A decode that stacks two nibbles reads byte `k / 2` and picks a nibble by `k % 2`. Write
// k = 32*t + 5, and the first is `16*t + 2` and the second is `1`: the address is a constant past
// what the neighbouring lanes share, and the choice is made. Everything that the scheduler knows
// about contiguity, alignment and groups comes from such rewriting.
//
// An expression is a constant plus multiples of atoms: variables, products, and the floor
// divisions and remainders that no rule could resolve. The arithmetic is exact: nothing wraps.
#pragma once

#include "Prelude.h"

namespace fly {

/// Both ends are included. An end at the limit of `int64_t` is unbounded.
struct Interval {
  int64_t low = 0;
  int64_t high = 0;

  bool within(int64_t first, int64_t last) const { return low >= first && high <= last; }
};

struct IndexAtom;
using AtomRef = std::shared_ptr<const IndexAtom>;

class IndexExpr {
public:
  struct Term {
    AtomRef atom;
    int64_t coefficient;
  };
  /// A structural hash, wide enough to stand for equality.
  using Key = std::pair<uint64_t, uint64_t>;

  IndexExpr(int64_t constant = 0) : constant(constant) {} // NOLINT(google-explicit-constructor)

  /// A variable that is known by `id`. Size symbol N has id N.
  static IndexExpr variable(int64_t id, Interval range);
  /// A variable with 0 <= variable < extent, which it remembers even if `extent` is symbolic.
  static IndexExpr counter(int64_t id, const IndexExpr &extent);

  IndexExpr operator+(const IndexExpr &other) const;
  IndexExpr operator-(const IndexExpr &other) const { return *this + other.scaled(-1); }
  IndexExpr operator*(const IndexExpr &other) const;
  bool operator==(const IndexExpr &other) const;

  /// The divisor must be positive.
  IndexExpr floorDiv(const IndexExpr &divisor) const;
  IndexExpr ceilDiv(int64_t divisor) const { return (*this + (divisor - 1)).floorDiv(divisor); }
  IndexExpr mod(const IndexExpr &divisor) const;

  ArrayRef<Term> getTerms() const { return terms; }
  int64_t getConstant() const { return constant; }
  std::optional<int64_t> asConstant() const;
  IndexExpr withoutConstant() const { return *this - constant; }
  /// The multiple of the variable `id` that is a term of its own.
  int64_t coefficientOf(int64_t id) const;

  Interval range() const;
  /// Whether 0 <= this < limit is provable.
  bool isBelow(const IndexExpr &limit) const;
  /// A number that divides every value of this; 0 if it is always 0.
  int64_t knownDivisor() const;
  Key key() const;

  /// Visits each atom once, nested ones included.
  void walk(function_ref<void(const IndexAtom &)> visit) const;
  bool dependsOn(int64_t id) const;

  /// Only for expressions of size symbols.
  AffineExpr toAffine(MLIRContext *context) const;

private:
  struct Division;

  static IndexExpr ofAtom(IndexAtom atom);
  static IndexExpr ofFactors(SmallVector<AtomRef> factors);
  static IndexExpr ofTerm(const Term &term);
  IndexExpr scaled(int64_t factor) const;
  IndexExpr sum(const IndexExpr &other) const;
  IndexExpr recombined() const;
  IndexExpr upperBound() const;
  Division divide(const IndexExpr &divisor) const;
  Division divideByConstant(int64_t divisor) const;
  Division divideOpaquely(const IndexExpr &divisor) const;

  int64_t constant;
  /// Sorted, with no zero coefficient.
  SmallVector<Term, 3> terms;
};

struct IndexAtom {
  enum class Kind : uint8_t { Variable, Product, FloorDiv, Mod };

  Kind kind = Kind::Variable;
  int64_t id = 0;
  /// Dividend and divisor. A variable's `right` is its extent, or 0 if it has none.
  IndexExpr left = 0, right = 0;
  /// The sorted factors of a product, none of them a product.
  SmallVector<AtomRef> factors = {};
  Interval range = {};
  IndexExpr::Key key = {};

  bool isDivision() const { return kind == Kind::FloorDiv || kind == Kind::Mod; }
};

using Indices = SmallVector<IndexExpr, 4>;

IndexExpr product(ArrayRef<IndexExpr> factors);
/// The row-major position of `indices` in `extents`, and its inverse.
IndexExpr linearize(ArrayRef<IndexExpr> indices, ArrayRef<IndexExpr> extents);
Indices delinearize(const IndexExpr &position, ArrayRef<IndexExpr> extents);

} // namespace fly
