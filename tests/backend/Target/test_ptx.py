import re

import fly_torch
import pytest
import torch
import torch.nn.functional as F
from fly_torch import _C
from fly_torch._tools.workloads import WORKLOADS
from support.simulator import SimulatedFaultError, simulate, without_calls


def test_sixteen_bit_negations_are_done_in_32_bits():
    """NVIDIA's assembler gets the 16-bit ones wrong for -32768."""
    report = fly_torch.explain(
        lambda a: ((-a).int(), a.abs().float(), (a * -4).long()),
        torch.zeros(4096, dtype=torch.int16),
        target="sm_90",
    )
    ptx = "".join(kernel.asm for kernel in report.kernels)
    assert set(re.findall(r"\b(?:neg|abs)\.s\d+", ptx)) == {"neg.s32", "abs.s32"}


def product_for(target):
    make, decode = WORKLOADS["int4"]
    args = torch.ones(1, 256).bfloat16(), *make(64, 256, "cpu")
    linear = lambda x, *parts: F.linear(x, decode(*parts).bfloat16())  # noqa: E731
    (kernel,) = fly_torch.explain(linear, *args, target=target).kernels
    return kernel, args


def test_a_kernel_that_starts_early_waits_before_it_reads():
    kernel, args = product_for("sm_90")
    steps = re.findall(r"griddepcontrol\.\w+|ld\.global|mma", kernel.asm)
    assert steps[0] == "griddepcontrol.wait"
    assert steps[steps.index("griddepcontrol.launch_dependents") - 1] == "griddepcontrol.wait"
    # NVIDIA's assembler may move a read-only load above the wait.
    assert ".nc" not in kernel.asm
    out, edit = torch.zeros(1, 64).bfloat16(), without_calls("nvvm.griddepcontrol.wait")
    with pytest.raises(SimulatedFaultError, match="touches a tensor before"):
        simulate(kernel.mlir, "sm_90", list(args), [out], [], edit)


def test_no_kernel_starts_early_before_sm_90():
    assert "griddepcontrol" not in product_for("sm_89")[0].asm


@pytest.mark.parametrize(
    ("chip", "kibibytes"), [("sm_90", 114), ("sm_90:processors=1", 76), ("sm_89", 0)]
)
def test_blocks_that_start_early_leave_no_room_for_more_than_a_processors_share(chip, kibibytes):
    built = _C.compile(product_for("sm_90")[0].mlir, chip)
    assert built.shared == kibibytes << 10 if kibibytes else built.shared < 48 << 10
