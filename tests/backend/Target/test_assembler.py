"""NVIDIA's assembler, which comes with Triton, takes what the driver will be given."""

import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from fly_torch import _C
from fly_torch._frontend.trace import trace
from fly_torch._tools.workloads import WORKLOADS, fp8, make_narrow, w4a8

triton = pytest.importorskip("triton")
PTXAS = Path(triton.__file__).parent / "backends/nvidia/bin/ptxas"
make, decode = WORKLOADS["int4"]


def what_ptxas_says(function, args, chip):
    """Of each product with a producer."""
    said = []

    def run_kernel(call):
        for kernel in _C.sources_of(call.description, chip, call.example()).kernels:
            if "cp.async.bulk" in (ptx := _C.compile(kernel.text, chip).assembly):
                command = [PTXAS, "-v", "--gpu-name=sm_90a", "--output-file=/dev/null", "-"]
                done = subprocess.run(command, input=ptx, capture_output=True, text=True)
                assert done.returncode == 0, done.stderr
                said.append(done.stderr)
        return call.allocate_outputs()

    trace(function, args, run_kernel)
    return said


def assert_clean(said):
    assert ", 0 bytes spill stores" in said and "Performance Loss" not in said, said


def linear(x, parts):
    return F.linear(x, decode(*parts))


@pytest.mark.parametrize("rows", [64, 128, 192])
@pytest.mark.parametrize("panel", [32, 64, 128, 256])
@pytest.mark.parametrize("function", [linear, w4a8])
def test_blocks_that_share_a_processor_start_with_registers_for_one_wgmma(function, panel, rows):
    parts = (
        [make(1536, 1024, "cpu")] if function is linear else make_narrow(w4a8, 1536, 1024, "cpu")
    )
    args = torch.ones(256, 1024).bfloat16(), *parts
    chip = f"sm_90:processors=2:splits=1:tile=32:panel={panel}:rows={rows}"
    said = what_ptxas_says(function, args, chip)
    assert said or (panel, rows) == (256, 192)
    for each in said:
        assert_clean(each)


def test_passes_fit_the_registers():
    args = torch.ones(256, 1024).bfloat16(), *make_narrow(fp8, 1536, 1024, "cpu")
    (said,) = what_ptxas_says(fp8, args, "sm_90:processors=2:splits=1:panel=256")
    assert_clean(said)


def test_each_section_has_roles_of_its_own():
    def function(x, first, second):
        return linear(x, first).relu(), linear(x, second)

    args = torch.ones(256, 1024).bfloat16(), make(1536, 1024, "cpu"), make(256, 1024, "cpu")
    (said,) = what_ptxas_says(function, args, "sm_90:processors=4:splits=1:panel=256")
    assert_clean(said)
