"""One key or one tensor of a good file is changed: it gives the right logits, or our error."""

import dataclasses
import math
from pathlib import Path

import fly_torch
import numpy as np
import pytest
import torch
from support.gguf_twins import MODELS, TYPE, assert_close, logits, twin

QUICK = ("gemma2",)
NAMES = [pytest.param(it, marks=() if it in QUICK else pytest.mark.long) for it in MODELS]
# The settings of the dense model that a key stands for.
SETTINGS = {
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps layer_norm_epsilon mixer_rms_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps layer_norm_epsilon norm_eps norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
}
ROTATIONS = {
    "rope.freq_base": ["rope_theta"],
    "rope.freq_base_swa": ["rope_theta"],
    "rope.scaling.factor": ["factor"],
    "rope.scaling.original_context_length": ["original_max_position_embeddings"],
    "rope.scaling.yarn_log_multiplier": ["mscale", "mscale_all_dim"],
}


def outcome(made, folder):
    """The logits, or the message of a refusal."""
    try:
        return logits(fly_torch.from_pretrained(made.write(folder), attn_implementation="eager"))
    except ValueError as error:
        last = error.__traceback__
        while last.tb_next:
            last = last.tb_next
        assert "fly_torch" in Path(last.tb_frame.f_code.co_filename).parts, error
        return str(error)


def doubled(name, key):
    """The dense model in which what the key stands for is twice as large, if anything is."""
    config = twin(name).model.config.to_dict()
    changes = {each: config[each] * 2 for each in SETTINGS.get(key, "").split() if config.get(each)}
    if parameters := config.get("rope_parameters"):
        layers = "sliding_attention" if key.endswith("swa") else "full_attention"
        own = parameters.get(layers, parameters)
        is_share = key == "rope.dimension_count" and "partial_rotary_factor" in own
        for each in ["partial_rotary_factor"] if is_share else ROTATIONS.get(key, ()):
            own[each] *= 2
        changes["rope_parameters"] = parameters
    return twin(name, **changes).model


@pytest.mark.parametrize("name", NAMES)
def test_a_key_is_doubled(name, tmp_path):
    good = twin(name)
    for key, value in good.keys.items():
        if type(value) in (int, float) and key != "attention.sliding_window_pattern":
            made = dataclasses.replace(good, keys=good.keys | {key: value * 2})
            if not isinstance(found := outcome(made, tmp_path), str):
                print(key)
                assert_close(found, logits(doubled(name, key)))


@pytest.mark.parametrize("name", NAMES)
def test_a_key_is_nonsense(name, tmp_path):
    good = twin(name)
    right = logits(good.model)
    for key, value in good.keys.items():
        huge = [2**31] * (type(value) is int and not key.endswith(("context_length", "window")))
        for nonsense in ["text", -1.0, math.nan, [1, 2, 3, 4, 5], ["a"], *huge]:
            made = dataclasses.replace(good, keys=good.keys | {key: nonsense})
            print(key, nonsense)
            if isinstance(found := outcome(made, tmp_path), str):
                assert f"{good.architecture}.{key}" in found
            else:
                assert key.endswith(("feed_forward_length", "context_length"))
                assert_close(found, right)


@pytest.mark.parametrize("name", NAMES)
def test_a_key_is_missing_or_zero(name, tmp_path):
    """Most have a meaning of their own then, which llama.cpp itself is asked for elsewhere."""
    good = twin(name)
    for key, value in good.keys.items():
        rest = {other: each for other, each in good.keys.items() if other != key}
        for keys in (rest, rest | {key: value * 0 if np.isscalar(value) else 0}):
            print(key, key in keys)
            found = outcome(dataclasses.replace(good, keys=keys), tmp_path)
            assert isinstance(found, str) or found.isfinite().all()
            if key in ("block_count", "embedding_length") or ("epsilon" in key and keys is rest):
                assert key in found


@pytest.mark.parametrize("name", NAMES)
def test_a_tensor_is_changed(name, tmp_path):
    good = twin(name)
    # Without these, the file is one of another good model.
    optional = ("output.weight", "rope_freqs.weight")
    last_of_kind = {key.replace("blk.0.", "blk.1."): key for key in good.tensors}
    for key in last_of_kind.values():
        tensor = good.tensors[key]
        rest = {other: each for other, each in good.tensors.items() if other != key}
        changes = {
            "longer": {key: torch.cat([tensor, tensor])},
            "renamed": {key + "s": tensor},
            "integers": {key: (tensor.int().contiguous().numpy(), TYPE.I32)},
        }
        if key not in optional and not key.endswith(("exp_probs_b.bias", "attn_v.weight")):
            changes["missing"] = {}
        for change, tensors in changes.items():
            found = outcome(dataclasses.replace(good, tensors=rest | tensors), tmp_path)
            assert isinstance(found, str), (key, change)


STRANGERS = {
    "attention.causal": False,
    "attention.clamp_kqv": 8.0,
    "attention.max_alibi_bias": 8.0,
    "attention.scale": 0.5,
    "attention.sliding_window": 4,
    "attention.value_length": 8,
    "expert_used_count": 2,
    "logit_scale": 0.5,
    "rope.dimension_count": 8,
    "rope.scaling.alpha": 2.0,
    "rope.scaling.type": "dynamic",
    "rope.scaling.yarn_ext_factor": 0.5,
    "of_a_later_release": 1,
    "vocab_size": 300,
    "/prism.hadamard.version": 1,
    "/general.type": "adapter",
}


@pytest.mark.parametrize("key", STRANGERS)
def test_a_key_that_could_change_the_result_is_named(key, tmp_path):
    made = twin("llama-tied")
    made.keys[key] = STRANGERS[key]
    assert key.lstrip("/") in outcome(made, tmp_path)


def test_keys_that_change_nothing(tmp_path):
    made = twin("qwen2")
    made.keys |= {"attention.causal": True, "expert_count": 0, "expert_used_count": 0}
    made.keys |= {"use_parallel_residual": True, "tensor_data_layout": "Meta AI original pth"}
    made.keys |= {"pooling_type": 3, "attention.layer_norm_epsilon": 5.0}
    made.keys |= {"/quantize.imatrix.file": "a", "/someone.quantized_on": "b"}
    made.keys["attention.head_count_kv"] = [2, 2]
    assert_close(outcome(made, tmp_path), logits(made.model))


@pytest.mark.parametrize(
    ("name", "tensors", "message"),
    [
        ("qwen2", {"blk.2.attn_norm.weight": [1.0] * 64}, "blk.2.attn_norm.weight, for which"),
        ("qwen2", {"blk.0.attn_q.scale": [2.0]}, "blk.0.attn_q.scale, for which"),
        ("qwen2", {"rope_freqs.weight": [0.0] * 8}, "rope_freqs.weight of .* 8 positive numbers"),
        ("phi3", {"rope_factors_long.weight": [1.0] * 6}, "lacks one or both"),
        ("mamba", {"blk.0.ssm_a": [[1.0] * 8] * 128}, "blk.0.ssm_a of .* negative"),
    ],
)
def test_a_tensor_that_does_not_belong_is_named(name, tensors, message, tmp_path):
    made = twin(name)
    made.tensors |= {key: torch.tensor(values) for key, values in tensors.items()}
    with pytest.raises(ValueError, match=message):
        fly_torch.from_pretrained(made.write(tmp_path))


def test_another_architecture_is_named(tmp_path):
    made = dataclasses.replace(twin("qwen2"), architecture="rwkv7")
    assert "'rwkv7' is not supported" in outcome(made, tmp_path)
