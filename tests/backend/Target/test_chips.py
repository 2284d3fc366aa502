"""Every chip compiles every workload, and each family of instructions is simulated."""

import re

import fly_torch
import pytest
import torch
from fly_torch import _C
from fly_torch._tools.workloads import WORKLOADS
from support.products import check_linear
from support.targets import AMD_CHIPS, check

# A chip's products in bfloat16 and float16, at a batch of 16.
FAMILIES = {
    "gfx900": ("v_(fma|mac)_f32", "v_(fma|mac)_f32"),
    "gfx906": ("v_fmac?_f32", "v_dot2_f32_f16"),
    "gfx908": ("v_mfma_f32_16x16x8bf16", "v_mfma_f32_16x16x16f16"),
    "gfx1030": ("v_fmac?_f32", "v_dot2c?_f32_f16"),
    "gfx1102": ("v_wmma_f32_16x16x16_bf16", "v_wmma_f32_16x16x16_f16"),
    "sm_75": (r"fma\.rn\.f32", r"mma\.sync\.aligned\.m16n8k8\."),
}
RDNA3 = [f"gfx11{each}" for each in ("00", "01", "02", "03", "50", "51", "52", "53")]
CHIPS = ["gfx900", "gfx906", "gfx908", "gfx90a", "gfx942", "gfx950", "gfx1030", *RDNA3]
CHIPS += ["gfx1200", "gfx1201", "sm_75"]


def test_the_compiler_lists_them():
    assert [each for each in _C.chips() if each.startswith(("gfx", "sm_7"))] == CHIPS


# test_amd_code.py holds the others to more.
@pytest.mark.parametrize("chip", [each for each in CHIPS if each not in AMD_CHIPS])
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_needs_no_scratch_and_no_fallback(name, chip):
    make, decode = WORKLOADS[name]

    def function(whole, products):
        return decode(*whole), [x @ decode(*parts).t() for x, parts in products]

    products = [(torch.zeros(m, 2048).bfloat16(), make(1024, 2048, "cpu")) for m in (1, 64)]
    report = fly_torch.explain(function, make(8, 2048, "cpu"), products, target=chip)
    others = [each for each in report.kernels if re.search("phase (stage|finish)", each.mlir)]
    assert len(report.kernels) == 3 + len(others) and not report.fallbacks
    for kernel in report.kernels:
        if chip.startswith("gfx"):
            assert kernel._figures.scratch_bytes == 0 and kernel._figures.waves >= 2
            is_product = "fly.contract" in kernel.mlir and kernel not in others
            assert kernel._figures.is_product == is_product
        else:
            assert f".target {chip}" in kernel.asm and ".local" not in kernel.asm


@pytest.mark.parametrize("chip", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_family_multiplies_with_its_best_instruction(dtype, chip):
    make, decode = WORKLOADS["int4"]
    parts, x = make(35, 384, "cpu"), torch.zeros(16, 384, dtype=dtype)
    report = fly_torch.explain(lambda x, *p: x @ decode(*p).to(dtype).t(), x, *parts, target=chip)
    assert re.search(FAMILIES[chip][dtype == torch.float16], report.kernels[0].asm)
    check_linear(decode, parts, 19, chip, dtype, bias=True)


@pytest.mark.sampled
@pytest.mark.parametrize("chip", FAMILIES)
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_family_is_simulated(name, chip):
    make, decode = WORKLOADS[name]
    parts = make(40, 1280, "cpu")
    check(decode, *parts, target=chip)
    check_linear(decode, parts, 1, chip)


def test_a_cards_own_numbers_size_its_blocks():
    make, decode = WORKLOADS["int4"]
    x, parts = torch.zeros(64, 2048).bfloat16(), make(2048, 2048, "cpu")
    (kernel,) = fly_torch.explain(lambda x, *p: x @ decode(*p).t(), x, *parts).kernels

    def built(settings):
        return _C.compile(kernel.mlir, f"gfx942:sramecc+{settings}")

    whole = built("")
    assert built(":processors=304").binary == whole.binary
    assert built(":processors=38").binary != whole.binary
    assert built(":shared=16384").shared <= 16384 < whole.shared


@pytest.mark.parametrize(("chip", "is_fused"), [("gfx1030", False), ("gfx1100", True)])
def test_without_a_matrix_unit_a_large_batch_is_the_vendors(chip, is_fused):
    make, decode = WORKLOADS["int4"]
    x, parts = torch.zeros(65, 256).bfloat16(), make(32, 256, "cpu")
    report = fly_torch.explain(lambda x, *p: x @ decode(*p).t(), x, *parts, target=chip)
    assert ("fly.contract" in report.kernels[0].mlir) == is_fused
