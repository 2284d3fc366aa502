"""Any of transformers' architectures, made small by the names of its settings."""

import contextlib
import copy
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

TASKS = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MASKED_LM", "TEXT_ENCODING", "IMAGE_CLASSIFICATION")
# The model type of each class.
CLASSES = {
    name: model_type
    for task in TASKS
    for model_type, names in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items()
    for name in ([names] if isinstance(names, str) else names)
}
_MOST_PARAMETERS = 40e6
_VOCABULARY = 256
_LAYERS = r"(num|n)_(\w+_)?layers?|(en|de)coder_layers|depth|num_blocks"
# The first that matches a name gives the most that it may be.
_SIZES = {
    r".*vocab(_size.*)?": _VOCABULARY,
    r"(qk_(nope|rope)_head_dim|rotary_dim)": 16,
    r".*(head_dim|head_size|dim_head|kv_channels)|d_kv|d_head": 32,
    r"index_(topk|pool_size|num_local_tokens)": 16,
    r".*(_heads?|_head_count)(_\w+)?|n_?heads?": 2,
    r".*(per_tok(en)?|top_?k|moe_k)": 2,
    r".*(n_groups?|topk_group|shared_experts?)": 1,
    r".*_experts": 4,
    r".*(intermediate|ffn|inner|d_ff|mlp_dim|_ff$|dff).*": 128,
    r".*(hidden_(size|dim)|embed(ding)?_(size|dim)|_rank|projection_dim|_width|_hidden)\w*": 64,
    r"d_model|n_embd|dim|emb_dim|width|output_dim|d_embed": 64,
    r".*(state_size|d_state|chunk_size)": 16,
    r"max_position_embeddings|n_positions|max_seq_len": 512,
}
# For settings that have no default, though the model needs one.
_ABSENT = {
    "head_dim": 32,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "vocab_size": _VOCABULARY,
    "vocabulary_map": {"<image>": 255},
    "default_language": "en_XX",
}
# Some heads' sizes must add up to a width.
_RECIPES = [
    {"layers": 2},
    {"layers": 4},
    {"layers": 2, "heads": 4},
    {"layers": 8},
    {"layers": 2, "wide": 2},
    {"layers": 4, "wide": 4},
    {"layers": 2, "fill": True},
    {"layers": 48, "fill": True},
]


def _shrunk(fields, layers, heads=2, wide=1, fill=False):
    fields = dict(fields)
    counts = [it for key, it in fields.items() if re.fullmatch(_LAYERS, key) and type(it) is int]
    for key, value in fields.items():
        most = next((it for name, it in _SIZES.items() if re.fullmatch(name, str(key))), None)
        if fill and value is None and key != "layer_types":
            fields[key] = _ABSENT.get(key)
        elif key == "attn_config":
            fields[key] = {"rope_theta": 1e4} | value | {"clip_qkv": 8.0}
        elif key == "layer_types" and "full_attention" not in (value or ()) and fill:
            fields[key] = [*(value or ["conv"] * layers)[: layers - 1], "full_attention"]
        elif key == "mamba_d_head":
            fields[key] = "auto"
        elif key == "per_layer_config" and value:
            fields[key] = {at: it for at, it in value.items() if int(at) < layers}
        elif isinstance(value, dict) and all(isinstance(each, str) for each in value):
            fields[key] = _shrunk(value, layers, heads, wide, fill)
        elif isinstance(value, list) and len(value) in counts and len(value) > layers:
            # A layer of another kind is kept, if there is one.
            other = next((each for each in value if each != value[0]), value[0])
            fields[key] = [*value[: layers - 1], other]
        elif key == "mrope_section" and wide == 1:
            fields[key] = [16 - 5 * (len(value) - 1)] + [5] * (len(value) - 1)
        elif key == "depths" and isinstance(value, list):
            fields[key] = [1 if type(each) is int else each for each in value]
        elif type(value) is not int:
            continue
        elif re.search(r"token_(id|index)$|^(pad|bos|eos|mask|unk)_index$", key):
            fields[key] = value if value < _VOCABULARY else _VOCABULARY - 1 - value % 100
        elif re.fullmatch(r"first_k_dense_replace|num_dense_layers", key):
            fields[key] = min(value, 1)
        elif re.fullmatch(r"num_kv_shared_layers|num_nextn_predict_layers", key):
            fields[key] = 0
        elif re.fullmatch(_LAYERS, key):
            fields[key] = min(value, layers)
        elif most and "head" in key:
            fields[key] = min(value, heads if most == 2 else most * wide)
        elif most:
            fields[key] = min(value, most * (wide if most in (64, 128) else 1))
    return fields


def _image(config):
    config = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    size = getattr(config, "image_size", None) or 64
    size = (size, size) if isinstance(size, int) else size
    return torch.randn(1, getattr(config, "num_channels", 3), *size)


def _inputs(model):
    """Text alone, wherever the model takes that."""
    takes, ids = inspect.signature(model.forward).parameters, torch.arange(3, 11)[None]
    inputs = {key: ids for key in takes if key.endswith("input_ids")}
    pixels = takes.get("pixel_values")
    if "input_ids" not in takes or (pixels and pixels.default is pixels.empty):
        inputs["pixel_values"] = _image(model.config)
    return inputs | ({"use_cache": False} if "use_cache" in takes else {})


@torch.no_grad()
def logits_of(model, inputs):
    # Some models draw random numbers even when they are not training.
    torch.manual_seed(0)
    return model(**inputs)[0]


@torch.no_grad()
def image_features(model):
    """Text alone does not run a vision tower."""
    torch.manual_seed(0)
    size = getattr(model.config.vision_config, "patch_size", None)
    if "image_grid_thw" in inspect.signature(model.get_image_features).parameters:
        frames = getattr(model.config.vision_config, "temporal_patch_size", 1)
        inputs = torch.randn(16, 3 * frames * size**2), torch.tensor([[1, 4, 4]])
    else:
        inputs = (_image(model.config),)
    return model.get_image_features(*inputs).pooler_output[0]


def _candidates(kind):
    default = transformers.AutoConfig.for_model(CLASSES[kind.__name__])
    if not isinstance(default, kind.config_class):
        default = kind.config_class()
    for recipe in _RECIPES:
        with contextlib.suppress(Exception):
            yield type(default).from_dict(_shrunk(default.to_dict(), **recipe))
    yield default


def _built(kind, config):
    with torch.device("meta"):
        skeleton = kind(copy.deepcopy(config))
    if sum(it.numel() for it in (*skeleton.parameters(), *skeleton.buffers())) > _MOST_PARAMETERS:
        raise ValueError("it is large")
    model = kind(config).eval()
    # Biases and gates that start as zeros would hide a tensor that went astray.
    for each in model.parameters():
        if each.is_floating_point():
            each.data += 0.02 * torch.randn_like(each)
    inputs = _inputs(model)
    if not logits_of(model, inputs).isfinite().all():
        raise ValueError("its logits are not finite")
    return model, inputs


def small_model(name):
    """A model that runs, and its inputs."""
    kind, errors = getattr(transformers, name), []
    for config in _candidates(kind):
        try:
            return _built(kind, config)
        except Exception as error:
            errors.append(f"{error!r:.150}")
    raise ValueError("; ".join(dict.fromkeys(errors)))
