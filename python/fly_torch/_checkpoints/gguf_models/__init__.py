"""A GGUF file of the Llama family."""

from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers import AutoConfig

from fly_torch._checkpoints.stored import Checkpoint
from fly_torch._formats import FORMATS

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
_PLAIN = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def _map_tensors(path: Path) -> tuple[str, int | None, dict[str, Tensor], dict[str, str]]:
    """The architecture, any size of a head, the tensors, and the packed ones' formats."""
    try:
        reader = gguf.GGUFReader(path, "c")
        architecture = reader.fields["general.architecture"].contents()
    except (ValueError, IndexError, KeyError) as error:
        raise ValueError(f"{path} is truncated, or is no GGUF file: {error}") from None
    if architecture not in _ARCHITECTURES:
        raise ValueError(
            f"the GGUF architecture {architecture!r} is not supported: expected one of "
            + ", ".join(_ARCHITECTURES)
        )
    head, scaling = (
        field.contents() if (field := reader.get_field(f"{architecture}.{name}")) else None
        for name in ("attention.key_length", "rope.scaling.type")
    )
    if scaling not in (None, "none"):
        raise ValueError(f"the GGUF position scaling {scaling!r} is not supported")
    tensors, formats = {}, {}
    for each in reader.tensors:
        kind, data = each.tensor_type.name, torch.from_numpy(each.data)
        tensors[each.name] = data.view(_PLAIN.get(kind, data.dtype))
        if kind not in _PLAIN:
            formats[each.name] = f"gguf_{kind.lower()}"
            if formats[each.name] not in FORMATS:
                raise ValueError(f"{each.name} has the GGUF type {kind}, which is not supported")
    return architecture, head, tensors, formats


def _halves_apart(rows: Tensor, heads: int) -> Tensor:
    """Llama's files keep the two rows that rotate together side by side."""
    return torch.unflatten(rows, 0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)


def read(path: Path) -> Checkpoint:
    architecture, head, stored, formats = _map_tensors(path)
    config = AutoConfig.from_pretrained(path.parent, gguf_file=path.name)
    if head:
        config.head_dim = head
    if "output.weight" not in stored and "token_embd.weight" in formats:
        config.tie_word_embeddings = False
        stored["output.weight"] = stored["token_embd.weight"]
        formats["output.weight"] = formats["token_embd.weight"]
    checkpoint = Checkpoint(config, {})
    names = gguf.get_tensor_name_map(_ARCHITECTURES[architecture], config.num_hidden_layers)
    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}
    packed = {}
    for key in checkpoint.skeleton.state_dict():
        name = names.get_name(key, (".weight", ".bias"))
        if name not in stored:
            if name == "output.weight" and config.tie_word_embeddings:
                continue
            raise ValueError(f"the tensor {name or key} is missing from {path}")
        tensor = stored.pop(name)
        if architecture == "llama" and (count := heads.get(name.split(".")[-2])):
            tensor = _halves_apart(tensor, count)
        if name in formats:
            packed[key.removesuffix(".weight")] = formats[name], [tensor]
        else:
            checkpoint.tensors[key] = tensor
    for name, (format, parts) in packed.items():
        checkpoint.add(name, format, parts)

    if (factors := stored.pop("rope_freqs.weight", None)) is not None:

        def stretch_positions(model: Any) -> None:
            for name, frequencies in model.model.rotary_emb.named_buffers():
                if name.endswith("inv_freq"):
                    setattr(model.model.rotary_emb, name, frequencies / factors.to(frequencies))

        checkpoint.finish = stretch_positions
    for name in stored:
        raise ValueError(f"{path} has the tensor {name}, for which the model has no place")
    return checkpoint
