"""The stored form of an executable, written here by hand as the first packages have it, and run by
a framework that is not torch."""

import ctypes
import platform
import struct
import subprocess
import zlib
from pathlib import Path

import fly_torch
import pytest
from support.paths import ROOT

KERNEL = """
    extern "C" void add(const long *arguments, long begin, long end, int *fault, void *) {
      for (long at = begin; at < end; ++at)
        ((char *)arguments[1])[at] = ((char *)arguments[0])[at] + arguments[3];
      *fault = arguments[3] < 0;
    }
"""
FRAMEWORK = """
    #include "Runtime/Error.h"
    #include "Runtime/Runner.h"
    #include <numeric>
    using namespace fly::runtime;
    struct Diary final : Framework {
      alignas(16) char memory[4][64];
      std::string text;
      void checkPlace(size_t, bool) override {}
      void *allocate(size_t buffer, const ScalarType &type, Integers sizes, Integers,
                     bool) override {
        text += concatenate("new ", buffer, " ", describe(type, sizes), "; ");
        return memory[buffer];
      }
      void release(size_t buffer) override { text += concatenate("free ", buffer, "; "); }
      void yield(size_t buffer) override { text += concatenate("give ", +memory[buffer][0]); }
      void multiply(std::span<const Window> views) override {
        text += concatenate("multiply ", views[1].buffer, " from ", views[1].offset, "; ");
      }
      Queue queue() override { return {}; }
    };
    extern "C" const char *run(const char *bytes, long length, long size, long amount) {
      static Diary diary;
      diary.text.clear();
      std::iota(diary.memory[0], diary.memory[0] + 64, 0);
      try {
        std::string_view stored(bytes, length);
        if (serialize(deserialize(stored)) != stored)
          return "written differently";
        int64_t numbers[] = {size, amount}, stride = 1;
        Tensor input = {diary.memory[0], &ScalarType::named("int8"), {numbers, 1}, {&stride, 1}};
        Runner(deserialize(stored), Device::get("cpu", 0)).run({&input, 1}, numbers, diary);
      } catch (const std::exception &error) {
        diary.text = error.what();
      }
      return diary.text.c_str();
    }
"""


def encode(value):
    """A tuple is a record."""
    if isinstance(value, int):
        return struct.pack("<q", value)
    if isinstance(value, str | bytes):
        return encode(len(value)) + (value.encode() if isinstance(value, str) else value)
    return (encode(len(value)) if isinstance(value, list) else b"") + b"".join(map(encode, value))


def constant(value):
    return 0, value, []


def stored(code, chip=None, version=1):
    size, zero = (1, 0, []), constant(0)
    buffer, shorter = ("int8", [size], [constant(1)]), (2, 0, [size, constant(-1)])

    def launch(source, target, skipped=0):
        addresses = [(0, source, constant(skipped)), (0, target, zero)]
        return 0, 0, [*addresses, (1, 0, shorter if skipped else size), (2, 0, zero)]

    product = 1, [(each, [size], [constant(1)], shorter) for each in (3, 1, 0)]
    plans = [
        ([(size, 1, 8)], [buffer], [launch(0, 1)], [1]),
        ([(size, 9, 64)], [buffer] * 3, [launch(0, 1), product, launch(1, 2, skipped=1)], [2]),
    ]
    kernel = "by hand", "add", code, size, 1, 0, 0
    chip = chip or ("any CPU", [platform.machine()])
    body = encode((chip, 1, 1, [("int8", 1, 0)], "a bad amount", [kernel], plans))
    return b"FLYX" + encode((version, zlib.crc32(body))) + body


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    def build(source, *flags):
        path = tmp_path_factory.mktemp("executable") / "library.so"
        command = ["g++", "-std=c++20", "-shared", "-fPIC", "-xc++", "-", "-xnone", *flags]
        subprocess.run([*command, "-o", path], input=source, text=True, check=True)
        return path

    runtime = Path(fly_torch.__file__).with_name("libfly_runtime.so")
    library = ctypes.CDLL(build(FRAMEWORK, f"-I{ROOT / 'backend'}", runtime))
    library.run.restype = ctypes.c_char_p

    def run(data, size=4, amount=5):
        return library.run(data, *map(ctypes.c_long, (len(data), size, amount))).decode()

    return run, build(KERNEL).read_bytes()


def test_the_guards_choose_a_plan(built):
    run, code = built
    assert run(stored(code), size=8) == "new 1 int8[8]; give 5"
    assert run(stored(code), size=9) == (
        "new 1 int8[9]; new 3 int8[9]; multiply 1 from 8; free 3; new 2 int8[9]; free 1; give 11"
    )
    assert run(stored(code), size=0).startswith("no kernel was compiled for")
    assert run(stored(code), amount=-1).startswith("a bad amount: index out of range")


def test_another_chip_is_refused_by_name(built):
    run, code = built
    host = fly_torch._C.device("cpu", 0).description
    assert run(stored(code, ("sm_90", []))).endswith(f"for sm_90, and cannot run on {host}")
    newer = "a newer CPU", [platform.machine(), "avx2048"]
    assert run(stored(code, newer)).endswith(
        f"for a newer CPU, and cannot run on {host}, which lacks avx2048"
    )


def test_a_later_format_is_refused(built):
    run, code = built
    assert "have format 2, and this fly-torch reads up to 1" in run(stored(code, version=2))


def test_damage_is_noticed(built):
    run, code = built
    good = stored(code)
    for at in [*range(4), *range(12, len(good), 97)]:
        assert "damaged" in run(good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :])
        # With a checksum that fits, too.
        assert "damaged" in run(good[:12] + encode(zlib.crc32(good[20:at])) + good[20:at])
