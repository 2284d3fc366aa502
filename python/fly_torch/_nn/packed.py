"""A module that holds one packed weight, and what its state dict stores."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from fly_torch._formats import find_format
from fly_torch._formats.bits import INTEGER_OF_BYTES
from fly_torch._formats.format import FLOATS, describe, expect
from fly_torch._frontend.dispatch import is_transformed
from fly_torch._nn.activations import Activations, scale_names
from fly_torch._ops.activations import MODES
from fly_torch._ops.checks import weight_shape
from fly_torch._ops.gradients import linear_in_eager

# Stored layers must open in every later release: raise this with any change, and migrate.
# Version 2 adds `activations`. A layer without them is still stored as version 1.
_VERSIONS = (1, 2)
RECORD = "packing"
# With nothing to decode, its products are torch's own.
DENSE = "fly.dense"
_LINEAR: Callable[..., Tensor] = torch.ops.fly.linear.default
_FORWARD_LINEAR: Callable[..., Tensor] = torch.ops.fly._forward_linear.default._op
_PLAIN = (Tensor, nn.Parameter, type(None))
_MOE_LINEAR = torch.ops.fly.moe_linear.default
_OPTIONAL = ("_transposed", "_takes_dense", "_repacking", "_mode")
# Parts, their format, and the order of the columns.
Operand = tuple[list[Tensor], str, Tensor | None]
Layer = TypeVar("Layer", bound="Packed")


class Record(NamedTuple):
    format: str
    shape: list[int]
    parts: int
    has_order: bool
    activations: str | None


def read_record(record: Tensor, name: str) -> Record:
    try:
        fields = json.loads(bytes(record.tolist()))
        unknown = f"version {fields['version']}, and this fly-torch reads up to {_VERSIONS[-1]}"
        if fields["version"] in _VERSIONS:
            format, shape = str(fields["format"]), list(fields["shape"])
            mode = str(fields["activations"]) if fields["version"] > 1 else None
            if mode is None or mode in MODES:
                return Record(format, shape, int(fields["parts"]), bool(fields.get("order")), mode)
            unknown = f"the activations {mode!r}, which this fly-torch does not know"
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{name} is damaged: it does not name a format and a version") from error
    raise ValueError(f"{name} has {unknown}: upgrade it")


def layout_of(*tensors: Tensor | None) -> list[object]:
    return [each if each is None else (each.dtype, each.shape) for each in tensors]


def _linear_for(x: Tensor, bias: Tensor | None, parts: Sequence[Tensor]) -> Callable[..., Tensor]:
    """A traced graph outlives the mode that it was traced in, so it gets the op that serves all."""
    if (
        torch.compiler.is_compiling()
        or forward_ad._current_level >= 0
        or is_in_torch_dispatch_mode()
        or torch._C._is_tracing()
    ):
        return _LINEAR
    if not torch.is_grad_enabled():
        return _FORWARD_LINEAR
    is_plain = all(type(each) in _PLAIN for each in (x, bias, *parts))
    is_watched = is_transformed() or torch._C._len_torch_function_stack()
    return linear_in_eager if is_plain and x.requires_grad and not is_watched else _LINEAR


class Packed(nn.Module):
    """Its parts move between devices with the module, and keep their dtypes."""

    order: Tensor | None
    # What the dense layer has as attributes, and this as properties or defaults.
    _SIZES: Sequence[str] = ()
    # All the layers that hold these very parts, if there are several.
    _tied: Sequence["Packed"] = ()
    # Whether the dense weight that it stands for has its inputs first.
    _transposed = False
    # Whether it packs a dense weight that it finds in a state dict.
    _takes_dense = False
    # How its products quantise their input.
    _mode: str | None = None
    # From `repack_` on: what decides when to repack, and while it is repacked, its tensors.
    _repacking: Any = None
    _repacked: Any = None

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
        self._write_record()

    def _write_record(self) -> None:
        fields = {"version": 1, "format": self.format, "shape": self._shape, "parts": self._count}
        fields |= {} if self.order is None else {"order": True}
        fields |= {} if self._mode is None else {"version": 2, "activations": self._mode}
        text = json.dumps(fields).encode()
        device = "cpu" if self._device.type == "meta" else self._device
        self.register_buffer(RECORD, torch.tensor(list(text), dtype=torch.uint8, device=device))

    @property
    def _scales(self) -> list[Tensor]:
        buffers: Any = self._buffers
        return [buffers[name] for name in scale_names(self._mode)]

    @property
    def _activations(self) -> Activations | None:
        return None if self._mode is None else Activations(self._mode, tuple(self._scales))

    def _quantizing(self: Layer, activations: Activations | None) -> Layer:
        """From now on."""
        if activations is None and self._mode is None:
            return self
        if activations is not None:
            activations.check(self._shape[:-2])
        for name in scale_names(self._mode):
            del self._buffers[name]
        self._mode, scales = activations or (None, ())
        for name, each in zip(scale_names(self._mode), scales, strict=True):
            self.register_buffer(name, each.detach().to(self._device, copy=True))
        self._write_record()
        return self

    @property
    def _is_plain(self) -> bool:
        """Whether its products are torch's own."""
        return self.format == DENSE and self._mode is None

    @property
    def parts(self) -> list[Tensor]:
        # A module's own lookup of attributes takes as long as a small product.
        buffers: Any = self._buffers
        return [buffers[f"part{position}"] for position in range(self._count)]

    @property
    def _device(self) -> torch.device:
        return (self._repacked or self).parts[0].device

    def _operand(self) -> Operand:
        """What its products read."""
        if self._repacking is not None and not torch.compiler.is_compiling():
            self._repacking.before_call(self)
        if (repacked := self._repacked) is not None:
            return repacked.parts, repacked.format, repacked.order
        return self.parts, self.format, self._buffers["order"]

    def _restore(self) -> None:
        if self._repacking is not None:
            self._repacking.restore(self)

    def __getstate__(self) -> dict[str, Any]:
        self._restore()
        return {key: it for key, it in super().__getstate__().items() if key != "_repacking"}

    @property
    def weight(self) -> Tensor:
        """Decoded anew each time, for code that reads a layer's weight itself."""
        return self._decode()

    def _decode(self) -> Tensor:
        parts, format, order = self._operand()
        weight: Tensor = torch.ops.fly.dequantize(parts, format, self._dtype, self._shape)
        return weight if order is None else weight[..., order.argsort()]

    def _decode_parts(self) -> Tensor:
        """With the columns in the order in which they are stored."""
        weight: Tensor = torch.ops.fly.dequantize(self.parts, self.format, self._dtype, self._shape)
        return weight

    def _in_order(self, x: Tensor, order: Tensor | None, depth: int | None = None) -> Tensor:
        if order is None:
            return x
        depth = depth or self._shape[-1]
        if x.shape[-1:] != (depth,):
            raise RuntimeError(f"expected x to have {depth} columns, but got {describe(x)}")
        # Inductor 2.11 gets the batched gradient of `index_select` wrong. Eagerly it is the faster.
        return x[..., order] if torch.compiler.is_compiling() else x.index_select(-1, order)

    @staticmethod
    def _operands(x: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """In the dtype of the product."""
        may_cast = torch.compiler.is_compiling() or torch._C._is_any_autocast_enabled()
        if may_cast and not x.is_meta:
            device = x.device.type
            x = x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x
        if bias is not None and bias.dtype != x.dtype:
            bias = bias.to(x.dtype)
        return x, bias

    def _rounded(self, x: Tensor) -> Tensor:
        activations = self._activations
        return x if activations is None else activations.rounded(self._operands(x, None)[0])

    def _multiply(
        self,
        x: Tensor,
        bias: Tensor | None,
        depth: int | None = None,
        is_rounded: bool = False,
        ids: Tensor | None = None,
    ) -> Tensor:
        """`depth` is that of `x`, if the layer has only a share of its columns. `ids` choose
        among experts."""
        parts, format, order = self._operand()
        mode = None if is_rounded else self._mode
        # Blocks are of neighbours in the input, which the order would part.
        if mode is not None and order is not None and MODES[mode].span not in (None, 1):
            x, mode = self._rounded(x), None
        x, bias = self._operands(self._in_order(x, order, depth), bias)
        if mode is not None:
            parts = [*parts, *self._scales]
        if ids is not None:
            result: Tensor = _MOE_LINEAR(x, parts, format, ids, bias, self._shape, mode)
        elif format == DENSE and mode is None:
            result = nn.functional.linear(x, parts[0].to(x.dtype), bias)
        else:
            result = _linear_for(x, bias, parts)(x, parts, format, bias, self._shape, mode)
        return result

    def _rows(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """Only these are decoded."""
        ops, parts = torch.ops.fly, self.parts
        if find_format(self.format).by_rows:
            chosen = nn.functional.embedding(ids, parts[0])
            rows: Tensor = ops.dequantize.default([chosen], self.format, dtype)
        else:
            rows = ops._embedding.default(ids, parts, self.format, dtype, self._shape)
        return rows if self.order is None else rows[..., self.order.argsort()]

    def _share(self) -> None:
        """Gives its parts to the layers that it is tied to."""
        for other in self._tied:
            if other is not self:
                own = other._activations
                other._drop_parts()
                other._count = self._count
                other._buffers.update({key: self._buffers[key] for key in self._stored_names()})
                if own is not None or self._mode is not None:
                    other._mode = self._mode
                    other._quantizing(own)

    def _untie(self) -> None:
        others = [each for each in self._tied if each is not self]
        for each in others:
            each._tied = others if len(others) > 1 else ()
        vars(self).pop("_tied", None)

    def _stored_names(self) -> list[str]:
        parts = (f"part{position}" for position in range(self._count))
        return ["order", *parts, RECORD, *scale_names(self._mode)]

    def _drop_parts(self) -> None:
        for name in self._stored_names():
            self._buffers.pop(name, None)

    def _dense_class(self) -> type[nn.Module]:
        raise NotImplementedError

    def unpack_(self) -> nn.Module:
        """Makes this very object the dense layer that it stands for, with the decoded weight."""
        if len(self._shape) != 2:
            raise ValueError(f"expected a layer with one weight, but got experts: {self}")
        kind, weight = self._dense_class(), self._decode()
        sizes = {name: getattr(self, name) for name in self._SIZES}
        weight = weight.t().contiguous() if self._transposed else weight
        self._untie()
        self._drop_parts()
        for name in ("format", "_count", "_dtype", "_shape", "_all_columns", *_OPTIONAL):
            vars(self).pop(name, None)
        self.__class__ = kind  # type: ignore[assignment]
        vars(self).update(sizes)
        others = dict(self._parameters)
        self._parameters.clear()
        self._parameters.update({"weight": nn.Parameter(weight), **others})
        return self

    def extra_repr(self) -> str:
        mode = "" if self._mode is None else f", activations={self._mode}"
        return f"{self.format}, shape={self._shape}{mode}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Packed":
        self._dtype = fn(self.parts[0].new_empty(0, dtype=self._dtype)).dtype
        parts = [*self.parts, *self._scales]

        def keeping_bits(tensor: Tensor) -> Tensor:
            if all(tensor is not part for part in parts):
                return fn(tensor)
            bits = tensor.view(INTEGER_OF_BYTES[tensor.element_size()])
            moved = fn(bits)
            return (moved if moved.dtype == bits.dtype else bits.to(moved.device)).view(
                tensor.dtype
            )

        super()._apply(keeping_bits, recurse)
        self._share()
        return self

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        *_, errors = args
        try:
            if any(prefix + name in state for name in self._stored_names()):
                self._make_room(state, prefix)
            elif self._takes_dense and prefix + "weight" in state:
                self._pack_in(state, prefix)
                self._make_room(state, prefix)
        except ValueError as error:
            errors.append(f"{prefix.rstrip('.') or 'the layer'}: {error}")
            return
        super()._load_from_state_dict(state, prefix, *args)
        self._share()

    def _pack_in(self, state: dict[str, Tensor], prefix: str) -> None:
        weight = state.pop(prefix + "weight").detach()
        weight = weight.mT if self._transposed and weight.ndim > 1 else weight
        expect("weight", weight, *FLOATS, shape=self._shape)
        parts = torch.ops.fly.quantize(weight.contiguous(), self.format)
        layer = Packed(parts, self.format, self._shape)._quantizing(self._activations)
        state.update(layer.state_dict(prefix=prefix))

    def _make_room(self, state: dict[str, Tensor], prefix: str) -> None:
        """Copying into parts of another dtype would change the weight."""

        def stored(name: str) -> Tensor:
            if prefix + name not in state:
                raise ValueError(f"{prefix}{name} is missing")
            return state[prefix + name]

        format, shape, count, has_order, mode = read_record(stored(RECORD), prefix + RECORD)
        if (format, shape) != (self.format, self._shape):
            raise ValueError(f"expected {self.format} {self._shape}, but got {format} {shape}")
        if mode != self._mode:
            raise ValueError(f"expected activations={self._mode!r}, but got {mode!r}")
        if mode is not None:
            Activations(mode, tuple(map(stored, scale_names(mode)))).check(shape[:-2])
        parts = [stored(f"part{position}") for position in range(count)]
        order = stored("order") if has_order else None
        self._check_order(order)
        if layout_of(*parts, order) != layout_of(*self.parts, self.order):
            room = functools.partial(torch.empty_like, device=self.parts[0].device)
            self._hold([*map(room, parts)], shape, order if order is None else room(order))
