"""The ways in which users write attention over a packed cache, each as one kernel of ours."""

import math

import fly_torch
import pytest
import torch
import torch.nn.functional as F
from support.products import assert_within_bound
from support.targets import GPU, HIP, run

pytestmark = pytest.mark.sampled
TARGETS = ["cpu", "sm_90", "gfx942", "gfx1201", GPU, HIP]
BATCH, GROUPS, DEPTH, PAGE = 2, 2, 64, 16


def cached(packed, scales):
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
    return (codes.to(torch.int8) - 8).to(scales.dtype) * scales


def cache(*shape, by_channel=False):
    scales = (*shape[:-1], 1, DEPTH) if by_channel else (*shape, 1)
    packed = torch.randint(256, (*shape, DEPTH // 2), dtype=torch.uint8)
    return packed, (torch.rand(scales) / 4 + 0.1).bfloat16()


def queries(heads=3 * GROUPS, tokens=1):
    return torch.randn(BATCH, heads, tokens, DEPTH).bfloat16()


def repeated(x):
    return x[:, :, None].expand(-1, -1, 3, -1, -1).reshape(BATCH, -1, *x.shape[2:])


def positions(k):
    return torch.arange(k.shape[2], device=k.device)


def check(function, q, k, v, *others, target, decode=cached):
    """Against the same function in float64, on the keys and values as they decode."""

    def packed(q, k, v, *others):
        return function(q, decode(*k), decode(*v), *others)

    actual = run(packed, q, k, v, *others, target=target)
    wide = [
        it.double() if it.is_floating_point() else it for it in (q, decode(*k), decode(*v), *others)
    ]
    exact = function(*wide)
    assert actual.cpu().isnan().equal(exact.isnan())
    assert_within_bound(actual.nan_to_num(), exact.nan_to_num())
    return actual


def plainly(q, k, v, _lengths):
    return torch.softmax(q @ repeated(k).mT * q.shape[-1] ** -0.5, -1) @ repeated(v)


def with_lengths(q, k, v, lengths):
    scores = torch.matmul(q, k.repeat_interleave(3, 1).transpose(-2, -1)) / math.sqrt(DEPTH)
    scores = scores.masked_fill(positions(k) >= lengths[:, None, None, None], -math.inf)
    return scores.float().softmax(dim=3).type_as(v) @ v.repeat_interleave(3, dim=1)


def with_a_finite_fill(q, k, v, lengths):
    scores = torch.where(positions(k) < lengths.view(-1, 1, 1, 1), q @ repeated(k).mT, -1e4)
    weights = F.dropout(F.softmax(0.125 * scores, dim=-1), 0.5, training=False)
    return weights.matmul(repeated(v))


def with_a_window_and_slopes(q, k, v, lengths):
    ages = lengths.view(-1, 1, 1, 1) - positions(k)
    slopes = torch.arange(q.shape[1], device=q.device).view(-1, 1, 1) / 16
    scores = (q @ repeated(k).mT).div(8) + (-slopes * ages).to(q.dtype)
    return scores.masked_fill((ages <= 0) | (ages > 20), -1e9).softmax(-1) @ repeated(v)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("keys", "tokens"), [(70, 1), (2100, 2)])
@pytest.mark.parametrize(
    "function", [plainly, with_lengths, with_a_finite_fill, with_a_window_and_slopes]
)
def test_by_hand_with_a_row_that_is_wholly_masked(function, keys, tokens, target):
    k, v = cache(BATCH, GROUPS, keys), cache(BATCH, GROUPS, keys)
    result = check(
        function, queries(tokens=tokens), k, v, torch.tensor([keys - 9, 0]), target=target
    )
    assert result[1].isnan().all() == (function is with_lengths)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("keys", [70, 2100])
def test_sinks(keys, target):
    def function(q, k, v, mask, sinks):
        scores = q @ repeated(k).transpose(2, 3) * 0.125 + mask
        both = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(BATCH, -1, 1, 1)], dim=-1)
        both = both - both.max(dim=-1, keepdim=True).values
        return F.softmax(both, dim=-1, dtype=both.dtype)[..., :-1].to(v.dtype) @ repeated(v)

    mask = torch.zeros(BATCH, 1, 1, keys).bfloat16()
    mask[0, ..., 5:], mask[1] = torch.finfo(mask.dtype).min, -math.inf
    sinks = torch.tensor([-math.inf, -1, 0, 2, 4, 300]).bfloat16()
    k, v = cache(BATCH, GROUPS, keys), cache(BATCH, GROUPS, keys)
    check(function, queries(), k, v, mask, sinks, target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_causal_order_and_scales_by_channel(target):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    k, v = cache(BATCH, GROUPS, 70, by_channel=True), cache(BATCH, GROUPS, 70, by_channel=True)
    check(function, queries(tokens=5), k, v, target=target)


def paged(packed, scales, table):
    return cached(packed[table], scales[table]).transpose(1, 2).flatten(2, 3)


def paged_plainly(pages, table):
    return pages[table].transpose(1, 2).flatten(2, 3)


def up_to(q, k, v, lengths):
    mask = positions(k) < lengths.view(-1, 1, 1, 1)
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("decode", [paged, paged_plainly])
def test_a_block_table(decode, target):
    table = torch.randperm(20, dtype=torch.int32)[:10].view(BATCH, 5)
    k, v = cache(20, GROUPS, PAGE), cache(20, GROUPS, PAGE)
    k, v = ((*(each if decode is paged else [cached(*each)]), table) for each in (k, v))
    result = check(up_to, queries(), k, v, torch.tensor([67, 0]), target=target, decode=decode)
    assert not result[1].any()


@pytest.mark.parametrize("target", ["cpu", "sm_90", "gfx942"])
def test_a_block_out_of_range_is_a_fault(target):
    pages = *cache(20, GROUPS, PAGE), torch.tensor([[0, 1, 2, 3], [4, 20, 6, 7]])
    with pytest.raises((IndexError, RuntimeError), match=r"out of range|trapped"):
        run(
            lambda q, k, n: up_to(q, paged(*k), paged(*k), n),
            queries(),
            pages,
            torch.tensor([9, 9]),
            target=target,
        )


def returns_the_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def over_the_queries(q, k, v):
    return (q @ k.mT).softmax(-2) @ v


def writes_meanwhile(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    k.zero_()
    return weights @ v


def drops_some(q, k, v):
    return F.dropout((q @ k.mT).softmax(-1), 0.5) @ v


def capped(q, k, v):
    return (q @ k.mT).tanh().softmax(-1) @ v


@pytest.mark.parametrize(
    "function", [returns_the_weights, over_the_queries, writes_meanwhile, drops_some, capped]
)
def test_what_only_looks_like_it_is_left_as_written(function):
    k, v = (cached(*cache(BATCH, GROUPS, 70)) for _ in range(2))
    report = fly_torch.explain(function, queries(GROUPS, 2), k, v, target="sm_90")
    assert not any("fly.attend" in each.mlir for each in report.kernels)
