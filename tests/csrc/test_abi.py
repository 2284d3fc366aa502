"""The entry points that we declare for ourselves, against their owners' headers."""

import importlib.util
import subprocess
from pathlib import Path

import pytest
import torch
from support.paths import ROOT

# Through `Same`, a handle matches any pointer and a status any enumeration.
PRELUDE = """
    #include <type_traits>
    template <class A, class B> struct Same : std::bool_constant<std::is_same_v<A, B> ||
        (std::is_same_v<A, int> && std::is_enum_v<B> && sizeof(A) == sizeof(B))> {};
    template <class B> struct Same<void, B>
        : std::bool_constant<std::is_void_v<B> || std::is_class_v<B>> {};
    template <class A, class B> struct Same<A *, B *> : Same<A, B> {};
    template <class R, class... A, class S, class... B>
    struct Same<R(A...), S(B...)> : std::conjunction<Same<R, S>, Same<A, B>...> {};
"""


def compiles(source, *includes):
    flags = [f"-I{path}" for path in includes]
    command = ["g++", "-std=c++17", "-fsyntax-only", "-xc++", *flags, "-"]
    result = subprocess.run(command, input=PRELUDE + source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_dlpacks_layouts():
    source = """
        #include <ATen/dlpack.h>
        #include "python/DLPack.h"
        using namespace fly::dlpack;
        static_assert(DLPACK_MAJOR_VERSION == 1);
        static_assert(kReadOnlyOrCopied ==
                      (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED));
    """
    fields = {"data": "data", "deviceType": "device.device_type", "deviceId": "device.device_id"}
    fields |= {"rank": "ndim", "code": "dtype.code", "bits": "dtype.bits", "lanes": "dtype.lanes"}
    fields |= {"sizes": "shape", "strides": "strides", "byteOffset": "byte_offset"}
    fields = {f"tensor.{ours}": f"dl_tensor.{theirs}" for ours, theirs in fields.items()}
    for ours, theirs in (fields | {"major": "version.major", "flags": "flags"}).items():
        source += f"static_assert(offsetof(VersionedTensor, {ours}) =="
        source += f" offsetof(DLManagedTensorVersioned, {theirs}));\n"
    compiles(source, ROOT / "csrc", Path(torch.__path__[0]) / "include")


def test_hips_api():
    triton = importlib.util.find_spec("triton")
    places = [Path(triton.origin).parent / "backends/amd/include"] if triton else []
    places = [each for each in (Path("/opt/rocm/include"), *places) if (each / "hip").exists()]
    if not places:
        pytest.skip("no HIP headers: neither ROCm nor Triton is installed")
    functions = "GetErrorString GetLastError GetDeviceCount GetDevice SetDevice GetDeviceProperties"
    functions += " ModuleLoadData ModuleGetFunction ModuleLaunchKernel"
    source = """
        #define __HIP_PLATFORM_AMD__
        #include <hip/hip_runtime_api.h>
        #include "Runtime/HipApi.h"
        using Ours = fly::hip::DeviceProperties;
        template <> struct Same<Ours, hipDeviceProp_tR0600> : std::true_type {};
        static_assert(sizeof(Ours) == sizeof(hipDeviceProp_tR0600));
        static_assert(offsetof(Ours, chip) == offsetof(hipDeviceProp_tR0600, gcnArchName));
        static_assert(offsetof(Ours, sharedBytes) ==
                      offsetof(hipDeviceProp_tR0600, sharedMemPerBlock));
        static_assert(offsetof(Ours, waveSize) == offsetof(hipDeviceProp_tR0600, warpSize));
        static_assert(offsetof(Ours, processors) ==
                      offsetof(hipDeviceProp_tR0600, multiProcessorCount));
        static_assert(fly::hip::kErrorNoDevice == hipErrorNoDevice);
    """
    for name in functions.split():
        source += f"static_assert(Same<fly::hip::{name}, decltype(hip{name})>::value);\n"
    compiles(source, ROOT / "backend", places[0])
