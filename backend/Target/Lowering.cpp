#include "Target/Lowering.h"

#include "Target/Portable.h"
#include "Transforms/Transforms.h"

#include "mlir/Conversion/ArithToLLVM/ArithToLLVM.h"
#include "mlir/Conversion/ControlFlowToLLVM/ControlFlowToLLVM.h"
#include "mlir/Conversion/LLVMCommon/ConversionTarget.h"
#include "mlir/Conversion/LLVMCommon/TypeConverter.h"
#include "mlir/Conversion/MathToLLVM/MathToLLVM.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Conversion/UBToLLVM/UBToLLVM.h"
#include "mlir/Conversion/VectorToLLVM/ConvertVectorToLLVM.h"
#include "mlir/Dialect/Arith/Transforms/Passes.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/LLVMTranslationInterface.h"

namespace fly {
namespace {

class KernelLowering {
public:
  KernelLowering(KernelOp kernel, const Target &target)
      : kernel(kernel), target(target), b(kernel),
        globalSpace(target.machine.isGpu() ? kGpuGlobalAddressSpace : 0) {}

  void run() {
    kernel.walk([&](AwaitEarlierOp) { startsEarly = true; });
    LLVM::LLVMFuncOp function = createFunction();
    // A lookup is lowered before the unpack that feeds it, so that it can read the packed codes.
    SmallVector<Operation *> ops;
    function.walk([&](LookupOp op) { ops.push_back(op); });
    function.walk([&](Operation *op) {
      if (!isa<LookupOp>(op))
        ops.push_back(op);
    });
    for (Operation *op : ops)
      lower(op);
    for (Operation *op : allocations)
      op->erase();
    kernel.erase();
    cleanUp(function->getParentOp());
  }

private:
  LLVM::LLVMFuncOp createFunction() {
    Type i64 = b.getI64Type(), pointer = LLVM::LLVMPointerType::get(b.getContext(), globalSpace);
    Block &body = *kernel.getBody();
    auto types = llvm::map_to_vector(
        body.getArgumentTypes(), [&](Type type) { return isa<PointerType>(type) ? pointer : i64; });
    bool isGpu = target.machine.isGpu();
    auto function = LLVM::LLVMFuncOp::create(
        b, kernel.getSymName(),
        LLVM::LLVMFunctionType::get(
            LLVM::LLVMVoidType::get(b.getContext()),
            isGpu ? types : SmallVector<Type>{pointer, i64, i64, pointer, pointer}));
    Block *entry = function.addEntryBlock(b);
    b.setInsertionPointToStart(entry);
    for (auto [position, type] : llvm::enumerate(types)) {
      Value argument = entry->getArgument(isGpu ? position : 0);
      if (!isGpu) {
        Value slot = LLVM::GEPOp::create(b, pointer, i64, argument,
                                         ArrayRef<LLVM::GEPArg>{static_cast<int32_t>(position)});
        argument = LLVM::LoadOp::create(b, type, slot);
      }
      bindArgument(body.getArgument(position), argument);
    }
    entry->getOperations().splice(entry->end(), body.getOperations());
    b.setInsertionPointToEnd(entry);
    LLVM::ReturnOp::create(b, ValueRange());
    return function;
  }

  void bindArgument(Value original, Value lowered) {
    if (isa<PointerType>(original.getType()))
      pointers[original] = lowered;
    else if (original.getType().isIndex())
      original.replaceAllUsesWith(arith::IndexCastOp::create(b, original.getType(), lowered));
    else
      original.replaceAllUsesWith(lowered);
  }

  Value elementAt(Value pointer, Value offset) {
    Value base = pointers.at(pointer);
    Type element = b.getIntegerType(elementBytes(pointer) * 8);
    return LLVM::GEPOp::create(b, base.getType(), element, base, offset);
  }

  Value elementOf(auto access) { return elementAt(access.getPointer(), access.getOffset()); }

  Value addressOf(auto access) {
    Value address = elementOf(access);
    return LLVM::GEPOp::create(b, address.getType(), b.getI8Type(), address,
                               b.integer(b.getI64Type(), access.getDisplacementAttr().getInt()));
  }

  void lower(Operation *op) {
    b.setInsertionPoint(op);
    b.setLoc(op->getLoc());
    llvm::TypeSwitch<Operation *>(op).Case<MatrixStepOp, MatrixStartOp>([&](auto multiply) {
      if (!target.machine.has(multiply.getRow()))
        fail("{0} has no matrix instruction {1}", target.identity, multiply.getInstruction());
    });
    if (auto shared = dyn_cast<SharedOp>(op)) {
      auto type = LLVM::LLVMArrayType::get(b.getI8Type(), shared.getBytes());
      pointers[shared] = target.machine.isGpu()
                             ? addGlobal(b, type, Attribute(), kSharedAddressSpace)
                             : hostParameter(op, HostParameter::Shared);
      allocations.push_back(op);
      return;
    }
    if (isa<SignalInitOp, SignalArriveOp, SignalWaitOp, BulkCopyOp, CopyStartOp, CopyWaitOp,
            PublishOp, AwaitPublishedOp>(op)) {
      if (!target.lowerTransfer(b, op, [&](Value base, Value at) { return elementAt(base, at); }))
        fail("{0} has no {1}", target.identity, op->getName().getStringRef());
      op->erase();
      return;
    }
    std::optional<SmallVector<Value>> results = target.lower(b, op);
    if (!results)
      results = lowerPortably(op);
    if (results) {
      op->replaceAllUsesWith(*results);
      op->erase();
    }
  }

  std::optional<SmallVector<Value>> lowerPortably(Operation *op) {
    using Results = std::optional<SmallVector<Value>>;
    return llvm::TypeSwitch<Operation *, Results>(op)
        .Case([&](ReadOp read) {
          Value address = addressOf(read);
          if (Value bits = read.getOnce() ? target.readOnce(b, read, address) : Value())
            return Results({bits});
          auto load = LLVM::LoadOp::create(b, read.getType(), address, read.getAlignment());
          load.setInvariant(!read.getPointer().getType().getShared() && !read.getEarly() &&
                            !startsEarly);
          return Results({load});
        })
        .Case([&](PrefetchOp prefetch) {
          LLVM::Prefetch::create(b, addressOf(prefetch), /*rw=*/0,
                                 /*hint=*/prefetch.getOnce() ? 0 : 3, /*cache=*/1);
          return Results(std::in_place);
        })
        .Case([&](WriteOp write) {
          LLVM::StoreOp::create(b, write.getValue(), addressOf(write), write.getAlignment());
          return Results(std::in_place);
        })
        .Case([&](CountOp count) {
          Value address = elementOf(count), one = b.integer(count.getType(), 1);
          return Results({LLVM::AtomicRMWOp::create(b, LLVM::AtomicBinOp::add, address, one,
                                                    LLVM::AtomicOrdering::monotonic)});
        })
        .Case([&](DotOp dot) { return Results({dotByMultiplies(b, dot)}); })
        .Case([&](UnpackOp unpack) { return Results({unpackLaneByLane(b, unpack)}); })
        .Case([&](LookupOp lookup) { return Results({lookUpInMemory(b, lookup, globalSpace)}); })
        .Case([&](MatrixStartOp op) { return Results({target.startMatrix(b, op, elementOf(op))}); })
        .Case([&](TableRowOp row) { return Results({loadTableRow(b, row, globalSpace)}); })
        .Case([&](arith::ExtFOp extend) -> Results {
          if (!getElementTypeOrSelf(extend.getIn()).isBF16())
            return std::nullopt;
          return Results({extendBFloat(b, extend.getIn())});
        })
        .Default(std::nullopt);
  }

  KernelOp kernel;
  const Target &target;
  Builder b;
  unsigned globalSpace;
  /// Then the last kernel may still be writing, and an invariant load could move ahead of the wait.
  bool startsEarly = false;
  DenseMap<Value, Value> pointers;
  SmallVector<Operation *> allocations;
};

} // namespace

Value hostParameter(Operation *op, HostParameter which) {
  return op->getParentOfType<LLVM::LLVMFuncOp>().getArgument(static_cast<unsigned>(which));
}

void lowerKernel(KernelOp kernel, const Target &target) { KernelLowering(kernel, target).run(); }

void registerLLVMDialects(DialectRegistry &registry) {
  registry.insert<cf::ControlFlowDialect>();
  registerBuiltinDialectTranslation(registry);
  registerLLVMDialectTranslation(registry);
}

void Target::registerDialects(DialectRegistry &registry) const { registerLLVMDialects(registry); }

LogicalResult convertToLLVM(ModuleOp module) {
  MLIRContext *context = module.getContext();
  LLVMTypeConverter types(context);
  RewritePatternSet patterns(context);
  arith::populateCeilFloorDivExpandOpsPatterns(patterns);
  arith::populateArithToLLVMConversionPatterns(types, patterns);
  populateSCFToControlFlowConversionPatterns(patterns);
  cf::populateControlFlowToLLVMConversionPatterns(types, patterns);
  populateMathToLLVMConversionPatterns(types, patterns);
  ub::populateUBToLLVMConversionPatterns(types, patterns);
  populateVectorToLLVMConversionPatterns(types, patterns);
  LLVMConversionTarget target(*context);
  target.addLegalOp<ModuleOp>();
  target.markUnknownOpDynamicallyLegal([](Operation *op) {
    return isa_and_present<LLVMTranslationDialectInterface>(op->getDialect());
  });
  return applyFullConversion(module, target, std::move(patterns));
}

} // namespace fly
