import re

import fly_torch
import torch


def test_sixteen_bit_negations_are_done_in_32_bits():
    """NVIDIA's assembler gets the 16-bit ones wrong for -32768."""
    report = fly_torch.explain(
        lambda a: ((-a).int(), a.abs().float(), (a * -4).long()),
        torch.zeros(4096, dtype=torch.int16),
        target="sm_90",
    )
    ptx = "".join(kernel.asm for kernel in report.kernels)
    assert set(re.findall(r"\b(?:neg|abs)\.s\d+", ptx)) == {"neg.s32", "abs.s32"}
