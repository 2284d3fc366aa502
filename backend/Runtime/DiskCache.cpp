// An entry is a checksum, a line of JSON and the code. The checksum covers the key too, so a whole
// entry under another's name is refused.
#include "Runtime/DiskCache.h"

#include "Support/Digest.h"
#include "Support/Json.h"
#include "Support/Library.h"
#include "Support/Log.h"

#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"

namespace fly {
namespace {

std::string entryPath(StringRef key) { return cacheFolder() + "/" + key.str() + ".kernel"; }

std::string checksum(StringRef key, StringRef contents) { return digest((key + contents).str()); }

/// A reader sees the whole file or none. LLVM's own helper would install signal handlers.
std::error_code writeAtomically(const std::string &path, StringRef contents) {
  int descriptor = -1;
  SmallString<128> temporary;
  if (auto error = llvm::sys::fs::createUniqueFile(path + ".%%%%%%%%", descriptor, temporary))
    return error;
  llvm::raw_fd_ostream file(descriptor, /*shouldClose=*/true);
  file << contents;
  file.close();
  std::error_code error = file.has_error() ? file.error() : llvm::sys::fs::rename(temporary, path);
  file.clear_error();
  if (error)
    std::remove(temporary.c_str());
  return error;
}

} // namespace

std::string cacheFolder() {
  if (StringRef chosen = std::getenv("FLY_TORCH_CACHE"); !chosen.empty())
    return chosen.str();
  SmallString<128> folder;
  return llvm::sys::path::cache_directory(folder) ? (folder + "/fly-torch").str() : "";
}

std::string cacheKey(StringRef kernel, StringRef target) {
  return digest((buildId() + "\n" + target + "\n" + kernel).str());
}

std::optional<KernelBinary> readCache(StringRef key) {
  if (cacheFolder().empty())
    return std::nullopt;
  auto file = llvm::MemoryBuffer::getFile(entryPath(key), /*IsText=*/false,
                                          /*RequiresNullTerminator=*/false, /*IsVolatile=*/true);
  if (!file)
    return std::nullopt;
  auto [stored, contents] = (*file)->getBuffer().split('\n');
  if (stored != checksum(key, contents)) {
    log("ignoring damaged cache entry " + entryPath(key));
    return std::nullopt;
  }
  auto [line, code] = contents.split('\n');
  json::Value header = parseJson(line);
  return KernelBinary{
      asString(field(header, "name")).str(),        code.str(),
      SizeFormula::fromJson(field(header, "work")), asInteger(field(header, "item_size")),
      asInteger(field(header, "threads")),          asInteger(field(header, "shared"))};
}

void writeCache(StringRef key, const KernelBinary &binary) {
  if (cacheFolder().empty())
    return;
  std::string contents = printJson(json::Object{{"name", binary.name},
                                                {"work", binary.work.toJson()},
                                                {"item_size", binary.itemSize},
                                                {"threads", binary.blockThreads},
                                                {"shared", binary.sharedBytes}}) +
                         "\n" + binary.code;
  std::error_code error = llvm::sys::fs::create_directories(cacheFolder());
  if (!error)
    error = writeAtomically(entryPath(key), checksum(key, contents) + "\n" + contents);
  if (error)
    log("cannot write " + entryPath(key) + ": " + error.message());
}

} // namespace fly
