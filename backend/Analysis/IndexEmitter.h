#pragma once

#include "Analysis/IndexExpr.h"
#include "Dialect/Builder.h"

namespace fly {

/// Turns index expressions into arithmetic, and reuses what it has built.
class IndexEmitter {
public:
  using Resolver = function_ref<Value(int64_t id)>;

  IndexEmitter(Builder &builder, Type type) : builder(builder), type(type) {}

  Type getType() const { return type; }
  void bind(int64_t id, Value value) { variables[id] = value; }
  /// `resolve` supplies the variables that are not bound.
  Value emit(const IndexExpr &expr, Resolver resolve = {});

  /// Forgets, at its end, what was built since its start: for the body of a loop or branch.
  class Scope {
  public:
    explicit Scope(IndexEmitter &emitter) : emitter(emitter), outer(emitter.built) {}
    ~Scope() { emitter.built = std::move(outer); }
    Scope(const Scope &) = delete;
    Scope &operator=(const Scope &) = delete;

  private:
    IndexEmitter &emitter;
    DenseMap<IndexExpr::Key, Value> outer;
  };

private:
  Value emitAtom(const IndexAtom &atom, Resolver resolve);

  Builder &builder;
  Type type;
  DenseMap<int64_t, Value> variables;
  DenseMap<IndexExpr::Key, Value> built;
};

} // namespace fly
