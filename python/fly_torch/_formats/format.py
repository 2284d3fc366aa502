"""What a format is, and what the built-in ones share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Share:
    """One of `count` equal pieces of a weight's rows (`dim` 0) or columns (`dim` 1)."""

    weight_shape: Sequence[int]
    dim: int
    index: int
    count: int

    def of(self, part: Tensor, dim: int) -> Tensor:
        """A part that does not vary along the dimension stays whole."""
        if part.shape[dim] == 1:
            return part
        if part.shape[dim] % self.count:
            raise ValueError(
                f"{describe(part)} has no {self.count} equal pieces along dimension {dim}"
            )
        return part.chunk(self.count, dim)[self.index]


def shard_like_weight(parts: Sequence[Tensor], share: Share) -> list[Tensor]:
    return [part if part.ndim < 2 else share.of(part, share.dim) for part in parts]


@dataclass(frozen=True)
class Format:
    decode: Callable[..., Tensor]
    encode: Callable[[Tensor], Sequence[Tensor]] | None = None
    shard: Callable[[Sequence[Tensor], Share], list[Tensor]] = shard_like_weight
    # Whether it has one part, whose every row decodes by itself.
    by_rows: bool = False
    # Whether parts that are stacked decode to the stacked weights, wherever they are accepted.
    stacks: bool = True


def describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def expect(
    name: str, part: Tensor, *dtypes: torch.dtype, shape: Sequence[int] | None = None
) -> None:
    if part.dtype not in dtypes or (shape is not None and part.shape != tuple(shape)):
        names = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        sizes = "" if shape is None else f" of shape {list(shape)}"
        raise ValueError(f"expected {name} to be {names}{sizes}, but got {describe(part)}")


def one_for_each_weight(
    name: str, part: Tensor, experts: Sequence[int], *dtypes: torch.dtype
) -> Tensor:
    """One number for all experts or one for each, which then broadcasts over [*experts, N, K]."""
    own = experts if part.numel() != 1 else ()
    expect(name, part, *dtypes, shape=(*own, *[1] * (part.ndim - len(own))))
    return part.view((*own, 1, 1) if own else ())


def split_last(values: Tensor, size: int, what: str = "values") -> Tensor:
    """The last dimension in blocks of `size`."""
    if values.shape[-1] % size:
        raise ValueError(
            f"expected rows of a multiple of {size} {what}, but got {values.shape[-1]}"
        )
    return torch.unflatten(values, -1, (values.shape[-1] // size, size))


def look_up(table: Sequence[float], codes: Tensor) -> Tensor:
    return torch.tensor(table, dtype=torch.float32, device=codes.device)[codes.long()]


def divide(values: Tensor, number: float) -> Tensor:
    """A GPU would multiply by the reciprocal of a Python number, and give other bits than a CPU."""
    return values / torch.full_like(values, number)
