import re
import subprocess
import sys

import fly_torch
import pytest
from fly_torch._tools.workloads import WORKLOADS
from support.targets import random_bits


def kernel_for(name, target):
    make, decode = WORKLOADS[name]
    report = fly_torch.explain(decode, *make(8, 4096, "cpu"), target=target)
    assert not report.fallbacks
    (kernel,) = report.kernels
    return kernel


@pytest.mark.parametrize("chip", ["sm_75", "sm_80", "sm_90", "sm_120"])
def test_nvidia_code_has_wide_accesses(chip):
    kernel = kernel_for("mxfp4", chip)
    assert kernel.binary.decode() == kernel.asm
    assert f".target {chip}" in kernel.asm
    # A kernel that starts early has no read-only loads.
    starts_early = chip in ("sm_90", "sm_120")
    assert ("ld.global.v4.b32" if starts_early else "ld.global.nc.v4.b32") in kernel.asm
    assert set(re.findall(r"st\.global\S+", kernel.asm)) in (
        {"st.global.v4.b32"},
        {"st.global.v2.b64"},
    )


@pytest.mark.parametrize(("level", "permute"), [("x86-64-v3", "vpshufb"), ("x86-64-v4", "vpermw")])
def test_cpu_code_looks_codes_up_in_vectors(level, permute):
    assert permute in kernel_for("nf4", level).asm


def test_the_report_prints_kernels_and_fallbacks():
    report = fly_torch.explain(lambda a: (a >> 4).float().lgamma(), random_bits(32))
    assert "!fly.memref<ui8" in report.kernels[0].mlir
    for part in (report.kernels[0].name, "arith.shrui", "aten.lgamma.default", "test_explain.py"):
        assert part in str(report)


def test_explain_can_be_called_any_number_of_times():
    for size in range(2, 14):
        assert len(fly_torch.explain(lambda a: a >> 4, random_bits(size)).kernels) == 1


@pytest.mark.parametrize("chip", ["gfx803", "sm_70", ""])
def test_an_unknown_chip_is_named(chip):
    with pytest.raises(RuntimeError, match=f"unknown chip '{chip}'.*gfx942"):
        fly_torch.explain(lambda a: a >> 4, random_bits(4), target=chip)


def test_feature_suffixes_are_accepted():
    assert (
        kernel_for("int4", "gfx942:sramecc+:xnack-").binary == kernel_for("int4", "gfx942").binary
    )


def test_info(tmp_path, monkeypatch):
    monkeypatch.setenv("FLY_TORCH_CACHE", str(tmp_path))
    text = subprocess.check_output([sys.executable, "-m", "fly_torch", "info"], text=True)
    for part in (fly_torch.__version__, "LLVM/MLIR      22.", "device cpu", str(tmp_path)):
        assert part in text


def test_one_switch_logs_regions_and_every_stage(capfd, monkeypatch):
    fly_torch.explain(lambda a: a >> 3, random_bits(32))
    assert "[fly-torch]" not in capfd.readouterr().err
    monkeypatch.setenv("FLY_TORCH_LOG", "1")
    fly_torch.explain(lambda a: a >> 3, random_bits(32))
    log = capfd.readouterr().err
    for part in (
        "region for",
        "after import",
        "after fly-schedule",
        "after fly-to-llvm",
        "LLVM IR",
    ):
        assert part in log
