"""What joins the products of a small batch: norms, rotations, writes and residuals."""

import fly_torch
import pytest
import torch
import torch.nn.functional as F
from fly_torch._tools.workloads import WORKLOADS
from support.products import assert_within_bound
from support.targets import (
    DEVICES,
    HIP,
    MAIN_TARGETS,
    assert_same_bits,
    launches_during,
    place,
    run,
)

pytestmark = pytest.mark.sampled
make, decode = WORKLOADS["int4"]
make_other, decode_other = WORKLOADS["mxfp4"]
DEPTH, HEAD, LENGTH = 256, 32, 6
TARGETS = [*MAIN_TARGETS, HIP]


def weights(*rows):
    return [make(each, DEPTH, "cpu") for each in rows]


def linear(x, parts):
    return F.linear(x, decode(*parts).to(x.dtype))


def picking(*shape):
    """With one activation in each row, a product is exact."""
    return F.one_hot(torch.randint(DEPTH, shape), DEPTH).bfloat16() * 4


def rms_norm(x, gain):
    wide = x.float()
    return (1 + gain) * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def layer_norm(x, gain):
    return F.layer_norm(x, x.shape[-1:], gain, gain * 2)


def by_largest(x, gain):
    return x / x.abs().amax(-1, keepdim=True) * gain


def heads(y):
    return y.unflatten(-1, (-1, HEAD)).transpose(1, 2)


def by_halves(y, cos, sin):
    front, back = y.chunk(2, dim=-1)
    return y * cos + torch.cat([-back, front], dim=-1) * sin


def by_neighbours(y, cos, sin):
    return y * cos + torch.stack([-y[..., 1::2], y[..., ::2]], dim=-1).flatten(-2) * sin


def in_part(y, cos, sin):
    turned = by_halves(y[..., :8], cos[..., :8], sin[..., :8])
    return torch.cat([turned, y[..., 8:]], dim=-1)


def attention_inputs(batch, tokens, dtype=torch.bfloat16):
    angles = torch.randn(2, batch, 1, tokens, HEAD).to(dtype).unbind()
    caches = [torch.randn(batch, 2, LENGTH, HEAD).to(dtype) for _ in range(2)]
    positions = torch.tensor([4, -6, 2][:tokens])
    return weights(4 * HEAD, 2 * HEAD, 2 * HEAD), *map(torch.clone, angles), positions, caches


def attention(rotate, norm=lambda y: y):
    def function(x, parts, cos, sin, positions, caches):
        q, k, v = (heads(linear(x, each)) for each in parts)
        caches[0][:, :, positions] = rotate(norm(k), cos, sin)
        caches[1][:, :, positions] = v
        return rotate(norm(q), cos, sin)

    return function


def mark_batch_and_tokens(x, parts, cos, sin, positions, caches):
    marks = [(x, 0, 1), (cos, 0, 2), (sin, 0, 2), (positions, 0), *((each, 0) for each in caches)]
    for tensor, *dims in marks:
        torch._dynamo.mark_dynamic(tensor, dims)


def with_caches(runner, function, *args):
    """The result, and what has become of copies of the caches."""
    caches = [each.clone() for each in args[-1]]
    return runner(lambda *given: (function(*given), *given[-1]), *args[:-1], caches)


def eagerly(function, *args):
    return function(*args)


@pytest.mark.parametrize("target", TARGETS)
def test_products_of_one_input_share_a_launch_whatever_their_formats(target):
    def function(x, a, b, c):
        return linear(x, a), F.linear(x, decode_other(*b)).relu(), linear(x, c)

    x, (a, c), b = picking(2, 3), weights(200, 24), make_other(72, DEPTH, "cpu")
    assert_same_bits(run(function, x, a, b, c, target=target), function(x, a, b, c))


@pytest.mark.parametrize("target", TARGETS)
def test_a_section_that_does_not_tile_shares_the_launch_too(target):
    def function(x, a, codes):
        return linear(x, a), F.linear(x, codes.repeat_interleave(37, 1)[:, :DEPTH].to(x.dtype))

    args = picking(3), *weights(96), torch.randint(9, (40, 7), dtype=torch.int64)
    assert_same_bits(run(function, *args, target=target), function(*args))


def test_products_that_wait_for_each_other_keep_their_launches():
    def function(x, a, b, c):
        return linear(x, a) + linear(linear(x, b), c)[:, :64]

    args = picking(2), *weights(64, DEPTH, 96)
    assert_within_bound(run(function, *args, kernels=None), function(*args).double())


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("norm", "batch"),
    [(rms_norm, 1), (rms_norm, 3), (rms_norm, 9), (layer_norm, 2), (by_largest, 4)],
)
def test_a_norm_is_the_prologue_of_gate_times_up(norm, batch, target):
    def function(x, gain, a, b):
        x = norm(x, gain)
        return F.silu(linear(x, a)) * linear(x, b)

    # Each row has a size of its own, so that none gets by with another's statistics.
    x = ((torch.randn(1, batch, DEPTH) + 1) * 3.0 ** torch.arange(batch)[:, None]).bfloat16()
    args = x, torch.randn(DEPTH).bfloat16() / 4, *weights(40, 40)
    assert_within_bound(run(function, *args, target=target), function(*args).double())


@pytest.mark.parametrize("target", TARGETS)
def test_the_terms_past_the_last_tile_are_normalised_too(target):
    def function(x, gain, codes):
        return F.linear(rms_norm(x, gain), codes.float())

    args = torch.randn(2, 300) * torch.tensor([[1], [50]]), torch.randn(300)
    codes = torch.randint(-99, 99, (24, 300), dtype=torch.int8)
    exact = function(*args, codes).double()
    assert_within_bound(run(function, *args, codes, target=target), exact)


@pytest.mark.parametrize(("batch", "launches"), [(4, 1), (5, 2)])
def test_a_gpu_normalises_a_larger_batch_once(batch, launches):
    args = torch.randn(batch, DEPTH).bfloat16(), torch.randn(DEPTH).bfloat16(), *weights(64)
    report = fly_torch.explain(lambda x, g, a: linear(rms_norm(x, g), a), *args, target="gfx942")
    assert not report.fallbacks
    assert ["fly.reduce" in each.mlir for each in report.kernels] == [True, False][:launches]


def test_a_norm_of_groups_is_no_prologue():
    def function(x, a):
        return linear(rms_norm(x.unflatten(-1, (-1, 64)), 0).flatten(-2), a)

    (kernel,) = fly_torch.explain(function, picking(2), *weights(64)).kernels
    assert "fly.reduce" not in kernel.mlir


@pytest.mark.parametrize("target", TARGETS)
def test_a_residual_joins_the_epilogue(target):
    def function(x, y, stream, a, b):
        return stream + linear(x, a) + linear(y, b)

    args = picking(2, 3), picking(2, 3), torch.randn(2, 3, 72).bfloat16(), *weights(72, 72)
    assert_same_bits(run(function, *args, target=target, kernels=2), function(*args))


@pytest.mark.parametrize("target", TARGETS)
def test_the_halves_of_one_product_meet_in_its_epilogue(target):
    def function(x, a):
        gate, up = linear(x, a).chunk(2, dim=-1)
        return gate.relu() * up

    args = picking(3), *weights(80)
    assert_same_bits(run(function, *args, target=target), function(*args))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("rotate", "batch", "tokens", "dynamic", "kernels"),
    [
        (by_halves, 1, 1, False, 1),
        (by_halves, 2, 3, True, 1),
        (by_neighbours, 2, 1, False, 1),
        (in_part, 2, 2, False, 2),
    ],
)
def test_rotations_and_cache_writes(rotate, batch, tokens, dynamic, kernels, target):
    def ours(function, *args):
        if dynamic:
            mark_batch_and_tokens(*args)
        return run(function, *args, target=target, kernels=kernels)

    args = attention(rotate), picking(batch, tokens), *attention_inputs(batch, tokens)
    assert_same_bits(with_caches(ours, *args), with_caches(eagerly, *args))


@pytest.mark.parametrize("target", TARGETS)
def test_norms_of_heads_are_one_more_launch(target):
    def ours(*args):
        return run(*args, target=target, kernels=2)

    function = attention(by_halves, lambda y: rms_norm(y, 0.5))
    args = function, torch.randn(2, 2, DEPTH).bfloat16(), *attention_inputs(2, 2)
    for actual, exact in zip(with_caches(ours, *args), with_caches(eagerly, *args), strict=True):
        assert_within_bound(actual, exact.double())


@pytest.mark.parametrize("device", DEVICES)
def test_inductor_writes_the_caches_in_place_at_any_batch(device):
    function = attention(by_halves)
    compiled = torch.compile(function, backend="fly")
    parts = weights(4 * HEAD, 2 * HEAD, 2 * HEAD)
    # The last is too large for a fused product.
    for batch in (2, 3, 300):
        rest = attention_inputs(batch, 2, torch.float32)[1:]
        args = place((picking(batch, 2).float(), parts, *rest), device)
        mark_batch_and_tokens(*args)
        expected = with_caches(eagerly, function, *args)
        result, launches = launches_during(lambda args=args: compiled(*args), op="_update")
        assert launches == 1
        for actual, exact in zip((result, *args[-1]), expected, strict=True):
            assert_within_bound(actual, exact.double(), torch.bfloat16)

    with torch.profiler.profile(profile_memory=True) as profiler:
        compiled(*args)
    assert not [each for each in profiler.events() if each.name in ("aten::clone", "aten::copy_")]


def test_a_position_past_the_cache_is_an_error_and_writes_nothing():
    parts, cos, sin, _, caches = attention_inputs(1, 1)
    before = [each.clone() for each in caches]
    compiled = torch.compile(attention(by_halves), backend="fly")
    with pytest.raises((IndexError, RuntimeError), match="out of range"):
        compiled(picking(1, 1), parts, cos, sin, torch.tensor([LENGTH]), caches)
    assert_same_bits(caches, before)


def test_a_cache_that_is_read_as_it_was_is_left_to_inductor():
    def function(x, a, position, cache):
        before = cache * 2
        cache[position] = linear(x, a)
        return before

    args = picking(1), *weights(64), torch.tensor([1]), torch.randn(3, 64).bfloat16()
    report = fly_torch.explain(function, *args)
    assert "in place" in next(each.reason for each in report.fallbacks if "index_put" in each.op)


@pytest.mark.parametrize(("batch", "is_ours"), [(1, True), (64, False)])
def test_a_dense_product_beside_a_packed_one_is_ours_at_a_small_batch(batch, is_ours):
    def function(x, dense, parts):
        return torch.ops.fly.linear(F.linear(F.rms_norm(x, [128]), dense), parts, "int4")

    x, dense = torch.randn(batch, 128).bfloat16(), torch.randn(64, 128).bfloat16()
    parts = torch.ops.fly.quantize(torch.randn(32, 64).bfloat16(), "int4")
    report = fly_torch.explain(function, x, dense, parts)
    assert (len(report.kernels), not report.fallbacks) == (1 + is_ours, is_ours)
    actual, expected = (
        each(x, dense, parts).float() for each in (torch.compile(function, backend="fly"), function)
    )
    assert (actual - expected).norm() < 2**-7 * expected.norm()
