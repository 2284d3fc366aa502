"""The models that are timed. A GPU runs Llama-3-8B's shapes with random weights, and a CPU a small
pretrained model."""

from typing import Any

import fly_torch
import peers
import torch
import transformers
from torch import nn

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_3_8B: dict[str, Any] = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
# These have no quantiser here. The bytes of 256 weights, and which float16s of them are scales.
_K_BLOCKS = {"gguf_q4_k": (144, [0, 1]), "gguf_q6_k": (210, [104])}


def _format_of(variant: str, name: str, layers: int) -> str:
    """Q4_K_M gives 6 bits to the head, and to two of the matrices in half of the layers."""
    if variant != "q4_k_m":
        return variant
    if name.endswith(("v_proj", "down_proj")):
        at, eighth = int(name.split(".")[2]), layers // 8
        if not eighth <= at < 7 * layers // 8 or (at - eighth) % 3 == 2:
            return "gguf_q6_k"
    return "gguf_q6_k" if name == "lm_head" else "gguf_q4_k"


def packed(layer: nn.Linear, format: str) -> nn.Module:
    """A mode of activations may follow the format, after a comma."""
    if not format.startswith("gguf_"):
        format, _, mode = format.partition(",")
        return fly_torch.quantize_(nn.Sequential(layer), format, activations=mode or None)[0]
    size, scales = _K_BLOCKS[format]
    shape = layer.out_features, layer.in_features // 256, size
    blocks = torch.randint(256, shape, dtype=torch.uint8, device=layer.weight.device)
    blocks.view(torch.float16)[..., scales] = 2**-14
    return fly_torch.PackedLinear([blocks.flatten(1)], format)


def _random_llama(device: str, variant: str, layers: int) -> Any:
    """Packed layer by layer, so that the whole is never in memory unpacked."""
    config = transformers.LlamaConfig(num_hidden_layers=layers, **LLAMA_3_8B)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
    with torch.device(device):
        model.model.rotary_emb = type(model.model.rotary_emb)(config)
    for name in [name for name, each in model.named_modules() if hasattr(each, "weight")]:
        layer: Any = model.get_submodule(name)
        if variant == "tinygemm" and isinstance(layer, nn.Linear):
            model.set_submodule(name, peers.TinygemmLinear(*layer.weight.shape))
            continue
        layer.to_empty(device=device).weight.data.normal_(mean=layer.weight.ndim == 1, std=0.02)
        if variant != "bf16" and isinstance(layer, nn.Linear):
            model.set_submodule(name, packed(layer, _format_of(variant, name, layers)))
    return model.eval()


def random_gpt_oss(device: str, layers: int) -> Any:
    """gpt-oss-20b as published: experts in MXFP4, and all else in bfloat16."""
    config = transformers.GptOssConfig(num_hidden_layers=layers, num_local_experts=32)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return fly_torch.quantize_(model.eval(), "mxfp4", skip=["*.self_attn", "lm_head", "*.router"])


def small_model(variant: str) -> Any:
    dtype = torch.float32 if variant == "fp32" else torch.bfloat16
    model = transformers.AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=dtype)
    if variant in ("fp32", "bf16"):
        return model
    format, _, mode = variant.partition(",")
    return fly_torch.quantize_(model, format, activations=mode or None)


def model_for(device: str, variant: str, layers: int) -> Any:
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    return small_model(variant) if device == "cpu" else _random_llama(device, variant, layers)


def describe(device: str, layers: int) -> str:
    return (
        SMALL_MODEL if device == "cpu" else f"Llama-3-8B's shapes, {layers} layers, random weights"
    )
