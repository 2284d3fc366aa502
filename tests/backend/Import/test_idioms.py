"""The ways that people write decoders. Each must be one kernel."""

import pytest
import torch
import torch.nn.functional as F
from support.targets import MAIN_TARGETS, check, random_bits

pytestmark = pytest.mark.sampled
CODE_BOOK = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]
IDIOMS = {}


def idiom(function):
    """Takes bytes [6, 48], float scales [6, 1] and a run-time table [16]."""
    IDIOMS[function.__name__] = function
    return function


def nibbles(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(1)


def constant(values, like, dtype=None):
    return torch.tensor(values, dtype=dtype, device=like.device)


@idiom
def widening_view_of_a_slice(packed, scale, table):
    return packed[::2, 8:40].view(torch.int32) >> 3


@idiom
def narrowing_view(packed, scale, table):
    return (packed.view(torch.int32)[:, 1::3] + 1).view(torch.int8) * scale


@idiom
def uneven_split_and_cat(packed, scale, table):
    head, middle, tail = packed.split([2, 13, 33], dim=1)
    return torch.cat([tail >> 4, middle & 7, tail & 15], 1) * head.view(torch.float16)


@idiom
def writes_into_zeros(packed, scale, table):
    out = torch.zeros(6, 192, dtype=torch.int8, device=packed.device)
    for plane in range(4):
        out[:, plane::4] = (packed >> 2 * plane) & 3
    return (out - 1) * scale


@idiom
def writes_that_leave_gaps(packed, scale, table):
    out = torch.zeros(6, 150, device=packed.device)
    out[:, 2:146:3] = packed * scale
    out[1] = 7
    return out


@idiom
def writes_through_views_of_views(packed, scale, table):
    out = torch.empty(6, 96, dtype=torch.bfloat16, device=packed.device)
    pairs = out.view(6, 3, 2, 16).permute(0, 1, 3, 2)
    pairs[..., 0] = (packed & 15).view(6, 3, 16)
    pairs[..., 1][:4] = (packed >> 4).view(6, 3, 16)[:4]
    pairs[4:, :, :, 1] = -1
    return out


@idiom
def masked_writes(packed, scale, table):
    codes = nibbles(packed)
    out = codes.float() * scale
    out[codes == 0] = -0.0
    out[codes > 13] = float("inf")
    out[packed[:, 0] > 200] = table[:1]
    return out.masked_fill(codes == 7, 0.1)


@idiom
def shifts_by_a_constant_tensor(packed, scale, table):
    return (packed[..., None] >> constant([6, 4, 2, 0], packed, torch.uint8)) & 3


@idiom
def shifts_by_a_run_time_tensor(packed, scale, table):
    return packed[:, 4:, None] >> (packed[:, None, :4] & 15)


@idiom
def constant_table_by_index(packed, scale, table):
    return constant(CODE_BOOK, packed)[nibbles(packed).long()] * scale


@idiom
def table_by_gather(packed, scale, table):
    return (table * scale).gather(1, nibbles(packed).long())


@idiom
def table_by_index_select(packed, scale, table):
    return table.index_select(0, nibbles(packed).flatten().int()).half()


@idiom
def table_of_pairs_by_embedding(packed, scale, table):
    book = constant([[CODE_BOOK[code & 15], CODE_BOOK[code >> 4]] for code in range(256)], packed)
    return F.embedding(packed.long(), book).flatten(1) * scale


@idiom
def table_by_negative_index(packed, scale, table):
    return table[(packed.view(torch.int8) >> 4).int()]


@idiom
def table_of_odd_length(packed, scale, table):
    return (
        constant([-1, 0, 1], packed, torch.int8)[(packed % 3).long()]
        + table[:11][packed.long() % 11]
    )


@idiom
def where_chain(packed, scale, table):
    codes = nibbles(packed)
    out = torch.zeros_like(codes, dtype=torch.float16)
    for code, value in enumerate(CODE_BOOK):
        out = torch.where(codes == code, value, out)
    return out * scale.half()


@idiom
def permutation_gather(packed, scale, table):
    order = torch.arange(96, device=packed.device).view(-1, 8)[:, [0, 4, 1, 5, 2, 6, 3, 7]]
    return nibbles(packed)[:, order.flatten()] * scale


@idiom
def gathered_group_scales(packed, scale, table):
    return nibbles(packed) * table.view(4, 4)[(packed[:, 0] & 3).long(), :1]


@idiom
def repeat_interleave(packed, scale, table):
    return nibbles(packed) * table.repeat_interleave(6) + packed.repeat(1, 2)


@idiom
def truncating_cast_before_the_mask(packed, scale, table):
    shifts = torch.arange(0, 32, 4, device=packed.device)
    return (packed.view(torch.int32)[..., None] >> shifts).to(torch.int8) & 15


@idiom
def powers_of_two(packed, scale, table):
    exponent = packed.int() - 150
    # Eager's exp2 on a GPU is not exact at 2^-127.
    whole = packed.float().clamp(min=int(packed.is_cuda)) - 127
    return torch.ldexp(scale * packed, exponent), 2.0**exponent, torch.exp2(whole)


@idiom
def subnormal_float_trick(packed, scale, table):
    codes = nibbles(packed).to(torch.int16)
    return ((codes & 7) << 6 | (codes & 8) << 12).view(torch.bfloat16) * 2.0**126


@idiom
def codes_parked_in_floats(packed, scale, table):
    parked = torch.empty(6, 96, device=packed.device)
    parked[:, ::2], parked[:, 1::2] = packed >> 4, packed & 15
    return table[parked.long()]


@idiom
def pad_and_permute(packed, scale, table):
    return F.pad(nibbles(packed), (3, -7, 1, 0), value=9).permute(1, 0).contiguous() - 8


@idiom
def flip_roll_and_unfold(packed, scale, table):
    return packed.flip(1).roll(5, 1).unfold(1, 2, 3) ^ 0x55


@idiom
def narrow_float_dtypes(packed, scale, table):
    values = packed[:, 1:].view(torch.float8_e4m3fn).float()
    return (values * packed[:, :1].view(torch.float8_e8m0fnu).float()).bfloat16()


@idiom
def five_trits_in_a_byte(packed, scale, table):
    return packed[..., None] // constant([1, 3, 9, 27, 81], packed, torch.uint8) % 3


@idiom
def three_bit_stream(packed, scale, table):
    bits = (packed[..., None] >> torch.arange(8, device=packed.device)) & 1
    return (bits.view(6, -1, 3) << torch.arange(3, device=packed.device)).sum(-1) * scale


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize("name", IDIOMS)
def test_idiom(name, target):
    check(IDIOMS[name], random_bits(6, 48), torch.randn(6, 1), torch.randn(16), target=target)


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_fp4_pairs(target):
    def decode(pairs):
        return constant(CODE_BOOK, pairs)[nibbles(pairs[1:].view(torch.uint8)).long()]

    check(decode, random_bits(6, 48).view(torch.float4_e2m1fn_x2), target=target)
