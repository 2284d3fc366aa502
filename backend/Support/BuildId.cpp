#include "Support/BuildId.h"

#include "Support/Error.h"

#include "llvm/ADT/StringExtras.h"

#include <link.h>

namespace fly {
namespace {

/// Visits the loaded objects until `visit` gives true.
void findObject(function_ref<bool(const dl_phdr_info &)> visit) {
  dl_iterate_phdr(
      [](dl_phdr_info *object, size_t, void *callback) -> int {
        return (*static_cast<decltype(visit) *>(callback))(*object);
      },
      &visit);
}

std::string readBuildId(const dl_phdr_info &object) {
  for (const auto &segment : ArrayRef(object.dlpi_phdr, object.dlpi_phnum)) {
    if (segment.p_type != PT_NOTE)
      continue;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    StringRef notes(reinterpret_cast<const char *>(object.dlpi_addr + segment.p_vaddr),
                    segment.p_memsz);
    while (notes.size() >= sizeof(ElfW(Nhdr))) {
      const auto *note = reinterpret_cast<const ElfW(Nhdr) *>(notes.data());
      size_t start = sizeof(*note) + llvm::alignTo(note->n_namesz, 4);
      if (note->n_type == NT_GNU_BUILD_ID)
        return llvm::toHex(notes.substr(start, note->n_descsz), /*LowerCase=*/true);
      notes = notes.substr(start + llvm::alignTo(note->n_descsz, 4));
    }
  }
  fail("fly-torch was linked without --build-id, which its cache needs");
}

} // namespace

const std::string &buildId() {
  static const std::string kId = [] {
    auto here = reinterpret_cast<uintptr_t>(&readBuildId);
    dl_phdr_info self = {};
    findObject([&](const dl_phdr_info &object) {
      self = object;
      return llvm::any_of(ArrayRef(object.dlpi_phdr, object.dlpi_phnum), [&](const auto &segment) {
        return here - (object.dlpi_addr + segment.p_vaddr) < segment.p_memsz;
      });
    });
    return readBuildId(self);
  }();
  return kId;
}

} // namespace fly
