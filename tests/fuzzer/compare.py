"""Runs a program through our kernels and through eager, and shrinks one on which they differ."""

import ctypes
import dataclasses
import functools

import torch
from fly_torch import _C
from fly_torch._frontend.rewrite import rewrite_graph
from fly_torch._frontend.trace import divert_kernels
from functorch.compile import aot_function, make_boxed_func
from support.oracle import Oracle
from support.paths import BUILD
from support.targets import assert_same_bits, runner_for
from torch._inductor.decomposition import select_decomp_table


@functools.cache
def _facts_checker():
    library = ctypes.CDLL(str(BUILD / "libfly_facts_checker.so"))
    library.flyCheckFacts.restype = ctypes.c_char_p
    return library


@dataclasses.dataclass
class Outcome:
    """No kernels and no failure means that eager or PyTorch's tracing refused the program."""

    kernels: int = 0
    failure: str = ""


def compare(program, target, dynamic=False, check_facts=True):
    outcome, function = Outcome(), program.function()
    traced = False

    def run_kernel(call):
        outcome.kernels += 1
        if check_facts:
            for kernel in _C.sources_of(call.description, "cpu", call.example()).kernels:
                contradiction = _facts_checker().flyCheckFacts(kernel.text.encode())
                assert not contradiction, contradiction.decode()
        return runner_for(target)(call)

    def compiler(module, _):
        nonlocal traced
        traced = True
        rewrite_graph(module.graph, strict=False)
        divert_kernels(module, run_kernel)
        return make_boxed_func(module.forward)

    # Dynamo adds nothing to a straight-line program, and would take most of the time.
    compiled = aot_function(
        function,
        compiler,
        decompositions=select_decomp_table(),
        keep_inference_input_mutations=True,
        dynamic=dynamic,
    )
    ours, theirs = program.arguments(target), program.arguments(target)
    try:
        with Oracle():
            expected = function(*theirs)
        with torch.no_grad():
            actual = compiled(*ours)
        assert_same_bits((actual, ours), (expected, theirs))
    except Exception as error:
        if traced:
            outcome.failure = f"{type(error).__name__}: {error}"
    return outcome


def _simpler(program):
    names = [line.split(" ", 1)[0] for line in program.lines]
    made = list(dict.fromkeys(names))
    only = program.results[0] if len(program.results) == 1 else None
    for name in made[: made.index(only) if only in made else None]:
        if name.isidentifier() and only in (None, *made):
            yield dataclasses.replace(program, results=(name,))
    if program.is_checkpointed:
        yield dataclasses.replace(program, is_checkpointed=False)
    for position in reversed(range(len(names))):
        lines = program.lines[:position] + program.lines[position + 1 :]
        yield dataclasses.replace(program, lines=lines)
    for position, each in enumerate(program.inputs):
        rank = len(each.shape)
        plain = dataclasses.replace(each, order=tuple(range(rank)), steps=(1,) * rank, offset=0)
        if plain != each:
            inputs = (*program.inputs[:position], plain, *program.inputs[position + 1 :])
            yield dataclasses.replace(program, inputs=inputs)


def shrink(program, fails):
    """Drops results, lines and odd layouts for as long as the program still fails."""
    while smaller := next(filter(fails, _simpler(program)), None):
        program = smaller
    return program


def report(program, judge):
    """Shrinks to a program that fails with the same kind of error."""
    kind = judge(program).failure.partition(":")[0]
    small = shrink(program, lambda each: judge(each).failure.startswith(f"{kind}:"))
    inputs = "".join(f"# v{number}: {each}\n" for number, each in enumerate(small.inputs))
    return f"{inputs}{small.source()}{judge(small).failure[:600]}"
