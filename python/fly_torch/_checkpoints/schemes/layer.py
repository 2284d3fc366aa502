"""The stored tensors of one layer, and what a scheme has to say about them."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fly_torch._checkpoints.stored import Layers
from fly_torch._formats.format import describe
from fly_torch._nn.activations import Activations

T = TypeVar("T")
# A format, and its parts.
Found = tuple[str, list[Tensor]]
_LITERAL = re.compile(r"\^?((?:\w|\\\.)+)\$")


def overwrite(old: Tensor, new: Tensor) -> Tensor:
    """`new` in the memory of `old`, which is no smaller. A mapped page that is written to becomes
    the process's own, so memory does not double."""
    room = old.view(-1).view(torch.uint8)[: new.nbytes]
    is_view = new.untyped_storage().data_ptr() == old.untyped_storage().data_ptr()
    if room.storage_offset() % new.element_size():
        return new
    return room.view(new.dtype).view(new.shape).copy_(new.clone() if is_view else new)


class Layer:
    """Suffixes are those of a linear layer. Experts in one tensor have no ".weight" in theirs."""

    def __init__(self, name: str, stored: Layers) -> None:
        self.name, self.stored = name, stored
        name_in_model, self.shape = stored.find(name)
        self.experts, (self.rows, self.depth) = self.shape[:-2], self.shape[-2:]
        # Settings may name it either way.
        self.names = (name, name_in_model)
        self.taken: set[str] = set()
        # The settings that it was read by.
        self.kind: Any = None

    def _key(self, suffix: str) -> str | None:
        endings = [suffix]
        if self.experts:
            endings += [suffix.removeprefix(".weight"), f"_{suffix[1:]}"]
        keys = (self.name + each for each in endings)
        return next((each for each in keys if each in self.stored.tensors), None)

    def has(self, suffix: str) -> bool:
        return self._key(suffix) is not None

    def take(self, suffix: str, *dtypes: torch.dtype, shape: Sequence[int] | None = None) -> Tensor:
        if (key := self._key(suffix)) is None:
            raise ValueError(f"the tensor {self.name}{suffix} is missing")
        self.taken.add(key)
        tensor = self.stored.tensors[key]
        is_shaped = shape is None or tuple(shape) == tensor.shape
        if (dtypes and tensor.dtype not in dtypes) or not is_shaped:
            names = " or ".join(str(each).removeprefix("torch.") for each in dtypes)
            raise ValueError(
                f"by the config and the quantiser's settings (bits, group size, type), {key} is "
                f"{names or 'a tensor'}{f' of shape {list(shape)}' if shape else ''}, "
                f"but got {describe(tensor)}"
            )
        return tensor

    def codes(self, suffix: str, *dtypes: torch.dtype, bits: int = 8) -> Tensor:
        """Codes that lie along the rows of the weight."""
        width = -(-self.depth * bits // (8 * dtypes[0].itemsize))
        return self.take(suffix, *dtypes, shape=(*self.shape[:-1], width))

    def replace(self, suffix: str, tensor: Tensor) -> None:
        self.stored.tensors[self._key(suffix) or self.name + suffix] = tensor

    def is_instance(self, class_name: str) -> bool:
        module = self.stored.module_of(self.name)
        kinds = torch.nn.Linear.__mro__ if module is None else type(module).__mro__
        return any(each.__name__ == class_name for each in kinds)

    def by_first_that_fits(
        self, choices: Iterable[T], read: Callable[["Layer", T], Found]
    ) -> Found:
        """For settings that do not say which of them a layer has: its shapes tell."""
        errors = []
        for choice in choices:
            self.taken.clear()
            self.kind = choice
            try:
                return read(self, choice)
            except ValueError as error:
                errors.append(error)
        raise errors[0] if errors else ValueError("it is packed, but the settings pack no weight")


def named(name: str) -> re.Pattern[str]:
    return re.compile(f"{re.escape(name)}$")


def by_name(
    read: Callable[[Layer, T], Found], usual: T, own: Sequence[tuple[re.Pattern[str], T]]
) -> Callable[[Layer], Found]:
    """The first pattern that matches gives a layer its settings. Where none does, the patterns may
    be for the names that another program has for the layers."""
    others = [usual, *dict.fromkeys(each for _, each in own)]
    # A pattern for each layer would take quadratic time.
    exact = {
        match[1].replace("\\.", "."): (position, each)
        for position, (regex, each) in reversed([*enumerate(own)])
        if (match := _LITERAL.fullmatch(regex.pattern))
    }
    loose = [each for each in enumerate(own) if not _LITERAL.fullmatch(each[1][0].pattern)]

    def read_layer(layer: Layer) -> Found:
        found = [exact[name] for name in layer.names if name in exact]
        found += [(at, each) for at, (regex, each) in loose if any(map(regex.match, layer.names))]
        first = min(found, key=lambda it: it[0], default=None)
        return layer.by_first_that_fits(others if first is None else [first[1]], read)

    return read_layer


class Scheme(NamedTuple):
    # The endings of the names that only a packed layer has.
    marks: tuple[str, ...]
    read: Callable[[Layer], Found]
    # Sees to the tensors that the marks would not find.
    prepare: Callable[[Layers], None] = lambda _stored: None
    # Of a layer that has been read. None stands for a library that never quantises them.
    activations: Callable[[Layer], Activations | None] | None = None
