"""What each of our libraries holds, links and shows."""

import re
import subprocess
from pathlib import Path

import fly_torch
from support.kernels import run_python

FOLDER = Path(fly_torch.__file__).parent
RUNTIME, COMPILER, OPS = (FOLDER / f"libfly_{name}.so" for name in ("runtime", "compiler", "ops"))


def needed_by(library):
    dynamic = subprocess.check_output(["readelf", "--dynamic", library], text=True)
    return re.findall(r"NEEDED.*\[(.*)\]", dynamic)


def symbols_of(library, *flags):
    command = ["nm", "--dynamic", "--demangle", *flags, library]
    return re.findall(r"^.{16} . (.*)", subprocess.check_output(command, text=True), re.MULTILINE)


def matching(pattern, names):
    return [name for name in names if re.search(pattern, name, re.IGNORECASE)]


def test_the_runtime_is_small_and_stands_alone():
    assert RUNTIME.stat().st_size < 5e6
    names = symbols_of(RUNTIME) + needed_by(RUNTIME)
    assert matching("fly::runtime::deserialize", names)
    assert not matching(r"llvm|mlir|torch|c10|python|^Py|libfly", names)
    assert not re.search(rb"LLVM ERROR|mlir", RUNTIME.read_bytes())


def test_the_compiler_shows_one_symbol():
    assert symbols_of(COMPILER, "--defined-only") == ["flyCompiler"]
    assert not matching("llvm|mlir|torch|python", needed_by(COMPILER))


def test_the_ops_use_only_the_stable_abi():
    linked = matching("torch|c10|fly|python|cuda|hip", needed_by(OPS))
    assert sorted(linked) == ["libfly_runtime.so", "libtorch_cpu.so"]
    wanted = symbols_of(OPS, "--undefined-only")
    assert "torch_library_impl" in wanted
    assert not matching(r"\b(at|c10|torch)::|^_?Py", wanted)


def test_the_python_module_links_only_the_runtime():
    assert matching("torch|c10|fly", needed_by(fly_torch._C.__file__)) == ["libfly_runtime.so"]


def test_importing_starts_no_thread_and_loads_no_compiler():
    run_python("""
        import pathlib, sys, threading, fly_torch
        mapped = pathlib.Path("/proc/self/maps").read_text()
        assert "libfly_ops" in mapped and "libfly_compiler" not in mapped
        assert threading.active_count() == 1 and "torch._dynamo" not in sys.modules
    """)
