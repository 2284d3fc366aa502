"""Fits the constants of a formula that the compiler wrote down (Schedule/BlockingFormula.h)."""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

# A number, {name: value} for a fitted constant, or [operator, left, right].
Formula = Any
Constants = Mapping[str, float]

_OPERATORS = {"+": operator.add, "*": operator.mul, "/": operator.truediv, "**": operator.pow}


def constants_of(formulas: Sequence[Formula]) -> dict[str, float]:
    found: dict[str, float] = {}
    for formula in formulas:
        if isinstance(formula, dict):
            found |= formula
        elif isinstance(formula, list):
            found |= constants_of(formula[1:])
    return found


def _function_of(formulas: Sequence[Formula], names: list[str]) -> Callable[[Tensor], Tensor]:
    """From the named constants to the value of each formula. These differ only in their leaves."""
    first = formulas[0]
    if isinstance(first, list):
        left, right = (_function_of([each[side] for each in formulas], names) for side in (1, 2))
        return lambda constants: _OPERATORS[first[0]](left(constants), right(constants))
    if isinstance(first, dict):
        positions = torch.tensor([names.index(*each) for each in formulas])
        return lambda constants: constants[positions]
    numbers = torch.tensor(formulas, dtype=torch.float64)
    return lambda _: numbers


def evaluate(formulas: Sequence[Formula], constants: Constants) -> Tensor:
    values = torch.tensor(list(constants.values()), dtype=torch.float64)
    return _function_of(formulas, list(constants))(values)


def _misses(predicted: Tensor, measured: Sequence[float]) -> Tensor:
    return (predicted / predicted.new_tensor(measured)).log()


def fit(
    formulas: Sequence[Formula], measured: Sequence[float], only: Collection[str] | None = None
) -> dict[str, float]:
    """The positive constants with the least squared relative error. Those that the measurements
    say nothing of, or that `only` leaves out, keep the values that they have."""
    old = constants_of(formulas)
    predict = _function_of(formulas, list(old))
    start = torch.tensor(list(old.values()), dtype=torch.float64)
    is_free = torch.tensor([only is None or name in only for name in old])
    steps = torch.zeros_like(start, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [steps],
        max_iter=500,
        tolerance_grad=1e-12,
        tolerance_change=1e-14,
        line_search_fn="strong_wolfe",
    )

    def loss() -> Tensor:
        value = _misses(predict(start * (steps * is_free).exp()), measured).square().mean()
        (steps.grad,) = torch.autograd.grad(value, steps)
        return value.detach()

    optimizer.step(loss)
    return dict(zip(old, (start * steps.detach().exp()).tolist(), strict=True))


def error_of(formulas: Sequence[Formula], constants: Constants, measured: Sequence[float]) -> float:
    """The root of the mean squared relative error."""
    return float(_misses(evaluate(formulas, constants), measured).square().mean().sqrt())


def print_beside(old: Mapping[str, float], new: Mapping[str, float]) -> None:
    print(f"{'':32}{'old':>10}{'new':>10}")
    for name, value in old.items():
        print(f"{name:32}{value:10.4g}{new[name]:10.4g}")
