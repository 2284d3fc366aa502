"""Fills a checkpoint from a file's tensors, which the `gguf` package's mapping names."""

import collections
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from fly_torch._checkpoints.gguf_files import GgufFile, GgufTensor
from fly_torch._checkpoints.gguf_models.layouts import Weight, dense
from fly_torch._checkpoints.gguf_models.table import Table
from fly_torch._checkpoints.stored import Checkpoint
from fly_torch._formats.ggml import FORMAT_OF_TYPE
from fly_torch._nn.slots import Slot, find_slot

# Endings of the model's keys that llama.cpp's converter names by itself.
_UNMAPPED = {
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_proj": "ffn_gate_exps.weight",
    "experts.up_proj": "ffn_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "e_score_correction_bias": "exp_probs_b.bias",
    "dt_bias": "ssm_dt.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
}
_ENDING = re.compile(rf"\.(\d+)\.(?:.*\.)?({'|'.join(map(re.escape, _UNMAPPED))})$")
# StableLM has a norm for each head, and its files a row.
_NORM_OF_HEAD = re.compile(r"\.norms\.(\d+)\.weight$")
# What llama.cpp does without, and the value that stands for it.
_OPTIONAL = {f"attn_{each}.bias": 0 for each in "qkv"} | {"exp_probs_b.bias": 0}
_OPTIONAL |= {"layer_output_scale.weight": 1}
_OPTIONAL_IF_BIASED = {
    f"{each}.bias": 0 for each in ("attn_output", "ffn_gate", "ffn_up", "ffn_down")
}


class _Need(NamedTuple):
    # A key of the state dict, or with a slot, the layer's name.
    key: str
    shape: tuple[int, ...]
    slot: Slot | None = None


def _kind(name: str) -> str:
    return name.split(".", 2)[-1]


def _joined(halves: list[Tensor], is_concatenated: bool) -> Tensor:
    if len(halves) == 1:
        return halves[0]
    return torch.stack(halves, 1 if is_concatenated else 2).flatten(1, 2)


class Filler:
    def __init__(self, file: GgufFile, architecture: str, checkpoint: Checkpoint) -> None:
        self._file, self._checkpoint, config = file, checkpoint, checkpoint.config
        known = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
        if architecture not in known:
            raise ValueError(f"the gguf package does not know {architecture}: upgrade it")
        blocks = max(config.num_hidden_layers, getattr(config, "num_decoder_layers", 0))
        self._names = gguf.get_tensor_name_map(known[architecture], blocks)
        self._needs = dict(self._list_needs())
        self._table = Table(file, {name: it.shape for name, it in self._needs.items()}, config)
        self._dense_experts: dict[str, list[tuple[_Need, Tensor]]] = collections.defaultdict(list)
        is_free = architecture in ("llama", "deci", "nemotron", "qwen3", "qwen3moe")
        optional = _OPTIONAL | (_OPTIONAL_IF_BIASED if is_free else {})
        # One that other blocks have has been lost.
        present = set(map(_kind, file.tensors))
        self._absent = {kind: value for kind, value in optional.items() if kind not in present}

    def _name_of(self, key: str) -> str:
        if key == "lm_head.weight":
            return "output.weight"
        if own := _ENDING.search(key):
            return f"blk.{own[1]}.{_UNMAPPED[own[2]]}"
        plain = _NORM_OF_HEAD.sub(".weight", key)
        for spelling in (plain, plain.partition(".")[2]):
            if name := self._names.get_name(spelling, (".weight", ".bias")):
                return name
        raise ValueError(f"the gguf package has no name for {key}: upgrade it")

    def _list_needs(self) -> Iterator[tuple[str, _Need]]:
        model, state = self._checkpoint.skeleton, self._checkpoint.names.state
        slots = self._checkpoint.places.slots
        layers = {slot.weight: name for name, slot in slots.items()}
        biases = {slot.bias for slot in slots.values()}
        tied = set(model.all_tied_weights_keys)
        if "output.weight" in self._file.tensors:
            tied.discard("lm_head.weight")
        for key, tensor in state.items():
            if key in tied or key in biases:
                continue
            name, shape = self._name_of(key), tuple(tensor.shape)
            if key not in layers:
                if head := _NORM_OF_HEAD.search(key):
                    key, shape = (
                        key[: head.start()] + ".norms.{}.weight",
                        (int(head[1]) + 1, *shape),
                    )
                yield name, _Need(key, shape)
                continue
            paths = [layers[key]]
            # A fused tensor has all its gates first, and gpt-oss's own would alternate.
            is_whole = name in self._file.tensors and not slots[paths[0]].transposed
            if name.endswith("ffn_gate_up_exps.weight") and not is_whole:
                paths = [
                    paths[0].removesuffix("gate_up_proj") + it for it in ("gate_proj", "up_proj")
                ]
            for path in paths:
                slot = find_slot(model, path)
                assert slot is not None
                own = name if len(paths) == 1 else self._name_of(path)
                bias = own.removesuffix("weight") + "bias"
                # A packed layer takes a bias that the dense one has no room for.
                stored = self._file.tensors.get(own)
                may_have = slot.kind == "linear" and stored and stored.format
                if slot.bias or (may_have and bias in self._file.tensors):
                    yield bias, _Need(f"{path}.bias", tuple(slot.shape[:-1]))
                yield own, _Need(path, tuple(slot.shape), slot)

    def _take(self, name: str, need: _Need) -> GgufTensor:
        if not all(need.shape):
            return dense(torch.zeros(need.shape))
        if found := self._table.find(name):
            return found
        if _kind(name) in self._absent:
            return dense(torch.tensor(float(self._absent[_kind(name)])).repeat(need.shape))
        return self._table.take(name, need.shape)

    def _parts(self, name: str, tensor: GgufTensor) -> list[Tensor]:
        stem = name.removesuffix(".weight")
        self._table.tensors.pop(f"{stem}.input_scale", None)
        scale = f"{stem}.scale"
        has_scale = scale in self._table.tensors and scale not in self._needs
        if tensor.format != FORMAT_OF_TYPE["NVFP4"] or not has_scale:
            return [tensor.data]
        return [tensor.data, self._table.take(scale, tensor.shape[:-2] or (1,)).decoded()]

    def _keep_dense(self, need: _Need, values: Tensor) -> None:
        tensors = self._checkpoint.tensors
        if need.slot is None and "{}" in need.key:
            tensors |= {need.key.format(head): row for head, row in enumerate(values)}
        elif need.slot is None:
            tensors[need.key] = values
        elif need.slot.kind != "experts":
            tensors[need.slot.weight] = values.mT if need.slot.transposed else values
        else:
            self._dense_experts[need.slot.weight].append((need, values))

    def _add_dense_experts(self) -> None:
        """They stay the model's own parameters, unless a part of their module is packed."""
        checkpoint, tensors = self._checkpoint, self._checkpoint.tensors
        packed = {name.rpartition(".")[0] for name in checkpoint.layers}
        for key, pieces in self._dense_experts.items():
            if (path := key.rpartition(".")[0]) in packed:
                for need, values in pieces:
                    checkpoint.add(need.key, "fly.dense", [values])
                continue
            slot, module = checkpoint.slot(key), checkpoint.skeleton.get_submodule(path)
            weight = _joined([values for _, values in pieces], module.is_concatenated)
            tensors[key] = weight.mT if slot.transposed else weight
            if slot.bias:
                biases = [tensors.pop(f"{need.key}.bias") for need, _ in pieces]
                tensors[slot.bias] = _joined(biases, module.is_concatenated)
            if len(pieces) > 1:
                self._table.release(*(values for _, values in pieces))

    def fill(self, undo: Callable[[str, GgufTensor], Weight]) -> None:
        for name, need in self._needs.items():
            stored = self._take(name, need)
            tensor, order = undo(name, stored)
            if need.slot and tensor.format:
                self._checkpoint.add(need.key, tensor.format, self._parts(name, tensor), order)
            else:
                tensor = dense(tensor.decoded()) if tensor.format else tensor
                if name.endswith("ssm_a") and tensor.data.isnan().any():
                    raise ValueError(f"expected {name} of {self._file.path} to be negative")
                self._keep_dense(need, tensor.data.reshape(need.shape))
            if tensor.data.data_ptr() != stored.data.data_ptr():
                self._table.release(stored.data)
        self._add_dense_experts()
        self._table.refuse_unused()
