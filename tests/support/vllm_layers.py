"""vLLM's own layers, made from a checkpoint's settings and filled by its own weight loaders."""

import contextlib
import copy
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import KernelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe import layer as fused_moe
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.platforms import current_platform

from support import packers
from support.formats import oracle, random_parts
from support.packers import Scheme

DEPTH = 256
# Each layer's name, and the rows of the slices that a checkpoint holds apart.
SLICES = {
    "qkv_proj": {"q": 256, "k": 64, "v": 64},
    "gate_up_proj": {0: 128, 1: 128},
    "down_proj": {None: 96},
}
_FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


def gptq(bits=4, group=64, **settings):
    return packers.gptq(bits, group, **{"desc_act": False} | settings)


def _tensors(inner, **inputs):
    """compressed-tensors, with quantised activations."""
    settings = copy.deepcopy(inner.settings)
    settings["config_groups"]["group_0"]["input_activations"] = inputs or None
    return Scheme(settings, inner.pack)


def integers(bits, symmetric, group=64):
    groups = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    return packers.compressed_tensors(num_bits=bits, symmetric=symmetric, type="int", **groups)


def _of_format(format, *names, **more):
    def pack(weight):
        parts = random_parts(format, *weight.shape, tame=True)
        if format.startswith("nvfp4"):
            parts[2] = torch.rand(()) + 0.5
        tensors = dict(zip(names, parts, strict=True)) | more
        # compressed-tensors' own decode rounds to bfloat16.
        if format == "nvfp4_ct":
            return tensors, oracle("nvfp4", [*parts[:2], 1 / parts[2]], weight.shape)
        return tensors, oracle(format, parts, weight.shape)

    return pack


def quark(pack, weight, inputs=None):
    layers = {"weight": weight, "input_tensors": inputs, "output_tensors": None, "bias": None}
    export = {"weight_format": "real_quantized", "pack_method": "reorder", "kv_cache_group": []}
    settings = {"quant_method": "quark", "global_quant_config": layers, "export": export}
    others = {"layer_quant_config": {}, "layer_type_quant_config": {}, "exclude": ["lm_head"]}
    return Scheme(settings | others, pack)


def _quark_groups(dtype, size, is_dynamic=False, **more):
    groups = {"qscheme": "per_group", "group_size": size, "ch_axis": -1}
    return {"dtype": dtype, "is_dynamic": is_dynamic} | groups | more


def quark_mx(format, rounds=False):
    def kind(is_dynamic):
        return _quark_groups(format.removeprefix("mx"), 32, is_dynamic, scale_format="e8m0")

    pack = _of_format(format, ".weight", ".weight_scale")
    return quark(pack, kind(False), kind(True) if rounds else None)


def _quark_int4(symmetric):
    names = (".weight", ".weight_zero_point", ".weight_scale")
    pack = packers.awq(signed=symmetric, names=names, zero_point=not symmetric).pack
    return quark(pack, _quark_groups("int4" if symmetric else "uint4", 64, symmetric=symmetric))


def _quark_nvfp4():
    overall = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
    weight, inputs = ([_quark_groups("fp4", 16, each), overall] for each in (False, True))
    pack = _of_format("nvfp4", *_MODELOPT, **{".input_scale_2": torch.tensor(1 / 512)})
    return quark(pack, weight, inputs)


def _modelopt(algorithm, **more):
    own = {"quant_algo": algorithm, "exclude_modules": ["lm_head"], "group_size": 16}
    settings = {"quant_method": "modelopt_fp4", "quantization": own | {"kv_cache_quant_algo": None}}
    return Scheme(settings, _of_format("nvfp4", *_MODELOPT, **more))


def _floats(format, stored, weights, rounds, **more):
    names = (".weight_packed", ".weight_scale", ".weight_global_scale")[: 2 + ("nv" in format)]
    settings = packers.compressed_tensors(f"{stored}-pack-quantized", **weights).settings
    inputs = weights | {"dynamic": "local" if "nv" in format else True} if rounds else {}
    return _tensors(Scheme(settings, _of_format(format, *names, **more)), **inputs)


_MODELOPT = (".weight", ".weight_scale", ".weight_scale_2")
_NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
_MXFP4 = _NVFP4 | {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
WEIGHT_ONLY = {
    "gptq": gptq(sym=True),
    "gptq by rows": gptq(group=-1, sym=True),
    "gptq 8": gptq(8, sym=True),
    "gptq in groups of 16": gptq(group=16, sym=True),
    "gptq with zero points": gptq(),
    "gptq with zero points by rows": gptq(group=-1),
    "gptq in act-order": gptq(desc_act=True),
    "gptq v2 3 in act-order": gptq(3, less=None, desc_act=True, checkpoint_format="gptq_v2"),
    "gptqmodel 2": gptq(2, less="word", meta={"quantizer": ["gptqmodel:2.2.0"]}),
    "awq": packers.awq(zero_point=True),
    "compressed-tensors 4": integers(4, True),
    "compressed-tensors 4 with zero points": integers(4, False),
    "compressed-tensors 8 by rows": integers(8, True, None),
    "compressed-tensors mxfp4": _floats("mxfp4", "mxfp4", _MXFP4, False),
    "compressed-tensors nvfp4": _floats("nvfp4_ct", "nvfp4", _NVFP4, False),
    "modelopt nvfp4": _modelopt("W4A16_NVFP4"),
    "quark int4": _quark_int4(True),
    "quark uint4": _quark_int4(False),
    **{f"quark {each}": quark_mx(each) for each in ("mxfp4", "mxfp6_e2m3", "mxfp6_e3m2")},
}
# Their activations are NVFP4 too, with a global scale of 1 / 512.
NVFP4_W4A4 = {
    "compressed-tensors": _floats(
        "nvfp4_ct", "nvfp4", _NVFP4, True, **{".input_global_scale": torch.tensor(512.0)}
    ),
    "modelopt": _modelopt("NVFP4", **{".input_scale": torch.tensor(1 / 512)}),
    "quark": _quark_nvfp4(),
}
OF_EXPERTS = [
    "gptq 8",
    *(name for name in WEIGHT_ONLY if name.startswith(("compressed", "modelopt", "quark mx"))),
]
OF_EXPERTS.remove("compressed-tensors 8 by rows")
GPT_OSS = Scheme({"quant_method": "gpt_oss_mxfp4"}, _of_format("mxfp4", *_MODELOPT[:2]))
_FP8_BY_TOKEN = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
MXFP4_WITH_FP8 = _tensors(WEIGHT_ONLY["compressed-tensors mxfp4"], **_FP8_BY_TOKEN)
MXFP4_WITH_STATIC_FP8 = quark(
    quark_mx("mxfp4").pack,
    quark_mx("mxfp4").settings["global_quant_config"]["weight"],
    {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False, "symmetric": True},
)
INT8_ACTIVATIONS = _tensors(
    integers(4, True), num_bits=8, type="int", strategy="token", dynamic=True, symmetric=True
)


def stored(scheme, name):
    """Each slice's tensors, and the whole weight. Layers that share an input share an act-order."""
    slices, weights, order = {}, [], torch.randperm(DEPTH)
    for key, rows in SLICES[name].items():
        with mock.patch("torch.randperm", return_value=order):
            slices[key], weight = scheme.pack(torch.randn(rows, DEPTH).bfloat16().float() / 8)
        weights.append(weight)
    return slices, torch.cat(weights).double()


def _empty(name, config, dtype):
    options = {"quant_config": config, "params_dtype": dtype, "prefix": f"model.layers.0.{name}"}
    rows = [*SLICES[name].values()]
    if name == "qkv_proj":
        return linear.QKVParallelLinear(DEPTH, 32, rows[0] // 32, rows[1] // 32, **options)
    if name == "gate_up_proj":
        return linear.MergedColumnParallelLinear(DEPTH, rows, bias=False, **options)
    return linear.RowParallelLinear(DEPTH, *rows, bias=False, reduce_results=False, **options)


@contextlib.contextmanager
def as_in_an_engine(settings, rank=0, ranks=1, **kernels):
    group = SimpleNamespace(rank_in_group=rank, world_size=ranks, device="cpu")
    # The platform would insist on all that a running engine needs.
    with mock.patch.object(current_platform, "check_and_update_config"):
        whole = VllmConfig(kernel_config=KernelConfig(**kernels))
    with mock.patch.object(parallel_state, "_TP", group), set_current_vllm_config(whole):
        kind = get_quantization_config(settings["quant_method"])
        config = kind.from_config(copy.deepcopy(settings))
        config.packed_modules_mapping = _FUSED
        # vLLM would read these from the checkpoint's files.
        config.modules_in_block_to_quantize = ["proj"]
        yield whole, config


def loaded(settings, name, slices, dtype=torch.bfloat16, rank=0, ranks=1, backend="auto"):
    with as_in_an_engine(settings, rank, ranks, linear_backend=backend) as (_, config):
        layer = _empty(name, config, dtype)
        for key, tensors in slices.items():
            named = ((f"layer{end}", each) for end, each in tensors.items())
            for full_name, tensor in config.get_checkpoint_weight_mapper().apply(named):
                held = getattr(layer, full_name.removeprefix("layer."))
                held.weight_loader(held, tensor.clone(), *([] if key is None else [key]))
        if layer.bias is not None:
            layer.bias.data.normal_()
        layer.quant_method.process_weights_after_loading(layer)
    return layer.requires_grad_(False)


EXPERTS, WIDTH = 4, 128
_SHARDS = {"w1": (WIDTH, DEPTH), "w3": (WIDTH, DEPTH), "w2": (DEPTH, WIDTH)}


def stored_experts(scheme):
    """Each expert's tensors, and the weights of gate, up and down."""
    packed = {
        shard: [scheme.pack(torch.randn(shape).bfloat16().float() / 8) for _ in range(EXPERTS)]
        for shard, shape in _SHARDS.items()
    }
    tensors = {shard: [each[0] for each in experts] for shard, experts in packed.items()}
    return tensors, [torch.stack([it[1] for it in each]).double() for each in packed.values()]


def _load_each(layer, tensors):
    for shard, experts in tensors.items():
        for expert, parts in enumerate(experts):
            for ending in parts.keys() - {".g_idx"}:
                name = f"{'w2' if shard == 'w2' else 'w13'}_{ending[1:]}"
                held = getattr(layer, name)
                held.weight_loader(held, parts[ending].clone(), name, shard, expert)


def _load_at_once(layer, tensors):
    for side, shards in {"w13": ("w1", "w3"), "w2": ("w2",)}.items():
        for ending in tensors["w2"][0]:
            halves = [torch.stack([each[ending] for each in tensors[shard]]) for shard in shards]
            held = getattr(layer, name := f"{side}_{ending[1:]}")
            held.weight_loader(held, torch.cat(halves, 1).flatten(2), name, None, None)


def loaded_experts(settings, tensors, rank=0, ranks=1, by_experts=False, backend="auto", **options):
    """The runner, which routes, and holds the experts as `routed_experts`."""
    with as_in_an_engine(settings, rank, ranks, moe_backend=backend) as (whole, config):
        whole.parallel_config.enable_expert_parallel = by_experts
        hub_config = SimpleNamespace(model_type="mixtral")
        model = mock.Mock(dtype=torch.float32, hf_config=hub_config, hf_text_config=hub_config)
        vars(whole)["model_config"] = model
        config.modules_in_block_to_quantize = ["model.layers.0.mlp.experts.0.gate_proj"]
        options |= {"tp_size": ranks, "dp_size": 1, "pcp_size": 1, "quant_config": config}
        runner = fused_moe.FusedMoEFactory(
            EXPERTS,
            2,
            DEPTH,
            WIDTH,
            None,
            torch.float32,
            prefix="model.layers.0.mlp.experts",
            **options,
        )
        layer = runner.routed_experts
        (_load_at_once if settings is GPT_OSS.settings else _load_each)(layer, tensors)
        layer.quant_method.process_weights_after_loading(layer)
    return runner
