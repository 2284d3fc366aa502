"""Undoes what llama.cpp's converter did to single tensors. Rows move without being decoded."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fly_torch._checkpoints.gguf_files import GgufTensor


class Weight(NamedTuple):
    tensor: GgufTensor
    # As a packed layer has it.
    order: Tensor | None = None


# Given the architecture's name and the config, a function of a tensor and its name in the file.
Undo = Callable[[str, Any], Callable[[str, GgufTensor], Weight]]


def dense(values: Tensor) -> GgufTensor:
    return GgufTensor(values, None, tuple(values.shape))


def _on(ending: tuple[str, ...], change: Callable[[Any, GgufTensor], GgufTensor]) -> Undo:
    def undo(_architecture: str, config: Any) -> Callable[[str, GgufTensor], Weight]:
        return lambda name, it: Weight(change(config, it) if name.endswith(ending) else it)

    return undo


def _halves_apart(config: Any, tensor: GgufTensor) -> GgufTensor:
    """Llama's files keep the two rows that rotate together side by side."""
    pairs = torch.unflatten(tensor.data, 0, (-1, config.head_dim // 2, 2))
    return tensor._replace(data=pairs.transpose(1, 2).flatten(0, 2))


def _heads_together(config: Any, tensor: GgufTensor) -> GgufTensor:
    """The model keeps each group's queries, key and value together, and the file each kind."""
    queries, head = config.hidden_size, config.hidden_size // config.num_attention_heads
    keys = (len(tensor.data) - queries) // 2
    kinds = tensor.data.split([queries, keys, keys])
    groups = [torch.unflatten(each, 0, (keys // head, -1)) for each in kinds]
    return tensor._replace(data=torch.cat(groups, 1).flatten(0, 1))


as_stored = _on((), lambda _config, tensor: tensor)
halves_apart = _on(("attn_q.weight", "attn_q.bias", "attn_k.weight", "attn_k.bias"), _halves_apart)
heads_together = _on(("attn_qkv.weight", "attn_qkv.bias"), _heads_together)
norms_less_one = _on(("norm.weight",), lambda _config, tensor: dense(tensor.decoded() - 1))
decay_as_logarithm = _on(("ssm_a",), lambda _config, tensor: dense(tensor.decoded().neg().log()))


def by_transformers(architecture: str, config: Any) -> Callable[[str, GgufTensor], Weight]:
    """Its conversions say which of them work on blocks."""
    from transformers import core_model_loading as loading
    from transformers.integrations.gguf import get_gguf_conversion_mapping

    mapping = get_gguf_conversion_mapping(architecture, config)
    renamings = [each for each in mapping if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, loading.WeightConverter)]
    # Those with two sources join the halves of experts, which stay apart here.
    steps = {
        it.source_patterns[0]: it.operations for it in converters if not it.source_patterns[1:]
    }

    def undo(name: str, tensor: GgufTensor) -> Weight:
        order = None
        for step in steps.get(loading.rename_source_key(name, renamings, converters)[1] or "", ()):
            if tensor.format and hasattr(step, "input_permutation"):
                order = step.input_permutation
                order = None if torch.equal(order, order.sort().values) else order
                continue
            if not getattr(step, "supports_packed", False):
                tensor = dense(tensor.decoded())
            converted: Any = step.convert({name: tensor.data}, [name], [name])
            tensor = tensor._replace(data=converted[name])
        return Weight(tensor, order)

    return undo
