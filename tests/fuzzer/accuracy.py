"""Judges a program of products, and its gradients, against the same in float64."""

import functools

import torch
from fly_torch._frontend.trace import trace
from support.products import BOUNDS
from support.targets import assert_same_bits, runner_for

from fuzzer.compare import Outcome


def _assert_accurate(actual, eager, exact, bound):
    """Row by row, and only where eager itself stays finite."""
    for position, (ours, theirs, wanted) in enumerate(zip(actual, eager, exact, strict=True)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"result {position}"
        ours, theirs, wanted = (each.detach().cpu().double() for each in (ours, theirs, wanted))
        size, error, eagers = (
            each.norm(dim=-1) for each in (wanted, ours - wanted, theirs - wanted)
        )
        wrong = ~(error <= torch.maximum(bound * size, 2 * eagers)) & eagers.isfinite()
        assert not wrong.any(), (
            f"result {position}, rows {wrong.nonzero().tolist()[:4]}: relative errors of "
            f"{(error / size)[wrong][:4]}, and eager's {(eagers / size)[wrong][:4]}"
        )


def _with_gradients(function, args, is_checkpointed):
    """The results and the gradients of x and the bias; and the bytes saved besides the inputs."""
    leaves, saved = [each.requires_grad_() for each in args[:2]], {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    # Under hooks, autograd no longer notices that a saved tensor was changed.
    if is_checkpointed:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            results = function(*args)
    else:
        results = function(*args)
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randn(each.shape, generator=generator).bfloat16().to(each) for each in results]
    gradients = torch.autograd.grad(results, leaves, seeds, materialize_grads=True)
    for each in args:
        saved.pop(each.untyped_storage().data_ptr(), None)
    return [*results, *gradients], sum(saved.values())


def compare_accuracy(program, target, dynamic=False, trains=False):
    outcome, function, launches = Outcome(), program.function(), []

    def run_kernel(call):
        launches.append(call)
        return runner_for(target)(call)

    def compiled(*args):
        results, fallbacks = trace(function, args, run_kernel, dynamic)
        if not any("mm" in each.op or "product" in each.op for each in fallbacks):
            outcome.kernels = len(launches)
        return results

    def evaluate(function, args):
        if trains:
            return _with_gradients(function, args, program.is_checkpointed)
        with torch.no_grad():
            return function(*args), 0

    ours, theirs, wide = (program.arguments(target) for _ in range(3))
    caches = [at for at, each in enumerate(program.inputs) if each.values == "cache"]
    for at in (0, 1, *caches):
        wide[at] = wide[at].double()
    try:
        exact, _ = evaluate(function, wide)
        eager, _ = evaluate(function, theirs)
    except (RuntimeError, NameError, IndexError, TypeError):
        return outcome
    try:
        actual, saved = evaluate(compiled, ours)
        _assert_accurate(actual, eager, exact, BOUNDS[ours[0].dtype])
        for at, (after, expected) in enumerate(zip(ours, theirs, strict=True)):
            if at not in caches:
                assert_same_bits(after, expected)
        assert not saved, f"a checkpoint saved {saved} bytes"
    except Exception as error:
        outcome.failure = f"{type(error).__name__}: {error}"
    return outcome


compare_gradients = functools.partial(compare_accuracy, trains=True)
