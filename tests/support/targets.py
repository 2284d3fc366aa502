"""The ways that a test can run our kernels, and the proof that they ran."""

from pathlib import Path

import fly_torch
import pytest
import torch
from fly_torch import _C
from fly_torch._frontend.calls import Call
from fly_torch._frontend.trace import import_kernel, run_natively, trace
from torch.utils._pytree import tree_leaves, tree_map_only

from support import aarch64, hip
from support.simulator import simulate, simulate_phases

# One of each family with matrix instructions of full speed, and an APU.
AMD_CHIPS = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201"]
SENTINEL = 0xA5

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
GPU = pytest.param("cuda", marks=needs_gpu)
DEVICES = ["cpu", GPU]
HIP = pytest.param("hip", marks=hip.needs_device)


def _level(name, flag):
    present = flag in Path("/proc/cpuinfo").read_text().split()
    return pytest.param(name, marks=pytest.mark.skipif(not present, reason=f"no {name} CPU"))


# "cpu" and "cuda" run through the real ops, x86 levels as a `Kernel`, and chips in the simulator.
# "hip" runs on a HIP device, and in the simulator too. AArch64 runs under QEMU.
AVX2 = _level("x86-64-v3", "avx2")
MAIN_TARGETS = ["cpu", "gfx942", "sm_90", GPU]
ALL_TARGETS = [
    *MAIN_TARGETS,
    "gfx1201",
    _level("x86-64", "sse2"),
    AVX2,
    _level("x86-64-v4", "avx512bw"),
]
# Its matrix instructions are simulated.
AMX = _level("x86-64-v4-amx", "avx512_vnni")
# Each has integer dot products of its own.
DOT_LEVELS = [
    *ALL_TARGETS[-2:],
    _level("x86-64-v3-vnni", "avx_vnni"),
    _level("x86-64-v4-vnni", "avx512_vnni"),
    AMX,
    *(pytest.param(f"aarch64-{each}", marks=aarch64.needs_qemu) for each in ("dotprod", "i8mm")),
]


def with_settings(settings, *chips):
    """Those chips on the simulator, and a HIP device."""
    on_device = pytest.param("hip" + settings, marks=hip.needs_device, id="hip")
    return [*(pytest.param(chip + settings, id=chip) for chip in chips), on_device]


def chip_of(target):
    if target == "cuda":
        return _C.device("cuda", 0).target
    return hip.target() + target[3:] if target.startswith("hip") else target


def _assert_agreement(simulated, outputs, mlir):
    """A matrix instruction adds in an order of its own, which may change an output's rounding, and
    in attention that of a key's weight."""
    is_exact = not outputs or not outputs[0].is_floating_point()
    if is_exact or ("fly.contract" not in mlir and "fly.attend" not in mlir):
        return assert_same_bits(simulated, outputs)
    attends = "fly.attend" in mlir
    share = 2**-8 if attends else 2**-20
    tolerance = share * outputs[0].nan_to_num(0).abs().max().item()
    rtol = torch.finfo(outputs[0].dtype).eps
    return torch.testing.assert_close(simulated, outputs, rtol=rtol, atol=tolerance, equal_nan=True)


def runner_for(target, edit=lambda mlir: mlir):
    """`edit` may change a kernel of one launch, unless it runs natively."""
    if target in ("cpu", "cuda"):
        return run_natively

    def run_parts(call, parts):
        buffers = list(call.tensors)
        for description, inputs in parts:
            outputs = run_kernel(Call(description, [buffers[at] for at in inputs], call.numbers))
            buffers += outputs
        return outputs

    def run_kernel(call):
        chip = chip_of(target)
        sources = _C.sources_of(call.description, chip, call.example())
        if sources.parts:
            return run_parts(call, sources.parts)
        outputs = call.allocate_outputs()
        if not sources.kernels:
            return outputs
        for output in outputs:
            output.untyped_storage().fill_(SENTINEL)
        read = len(call.tensors) - call.interface.target_count
        inputs, written = call.tensors[:read], [*call.tensors[read:], *outputs]
        if sources.workspace:
            launch = hip.launch_phases if target.startswith("hip") else simulate_phases
            launch(sources, chip, inputs, written, call.numbers[call.symbol_count :])
            return outputs
        mlir, numbers = import_kernel(call, chip)
        mlir = edit(mlir)
        if target.startswith("hip"):
            simulated = [each.clone() for each in written]
            simulate(mlir, chip, inputs, simulated, numbers)
            hip.launch(mlir, inputs, written, numbers)
            _assert_agreement(simulated, written, mlir)
        elif target.startswith("x86") and not target.endswith("amx"):
            kernel = fly_torch.Kernel(mlir)
            kernel._chip = target
            kernel(*(each.data_ptr() for each in (*call.tensors, *outputs)), *numbers)
        elif target.startswith("aarch64"):
            aarch64.emulate(mlir, target, [*call.tensors, *outputs], numbers)
        else:
            simulate(mlir, target, inputs, written, numbers)
        return outputs

    return run_kernel


def place(values, target):
    """Moves tensors to where the target needs them, with their strides and offsets."""

    def to_gpu(tensor):
        storage = tensor.untyped_storage().cuda()
        layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
        return torch.empty(0, dtype=tensor.dtype, device="cuda").set_(storage, *layout)

    return tree_map_only(torch.Tensor, to_gpu, values) if target == "cuda" else values


def bits_of(tensor):
    """The stored bits, with every NaN made the same."""
    tensor = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
    bits = tensor.view(getattr(torch, f"int{tensor.element_size() * 8}"))
    if not tensor.is_floating_point() or tensor.dtype == torch.float4_e2m1fn_x2:
        return bits
    return bits.masked_fill(tensor.float().isnan(), -1)


def assert_same_bits(actual, expected):
    for position, pair in enumerate(zip(tree_leaves(actual), tree_leaves(expected), strict=True)):
        got, wanted = (each.detach().cpu() for each in pair)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"result {position}"
        wrong = (bits_of(got) != bits_of(wanted)).nonzero()
        if len(wrong):
            first = tuple(wrong[0].tolist())
            raise AssertionError(
                f"result {position}: {len(wrong)} of {got.numel()} differ; at {first}, "
                f"got {got[first]} for {wanted[first]}"
            )


def run(function, *args, target="cpu", kernels=1, dynamic=False):
    """The function's result, computed by `kernels` of our kernels (any number if None) and by
    nothing else."""
    launches = []

    def run_kernel(call):
        launches.append(call)
        return runner_for(target)(call)

    chip = None if target in ("cpu", "cuda") else chip_of(target)
    result, fallbacks = trace(function, place(args, target), run_kernel, dynamic, chip=chip)
    assert not fallbacks, "\n".join(map(str, fallbacks))
    assert len(launches) == kernels if kernels is not None else launches
    return result


def check(function, *args, target="cpu", **options):
    """Asserts that our kernels alone give eager's bits on the same device."""
    assert_same_bits(run(function, *args, target=target, **options), function(*place(args, target)))


def _is_ours(event):
    return event.name.startswith("fly::")


def _calls_ours(event):
    return any(_is_ours(each) or _calls_ours(each) for each in event.cpu_children)


def launches_during(work, op="_run"):
    """What `work` gives, and how often it called those of our ops that have `op` in their names.
    A call that only hands its work on to others of them does not count, and no more calls count
    than the runtime launched kernels."""
    before = _C.launch_count()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        result = work()
    calls = [each for each in profiler.events() if _is_ours(each) and not _calls_ours(each)]
    return result, min(sum(op in each.name for each in calls), _C.launch_count() - before)


def gpu_launches_during(work, alone=True):
    """What `work` gives, and how many of our kernels the GPU itself reports, a graph's included.
    With `alone`, any other kernel is a failure."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        result = work()
        torch.cuda.synchronize()
    kernels = [
        each.name
        for each in profiler.events()
        if each.device_type == torch.autograd.DeviceType.CUDA
        and not each.is_user_annotation
        and not each.name.startswith(("Memcpy", "Memset"))
    ]
    others = [name for name in kernels if not name.startswith("fly_")]
    assert not (alone and others), others
    return result, len(kernels) - len(others)


def random_bits(*shape, dtype=torch.uint8):
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    raw = torch.randint(256, (*shape, dtype.itemsize), dtype=torch.uint8)
    return raw.view(dtype).squeeze(-1).clone()


def call_packed(model, **inputs):
    """The model's output. If it has packed products, our kernels must have run."""
    layers = (each for each in model.modules() if isinstance(each, fly_torch.PackedLinear))
    is_packed, before = any(each.format != "fly.dense" for each in layers), _C.launch_count()
    output = model(**inputs)
    assert not is_packed or _C.launch_count() > before
    return output
