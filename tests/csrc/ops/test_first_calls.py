"""A direct op's first call traces its format on the calling thread, whatever state that is in."""

import contextlib
import itertools
import signal
import threading

import fly_torch
import pytest
import torch
from support.kernels import run_python
from support.targets import DEVICES, random_bits
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

ops = torch.ops.fly
_numbers = itertools.count()


def new_format(while_traced=lambda: None):
    """One that no call has planned for."""

    def decode(codes):
        while_traced()
        return codes.to(torch.float32) * torch.ones(codes.shape[-1])

    name = f"first_call_{next(_numbers)}"
    fly_torch.register_format(name, decode)
    return name


def operands():
    """Their product is exact."""
    return torch.randint(-4, 5, (2, 32)).float(), random_bits(8, 32)


def refuse(*_, **__):
    raise AssertionError("the caller's hook saw the planner")


class OnlyOurs:
    def watch(self, func, types, args=(), kwargs=None):
        assert str(func).startswith("fly."), func
        return func(*args, **kwargs or {})


class DispatchWatch(OnlyOurs, TorchDispatchMode):
    __torch_dispatch__ = OnlyOurs.watch


class FunctionWatch(OnlyOurs, TorchFunctionMode):
    __torch_function__ = OnlyOurs.watch


@contextlib.contextmanager
def suspended_function_mode():
    with FunctionWatch(), torch._C.DisableTorchFunction():
        yield


STATES = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "default_device": lambda: torch.device("meta"),
    "dispatch_mode": DispatchWatch,
    "dual_level": forward_ad.dual_level,
    "function_mode": FunctionWatch,
    "inference_mode": torch.inference_mode,
    "no_dispatch": torch._C._DisableTorchDispatch,
    "no_torch_function": suspended_function_mode,
    "saved_tensor_hooks": lambda: torch.autograd.graph.saved_tensors_hooks(refuse, refuse),
}


def thread_state():
    return (
        str(torch._C._dispatch_tls_local_include_set()),
        str(torch._C._dispatch_tls_local_exclude_set()),
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        torch._C._is_torch_function_enabled(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
    )


@pytest.mark.parametrize("state", STATES)
def test_the_callers_state_neither_matters_nor_changes(state):
    threads, (x, codes) = set(), operands()
    format = new_format(lambda: threads.add(threading.get_ident()))
    with STATES[state]():
        before = thread_state()
        result = ops.linear(x, [codes], format)
        assert thread_state() == before
    assert torch.equal(result, x @ codes.float().T)
    assert threads == {threading.get_ident()}


def _between_graphs(function):
    """Dynamo is watching for frames, but runs this one as it is."""
    return torch.compile(torch._dynamo.decorators.skip(function), backend=refuse)


@pytest.mark.parametrize(
    "transform",
    [
        torch.vmap,
        torch.func.jacrev,
        torch.func.jacfwd,
        torch.func.functionalize,
        lambda f: lambda x: torch.fx.experimental.proxy_tensor.make_fx(f)(x)(x),
    ],
    ids=["vmap", "jacrev", "jacfwd", "functionalize", "make_fx"],
)
def test_inside_a_transform(transform):
    format, (x, codes) = new_format(), operands()
    actual = transform(lambda x: ops.linear(x, [codes], format))(x)
    assert torch.equal(actual, transform(lambda x: x @ codes.float().T)(x))


def test_dynamo_does_not_compile_the_planner():
    format, codes = new_format(), random_bits(8, 32)
    dequantize = ops.dequantize.default._op
    result = _between_graphs(lambda: dequantize([codes], format, torch.float32))()
    assert torch.equal(result, codes.float())


def test_a_profile_shows_the_call_and_not_its_planning():
    format, codes = new_format(), random_bits(8, 32)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        ops.dequantize([codes], format, torch.float32).neg()
    names = {event.name for event in profiler.events()}
    assert {"fly::dequantize", "aten::neg"} <= names and "aten::mul" not in names


def test_the_thread_that_planned_first_may_end():
    run_python("""
        import threading, fly_torch, torch
        packed = torch.tensor([0x21], dtype=torch.uint8)
        for bits in (4, 2):
            thread = threading.Thread(target=torch.ops.fly.unpack, args=(packed, bits))
            thread.start()
            thread.join()
        assert fly_torch._C.launch_count() == 2
        x = torch.ones(3, requires_grad=True)
        (x * 2).sum().backward()
        assert torch.ops.fly.unpack(packed, 1).tolist() == [1, 0, 0, 0, 0, 1, 0, 0]
    """)


@pytest.fixture
def _default_ctrl_c():
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


@pytest.mark.usefixtures("_default_ctrl_c")
@pytest.mark.parametrize("when", ["checked", "traced", "backward"])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_ctrl_c_arrives_as_itself(when, mode):
    calls, (x, codes) = itertools.count(), operands()
    moment = ["checked", "traced", "backward"].index(when)
    format = new_format(lambda: next(calls) == moment and signal.raise_signal(signal.SIGINT))
    x.requires_grad_()
    if when == "backward":
        loss = ops.linear(x, [codes], format).sum()
    before = thread_state()
    with pytest.raises(KeyboardInterrupt), mode():
        loss.backward() if when == "backward" else ops.linear(x, [codes], format)
    assert thread_state() == before
    ops.linear(x, [codes], format).sum().backward()
    assert torch.equal(x.grad, codes.float().sum(0).expand(2, -1))


def test_ctrl_c_while_importing_or_compiling(tmp_path):
    """The kernel's cache entry becomes a pipe, which holds its compile up."""
    source = """
        import os, pathlib, signal, sys, threading, fly_torch, pytest, torch
        signal.signal(signal.SIGINT, signal.default_int_handler)
        unpack = lambda: torch.ops.fly.unpack(torch.tensor([0x21], dtype=torch.uint8), 4)
        def press_while_importing(event, args):
            if event == "import" and args[0] == "torch._inductor.decomposition":
                signal.raise_signal(signal.SIGINT)
        def press_while_compiling(entry):
            with entry.open("wb"):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        sys.addaudithook(press_while_importing)
        with pytest.raises(KeyboardInterrupt):
            unpack()
        if (child := os.fork()) == 0:
            os._exit(unpack().tolist() != [1, 2])
        assert os.waitpid(child, 0)[1] == 0
        (entry,) = pathlib.Path(fly_torch._C.cache_folder()).iterdir()
        entry.unlink()
        os.mkfifo(entry)
        threading.Thread(target=press_while_compiling, args=[entry]).start()
        with pytest.raises(KeyboardInterrupt):
            unpack().tolist()
        assert unpack().tolist() == [1, 2]
    """
    run_python(source, FLY_TORCH_CACHE=str(tmp_path))


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("error", [KeyError, SystemExit, ZeroDivisionError])
def test_a_formats_own_exception_arrives(error, trains):
    def fail():
        raise error("from the format")

    x, codes = operands()
    with pytest.raises(error, match="from the format"):
        ops.linear(x.requires_grad_(trains), [codes], new_format(fail))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("trains", [False, True])
def test_out_of_memory_raises_what_eager_raises(trains, device):
    codes = torch.zeros(1, 32, dtype=torch.uint8, device=device).expand(1 << 14, 32)
    x = torch.zeros(1, 32, device=device, requires_grad=trains).expand(1 << 34, 32)
    with pytest.raises(RuntimeError) as eagers:
        torch.empty(1 << 34, 1 << 14, device=device)
    with pytest.raises(RuntimeError) as ours:
        ops.linear(x, [codes], new_format())
    assert ours.type is eagers.type
    assert str(ours.value).split("allocate")[0] == str(eagers.value).split("allocate")[0]
