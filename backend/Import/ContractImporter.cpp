#include "Import/ContractImporter.h"

namespace fly {
namespace {

using graph::ProductOp;

/// The ops that the results are computed from, as far back as the products.
llvm::SetVector<Operation *> opsBehind(ValueRange results) {
  llvm::SetVector<Operation *> ops;
  auto add = [&](ValueRange values) {
    for (Value value : values)
      if (Operation *op = value.getDefiningOp())
        ops.insert(op);
  };
  add(results);
  for (size_t next = 0; next < ops.size(); ++next)
    if (!isa<ProductOp>(ops[next]))
      add(ops[next]->getOperands());
  return ops;
}

/// Whether each element of the results reads just that element of the products.
bool isAligned(ValueRange results, ArrayRef<ProductOp> products) {
  llvm::SetVector<Operation *> behind = opsBehind(results), following;
  following.insert_range(products);
  for (size_t next = 0; next < following.size(); ++next) {
    for (Operation *user : following[next]->getUsers()) {
      if (!behind.contains(user))
        continue;
      if (!isa<graph::ElementwiseOp, graph::ConvertOp, graph::ReshapeOp>(user))
        return false;
      following.insert(user);
    }
  }
  return llvm::all_of(products, [&](ProductOp product) {
    return graph::shapeOf(product) == graph::shapeOf(results.front());
  });
}

class ContractImporter {
public:
  ContractImporter(Builder &builder, IndexEmitter &indices, ElementImporter &elements,
                   const Bindings &bindings, const ContractSection &section)
      : b(builder), indices(indices), elements(elements), bindings(bindings), section(section),
        products(productsBehind(section.results)), first(products.front()),
        shape(bindings.shapeOf(graph::storedFor(section.results.front()))),
        rank(first.getType().getRank()), m(rank - 1 - first.getWeightSide()),
        n(rank - 2 + first.getWeightSide()), aligned(isAligned(section.results, products)) {
    Indices sizes = bindings.shapeOf(first);
    batches = rank == 3 ? sizes[0] : 1;
    columns = sizes[m];
    depth = bindings.shapeOf(first.getLhs()).back();
  }

  RowUse run() {
    if (aligned) {
      columnDims = {m};
      rowDims = {n};
      build(/*fold=*/0);
      return RowUse::Once;
    }
    if ((rank == 3 && columns != 1) || !splitDimensions())
      return RowUse::AcrossColumns;
    SmallVector<int64_t> folds = {0};
    // Partners are the halves of the innermost dimension, or neighbours in it.
    if (std::optional<int64_t> last = sizesOf(rowDims).back().asConstant(); last && *last % 2 == 0)
      folds.append({*last / 2, 1});
    IndexExpr rows;
    for (ProductOp product : products)
      rows = rows + bindings.shapeOf(product)[n];
    for (int64_t fold : folds) {
      ContractOp op = build(fold);
      if ((rows - stepsOf(fold) * std::ssize(op.getWeights())).range().low >= 0)
        return RowUse::Once;
      op.erase();
    }
    build(/*fold=*/0);
    return RowUse::Repeated;
  }

private:
  using Dims = SmallVector<size_t, 4>;
  struct Read {
    ProductOp product;
    IndexExpr row;
  };

  Type sumType() {
    return graph::dtypeOf(first).isIntegral() ? Type(b.getI32Type()) : b.getF32Type();
  }

  Indices sizesOf(const Dims &dims) const {
    Indices sizes = {1};
    for (size_t dim : dims)
      sizes.push_back(shape[dim]);
    return sizes;
  }

  IndexExpr stepsOf(int64_t fold) const { return product(sizesOf(rowDims)).floorDiv(fold ? 2 : 1); }

  /// In a batch of single columns, the batch takes the column's place among the dimensions.
  bool splitsBatches() const { return rank == 3 && !aligned; }

  /// Asks for any element, and sees which dimensions its column follows.
  bool splitDimensions() {
    Indices at;
    SmallVector<int64_t> ids;
    std::vector<Indices> asked;
    MapOp scratch = MapOp::create(b, ValueRange());
    elements.inside(scratch.getBodyRegion(), [&](Block &body) {
      for (const IndexExpr &size : shape) {
        auto [counter, id] = elements.newCounter(size);
        at.push_back(size == 1 ? 0 : counter);
        indices.bind(ids.emplace_back(id), body.addArgument(b.getIndexType(), b.getUnknownLoc()));
      }
      elements.accumulatorAt = [&](ProductOp, ArrayRef<IndexExpr> index) {
        asked.emplace_back(index);
        return body.addArgument(sumType(), b.getUnknownLoc());
      };
      section.store(at);
    });
    scratch.erase();
    if (asked.empty())
      return false;

    Indices column = {0};
    size_t lead = splitsBatches() ? 0 : m;
    for (auto [dim, id] : llvm::enumerate(ids)) {
      if (shape[dim] == 1)
        continue;
      bool picksColumn = asked.front()[lead].dependsOn(id);
      (picksColumn ? columnDims : rowDims).push_back(dim);
      if (picksColumn)
        column.push_back(at[dim]);
    }
    return product(sizesOf(columnDims)) == (splitsBatches() ? batches : columns) &&
           llvm::all_of(asked, [&](const Indices &index) {
             return index[lead] == linearize(column, sizesOf(columnDims)) &&
                    llvm::none_of(columnDims,
                                  [&](size_t dim) { return index[n].dependsOn(ids[dim]); });
           });
  }

  /// With a `fold`, each step takes two rows of the results, which lie that far apart.
  ContractOp build(int64_t fold) {
    IndexExpr steps = stepsOf(fold);
    b.setLoc(first.getLoc());
    SmallVector<Value> extents = elements.emitAll({batches, columns, steps, depth});
    auto typeOf = [&](Value operand) {
      return graph::dtypeOf(operand).storageType(b.getContext());
    };
    auto op = ContractOp::create(
        b, extents[0], extents[1], extents[2], extents[3], typeOf(first.getActivations()),
        typeOf(first.getWeights()), section.typicalBatch, IntegerAttr(), /*workspace=*/ValueRange(),
        PhaseAttr(), IntegerAttr(), IntegerAttr(), IntegerAttr(), IntegerAttr());
    op.setNarrow(first.getNarrow());
    if (std::cmp_equal(first.getTunedBatch(), section.typicalBatch) && first.getVariant() != 0)
      op.setVariant(first.getVariant());

    // The epilogue and the weights share this counter, in which the rows are written.
    auto [step, stepId] = elements.newCounter(steps);
    SmallVector<Read> reads;
    elements.fill(op.getEpilogue(), {batches, columns, steps}, [&](const Indices &counters) {
      indices.bind(stepId, op.getEpilogue().getArgument(2));
      elements.accumulatorAt = [&](ProductOp product, ArrayRef<IndexExpr> at) {
        return accumulatorFor({product, aligned ? step : at[n]}, reads, op);
      };
      storeStep(counters[0], counters[1], step, fold);
      elements.accumulatorAt = nullptr;
      return SmallVector<Value>();
    });

    auto factor = [&](Value operand, const IndexExpr &batch, size_t dim, const IndexExpr &index,
                      const IndexExpr &term) {
      Indices at(rank, batch);
      at[dim] = index;
      at[m + n - dim] = term;
      return convert(b, elements.element(operand, at), graph::dtypeOf(operand)).value;
    };
    elements.fill(op.getLhs(), {batches, columns, depth}, [&](const Indices &at) {
      return SmallVector<Value>{factor(first.getActivations(), at[0], m, at[1], at[2])};
    });
    elements.fill(op.getRhs(), {batches, steps, depth}, [&](const Indices &at) {
      indices.bind(stepId, op.getRhs().getArgument(1));
      return llvm::to_vector_of<Value>(llvm::map_range(reads, [&](Read &read) {
        return factor(read.product.getWeights(), at[0], n, read.row, at[2]);
      }));
    });
    return op;
  }

  Value accumulatorFor(const Read &wanted, SmallVector<Read> &reads, ContractOp op) {
    for (auto [read, accumulator] :
         llvm::zip_equal(reads, op.getEpilogue().getArguments().drop_front(ContractOp::kIndices)))
      if (read.product == wanted.product && read.row == wanted.row)
        return accumulator;
    reads.push_back(wanted);
    return op.getEpilogue().addArgument(sumType(), b.getUnknownLoc());
  }

  void storeStep(const IndexExpr &batch, const IndexExpr &column, const IndexExpr &step,
                 int64_t fold) {
    Indices at(shape.size(), rank == 3 && aligned ? batch : 0),
        parts = delinearize(splitsBatches() ? batch : column, sizesOf(columnDims));
    // Counters of their own simplify as they did when the dimensions were split. A batch stays
    // whole, so that its index reads as it does for the weights.
    for (auto [dim, part] : llvm::zip_equal(columnDims, llvm::drop_begin(parts))) {
      auto [counter, id] = elements.newCounter(shape[dim]);
      indices.bind(id, indices.emit(part));
      at[dim] = splitsBatches() ? part : counter;
    }
    for (int64_t partner = 0; partner < (fold ? 2 : 1); ++partner) {
      IndexExpr row = fold ? (step.floorDiv(fold) * 2 + partner) * fold + step.mod(fold) : step;
      parts = delinearize(row, sizesOf(rowDims));
      for (auto [dim, part] : llvm::zip_equal(rowDims, llvm::drop_begin(parts)))
        at[dim] = part;
      section.store(at);
    }
  }

  Builder &b;
  IndexEmitter &indices;
  ElementImporter &elements;
  const Bindings &bindings;
  const ContractSection &section;
  SmallVector<ProductOp> products;
  ProductOp first;
  /// Of the section.
  Indices shape;
  Dims columnDims, rowDims;
  /// Of a product, and where it has its columns and its rows.
  size_t rank, m, n;
  bool aligned;
  IndexExpr batches, columns, depth;
};

} // namespace

SmallVector<ProductOp> productsBehind(ValueRange results) {
  SmallVector<ProductOp> products;
  for (Operation *op : opsBehind(results))
    if (auto product = dyn_cast<ProductOp>(op))
      products.push_back(product);
  return products;
}

RowUse importContract(Builder &builder, IndexEmitter &indices, ElementImporter &elements,
                      const Bindings &bindings, const ContractSection &section) {
  RowUse use = ContractImporter(builder, indices, elements, bindings, section).run();
  elements.accumulatorAt = nullptr;
  return use;
}

} // namespace fly
