"""How many neighbouring weights share each element of a field."""

import math

from fly_torch._repack.terms import MOVES, Term

# A dimension is a product of factors, from the outermost on. Along some, nothing changes.
Factors = list[tuple[int, bool]]


def _joined(factors: Factors) -> Factors:
    result: Factors = []
    for size, is_shared in factors:
        if result and result[-1][1] == is_shared:
            result[-1] = result[-1][0] * size, is_shared
        elif size > 1:
            result.append((size, is_shared))
    return result


def _reshaped(dims: list[Factors], shape: tuple[int, ...]) -> list[Factors]:
    rest, result = _joined([each for dim in dims for each in dim]), []
    for left in reversed(shape):
        own: Factors = []
        while left > 1:
            size, is_shared = rest.pop()
            if (common := math.gcd(size, left)) == 1:
                # The factors do not line up with the dimensions, so no more is known.
                rest = [(size * math.prod(each for each, _ in rest), False)]
                continue
            rest += [(size // common, is_shared)] * (size > common)
            own.insert(0, (common, is_shared))
            left //= common
        result.append(_joined(own))
    return result[::-1]


def _step(factors: Factors) -> int:
    return factors[-1][0] if factors and factors[-1][1] else 1


def _factors_of(it: Term) -> list[Factors]:
    if it.op not in MOVES:
        return [_joined([(size, False)]) for size in it.shape]
    dims, before = _factors_of(it.args[0]), it.args[0].shape
    if it.op == "reshape":
        return _reshaped(dims, it.shape)
    if it.op == "permute":
        return [dims[dim] for dim in it.options]
    if it.op == "expand":
        sizes = zip(dims, before, it.shape, strict=True)
        return [dim if old == new else [(new, True)] for dim, old, new in sizes]
    if it.op != "flip":
        dim, *range_ = it.options
        length, step = it.shape[dim], _step(dims[dim])
        kept = math.gcd(step, range_[0], length) if range_[1:] == [1] else 1
        kept = length if step == before[dim] else kept
        dims[dim] = _joined([(length // kept, False), (kept, True)])
    return dims


def steps_of(field: Term) -> tuple[int, ...]:
    """Along each dimension, its value is the same in each run of this length."""
    return tuple(map(_step, _factors_of(field)))
