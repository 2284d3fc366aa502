#pragma once

#include "Runtime/Error.h"

#include <optional>
#include <string>

namespace fly::runtime {

/// A shared library that is bound at run time, and never unloaded.
class Library {
public:
  /// The library in this process whose file name starts with `prefix`.
  static std::optional<Library> findLoaded(std::string_view prefix);
  /// That, or else the first of `names` that loads. A second copy of a GPU runtime would not know
  /// the first one's memory or streams.
  static Library findOrOpen(std::string_view prefix, std::initializer_list<const char *> names);
  /// One of ours, from the folder that the runtime is in.
  static Library openOwn(const char *name);
  /// From the bytes of a shared object. It needs no folder that may be written and executed.
  static Library openImage(std::string_view image);

  template <typename Function>
  void bind(Function *&function, const char *name) const {
    function = reinterpret_cast<Function *>(find(name));
  }

private:
  Library(void *handle, std::string path) : handle(handle), path(std::move(path)) {}

  static Library open(const std::string &path);
  /// Throws if there is no such symbol.
  void *find(const char *name) const;

  void *handle;
  std::string path;
};

/// A file with no folder, for those who want a path.
class MemoryFile {
public:
  explicit MemoryFile(std::string_view contents);
  ~MemoryFile();
  MemoryFile(const MemoryFile &) = delete;
  MemoryFile &operator=(const MemoryFile &) = delete;

  const int descriptor;
};

} // namespace fly::runtime
