"""A module that holds one packed weight, and what its state dict stores."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fly_torch._formats.bits import INTEGER_OF_BYTES
from fly_torch._formats.format import expect
from fly_torch._ops.checks import weight_shape

# Stored layers must open in every later release: raise this with any change, and migrate.
_VERSION = 1
RECORD = "packing"


class Record(NamedTuple):
    format: str
    shape: list[int]
    parts: int
    has_order: bool


def read_record(record: Tensor, name: str) -> Record:
    try:
        fields = json.loads(bytes(record.tolist()))
        if fields["version"] == _VERSION:
            format, shape = str(fields["format"]), list(fields["shape"])
            return Record(format, shape, int(fields["parts"]), bool(fields.get("order")))
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{name} is damaged: it does not name a format and a version") from error
    raise ValueError(
        f"{name} has version {fields['version']}, and this fly-torch reads {_VERSION}: upgrade it"
    )


def _layout(*tensors: Tensor | None) -> list[object]:
    return [each if each is None else (each.dtype, each.shape) for each in tensors]


class Packed(nn.Module):
    """Its parts move between devices with the module, and keep their dtypes."""

    order: Tensor | None

    def __init__(
        self,
        parts: Sequence[Tensor],
        format: str,
        shape: Sequence[int] | None,
        order: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.format = format
        self._count = 0
        # What the weight decodes to when it is asked for by itself.
        self._dtype = torch.get_default_dtype()
        self._hold(parts, shape, order)
        # A rank that keeps a share of the columns still names them by the whole weight's.
        self._all_columns = self._shape[-1]
        self._check_order(order)

    def _check_order(self, order: Tensor | None) -> None:
        if order is None:
            return
        expect("order", order, torch.int32, torch.int64, shape=self._shape[-1:])
        columns = self._all_columns
        if not order.is_meta and len(set(order.tolist()) & set(range(columns))) != len(order):
            raise ValueError(f"expected order to name each of the {columns} columns once")

    def _hold(
        self, parts: Sequence[Tensor], shape: Sequence[int] | None, order: Tensor | None
    ) -> None:
        self._shape = list(weight_shape(parts, self.format, shape))
        self.register_buffer("order", order if order is None else order.contiguous())
        for position in range(self._count):
            delattr(self, f"part{position}")
        self._count = len(parts)
        for position, part in enumerate(parts):
            self.register_buffer(f"part{position}", part.detach().contiguous())
        fields = {"version": _VERSION, "format": self.format, "shape": self._shape}
        fields |= {"parts": len(parts)} | ({} if order is None else {"order": True})
        text = json.dumps(fields).encode()
        device = "cpu" if parts[0].is_meta else parts[0].device
        self.register_buffer(RECORD, torch.tensor(list(text), dtype=torch.uint8, device=device))

    @property
    def parts(self) -> list[Tensor]:
        return [getattr(self, f"part{position}") for position in range(self._count)]

    @property
    def weight(self) -> Tensor:
        """Decoded anew each time, for code that reads a layer's weight itself."""
        weight = self._decode_parts()
        return weight if self.order is None else weight[..., self.order.argsort()]

    def _decode_parts(self) -> Tensor:
        """With the columns in the order in which they are stored."""
        weight: Tensor = torch.ops.fly.dequantize(self.parts, self.format, self._dtype, self._shape)
        return weight

    def extra_repr(self) -> str:
        return f"{self.format}, shape={self._shape}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Packed":
        self._dtype = fn(self.parts[0].new_empty(0, dtype=self._dtype)).dtype
        parts = self.parts

        def keeping_bits(tensor: Tensor) -> Tensor:
            if all(tensor is not part for part in parts):
                return fn(tensor)
            bits = tensor.view(INTEGER_OF_BYTES[tensor.element_size()])
            moved = fn(bits)
            return (moved if moved.dtype == bits.dtype else bits.to(moved.device)).view(
                tensor.dtype
            )

        super()._apply(keeping_bits, recurse)
        return self

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        *_, errors = args
        if any(
            key.startswith((prefix + "part", prefix + RECORD, prefix + "order")) for key in state
        ):
            try:
                self._make_room(state, prefix)
            except ValueError as error:
                errors.append(f"{prefix.rstrip('.') or 'the layer'}: {error}")
                return
        super()._load_from_state_dict(state, prefix, *args)

    def _make_room(self, state: dict[str, Tensor], prefix: str) -> None:
        """Copying into parts of another dtype would change the weight."""

        def stored(name: str) -> Tensor:
            if prefix + name not in state:
                raise ValueError(f"{prefix}{name} is missing")
            return state[prefix + name]

        format, shape, count, has_order = read_record(stored(RECORD), prefix + RECORD)
        if (format, shape) != (self.format, self._shape):
            raise ValueError(f"expected {self.format} {self._shape}, but got {format} {shape}")
        parts = [stored(f"part{position}") for position in range(count)]
        order = stored("order") if has_order else None
        self._check_order(order)
        if _layout(*parts, order) != _layout(*self.parts, self.order):
            room = functools.partial(torch.empty_like, device=self.parts[0].device)
            self._hold([*map(room, parts)], shape, order if order is None else room(order))
