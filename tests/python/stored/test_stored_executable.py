"""An executable of each version of the format must keep running. Run as a program, this writes
today's: test_stored_executable.py FILE"""

import platform
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from fly_torch import _C
from support.packages import packaged
from support.products import assert_within_bound
from support.targets import random_bits


def linear(packed, x):
    return F.linear(x, (packed >> 4).float()) * 2


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it is for any x86-64")
@pytest.mark.parametrize("batch", [60, 70], ids=["fused", "around torch's product"])
def test_version_1_runs(batch):
    stored = Path(__file__).with_name("executable_v1.bin").read_bytes()
    executable = torch.frombuffer(bytearray(stored), dtype=torch.uint8)
    packed, x, before = random_bits(8, 32), torch.randn(batch, 32), _C.launch_count()
    (result,) = torch.ops.fly._launch_v1("stored", [packed, x, executable], [batch, -1])
    assert _C.launch_count() > before
    assert_within_bound(result, linear(packed, x).double())


if __name__ == "__main__":
    dynamic = [None, {0: torch.export.Dim("batch", min=60, max=70)}]
    graph = packaged(linear, [random_bits(8, 32), torch.randn(64, 32)], dynamic, chip="x86-64")
    (constant,) = graph.graph.find_nodes(op="get_attr")
    Path(sys.argv[1]).write_bytes(bytes(getattr(graph, constant.target).tolist()))
