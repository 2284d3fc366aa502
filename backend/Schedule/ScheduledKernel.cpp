#include "Schedule/ScheduledKernel.h"

#include "Support/Error.h"
#include "Transforms/Transforms.h"

namespace fly {

ScheduledKernel::ScheduledKernel(KernelOp algorithm, const Machine &machine, Siblings siblings)
    : algorithm(algorithm), map(dyn_cast<MapOp>(sectionsOf(algorithm).front())), machine(machine),
      siblings(siblings), context(algorithm), sizes(context, 1), b(algorithm),
      indices(b, b.getIntegerType(algorithm.getWide() ? 64 : 32)),
      kernel(KernelOp::create(b, algorithm.getSymName(), algorithm.getWide(), AffineMapAttr(),
                              IntegerAttr(), IntegerAttr(), IntegerAttr(), IntegerAttr())),
      threads(machine.blockThreads) {
  Block &body = kernel.getBodyRegion().emplaceBlock();
  for (Type type : algorithm.getBody()->getArgumentTypes()) {
    if (auto buffer = dyn_cast<BufferType>(type))
      type = PointerType::get(b.getContext(), buffer.getStorage(), /*shared=*/false);
    body.addArgument(type, b.getLoc());
  }
  b.setInsertionPointToStart(&body);
  for (auto [id, symbol] : llvm::enumerate(kernel.getSizeSymbols()))
    indices.bind(static_cast<int64_t>(id),
                 arith::IndexCastOp::create(b, indices.getType(), symbol));
}

void ScheduledKernel::finish(const IndexExpr &work, int64_t itemSize) {
  kernel.setWork(AffineMap::get(0, kernel.getSizeSymbols().size(), work.toAffine(b.getContext())));
  kernel.setItemSize(itemSize);
  if (machine.isGpu())
    kernel.setThreads(threads);
  algorithm.erase();
}

Value ScheduledKernel::argument(Value original) {
  return kernel.getBody()->getArgument(cast<BlockArgument>(original).getArgNumber());
}

Type ScheduledKernel::carrierOf(Type type) const {
  if (type.isIndex())
    return indices.getType();
  return elementBits(type) == 16 ? IntegerType::get(type.getContext(), 16) : type;
}

unsigned ScheduledKernel::alignmentOf(Value buffer, const IndexExpr &offset) {
  return std::gcd<int64_t>(cast<BufferType>(buffer.getType()).getAlignment(),
                           offset.knownDivisor() * elementBytes(buffer));
}

IndexExpr ScheduledKernel::sizeOf(Value extent) {
  std::function<bool(Value)> isSize = [&](Value value) {
    Operation *op = value.getDefiningOp();
    return op ? isa<arith::ArithDialect>(op->getDialect()) &&
                    llvm::all_of(op->getOperands(), isSize)
              : value.getParentBlock() == algorithm.getBody() && value.getType().isIndex();
  };
  if (!isSize(extent) || !sizes.of(extent).hasStructure())
    fail("an extent must be a sum, product, quotient or remainder of size symbols");
  return (*sizes.of(extent).index)[0];
}

Indices ScheduledKernel::extentsOf(Operation *mapOrReduce) {
  return llvm::map_to_vector<4>(mapOrReduce->getOperands(),
                                [&](Value each) { return sizeOf(each); });
}

IndexExpr ScheduledKernel::bindCounter(Value value, const IndexExpr &extent) {
  int64_t id = context.newVariable();
  indices.bind(id, value);
  return IndexExpr::counter(id, extent);
}

IndexExpr ScheduledKernel::clampBelow(const IndexExpr &index, const IndexExpr &extent) {
  if (index.isBelow(extent))
    return index;
  Value unclamped = emit(index);
  return bindCounter(b.binary<arith::MinUIOp>(unclamped, emit(extent - 1)), extent);
}

int64_t ScheduledKernel::reserveShared(int64_t bytes) {
  constexpr int64_t kAlignment = 16;
  if (shared) {
    auto start = static_cast<int64_t>(llvm::alignTo(shared.getBytes(), kAlignment));
    shared.setBytes(start + bytes);
    return start;
  }
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToStart(kernel.getBody());
  Type byte = b.getIntegerType(8, /*isSigned=*/false);
  shared = SharedOp::create(b, PointerType::get(b.getContext(), byte, /*shared=*/true), bytes);
  return 0;
}

void ScheduledKernel::ifThen(Value condition, function_ref<void()> onTrue,
                             function_ref<void()> onFalse) {
  auto scoped = [&](function_ref<void()> body) {
    return [this, body] {
      IndexEmitter::Scope scope(indices);
      body();
    };
  };
  if (onFalse)
    b.ifThen(condition, scoped(onTrue), scoped(onFalse));
  else
    b.ifThen(condition, scoped(onTrue));
}

void ScheduledKernel::forEachThread(ArrayRef<IndexExpr> extents,
                                    function_ref<void(const Indices &)> body) {
  IndexExpr jobs = product(extents);
  Value first = b.mul(toIndex(BlockIdOp::create(b)), threads);
  Value job = b.add(first, toIndex(ThreadIdOp::create(b)));
  ifThen(isBelow(job, jobs), [&] { body(delinearize(bindCounter(job, jobs), extents)); });
  finish(jobs.ceilDiv(threads), 1);
}

SmallVector<Value> ScheduledKernel::loop(Value begin, Value end, int64_t step, ValueRange initial,
                                         Builder::LoopBody body) {
  IndexEmitter::Scope scope(indices);
  return b.loop(begin, end, b.integer(begin.getType(), step), initial, body);
}

} // namespace fly
