"""What our runtime asks of HIP, against a stand-in with two GPUs of different chips."""

import ctypes

import pytest
from support import hip
from support.kernels import run_python
from support.paths import ROOT

STAND_IN = """
    #include "Runtime/HipApi.h"
    #include <cstdio>
    #include <cstring>
    static thread_local int current, lastError;
    static const char *chips[] = {"gfx942:sramecc+:xnack-", "gfx1100", "gfx803"};
    extern "C" {
    int devices = 3, loadStatus, launchStatus;
    char launched[256];
    const char *hipGetErrorString(int) { return "as HIP puts it"; }
    int hipGetLastError() { int error = lastError; lastError = 0; return error; }
    int hipGetDeviceCount(int *count) { *count = devices; return devices ? 0 : 100; }
    int hipGetDevice(int *ordinal) { *ordinal = current; return 0; }
    int hipSetDevice(int ordinal) { current = ordinal; return 0; }
    int hipGetDevicePropertiesR0600(fly::hip::DeviceProperties *properties, int ordinal) {
      properties->waveSize = ordinal == 1 ? 32 : 64;
      properties->processors = 38;
      properties->sharedBytes = 65536;
      return ordinal < devices ? strcpy(properties->chip, chips[ordinal]), 0 : lastError = 101;
    }
    int hipModuleLoadData(long *module, const char *image) {
      *module = current << 8 | image[48];
      return lastError = loadStatus;
    }
    int hipModuleGetFunction(long *function, long module, const char *) {
      *function = module;
      return 0;
    }
    int hipModuleLaunchKernel(long function, unsigned x, unsigned y, unsigned, unsigned threads,
                              unsigned, unsigned, unsigned, long stream, long **arguments, void *) {
      sprintf(launched, "%ld %d %ld %u %u %u %ld %ld %ld %ld", function >> 8, current,
              function & 255, x, y, threads, stream, *arguments[0], *arguments[1], *arguments[2]);
      return lastError = launchStatus;
    }
    }
"""


@pytest.fixture(scope="module")
def with_stand_in(tmp_path_factory):
    path = hip.build_library(STAND_IN, tmp_path_factory.mktemp("hip"), f"-I{ROOT / 'backend'}")
    prelude = f"""
        import ctypes, fly_torch, pytest
        from support.kernels import add_kernel
        hip = ctypes.CDLL("{path}")
        kernel = fly_torch.Kernel(add_kernel(1, wide=True))
        def launched():
            return list(map(int, (ctypes.c_char * 256).in_dll(hip, "launched").value.split()))
    """
    return lambda source: run_python(prelude + source)


def test_each_gpu_gets_its_own_code(with_stand_in):
    with_stand_in("""
        current, gfx942, gfx1100 = ctypes.c_int(), 0x4C, 0x41
        for ordinal, chip in [(1, gfx1100), (0, gfx942), (1, gfx1100)]:
            kernel(16, 1 << 40, 9, device=f"hip:{ordinal}", stream=1 << 41)
            assert launched() == [ordinal, ordinal, chip, 1, 1, 128, 1 << 41, 16, 1 << 40, 9]
            hip.hipGetDevice(ctypes.byref(current))
            assert current.value == 0
    """)


def test_a_device_tells_its_compute_units(with_stand_in):
    with_stand_in("""
        assert fly_torch._C.device("hip", 0).target == "gfx942:processors=38:shared=65536"
        assert fly_torch._C.device("hip", 1).target == "gfx1100:processors=76:shared=65536"
    """)


def test_a_grid_stays_inside_hips_limits(with_stand_in):
    with_stand_in("""
        kernel(16, 1 << 50, 1 << 40, device="hip")
        columns, rows, threads = launched()[3:6]
        assert columns * threads < 2**32 and 1 < rows < 2**16
        assert columns * rows * threads * 16 >= 1 << 40
        with pytest.raises(RuntimeError, match="too large"):
            kernel(16, 1 << 60, 1 << 55, device="hip")
    """)


def test_errors_are_exceptions_and_do_not_linger(with_stand_in):
    with_stand_in("""
        for name, value, device, message in [
            ("devices", 0, "hip", "finds no AMD GPU"),
            ("devices", 3, "hip:5", "HIP error 101 while opening device 5"),
            ("devices", 3, "hip:2", "unknown chip 'gfx803'"),
            ("loadStatus", 209, "hip", "HIP error 209 while loading a kernel: as HIP puts it"),
            ("launchStatus", 719, "hip", "HIP error 719 while launching a kernel"),
        ]:
            ctypes.c_int.in_dll(hip, "loadStatus").value = 0
            ctypes.c_int.in_dll(hip, name).value = value
            with pytest.raises(RuntimeError, match=message):
                kernel(16, 64, 9, device=device)
            assert hip.hipGetLastError() == 0
    """)


def test_the_real_runtime_says_when_there_is_no_gpu():
    try:
        ctypes.CDLL("libamdhip64.so")
    except OSError:
        pytest.skip("the HIP runtime is not installed")
    if not hip.absence():
        pytest.skip("there is a HIP device")
    assert "the HIP runtime is installed, but finds no AMD GPU" in hip.absence()
