#include "Support/Linker.h"

#include "Runtime/Library.h"
#include "Support/Error.h"

#include "lld/Common/Driver.h"
#include "llvm/Support/FileSystem.h"

#include <fcntl.h>
#include <thread>
#include <unistd.h>

LLD_HAS_DRIVER(elf)

namespace fly {
namespace {

std::mutex lldsGlobals;

std::string pathOf(int descriptor) { return "/proc/self/fd/" + std::to_string(descriptor); }

} // namespace

// lld wants paths. It gets a file in memory and a pipe, which need no writable folder. Given a real
// file to write, it would also take over the process's signal handlers.
std::string linkSharedObject(StringRef object) {
  std::scoped_lock lock(lldsGlobals);
  runtime::MemoryFile input(object);
  std::array<int, 2> output = {};
  if (pipe2(output.data(), O_CLOEXEC) != 0)
    fail("cannot hand the object to the linker: {0}", std::strerror(errno));

  SmallString<0> linked;
  std::thread reader([&] {
    llvm::consumeError(llvm::sys::fs::readNativeFileToEOF(output[0], linked));
    close(output[0]);
  });
  std::string from = pathOf(input.descriptor), to = pathOf(output[1]), errors;
  llvm::raw_string_ostream errorStream(errors);
  // A pool of threads would hang in a forked child.
  lld::Result result =
      lld::lldMain({"ld.lld", "-shared", "--threads=1", from.c_str(), "-o", to.c_str()},
                   errorStream, errorStream, {{lld::Gnu, &lld::elf::link}});
  close(output[1]);
  reader.join();
  if (result.retCode != 0 || linked.empty())
    fail("linking a kernel failed: {0}", errors);
  return std::string(linked);
}

} // namespace fly
