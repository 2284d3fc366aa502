"""What programs and stored files of earlier releases rely on. Only add to these lists."""

import inspect

import fly_torch
import pytest
import torch
from fly_torch._ops.activations import MODES
from support.formats import BUILT_IN

# A later schema may have more arguments after these, if they have defaults.
SCHEMAS = [
    "unpack(Tensor packed, int bits, bool signed=False, bool msb_first=False, SymInt? count=None)"
    " -> Tensor",
    "pack(Tensor values, int bits, bool signed=False, bool msb_first=False) -> Tensor",
    "dequantize(Tensor[] parts, str format, ScalarType dtype, int[]? shape=None) -> Tensor",
    "quantize(Tensor weight, str format) -> Tensor[]",
    "linear(Tensor x, Tensor[] parts, str format, Tensor? bias=None, int[]? shape=None) -> Tensor",
    "moe_linear(Tensor x, Tensor[] parts, str format, Tensor expert_ids, Tensor? bias=None,"
    " int[]? shape=None) -> Tensor",
    "linear(Tensor x, Tensor[] parts, str format, Tensor? bias=None, int[]? shape=None,"
    " str? activations=None) -> Tensor",
    "moe_linear(Tensor x, Tensor[] parts, str format, Tensor expert_ids, Tensor? bias=None,"
    " int[]? shape=None, str? activations=None) -> Tensor",
]
PARAMETERS = {
    "FlyConfig": "format skip embeddings activations",
    "Kernel": "mlir_text",
    "PackedCache": "config format max_cache_len",
    "PackedLinear": "parts format bias shape order activations",
    "compile_and_package": "exported package_path inductor_configs",
    "explain": "fn args target",
    "from_pretrained": "name_or_path gguf_file repack activations",
    "quantize_": "model format skip embeddings activations",
    "register_format": "name decode quantize",
    "repack_": "model",
}
FIRST_FORMATS = """
    mxfp4 mxfp6_e2m3 mxfp6_e3m2 mxfp8_e4m3 mxfp8_e5m2 nvfp4 nvfp4_ct int4 int8 nf4 fp4 awq bitnet
    gptq_int2 gptq_int3 gptq_int4 gptq_int8 gptq_v2_int2 gptq_v2_int3 gptq_v2_int4 gptq_v2_int8
    gguf_q4_0 gguf_q4_1 gguf_q5_0 gguf_q5_1 gguf_q8_0 gguf_iq4_nl gguf_iq4_xs gguf_mxfp4
    gguf_q2_k gguf_q3_k gguf_q4_k gguf_q5_k gguf_q6_k
"""
STORED_MODES = """
    int8 fp8 mxfp8 mxfp6 mxfp4 _static_int8 _static_fp8 _static_asymmetric_int8 _capped_fp8
    _asymmetric_int8 _full_range_int8 _fp8_by_32 _fp8_by_64 _fp8_by_128 _fp8_by_128_ceil
    _full_range_int8_by_32 _full_range_int8_by_64 _full_range_int8_by_128 _nvfp4 _mxfp4_even
    _mxfp6_even _mxfp6_e3m2_even _mxfp8_even _mxfp8_ct _mxfp4_ceil _mxfp8_ceil
"""


@pytest.mark.parametrize("text", SCHEMAS)
def test_a_schema_takes_what_it_took(text):
    now = getattr(torch.ops.fly, text.partition("(")[0]).default._schema
    assert now.is_backward_compatible_with(torch._C.parse_schema(f"fly::{text}"))


def test_the_op_that_packages_call_is_as_it_was():
    schema = "fly::_launch_v1(str digest, Tensor[] tensors, SymInt[] numbers) -> Tensor[]"
    assert str(torch.ops.fly._launch_v1.default._schema) == schema


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_function_keeps_its_parameters(name):
    wanted = PARAMETERS[name].split()
    assert list(inspect.signature(getattr(fly_torch, name)).parameters)[: len(wanted)] == wanted


def test_no_mode_of_activations_goes():
    assert set(STORED_MODES.split()) <= MODES.keys()


def test_no_format_goes_and_none_takes_a_name_that_a_user_may_have():
    assert {name for name in BUILT_IN if not name.startswith("fly.")} == set(FIRST_FORMATS.split())
