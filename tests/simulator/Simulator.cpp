// Runs a GPU kernel's optimised LLVM IR on the host, lane by lane. Intrinsics become calls of their
// models, and every access is checked for bounds and alignment. What the GPU's own back end does
// with the IR is not covered.
#include "Copies.h"
#include "Flags.h"
#include "Hazards.h"
#include "Intrinsics.h"
#include "Signals.h"
#include "Threads.h"

#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/SmallVectorExtras.h"
#include "llvm/Analysis/ValueTracking.h"
#include "llvm/AsmParser/Parser.h"
#include "llvm/ExecutionEngine/Orc/AbsoluteSymbols.h"
#include "llvm/ExecutionEngine/Orc/LLJIT.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/SourceMgr.h"
#include "llvm/Support/TargetSelect.h"

#include <stdexcept>

namespace fly::simulator {
namespace {

using namespace llvm; // NOLINT(google-build-using-namespace)

constexpr unsigned kSharedAddressSpace = 3;
constexpr int64_t kGridWidth = 1 << 20;
constexpr unsigned kMaxWords = 256;

struct Span {
  uint64_t begin, end, writable;
  /// Whether an earlier kernel may still be using it when this one starts early.
  uint64_t contested = 0;
};

struct Launch {
  const char *ir, *name;
  const uint64_t *arguments;
  const Span *spans;
  int64_t spanCount, blocks, threads, waveSize, sharedBytes;
};

thread_local std::vector<Span> accessible;
thread_local bool startsEarly, hasFlags;

const Span &checkTouch(uint64_t address, uint64_t bytes, uint64_t alignment, uint64_t writes) {
  if (address % alignment != 0)
    fault(formatv("an access that claims alignment {0} is misaligned", alignment));
  auto found = find_if(accessible, [&](const Span &span) {
    return address >= span.begin && address + bytes <= span.end && span.writable >= writes;
  });
  if (found == accessible.end())
    fault(formatv("a {0} of {1} bytes is out of bounds", writes ? "write" : "read", bytes));
  if (startsEarly && found->contested)
    hazards::touchTensor();
  return *found;
}

void checkAccess(uint64_t address, uint64_t bytes, uint64_t alignment, uint64_t writes) {
  const Span &span = checkTouch(address, bytes, alignment, writes);
  if (writes)
    hazards::writeMemory(address, bytes);
  uint64_t place = address - reinterpret_cast<uintptr_t>(hazards::sharedMemory().data());
  if (place < hazards::sharedMemory().size()) {
    if (!writes)
      copies::read(place, bytes);
  } else if (hasFlags && span.writable) {
    writes ? flags::write(address, bytes) : flags::read(address);
  }
}

void checkFlag(uint64_t address, uint64_t bytes, uint64_t alignment, uint64_t writes) {
  checkTouch(address, bytes, alignment, writes);
  (writes ? flags::publish : flags::await)(address);
}

void runModel(const Model *model, const uint32_t *in, uint32_t *out) { (*model)(in, out); }

/// A host without bfloat16 instructions calls this, and takes the low half of the register.
float truncateToBFloat(float value) {
  uint32_t bits[] = {bit_cast<uint32_t>(value), bit_cast<uint32_t>(value)}, rounded = 0;
  findModel("round.bfloat")(bits, &rounded);
  return bit_cast<float>(rounded);
}

template <typename T>
T orThrow(Expected<T> value) {
  if (!value)
    throw std::runtime_error(toString(value.takeError()));
  return std::move(*value);
}

class Rehoster {
public:
  explicit Rehoster(Function &kernel) : kernel(kernel), b(&kernel.getEntryBlock().front()) {
    scratch = b.CreateAlloca(b.getInt32Ty(), b.getInt32(2 * kMaxWords));
  }

  void run() {
    auto original = to_vector(make_pointer_range(instructions(kernel)));
    for (auto [site, each] : enumerate(original))
      if (isWgmma(each))
        watchRegisters(*cast<CallInst>(each), site);
    for (Instruction *each : original) {
      b.SetInsertPoint(each);
      if (isa<LoadInst, StoreInst>(each))
        guard(*each);
      else if (isa<FenceInst>(each))
        each->eraseFromParent();
      else if (auto *call = dyn_cast<CallInst>(each);
               call && nameOf(*call).starts_with("ld.global"))
        replaceWithLoad(*call);
      else if (call && nameOf(*call).starts_with("llvm.nvvm.cp.async.bulk"))
        replaceBulkCopy(*call);
      else if (call && nameOf(*call) == "llvm.nvvm.cp.async.cg.shared.global.16")
        replaceCopy(*call, call->getArgOperand(0), call->getArgOperand(1), b.getInt32(16));
      else if (call && nameOf(*call).starts_with("llvm.amdgcn.make.buffer.rsrc"))
        replaceDescriptor(*call);
      else if (call && nameOf(*call) == "llvm.amdgcn.raw.ptr.buffer.load.lds")
        replaceLoadIntoShared(*call);
      else if (call && needsModel(*call))
        replace(*call, nameOf(*call), to_vector_of<Value *>(call->args()));
      else if (isa<FPTruncInst>(each) && each->getType()->isBFloatTy())
        // The host's conversion may flush subnormals; a GPU's does not.
        replace(*each, "round.bfloat", {each->getOperand(0), each->getOperand(0)});
    }
    kernel.setCallingConv(CallingConv::C);
    kernel.setAttributes({});
    addLauncher();
  }

private:
  static bool needsModel(CallInst &call) {
    Function *callee = call.getCalledFunction();
    // Of a CPU's instructions, the host must have all but AMX.
    if (nameOf(call).starts_with("llvm.x86."))
      return findModel(nameOf(call)) != nullptr;
    return !callee || !callee->isIntrinsic() || callee->isTargetIntrinsic() ||
           callee->getName() == "llvm.trap" || callee->getName().starts_with("llvm.vp.");
  }

  static StringRef nameOf(CallInst &call) {
    auto *assembly = dyn_cast<InlineAsm>(call.getCalledOperand());
    return assembly ? assembly->getAsmString() : call.getCalledFunction()->getName();
  }

  static bool isWgmma(Value *value) {
    auto *call = dyn_cast<CallInst>(value);
    return call && call->isInlineAsm() && nameOf(*call).starts_with("wgmma.mma_async");
  }

  /// A register is written where its value is defined, and read where that is used. Sums may pass
  /// straight from one wgmma to the next.
  void watchRegisters(CallInst &wgmma, uint64_t site) {
    auto note = [&](void (*event)(uint64_t), BasicBlock::iterator before) {
      b.SetInsertPoint(before);
      callHost(reinterpret_cast<uintptr_t>(event), b.getInt64(site));
    };
    // The last operand is a descriptor, which is read at once.
    for (Value *operand : drop_end(wgmma.args())) {
      auto *field = dyn_cast<ExtractValueInst>(operand);
      if (auto *write = dyn_cast<Instruction>(operand);
          write && !(field && isWgmma(field->getAggregateOperand())))
        note(hazards::writeOperand, *write->getInsertionPointAfterDef());
    }
    note(hazards::start, wgmma.getIterator());

    SetVector<Instruction *> reads;
    for (auto uses = to_vector(make_pointer_range(wgmma.uses())); !uses.empty();) {
      Use &use = *uses.pop_back_val();
      auto *user = cast<Instruction>(use.getUser());
      if (isa<ExtractValueInst>(user))
        append_range(uses, make_pointer_range(user->uses()));
      else if (auto *phi = dyn_cast<PHINode>(user))
        reads.insert(phi->getIncomingBlock(use)->getTerminator());
      else if (!isWgmma(user))
        reads.insert(user);
    }
    for (Instruction *read : reads)
      note(hazards::readSums, read->getIterator());
  }

  void callHost(uintptr_t function, ArrayRef<Value *> arguments) {
    auto types = map_to_vector(arguments, [](Value *each) { return each->getType(); });
    b.CreateCall(FunctionType::get(b.getVoidTy(), types, false),
                 b.CreateIntToPtr(b.getInt64(function), b.getPtrTy()), arguments);
  }

  uint64_t bytesOf(Type *type) const { return kernel.getDataLayout().getTypeStoreSize(type); }

  void guard(Instruction &access) {
    if (isa<AllocaInst>(getUnderlyingObject(getLoadStorePointerOperand(&access))))
      return;
    hasFlags |= access.isAtomic();
    callHost(reinterpret_cast<uintptr_t>(access.isAtomic() ? checkFlag : checkAccess),
             {b.CreatePtrToInt(getLoadStorePointerOperand(&access), b.getInt64Ty()),
              b.getInt64(bytesOf(getLoadStoreType(&access))),
              b.getInt64(getLoadStoreAlignment(&access).value()),
              b.getInt64(isa<StoreInst>(access))});
  }

  void replaceWithLoad(CallInst &call) {
    LoadInst *load =
        b.CreateAlignedLoad(call.getType(), call.getArgOperand(0), Align(bytesOf(call.getType())));
    call.replaceAllUsesWith(load);
    call.eraseFromParent();
    b.SetInsertPoint(load);
    guard(*load);
  }

  void guardSource(Value *from, Value *bytes, Value *alignment) {
    callHost(reinterpret_cast<uintptr_t>(checkAccess),
             {b.CreatePtrToInt(from, b.getInt64Ty()), b.CreateZExt(bytes, b.getInt64Ty()),
              b.CreateZExt(alignment, b.getInt64Ty()), b.getInt64(0)});
  }

  void replaceBulkCopy(CallInst &call) {
    guardSource(call.getArgOperand(2), call.getArgOperand(3), b.getInt32(16));
    replace(call, nameOf(call), to_vector_of<Value *>(call.args()));
  }

  void replaceCopy(CallInst &call, Value *to, Value *from, Value *bytes) {
    guardSource(from, bytes, bytes);
    replace(call, nameOf(call), {to, from, bytes});
  }

  /// One with no stride is its address.
  void replaceDescriptor(CallInst &call) {
    call.replaceAllUsesWith(
        b.CreateIntToPtr(b.CreatePtrToInt(call.getArgOperand(0), b.getInt64Ty()), call.getType()));
    call.eraseFromParent();
  }

  /// The lane's and the wave's offsets count for the source alone.
  void replaceLoadIntoShared(CallInst &call) {
    Value *from = b.CreatePtrAdd(call.getArgOperand(0),
                                 b.CreateAdd(call.getArgOperand(3), call.getArgOperand(4)));
    replaceCopy(call, call.getArgOperand(1), from, call.getArgOperand(2));
  }

  void replace(Instruction &instruction, StringRef name, ArrayRef<Value *> arguments) {
    StringRef chip = kernel.getFnAttribute("target-cpu").getValueAsString();
    auto [known, isNew] = models.try_emplace(name);
    Model &model = known->second;
    if (isNew)
      model = findModel((name + " on " + chip).str());
    if (!model)
      model = findModel(name);
    if (!model)
      throw std::runtime_error(("the simulator has no model of " + name).str());
    auto word = [&](uint64_t index) {
      return b.CreateConstGEP1_64(b.getInt32Ty(), scratch, index);
    };
    uint64_t next = 0;
    for (Value *argument : arguments) {
      b.CreateAlignedStore(argument, word(next), Align(4));
      next += divideCeil(bytesOf(argument->getType()), 4);
    }
    // Empty assembly only hides its operands from LLVM.
    bool keepsOperands = name.empty();
    callHost(reinterpret_cast<uintptr_t>(runModel),
             {b.getInt64(reinterpret_cast<uintptr_t>(&model)), word(0), word(kMaxWords)});
    if (!instruction.getType()->isVoidTy())
      instruction.replaceAllUsesWith(b.CreateAlignedLoad(
          instruction.getType(), word(keepsOperands ? 0 : kMaxWords), Align(4)));
    instruction.eraseFromParent();
  }

  void addLauncher() {
    Function *launcher = Function::Create(FunctionType::get(b.getVoidTy(), b.getPtrTy(), false),
                                          Function::ExternalLinkage, "launch", kernel.getParent());
    b.SetInsertPoint(BasicBlock::Create(b.getContext(), "", launcher));
    SmallVector<Value *> arguments;
    for (Argument &parameter : kernel.args())
      arguments.push_back(b.CreateLoad(
          parameter.getType(),
          b.CreateConstGEP1_64(b.getInt64Ty(), launcher->getArg(0), parameter.getArgNo())));
    b.CreateCall(&kernel, arguments);
    b.CreateRetVoid();
  }

  Function &kernel;
  IRBuilder<> b;
  Value *scratch;
  /// The kernel calls these, so they must outlast its run.
  StringMap<Model> models;
};

std::string simulate(const Launch &launch) {
  InitializeNativeTarget();
  InitializeNativeTargetAsmPrinter();
  auto host = orThrow(orc::JITTargetMachineBuilder::detectHost());
  host.setCodeGenOptLevel(CodeGenOptLevel::Less).getOptions().AllowFPOpFusion = FPOpFusion::Strict;
  auto jit = orThrow(orc::LLJITBuilder().setJITTargetMachineBuilder(host).create());

  cantFail(jit->getMainJITDylib().define(orc::absoluteSymbols(
      {{jit->mangleAndIntern("__truncsfbf2"),
        {orc::ExecutorAddr::fromPtr(truncateToBFloat), JITSymbolFlags::Callable}}})));
  auto context = std::make_unique<LLVMContext>();
  SMDiagnostic diagnostic;
  std::unique_ptr<Module> module = parseAssemblyString(launch.ir, diagnostic, *context);
  if (!module)
    return diagnostic.getMessage().str();
  module->setTargetTriple(jit->getTargetTriple());
  module->setDataLayout(jit->getDataLayout());
  startsEarly = module->getFunction("llvm.nvvm.griddepcontrol.wait") != nullptr;
  hasFlags = false;
  flags::startLaunch();
  Rehoster rehoster(*module->getFunction(launch.name));
  rehoster.run();

  std::vector<std::tuple<std::string, uint64_t, bool>> globals;
  for (GlobalVariable &global : module->globals()) {
    if (global.isDeclaration())
      global.replaceInitializer(UndefValue::get(
          ArrayType::get(Type::getInt8Ty(module->getContext()), launch.sharedBytes)));
    global.setLinkage(GlobalValue::ExternalLinkage);
    globals.emplace_back(global.getName(),
                         module->getDataLayout().getTypeAllocSize(global.getValueType()),
                         global.getAddressSpace() == kSharedAddressSpace);
  }
  if (Error error = jit->addIRModule({std::move(module), std::move(context)}))
    return toString(std::move(error));

  accessible.assign(launch.spans, launch.spans + launch.spanCount);
  std::vector<std::span<char>> shared;
  for (auto &[name, bytes, isShared] : globals) {
    orc::ExecutorAddr address = orThrow(jit->lookup(name));
    accessible.push_back({address.getValue(), address.getValue() + bytes, isShared});
    if (isShared)
      shared.emplace_back(address.toPtr<char *>(), bytes);
  }

  auto *entry = orThrow(jit->lookup("launch")).toPtr<void(const uint64_t *)>();
  for (int64_t block = 0; block < launch.blocks; ++block) {
    for (std::span<char> memory : shared)
      std::ranges::fill(memory, '\xCD');
    hazards::startBlock(shared.empty() ? std::span<char>() : shared.front(), launch.threads);
    signals::startBlock(launch.threads, launch.threads / launch.waveSize);
    copies::startBlock(launch.threads);
    flags::startBlock();
    std::string fault = runBlock([&] { entry(launch.arguments); }, launch.threads, launch.waveSize,
                                 block % kGridWidth, block / kGridWidth);
    if (!fault.empty())
      return fault;
  }
  return "";
}

} // namespace

/// Gives "" or what went wrong.
extern "C" __attribute__((visibility("default"))) const char *flySimulate(const Launch *launch) {
  thread_local std::string outcome;
  try {
    outcome = simulate(*launch);
  } catch (const std::exception &error) {
    outcome = error.what();
  }
  return outcome.c_str();
}

} // namespace fly::simulator
