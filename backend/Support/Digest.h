#pragma once

#include "Prelude.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/BLAKE3.h"

namespace fly {

constexpr size_t kDigestLength = 32;

/// A 128-bit hash in `kDigestLength` hexadecimal digits.
inline std::string digest(StringRef bytes) {
  return llvm::toHex(llvm::BLAKE3::hash<kDigestLength / 2>(llvm::arrayRefFromStringRef(bytes)),
                     /*LowerCase=*/true);
}

} // namespace fly
