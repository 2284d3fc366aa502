"""What each architecture's config needs beyond transformers' table of keys.

That table has the sizes. Here is what llama.cpp reads besides, or tells from the tensors.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from fly_torch._checkpoints.gguf_models import layouts
from fly_torch._checkpoints.gguf_models.keys import Keys
from fly_torch._checkpoints.gguf_models.rope import read_rope

Settings = dict[str, Any]
_SOFTMAX, _SIGMOID = 1, 2
_QKV_BIASES = ("attn_q.bias", "attn_k.bias", "attn_v.bias", "attn_qkv.bias")
_MLP_BIASES = ("ffn_gate.bias", "ffn_up.bias", "ffn_down.bias")
_OPTIONAL = {"full_attention_interval": 4, "nextn_predict_layers": 0, "feed_forward_length": None}


def _head(keys: Keys) -> int:
    heads, queries = keys.size("attention.head_count"), keys.tensors.get("blk.0.attn_q.weight")
    width = queries.shape[0] if queries else keys.size("embedding_length")
    head: int = keys.size("attention.key_length", max(width // heads, 1))
    keys.choice("attention.value_length", head)
    return head


def _attention(keys: Keys, **rope: bool) -> Settings:
    head = _head(keys)
    return {"head_dim": head, "rope_parameters": read_rope(keys, head, **rope)}


def _biased(keys: Keys, **rope: bool) -> Settings:
    has_bias = keys.has_tensor(*_QKV_BIASES, "attn_output.bias")
    return _attention(keys, **rope) | {"attention_bias": has_bias}


def _experts(keys: Keys, gating: int = _SOFTMAX) -> Settings:
    keys.choice("expert_gating_func", gating, 0)
    count, used = keys.size("expert_count"), keys.size("expert_used_count")
    if used > count:
        raise keys.refusal("expert_used_count", f"at most {count}")
    return {"num_experts": count, "num_experts_per_tok": used}


def _width(keys: Keys, name: str, ending: str) -> int:
    """Older files leave it to the tensors."""
    found = (each.shape[-1] for key, each in keys.tensors.items() if key.endswith(ending))
    return keys.size(name, 0, least=0) or next(found, 1)


def _expert_width(keys: Keys) -> int:
    return _width(keys, "expert_feed_forward_length", "ffn_down_exps.weight")


def _layer_types(keys: Keys, period: int) -> list[str]:
    """The last of each period attends to everything."""
    name = "attention.sliding_window_pattern"
    if isinstance(keys.get(name), list):
        slides = keys.sizes(name, least=0)
    else:
        period = keys.size(name, period, least=0)
        slides = [not period or (each + 1) % period for each in range(keys.size("block_count"))]
    return ["sliding_attention" if each else "full_attention" for each in slides]


def _llama(keys: Keys) -> Settings:
    if keys.size("expert_count", 0, least=0):
        keys.choice("expert_weights_norm", True)
        return {"model_type": "mixtral"} | _attention(keys) | _experts(keys)
    return _biased(keys) | {"mlp_bias": keys.has_tensor(*_MLP_BIASES)}


def _qwen2_moe(keys: Keys) -> Settings:
    shared = _width(keys, "expert_shared_feed_forward_length", "ffn_down_shexp.weight")
    return (_attention(keys) | _experts(keys)) | {
        "moe_intermediate_size": _expert_width(keys),
        "shared_expert_intermediate_size": shared,
        "norm_topk_prob": keys.flag("expert_weights_norm", False),
    }


def _qwen3_moe(keys: Keys) -> Settings:
    return (_biased(keys) | _experts(keys)) | {
        "moe_intermediate_size": _expert_width(keys),
        "norm_topk_prob": keys.flag("expert_weights_norm", True),
    }


def _gpt_oss(keys: Keys) -> Settings:
    settings = _attention(keys, truncates=False) | _experts(keys)
    keys.choice("rope.freq_base_swa", settings["rope_parameters"]["rope_theta"])
    return settings | {
        "intermediate_size": _expert_width(keys),
        "sliding_window": keys.size("attention.sliding_window"),
        "layer_types": _layer_types(keys, 2),
    }


def _minimax(keys: Keys) -> Settings:
    keys.choice("expert_weights_norm", True)
    settings = _attention(keys, partial=True) | _experts(keys, _SIGMOID)
    return settings | {"intermediate_size": _expert_width(keys)}


def _deepseek_routing(keys: Keys) -> Settings:
    is_v3 = keys.choice("expert_gating_func", _SOFTMAX, _SIGMOID, 0) == _SIGMOID
    settings = _experts(keys, _SIGMOID if is_v3 else _SOFTMAX)
    count, groups = settings.pop("num_experts"), keys.size("expert_group_count", 1, least=0) or 1
    if count % groups or count < 2 * groups:
        raise keys.refusal("expert_group_count", f"a divisor of {count} that leaves two in each")
    chosen = keys.size("expert_group_used_count", 1, least=0) if groups > 1 else 1
    if chosen > groups or chosen * count < settings["num_experts_per_tok"] * groups:
        raise keys.refusal("expert_group_used_count", f"enough of the {groups} groups")
    settings |= {"n_routed_experts": count, "n_group": groups, "topk_group": chosen}
    if is_v3:
        normalised = keys.flag("expert_weights_norm", False)
        return settings | {"model_type": "deepseek_v3", "norm_topk_prob": normalised}
    keys.choice("expert_weights_norm", False)
    return settings | {"topk_method": "group_limited_greedy" if groups > 1 else "greedy"}


def _deepseek(keys: Keys) -> Settings:
    heads, rank = keys.size("attention.head_count"), keys.size("attention.kv_lora_rank")
    rotated = keys.size("rope.dimension_count")
    # Newer files describe the one head that all queries share, and the real ones by other keys.
    suffix = "_mla" if "attention.key_length_mla" in keys else ""
    if suffix:
        keys.choice("attention.key_length", rank + rotated)
        keys.choice("attention.value_length", rank)
    keys.choice("attention.head_count_kv", 1 if suffix else heads)
    rope = read_rope(keys, rotated)
    if multiplier := keys.number("rope.scaling.yarn_log_multiplier", 0, or_zero=True):
        if rope["rope_type"] != "yarn":
            raise keys.refusal("rope.scaling.type", "yarn, with no other scaling")
        rope |= {"mscale": multiplier * 10, "mscale_all_dim": multiplier * 10}
    return _deepseek_routing(keys) | {
        "num_key_value_heads": heads,
        "rope_parameters": rope,
        "q_lora_rank": keys.size("attention.q_lora_rank", 0, least=0) or None,
        "kv_lora_rank": rank,
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": keys.size(f"attention.key_length{suffix}", least=rotated + 1) - rotated,
        "v_head_dim": keys.size(f"attention.value_length{suffix}"),
        "first_k_dense_replace": keys.size("leading_dense_block_count", 0, least=0),
        "moe_intermediate_size": _expert_width(keys),
        "n_shared_experts": keys.size("expert_shared_count", least=0),
        "routed_scaling_factor": keys.number("expert_weights_scale", 0, or_zero=True) or 1.0,
    }


def _query_scale(keys: Keys, blocks_of_27b: int) -> Settings:
    """No key has it. llama.cpp knows the one size that differs by its depth."""
    is_27b = keys.size("block_count") == blocks_of_27b
    per_head = keys.size("embedding_length") // keys.size("attention.head_count")
    return {"query_pre_attn_scalar": per_head if is_27b else _head(keys)}


def _cap(keys: Keys, name: str, default: float = 0) -> Settings:
    return {name: keys.number(name, default, or_zero=True) or None}


def _gemma2(keys: Keys) -> Settings:
    settings = _biased(keys) | _query_scale(keys, 46)
    keys.choice("rope.freq_base_swa", settings["rope_parameters"]["rope_theta"])
    settings |= _cap(keys, "attn_logit_softcapping", 50.0)
    settings |= _cap(keys, "final_logit_softcapping", 30.0)
    window = keys.size("attention.sliding_window", 4096)
    return settings | {"sliding_window": window, "layer_types": _layer_types(keys, 2)}


def _two_ropes(keys: Keys) -> Settings:
    """Only the layers that attend to everything are scaled."""
    settings = _biased(keys) | _cap(keys, "final_logit_softcapping")
    local = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 10000.0)}
    ropes = {"full_attention": settings["rope_parameters"], "sliding_attention": local}
    types = _layer_types(keys, 6)
    if window := keys.size("attention.sliding_window", 0, least=0):
        settings |= {"sliding_window": window}
    else:
        types = ["full_attention"] * len(types)
    return settings | {"layer_types": types, "rope_parameters": {it: ropes[it] for it in types}}


def _gemma3(keys: Keys) -> Settings:
    return _two_ropes(keys) | _query_scale(keys, 62)


def _gemma4(keys: Keys) -> Settings:
    settings = _two_ropes(keys)
    types, shared = settings["layer_types"], keys.size("attention.shared_kv_layers", 0, least=0)
    if types[-1] != "full_attention":
        raise keys.refusal("attention.sliding_window_pattern", "full attention in the last block")
    own = len(types) - shared
    if own < 1:
        raise keys.refusal("attention.shared_kv_layers", f"less than {len(types)}")
    local = keys.size("attention.key_length_swa")
    keys.choice("attention.value_length_swa", local)
    keys.choice("rope.dimension_count_swa", local)
    heads = keys.sizes("attention.head_count_kv", keys.size("attention.head_count"))
    widths = keys.sizes("feed_forward_length")
    is_doubled = widths == [widths[0]] * own + [2 * widths[0]] * shared
    if not is_doubled and len(set(widths)) > 1:
        raise keys.refusal("feed_forward_length", "the same in all blocks, or twice in shared ones")
    # Files keep the projections that a sharing block never runs.
    for block in range(own, len(types)):
        for name in ("attn_k", "attn_v", "attn_k_norm"):
            keys.tensors.pop(f"blk.{block}.{name}.weight", None)
    if keys.size("expert_count", 0, least=0):
        experts = _experts(keys)
        settings |= {"enable_moe_block": True, "moe_intermediate_size": _expert_width(keys)}
        settings |= {"top_k_experts": experts.pop("num_experts_per_tok")} | experts
    full = [block for block, kind in enumerate(types) if kind == "full_attention"]
    per_layer = keys.tensors.get("per_layer_token_embd.weight")
    return settings | {
        "head_dim": local,
        "num_key_value_heads": heads[0],
        "per_layer_config": {
            block: {"head_dim": settings["head_dim"] if block in full else local}
            | {"num_key_value_heads": count}
            for block, count in enumerate(heads)
        },
        "attention_k_eq_v": f"blk.{full[0]}.attn_v.weight" not in keys.tensors,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": is_doubled and shared > 0,
        "num_kv_shared_layers": shared,
        "hidden_size_per_layer_input": keys.size("embedding_length_per_layer_input", least=0),
        "vocab_size_per_layer_input": per_layer.shape[0] if per_layer else 0,
    }


def _phi2(keys: Keys) -> Settings:
    return _attention(keys, partial=True) | {"layer_norm_eps": keys.epsilon(rms=False)}


def _phi3(keys: Keys) -> Settings:
    settings = _attention(keys, partial=True, as_lists=True)
    name = "original_max_position_embeddings"
    original = keys.size("rope.scaling.original_context_length", 0, least=0)
    return settings | {
        name: settings["rope_parameters"].get(name, original or keys.size("context_length")),
        "sliding_window": keys.size("attention.sliding_window", 0, least=0) or None,
    }


def _falcon(keys: Keys) -> Settings:
    head = _head(keys)
    groups = keys.size("attention.head_count_kv", keys.size("attention.head_count"))
    norms = 1 + keys.has_tensor("attn_norm_2.weight")
    return {
        "rope_parameters": read_rope(keys, head),
        "num_kv_heads": groups,
        "new_decoder_architecture": groups > 1 or norms > 1,
        "num_ln_in_parallel_attn": norms,
        "ffn_hidden_size": _width(keys, "feed_forward_length", "ffn_down.weight"),
        "layer_norm_epsilon": keys.epsilon(rms=False),
    }


def _plain_heads(keys: Keys) -> Settings:
    heads = keys.size("attention.head_count")
    keys.choice("attention.head_count_kv", heads)
    if keys.size("embedding_length") % heads:
        raise keys.refusal("attention.head_count", "a divisor of the embedding's length")
    for name in ("attention.key_length", "attention.value_length"):
        keys.choice(name, keys.size("embedding_length") // heads)
    return {}


def _bloom(keys: Keys) -> Settings:
    keys.choice("attention.max_alibi_bias", 8)
    return _plain_heads(keys)


def _gpt2(keys: Keys) -> Settings:
    inner = _width(keys, "feed_forward_length", "ffn_down.weight")
    return _plain_heads(keys) | {"n_positions": keys.size("context_length"), "n_inner": inner}


def _stablelm(keys: Keys) -> Settings:
    return _attention(keys, partial=True) | {
        "use_qkv_bias": keys.has_tensor(*_QKV_BIASES),
        "qk_layernorm": keys.has_tensor("attn_q_norm.weight"),
        "use_parallel_residual": not keys.has_tensor("ffn_norm.weight"),
    }


def _nemotron(keys: Keys) -> Settings:
    own = {"mlp_bias": keys.has_tensor(*_MLP_BIASES), "norm_eps": keys.epsilon(rms=False)}
    return _biased(keys, partial=True) | own


def _mamba(keys: Keys) -> Settings:
    keys.choice("attention.head_count", 0)
    keys.choice("ssm.inner_size", 2 * keys.size("embedding_length"))
    if keys.flag("ssm.dt_b_c_rms", False):
        return {"model_type": "falcon_mamba", "mixer_rms_eps": keys.epsilon(rms=True)}
    return {}


def _t5(keys: Keys) -> Settings:
    keys.choice("attention.head_count_kv", keys.size("attention.head_count"))
    # Old checkpoints have it, and no implementation reads it.
    keys.tensors.pop("dec.blk.0.cross_attn_rel_b.weight", None)
    is_umt5 = "enc.blk.1.attn_rel_b.weight" in keys.tensors
    ending = "EncoderModel" if keys.prefix == "t5encoder." else "ForConditionalGeneration"
    return {
        "model_type": "umt5" if is_umt5 else "t5",
        "architectures": [("UMT5" if is_umt5 else "T5") + ending],
        "d_kv": _head(keys),
        "num_decoder_layers": keys.size("decoder_block_count", keys.size("block_count")),
        "decoder_start_token_id": keys.size("decoder_start_token_id", 0, least=0),
        "feed_forward_proj": "gated-gelu" if keys.has_tensor("ffn_gate.weight") else "relu",
        "layer_norm_epsilon": keys.epsilon(rms=True),
    }


def _lfm2(keys: Keys) -> Settings:
    heads = keys.sizes("attention.head_count_kv", least=0)
    return _attention(keys) | {
        "num_key_value_heads": max(*heads, 1),
        "layer_types": ["full_attention" if each else "conv" for each in heads],
        "norm_eps": keys.epsilon(rms=True),
        "block_auto_adjust_ff_dim": False,
        "conv_bias": keys.has_tensor("shortconv.in_proj.bias"),
    }


class _Metadata(Mapping[str, Any]):
    """The keys as transformers' builders of configs ask for them, checked on the way."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys

    def __getitem__(self, key: str) -> Any:
        keys, name = self._keys, key.removeprefix(self._keys.prefix)
        if name == key:
            return keys.file.keys.get(key)
        if name.endswith(("epsilon", "freq_base")):
            return keys.number(name)
        if name == "rope.dimension_sections":
            if not isinstance(sections := keys.get(name), list) or len(sections) not in (3, 4):
                raise keys.refusal(name, "four integers")
            return sections
        if name in _OPTIONAL:
            return keys.size(name, 0, least=0) or _OPTIONAL[name]
        return keys.size(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys.file.keys)

    def __len__(self) -> int:
        return len(self._keys.file.keys)


def _qwen35(keys: Keys) -> Settings:
    from transformers.integrations.gguf import get_gguf_config

    settings: Settings = get_gguf_config(_Metadata(keys), ())  # type: ignore[arg-type]
    settings["rope_parameters"] |= read_rope(keys, _head(keys), partial=True)
    value_heads = settings["linear_num_value_heads"]
    keys.choice("ssm.inner_size", settings["linear_value_head_dim"] * value_heads)
    if value_heads % settings["linear_num_key_heads"]:
        raise keys.refusal("ssm.group_count", f"a divisor of {value_heads}")
    if "attention.recurrent_layers" in keys:
        recurs = keys.sizes("attention.recurrent_layers", least=0)[: settings["num_hidden_layers"]]
        settings["layer_types"] = ["linear_attention" if it else "full_attention" for it in recurs]
    return settings | (_experts(keys) if "num_experts" in settings else {})


class Architecture(NamedTuple):
    model_type: str
    settings: Callable[[Keys], Settings]
    undo: layouts.Undo = layouts.as_stored
    # Whose table of keys in transformers it shares, if it has none under its `model_type`.
    table: str | None = None


ARCHITECTURES = {
    "bloom": Architecture("bloom", _bloom, layouts.heads_together),
    "deci": Architecture("llama", _llama, layouts.halves_apart),
    "deepseek2": Architecture("deepseek_v2", _deepseek, table="qwen2"),
    "falcon": Architecture("falcon", _falcon, layouts.heads_together),
    "gemma": Architecture("gemma", _biased, layouts.norms_less_one, "gemma2"),
    "gemma2": Architecture("gemma2", _gemma2, layouts.norms_less_one),
    "gemma3": Architecture("gemma3_text", _gemma3, layouts.norms_less_one, "gemma3"),
    "gemma4": Architecture("gemma4_text", _gemma4, table="gemma4"),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss),
    "gpt2": Architecture("gpt2", _gpt2),
    "lfm2": Architecture("lfm2", _lfm2),
    "llama": Architecture("llama", _llama, layouts.halves_apart),
    "mamba": Architecture("mamba", _mamba, layouts.decay_as_logarithm),
    "minimax-m2": Architecture("minimax_m2", _minimax),
    "nemotron": Architecture("nemotron", _nemotron, layouts.norms_less_one),
    "phi2": Architecture("phi", _phi2, table="stablelm"),
    "phi3": Architecture("phi3", _phi3),
    "qwen2": Architecture("qwen2", _attention),
    "qwen2moe": Architecture("qwen2_moe", _qwen2_moe),
    "qwen3": Architecture("qwen3", _biased),
    "qwen35": Architecture("qwen3_5_text", _qwen35, layouts.by_transformers),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen35, layouts.by_transformers),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe),
    "stablelm": Architecture("stablelm", _stablelm),
    "starcoder2": Architecture("starcoder2", _attention),
    "t5": Architecture("t5", _t5),
    "t5encoder": Architecture("t5", _t5),
}
