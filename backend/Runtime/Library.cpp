#include "Runtime/Library.h"

#include <atomic>
#include <cstring>
#include <dlfcn.h>
#include <filesystem>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

namespace fly::runtime {

std::optional<Library> Library::findLoaded(std::string_view prefix) {
  struct Search {
    std::string_view prefix;
    std::string path;
  } search = {prefix, ""};
  dl_iterate_phdr(
      [](dl_phdr_info *object, size_t, void *state) -> int {
        auto &[prefix, path] = *static_cast<Search *>(state);
        std::string_view name = object->dlpi_name;
        if (name.substr(name.rfind('/') + 1).starts_with(prefix))
          path = name;
        return !path.empty();
      },
      &search);
  void *handle =
      search.path.empty() ? nullptr : dlopen(search.path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  return handle ? std::optional(Library(handle, search.path)) : std::nullopt;
}

Library Library::findOrOpen(std::string_view prefix, std::initializer_list<const char *> names) {
  if (std::optional<Library> loaded = findLoaded(prefix))
    return *loaded;
  for (const char *name : names)
    if (void *handle = dlopen(name, RTLD_LAZY))
      return {handle, name};
  refuse(prefix, " was not found");
}

Library Library::open(const std::string &path) {
  void *handle = dlopen(path.c_str(), RTLD_NOW);
  if (!handle)
    refuse("cannot load ", dlerror());
  return {handle, path};
}

Library Library::openOwn(const char *name) {
  Dl_info self = {};
  dladdr(reinterpret_cast<void *>(&openOwn), &self);
  return open(std::filesystem::path(self.dli_fname).replace_filename(name));
}

Library Library::openImage(std::string_view image) {
  // The loader takes two equal paths for one library, and descriptors are used again. So each
  // path also spells a count, in steps that lead nowhere.
  static std::atomic<uint64_t> opened = 0;
  std::string path = "/proc/self/fd";
  for (uint64_t count = ++opened; count != 0; count /= 2)
    path += count % 2 ? "/." : "//";
  MemoryFile file(image);
  return open(concatenate(path, "/", file.descriptor));
}

void *Library::find(const char *name) const {
  if (void *symbol = dlsym(handle, name))
    return symbol;
  refuse(path, " has no ", name, ": it is too old");
}

MemoryFile::MemoryFile(std::string_view contents)
    : descriptor(memfd_create("fly-kernel", MFD_CLOEXEC)) {
  while (!contents.empty()) {
    ssize_t written = descriptor < 0 ? -1 : write(descriptor, contents.data(), contents.size());
    if (written < 0) {
      const char *cause = std::strerror(errno);
      close(descriptor);
      refuse("cannot keep a kernel in memory: ", cause);
    }
    contents.remove_prefix(written);
  }
}

MemoryFile::~MemoryFile() { close(descriptor); }

} // namespace fly::runtime
