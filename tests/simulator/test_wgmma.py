"""The simulator runs a product's wgmma, and holds it to the PTX manual's fences and waits."""

import re

import fly_torch
import pytest
import torch
import torch.nn.functional as F
from fly_torch._tools.workloads import WORKLOADS
from support.kernels import add_kernel
from support.products import assert_within_bound
from support.simulator import SimulatedFaultError, simulate, without_calls


@pytest.fixture(scope="module", params=[torch.bfloat16, torch.float16], ids=str)
def run_product(request):
    """Simulates a product on sm_90, checks its result, and gives the LLVM IR that ran."""
    make, decode = WORKLOADS["int4"]
    # With fewer rows, blocks of 16 columns would fill the chip better.
    x, parts = torch.randn(64, 128).to(request.param), make(4224, 128, "cpu")
    linear = lambda x, *parts: F.linear(x, decode(*parts).to(x.dtype))  # noqa: E731
    (kernel,) = fly_torch.explain(linear, x, *parts, target="sm_90").kernels

    def run(edit):
        out, ran = torch.zeros(64, 4224, dtype=x.dtype), []
        record = lambda ir: ran.append(edit(ir)) or ran[0]  # noqa: E731
        simulate(kernel.mlir, "sm_90", [x, *parts], [out], [], record)
        assert_within_bound(out, F.linear(x.double(), decode(*parts).double()), torch.bfloat16)
        return ran[0]

    return run


def test_a_product_of_many_columns_runs_on_wgmma(run_product):
    ir = run_product(lambda ir: ir)
    assert re.search(r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k16\.f32\.b?f16", ir)
    assert "llvm.nvvm.mma" not in ir


@pytest.mark.parametrize(
    ("step", "fault"),
    [
        ("wgmma.fence", "no wgmma.fence after their writes"),
        ("wgmma.commit_group", "sums of a wgmma are read before wgmma.commit_group"),
        ("wgmma.wait_group", "sums of a wgmma are read before wgmma.wait_group"),
        ("fence.proxy.async", "no fence.proxy.async after its write"),
    ],
)
def test_a_product_needs_each_step(step, fault, run_product):
    with pytest.raises(SimulatedFaultError, match=fault):
        run_product(without_calls(f"nvvm.{step}"))


SUMS = "{float, float, float, float}"
WGMMA = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {$0,$1,$2,$3}, {$8,$9,$10,$11}, $12, 1"
STEPS = {
    "write": "store i32 %thread, ptr addrspace(3) %mine",
    "proxy": "call void @llvm.nvvm.fence.proxy.async.shared_cta()",
    "barrier": "call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)",
    "decode": "%a = add i32 %turn, %thread",
    "fence": "call void @llvm.nvvm.wgmma.fence.sync.aligned()",
    "start": f"""%sums = call {SUMS} asm sideeffect
      "{WGMMA}", "=f,=f,=f,=f,0,1,2,3,r,r,r,r,l"
      (float 0.0, float 0.0, float 0.0, float 0.0, i32 %a, i32 %a, i32 %a, i32 %a, i64 %where)""",
    "commit": "call void @llvm.nvvm.wgmma.commit_group.sync.aligned()",
    "wait": "call void @llvm.nvvm.wgmma.wait_group.sync.aligned(i64 0)",
    "wait_but_one": "call void @llvm.nvvm.wgmma.wait_group.sync.aligned(i64 1)",
    "read": f"%kept = freeze {SUMS} %sums",
}


def run_twice(steps):
    """Simulates one group of warps that takes these steps in a loop of two turns."""
    body = "\n".join(STEPS[step] for step in steps.split())
    ir = f"""
      @shared = addrspace(3) global [512 x i8] undef, align 16
      define void @add() {{
      entry:
        %thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
        %mine = getelementptr i32, ptr addrspace(3) @shared, i32 %thread
        %address = ptrtoint ptr addrspace(3) @shared to i64
        %sixteenths = lshr i64 %address, 4
        %start = and i64 %sixteenths, 16383
        %where = or i64 %start, {8 << 16}
        br label %loop
      loop:
        %turn = phi i32 [0, %entry], [1, %loop]
        {body}
        %first = icmp eq i32 %turn, 0
        br i1 %first, label %loop, label %done
      done:
        ret void
      }}"""
    tensors = [torch.zeros(16, dtype=torch.uint8) for _ in range(2)]
    simulate(add_kernel(1), "sm_90", tensors[:1], tensors[1:], [16], lambda _: ir)


@pytest.mark.parametrize(
    ("steps", "fault"),
    [
        ("write proxy barrier fence decode start commit wait barrier", "no wgmma.fence"),
        ("write barrier proxy decode fence start commit wait barrier", "no barrier after"),
        ("write proxy decode fence start commit wait barrier", "no barrier after its fence"),
        ("decode fence start commit", "register that a wgmma reads is written before wgmma.wait"),
        ("decode fence start commit barrier write wait", "shared memory that a wgmma reads"),
        ("decode fence start commit read wait", "sums of a wgmma are read before wgmma.wait"),
        ("decode fence start commit wait_but_one read", "read before wgmma.wait"),
    ],
)
def test_the_order_of_the_steps_matters(steps, fault):
    run_twice("write proxy barrier decode fence start commit wait read barrier")
    with pytest.raises(SimulatedFaultError, match=fault):
        run_twice(steps)
