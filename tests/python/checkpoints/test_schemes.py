"""Each scheme gives its library's weights, and a checkpoint that contradicts itself is refused."""

import functools
import json
import operator
import traceback

import fly_torch
import pytest
import torch
import transformers
from fly_torch._checkpoints import schemes
from fly_torch._checkpoints.accounting import check_tensors
from fly_torch._checkpoints.stored import Layers
from fly_torch._formats import decode
from support import packers
from support.packers import SCHEMES, in_a_block
from support.targets import launches_during

SIZES = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}
DOWN = "model.layers.0.mlp.down_proj"
FAMILIES = [
    *("gptqmodel 4", "awq by quark", "auto-round", "compressed-tensors 3", "fp8 in blocks"),
    *("modelopt nvfp4", "quark int4", "bitsandbytes int8", "hqq 4", "torchao int4"),
]


def quick(names, among=SCHEMES):
    return [pytest.param(each, marks=[pytest.mark.long] * (each not in names)) for each in among]


def tolerance(name):
    """compressed-tensors rounds NVFP4 to bfloat16."""
    return 1e-2 if name == "compressed-tensors nvfp4" else 1e-5


@functools.cache
def dense(kind="llama", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def one_layer(scheme, folder):
    return packers.stored(dense(), folder, lambda key: DOWN in key and scheme)


def whole(scheme, folder, model=None, chosen=in_a_block):
    return packers.stored(model or dense(), folder, lambda key: chosen(key) and scheme)


def read(stored):
    """The weights, with no file and no kernel."""
    tensors, metadata = stored.split()
    layers = Layers(dense(), tensors)
    layers.metadata = metadata
    schemes.read_layers(stored.settings, layers)
    layers.complete()
    check_tensors(layers)
    return {
        name: decode(each.format, each.parts, each._shape).float()
        for name, each in layers.layers.items()
    }


def error_of(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def assert_weights(stored, bound=1e-5):
    weights = read(stored)
    assert weights
    assert all(
        error_of(each, stored.decoded[f"{name}.weight"]) < bound for name, each in weights.items()
    )


@torch.no_grad()
def assert_logits(stored, folder, launches, op="", bound=1e-5):
    model, ids = fly_torch.from_pretrained(stored.write(folder)), torch.randint(96, (2, 5))
    actual, count = launches_during(lambda: model(ids).logits, op)
    assert error_of(actual, stored.twin()(ids).logits) < 20 * bound
    assert count >= launches
    return model


@pytest.mark.parametrize("name", SCHEMES)
def test_the_weights_are_the_librarys(name, tmp_path):
    chosen = (lambda key: DOWN in key) if name != "bitnet online" else in_a_block
    assert_weights(whole(SCHEMES[name], tmp_path, chosen=chosen), tolerance(name))


@pytest.mark.parametrize("name", quick(["gptq by rows", "fp8 in blocks", "hqq 4"]))
def test_the_logits_are_the_librarys(name, tmp_path):
    model = assert_logits(whole(SCHEMES[name], tmp_path), tmp_path, 7, bound=tolerance(name))
    assert sum(isinstance(each, fly_torch.PackedLinear) for each in model.modules()) == 7
    model.save_pretrained(tmp_path / "again")
    again = fly_torch.from_pretrained(tmp_path / "again")
    assert torch.equal(again.get_submodule(DOWN).weight, model.get_submodule(DOWN).weight)


@pytest.mark.parametrize("name", quick(["gptq", "modelopt nvfp4"]))
def test_experts_stay_packed_and_stack(name, tmp_path):
    model = dense("mixtral", num_local_experts=3)
    stored = whole(SCHEMES[name], tmp_path, model, lambda key: ".experts." in key)
    assert_logits(stored, tmp_path, 2, "moe_linear", tolerance(name))


@pytest.mark.parametrize("inputs_first", [False, True])
def test_fp8_experts_in_one_tensor(inputs_first, tmp_path):
    """`down_proj` is square, so its own shape does not tell how it lies."""
    model = dense("mixtral", num_local_experts=3, intermediate_size=128)
    scheme = packers.fp8((64, 64))
    stored = whole(
        SCHEMES["fp8"]._replace(pack=scheme), tmp_path, model, lambda key: ".experts." in key
    )
    stored.settings["weight_block_size"] = [64, 64]
    old = "model.layers.0.block_sparse_moe.experts"
    for name, halves in {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}.items():
        for ending, new in {"weight": "", "weight_scale": "_scale_inv"}.items():
            each = [
                torch.cat(
                    [stored.tensors.pop(f"{old}.{expert}.{half}.{ending}") for half in halves]
                )
                for expert in range(3)
            ]
            fused = torch.stack(each)
            stored.tensors[f"model.layers.0.mlp.experts.{name}{new}"] = (
                fused.mT if inputs_first else fused
            )
    assert_logits(stored, tmp_path, 2, "moe_linear")


_SPARSE = {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
_EXPERT_MODELS = {
    "qwen3_moe": _SPARSE | {"num_experts": 3},
    "deepseek_v3": _SPARSE
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
    | {"q_lora_rank": 64, "kv_lora_rank": 64},
}
# gpt-oss's `down_proj` is square, as it is published.
_GPT_OSS = {"intermediate_size": 128, "num_local_experts": 3, "num_experts_per_tok": 2}
_EXPERTS = "model.layers.0.mlp.experts"


@pytest.mark.long
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("kind", _EXPERT_MODELS)
def test_other_models_experts(kind, name, tmp_path):
    model = dense(kind, **_EXPERT_MODELS[kind])
    stored = whole(SCHEMES[name], tmp_path, model, lambda key: "experts." in key)
    assert_logits(stored, tmp_path, 2, "moe_linear")


def _gpt_oss(scheme, folder):
    """With no experts' weights yet, and those weights as [experts, N, K]."""
    stored = packers.stored(dense("gpt_oss", **_GPT_OSS), folder, lambda _key: None)
    stored.settings, weights = scheme.settings, {}
    for name in ("gate_up_proj", "down_proj"):
        stored.tensors[f"{_EXPERTS}.{name}_bias"].normal_(std=0.1)
        del stored.tensors[f"{_EXPERTS}.{name}"]
        weights[name] = stored.decoded[f"{_EXPERTS}.{name}"].mT
    return stored, weights


@pytest.mark.parametrize("name", quick(["bitsandbytes int8"], FAMILIES))
def test_gpt_oss_with_a_layer_for_each_half_of_each_expert(name, tmp_path):
    stored, weights = _gpt_oss(SCHEMES[name], tmp_path)
    biases = {each: stored.tensors.pop(f"{_EXPERTS}.{each}_bias") for each in weights}
    for own, fused, rows in [
        ("gate_proj", "gate_up_proj", slice(0, None, 2)),
        ("up_proj", "gate_up_proj", slice(1, None, 2)),
        ("down_proj", "down_proj", slice(None)),
    ]:
        for expert, weight in enumerate(weights[fused]):
            parts, weight[rows] = SCHEMES[name].pack(weight[rows].contiguous())
            parts[".bias"] = biases[fused][expert, rows]
            stored.tensors |= {f"{_EXPERTS}.{expert}.{own}{end}": it for end, it in parts.items()}
    assert_logits(stored, tmp_path, 2, "moe_linear")


@pytest.mark.parametrize("name", ["modelopt nvfp4", "modelopt fp8", "fp8 by rows"])
def test_gpt_oss_with_its_inputs_first(name, tmp_path):
    stored, weights = _gpt_oss(SCHEMES[name], tmp_path)
    for projection, weight in weights.items():
        parts, decoded = zip(*map(SCHEMES[name].pack, weight), strict=True)
        weight.copy_(torch.stack(decoded))
        for end in parts[0]:
            fused = torch.stack([each[end] for each in parts])
            key = projection + ("" if end == ".weight" else end.replace(".", "_"))
            key = key.replace("_weight", "") if "rows" in name else key
            is_turned = fused.ndim == 3 and key != "down_proj_scale"
            stored.tensors[f"{_EXPERTS}.{key}"] = fused.mT if is_turned else fused
    assert_logits(stored, tmp_path, 2, "moe_linear")


def test_gpt_oss_by_torchao(tmp_path):
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
    from torchao.quantization import Float8Tensor, PerRow

    stored, weights = _gpt_oss(SCHEMES["torchao fp8"], tmp_path)
    for projection, weight in weights.items():
        packed = Float8Tensor.from_hp(weight.mT.contiguous(), granularity=PerRow(1))
        weight.copy_(packed.dequantize().mT)
        parts, metadata = flatten_tensor_state_dict({f"{_EXPERTS}.{projection}": packed})
        stored.tensors |= parts | metadata
    assert_logits(stored, tmp_path, 2, "moe_linear")


def _as_table(scheme):
    def pack(weight):
        parts, decoded = scheme.pack(weight.T)
        return parts, decoded.T

    return scheme._replace(pack=pack)


@pytest.mark.parametrize("tied", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", ["gptqmodel 4", "compressed-tensors 4", "torchao intx", "fp8"])
def test_embeddings_and_heads_stay_packed(name, tied, tmp_path):
    scheme, model = SCHEMES[name], dense(tie_word_embeddings=tied, vocab_size=128)
    table = _as_table(scheme) if "gptq" in name else scheme
    chosen = {"model.embed_tokens.weight": table, "lm_head.weight": scheme}
    model = assert_logits(packers.stored(model, tmp_path, chosen.get), tmp_path, 2)
    assert not [key for key in model.state_dict() if key in chosen]


def _mixed(usual, own, folder):
    return packers.stored(
        dense(), folder, lambda key: in_a_block(key) and (own if DOWN in key else usual)
    )


def test_a_layer_may_have_settings_of_its_own(tmp_path):
    stored = _mixed(packers.gptq(), packers.gptq(8, 32), tmp_path)
    own, usual = {"bits": 8, "group_size": 32}, {"bits": 4, "group_size": 64}
    for settings in (
        {"quant_method": "gptq", "dynamic": {"-:lm_head": {}, r"+:.*\.down_": own, ".*": {}}},
        {"quant_method": "gptq", "dynamic": {"another.programs.name": own}},
        {"quant_method": "auto-round", "extra_config": {DOWN: own, "lm_head": {"bits": 16}}},
        {"quant_method": "auto-round", "extra_config": {r"mlp\.down.*": own}},
    ):
        stored.settings = usual | settings
        if "extra_config" in settings:
            stored.tensors = {
                key: each for key, each in stored.tensors.items() if "g_idx" not in key
            }
        assert_weights(stored)
    stored.settings = usual | {"quant_method": "gptq", "dynamic": {".*up_proj": own}}
    with pytest.raises(ValueError, match=r"up_proj.*bits"):
        read(stored)


@pytest.mark.parametrize("target", [DOWN, "re:.*down_proj$"])
def test_compressed_tensors_groups_go_by_name_before_class(target, tmp_path):
    usual, own = SCHEMES["compressed-tensors 4"], SCHEMES["compressed-tensors fp8 by rows"]
    stored = _mixed(usual, own, tmp_path)
    first, second = (each.settings["config_groups"]["group_0"] for each in (usual, own))
    groups = {"a": first, "b": second | {"targets": [target]}, "c": {"targets": ["LlamaAttention"]}}
    stored.settings |= {"format": "mixed-precision", "config_groups": groups}
    assert_weights(stored)
    groups["b"]["targets"] = ["lm_head"]
    with pytest.raises(ValueError, match=DOWN):
        read(stored)


def test_modelopt_in_mixed_precision(tmp_path):
    stored = _mixed(SCHEMES["modelopt nvfp4"], SCHEMES["modelopt fp8"], tmp_path)
    names = [key.removesuffix(".weight") for key in stored.decoded if in_a_block(key)]
    layers = {name: {"quant_algo": "FP8" if name == DOWN else "NVFP4"} for name in names}
    stored.settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    for ending in ("k_proj.k_scale", "v_proj.v_scale", "k_proj.k_bias", "q_scale"):
        stored.tensors[f"model.layers.0.self_attn.{ending}"] = torch.tensor(0.1)
    layers["mtp.layers.0.mlp.experts"] = {"quant_algo": "FP8_BLOCK_SCALES"}
    assert_weights(stored)
    layers[DOWN] = {"quant_algo": "FP8_BLOCK_SCALES"}
    with pytest.raises(ValueError, match=f"{DOWN}.quant_algo 'fp8_block_scales'"):
        read(stored)


@pytest.mark.parametrize("own", [{}, {"quant_algo": "MIXED_PRECISION"}, {"quant_algo": "FP8"}])
def test_modelopts_side_file_tells_what_the_config_does_not(own, tmp_path):
    stored = one_layer(SCHEMES["modelopt fp8"], tmp_path)
    stored.settings = {"quant_method": "modelopt"} | own
    beside = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {DOWN: {"quant_algo": "FP8"}}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": beside}))
    weight = fly_torch.from_pretrained(stored.write(tmp_path)).get_submodule(DOWN).weight
    assert error_of(weight, stored.decoded[f"{DOWN}.weight"]) < 1e-5


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("auto-round", {"model_free": True}),
        ("modelopt nvfp4", {"packed_modules_mapping": {"gate_up_proj": ["gate_proj", "up_proj"]}}),
        ("fp8 in blocks", {"store_dtype": "fp8"}),
        ("compressed-tensors fp8 by rows", {"fp8_dtype_flavor": "float8_e4m3fnuz"}),
    ],
)
def test_a_writers_note_is_not_refused(name, more, tmp_path):
    stored = one_layer(SCHEMES[name], tmp_path)
    stored.settings |= more
    assert_weights(stored)


def test_deepseeks_fp4_agrees_with_transformers(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    stored = one_layer(SCHEMES["fp8 in blocks"], tmp_path)
    stored.settings["expert_dtype"] = "fp4"
    stored.tensors = {key: each for key, each in stored.tensors.items() if DOWN not in key}
    codes = torch.randint(-128, 128, (128, 96), dtype=torch.int8)
    scales = torch.randint(120, 130, (128, 6), dtype=torch.uint8).view(torch.float8_e8m0fnu)
    stored.tensors |= {f"{DOWN}.weight": codes, f"{DOWN}.scale": scales}
    expected = Fp8Dequantize(None)._dequantize_one(codes, scales)
    assert torch.equal(read(stored)[DOWN], expected.float())


def test_settings_beside_nested_ones_are_checked(tmp_path):
    stored = one_layer(SCHEMES["compressed-tensors 4"], tmp_path)
    stored.settings = {"quant_method": "compressed-tensors", "quantization_config": stored.settings}
    assert_weights(stored)
    stored.settings["transform_config"] = _ONLINE
    with pytest.raises(ValueError, match="transform_config"):
        read(stored)


def test_bitnet_scales_its_bias_where_its_library_does(tmp_path):
    stored = whole(SCHEMES["bitnet that multiplies"], tmp_path, dense(mlp_bias=True))
    bias = stored.tensors[f"{DOWN}.bias"] = torch.randn(128)
    stored.decoded[f"{DOWN}.bias"] = bias * stored.tensors[f"{DOWN}.weight_scale"]
    assert_logits(stored, tmp_path, 7)


def test_quark_calls_dense_weights_qweight_too(tmp_path):
    stored = one_layer(SCHEMES["awq by quark"], tmp_path)
    stored.tensors = {key.replace(".weight", ".qweight"): it for key, it in stored.tensors.items()}
    assert_weights(stored)


def test_awq_divides_an_activation(tmp_path):
    stored = whole(SCHEMES["awq"], tmp_path, dense("starcoder2"))
    scales = stored.tensors["model.layers.0.mlp.act.scales"] = (torch.rand(192) + 0.5).half()
    stored.decoded["model.layers.0.mlp.c_proj.weight"] /= scales
    assert_logits(stored, tmp_path, 5)


_ONLINE = {"config_groups": {"r4": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptq", {"rotation": "hadamard"}, "rotation of 'hadamard' is not supported"),
        ("gptq", {"format": "gptq_v2", "checkpoint_format": "gptq"}, "disagree"),
        ("gptq", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq", {"group_size": 32}, "group size.*scales"),
        ("gptq", {"group_size": "64"}, "group_size to be a whole number"),
        ("gptq", {"dynamic": {"(": {}}}, "dynamic has the pattern"),
        ("gptq with a short group", {"desc_act": True}, "g_idx is missing"),
        ("awq", {"version": "marlin"}, "version 'marlin'"),
        ("bitnet", {"use_rms_norm": True}, "use_rms_norm"),
        ("auto-round", {"packing_format": "auto_round:mlx"}, "packing_format"),
        ("auto-round", {"rotation_config": {"block_size": 32}}, "rotation_config"),
        ("compressed-tensors 4", {"transform_config": _ONLINE}, "transform at 'input'"),
        ("compressed-tensors 4", {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bit"),
        ("compressed-tensors 4", {"format": "marlin-24"}, "format 'marlin-24'"),
        ("fp8", {"weight_scale_semantics": "log"}, "weight_scale_semantics"),
        ("fp8 in blocks", {"weight_block_size": [64, 64]}, "block size"),
        ("modelopt fp8", {"quantization": {"quant_algo": "W4A8_AWQ"}}, "quant_algo 'w4a8_awq'"),
        ("quark int4", {"algo_config": {"name": "rotation", "r4": True}}, "rotation.*r4"),
    ],
)
def test_a_setting_is_refused_by_name(name, changes, message, tmp_path):
    stored = one_layer(SCHEMES[name], tmp_path)
    stored.settings |= changes
    with pytest.raises(ValueError, match=message):
        read(stored)


def test_what_transformers_writes_is_not_refused(tmp_path):
    for name, config in {
        "gptq": transformers.GPTQConfig(4, group_size=64, dataset="c4", batch_size=2),
        "awq": transformers.AwqConfig(group_size=64),
        "auto-round": transformers.AutoRoundConfig(group_size=64),
        "bitsandbytes int8": transformers.BitsAndBytesConfig(load_in_8bit=True),
        "fp8 in blocks": transformers.FineGrainedFP8Config(),
        "fp8 by rows": transformers.FbgemmFp8Config(),
    }.items():
        stored = one_layer(SCHEMES[name], tmp_path)
        stored.settings = json.loads(config.to_json_string(use_diff=False))
        assert_weights(stored)


_ODD_VALUES = (None, True, False, 0, -1, 2, 8, 32, 10**12, 0.5, "odd", [], [64, 64], {"odd": 1})


def _paths(values, path=()):
    for key, value in values.items():
        yield (*path, key)
        if isinstance(value, dict):
            yield from _paths(value, (*path, key))
    yield (*path, "unheard_of")


def _changed_values(values):
    """Each with one value changed, or left out."""
    for *parents, key in _paths(values):
        for value in (*_ODD_VALUES, ...):
            changed = json.loads(json.dumps(values))
            holder = functools.reduce(operator.getitem, parents, changed)
            holder[key] = value
            if value is ...:
                del holder[key]
            yield f"{'.'.join([*parents, key])} = {value}", changed


def _changed_tensors(tensor):
    yield "missing", None
    yield "empty", tensor.flatten()[:0]
    yield "with another dimension", tensor[None]
    yield "flat", tensor.flatten()
    for dim, size in enumerate(tensor.shape):
        yield f"halved along {dim}", tensor.narrow(dim, 0, size // 2)
        yield f"one short along {dim}", tensor.narrow(dim, 0, size - 1)
        yield f"doubled along {dim}", torch.cat([tensor, tensor], dim)
    if tensor.ndim == 2 and len(set(tensor.shape)) == 2:
        yield "transposed", tensor.T
    yield "float64", tensor.double() if tensor.dtype != torch.float4_e2m1fn_x2 else None
    yield (
        "bool",
        tensor.view(-1)[:1].view(torch.uint8).bool()[:1].expand(tensor.numel()).view(tensor.shape),
    )


# With these, it is a good checkpoint of other weights, which other tests have.
_ANOTHER_MEANING = (
    *("meta", "checkpoint_format", "packing_format", "pack_method", "zero_point", "provider"),
    *("linear_class", "quantization_mode", "weight_scale_semantics"),
)


def _changes(stored):
    for what, settings in _changed_values(stored.settings):
        if not what.startswith(_ANOTHER_MEANING):
            yield what, settings, {}
    yield "a stranger", stored.settings, {f"{DOWN}.stranger": torch.ones(1)}
    for key, value in stored.tensors.items():
        if key.startswith(DOWN) and isinstance(value, str):
            for what, record in _changed_values(json.loads(value)):
                yield what, stored.settings, {key: json.dumps(record)}
        elif key.startswith(DOWN):
            for what, tensor in _changed_tensors(value.contiguous()):
                yield f"{key} {what}", stored.settings, {key: tensor}
    if (key := f"{DOWN}.g_idx") in stored.tensors:
        for shift in (-1, 1):
            yield f"g_idx + {shift}", stored.settings, {key: stored.tensors[key] + shift}


@pytest.mark.parametrize("name", quick(FAMILIES))
def test_one_change_gives_the_same_weight_or_our_error(name, tmp_path):
    good, faults, refused = one_layer(SCHEMES[name], tmp_path), [], 0
    for what, settings, tensors in _changes(good):
        tensors = {key: each for key, each in (good.tensors | tensors).items() if each is not None}
        try:
            weights = read(packers.Stored(good.kind, good.config, settings, tensors, {}))
            if not error_of(weights[DOWN], good.decoded[f"{DOWN}.weight"]) < tolerance(name):
                faults.append(f"{what}: another weight")
        except Exception as error:
            *_, last = traceback.extract_tb(error.__traceback__)
            if (
                type(error) is ValueError
                and "fly_torch" in last.filename
                and last.line.startswith("raise")
            ):
                refused += 1
            else:
                faults.append(f"{what}: {error!r}")
    assert not faults, "\n".join(faults)
    assert refused > 20
