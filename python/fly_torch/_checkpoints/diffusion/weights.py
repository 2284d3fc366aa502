"""A stored tensor, packed or not, whose rows can be chosen and joined."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fly_torch._formats import find_format
from fly_torch._formats.format import Share

# bitsandbytes packs the flattened weight. GGUF packs each row by itself.
_FLATTENED = ("nf4", "fp4")


class Weight(NamedTuple):
    # With none, the one part is the tensor.
    format: str | None
    shape: tuple[int, ...]
    parts: Sequence[Tensor]

    @classmethod
    def dense(cls, tensor: Tensor) -> "Weight":
        return cls(None, tuple(tensor.shape), [tensor])

    def decoded(self) -> Tensor:
        if self.format is None:
            return self.parts[0]
        decode = find_format(self.format).decode
        is_flat = self.format in _FLATTENED
        return decode(*self.parts, shape=self.shape) if is_flat else decode(*self.parts)

    def rows(self, chosen: slice) -> "Weight":
        return self._of_rows([each[chosen] for each in self._by_rows()])

    def followed_by(self, others: Sequence["Weight"]) -> "Weight":
        """It raises a ValueError if they are packed differently."""
        pieces = [each._by_rows() for each in (self, *others)]
        for other, own in zip(others, pieces[1:], strict=True):
            if (
                other.format != self.format
                or [each.shape[1:] for each in own] != [each.shape[1:] for each in pieces[0]]
                or not all(map(torch.equal, self.parts[2:3], other.parts[2:3]))
            ):
                raise ValueError("their formats, blocks or code books differ")
        return self._of_rows([torch.cat(each) for each in zip(*pieces, strict=True)])

    def _by_rows(self) -> list[Tensor]:
        """It raises a ValueError if blocks lie across rows."""
        if self.format not in _FLATTENED:
            return list(self.parts)
        codes, scales, _ = find_format(self.format).shard(self.parts, Share(self.shape, 0, 0, 1))
        return [each.view(self.shape[0], -1) for each in (codes, scales)]

    def _of_rows(self, parts: list[Tensor]) -> "Weight":
        shape = (len(parts[0]), *self.shape[1:])
        if self.format in _FLATTENED:
            parts = [parts[0].reshape(-1, 1), parts[1].flatten(), self.parts[2].clone()]
        return Weight(self.format, shape, parts)
