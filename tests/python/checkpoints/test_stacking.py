"""Experts, embeddings and heads from each scheme, under the names that they are published with."""

import re

import fly_torch
import pytest
import safetensors.torch
import torch
from fly_torch._checkpoints import pages, repacking
from fly_torch._checkpoints.safetensors_files import map_tensors
from fly_torch._nn.experts import stack
from fly_torch._nn.packed import Packed
from fly_torch._nn.slots import slots
from support import packers
from support.folders import assert_logits, dense_model
from support.formats import random_parts
from support.packers import SCHEMES

ROUTING = {"num_experts_per_tok": 2, "num_hidden_layers": 1}
MODELS = {
    "mixtral": ROUTING | {"num_local_experts": 12},
    "qwen3_moe": ROUTING | {"num_experts": 12, "moe_intermediate_size": 128},
    "deepseek_v3": ROUTING
    | {"n_routed_experts": 12, "moe_intermediate_size": 128, "first_k_dense_replace": 0}
    | {"n_group": 1, "topk_group": 1, "q_lora_rank": 128, "kv_lora_rank": 128, "v_head_dim": 32}
    | {"qk_rope_head_dim": 32, "qk_nope_head_dim": 32},
}
FAMILIES = [
    *("gptq v2 in act-order", "awq", "auto-round", "compressed-tensors 4", "fp8", "fp8 in blocks"),
    *("modelopt nvfp4", "quark int4", "bitsandbytes nf4", "bitsandbytes int8", "hqq 4"),
    "torchao int8",
]
EVERY_CHANGE = {"fp8 in blocks", "awq"}
LAST = "model.layers.0.mlp.experts.11.up_proj"


def cases(names):
    return [it if it in EVERY_CHANGE else pytest.param(it, marks=pytest.mark.long) for it in names]


def is_expert(key):
    return ".experts." in key


def assert_loads_packed(stored, folder, names):
    twin, model = stored.twin(), fly_torch.from_pretrained(stored.write(folder))
    assert_logits(model, twin, 2e-2)
    model.save_pretrained(folder / "saved")
    again = stored.kind.from_pretrained(folder / "saved")
    assert_logits(again, model, 0)
    assert (weights := [it.weight for name, it in slots(twin).items() if re.search(names, name)])
    assert not set(weights) & {*model.state_dict(), *again.state_dict()}
    return model, again


@pytest.mark.parametrize("scheme", cases(FAMILIES))
@pytest.mark.parametrize("model_type", MODELS)
def test_experts(model_type, scheme, tmp_path):
    dense = dense_model(model_type, **MODELS[model_type])
    stored = packers.stored(dense, tmp_path, lambda key: is_expert(key) and SCHEMES[scheme])
    model, _ = assert_loads_packed(stored, tmp_path, r"\.experts")
    assert model.model.layers[0].mlp.experts.down_proj._shape == [12, 128, 128]


@pytest.mark.parametrize("scheme", cases(["awq", "gptq", "bitsandbytes nf4", "modelopt nvfp4"]))
@pytest.mark.parametrize("name", ["{expert}.{projection}", "{projection}s.{expert}"])
def test_gpt_oss_with_its_experts_one_by_one(name, scheme, tmp_path):
    dense = dense_model("gpt_oss", **ROUTING, num_local_experts=3)
    stored = packers.stored(dense, tmp_path, lambda key: "q_proj.w" in key and SCHEMES[scheme])
    for key in [key for key in stored.decoded if key.endswith("_proj")]:
        parent, _, projection = key.rpartition(".")
        weights, biases = stored.tensors.pop(key), stored.tensors.pop(f"{key}_bias")
        for expert, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
            parts, decoded = SCHEMES[scheme].pack(weight.T.contiguous())
            stored.decoded[key][expert] = decoded.T
            layer = f"{parent}.{name.format(expert=expert, projection=projection)}"
            stored.tensors |= {layer + end: it for end, it in (parts | {".bias": bias}).items()}
    assert_loads_packed(stored, tmp_path, r"\.experts")


@pytest.mark.parametrize(
    ("stored", "format"),
    [("awq", "int4"), ("gptq_int4", "int4"), ("gptq_v2_int8", "int8"), ("gptq_int3", "gptq_int3")],
)
def test_stacked_experts_are_repacked(stored, format, monkeypatch):
    experts = [random_parts(stored, 32, 256, tame=True) for _ in range(5)]
    for parts in experts if "int4" in stored else ():
        parts.append(torch.randperm(256).int() // 64)
    layers = stack("proj", [fly_torch.PackedLinear(parts, stored) for parts in experts])
    weight = layers["proj"].weight
    monkeypatch.setattr(repacking, "_BATCH", 2 * experts[0][0].numel())
    repacking.repack_all(layers)
    assert layers["proj"].format == format
    assert torch.equal(layers["proj"].weight, weight)


@pytest.mark.parametrize("left", [LAST, "up_proj", "down_proj"])
def test_experts_that_were_left_dense(left, tmp_path):
    dense, scheme = dense_model("qwen3_moe", **MODELS["qwen3_moe"]), SCHEMES["awq"]
    stored = packers.stored(
        dense, tmp_path, lambda key: is_expert(key) and left not in key and scheme
    )
    assert_loads_packed(stored, tmp_path, r"\.experts.gate_up")


@pytest.mark.parametrize(
    ("new_name", "message"),
    [("mtp", "lacks the expert 11"), (LAST.replace("11", "12"), "lacks the expert 11|12.up_proj")],
)
def test_every_expert_is_there(new_name, message, tmp_path):
    dense = dense_model("qwen3_moe", **MODELS["qwen3_moe"])
    stored = packers.stored(dense, tmp_path, lambda key: is_expert(key) and SCHEMES["awq"])
    stored.tensors = {key.replace(LAST, new_name): it for key, it in stored.tensors.items()}
    with pytest.raises(ValueError, match=message):
        fly_torch.from_pretrained(stored.write(tmp_path))


@pytest.mark.parametrize("scheme", cases(FAMILIES))
@pytest.mark.parametrize("is_tied", [False, True], ids=["apart", "tied"])
def test_an_embedding_and_a_head(is_tied, scheme, tmp_path):
    dense = dense_model(vocab_size=128, num_hidden_layers=1, tie_word_embeddings=is_tied)
    names = "embed_tokens|lm_head"
    stored = packers.stored(dense, tmp_path, lambda key: re.search(names, key) and SCHEMES[scheme])
    for settings in stored.settings, stored.settings.get("quantization", {}):
        for key in settings.keys() & {"ignore", "exclude_modules", "skip_modules"}:
            settings[key] = []
    for group in stored.settings.get("config_groups", {}).values():
        group["targets"].append("Embedding")
    for model in assert_loads_packed(stored, tmp_path, names):
        model.tie_weights()
        assert (model.lm_head.part0 is model.model.embed_tokens.part0) == is_tied


def test_a_tied_head_may_be_packed_alone(tmp_path):
    stored = packers.stored(
        dense_model(vocab_size=128), tmp_path, lambda key: "lm_head" in key and SCHEMES["gptq"]
    )
    stored.config["tie_word_embeddings"] = True
    for model in assert_loads_packed(stored, tmp_path, "lm_head"):
        assert not isinstance(model.model.embed_tokens, Packed)


def test_released_pages_read_as_their_file_and_others_stay(tmp_path):
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file({key: torch.ones(1 << 16) for key in "abc"}, path)
    tensors, own = map_tensors([path]), torch.full([1 << 16], 2.0)
    for each in tensors.values():
        each += 1
    pages.release([tensors["b"], own], [str(path)])
    assert tensors["b"].median() == 1
    assert all((each == 2).all() for each in (tensors["a"], tensors["c"], own))
