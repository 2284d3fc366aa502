"""The simulator must notice what would go wrong on a GPU."""

import re

import fly_torch
import pytest
import torch
from fly_torch._tools.workloads import WORKLOADS
from support.simulator import SimulatedFaultError, simulate


@pytest.mark.parametrize("chip", ["gfx942", "gfx1100", "sm_90"])
class TestSimulator:
    @pytest.fixture(autouse=True)
    def _kernel(self, chip):
        make, decode = WORKLOADS["int4"]
        self.chip, self.parts = chip, make(3, 2048, "cpu")
        self.mlir = fly_torch.explain(decode, *self.parts).kernels[0].mlir
        self.expected = decode(*self.parts)

    def is_right(self, parts=None, edit=lambda ir: ir):
        out = torch.zeros_like(self.expected)
        simulate(self.mlir, self.chip, parts or self.parts, [out], [], edit)
        return torch.equal(out, self.expected)

    def test_a_missing_barrier(self):
        assert self.is_right()
        with_none = lambda ir: re.sub(r"  (tail )?call void @llvm\S*barrier.*\n", "", ir)  # noqa: E731
        try:
            assert not self.is_right(edit=with_none)
        except SimulatedFaultError as fault:
            assert re.search("out of bounds|misaligned", str(fault))

    def test_a_read_past_the_end(self):
        with pytest.raises(SimulatedFaultError, match="read of 16 bytes is out of bounds"):
            self.is_right([self.parts[0].flatten()[:-1], *self.parts[1:]])

    def test_a_misaligned_read(self):
        shifted = torch.zeros(self.parts[0].numel() + 1, dtype=torch.int32)[1:]
        with pytest.raises(SimulatedFaultError, match="misaligned"):
            self.is_right([shifted, *self.parts[1:]])

    def test_an_intrinsic_without_a_model(self):
        renamed = lambda ir: re.sub(r"llvm\.(nvvm\.prmt|amdgcn\.perm)", "unheard_of", ir)  # noqa: E731
        with pytest.raises(SimulatedFaultError, match="no model of unheard_of"):
            self.is_right(edit=renamed)
