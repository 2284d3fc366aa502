"""Tiny models of each architecture, and the GGUF files that llama.cpp's converter makes of them.

Every weight is a multiple of `STEP` that four bits hold, so blocks store it exactly in any layout.
"""

import copy
import re
from dataclasses import dataclass

import gguf
import numpy as np
import torch
import transformers

from support.targets import call_packed

TYPE = gguf.GGMLQuantizationType
STEP = 2.0**-5
WORDS = ["<unk>", "<s>", "</s>", *(f"<0x{each:02X}>" for each in range(256))]
WORDS += [f"<w{each}>" for each in range(288 - len(WORDS))]
TOKENS = torch.randint(3, 259, (1, 20), generator=torch.Generator().manual_seed(1))


def rope(kind="default", **rest):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0} | rest}


def yarn(**rest):
    return rope("yarn", factor=4.0, original_max_position_embeddings=64, **rest)


_WIDTHS = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_PLAIN = _WIDTHS | {"intermediate_size": 128, "max_position_embeddings": 256} | rope()
_GROUPED = _PLAIN | {"num_key_value_heads": 2}
_LLAMA = _GROUPED | {"rms_norm_eps": 0.01}
_WIDE = _LLAMA | {"head_dim": 32}
_HALF = rope(partial_rotary_factor=0.5)
_ROUTED = {"num_experts": 4, "num_experts_per_tok": 2}
_MOE = _ROUTED | {"moe_intermediate_size": 64}
_WINDOW = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _WIDE | _WINDOW | {"query_pre_attn_scalar": 32, "final_logit_softcapping": 3.0}
_LOCAL = {"sliding_attention": {"rope_type": "default", "rope_theta": 50.0}}
_STILL = rope("proportional", partial_rotary_factor=0.25)["rope_parameters"]
_GEMMA4 = _WIDE | _WINDOW | {"global_head_dim": 64, "final_logit_softcapping": 3.0}
_GEMMA4 |= {"rope_parameters": _LOCAL | {"full_attention": _STILL}}
_FALCON = _WIDTHS | rope() | {"layer_norm_epsilon": 0.01}
_T5 = {"d_model": 64, "d_kv": 32, "d_ff": 128, "num_layers": 2, "num_heads": 2}
_T5 |= {"layer_norm_epsilon": 0.01, "decoder_start_token_id": 0}
_FLAN = _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
_MAMBA = {"hidden_size": 64, "num_hidden_layers": 2, "state_size": 8, "time_step_rank": 32}
_MAMBA |= {"layer_norm_epsilon": 0.01}
_DEEPSEEK = _PLAIN | {"num_key_value_heads": 4, "kv_lora_rank": 64, "qk_rope_head_dim": 16}
_DEEPSEEK |= {"qk_nope_head_dim": 32, "v_head_dim": 16, "first_k_dense_replace": 1}
_DEEPSEEK |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_DEEPSEEK |= {"routed_scaling_factor": 1.5} | yarn(mscale=0.707, mscale_all_dim=0.707)
_HYBRID = _WIDE | {"layer_types": ["linear_attention", "full_attention"]}
_HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
_HYBRID |= {"linear_num_value_heads": 4}
_HYBRID |= rope(partial_rotary_factor=0.5, mrope_section=[3, 3, 2], mrope_interleaved=True)

# The architecture in the file, the type in transformers, and its settings.
MODELS = {
    "bloom": ("bloom", "bloom", _WIDTHS | {"layer_norm_epsilon": 0.01}),
    "deci": ("deci", "llama", _LLAMA),
    "deepseek-v2": ("deepseek2", "deepseek_v2", _DEEPSEEK | {"q_lora_rank": None}),
    "deepseek-v3": (
        "deepseek2",
        "deepseek_v3",
        _DEEPSEEK | {"q_lora_rank": 64, "n_group": 2, "topk_group": 1},
    ),
    "falcon-7b": ("falcon", "falcon", _FALCON),
    "falcon-40b": (
        "falcon",
        "falcon",
        _FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2},
    ),
    "falcon-mamba": ("mamba", "falcon_mamba", _MAMBA | {"mixer_rms_eps": 0.01}),
    "flan-t5": ("t5", "t5", _FLAN | {"num_decoder_layers": 1}),
    "gemma": ("gemma", "gemma", _WIDE),
    "gemma2": ("gemma2", "gemma2", _GEMMA | {"attn_logit_softcapping": 4.0}),
    "gemma3": (
        "gemma3",
        "gemma3_text",
        _GEMMA
        | {"rope_parameters": _LOCAL | {"full_attention": {"rope_type": "linear", "factor": 8.0}}},
    ),
    "gemma4-shared": (
        "gemma4",
        "gemma4_text",
        _GEMMA4
        | {"num_hidden_layers": 4, "layer_types": _WINDOW["layer_types"] * 2}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "intermediate_size": 64}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": len(WORDS)},
    ),
    "gemma4-experts": (
        "gemma4",
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
        | {"num_global_key_value_heads": 1, "enable_moe_block": True, "num_experts": 4}
        | {"top_k_experts": 2, "moe_intermediate_size": 64},
    ),
    "gpt-oss": (
        "gpt-oss",
        "gpt_oss",
        _WIDE | _ROUTED | _WINDOW | yarn(truncate=False) | {"intermediate_size": 64},
    ),
    "gpt2": ("gpt2", "gpt2", _WIDTHS | {"n_positions": 256, "layer_norm_epsilon": 0.01}),
    "lfm2": (
        "lfm2",
        "lfm2",
        _GROUPED
        | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
        | {"norm_eps": 0.01},
    ),
    "llama": ("llama", "llama", _WIDE | {"attention_bias": True, "mlp_bias": True}),
    "llama-tied": ("llama", "llama", _LLAMA | {"tie_word_embeddings": True}),
    "mamba": ("mamba", "mamba", _MAMBA),
    "minimax-m2": ("minimax-m2", "minimax_m2", _WIDE | _ROUTED | _HALF | {"intermediate_size": 64}),
    "mixtral": ("llama", "mixtral", _LLAMA | _ROUTED | {"intermediate_size": 64}),
    "nemotron": ("nemotron", "nemotron", _GROUPED | _HALF | {"norm_eps": 0.01}),
    "phi2": ("phi2", "phi", _PLAIN | _HALF | {"layer_norm_eps": 0.01}),
    "phi3": ("phi3", "phi3", _LLAMA | rope(partial_rotary_factor=0.75)),
    "qwen2": ("qwen2", "qwen2", _LLAMA),
    "qwen2-moe": (
        "qwen2moe",
        "qwen2_moe",
        _LLAMA | _MOE | {"shared_expert_intermediate_size": 128},
    ),
    "qwen3": ("qwen3", "qwen3", _WIDE),
    "qwen3-moe": ("qwen3moe", "qwen3_moe", _WIDE | _MOE | {"norm_topk_prob": True}),
    "qwen35": ("qwen35", "qwen3_5_text", _HYBRID),
    "qwen35-moe": (
        "qwen35moe",
        "qwen3_5_moe_text",
        _HYBRID | _MOE | {"shared_expert_intermediate_size": 128},
    ),
    "stablelm": ("stablelm", "stablelm", _GROUPED | _HALF | {"use_qkv_bias": True}),
    "stablelm-12b": (
        "stablelm",
        "stablelm",
        _GROUPED | _HALF | {"qk_layernorm": True, "use_parallel_residual": True},
    ),
    "starcoder2": ("starcoder2", "starcoder2", _GROUPED | {"norm_epsilon": 0.01}),
    "t5": ("t5", "t5", _T5),
    "umt5-encoder": ("t5encoder", "umt5", _FLAN),
}

# Each key, and the settings that may hold its value.
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size d_ff ffn_hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim d_kv",
    "attention.value_length": "head_dim d_kv",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.relative_buckets_count": "relative_attention_num_buckets",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "decoder_block_count": "num_decoder_layers",
    "expert_count": "num_experts num_local_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "first_k_dense_replace",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "conv_kernel linear_conv_kernel_dim",
    "ssm.state_size": "state_size linear_key_head_dim",
    "ssm.time_step_rank": "time_step_rank linear_num_value_heads",
    "ssm.group_count": "linear_num_key_heads",
}
_SCALING = {
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
}


def _rope_keys(parameters, head):
    keys = {"rope.freq_base": parameters["rope_theta"]}
    share = 1 if parameters == _STILL else parameters.get("partial_rotary_factor", 1)
    keys["rope.dimension_count"] = int(head * share)
    if parameters["rope_type"] in ("linear", "yarn"):
        keys["rope.scaling.type"] = parameters["rope_type"]
        own = parameters.keys() & _SCALING.keys()
        keys |= {f"rope.scaling.{_SCALING[each]}": parameters[each] for each in sorted(own)}
    if "mscale_all_dim" in parameters:
        keys["rope.scaling.yarn_log_multiplier"] = 0.1 * parameters["mscale_all_dim"]
    return keys


def _keys(architecture, config):
    has = config.to_dict()
    has |= {name: has[own] for name, own in config.attribute_map.items() if own in has}
    keys = {"context_length": 256}
    for key, names in _KEYS.items():
        keys.update((key, has[name]) for name in names.split() if has.get(name))
    for name in has.keys() & {"norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_epsilon"}:
        rms = "rms_" * (architecture in ("lfm2", "mamba", "t5", "t5encoder"))
        keys[f"attention.layer_norm_{rms}epsilon"] = has[name]
    if parameters := has.get("rope_parameters"):
        head = has.get("head_dim") or has["hidden_size"] // has["num_attention_heads"]
        head *= 1 + (architecture == "gemma4")
        keys |= _rope_keys(parameters.get("full_attention", parameters), head)
        if local := parameters.get("sliding_attention"):
            keys["rope.freq_base_swa"] = local["rope_theta"]
    if architecture in ("gemma3", "gemma4"):
        slides = [each == "sliding_attention" for each in config.layer_types]
        keys["attention.sliding_window_pattern"] = slides if architecture == "gemma4" else 2
    if architecture == "gemma4":
        layers = [config.per_layer_config[each] for each in range(len(slides))]
        doubled = [has["use_double_wide_mlp"] and it == "reuse" for it in config.kv_sharing_modes]
        keys |= {
            f"attention.{it}_length{end}": 32 if end else 64
            for it in ("key", "value")
            for end in ("", "_swa")
        }
        keys["attention.head_count_kv"] = [each.num_key_value_heads for each in layers]
        keys["feed_forward_length"] = [has["intermediate_size"] * (1 + it) for it in doubled]
        keys["embedding_length_per_layer_input"] = has["hidden_size_per_layer_input"]
        keys["rope.dimension_count_swa"] = 32
    if architecture == "deepseek2":
        keys |= {"attention.head_count_kv": 1, "attention.key_length": 80}
        keys |= {"attention.value_length": 64, "attention.key_length_mla": 48}
        keys |= {"attention.value_length_mla": 16, "attention.q_lora_rank": has["q_lora_rank"] or 0}
        if config.model_type == "deepseek_v3":
            keys |= {"expert_gating_func": 2, "expert_weights_norm": True}
    if architecture.startswith("qwen35"):
        keys |= {"rope.dimension_sections": [3, 3, 2, 0], "full_attention_interval": 2}
    return keys | {
        "bloom": {"feed_forward_length": 256},
        "gpt2": {"feed_forward_length": 256},
        "gpt-oss": {"expert_feed_forward_length": 64},
        "lfm2": {"attention.head_count_kv": [0, 2]},
        "mamba": {"feed_forward_length": 0, "attention.head_count": 0, "ssm.inner_size": 128}
        | {"ssm.dt_b_c_rms": config.model_type == "falcon_mamba"},
        "minimax-m2": {"expert_feed_forward_length": 64, "expert_gating_func": 2},
        "qwen35": {"ssm.inner_size": 64},
        "qwen35moe": {"ssm.inner_size": 64},
        "t5": {"decoder_start_token_id": 0},
    }.get(architecture, {})


def _regrouped(architecture, state):
    """By names that the gguf package knows."""
    for key, tensor in state.items():
        if experts := re.fullmatch(r"(.*experts\.)(gate_up|down)_proj(_bias)?", key):
            stem, kind, end = experts[1], experts[2], ".bias" if experts[3] else ".weight"
            if architecture == "gpt-oss" and end == ".weight":
                tensor = tensor.mT
            stem = stem.replace("block_sparse_moe", "mlp")
            if kind == "down" or architecture == "gemma4":
                yield f"{stem}{kind}_proj{end}", tensor
                continue
            is_mixed = architecture == "gpt-oss"
            halves = (tensor[:, ::2], tensor[:, 1::2]) if is_mixed else tensor.chunk(2, 1)
            yield from zip((f"{stem}gate_proj{end}", f"{stem}up_proj{end}"), halves, strict=True)
        elif key.endswith("kv_b_proj.weight"):
            keys, values = torch.unflatten(tensor, 0, (4, -1)).split([32, 16], 1)
            yield key.replace("kv_b", "k_b"), keys.mT
            yield key.replace("kv_b", "v_b"), values
        elif ".norms." in key:
            stem = key.partition(".norms.")[0]
            rows = [each for name, each in state.items() if name.startswith(f"{stem}.")]
            yield f"{stem}.weight", torch.stack(rows)
        else:
            key = re.sub(r"(sinks|layer_scalar)$", r"\1.weight", key)
            key = re.sub(r"(gate\.)?e_score_correction_bias", "gate.e_score_correction.bias", key)
            yield key.replace("dt_bias", "dt_proj.bias"), tensor


def _tiled(tensor, dim, start=0):
    """Qwen3.5's four value heads, of which two in a row share a key head."""
    rest, values = tensor.split([start, tensor.shape[dim] - start], dim)
    return torch.cat([rest, *(values.chunk(4, dim)[each] for each in (0, 2, 1, 3))], dim)


def _converted(architecture, config, name, tensor):
    kind = name.split(".")[2] if name.startswith("blk.") else name
    if architecture in ("llama", "deci") and kind in ("attn_q", "attn_k"):
        heads = config.num_attention_heads if kind == "attn_q" else config.num_key_value_heads
        return tensor[torch.arange(len(tensor)).view(heads, 2, -1).mT.flatten()]
    if architecture in ("bloom", "falcon") and kind == "attn_qkv":
        groups = torch.arange(len(tensor)).view((len(tensor) - 64) // 32, -1, 16)
        kinds = groups[:, :-2], groups[:, -2], groups[:, -1]
        return tensor[torch.cat([each.flatten() for each in kinds])]
    if architecture == "gpt2" and name.startswith("blk.") and tensor.ndim == 2:
        return tensor.T
    is_offset = architecture in ("gemma", "gemma2", "gemma3", "nemotron", "qwen35", "qwen35moe")
    if is_offset and name.endswith("norm.weight") and kind != "ssm_norm":
        return tensor + 1
    tensor = -tensor.exp() if kind == "ssm_a" else tensor
    tensor = tensor.squeeze() if "conv" in kind or kind == "ffn_gate_inp_shexp" else tensor
    if architecture.startswith("qwen35") and name.startswith("blk.0."):
        if kind in ("attn_qkv", "ssm_conv1d"):
            return _tiled(tensor, 0, 64)
        if kind in ("attn_gate", "ssm_a", "ssm_alpha", "ssm_beta", "ssm_dt", "ssm_out"):
            return _tiled(tensor, int(kind == "ssm_out"))
    return tensor


def _tensors(architecture, model):
    known = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture], model.config.num_hidden_layers)
    state = dict(model.named_parameters())
    state |= {key: each for key, each in model.named_buffers() if key in model.state_dict()}
    tensors = {}
    for key, tensor in _regrouped(architecture, {key: it.detach() for key, it in state.items()}):
        if router := re.search(r"(\d+)\.router\.(per_expert_)?scale", key):
            name = f"blk.{router[1]}.ffn_{'down_exps' if router[2] else 'gate_inp'}.scale"
        else:
            spellings = key, key.removeprefix("transformer.")
            name = next(
                filter(None, (names.get_name(it, (".weight", ".bias")) for it in spellings))
            )
        tensors[name] = _converted(architecture, model.config, name, tensor)
    if architecture == "gemma4":
        tensors["rope_freqs.weight"] = torch.tensor([1.0] * 8 + [1e30] * 24)
    return tensors


def _blocks(values, kind):
    codes = (values / STEP).round().numpy().astype(np.int8).reshape(*values.shape[:-1], -1, 32)
    if kind == TYPE.Q4_0:
        codes = codes[..., :16] + 8 | codes[..., 16:] + 8 << 4
    scales = np.full((*codes.shape[:-1], 1), STEP, np.float16).view(np.uint8)
    blocks = np.concatenate([scales, codes.view(np.uint8)], -1).reshape(*values.shape[:-1], -1)
    assert np.array_equal(gguf.dequantize(blocks, kind), values)
    return blocks


_STAYS_DENSE = re.compile(r"norm|bias|ffn_gate_inp|ssm_a$|conv|position|rel_b")


def logits(model):
    own = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return call_packed(model, input_ids=TOKENS, **own)[0]


def assert_close(found, right, tolerance=2e-4):
    assert right.std() > 0.05 and found.shape == right.shape
    assert (found - right).abs().max() <= tolerance * right.abs().max()


@dataclass
class Twin:
    model: transformers.PreTrainedModel
    architecture: str
    # Without the architecture's prefix, unless a name starts with "/".
    keys: dict
    # Each is floats, or an array and its type.
    tensors: dict

    def is_packed(self, name):
        return self.tensors[name].ndim > 1 and not _STAYS_DENSE.search(name)

    def write(self, folder, packed=True, **options):
        writer = gguf.GGUFWriter(folder / "model.gguf", self.architecture, **options)
        adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
        for key, value in self.keys.items():
            adder = (adders | {str: writer.add_string}).get(type(value), writer.add_array)
            adder(key[1:] if key[0] == "/" else f"{self.architecture}.{key}", value)
        writer.add_tokenizer_model("llama")
        writer.add_token_list(WORDS)
        writer.add_token_types([2, 3, 3, *[6] * 256, *[5] * (len(WORDS) - 259)])
        for name, tensor in self.tensors.items():
            if isinstance(tensor, tuple):
                writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
            elif packed and self.is_packed(name):
                # The halves of experts differ in type, as they may in real files.
                kind = TYPE.Q4_0 if "ffn_gate_exps" in name else TYPE.Q8_0
                writer.add_tensor(name, _blocks(tensor, kind), raw_dtype=kind)
            else:
                writer.add_tensor(name, tensor.contiguous().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return min(folder.glob("model*.gguf"))


def twin(name, **changes):
    architecture, model_type, settings = MODELS[name]
    ids = {"vocab_size": len(WORDS), "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        model_type, **copy.deepcopy(settings | ids | changes)
    )
    kind = {
        "t5": transformers.AutoModelForSeq2SeqLM,
        "t5encoder": transformers.AutoModelForTextEncoding,
    }.get(architecture, transformers.AutoModelForCausalLM)
    torch.manual_seed(0)
    model = kind.from_config(config, attn_implementation="eager").eval()
    if name == "flan-t5":
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    generator = torch.Generator().manual_seed(0)
    for tensor in model.state_dict().values():
        if tensor.ndim > 1:
            tensor.copy_(torch.randint(-7, 8, tensor.shape, generator=generator) * STEP)
        else:
            tensor.add_(torch.randn(tensor.shape, generator=generator) * 0.2)
    return Twin(model, architecture, _keys(architecture, config), _tensors(architecture, model))
