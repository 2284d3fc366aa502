"""The kernel cache and Inductor's, damaged, deleted and shared."""

import os
import shutil

import pytest
from support.kernels import output_of, run_python, start_python

ADD = """
    import sys; sys.modules["torch"] = None  # It is slow to import, and not needed.
    import numpy as np, fly_torch
    from support.kernels import add_kernel
    def add(amount):
        values, out = np.arange(99, dtype=np.uint8), np.zeros(99, np.uint8)
        fly_torch.Kernel(add_kernel(amount))(values, out)
        assert (out == values + amount).all()
"""
COMPILE = """
    import torch
    from torch._dynamo.utils import counters
    packed = torch.arange(256).byte()
    with torch.profiler.profile() as profiler:
        result = torch.compile(lambda a: (a >> 4) * 0.5, backend="fly")(packed)
    assert torch.equal(result, (packed >> 4) * 0.5)
    assert any(event.name.startswith("fly::") for event in profiler.events())
    print("graph cache hits:", counters["inductor"]["fxgraph_cache_hit"])
"""


def add(amount, cache, prelude=""):
    source = f"{ADD}\n    {prelude}\n    add({amount})"
    return run_python(source, FLY_TORCH_CACHE=str(cache), FLY_TORCH_LOG="1")


def test_a_new_process_reads_the_cache(tmp_path):
    assert "compiled add" in add(1, tmp_path)
    assert "read add from the cache" in add(1, tmp_path)
    assert "compiled add" in add(2, tmp_path)


@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped", "foreign"])
def test_a_bad_entry_is_rebuilt(damage, tmp_path):
    add(1, tmp_path / "own")
    add(2, tmp_path / "other")
    (entry,), (other,) = (tmp_path / "own").iterdir(), (tmp_path / "other").iterdir()
    good = entry.read_bytes()
    flipped = good[:-99] + bytes([good[-99] ^ 1]) + good[-98:]
    bad = {"empty": b"", "truncated": good[:-9], "flipped": flipped, "foreign": other.read_bytes()}
    entry.write_bytes(bad[damage])
    assert "compiled add" in add(1, tmp_path / "own")
    assert entry.read_bytes() == good


def test_an_unwritable_folder_only_costs_time():
    assert "cannot write" in add(1, "/proc/fly-torch")


def test_a_full_disk_only_costs_time(tmp_path):
    add(1, tmp_path)
    (entry,) = tmp_path.iterdir()
    room = entry.stat().st_size - 1
    entry.unlink()
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))"
    assert "cannot write" in add(1, tmp_path, limit)
    assert not list(tmp_path.iterdir())


def test_eight_processes_compile_at_once(tmp_path):
    processes = [
        start_python(f"{ADD}\n    add(3)", FLY_TORCH_CACHE=str(tmp_path)) for _ in range(8)
    ]
    for process in processes:
        output_of(process)
    assert len(list(tmp_path.iterdir())) == 1


def test_eight_threads_compile_once(tmp_path):
    pool = "import concurrent.futures as f; list(f.ThreadPoolExecutor(8).map(add, [4] * 8))"
    assert add(4, tmp_path, pool).count("compiled add") == 1


def test_one_kernel_compiles_while_another_is_held_up(tmp_path):
    """The first kernel's entry is a pipe, so its compile waits until the second has been run."""
    add(5, tmp_path)
    (entry,) = tmp_path.iterdir()
    entry.unlink()
    os.mkfifo(entry)
    source = f"""{ADD}
    import signal, threading
    signal.alarm(100)
    held = threading.Thread(target=add, args=[5])
    held.start()
    with open("{entry}", "wb"):
        add(6)
        assert held.is_alive()
    held.join()
    """
    output = run_python(source, FLY_TORCH_CACHE=str(tmp_path), FLY_TORCH_LOG="1")
    assert output.count("compiled add") == 2


def test_an_entry_of_the_first_release_is_not_misread(tmp_path):
    add(1, tmp_path)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(b"0" * 32 + b'\n{"name":"add","work":1,"item_size":1}\n\x7fELF')
    assert "compiled add" in add(1, tmp_path)


def test_more_kernels_than_file_descriptors(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (16, 16))"
    add(0, tmp_path, f"{limit}; [add(amount) for amount in range(20)]")


def test_a_child_forked_amid_compiles_can_compile(tmp_path):
    source = f"""{ADD}
    import os, signal, threading
    link = lambda: fly_torch._C.compile(add_kernel(0), "gfx942")
    link()
    threading.Thread(target=lambda: [add(amount) for amount in range(20)]).start()
    for amount in range(30, 35):
        if (child := os.fork()) == 0:
            signal.alarm(60)
            add(amount), link()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """
    run_python(source, FLY_TORCH_CACHE=str(tmp_path))


@pytest.mark.long
def test_either_cache_can_be_deleted(tmp_path):
    ours, inductors = tmp_path / "fly", tmp_path / "inductor"
    folders = {"FLY_TORCH_CACHE": str(ours), "TORCHINDUCTOR_CACHE_DIR": str(inductors)}
    assert "hits: 0" in run_python(COMPILE, **folders)
    shutil.rmtree(ours)
    assert "hits: 1" in run_python(COMPILE, **folders)
    shutil.rmtree(inductors)
    assert "hits: 0" in run_python(COMPILE, **folders)
