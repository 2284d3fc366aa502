"""What our runtime asks of the CUDA driver, against a stand-in with two GPUs of different chips."""

import subprocess
from pathlib import Path

import fly_torch
import pytest
from support.kernels import run_python
from support.paths import ROOT

STAND_IN = """
    #include <cstdio>
    #include <cstdlib>
    #include <cstring>
    static thread_local long contexts[4], depth;
    extern "C" {
    int retained, loadStatus, version = 12030;
    char launched[256];
    long capture, node, nodes = 1;
    int cuStreamGetCaptureInfo_v2(long, int *status, long *id, void *, long **last, long *count) {
      *status = capture != 0, *id = capture, *last = &node, *count = nodes;
      return 0;
    }
    int cuInit(unsigned) { return 0; }
    int cuGetErrorString(int, const char **text) { *text = "as CUDA puts it"; return 0; }
    int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return ordinal < 2 ? 0 : 101; }
    int cuDeviceGetName(char *name, int, int) { strcpy(name, "stand-in"); return 0; }
    int cuDeviceGetAttribute(int *value, int which, int device) {
      *value = which == 75 ? 9 - device : which == 16 ? 114 : which == 97 ? 100000 : 0;
      return 0;
    }
    int cuDevicePrimaryCtxRetain(long *context, int device) {
      ++retained;
      *context = 100 + device;
      return 0;
    }
    int cuCtxGetCurrent(long *context) { *context = contexts[depth]; return 0; }
    int cuCtxPushCurrent_v2(long context) { contexts[++depth] = context; return 0; }
    int cuCtxPopCurrent_v2(long *context) { *context = contexts[depth--]; return 0; }
    int cuLibraryLoadData(long *library, const char *ptx, int *, char **values) {
      *library = atoi(strstr(ptx, ".target sm_") + 11);
      strcpy(values[0], "the assembler's log");
      return 0;
    }
    int cuLibraryGetModule(long *module, long library) {
      *module = contexts[depth] << 8 | library;
      return loadStatus;
    }
    int cuModuleGetFunction(long *function, long module, const char *) {
      *function = module;
      return 0;
    }
    int cuFuncSetAttribute(long, int, int) { return 0; }
    int cuDriverGetVersion(int *result) { *result = version; return 0; }
    struct Attribute { int id, padding, value; };
    struct Config { unsigned grid[3], block[3], shared; long stream; Attribute *first; int count; };
    int cuLaunchKernelEx(Config *it, long function, long **arguments, void *) {
      bool early = it->count == 1 && it->first->id == 6 && it->first->value == 1;
      sprintf(launched, "%ld %ld %ld %u %u %u %ld %ld %ld %ld %d", function >> 8, contexts[depth],
              function & 255, it->grid[0], it->grid[1], it->block[0], it->stream, *arguments[0],
              *arguments[1], *arguments[2], early);
      ++node;
      return 0;
    }
    long pushed() { return depth; }
    }
"""
# Launches a kernel of two tensors of 16 bytes, so that its third argument says which are settled.
TWO_TENSORS = """
    #include "Runtime/Runner.h"
    using namespace fly::runtime;
    struct Idle final : Framework {
      void checkPlace(size_t, bool) override {}
      void *allocate(size_t, const ScalarType &, Integers, Integers, bool) override { return {}; }
      void release(size_t) override {}
      void yield(size_t) override {}
      void multiply(std::span<const Window>) override {}
      Queue queue() override { return {}; }
    };
    extern "C" void launchOn(char *first, char *second) {
      const ScalarType *type = &ScalarType::named("int32");
      Executable executable = {.chip = {"sm_90"}, .inputs = {{type, 1}, {type, 1}}};
      executable.kernels = {{.code = ".target sm_90 griddepcontrol.wait",
                             .work = SizeFormula::constant(1)}};
      executable.plans = {{.steps = {Launch{0, {{.position = 0}, {.position = 1}}}}}};
      int64_t size = 4, stride = 1;
      Tensor tensors[] = {{first, type, {&size, 1}, {&stride, 1}},
                          {second, type, {&size, 1}, {&stride, 1}}};
      Idle idle;
      Runner(executable, Device::get("cuda", 0)).run(tensors, {}, idle);
    }
"""


@pytest.fixture(scope="module")
def with_stand_in(tmp_path_factory):
    path = tmp_path_factory.mktemp("cuda") / "libcuda.so.test"
    runtime = Path(fly_torch.__file__).with_name("libfly_runtime.so")
    command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{ROOT / 'backend'}", "-o", path]
    command += ["-xc++", "-", "-xnone", runtime]
    subprocess.run(command, input=STAND_IN + TWO_TENSORS, text=True, check=True)
    prelude = f"""
        import sys; sys.modules["torch"] = None  # It would load the real driver.
        import ctypes, fly_torch, pytest
        from support.kernels import add_kernel
        cuda = ctypes.CDLL("{path}")
        kernel = fly_torch.Kernel(add_kernel(1, wide=True))
    """
    return lambda source: run_python(prelude + source)


def test_each_gpu_gets_its_own_code_in_its_own_context(with_stand_in):
    with_stand_in("""
        retained = ctypes.c_int.in_dll(cuda, "retained")
        assert fly_torch._C.device("cuda", 0).chip == "sm_90" and retained.value == 0
        assert fly_torch._C.device("cuda", 1).target == "sm_80:processors=114:shared=100000"
        for ordinal, chip in [(1, 80), (0, 90), (1, 80)]:
            kernel(16, 1 << 40, 9, device=f"cuda:{ordinal}", stream=1 << 41)
            launched = (ctypes.c_char * 256).in_dll(cuda, "launched").value.split()
            context = 100 + ordinal
            expected = [context, context, chip, 1, 1, 128, 1 << 41, 16, 1 << 40, 9, chip == 90]
            assert list(map(int, launched)) == expected
            assert cuda.pushed() == 0
        assert retained.value == 2
    """)


def test_no_kernel_starts_early_under_a_driver_that_could_not_capture_it(with_stand_in):
    with_stand_in("""
        ctypes.c_int.in_dll(cuda, "version").value = 12020
        kernel(16, 64, 9, device="cuda")
        assert (ctypes.c_char * 256).in_dll(cuda, "launched").value.endswith(b" 16 64 9 0")
    """)


def test_memory_is_settled_only_right_after_a_captured_launch_of_ours_that_spares_it(with_stand_in):
    with_stand_in("""
        names = "capture", "node", "nodes"
        capture, node, nodes = (ctypes.c_long.in_dll(cuda, each) for each in names)

        def settled(*addresses):
            cuda.launchOn(*map(ctypes.c_long, addresses))
            return int((ctypes.c_char * 256).in_dll(cuda, "launched").value.split()[-2])

        assert settled(64, 128) == settled(256, 512) == 0
        capture.value = 1
        assert settled(64, 128) == 0
        assert settled(48, 144) == 0b11
        assert settled(60, 256) == 0b10
        assert settled(1024, 244) == 0b01
        node.value += 1  # Another library's kernel.
        assert settled(64, 128) == 0
        capture.value = 2
        assert settled(256, 512) == 0
        assert settled(64, 128) == 0b11
        kernel(16, 32, 9, device="cuda")  # Nothing says how far it reaches.
        assert settled(256, 512) == 0
        nodes.value = 2
        assert settled(64, 128) == 0
    """)


def test_an_error_has_the_drivers_words_and_can_be_retried(with_stand_in):
    with_stand_in("""
        with pytest.raises(RuntimeError, match="CUDA error 101 while opening device 2"):
            kernel(16, 64, 9, device="cuda:2")
        status = ctypes.c_int.in_dll(cuda, "loadStatus")
        status.value = 218
        with pytest.raises(RuntimeError, match="loading a kernel: as CUDA puts it the assembler's"):
            kernel(16, 64, 9, device="cuda")
        status.value = 0
        kernel(16, 64, 9, device="cuda")
        assert cuda.pushed() == 0 and fly_torch._C.launch_count() == 1
    """)
