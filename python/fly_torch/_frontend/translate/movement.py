"""Views, joins, slice writes and gathers."""

from typing import Any

import torch
from torch.fx import Node

from fly_torch._frontend.sizes import Size, example_of, known_equal
from fly_torch._frontend.translate.expr import (
    Expr,
    Operand,
    Tensor,
    apply,
    convert,
    dtype_of,
    narrow,
    normal_dim,
    require,
    reshape,
    rule,
    shape_of,
    value_of,
)

# The key in an argument's `meta` that lets a kernel write it in place.
WRITABLE = "fly_writable"


@rule("view.default", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "alias", "detach")
def _reshape(out: torch.Tensor, source: Tensor, *_: object) -> Expr:
    return reshape(source, out.shape)


@rule("view.dtype")
def _bitcast(out: torch.Tensor, source: Tensor, _dtype: torch.dtype) -> Expr:
    return apply("bitcast", out, source)


@rule("permute")
def _permute(out: torch.Tensor, source: Tensor, dims: list[int]) -> Expr:
    return apply("permute", out, source, options=[normal_dim(source, dim) for dim in dims])


@rule("rev")
def _flip(out: torch.Tensor, source: Tensor, dims: list[int]) -> Expr:
    return apply("flip", out, source, options=[dim % out.ndim for dim in dims if out.ndim])


@rule("repeat")
def _repeat(out: torch.Tensor, source: Tensor, _repeats: object) -> Expr:
    return apply("repeat", out, source)


@rule("unfold")
def _unfold(out: torch.Tensor, source: Tensor, dim: int, _size: object, step: int) -> Expr:
    require(shape_of(source), "it unfolds a 0-dim tensor")
    options = [normal_dim(source, dim)]
    return Expr("unfold", out.dtype, out.shape, [source], options, [value_of(step)])


def _start(source: Tensor, dim: int, start: Any) -> Size:
    """A start counted from the front. One past the end needs no care: its slice is empty."""
    position: Size = value_of(start) if start is not None else 0
    if position >= 0:
        return position
    position = position + shape_of(source)[dim]
    return position if position >= 0 else 0


@rule("slice")
def _slice(
    out: torch.Tensor, source: Tensor, dim: int = 0, start: Any = 0, _end: Any = None, step: Any = 1
) -> Expr:
    dim = normal_dim(source, dim)
    if known_equal(out.shape[dim], shape_of(source)[dim]):
        return reshape(source, out.shape)
    return narrow(source, dim, _start(source, dim, start), out.shape[dim], value_of(step))


@rule("select")
def _select(out: torch.Tensor, source: Tensor, dim: int, index: Any) -> Expr:
    dim = normal_dim(source, dim)
    return reshape(narrow(source, dim, _start(source, dim, index), 1), out.shape)


@rule("split", "split_with_sizes")
def _split(outs: list[torch.Tensor], source: Tensor, _sizes: object, dim: int = 0) -> list[Expr]:
    dim = normal_dim(source, dim)
    pieces = []
    start: Size = 0
    for out in outs:
        pieces.append(narrow(source, dim, start, out.shape[dim]))
        start = start + out.shape[dim]
    return pieces


@rule("unbind")
def _unbind(outs: list[torch.Tensor], source: Tensor, dim: int = 0) -> list[Expr]:
    return [_select(out, source, dim, index) for index, out in enumerate(outs)]


@rule("cat")
def _cat(out: torch.Tensor, tensors: list[Tensor], dim: int = 0) -> Expr:
    # A 1-dim empty tensor may stand among tensors of any rank.
    pieces = [convert(each, out.dtype) for each in tensors if len(shape_of(each)) == out.ndim]
    return apply("cat", out, *pieces, options=[dim % out.ndim])


def _set_slice(base: Tensor, piece: Tensor, dim: int, start: Size, step: Size = 1) -> Expr:
    args = [base, convert(piece, dtype_of(base))]
    return Expr("set_slice", dtype_of(base), shape_of(base), args, [dim], [start, step])


@rule("slice_scatter")
def _slice_scatter(
    _out: torch.Tensor,
    base: Tensor,
    piece: Tensor,
    dim: int = 0,
    start: Any = 0,
    _end: Any = None,
    step: Any = 1,
) -> Expr:
    dim = normal_dim(base, dim)
    if known_equal(shape_of(piece)[dim], shape_of(base)[dim]):
        return convert(piece, dtype_of(base))
    return _set_slice(base, piece, dim, _start(base, dim, start), value_of(step))


@rule("select_scatter")
def _select_scatter(_out: torch.Tensor, base: Tensor, piece: Tensor, dim: int, index: Any) -> Expr:
    dim, shape = normal_dim(base, dim), shape_of(piece)
    shape.insert(dim, 1)
    return _set_slice(base, reshape(piece, shape), dim, _start(base, dim, index))


@rule("constant_pad_nd")
def _pad(out: torch.Tensor, source: Tensor, pads: list[Any], fill: Operand = 0) -> Expr:
    result = convert(source, out.dtype)
    for pair in range(len(pads) // 2):
        dim, shape = out.ndim - 1 - pair, shape_of(result)
        before, after = value_of(pads[2 * pair]), value_of(pads[2 * pair + 1])
        cut_before, cut_after = (-before if before < 0 else 0), (-after if after < 0 else 0)
        kept = narrow(result, dim, cut_before, shape[dim] - cut_before - cut_after)
        shape[dim] = out.shape[dim]
        result = _set_slice(convert(fill, out.dtype, shape), kept, dim, before + cut_before)
    return result


def _indexed(indices: list[Any]) -> tuple[int, list[int]]:
    """Where the indices' dimensions go, and the dimensions that they index."""
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    require(
        all(dtype_of(indices[dim]) in (torch.int32, torch.int64) for dim in dims),
        "a bool or uint8 index is a mask, and the size of what it selects depends on data",
    )
    # They come first unless the indexed dimensions are neighbours.
    return dims[0] if dims[-1] - dims[0] + 1 == len(dims) else 0, dims


@rule("index", "_unsafe_index")
def _index(out: torch.Tensor, source: Tensor, indices: list[Any], wraps: bool = True) -> Expr:
    place, dims = _indexed(indices)
    positions = [indices[dim] for dim in dims]
    return apply("index", out, source, *positions, options=[int(wraps), place, *dims])


def written_shape(base: Tensor, indices: list[Any]) -> list[Size]:
    place, dims = _indexed(indices)
    shape = [size for dim, size in enumerate(shape_of(base)) if dim not in dims]
    shape[place:place] = torch.broadcast_shapes(*(shape_of(indices[dim]) for dim in dims))
    return shape


def _masked_write(out: torch.Tensor, base: Tensor, indices: list[Any], value: Tensor) -> Expr:
    masks = [index for index in indices if index is not None]
    require(len(masks) == 1, "it scatters to positions that depend on data")
    before, mask_shape = indices.index(masks[0]), shape_of(masks[0])
    after = out.ndim - before - len(mask_shape)
    value_shape = shape_of(value)
    leading = value_shape[: max(len(value_shape) - after, 0)]
    require(
        all(isinstance(size, int) and size == 1 for size in leading),
        "the values that it writes depend on how many the mask selects",
    )
    mask = Expr("reshape", torch.bool, [*mask_shape, *[1] * after], [convert(masks[0], torch.bool)])
    values = Expr("reshape", dtype_of(value), value_shape[len(leading) :], [value])
    return apply("where", out, mask, convert(values, out.dtype), base)


@rule("index_put", "_unsafe_index_put")
def _put(
    out: torch.Tensor, base: Node, indices: list[Any], values: Tensor, accumulate: bool = False
) -> Expr:
    require(not accumulate, "it accumulates")
    if any(each is not None and dtype_of(each) in (torch.bool, torch.uint8) for each in indices):
        return _masked_write(out, base, indices, values)
    require(
        base.meta.get(WRITABLE),
        "it scatters to positions that depend on data, and cannot do so in place",
    )
    require(0 not in map(example_of, out.shape), "it indexes an empty dimension")
    place, dims = _indexed(indices)
    piece = convert(values, out.dtype, written_shape(base, indices))
    return apply("put", out, base, piece, *(indices[dim] for dim in dims), options=[place, *dims])


@rule("embedding")
def _embedding(out: torch.Tensor, table: Tensor, indices: Tensor, *_: object) -> Any:
    return _index(out, table, [indices], wraps=False)


@rule("gather")
def _gather(out: torch.Tensor, source: Tensor, dim: int, index: Tensor, **_: object) -> Expr:
    require(len(shape_of(source)) == out.ndim > 0, "it gathers from or with a 0-dim tensor")
    return apply("gather", out, source, index, options=[dim % out.ndim])
