// The part of the HIP runtime API that we use, declared here so that building needs no ROCm.
// tests/csrc/test_abi.py checks it against HIP's own headers.
#pragma once

#include <cstddef>

namespace fly::hip {

/// `hipDeviceProp_t` as of HIP 6.0, whose layout later versions keep under the same symbol.
struct DeviceProperties {
  char name[256];
  char beforeShared[40];
  size_t sharedBytes;
  int registers, waveSize;
  char beforeProcessors[76];
  int processors;
  char beforeChip[768];
  char chip[256];
  char after[56];
};

constexpr int kErrorNoDevice = 100;

// Handles are opaque pointers, and a status of 0 is success.
using GetErrorString = const char *(int status);
using GetLastError = int();
using GetDeviceCount = int(int *count);
using GetDevice = int(int *ordinal);
using SetDevice = int(int ordinal);
using GetDeviceProperties = int(DeviceProperties *properties, int ordinal);
using ModuleLoadData = int(void **module, const void *image);
using ModuleGetFunction = int(void **function, void *module, const char *name);
using ModuleLaunchKernel = int(void *function, unsigned gridX, unsigned gridY, unsigned gridZ,
                               unsigned blockX, unsigned blockY, unsigned blockZ,
                               unsigned sharedBytes, void *stream, void **arguments, void **extra);

} // namespace fly::hip
