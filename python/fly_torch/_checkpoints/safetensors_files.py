"""The files of a folder or a hub repository of safetensors."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor
from transformers.utils.hub import cached_file

_INDEX = ".index.json"


def same_bits(first: Tensor, second: Tensor) -> bool:
    return (first.dtype, first.shape) == (second.dtype, second.shape) and torch.equal(
        first.flatten().view(torch.uint8), second.flatten().view(torch.uint8).to(first.device)
    )


def map_tensors(
    paths: Iterable[Any], metadata: dict[str, str] | None = None, homes: Mapping[str, str] = {}
) -> dict[str, Tensor]:
    """`metadata` gains that of each file. `homes` has the path that an index gives for a tensor."""
    tensors: dict[str, Tensor] = {}
    for path in paths:
        try:
            with safetensors.safe_open(path, "pt") as file:
                own = {key: file.get_tensor(key) for key in file.offset_keys()}
                if metadata is not None:
                    metadata |= file.metadata() or {}
        except (safetensors.SafetensorError, RuntimeError, OverflowError, TypeError) as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from None
        # transformers takes the last copy, and other loaders the one that the index names.
        for key in own.keys() & tensors.keys():
            if homes.get(key) != path and not same_bits(own[key], tensors[key]):
                raise ValueError(
                    f"{path} and another file have different tensors named {key}: "
                    "remove the one that is stale"
                )
        tensors |= own
    return tensors


class Folder:
    def __init__(self, source: str, hub: dict[str, Any]) -> None:
        self.source, self.hub = source, hub
        self.homes: dict[str, str] = {}

    def find(self, name: str) -> str | None:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(f"{self.source} names the file {name}, which lies outside it")
        return cached_file(
            self.source, name, _raise_exceptions_for_missing_entries=False, **self.hub
        )

    def read_json(self, name: str) -> dict[str, Any] | None:
        if not (path := self.find(name)):
            return None
        try:
            content = json.loads(Path(path).read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} is damaged: it is no JSON object")
        return content

    def weights(self, names: Iterable[str]) -> list[str]:
        """The paths under the first name that is there. One file comes before an index, as in
        transformers. A folder that has one set of weights may call it anything."""
        names = [each + ending for each in names for ending in ("", _INDEX)]
        others = self._local(f"*.safetensors{_INDEX}") or self._local("*.safetensors")
        if len(others) == 1 and "-of-" not in others[0]:
            names += others
        for name in names:
            if path := self.find(name):
                return self._shards(name) if name.endswith(_INDEX) else [path]
        if numbered := self._numbered():
            return numbered
        raise FileNotFoundError(
            f"{self.source} has no {names[0]} (pickled checkpoints are never read)"
        )

    def _local(self, pattern: str) -> list[str]:
        found = Path(self.source, self.hub.get("subfolder") or "").glob(pattern)
        return sorted(each.name for each in found if not each.name.startswith(("adapter_", ".")))

    def _numbered(self) -> list[str]:
        """The paths of a folder's only set of numbered files, if it is complete."""
        names = self._local("*-?????-of-?????.safetensors")
        base = names[0].rsplit("-", 3)[0] if names else ""
        whole = [f"{base}-{at + 1:05}-of-{len(names):05}.safetensors" for at in range(len(names))]
        return [str(self.find(each)) for each in names if names == whole]

    def _shards(self, index: str) -> list[str]:
        """An index only says which files there are: what it says is in each may be stale."""
        table = (self.read_json(index) or {}).get("weight_map")
        if not isinstance(table, dict) or {*map(type, table.values())} != {str}:
            raise ValueError(f"{index} of {self.source} is damaged: it needs a weight_map")
        paths = {}
        for name in sorted(set(table.values())):
            if path := self.find(name):
                paths[name] = path
            elif numbered := self._numbered():
                return numbered
            else:
                raise FileNotFoundError(f"{self.source} has no {name}, which {index} names")
        self.homes = {key: paths[name] for key, name in table.items()}
        return list(paths.values())
