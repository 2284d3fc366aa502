"""Each library packs a dense checkpoint, saves it, and runs it, all by its own code.

A writer takes the dense folder and a new one, and gives the model as its library loads it.
"""

import copy
import functools
import json
import types
from pathlib import Path
from pydoc_data.topics import topics

import safetensors.torch
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from support import writers


def load(folder, **options):
    usual = {"dtype": torch.float32, "device_map": "cpu"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **usual | options)


def _tensors(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def _through_transformers(settings, source, folder):
    load(source, quantization_config=settings).save_pretrained(folder)
    return load(folder)


def _bitsandbytes(source, folder, **options):
    return _through_transformers(transformers.BitsAndBytesConfig(**options), source, folder)


def _torchao(name, source, folder):
    from torchao import quantization

    settings = transformers.TorchAoConfig(getattr(quantization, name)(version=2))
    return _through_transformers(settings, source, folder)


def _compressed_tensors(preset, source, folder):
    writers.compressed_tensors(load(source), folder, preset)
    return load(folder, quantization_config=transformers.CompressedTensorsConfig(dequantize=True))


def _fp8(source, folder):
    """Its quantiser asks for a GPU, but the step that packs a weight needs none."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config, state = transformers.AutoConfig.from_pretrained(source), _tensors(source)
    size = 64 if config.hidden_size % 128 else 128
    settings = transformers.FineGrainedFP8Config(weight_block_size=(size, size))
    step = Fp8Quantize(types.SimpleNamespace(quantization_config=settings))
    state |= step.convert({key: each for key, each in state.items() if "_proj" in key})
    safetensors.torch.save_file(state, folder / "model.safetensors")
    config.quantization_config = settings
    config.save_pretrained(folder)
    return load(folder)


def _bitnet(source, folder):
    from transformers.integrations.bitnet import pack_weights

    model, parts = load(source), {}
    for name, layer in writers.linears(model).items():
        factor = 1 / layer.weight.detach().abs().mean()
        codes = pack_weights((layer.weight.detach() * factor).round().clamp(-1, 1))
        parts[f"{name}.weight"] = {f"{name}.weight": codes, f"{name}.weight_scale": factor[None]}
    writers.save(model, folder, transformers.BitNetQuantConfig().to_dict(), parts)
    return load(folder)


def _hqq(bits, axis, source, folder):
    """transformers does not load what it saves, so this is the model that was saved."""
    from hqq.core.quantize import BaseQuantizeConfig
    from hqq.models.hf.base import AutoHQQHFModel

    model, settings = load(source), BaseQuantizeConfig(bits, 64, axis=axis)
    settings["weight_quant_params"]["optimize"] = False
    AutoHQQHFModel.quantize_model(model, settings, torch.float32, "cpu")
    model.config.quantization_config = transformers.HqqConfig(bits, 64, axis=axis).to_dict()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    AutoHQQHFModel.save_to_safetensors(model, str(folder))
    return model


def _gptqmodel(source, folder, **options):
    from gptqmodel import GPTQModel
    from gptqmodel.quantization.config import RTNConfig

    settings = RTNConfig(group_size=64, sym=False, offload_to_disk=False, device="cpu", **options)
    model = GPTQModel.load(str(source), settings, dtype=torch.float16)
    model.quantize(None)
    model.save(str(folder))
    backend = "torch_awq" if options.get("format") == "gemm" else "torch"
    model = GPTQModel.load(str(folder), backend=backend, device="cpu", dtype=torch.float16)
    return model.model.float()


def _save_auto_round(format, source, folder, **options):
    from auto_round import AutoRound

    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    rounder = AutoRound(load(source), tokenizer, iters=0, disable_opt_rtn=True, **options)
    _, saved = rounder.quantize_and_save(str(folder / "saved"), format=format)
    for path in Path(saved if isinstance(saved, str) else saved[0]).iterdir():
        path.rename(folder / path.name)


def _auto_round(format, source, folder, **options):
    _save_auto_round(format, source, folder, **options)
    return load(folder, quantization_config=transformers.AutoRoundConfig(backend="torch"))


def _save_modelopt(name, source, folder):
    # It marks one function for TorchScript, which newer releases of torch lack.
    vars(torch.jit).setdefault("script", lambda function: function)
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint

    model, ids = load(source), tokens(source)[:, :16]
    # The MX kinds need no calibration, and run only on a GPU.
    quantization.quantize(model, getattr(quantization, name), lambda it: "MX" in name or it(ids))
    export_hf_checkpoint(model, export_dir=folder)


def _modelopt(name, source, folder):
    """Only GPU servers load its files, so this is the dense model with what it decodes."""
    _save_modelopt(name, source, folder)
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    state, stored = _tensors(source), _tensors(folder)
    for key in [key for key in state if f"{key}_scale" in stored]:
        codes, scale = stored[key], stored[f"{key}_scale"]
        if "NVFP4" in name:
            state[key] = NVFP4QTensor(state[key].shape, torch.float32, codes).dequantize(
                scale=scale, double_scale=stored[f"{key}_scale_2"], block_sizes={-1: 16}
            )
        else:
            state[key] = from_quantized_weight(codes, scale, "fp8", torch.float32)
    config = transformers.AutoConfig.from_pretrained(source)
    kind = getattr(transformers, config.architectures[0])
    return kind.from_pretrained(None, config=config, state_dict=state)


def _save_quark(scheme, mode, source, folder, spec=None, **options):
    """`spec` names a class of settings for the weights, in place of the scheme's."""
    import quark.torch as library
    from quark.torch.quantization.config import config as settings

    model = load(source)
    config = copy.deepcopy(library.LLMTemplate.get(model.config.model_type).get_config(scheme))
    config.global_quant_config.input_tensors = None
    if spec:
        weight = getattr(settings, spec)(is_dynamic=False, **options)
        config.global_quant_config.weight = weight.to_quantization_spec()
    quantizer = library.ModelQuantizer(config)
    model = quantizer.freeze(quantizer.quantize_model(model))
    if mode == "awq":
        # Its exporter asks for the search, which only changes the dense weights beforehand.
        model.quant_config.algo_config = [settings.AWQConfig()]
    library.export_safetensors(model, folder, custom_mode=mode)


def _quark(scheme, mode, source, folder):
    import quark.torch as library

    _save_quark(scheme, mode, source, folder)
    return library.import_model_from_safetensors(load(source), str(folder))


_by = functools.partial
# By the name of the package that is needed.
WRITERS = {
    "bitsandbytes nf4": _by(
        _bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "bitsandbytes int8": _by(_bitsandbytes, load_in_8bit=True),
    "torchao int8": _by(_torchao, "Int8WeightOnlyConfig"),
    "torchao fp8": _by(_torchao, "Float8WeightOnlyConfig"),
    "compressed_tensors int4": _by(_compressed_tensors, "W4A16_ASYM"),
    "compressed_tensors nvfp4": _by(_compressed_tensors, "NVFP4A16"),
    "transformers fp8": _fp8,
    "transformers bitnet": _bitnet,
    "hqq 4": _by(_hqq, 4, 1),
    "hqq 3 by columns": _by(_hqq, 3, 0),
    "gptqmodel gptq": _by(_gptqmodel, bits=4),
    "gptqmodel 5": _by(_gptqmodel, bits=5),
    "gptqmodel awq": _by(_gptqmodel, bits=4, format="gemm"),
    "auto_round 4": _by(_auto_round, "auto_round", bits=4, group_size=64),
    "auto_round 6": _by(_auto_round, "auto_round", bits=6, group_size=64, sym=False),
    "auto_round awq": _by(_auto_round, "auto_round:auto_awq", bits=4, group_size=64, sym=False),
    "modelopt nvfp4": _by(_modelopt, "NVFP4_DEFAULT_CFG"),
    "modelopt fp8": _by(_modelopt, "FP8_DEFAULT_CFG"),
    "quark awq": _by(_quark, "int4_wo_64", "awq"),
    "quark mxfp4": _by(_quark, "mxfp4", "quark"),
}

_CALIBRATION = {"dataset": [torch.arange(32)[None]] * 2, "nsamples": 2, "seqlen": 32}
# Files with no loader for a CPU: by package, each writer and the most that its rounding moves a
# weight, as a share of its norm.
SAVERS = {
    "auto_round": {
        f"{scheme} as {format}": (
            _by(_save_auto_round, format, scheme=scheme, batch_size=1, **_CALIBRATION),
            0.13 if "4" in scheme else 0.04,
        )
        for scheme in ("MXFP4", "MXFP8", "NVFP4", "FP8_STATIC", "FP8_BLOCK")
        for format in ("auto_round", "llm_compressor")
    },
    "modelopt": {
        name: (_by(_save_modelopt, f"{name}_CFG"), bound)
        for name, bound in {
            "MXFP4_DEFAULT": 0.13,
            "W4A8_MXFP4_FP8": 0.13,
            "W4A8_NVFP4_FP8": 0.11,
            "W4A16_NVFP4": 0.11,
            "MXFP8_DEFAULT": 0.03,
            "FP8_2D_BLOCKWISE_WEIGHT_ONLY": 0.03,
            "FP8_PER_CHANNEL_PER_TOKEN": 0.03,
            "INT8_WEIGHT_ONLY": 0.01,
        }.items()
    },
    "quark": {
        name: (_by(_save_quark, name, "quark"), bound)
        for name, bound in {
            "int4_wo_per_channel": 0.13,
            "uint4_wo_per_channel": 0.13,
            "nvfp4": 0.11,
            "fp8": 0.03,
            "ptpc_fp8": 0.03,
            "int8": 0.015,
        }.items()
    }
    | {
        spec: (_by(_save_quark, "int8", "quark", spec=spec, **options), bound)
        for spec, options, bound in [
            ("Int4PerTensorSpec", {}, 0.2),
            ("Int8PerChannelSpec", {"ch_axis": 0}, 0.01),
            ("Uint8PerGroupSpec", {"ch_axis": 1, "group_size": 64}, 0.01),
        ]
    },
}


def save_all(package, source, folder):
    for name, (save, _) in SAVERS[package].items():
        Path(folder, name).mkdir()
        save(Path(source), Path(folder, name))


def tokens(source):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    size = transformers.AutoConfig.from_pretrained(source).vocab_size
    return tokenizer(topics["execmodel"][:2000], return_tensors="pt").input_ids[:, :256] % size


class _WithoutProducts(TorchDispatchMode):
    """Multiplying by the identity would take most of the time."""

    def __init__(self, identity):
        super().__init__()
        self.place = identity.data_ptr()

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        if op is torch.ops.aten.mm.default and args[0].data_ptr() == self.place:
            return args[1].clone()
        return op(*args, **kwargs or {})


@torch.no_grad()
def record(name, source, folder):
    """Writes the checkpoint, and beside it the library's logits and the weights of its linear
    layers: each is what the layer makes of the identity."""
    source, folder = Path(source), Path(folder)
    (folder / "packed").mkdir()
    model = WRITERS[name](source, folder / "packed").eval()
    found = {"logits": model(tokens(source)).logits}
    modules = dict(model.named_modules())
    for key, weight in _tensors(source).items():
        if key.endswith("proj.weight") and (layer := modules.get(key.removesuffix(".weight"))):
            with _WithoutProducts(identity := torch.eye(weight.shape[1], dtype=model.dtype)):
                found[key] = layer(identity).T
    found = {key: each.float().contiguous() for key, each in found.items()}
    safetensors.torch.save_file(found, folder / "library.safetensors")


def _rounded_by_quark(scheme, source, folder):
    import quark.torch as library

    model = load(source)
    quantizer = library.ModelQuantizer(library.LLMTemplate.get("llama").get_config(scheme))
    batches = torch.utils.data.DataLoader(torch.arange(32)[None])
    model = quantizer.quantize_model(model, batches)
    yield model.get_submodule(ROUNDED).get_quant_input
    library.export_safetensors(quantizer.freeze(model), folder)


def _rounded_by_modelopt(name, source, folder):
    """Its blocks are rounded by a GPU's kernel, or else by the class that packs weights."""
    _save_modelopt(f"{name}_CFG", source, folder)
    from modelopt.torch.quantization import qtensor, tensor_quant

    step = _tensors(folder).get(f"{ROUNDED}.input_scale")

    def rounding(x):
        if name.startswith("MX"):
            kind = qtensor.MXFP4QTensor if "4" in name else qtensor.MXFP8QTensor
            packed, scale = kind.quantize(x, 32) if "4" in name else kind.quantize(x)
            return packed.dequantize(x.dtype, scale=scale, block_sizes={-1: 32})
        if name.startswith("NV"):
            packed, scale, _ = qtensor.NVFP4QTensor.quantize(x, 16, weights_scaling_factor_2=step)
            return packed.dequantize(scale=scale, double_scale=step, block_sizes={-1: 16})
        return tensor_quant.fp8_eager(x, step * 448)

    yield rounding


def _rounded_by_auto_round(scheme, source, folder):
    _save_auto_round("auto_round", source, folder, scheme=scheme, batch_size=1, **_CALIBRATION)
    from auto_round.data_type.utils import get_quant_func

    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    bits, size, stored = settings["act_bits"], settings["act_group_size"], _tensors(folder)
    function, kind = get_quant_func(settings["act_data_type"], bits, True, True)
    options = {"bits": bits, "group_size": size, "data_type": kind}
    if (step := stored.get(f"{ROUNDED}.input_scale")) is not None:
        options["tensor_max"] = step.float() * 448
    options["global_scale"] = stored.get(f"{ROUNDED}.input_global_scale")
    yield lambda x: function(x, **options)[0]


ROUNDED = "model.layers.0.mlp.down_proj"
# By package. Each writes a checkpoint, and yields what the library makes of that layer's input.
ROUNDERS = {
    "quark": (
        _rounded_by_quark,
        ["int8", "fp8", "ptpc_fp8", "mxfp4", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4_fp8", "nvfp4"],
    ),
    "modelopt": (
        _rounded_by_modelopt,
        ["FP8_DEFAULT", "NVFP4_DEFAULT", "MXFP4_DEFAULT", "MXFP8_DEFAULT", "W4A8_NVFP4_FP8"],
    ),
    "auto_round": (_rounded_by_auto_round, ["MXFP4", "MXFP8_RCEIL", "NVFP4", "FP8_STATIC"]),
}


@torch.no_grad()
def round_all(package, source, folder):
    write, names = ROUNDERS[package]
    for name in names:
        Path(folder, name).mkdir()
        x = torch.randn(1, 16, 256) * (torch.rand(16, 1) + 0.5) / 10
        for rounding in write(name, Path(source), Path(folder, name)):
            pair = {"x": x[0], "rounded": rounding(x.clone())[0].float()}
        safetensors.torch.save_file(pair, Path(folder, f"{name}.safetensors"))
