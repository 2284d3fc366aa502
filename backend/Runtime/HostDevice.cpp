#include "Dialect/Fly.h"
#include "Runtime/Device.h"
#include "Support/Error.h"

#include "llvm/ExecutionEngine/Orc/EPCDynamicLibrarySearchGenerator.h"
#include "llvm/ExecutionEngine/Orc/LLJIT.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/TargetParser/Host.h"

#include <atomic>

namespace fly {
namespace {

using Entry = void(const int64_t *arguments, int64_t begin, int64_t end, int32_t *fault,
                   void *shared);

/// Fewer elements than this are not worth waking a thread for.
constexpr int64_t kElementsForThread = 1 << 16;

constexpr int32_t kOutOfMemory = -1;

/// Null if there is no room.
void *memoryOfThread(size_t bytes) {
  constexpr size_t kLineBytes = 64;
  thread_local std::unique_ptr<void, decltype(&std::free)> memory(nullptr, std::free);
  thread_local size_t capacity = 0;
  if (!memory || capacity < bytes) {
    capacity = llvm::alignTo(bytes + 1, kLineBytes);
    memory.reset(std::aligned_alloc(kLineBytes, capacity));
  }
  return memory.get();
}

void run(Entry *entry, const int64_t *arguments, int64_t work, int64_t grain, size_t sharedBytes,
         Queue queue) {
  std::atomic<int32_t> fault = 0;
  auto body = [&](int64_t begin, int64_t end) {
    int32_t own = 0;
    if (void *shared = memoryOfThread(sharedBytes))
      entry(arguments, begin, end, &own, shared);
    else
      own = kOutOfMemory;
    // Streaming stores are ordered by nothing less.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (own != 0)
      fault = own;
  };
  if (queue.parallelFor && work > grain)
    queue.parallelFor(work, grain, body);
  else
    body(0, work);
  if (fault == static_cast<int32_t>(Fault::IndexOutOfRange))
    throw std::out_of_range("index out of range: an index is out of bounds for its dimension");
  if (fault == kOutOfMemory)
    fail("out of memory: a thread needs {0} bytes to work in", sharedBytes);
  if (fault != 0)
    fail("ZeroDivisionError: integer division or remainder by zero");
}

class HostDevice : public Device {
public:
  std::string chip() const override { return "cpu"; }
  std::string description() const override { return llvm::sys::getHostCPUName().str(); }

  Launcher load(const KernelBinary &binary) override {
    if (!jit) {
      llvm::InitializeNativeTarget();
      jit = orFail(llvm::orc::LLJITBuilder().create(), "starting the JIT");
      // It converts float16 on chips that cannot, and Python does not load it for all to see.
      jit->getProcessSymbolsJITDylib()->addGenerator(
          orFail(llvm::orc::EPCDynamicLibrarySearchGenerator::Load(jit->getExecutionSession(),
                                                                   "libgcc_s.so.1"),
                 "opening the compiler's support library"));
    }
    llvm::Expected<llvm::orc::JITDylib &> library = jit->createJITDylib(std::to_string(loaded++));
    if (!library)
      fail("loading {0}: {1}", binary.name, llvm::toString(library.takeError()));
    if (auto error =
            jit->addObjectFile(*library, llvm::MemoryBuffer::getMemBufferCopy(binary.code)))
      fail("loading {0}: {1}", binary.name, llvm::toString(std::move(error)));
    auto *entry = orFail(jit->lookup(*library, binary.name), "linking a kernel").toPtr<Entry>();
    int64_t grain = std::max<int64_t>(kElementsForThread / binary.itemSize, 1);
    return [entry, grain, shared = binary.sharedBytes](MutableArrayRef<int64_t> arguments,
                                                       int64_t work, Queue queue) {
      run(entry, arguments.data(), work, grain, shared, queue);
    };
  }

private:
  std::unique_ptr<llvm::orc::LLJIT> jit;
  int64_t loaded = 0;
};

} // namespace

std::unique_ptr<Device> openHostDevice() { return std::make_unique<HostDevice>(); }

} // namespace fly
