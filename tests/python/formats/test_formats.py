"""Each format against its own library, bit for bit."""

import gguf
import pytest
import torch
from fly_torch._formats import FORMATS, decode
from fly_torch._formats.integer import int_format
from support.formats import (
    BF16,
    BUILT_IN,
    E4M3,
    bitsandbytes_decode,
    compressed_tensors_scheme,
    gguf_type,
    oracle,
    random_parts,
    real_weight,
)
from support.products import assert_within_bound
from support.targets import DEVICES, GPU, assert_same_bits, place, random_bits, run

pytestmark = pytest.mark.sampled
ops = torch.ops.fly
ENCODED = [name for name in BUILT_IN if FORMATS[name].encode]


def assert_decodes_to(expected, parts, format, device="cpu"):
    parts = place([part.detach() for part in parts], device)
    assert_same_bits(ops.dequantize(parts, format, expected.dtype, expected.shape), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", BUILT_IN)
def test_random_bytes(format, device):
    parts = random_parts(format, 96, 512)
    assert_decodes_to(oracle(format, parts, (96, 512)), parts, format, device)


def _long_if(condition, *values):
    return pytest.param(*values, marks=[pytest.mark.long] * condition)


def _is_another_width(format):
    return format.startswith("fly.") and format[:-1].endswith("int") and format[-1] not in "34"


@pytest.mark.parametrize("target", ["cpu", "gfx942", "sm_90", GPU])
@pytest.mark.parametrize(
    "format", [_long_if(_is_another_width(name), name) for name in BUILT_IN if "v2" not in name]
)
def test_a_product_is_one_kernel(format, target):
    parts, x = random_parts(format, 64, 512, tame=True), torch.randn(5, 512).to(BF16)
    actual = run(
        lambda x, *parts: ops.linear(x, parts, format, None, (64, 512)), x, *parts, target=target
    )
    assert_within_bound(actual, x.double() @ oracle(format, parts, (64, 512)).double().t())


def _one_scale(format):
    codes = random_parts(format, 64, 256, tame=True)[0]
    return [codes, torch.rand(1) + 0.5]


def _nested_nf4(_format):
    from bitsandbytes.functional import quantize_4bit

    weight = torch.randn(64, 256) * torch.rand(())
    packed, state = quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
    return [packed, state.absmax, state.code, state.state2.absmax, state.state2.code, state.offset]


def _own_global_scale(format):
    return [*random_parts(format, 64, 256, tame=True)[:2], torch.rand(1) + 0.5]


def _hqq_by_columns(format):
    packed, *groups = random_parts(format, 64, 256, tame=True)
    return [packed, *(each.t() for each in groups)]


def _with_input_scale(format):
    return [*random_parts(format, 64, 256, tame=True), torch.rand(1, 256) + 0.5]


def _plain(format):
    return random_parts(format, 64, 256, tame=True)


@pytest.mark.parametrize(
    ("format", "make"),
    [
        ("fly.fp8", _one_scale),
        ("int8", _one_scale),
        ("nf4", _nested_nf4),
        ("nvfp4_ct", _own_global_scale),
        ("fly.hqq_int4", _hqq_by_columns),
        ("fly.torchao_int4", _with_input_scale),
        ("fly.fp8_block", _plain),
        *(_long_if(True, name, _plain) for name in BUILT_IN if name != "fly.fp8_block"),
    ],
)
def test_a_product_of_stacked_experts_is_one_kernel(format, make):
    experts = [make(format) for _ in range(3)]
    stacked = [torch.stack(same) for same in zip(*experts, strict=True)]
    x, ids = torch.randn(4, 256).to(BF16), torch.tensor([2, 0, 1, 2])
    actual = run(
        lambda x, ids, *parts: ops.moe_linear(x, parts, format, ids, None, (3, 64, 256)),
        *(x, ids, *stacked),
    )
    weights = torch.stack([decode(format, parts, (64, 256)) for parts in experts]).double()
    assert_within_bound(actual, (weights[ids] @ x.double()[..., None])[..., 0])


@pytest.mark.parametrize(
    ("dtype", "scale_type"),
    [(E4M3, torch.float8_e8m0fnu), (torch.float8_e5m2, BF16), (torch.float8_e4m3fnuz, BF16)],
)
def test_fp8_blocks_that_the_sides_cut_short(dtype, scale_type):
    weight, x = torch.randn(192, 320).to(dtype), torch.randn(5, 320).to(BF16)
    scales = (2.0 ** torch.randint(-6, 0, (2, 3))).to(scale_type)
    expected = oracle("fly.fp8_block", [weight, scales.float()], None)
    assert_decodes_to(expected, [weight, scales], "fly.fp8_block")
    actual = run(lambda x, *parts: ops.linear(x, parts, "fly.fp8_block"), x, weight, scales)
    assert_within_bound(actual, x.double() @ expected.double().t())


@pytest.mark.parametrize("block", [None, [128, 128]])
def test_fp8_rounds_as_compressed_tensors_does(block):
    from compressed_tensors.compressors import FloatQuantizationCompressor

    weight = real_weight()[:, :320].float()
    codes, scales = ops.quantize(weight, "fly.fp8_block" if block else "fly.fp8")
    height, width = block or (1, 320)
    largest = [[each.abs().max() for each in rows.split(width, 1)] for rows in weight.split(height)]
    assert_same_bits(scales, torch.tensor(largest) / 448)
    layout = {"strategy": "block", "block_structure": block} if block else {"strategy": "channel"}
    scheme = compressed_tensors_scheme(type="float", **layout)
    theirs = FloatQuantizationCompressor.compress(
        {"weight": weight, "weight_scale": scales}, scheme
    )
    assert_same_bits(codes, theirs["weight"])


def test_other_shapes_and_dtypes_of_mx_parts():
    blocks, scales = parts = random_parts("mxfp4", 8, 64)
    expected = oracle("mxfp4", parts, None)
    assert_decodes_to(expected, [blocks.view(8, 2, 16), scales], "mxfp4")
    typed = [blocks.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)]
    assert_decodes_to(expected, typed, "mxfp4")


def test_gpt_oss_experts():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    parts = [random_bits(3, 8, 90, 16), torch.randint(1, 250, (3, 8, 90)).byte()]
    assert_decodes_to(convert_moe_packed_tensors(*parts).mT, parts, "mxfp4")


def test_groups_in_any_order():
    g_idx = torch.randperm(256).int() // 64
    parts = [*random_parts("gptq_int3", 32, 256), g_idx]
    assert_decodes_to(oracle("gptq_int3", parts, None), parts, "gptq_int3")
    packed, scales, _ = random_parts("int4", 8, 256)
    unscaled = oracle("int4", [packed, torch.ones_like(scales)], None)
    assert_decodes_to(unscaled * scales[:, g_idx], [packed, scales, g_idx], "int4")


@pytest.mark.parametrize("name", "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 MXFP4".split())  # noqa: SIM905
def test_real_weights_from_gguf(name):
    """The package cannot write its other types."""
    format = f"gguf_{name.lower()}"
    parts = [torch.from_numpy(gguf.quantize(real_weight().float().numpy(), gguf_type(format)))]
    assert_decodes_to(oracle(format, parts, None), parts, format)
    if format in ENCODED:
        assert_same_bits(ops.quantize(real_weight(), format), parts)


@pytest.mark.parametrize(
    ("format", "element"),
    [("mxfp4", torch.float4_e2m1fn_x2), ("mxfp8_e4m3", E4M3), ("mxfp8_e5m2", torch.float8_e5m2)],
)
def test_real_weights_from_torchao(format, element):
    from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

    scales, codes = to_mx(real_weight(), element, 32)
    assert_decodes_to(to_dtype(codes, scales, element, 32, BF16), [codes, scales], format)
    assert_same_bits(ops.quantize(real_weight(), format), [codes, scales.view(torch.uint8)])


@pytest.mark.parametrize("element", ["fp6_e2m3", "fp6_e3m2"])
def test_mxfp6_rounds_as_torchao_does(element):
    from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

    scales, codes = to_mx(real_weight(), element, 32)
    parts = ops.quantize(real_weight(), f"mx{element}")
    assert_decodes_to(to_dtype(codes, scales, element, 32, BF16), parts, f"mx{element}")


def test_real_nvfp4_weights():
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    overall = per_tensor_amax_to_scale(real_weight().abs().max())
    theirs = NVFP4Tensor.to_nvfp4(real_weight(), per_tensor_scale=overall)
    parts = [theirs.qdata, theirs.scale, overall]
    assert_decodes_to(theirs.dequantize(), parts, "nvfp4")
    assert_same_bits(ops.quantize(real_weight(), "nvfp4"), parts)


@pytest.mark.parametrize(("kind", "nested"), [("nf4", False), ("nf4", True), ("fp4", True)])
@pytest.mark.parametrize("shape", [(192, 1536), (7, 333)])
def test_real_weights_from_bitsandbytes(kind, nested, shape):
    from bitsandbytes.functional import quantize_4bit

    weight = real_weight()[: shape[0], : shape[1]].contiguous()
    packed, state = quantize_4bit(weight, quant_type=kind, compress_statistics=nested)
    parts = [packed, state.absmax, state.code]
    if nested:
        parts += [state.state2.absmax, state.state2.code, state.offset]
    assert_decodes_to(bitsandbytes_decode(packed, state), parts, kind)
    if not nested and weight.numel() % 64 == 0:
        assert_same_bits(ops.quantize(weight, kind), parts)


@pytest.mark.parametrize(
    ("bits", "group", "symmetric", "depth"),
    [
        (4, 128, True, 1536),
        (4, 32, False, 1536),
        (4, -1, False, 1001),
        (8, -1, True, 1536),
        (3, -1, False, 1001),
    ],
)
def test_real_weights_from_compressed_tensors(bits, group, symmetric, depth):
    from compressed_tensors.compressors import PackedQuantizationCompressor as Compressor
    from compressed_tensors.quantization.utils import calculate_qparams

    weight = real_weight()[:189, :depth]
    scheme = compressed_tensors_scheme(num_bits=bits, group_size=group, symmetric=symmetric)
    groups = weight.unflatten(1, (-1, depth if group < 0 else group))
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
    state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
    state = Compressor.compress(state, scheme)
    parts = [state[f"weight_{name}"] for name in ("packed", "scale", "zero_point")[: 3 - symmetric]]
    assert_decodes_to(Compressor.decompress(state, scheme)["weight"], parts, int_format(bits))


def test_real_weights_from_bitnets_packer():
    from transformers.integrations.bitnet import pack_weights

    scale = real_weight().abs().mean()
    codes = (real_weight() / scale).round().clamp(-1, 1).to(torch.int8)
    assert_decodes_to(codes * scale, [pack_weights(codes.clone()), scale], "bitnet")


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptqmodel(bits):
    library = pytest.importorskip("gptqmodel.nn_modules.qlinear.torch")
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    layer = library.TorchLinear(
        bits,
        64,
        sym=False,
        desc_act=True,
        in_features=1536,
        out_features=192,
        register_buffers=True,
    )
    linear = torch.nn.Linear(1536, 192, bias=False)
    linear.weight.data = real_weight().half()
    g_idx = torch.randperm(1536).int() // 64
    scales = (linear.weight.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)).repeat(1, 24)
    layer.pack_original(linear, scales.detach(), torch.full((192, 24), 2 ** (bits - 1)), g_idx)

    def parts():
        return [layer.qweight, layer.qzeros, layer.scales, layer.g_idx]

    expected = layer.dequantize_weight().t()
    assert_decodes_to(expected, parts(), f"gptq_v2_int{bits}")
    config = pytest.importorskip("gptqmodel").QuantizeConfig(bits=bits)
    convert_gptq_v2_to_v1_format_module(layer, config)
    assert_decodes_to(expected, parts(), f"gptq_int{bits}")
    layer.qweight, layer.qzeros, layer.scales = random_parts(f"gptq_v2_int{bits}", 192, 1536)
    assert_decodes_to(layer.dequantize_weight().t(), parts(), f"gptq_v2_int{bits}")


def test_gptqmodels_awq():
    library = pytest.importorskip("gptqmodel.quantization.awq.utils.packing_utils")
    parts = random_parts("awq", 96, 256)
    assert_decodes_to(library.dequantize_gemm(*parts, 4, 64).t(), parts, "awq")


@pytest.mark.parametrize("element", ["fp4", "fp6_e2m3", "fp6_e3m2"])
def test_quark(element):
    library = pytest.importorskip("quark.torch.utils.pack")
    packed, scales = random_parts(f"mx{element}", 32, 128)
    values = library.create_pack_method("per_group", element).unpack(packed, True)
    expected = values * scales.view(torch.float8_e8m0fnu).float().repeat_interleave(32, 1)
    assert_decodes_to(expected, [packed, scales], f"mx{element}")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", ENCODED)
def test_quantising_keeps_zeros_and_hides_no_nan(format, device):
    weight = torch.randn(6, 256, dtype=torch.float16)
    weight[1], weight[2], weight[3, :32] = 0, weight[2] * 1e-6, 6e4
    parts = ops.quantize(weight.to(device), format)
    assert_same_bits(parts, FORMATS[format].encode(weight))
    decoded = ops.dequantize(parts, format, torch.float32, weight.shape).cpu()
    assert decoded.isfinite().all() and (decoded[1] == 0).all()
    assert (decoded - weight).norm() < 0.2 * weight.float().norm()
    for bad in (torch.nan, torch.inf):
        weight[4, 7] = bad
        parts = ops.quantize(weight.to(device), format)
        assert not ops.dequantize(parts, format, torch.float32, weight.shape)[4, 7].isfinite()
