import re
import struct
import subprocess
import sys

import fly_torch
import pytest
import torch
from support.paths import llvm_tools
from support.targets import AMD_CHIPS, random_bits
from workloads import WORKLOADS


def kernel_for(name, target):
    make, decode = WORKLOADS[name]
    report = fly_torch.explain(decode, *make(8, 4096, "cpu"), target=target)
    assert not report.fallbacks
    (kernel,) = report.kernels
    return kernel


@pytest.mark.parametrize("chip", AMD_CHIPS)
@pytest.mark.parametrize("name", WORKLOADS)
def test_amd_code_has_wide_accesses_and_no_scratch(name, chip, tmp_path):
    binary, path = kernel_for(name, chip).binary, tmp_path / "kernel.hsaco"
    path.write_bytes(binary)
    code = subprocess.check_output([llvm_tools() / "llvm-objdump", "-d", path], text=True)
    notes = subprocess.check_output([llvm_tools() / "llvm-readelf", "-n", path], text=True)
    shared_object, amdgpu, code_object_v5 = 3, 224, 3
    assert (binary[8], *struct.unpack_from("<HH", binary, 16)) == (
        code_object_v5,
        shared_object,
        amdgpu,
    )
    assert f"amdgcn-amd-amdhsa--{chip}" in notes
    assert re.search(r"\.private_segment_fixed_size: +0\n", notes)
    assert "scratch_" not in code
    assert re.search(r"global_load_(dwordx4|b128)", code)
    assert set(re.findall(r"global_store_(\w+)", code)) in ({"dwordx4"}, {"b128"})


@pytest.mark.parametrize("chip", AMD_CHIPS)
@pytest.mark.parametrize("name", WORKLOADS)
def test_amd_products_have_no_scratch(name, chip):
    make, decode = WORKLOADS[name]
    x, parts = torch.zeros(16, 4096, dtype=torch.bfloat16), make(1024, 4096, "cpu")
    (kernel,) = fly_torch.explain(lambda x, *p: x @ decode(*p).t(), x, *parts, target=chip).kernels
    assert re.search(r"\.private_segment_fixed_size: +0\n", kernel.asm)


@pytest.mark.parametrize("chip", ["sm_80", "sm_90", "sm_120"])
def test_nvidia_code_has_wide_accesses(chip):
    kernel = kernel_for("mxfp4", chip)
    assert kernel.binary.decode() == kernel.asm
    assert f".target {chip}" in kernel.asm
    assert "ld.global.nc.v4.b32" in kernel.asm
    assert set(re.findall(r"st\.global\S+", kernel.asm)) in (
        {"st.global.v4.b32"},
        {"st.global.v2.b64"},
    )


@pytest.mark.parametrize(("level", "permute"), [("x86-64-v3", "vpshufb"), ("x86-64-v4", "vpermw")])
def test_cpu_code_looks_codes_up_in_vectors(level, permute):
    assert permute in kernel_for("nf4", level).asm


def test_the_report_prints_kernels_and_fallbacks():
    report = fly_torch.explain(lambda a: (a >> 4).float().sin(), random_bits(32))
    assert "!fly.memref<ui8" in report.kernels[0].mlir
    for part in (report.kernels[0].name, "arith.shrui", "aten.sin.default", "test_explain.py"):
        assert part in str(report)


def test_explain_can_be_called_any_number_of_times():
    for size in range(2, 14):
        assert len(fly_torch.explain(lambda a: a >> 4, random_bits(size)).kernels) == 1


@pytest.mark.parametrize("chip", ["gfx803", "sm_75", ""])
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
