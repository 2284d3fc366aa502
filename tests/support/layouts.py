"""Weight layouts beyond the benchmarks': some in use, and some made up. The compiler knows none."""

import random

import torch
from fly_torch._tools.workloads import E2M1, Workload

from support.targets import random_bits

BF16 = torch.bfloat16
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


def scales(*shape, dtype=BF16):
    return (torch.rand(shape) * 0.02 + 0.005).to(dtype)


def words(*shape):
    return random_bits(*shape, dtype=torch.int32)


def fields(packed, bits, dim=-1):
    """The fields of each element, lowest first, laid out along `dim`."""
    shifts = range(0, packed.element_size() * 8 - bits + 1, bits)
    dim %= packed.ndim
    codes = torch.stack([(packed >> shift) & (2**bits - 1) for shift in shifts], dim + 1)
    return codes.flatten(dim, dim + 1)


def by_group(values, k):
    return values.repeat_interleave(k // values.shape[-1], -1)


def gptq(qweight, scale, qzeros):
    """Words along k, and rows along the last dimension."""
    codes = fields(qweight, 4, 0).unflatten(0, (scale.shape[0], -1))
    return ((codes - (fields(qzeros, 4)[:, None] + 1)) * scale[:, None]).flatten(0, 1).t()


def act_order(qweight, scale, qzeros, g_idx):
    return ((fields(qweight, 4, 0) - fields(qzeros, 4)[g_idx]) * scale[g_idx]).t()


def awq(qweight, scale, qzeros):
    """Words along n, in an interleaved order."""

    def unpack(packed):
        shifts = torch.tensor(AWQ_ORDER, dtype=torch.int32, device=packed.device) * 4
        return ((packed[..., None] >> shifts) & 15).flatten(-2)

    codes = unpack(qweight).unflatten(0, (scale.shape[0], -1))
    return ((codes - unpack(qzeros)[:, None]) * scale[:, None]).flatten(0, 1).t()


def make_gptq(n, k, _device):
    return words(k // 8, n), scales(k // 64, n, dtype=torch.float16), words(k // 64, n // 8)


def make_act_order(n, k, device):
    return *make_gptq(n, k, device), torch.randint(k // 64, (k,), dtype=torch.int32)


def make_awq(n, k, device):
    return words(k, n // 8), *make_gptq(n, k, device)[1:]


def int8(codes, scale):
    return codes.to(BF16) * scale


def q4_0(blocks):
    """18 bytes: a float16, and then two planes of 16 codes."""
    nibbles = blocks[..., 2:]
    codes = torch.cat([nibbles & 15, nibbles >> 4], -1).to(torch.int8) - 8
    return (blocks[..., :2].view(torch.float16) * codes).flatten(1)


def make_q4_0(n, k, _device):
    scale = scales(n, k // 32, 1, dtype=torch.float16).view(torch.uint8)
    return (torch.cat([scale, random_bits(n, k // 32, 16)], -1),)


def nvfp4(packed, scale):
    table = torch.tensor(E2M1, device=packed.device)
    values = table[fields(packed, 4).long()]
    return (values * by_group(scale.float(), values.shape[-1])).to(BF16)


def make_nvfp4(n, k, _device):
    return random_bits(n, k // 2), (scales(n, k // 16) * 100).to(torch.float8_e4m3fn)


def fp8(codes, scale):
    return (codes.float() * scale).to(BF16)


def make_fp8(n, k, _device):
    return torch.randn(n, k).to(torch.float8_e4m3fn), scales(n, 1, dtype=torch.float32)


def three_bits(packed, scale):
    """Eight codes in three bytes, most significant first, in two's complement."""
    a, b, c = packed.unflatten(-1, (-1, 3)).int().unbind(-1)
    shifts = torch.arange(21, -1, -3, dtype=torch.int32, device=packed.device)
    codes = (((a << 16 | b << 8 | c)[..., None] >> shifts) & 7).flatten(-2)
    return ((codes ^ 4) - 4).to(BF16) * by_group(scale, codes.shape[-1])


def five_bits(low, high, scale, offset):
    """Nibbles, and a separate plane of fifth bits."""
    codes = fields(low, 4) | fields(high, 1) << 4
    k = codes.shape[-1]
    return codes.half() * by_group(scale, k) - by_group(offset, k)


def make_five_bits(n, k, _device):
    scale = scales(n, k // 32, dtype=torch.float16)
    return random_bits(n, k // 2), random_bits(n, k // 8), scale, scale * 15


def two_bits(packed, scale):
    """Odd levels, sixteen to a word."""
    return (fields(packed, 2) * 2 - 3).to(BF16) * scale


def trits(packed, scale):
    """Five digits of base 3 in a byte."""
    digits = torch.stack([packed // 3**place % 3 for place in range(5)], -1).flatten(-2)
    return (digits.to(BF16) - 1) * scale


def bit_planes(planes, scale):
    """Three planes of one bit, added up."""
    weights = torch.tensor([1, 2, -4], device=planes.device)[:, None, None]
    return (fields(planes, 1) * weights).sum(0).to(BF16) * scale


def code_book(codes, book):
    """A byte names four weights."""
    return book[codes.long()].flatten(1)


def row_pairs(packed, scale):
    """A byte holds the codes of two rows."""
    return (fields(packed, 4, 0).to(BF16) - 8) * scale


def unscaled(packed):
    return (fields(packed, 4).to(torch.int8) - 8).to(BF16)


def _per_row(make_codes):
    return lambda n, k, _device: (make_codes(n, k), scales(n, 1))


# Each takes any n that 8 divides, and any k that 320 divides.
LAYOUTS = {
    "gptq": Workload(make_gptq, gptq),
    "act_order": Workload(make_act_order, act_order),
    "awq": Workload(make_awq, awq),
    "int8": Workload(_per_row(lambda n, k: random_bits(n, k, dtype=torch.int8)), int8),
    "q4_0": Workload(make_q4_0, q4_0),
    "nvfp4": Workload(make_nvfp4, nvfp4),
    "fp8": Workload(make_fp8, fp8),
    "three_bits": Workload(
        lambda n, k, _: (random_bits(n, k * 3 // 8), scales(n, k // 64)), three_bits
    ),
    "five_bits": Workload(make_five_bits, five_bits),
    "two_bits": Workload(_per_row(lambda n, k: words(n, k // 16)), two_bits),
    "trits": Workload(_per_row(lambda n, k: random_bits(n, k // 5)), trits),
    "bit_planes": Workload(_per_row(lambda n, k: random_bits(3, n, k // 8)), bit_planes),
    "code_book": Workload(
        lambda n, k, _: (random_bits(n, k // 4), torch.randn(256, 4).to(BF16)), code_book
    ),
    "row_pairs": Workload(_per_row(lambda n, k: random_bits(n // 2, k)), row_pairs),
    "unscaled": Workload(lambda n, k, _: (random_bits(n, k // 2),), unscaled),
}


def random_layout(seed):
    """A decode drawn from the choices that formats make, and its tensors."""
    draw = random.Random(seed).choice
    bits, container = draw([1, 2, 3, 4, 4, 5, 6, 8]), draw([torch.uint8, torch.int16, torch.int32])
    count = container.itemsize * 8 // bits
    shifts = [bits * place for place in range(count)][:: draw([1, 1, -1])]
    plane, n = draw([1, 1, 2, 16]), draw([24, 37, 64])
    group, groups = count * draw([16, 32]), draw([3, 4, 9])
    dtype, scale_type = draw([BF16, torch.float16]), draw([None, None, torch.float32])
    kind = draw(["zero", "zero", "offset", "signed", "centred", "table", "sign and magnitude"])
    transposed, extra = draw([False, False, True]), draw([0, 0, 1])

    def decode(packed, scale, zero, table):
        packed = (packed.t() if transposed else packed)[:, extra:].unflatten(1, (-1, plane))
        codes = torch.stack([(packed >> shift).int() & (2**bits - 1) for shift in shifts], 2)
        codes, half = codes.reshape(n, groups, group), 2 ** (bits - 1)
        if kind == "zero":
            codes = codes - zero
        elif kind in ("signed", "centred"):
            codes = (codes ^ half if kind == "signed" else codes) - half
        elif kind == "sign and magnitude":
            codes = torch.where(codes >= half, half - codes, codes) + (bits == 1)
        values = (table[codes] if kind == "table" else codes).to(scale.dtype) * scale
        return (values - scale * half if kind == "offset" else values).to(dtype).flatten(1)

    packed = random_bits(n, groups * group // count + extra, dtype=container)
    return decode, (
        packed.t().contiguous() if transposed else packed,
        scales(n, groups, 1, dtype=scale_type or dtype),
        random_bits(n, groups, 1),
        torch.randn(2**bits),
    )
