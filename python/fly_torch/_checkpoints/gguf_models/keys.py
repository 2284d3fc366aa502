"""A model's keys. Each is read with its type checked, is known to change nothing, or is refused."""

import math
import re
from typing import Any

import numpy as np

from fly_torch._checkpoints.gguf_files import GgufFile

_REQUIRED: Any = object()
_MOST = 1 << 20
# Outside the architecture's own keys, llama.cpp computes with these alone. The rest say who made
# the file, and how text becomes tokens.
_FOREIGN = ("adapter.", "prism.")
# The tensors tell the widths and the layout, and the last two only say how the model was meant.
_IDLE = re.compile(
    r".*feed_forward_length|context_length|tensor_data_layout|use_parallel_residual"
    r"|rope\.freq_base_swa|rope\.scaling\.finetuned|pooling_type"
)
# The values with which a feature is off.
_OFF = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.sliding_window": (0,),
    "expert_count": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_count": (0,),
    "expert_used_count": (0,),
    "expert_weights_scale": (0, 1),
    "leading_dense_block_count": (0,),
    "rope.scaling.alpha": (0,),
}


class Keys:
    """Names lack the architecture's prefix. A default is given back unchecked."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.file, self.tensors, self.prefix = file, file.tensors, f"{architecture}."
        self._used: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.file.keys

    def refusal(self, name: str, expected: str) -> ValueError:
        value = self.file.keys.get(self.prefix + name)
        found = "lacks it" if value is None else f"has {str(value)[:80]}"
        return ValueError(
            f"expected {self.prefix}{name} to be {expected}, but {self.file.path} {found}: "
            "convert the model again, or load it from safetensors"
        )

    def get(self, name: str) -> Any:
        self._used.add(name)
        value = self.file.keys.get(self.prefix + name)
        return value.tolist() if isinstance(value, np.ndarray) else value

    def _checked(self, name: str, default: Any, is_valid: bool, expected: str) -> Any:
        if name not in self and default is not _REQUIRED:
            return default
        if not is_valid:
            raise self.refusal(name, expected)
        return self.get(name)

    def size(self, name: str, default: Any = _REQUIRED, least: int = 1) -> Any:
        """A list that has the same for each block is that one."""
        value = self.get(name)
        if isinstance(value, list) and len(set(value)) == 1 and name != "block_count":
            value = self.sizes(name, least=least)[0]
        most = 1 << 32 if name.endswith(("context_length", "sliding_window")) else _MOST
        is_valid = type(value) is int and least <= value <= most
        checked = self._checked(name, default, is_valid, f"one integer from {least} to {most}")
        return value if is_valid else checked

    def sizes(self, name: str, default: Any = _REQUIRED, least: int = 1) -> list[int]:
        """One for each block."""
        count, values = self.size("block_count"), self.get(name)
        if not isinstance(values, list):
            return [self.size(name, default, least)] * count
        if len(values) != count or not all(
            isinstance(each, int) and least <= each <= _MOST for each in values
        ):
            raise self.refusal(name, f"{count} integers from {least} to {_MOST}")
        return values

    def number(self, name: str, default: Any = _REQUIRED, or_zero: bool = False) -> Any:
        value = self.get(name)
        is_valid = type(value) in (int, float) and (0 < value < math.inf or (or_zero and not value))
        checked = self._checked(name, default, is_valid, "a positive number")
        return float(value) if is_valid else checked

    def flag(self, name: str, default: bool) -> bool:
        return bool(self.choice(name, default, not default))

    def choice(self, name: str, default: Any, *others: Any) -> Any:
        allowed = (default, *others)
        expected = " or ".join(map(str, allowed))
        return self._checked(name, default, self.get(name) in allowed, expected)

    def epsilon(self, rms: bool) -> float:
        """A model has one kind of norm, and writers may give both kinds' keys or the other's."""
        names = ["attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"]
        own, other = names[::-1] if rms else names
        self._used.add(other)
        return float(self.number(other if other in self and own not in self else own, or_zero=True))

    def has_tensor(self, *endings: str) -> bool:
        return any(name.endswith(endings) for name in self.tensors)

    def refuse_unused(self) -> None:
        for key in self.file.keys:
            name = key.removeprefix(self.prefix)
            if name == key:
                is_idle = not key.startswith(_FOREIGN)
            else:
                is_idle = name in self._used or bool(_IDLE.fullmatch(name))
                is_idle = is_idle or self.get(name) in _OFF.get(name, ())
            if not is_idle:
                raise ValueError(
                    f"{self.file.path} has the key {key}, which is not supported here: load the "
                    "model from safetensors, or remove the key with gguf-new-metadata if it "
                    "changes no result"
                )
