"""Products in several launches: staged activations, their rings, splits and streams."""

import re

import fly_torch
import pytest
import torch
import torch.nn.functional as F
from fly_torch import _C
from fly_torch._frontend.trace import trace
from fly_torch._tools.workloads import WORKLOADS
from support.layouts import LAYOUTS
from support.phases import phases_in, run_in
from support.products import assert_within_bound
from support.simulator import SimulatedFaultError, simulate_phases, without_calls
from support.targets import assert_same_bits, chip_of, needs_gpu, with_settings

pytestmark = pytest.mark.sampled
needs_hopper = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0), reason="no sm_90"
)
# On a GPU the compiler chooses for itself: with few rows and many terms, it takes all three.
TARGETS = [
    pytest.param("sm_90:splits=3", 3840, id="simulated"),
    pytest.param("cuda", 25600, marks=[needs_gpu, needs_hopper], id="cuda"),
]
RINGS = ["sm_75", "sm_80", "sm_120", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]
ALL_THREE = ["stage", "multiply", "finish"]
make, decode = WORKLOADS["int4"]


def linear(x, parts, decode=decode):
    return F.linear(x, decode(*parts).to(x.dtype))


def check(phases, x, parts, decode, target, **options):
    actual = run_in(phases, lambda x, p: linear(x, p, decode), x, parts, target=target, **options)
    weight = decode(*parts)
    assert_within_bound(actual, F.linear(x.double(), weight.to(x.dtype).double()), weight.dtype)


@pytest.mark.parametrize(("target", "depth"), TARGETS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", [*WORKLOADS, *LAYOUTS])
def test_any_layout(name, dtype, target, depth):
    make, decode = (WORKLOADS | LAYOUTS)[name]
    check(ALL_THREE, torch.randn(19, depth).to(dtype), make(64, depth, "cpu"), decode, target)


@pytest.mark.parametrize(("target", "depth"), TARGETS)
@pytest.mark.parametrize(("m", "n", "extra"), [(17, 35, 7), (40, 66, 40)])
def test_sizes_that_fill_nothing(m, n, extra, target, depth):
    k = depth + extra
    parts = torch.randint(-128, 128, (n, k), dtype=torch.int8), torch.rand(n, 1).bfloat16()
    check(ALL_THREE, torch.randn(m, k).bfloat16(), parts, torch.mul, target)


@pytest.mark.parametrize(("m", "n", "panel"), [(100, 136, 64), (300, 64, 256)])
def test_a_ring_goes_round_several_times(m, n, panel):
    x, parts = torch.randn(m, 2304).bfloat16(), make(n, 2304, "cpu")
    check(ALL_THREE[:2], x, parts, decode, f"sm_90:processors=2:splits=1:panel={panel}")


@pytest.mark.parametrize(("name", "chip"), [("q4_k", "gfx1201"), ("ternary", "gfx1100")])
def test_rdna_fits_a_long_tile_beside_the_widest_panel(name, chip):
    make, decode = WORKLOADS[name]
    x, parts = torch.randn(260, 512).bfloat16(), make(128, 512, "cpu")
    check(ALL_THREE[:2], x, parts, decode, f"{chip}:processors=2:splits=1:panel=256")


@pytest.mark.parametrize(("target", "depth"), TARGETS)
def test_sections_and_epilogues_are_exact_where_the_sums_are(target, depth):
    make_other, decode_other = WORKLOADS["mxfp4"]

    def function(x, gate, up, other, residual):
        gated = linear(x, gate).relu() * linear(x, up) + residual
        return gated, linear(x, other, decode_other)

    x = F.one_hot(torch.randint(depth, (20,)), depth).bfloat16()
    weights = make(64, depth, "cpu"), make(64, depth, "cpu"), make_other(40, depth, "cpu")
    args = x, *weights, torch.randn(20, 64).bfloat16()
    assert_same_bits(run_in(ALL_THREE, function, *args, target=target), function(*args))


@pytest.mark.parametrize("division", ["splits=1", "splits=2", "streams=3"])
@pytest.mark.parametrize(("m", "panel"), [(70, 64), (150, 256)])
def test_lanes_finish_their_own_sums_up_to_the_last_column(m, panel, division):
    def function(x, parts, bias):
        return linear(x, parts).relu() + bias

    x = F.one_hot(torch.randint(512, (m,)), 512).bfloat16()
    args = x, make(136, 512, "cpu"), torch.randn(136).bfloat16()
    target = f"sm_90:processors=3:panel={panel}:rows=128:{division}"
    actual = run_in((ALL_THREE, ALL_THREE[:2]), function, *args, target=target)
    assert_same_bits(actual, function(*args))


def test_two_accumulators_share_a_tile_and_so_the_widest_panel():
    def function(x, gate, up):
        return linear(x, gate).relu() * linear(x, up)

    x, chip = F.one_hot(torch.randint(256, (200,)), 256).bfloat16(), "sm_90:splits=1:panel=256"
    args = x, make(72, 256, "cpu"), make(72, 256, "cpu")
    assert_same_bits(run_in(ALL_THREE[:2], function, *args, target=chip), function(*args))


@pytest.mark.parametrize(("target", "depth"), TARGETS)
def test_a_norm_comes_first(target, depth):
    def function(x, parts):
        return linear(F.rms_norm(x, [depth]), parts)

    x, parts = torch.randn(20, depth).bfloat16(), make(64, depth, "cpu")
    actual = run_in(["whole", *ALL_THREE], function, x, parts, target=target)
    assert_within_bound(actual, function(x.double(), parts))


@pytest.mark.parametrize("target", with_settings(":processors=2:splits=1:panel=32", *RINGS))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", WORKLOADS)
def test_the_ring_of_each_family(name, dtype, target):
    make, decode = WORKLOADS[name]
    dtype = torch.float16 if target.startswith("sm_75") else dtype
    check(ALL_THREE[:2], torch.randn(40, 1280).to(dtype), make(136, 1280, "cpu"), decode, target)


@pytest.mark.parametrize("target", with_settings("", "sm_90", "sm_80", "gfx950", "gfx1201"))
@pytest.mark.parametrize(
    ("streams", "m", "n", "panel"),
    [(3, 40, 200, 16), (7, 19, 64, 32), (2, 32, 256, 16), (9, 17, 8, 32), (3, 130, 256, 128)],
    ids=["whole tiles first", "several to a tile", "even", "idle ones", "a wide panel"],
)
def test_streams_hand_their_sums_over(streams, m, n, panel, target):
    target += f":processors={streams}:streams={streams}:panel={panel}:rows=128"
    check(ALL_THREE[:2], torch.randn(m, 1024).bfloat16(), make(n, 1024, "cpu"), decode, target)


@needs_gpu
@pytest.mark.parametrize("m", [200, 256, 512])
def test_streams_on_a_gpu_give_the_same_bits_each_time(m):
    rows = 128 * (torch.cuda.get_device_properties(0).multi_processor_count + 16)
    args = torch.randn(m, 2048, device="cuda").bfloat16(), make(rows, 2048, "cuda")
    (*_, kernel) = fly_torch.explain(linear, *args).kernels
    assert "streams = " in kernel.mlir
    compiled = torch.compile(linear, backend="fly")
    assert_within_bound(compiled(*args), linear(args[0].double(), args[1]))
    assert_same_bits([compiled(*args) for _ in range(20)], [compiled(*args)] * 20)


@pytest.mark.parametrize("target", with_settings(":splits=1", "sm_90", "sm_80", "gfx950"))
def test_a_backward_product(target):
    if not chip_of(target).startswith(("sm_", "gfx950")):
        pytest.skip("no ring for it fits this chip")
    gradient, parts = torch.randn(40, 384).bfloat16(), make(384, 256, "cpu")
    actual = run_in(ALL_THREE[:2], lambda g, p: g @ decode(*p), gradient, parts, target=target)
    assert_within_bound(actual, gradient.double() @ decode(*parts).double())


@pytest.mark.parametrize("chip", ["gfx1030", "cpu"])
def test_a_chip_with_no_matrix_unit_takes_one_launch(chip):
    def run_kernel(call):
        assert phases_in(call, chip) == ["whole"]
        return call.allocate_outputs()

    args = torch.ones(20, 25600).bfloat16(), make(64, 25600, "cpu")
    assert trace(linear, args, run_kernel)[0].shape == (20, 64)


def assert_faults(edit, fault, chip="sm_90:processors=1:splits=1:panel=32"):
    def run_kernel(call):
        outputs = call.allocate_outputs()
        sources = _C.sources_of(call.description, chip, call.example())
        with pytest.raises(SimulatedFaultError, match=fault):
            simulate_phases(sources, chip, call.tensors, outputs, edit=edit)
        return outputs

    args = torch.ones(32, 4096).bfloat16(), make(128, 4096, "cpu")
    assert trace(linear, args, run_kernel)[0].shape == (32, 128)


@pytest.mark.parametrize(
    ("removed", "fault"),
    [
        (0, "overwrites what a wave may still read|threads wait for others that never arrive"),
        (1, "no wait for its mbarrier"),
    ],
    ids=["free", "full"],
)
def test_the_simulator_misses_neither_wait(removed, fault):
    def edit(ir):
        waits = re.findall(r"(?m)^ .*mbarrier\.try_wait.*\n", ir)
        assert len(waits) in (0, 2)
        return ir.replace(waits[removed], "") if waits else ir

    assert_faults(edit, fault)


def test_the_producer_gives_up_its_registers_and_meets_no_later_barrier():
    def edit(ir):
        if "cp.async.bulk" in ir:
            counts = re.findall(r"call void @llvm.nvvm.setmaxnreg.(\w+)\S*\(i32 (\d+)", ir)
            assert counts == [("dec", "24"), ("inc", "240")]
        return re.sub(r"(aligned.count\(i32 1, i32) 256", r"\1 384", ir)

    chip = "sm_90:streams=3:panel=32:rows=128"
    assert_faults(edit, "threads wait for others that never arrive", chip)


def test_the_weights_are_read_while_the_staging_runs_and_only_the_copies_wait():
    def edit(ir):
        steps = re.findall(r"call void @llvm.nvvm.(griddepcontrol.[a-z]+|cp.async.bulk)", ir)
        if "cp.async.bulk" not in steps:
            assert steps[:2] == ["griddepcontrol.wait", "griddepcontrol.launch"]
            return ir
        return without_calls("nvvm.griddepcontrol.wait")(ir)

    assert_faults(edit, "touches a tensor before")


def without(pattern, count=0):
    """In the kernels that have it."""
    return lambda ir: re.sub(rf"(?m)^ .*{pattern}.*\n", "", ir, count=count)


@pytest.mark.parametrize(
    ("chip", "removed", "fault"),
    [
        ("sm_80", "call void @llvm.nvvm.cp.async.wait", "no wait for the copy"),
        ("sm_80", "call void @llvm.nvvm.cp.async.commit", "no wait for the copy"),
        ("gfx942", "call void @llvm.amdgcn.s.waitcnt", "no wait for the copy"),
        ("gfx950", "call void @llvm.amdgcn.s.barrier", "no wait for the copy|no barrier after"),
    ],
)
def test_the_simulator_misses_no_step_of_a_copy(chip, removed, fault):
    assert_faults(without(removed), fault, f"{chip}:processors=1:splits=1:panel=32")


@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        (without("store atomic"), "no earlier block sets"),
        (without("store i32 0, ptr addrspace.1."), "has not been cleared"),
        (lambda ir: re.sub(r"load atomic i32, .*", "add i32 1, 0", ir), "no wait for its flag"),
    ],
    ids=["publish", "clear", "wait"],
)
def test_the_simulator_misses_no_step_of_a_handover(edit, fault):
    assert_faults(edit, fault, "sm_90:streams=3:panel=32")
