#include "Runtime/DiskCache.h"

#include "Runtime/Error.h"

#include <filesystem>
#include <fstream>
#include <random>

namespace fly::runtime {
namespace {

std::string entryPath(const std::string &key) { return cacheFolder() + "/" + key + ".kernel"; }

} // namespace

std::string cacheFolder() {
  constexpr std::pair<const char *, const char *> kPlaces[] = {
      {"FLY_TORCH_CACHE", ""}, {"XDG_CACHE_HOME", "/fly-torch"}, {"HOME", "/.cache/fly-torch"}};
  for (auto [variable, rest] : kPlaces)
    if (const char *folder = std::getenv(variable); folder && *folder)
      return concatenate(folder, rest);
  return "";
}

std::optional<KernelBinary> readCache(const std::string &key) {
  if (cacheFolder().empty())
    return std::nullopt;
  std::ifstream file(entryPath(key), std::ios::binary);
  if (!file)
    return std::nullopt;
  Executable entry = deserialize(concatenate(file.rdbuf()));
  if (entry.kernels.size() != 1 || entry.kernels.front().key != key)
    refuse("it holds another kernel");
  return std::move(entry.kernels.front());
}

void writeCache(const Chip &chip, const KernelBinary &binary) {
  if (cacheFolder().empty())
    return;
  std::string path = entryPath(binary.key);
  std::string temporary = concatenate(path, ".", std::random_device()());
  std::error_code error;
  std::filesystem::create_directories(cacheFolder(), error);
  if (!error) {
    std::ofstream file(temporary, std::ios::binary);
    file << serialize({.chip = chip, .kernels = {binary}});
    file.close();
    if (file && std::rename(temporary.c_str(), path.c_str()) == 0)
      return;
    error.assign(errno, std::generic_category());
    std::remove(temporary.c_str());
  }
  refuse("cannot write ", path, ": ", error.message());
}

} // namespace fly::runtime
