"""`repack_`, and how a repacked layer still shows its format's parts.

Whatever asks for a part puts the layer back as it was, so that it gets the layer's own tensor and
no write is lost. A later call repacks the layer again, once nothing else holds a part."""

import sys
import threading
import warnings
import weakref
from collections.abc import Container, Iterator, MutableMapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from fly_torch._frontend.dispatch import is_dynamo_at_work, is_transformed
from fly_torch._nn.layers import PackedLinear
from fly_torch._nn.packed import DENSE, Packed

if TYPE_CHECKING:
    from fly_torch._repack.repacked import Repacked

Model = TypeVar("Model", bound=nn.Module)
_changing = threading.RLock()
# Why each layer stays as it is.
_reasons: weakref.WeakKeyDictionary[Packed, str] = weakref.WeakKeyDictionary()


class _Buffers(MutableMapping[str, Any]):
    """A repacked layer's `_buffers`, which all of torch and its libraries go through."""

    def __init__(self, layer: Packed, names: list[str], others: dict[str, Any]) -> None:
        self._layer, self.names, self.table = weakref.ref(layer), names, others

    def _whole(self) -> dict[str, Any]:
        if layer := self._layer():
            layer._restore()
        return self.table

    def __contains__(self, name: object) -> bool:
        return name in self.table

    def __getitem__(self, name: str) -> Any:
        return (self._whole() if name in self.names else self.table)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._whole()[name] = value

    def __delitem__(self, name: str) -> None:
        del self._whole()[name]

    def __iter__(self) -> Iterator[str]:
        # It lists the buffers of every module that it meets.
        hidden = self.names if is_dynamo_at_work() else ()
        return iter([name for name in self.table if name not in hidden])

    def __len__(self) -> int:
        return len(self.table)

    def copy(self) -> dict[str, Any]:
        return self._whole().copy()


def _holders(tensor: Tensor) -> tuple[int, ...]:
    storage = tensor.untyped_storage()
    return sys.getrefcount(tensor), tensor._use_count(), torch._C._storage_Use_Count(storage._cdata)


def _is_held(table: dict[str, Any], name: str) -> bool:
    """By anything but the table."""
    if name not in table:
        return False
    alone = {name: torch.empty(1, device="cpu")}
    return _holders(table[name]) != _holders(alone[name])


def _watcher(part: Tensor) -> tuple[Tensor, int]:
    """It counts the part's writes, and does not keep its memory."""
    alias = part.detach()
    alias.data = part.new_empty(0)
    return alias, alias._version


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Repacking:
    """What a layer has from `repack_` on."""

    def __init__(self) -> None:
        self._watchers: list[tuple[Tensor, int]] = []
        # A graph that was captured goes on reading these.
        self._captured: set[Repacked] = set()
        # So that asking for the parts at every call does not repack at every call.
        self._calls_left, self._patience = 0, 1
        self._is_restored = False
        self._moved: list[str] = []

    def repack(self, layer: Packed) -> None:
        from fly_torch._repack.repacked import NoRepackError, Repacked

        with _changing:
            if layer._repacked:
                return
            parts = layer.parts
            self._is_restored = False
            try:
                repacked = Repacked(parts, layer.format, layer._shape, layer.order, layer._mode)
            except NoRepackError as error:
                _reasons[layer] = str(error)
                return
            _reasons.pop(layer, None)
            names = [f"part{position}" for position in range(len(parts))]
            kept = set(map(id, repacked.parts))
            moved = {name: it for name, it in zip(names, parts, strict=True) if id(it) not in kept}
            self._moved = list(moved)
            self._watchers = [_watcher(it) for it in moved.values() if not it.is_inference()]
            table = layer._buffers | dict.fromkeys(names)
            vars(layer).update(_repacked=repacked, _buffers=_Buffers(layer, names, table))

    def restore(self, layer: Packed) -> None:
        with _changing:
            if repacked := layer._repacked:
                self._report_writes(layer)
                buffers = vars(layer)["_buffers"]
                buffers.table.update(zip(buffers.names, repacked.restored(), strict=True))
                vars(layer)["_buffers"] = buffers.table
                del vars(layer)["_repacked"]
                self._watchers, self._is_restored = [], True
                self._calls_left, self._patience = self._patience, 2 * self._patience

    def _report_writes(self, layer: Packed) -> None:
        for alias, version in self._watchers:
            if alias._version != version:
                self._watchers = []
                warnings.warn(
                    f"a tensor that {layer} held before it was repacked has been written, which "
                    "does not change the layer: take its parts or its state_dict again, and write "
                    "to those",
                    stacklevel=2,
                )
                return

    def repack_if_free(self, layer: Packed) -> None:
        with _changing:
            if not self._is_restored or _obstacle_in(layer):
                return
            if not any(_is_held(layer._buffers, name) for name in self._moved):
                self.repack(layer)

    def before_call(self, layer: Packed) -> None:
        if repacked := layer._repacked:
            self._report_writes(layer)
            if _is_capturing(repacked.parts[0].device):
                self._captured.add(repacked)
        elif self._is_restored:
            self._calls_left -= 1
            is_traced = torch._C._len_torch_dispatch_stack() or torch._C._is_tracing()
            if not (self._calls_left > 0 or is_traced or is_transformed()) and not _is_capturing(
                layer.parts[0].device
            ):
                self.repack_if_free(layer)


def _obstacle_in(layer: Packed) -> str | None:
    if not isinstance(layer, PackedLinear) or layer.format == DENSE:
        return "it has no packed product"
    if not all(layer._shape):
        return "it has no weights"
    if layer._tied:
        return "it shares its parts with another layer"
    if "_hf_hook" in vars(layer):
        return "accelerate moves its parts"
    if any(type(part) is not Tensor or part.is_meta for part in layer.parts):
        return "its parts are no plain tensors with values"
    return None


def repack_(model: Model) -> Model:
    """Rearranges each packed layer in place, into the order that its device's kernels read best,
    and gives the model. No weight changes, and `state_dict` still gives the format's parts."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"repack_ takes a torch.nn.Module, not a {type(model).__name__}")
    for layer in model.modules():
        if not isinstance(layer, Packed) or layer._repacked:
            continue
        if reason := _obstacle_in(layer):
            _reasons[layer] = reason
        else:
            vars(layer).setdefault("_repacking", Repacking()).repack(layer)
    return model


def keep_repacked(model: nn.Module) -> None:
    """As `repack_`, but a layer that was put back stays so while anything else holds its parts."""
    for layer in model.modules():
        if isinstance(layer, Packed) and not layer._repacked:
            if layer._repacking:
                layer._repacking.repack_if_free(layer)
            else:
                repack_(layer)


def reasons_for(addresses: Container[int]) -> list[str]:
    """Why the layers that have their parts there are not repacked."""
    lines = [
        f"{layer.format} {layer._shape} stays as it is, because {reason}"
        for layer, reason in list(_reasons.items())
        if isinstance(layer, Packed) and any(it.data_ptr() in addresses for it in layer.parts)
    ]
    return list(dict.fromkeys(lines))
