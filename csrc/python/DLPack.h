// DLPack's layouts, as of version 1. Distributions have only older headers.
// tests/csrc/test_abi.py checks these against the copy in torch.
#pragma once

#include <cstdint>

namespace fly::dlpack {

struct Tensor {
  void *data;
  int32_t deviceType, deviceId, rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *sizes, *strides;
  uint64_t byteOffset;
};

struct VersionedTensor {
  uint32_t major, minor;
  void *manager, *deleter;
  uint64_t flags;
  Tensor tensor;
};

constexpr uint64_t kReadOnlyOrCopied = 0b11;

} // namespace fly::dlpack
