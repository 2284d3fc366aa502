"""The helpers that prove that our kernels ran."""

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from support.targets import launches_during, random_bits


def test_a_call_counts_only_if_it_launches_a_kernel():
    def count(packed):
        return launches_during(lambda: torch.ops.fly.unpack(packed, 4), "unpack")[1]

    assert count(random_bits(2, 4)) == 1
    assert count(random_bits(0, 4)) == 0
    with FakeTensorMode():
        assert count(torch.empty(2, 4, dtype=torch.uint8)) == 0
