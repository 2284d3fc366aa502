import os

import pytest
import torch

pytest.register_assert_rewrite("support")


@pytest.fixture(scope="session", autouse=True)
def _own_caches(tmp_path_factory):
    os.environ["FLY_TORCH_CACHE"] = str(tmp_path_factory.mktemp("fly-cache"))
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("inductor-cache"))
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    # Two threads exercise the pool, and leave room for parallel test processes.
    torch.set_num_threads(2)


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.compiler.reset()
    torch.manual_seed(0)
