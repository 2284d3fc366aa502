"""Which chains are ours and which are Inductor's. benchmarks/ordinary.py times them."""

import fly_torch
import pytest
import torch
import torch.nn.functional as F
from decodes import allocated_bytes
from fly_torch._frontend.trace import run_natively, trace
from support.targets import assert_same_bits, launches_during, needs_gpu, random_bits

N = 256


def nibbles(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def density(positions):
    return torch.exp((positions[:, None] - positions).abs() * -0.125).sum(1)


def masked(x, ids):
    return x.masked_fill(torch.arange(N) >= ids[:, None], -1e4).softmax(-1)


def arguments(function):
    known = {
        "a": random_bits(N, N),
        "x": torch.randn(N, N),
        "h": torch.randn(N, N).bfloat16(),
        "ids": torch.randint(N, (N,)),
        "positions": torch.arange(N, dtype=torch.int32),
    }
    code = function.__code__
    return [known[name] for name in code.co_varnames[: code.co_argcount]]


THEIRS = {
    "an activation of pixels": lambda a: F.gelu(a.float() / 255),
    "pixels from an activation": lambda x: (x.sigmoid() * 255).to(torch.uint8),
    "an op that we lack": lambda a: (a.float() * 3).atan(),
    "a masked softmax": masked,
    "sums of a few bytes": lambda a: a.view(-1, 4).sum(1),
    "an argmax": lambda x: x.argmax(-1) + 1,
    "a transpose": lambda a: (a // 3).t().contiguous().float(),
    "column sums of floats": lambda a, x: (a * x).sum(0),
    "pairs": density,
    "pairs of bits": lambda ids: ((ids[:, None] ^ ids) & 7).sum(1),
    "pairs and an op that we lack": lambda ids: (ids[:, None] - ids).float().atan().sum(1),
}
OURS = {
    "a decode and its activation": lambda a: torch.tanh(nibbles(a) * 0.25),
    "a codebook": lambda a, x: x[0][(a & 15).long()],
    "sums of bytes": lambda a: (a & 15).sum(1),
}
# Inductor gives other values for these, on some device.
PROMISED = {
    "a scalar that wraps": lambda a: (a < 300).t().contiguous(),
    "a count that wraps": lambda a: (a.t().contiguous() + (torch.arange(N) * 3).byte()).float(),
    "roundings": lambda a, h: (a.t().contiguous() * h + h).float(),
    "a shift past the width": lambda a: (a >> (a & 15)).t().contiguous(),
}


@pytest.mark.parametrize("name", THEIRS)
def test_a_chain_is_left_whole(name):
    report = fly_torch.explain(THEIRS[name], *arguments(THEIRS[name]))
    assert not report.kernels
    assert any("chain" in each.reason for each in report.fallbacks)


@pytest.mark.parametrize("name", [*OURS, *PROMISED])
def test_a_chain_is_taken_whole(name):
    function = (OURS | PROMISED)[name]
    report = fly_torch.explain(function, *arguments(function))
    assert (len(report.kernels), report.fallbacks) == (1, [])


def test_a_chain_is_cut_only_where_it_is_small():
    def function(a):
        return density((a[0] >> a[1]).int())

    report = fly_torch.explain(function, *arguments(function))
    assert "exp" in str([each.op for each in report.fallbacks])
    (kernel,) = report.kernels
    assert "arith.shrui" in kernel.mlir and "arith.subi" not in kernel.mlir


def test_strict_keeps_every_integer_op():
    function = THEIRS["a transpose"]
    (a,), compiled = (
        arguments(function),
        torch.compile(function, backend="fly", options={"strict": True}),
    )
    compiled(a)
    result, launches = launches_during(lambda: compiled(a))
    assert_same_bits(result, function(a))
    assert launches == 1


def test_a_small_chain_is_left_if_it_may_grow():
    positions = torch.arange(8, dtype=torch.int32)
    for dynamic in (False, True):
        _, fallbacks = trace(density, [positions], run_natively, dynamic, stands_aside=True)
        assert bool(fallbacks) == dynamic


@pytest.mark.long
def test_pairs_are_never_stored():
    compiled = torch.compile(density, backend="fly", dynamic=True)
    compiled(torch.arange(8, dtype=torch.int32))
    positions = torch.arange(1024, dtype=torch.int32)
    torch.testing.assert_close(compiled(positions), density(positions))
    assert allocated_bytes(lambda: compiled(positions)) == positions.nbytes


@pytest.mark.long
def test_what_inductor_is_left_is_exact():
    def function(a, wide):
        signed = a.to(torch.int8)
        results = a * 3 // 5, (a & 15) - 8 >> 1, signed << 4 >> 4, signed % 5, wide.to(torch.uint8)
        return sum(each.float() for each in results).t().contiguous()

    args = random_bits(N, N + 3), random_bits(N, N + 3, dtype=torch.int32)
    result, launches = launches_during(lambda: torch.compile(function, backend="fly")(*args))
    assert_same_bits(result, function(*args))
    assert not launches


def test_a_lookup_that_is_left_to_inductor_still_raises():
    def function(x, ids, columns):
        return F.embedding(ids, x).softmax(-1).gather(1, columns[:, None]), x[columns - N].exp()

    compiled, good = torch.compile(function, backend="fly"), torch.randint(N, (N,))
    x = torch.randn(N, N)
    assert "aten.embedding.default" in str(fly_torch.explain(function, x, good, good))
    torch.testing.assert_close(compiled(x, good, good), function(x, good, good))
    for wrong in (-1, N):
        bad = good.index_fill(0, torch.tensor(7), wrong)
        for ids in ((bad, good), (good, bad)):
            with pytest.raises(IndexError):
                compiled(x, *ids)


@needs_gpu
def test_a_gpu_shares_the_search_of_a_long_row_among_its_blocks():
    logits = torch.randn(2, 128256, device="cuda").bfloat16()
    logits[0, [70000, 90000]], logits[1, 128255] = 9, torch.nan
    compiled = torch.compile(lambda x: x.argmax(-1), backend="fly")
    compiled(logits)
    result, launches = launches_during(lambda: compiled(logits))
    assert (result.tolist(), launches) == ([70000, 128255], 2)
