"""`activations="checkpoint"`. A layer must multiply what its library makes of the input."""

import copy
import functools
import json

import fly_torch
import pytest
import torch
from fly_torch._checkpoints import schemes
from fly_torch._checkpoints.accounting import check_tensors
from fly_torch._checkpoints.stored import Layers
from support import packers
from support.folders import assert_logits, dense_model
from support.packers import SCHEMES, Scheme
from support.rounding_twins import rounded
from support.targets import launches_during

DOWN = "model.layers.0.mlp.down_proj"
STEP, OVERALL = torch.tensor(0.011), torch.tensor(1 / 700)
E4M3 = torch.float8_e4m3fn


@functools.cache
def dense():
    return dense_model(num_hidden_layers=1, intermediate_size=256)


def changed(name, edit=None, tensors=None, **settings):
    scheme = SCHEMES[name]
    settings = copy.deepcopy(scheme.settings) | settings
    if edit:
        edit(settings)

    def pack(weight):
        parts, decoded = scheme.pack(weight)
        return parts | (tensors or {}), decoded

    return Scheme(settings, pack)


def read(scheme, folder, asked="checkpoint"):
    stored = packers.stored(dense(), folder, lambda key: DOWN in key and scheme)
    tensors, metadata = stored.split()
    layers = Layers(dense(), tensors)
    layers.metadata, layers.asked = metadata, asked
    schemes.read_layers(stored.settings, layers)
    layers.complete()
    check_tensors(layers)
    return layers.layers[DOWN]


def assert_follows(layer, rounding):
    x = torch.randn(16, 256) * torch.rand(16, 1) * 2 + 0.1
    y, launches = launches_during(lambda: layer(x), "linear")
    exact = rounding(x).double() @ layer.weight.double().T
    # A library may divide in another order, and so break a rare tie the other way.
    errors = (y - exact).norm(dim=1) / exact.norm(dim=1)
    assert launches and errors.sort().values[-3] < 1e-5


def by_compressed_tensors(inputs, tensors=None):
    def edit(settings):
        settings["config_groups"]["group_0"]["input_activations"] = inputs

    return changed("compressed-tensors 3", edit, tensors)


def preset(name):
    from compressed_tensors.quantization import preset_name_to_scheme

    return json.loads(preset_name_to_scheme(name, ["Linear"]).input_activations.model_dump_json())


_INT8 = {"type": "int", "num_bits": 8, "strategy": "tensor", "dynamic": False}
COMPRESSED = {
    **{each: (each, {}) for each in ("W8A8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP4", "MXFP8")},
    "MXFP6": ("MXFP4", {"num_bits": 6}),
    "FP8": ("FP8", {}),
    "NVFP4": ("NVFP4", {}),
    "static int8": ("W8A8", _INT8),
    "static asymmetric int8": ("W8A8", _INT8 | {"symmetric": False}),
    "asymmetric int8": ("W8A8", {"symmetric": False}),
    "int8 in groups": ("W8A8", {"strategy": "group", "group_size": 64}),
}


@pytest.mark.parametrize("case", COMPRESSED)
def test_compressed_tensors(case, tmp_path):
    from compressed_tensors.quantization import QuantizationArgs, QuantizationStatus
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    inputs = preset(COMPRESSED[case][0]) | COMPRESSED[case][1]
    inputs["zp_dtype"] = None if inputs["symmetric"] else "torch.int8"
    module, tensors = torch.nn.Module(), {}
    if inputs["dynamic"] == "local":
        tensors["input_global_scale"] = 1 / OVERALL[None]
    elif not inputs["dynamic"]:
        tensors["input_scale"] = STEP[None]
        tensors |= {} if inputs["symmetric"] else {"input_zero_point": torch.tensor([-9]).char()}
    vars(module).update(tensors, quantization_status=QuantizationStatus.FROZEN)
    scheme = by_compressed_tensors(inputs, {f".{key}": each for key, each in tensors.items()})
    arguments = QuantizationArgs(**inputs)
    assert_follows(
        read(scheme, tmp_path), lambda x: forward_quantize(module, x, "input", arguments)
    )


def fp8_by(step_of, size=256):
    def rounding(x):
        groups = x.unflatten(1, (-1, size))
        step = step_of(groups.abs().amax(-1, keepdim=True) / 448)
        return ((groups / step).clamp(-448, 448).to(E4M3).float() * step).flatten(1)

    return rounding


def _up(step):
    return 2 ** step.log2().ceil()


def by_quark(inputs, tensors=None, side="input_tensors"):
    def edit(settings):
        settings["global_quant_config"][side] = inputs

    return changed("quark fp8", edit, tensors)


_QUARK_MX = {"qscheme": "per_group", "group_size": 32, "ch_axis": -1, "is_dynamic": True}
_QUARK_MX |= {"dtype": "fp4", "scale_format": "e8m0", "scale_calculation_mode": "floor"}
_AUTO_ROUND_MX = {"act_bits": 8, "act_data_type": "mx_fp", "act_group_size": 32}
_SCALE, _STATIC = {".input_scale": STEP}, fp8_by(lambda _: STEP)
BY_DEFINITION = {
    "fp8, static": (changed("fp8", None, _SCALE, activation_scheme="static"), _STATIC),
    "fp8, dynamic": (changed("fp8", activation_scheme="dynamic"), fp8_by(torch.clone)),
    "fp8 in blocks": (changed("fp8 in blocks"), fp8_by(torch.clone, 128)),
    "fp8 with E8M0 scales": (changed("fp8 in other blocks"), fp8_by(_up, 128)),
    "fbgemm": (
        changed("fp8 by rows", activation_scale_ub=2.0),
        fp8_by(lambda step: step.clamp(max=2 / 448)),
    ),
    "modelopt fp8": (changed("modelopt fp8", None, _SCALE), _STATIC),
    "modelopt fp8 by rows": (changed("modelopt fp8 by rows"), fp8_by(torch.clone)),
    "quark fp8": (by_quark({"dtype": "fp8_e4m3", "qscheme": "per_tensor"}, _SCALE), _STATIC),
    "quark mxfp4": (by_quark(_QUARK_MX), "mxfp4"),
    "auto-round": (changed("auto-round", **_AUTO_ROUND_MX), "mxfp8"),
    "bitsandbytes": (changed("bitsandbytes int8", llm_int8_threshold=0.0), "int8"),
    "bitnet": (SCHEMES["bitnet"], "int8"),
}


@pytest.mark.parametrize("case", BY_DEFINITION)
def test_a_scheme_by_its_definition(case, tmp_path):
    scheme, rounding = BY_DEFINITION[case]
    if isinstance(rounding, str):
        rounding = functools.partial(rounded, mode=rounding)
    assert_follows(read(scheme, tmp_path), rounding)


@pytest.mark.parametrize("case", ["int8", "asymmetric int8", "intx", "fp8", "mxfp8", "mxfp4"])
def test_torchao(case, tmp_path):
    from torchao import quantization as it
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import MXTensor, QuantizeTensorToMXKwargs
    from torchao.quantization.quantize_.common import _choose_quant_func_and_quantize_tensor
    from torchao.quantization.quantize_.workflows import (
        QuantizeTensorToFloat8Kwargs,
        QuantizeTensorToInt8Kwargs,
    )

    mapping = it.MappingType.SYMMETRIC if case == "int8" else it.MappingType.ASYMMETRIC
    if case.startswith("mx"):
        element = E4M3 if case == "mxfp8" else torch.float4_e2m1fn_x2
        inputs = QuantizeTensorToMXKwargs(element, scaling_mode=ScaleCalculationMode.RCEIL)
        make = functools.partial(MXTensor.to_mx, elem_dtype=element, act_quant_kwargs=inputs)

        def rounding(x):
            return MXTensor.to_mx(x, element, 32, inputs.scaling_mode).dequantize(torch.float32)
    else:
        inputs = QuantizeTensorToInt8Kwargs(it.PerRow(), mapping)
        inputs = QuantizeTensorToFloat8Kwargs() if case == "fp8" else inputs
        kind = it.Float8Tensor if case == "fp8" else it.Int8Tensor
        make = functools.partial(kind.from_hp, granularity=it.PerRow(), act_quant_kwargs=inputs)

        def rounding(x):
            return _choose_quant_func_and_quantize_tensor(x, inputs).dequantize()

    scheme = packers.torchao(make)
    if case == "intx":
        scheme = packers._by_torchao(lambda it: it.Int8DynamicActivationIntxWeightConfig())
    assert_follows(read(scheme, tmp_path), rounding)


@pytest.mark.parametrize("name", ["gptqmodel 4", "compressed-tensors 3", "quark fp8", "hqq 4"])
def test_a_checkpoint_with_no_scheme_has_none(name, tmp_path):
    assert read(SCHEMES[name], tmp_path).activations is None


_DYNAMIC = _INT8 | {"dynamic": True}
REFUSED = {
    "input_activations .*'strategy': 'tensor'": by_compressed_tensors(_DYNAMIC),
    "input_activations .*'num_bits': 4": by_compressed_tensors(
        _DYNAMIC | {"num_bits": 4, "strategy": "token"}
    ),
    "input_scale is missing": by_compressed_tensors(_INT8),
    "input_scale to be positive": by_compressed_tensors(_INT8, {".input_scale": STEP * 0}),
    "input_scale to be one value": by_compressed_tensors(_INT8, {".input_scale": torch.ones(2)}),
    "input_tensors .*'fp8_e5m2'": by_quark({"dtype": "fp8_e5m2", "qscheme": "per_tensor"}),
    "output_tensors": by_quark({"dtype": "int8"}, side="output_tensors"),
    "activation_scheme 'block'": changed("fp8", activation_scheme="block"),
    "llm_int8_threshold of 6.0": SCHEMES["bitsandbytes int8"],
    "act_bits 8": changed("gptqmodel 4", act_bits=8),
    "'act_bits': '4'": changed("auto-round", act_bits=4),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_followed_is_named_and_loads_otherwise(message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(REFUSED[message], tmp_path)
    assert read(REFUSED[message], tmp_path, None).activations is None


def test_a_model_with_experts_keeps_each_scale_when_it_is_saved(tmp_path):
    def scheme(key):
        tensors = {".input_scale": torch.tensor(0.002 * (1 + sum(key.encode()) % 7))}
        steps[key] = tensors[".input_scale"]
        return changed("fp8", None, tensors, activation_scheme="static")

    steps, source = {}, dense_model("mixtral", num_hidden_layers=1, num_local_experts=3)
    stored = packers.stored(source, tmp_path, lambda key: packers.in_a_block(key) and scheme(key))
    model = fly_torch.from_pretrained(stored.write(tmp_path), activations="checkpoint")
    name = "model.layers.0.block_sparse_moe.experts.{}.w2.weight"
    down = model.model.layers[0].mlp.experts.down_proj
    assert down.input_scale.tolist() == [steps[name.format(at)] for at in range(3)]
    model.save_pretrained(tmp_path / "saved")
    assert_logits(fly_torch.from_pretrained(tmp_path / "saved"), model, 0)
    plain = fly_torch.from_pretrained(tmp_path)
    assert plain.model.layers[0].mlp.experts.down_proj.activations is None
