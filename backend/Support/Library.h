#pragma once

#include "Support/Error.h"

namespace fly {

/// A shared library that is bound at run time, and never unloaded.
class Library {
public:
  /// The library in this process whose file name starts with `prefix`.
  static std::optional<Library> findLoaded(StringRef prefix);
  /// That, or else the first of `names` that loads. A second copy of a GPU runtime would not know
  /// the first one's memory or streams.
  static Library findOrOpen(StringRef prefix, ArrayRef<StringRef> names);

  /// Null if there is no such symbol.
  void *find(const char *name) const;

  template <typename Function>
  void bind(Function *&function, const char *name) const {
    function = reinterpret_cast<Function *>(find(name));
    if (!function)
      fail("{0} has no {1}: it is too old", path, name);
  }

private:
  Library(void *handle, std::string path) : handle(handle), path(std::move(path)) {}

  void *handle;
  std::string path;
};

/// The linker's hash of the binary that this code is in.
const std::string &buildId();

} // namespace fly
