"""Repacks that are derived from a decode lose no bit, and change no weight."""

import itertools
import os
import random

import fly_torch
import pytest
import torch
from fly_torch._nn.repacking import reasons_for
from fly_torch._repack import repacked
from fly_torch._tools.workloads import E2M1
from support.formats import BUILT_IN, random_parts
from support.layouts import LAYOUTS, by_group, fields, scales
from support.planes import planes
from support.products import assert_within_bound
from support.targets import GPU, assert_same_bits, random_bits, run

pytestmark = pytest.mark.sampled
N, K = 128, 512
_serials = itertools.count()


def layer_of(decode, *parts):
    fly_torch.register_format(name := f"derivation{next(_serials)}", decode)
    return fly_torch.PackedLinear(parts, name)


def why_it_stays(layer):
    assert fly_torch.repack_(layer)._repacked is None
    (reason,) = reasons_for({layer.parts[0].data_ptr()})
    return reason


def assert_lossless(layer):
    parts, weight = [each.clone() for each in layer.parts], layer.weight
    new = fly_torch.repack_(layer)._repacked
    assert new, why_it_stays(layer)
    assert sum(each.nbytes for each in new.parts) <= 1.1 * sum(each.nbytes for each in parts)
    assert_same_bits(layer.weight, weight)
    for got, wanted in zip(layer.parts, parts, strict=True):
        assert got.dtype == wanted.dtype and got.shape == wanted.shape
        assert torch.equal(got.flatten().view(torch.uint8), wanted.flatten().view(torch.uint8))


@pytest.fixture(params=["cpu", "cuda"])
def laid_out_for(request, monkeypatch):
    monkeypatch.setitem(repacked.TASTES, "cpu", repacked.TASTES[request.param])


def random_format(seed):
    """Blocks that hold a scale, perhaps fields for smaller groups, and planes of codes."""
    draw = random.Random(seed).choice
    widths = draw([(4,), (4, 1), (4, 2), (2, 1), (2,), (1, 1, 1), (8,), (1, 4)])
    weights, container = draw([64, 128, 256]), draw([torch.uint8, torch.int16, torch.int32])
    sizes = [weights * bits // 8 for bits in widths]
    runs = [min(size, draw([1, 4, 8, 32])) for size in sizes]
    group, transposed, flipped = draw([0, 16, 32]), draw([False, False, True]), draw([False, True])
    small = weights // group if group else 0
    pieces = [2, *[small] * bool(group), *sizes]
    order = random.Random(seed).sample(range(len(pieces)), len(pieces))
    padding = -sum(pieces) * (K // weights) % container.itemsize
    kind = draw(["centred", "signed", "table", "sign and magnitude", "joined late"])

    def decode(packed, table):
        rows = (packed.t() if transposed else packed).contiguous().view(torch.uint8)
        stored = rows.unflatten(1, (K // weights, -1)).split([pieces[at] for at in order], -1)
        scale, *others = (stored[order.index(at)] for at in range(len(pieces)))
        factors = others.pop(0) if group else None
        split = [planes(*each) for each in zip(others, widths, runs, strict=True)]
        starts, total = [sum(widths[:at]) for at in range(len(widths))], sum(widths)
        codes = sum(plane.int() * 2**start for plane, start in zip(split, starts, strict=True))
        values = {
            "centred": lambda: codes - 2 ** (total - 1),
            "signed": lambda: codes << 32 - total >> 32 - total,
            "table": lambda: table[codes],
            "sign and magnitude": lambda: (
                torch.where(codes >> total - 1 > 0, -1, 1) * table[codes % 2 ** (total - 1)]
            ),
            "joined late": lambda: sum(it.float() * (at + 0.5) for at, it in enumerate(split)),
        }[kind]().float()
        values = values.flip(-1) if flipped else values
        if group:
            grouped = values.unflatten(-1, (-1, group)) * (factors & 15)[..., None]
            values = (grouped - (factors >> 4)[..., None]).flatten(-2)
        return (values * scale.contiguous().view(torch.float16)).flatten(1)

    packed = random_bits(N, K // weights * sum(pieces))
    packed = packed if padding else packed.view(container)
    return decode, packed.t().contiguous() if transposed else packed, torch.randn(256)


@pytest.mark.parametrize("seed", range(int(os.environ.get("FLY_TORCH_LAYOUTS", "8"))))
def test_a_random_format(seed, monkeypatch):
    monkeypatch.setitem(repacked.TASTES, "cpu", repacked.TASTES[["cpu", "cuda"][seed % 2]])
    decode, *parts = random_format(seed)
    layer = layer_of(decode, *parts)
    assert_same_bits(layer.weight, decode(*parts))
    assert_lossless(layer)


SOME = ["gguf_q4_k", "gguf_q6_k", "gptq_int3", "awq", "bitnet"]


@pytest.mark.parametrize("format", SOME)
def test_a_built_in_format(format, laid_out_for):
    assert_lossless(fly_torch.PackedLinear(random_parts(format, N, K), format))


@pytest.mark.long
@pytest.mark.parametrize("format", sorted(set(BUILT_IN) - set(SOME)))
def test_any_other_is_repacked_or_says_why_not(format):
    layer = fly_torch.PackedLinear(random_parts(format, N, K), format, None, (N, K))
    if fly_torch.repack_(layer)._repacked:
        layer._restore()
        assert_lossless(fly_torch.PackedLinear(random_parts(format, N, K), format, None, (N, K)))
    else:
        assert "derived" not in why_it_stays(layer) and "compiler" not in why_it_stays(layer)


@pytest.mark.parametrize("name", ["awq", "three_bits", "bit_planes", "row_pairs"])
def test_a_users_layout(name):
    make, decode = LAYOUTS[name]
    assert_lossless(layer_of(decode, *make(N, K, "cpu")))


def table_into_slices(blocks):
    table, weight = torch.tensor(E2M1), torch.empty(*blocks.shape[:2], 32)
    weight[..., 0::2] = table[(blocks[..., 1:] & 15).long()]
    weight[..., 1::2] = table[(blocks[..., 1:] >> 4).long()]
    return torch.ldexp(weight, blocks[..., :1].int() - 127).flatten(1)


def scaled_before_joining(blocks):
    scale, codes = blocks[..., :1].float(), blocks[..., 1:].view(torch.int8)
    return torch.cat([(codes << 4 >> 4) * scale, (codes >> 4) * scale], -1).flatten(1)


def shuffled(blocks):
    codes = fields(blocks[..., 1:], 4).unflatten(-1, (-1, 8))[..., [0, 4, 1, 5, 2, 6, 3, 7]]
    return (codes.flatten(-2) * blocks[..., :1].float()).flatten(1)


@pytest.mark.parametrize("decode", [table_into_slices, scaled_before_joining, shuffled])
def test_other_ways_to_write_a_decode(decode):
    assert_lossless(layer_of(decode, random_bits(N, K // 32, 17)))


def test_groups_of_an_odd_size():
    def decode(blocks):
        codes = fields(blocks[..., 1:], 4).flatten(1)
        return codes * by_group(blocks[..., 0].float(), codes.shape[1])

    assert_lossless(layer_of(decode, random_bits(N, 10, 25)))


def act_order(g_idx):
    make, decode = LAYOUTS["act_order"]
    return layer_of(decode, *make(2 * N, K, "cpu")[:3], g_idx.int())


def test_columns_are_sorted_by_their_groups():
    layer = act_order(torch.randperm(K) // 64)
    x = torch.randn(3, K).half()
    exact = x.double() @ layer.weight.double().t()
    assert_lossless(layer)
    assert fly_torch.repack_(layer)._repacked.order is not None
    assert_within_bound(layer(x), exact)
    assert fly_torch.repack_(act_order(torch.arange(K) // 64))._repacked.order is None


@pytest.mark.parametrize("target", ["cpu", "sm_90", "gfx942", GPU])
@pytest.mark.parametrize("format", ["gguf_q4_k", "gguf_q6_k", "gguf_q5_0"])
def test_a_product_reads_the_new_layout(format, target, monkeypatch):
    monkeypatch.setitem(
        repacked.TASTES, "cpu", repacked.TASTES["cpu" if target == "cpu" else "cuda"]
    )
    layer = fly_torch.PackedLinear(random_parts(format, N, K, tame=True), format)
    x = torch.randn(5, K).bfloat16()
    exact = x.double() @ layer.weight.double().t()
    parts, name, _ = fly_torch.repack_(layer)._operand()
    assert name != format
    actual = run(lambda x, parts: torch.ops.fly.linear(x, parts, name), x, parts, target=target)
    assert_within_bound(actual, exact)


def unread_bits(blocks):
    return (fields(blocks[..., 1:], 4) * (blocks[..., :1] & 127).float()).flatten(1)


def small_groups(blocks):
    return (
        planes(blocks[..., 3:], 1, 1) * fields(blocks[..., :3], 4).repeat_interleave(4, -1).float()
    ).flatten(1)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: fly_torch.PackedLinear(random_parts("mxfp4", N, K), "mxfp4"), "already"),
        (lambda: layer_of(LAYOUTS["trits"].decode, random_bits(N, 64), scales(N, 1)), "no codes"),
        (lambda: act_order(torch.randint(8, (K,))), "not equally large"),
        (lambda: layer_of(unread_bits, random_bits(N, 16, 17)), "does not read"),
        (lambda: layer_of(small_groups, random_bits(N, 16, 6)), "grow by 50%"),
    ],
)
def test_a_layer_that_stays_says_why(make, reason):
    layer = make()
    assert reason in why_it_stays(layer)


def test_a_wrong_derivation_is_not_used(monkeypatch):
    monkeypatch.setattr(repacked.Recipe, "decode", lambda self, *parts: torch.zeros(N, K))
    decode = lambda blocks: shuffled(blocks) * 3  # noqa: E731
    assert "other weights" in why_it_stays(layer_of(decode, random_bits(N, K // 32, 17)))


def test_a_later_process_traces_nothing_again_and_misreads_no_record(tmp_path, monkeypatch):
    def in_a_new_process():
        repacked.recipe_for.cache_clear()
        assert_lossless(fly_torch.PackedLinear(random_parts("gguf_q8_0", N, K), "gguf_q8_0"))

    monkeypatch.setenv("FLY_TORCH_CACHE", str(tmp_path))
    in_a_new_process()
    with monkeypatch.context() as patch:
        patch.setattr(repacked, "record_body", lambda *_: pytest.fail("traced again"))
        in_a_new_process()
    first, *others = tmp_path.glob("*.repack")
    for each in others:
        each.write_text(first.read_text())
    first.write_text(first.read_text().replace(str(N), str(N // 2)))
    in_a_new_process()


@pytest.mark.parametrize("format", ["gguf_q4_k", "gguf_q6_k"])
def test_a_weight_of_one_block_and_one_of_none(format):
    assert_lossless(fly_torch.PackedLinear(random_parts(format, 1, 256), format))
    assert "no weights" in why_it_stays(
        fly_torch.PackedLinear(random_parts(format, 0, 256), format)
    )
