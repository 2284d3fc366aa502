"""A file's table of tensors, from which the model takes each one that it needs."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from fly_torch._checkpoints import pages
from fly_torch._checkpoints.errors import some
from fly_torch._checkpoints.gguf_files import GgufFile, GgufTensor
from fly_torch._checkpoints.gguf_models.layouts import dense

Shapes = dict[str, tuple[int, ...]]
_QKV = ("attn_q", "attn_k", "attn_v")
_NAME = re.compile(r"(.*\.)(\w+)(\.weight|\.bias)")


def _sizes(shape: Sequence[int]) -> list[int]:
    return [each for each in shape if each != 1]


class Table:
    """`shapes` has what the model needs, by the file's names. A file may group it otherwise."""

    def __init__(self, file: GgufFile, shapes: Shapes, config: object) -> None:
        self.file, self.tensors, self._shapes, self._config = file, file.tensors, shapes, config

    def find(self, name: str) -> GgufTensor | None:
        if name not in self.tensors and (parts := _NAME.fullmatch(name)):
            self._regroup(*parts.groups())
        return self.take(name, self._shapes[name]) if name in self.tensors else None

    def take(self, name: str, shape: Sequence[int]) -> GgufTensor:
        """Writers drop sizes of 1."""
        if name not in self.tensors:
            raise ValueError(f"the tensor {name} is missing from {self.file.path}")
        tensor = self.tensors.pop(name)
        if _sizes(tensor.shape) != _sizes(shape):
            raise ValueError(
                f"the keys of {self.file.path} give {name} the shape {list(shape)}, "
                f"but it has {list(tensor.shape)}"
            )
        if not tensor.format and not tensor.data.is_floating_point():
            raise ValueError(f"expected {name} to be floats or blocks, but got {tensor.data.dtype}")
        if tensor.format and tensor.shape[-1] != shape[-1]:
            tensor = dense(tensor.decoded())
        return GgufTensor(tensor.data.view(*shape[:-1], -1), tensor.format, tuple(shape))

    def release(self, *copied: Tensor) -> None:
        """Asking where a file is mapped takes longer than small tensors are worth."""
        if sum(each.nbytes for each in copied) >= 1 << 16:
            pages.release(copied, self.file.mapped)

    def refuse_unused(self) -> None:
        if self.tensors:
            raise ValueError(
                f"{self.file.path} has the tensor {some(self.tensors)}, for which the model has no "
                "place: load the model from safetensors"
            )

    def _regroup(self, block: str, kind: str, suffix: str) -> None:
        name = block + kind + suffix
        if kind in _QKV and f"{block}attn_qkv{suffix}" in self.tensors:
            self._split(f"{block}attn_qkv{suffix}", [block + each + suffix for each in _QKV])
        elif kind == "attn_qkv" and f"{block}attn_q{suffix}" in self.tensors:
            rows, *rest = self._shapes[name]
            queries = self._shapes[f"{block}attn_output.weight"][-1]
            counts = zip(_QKV, (queries, *[(rows - queries) // 2] * 2), strict=True)
            self._join(name, {block + each + suffix: (count, *rest) for each, count in counts})
        elif (first := f"{block}{kind.removesuffix('_exps')}.0{suffix}") in self.tensors:
            # Mixtral's first files have a tensor for each expert.
            count, *shape = self._shapes[name]
            stem = first.removesuffix(f"0{suffix}")
            if count <= len(self.tensors):
                self._join(name, {f"{stem}{each}{suffix}": (1, *shape) for each in range(count)})
        elif kind == "attn_kv_b" and f"{block}attn_k_b{suffix}" in self.tensors:
            self._join_latent(block)

    def _split(self, whole: str, names: list[str]) -> None:
        if any(name in self.tensors or name not in self._shapes for name in names):
            return
        shapes = [self._shapes[name] for name in names]
        counts = [shape[0] for shape in shapes]
        tensor = self.take(whole, (sum(counts), *shapes[0][1:]))
        for name, shape, rows in zip(names, shapes, tensor.data.split(counts), strict=True):
            self.tensors[name] = GgufTensor(rows, tensor.format, shape)

    def _join(self, name: str, shapes: Shapes) -> None:
        pieces = [self.take(*each) for each in shapes.items()]
        if len({(each.format, each.data.dtype) for each in pieces}) > 1:
            raise ValueError(
                f"{some(shapes)} of {self.file.path} are one layer of the model, but differ in "
                "type: quantise it with llama-quantize --pure"
            )
        rows = torch.cat([each.data for each in pieces])
        self.tensors[name] = GgufTensor(rows, pieces[0].format, self._shapes[name])
        self.release(*(each.data for each in pieces))

    def _join_latent(self, block: str) -> None:
        """DeepSeek's keys are stored transposed, so their blocks do not lie along the inputs."""
        rank, heads, key, value = (
            getattr(self._config, each)
            for each in ("kv_lora_rank", "num_attention_heads", "qk_nope_head_dim", "v_head_dim")
        )
        keys = self.take(f"{block}attn_k_b.weight", (heads, rank, key)).decoded().mT
        values = self.take(f"{block}attn_v_b.weight", (heads, value, rank)).decoded()
        self.tensors[f"{block}attn_kv_b.weight"] = dense(torch.cat([keys, values], 1).flatten(0, 1))
