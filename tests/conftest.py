import os
import subprocess
import sys
import zlib
from collections import defaultdict

import pytest
import torch

pytest.register_assert_rewrite("support")

# These need vLLM, and have make targets of their own.
collect_ignore = ["python/integrations/vllm_plugin"]
_ALONE = "FLY_TORCH_TEST_IS_ALONE"
# For each new cache, Inductor would compile and load a probe of every instruction set.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"


@pytest.fixture(scope="session", autouse=True)
def _own_caches(tmp_path_factory):
    os.environ["FLY_TORCH_CACHE"] = str(tmp_path_factory.mktemp("fly-cache"))
    if _ALONE not in os.environ:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("inductor-cache"))
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    # Two threads exercise the pool, and leave room for parallel test processes.
    torch.set_num_threads(2)


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def count_compiled(tmp_path, monkeypatch):
    """Counts the kernels, or other entries of the cache, that the test has had compiled.

    A process remembers its kernels, and the layouts that each region has met. So a test that takes
    this runs in a process of its own."""
    monkeypatch.setenv("FLY_TORCH_CACHE", str(tmp_path))
    return lambda kind="kernel": len(list(tmp_path.glob(f"*.{kind}")))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "count_compiled" not in pyfuncitem.fixturenames or _ALONE in os.environ:
        return None
    folder = pyfuncitem.funcargs["tmp_path"] / "alone"
    alone = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "", f"--basetemp={folder}", pyfuncitem.nodeid],
        cwd=pyfuncitem.config.rootpath,
        env=os.environ | {_ALONE: "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    if alone.returncode or "1 passed" not in alone.stdout:
        pytest.fail(alone.stdout + alone.stderr, pytrace=False)
    return True


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a `sampled` test, the cases that bring no new value of any parameter are `long`."""
    seen = defaultdict(set)
    for item in sorted(items, key=lambda each: zlib.crc32(each.nodeid.encode())):
        marks = {each.name for each in item.iter_markers() if each.args[:1] != (False,)}
        if "sampled" not in marks or marks & {"long", "skipif"} or not hasattr(item, "callspec"):
            continue
        values = {(name, repr(value)) for name, value in item.callspec.params.items()}
        known = seen[item.nodeid.partition("[")[0]]
        if values <= known:
            item.add_marker("long")
        known |= values
