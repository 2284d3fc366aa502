"""Random programs, as Python source that eager accepts."""

import math
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from fly_torch._formats import FORMATS
from support.oracle import Oracle
from support.targets import place
from torch.utils.checkpoint import checkpoint

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
FLOAT8S = [f"float8_{name}" for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
DTYPES = ["bool", *INTEGERS, "uint8", "uint8", "int8", "int32", *FLOATS[:3]]
SIZES = [1, 2, 3, 4, 4, 5, 8, 8, 12, 16, 16, 17, 24, 32, 32, 33, 48, 64, 96, 130]
LITERALS = [0, 1, 2, 3, 4, 7, 8, 15, 16, 63, 127, 128, 240, 255, 256, 300, -1, -8, -129]
LARGE_LITERALS = [2**15, 2**31 - 1, 2**31, 2**32 - 1, 2**32 + 3, -(2**31), 2**62, 2**63 - 1]
MAX_ELEMENTS = 6000


@dataclass(frozen=True)
class Input:
    dtype: str
    shape: tuple
    order: tuple
    steps: tuple
    offset: int
    seed: int
    # Any bits; or floats that are "normal", near 1 ("scale"), in "rows" of far different sizes, or
    # in a "cache" that the program writes.
    values: str = "any"

    def make(self):
        dtype, generator = getattr(torch, self.dtype), torch.Generator().manual_seed(self.seed)
        padded = [self.shape[dim] * self.steps[dim] for dim in self.order]
        count = math.prod(padded) + self.offset
        raw = torch.randint(256, (count, dtype.itemsize), dtype=torch.uint8, generator=generator)
        edges = torch.tensor([0, 1, 0x7F, 0x80, 0xFF], dtype=torch.uint8)[(raw % 5).long()]
        raw = torch.where(torch.rand(count, 1, generator=generator) < 0.3, edges, raw)
        flat = (raw & 1 if dtype == torch.bool else raw).view(dtype).flatten()
        if dtype.is_floating_point and self.seed % 2:
            flat = (torch.randn(count, generator=generator) * 50).to(dtype)
        if self.values != "any":
            flat = torch.randn(count, generator=generator)
            flat = (flat.sigmoid() + 0.5 if self.values == "scale" else flat).to(dtype)
        logical = (
            flat[self.offset :].view(padded).permute([*map(self.order.index, range(len(padded)))])
        )
        result = logical[tuple(slice(None, None, step) for step in self.steps)]
        if self.values == "rows":
            limit = 8 if dtype == torch.float16 else 70
            result *= 2.0 ** torch.randint(
                -limit, limit, (*self.shape[:-1], 1), generator=generator
            )
        return result


def _packed_linear(x, parts, format, bias):
    """The op takes no float64."""
    if x.dtype != torch.float64:
        return torch.ops.fly.linear(x, parts, format, bias)
    return F.linear(x, FORMATS[format].decode(*parts).double(), bias)


@dataclass(frozen=True)
class Program:
    inputs: tuple
    lines: tuple
    results: tuple
    is_checkpointed: bool = False

    def source(self):
        parameters = ", ".join(f"v{number}" for number in range(len(self.inputs)))
        body = "".join(f"    {line}\n" for line in self.lines)
        text = f"def program({parameters}):\n{body}    return {', '.join(self.results)},\n"
        if self.is_checkpointed:
            text += (
                "inner, program = program, lambda *v: checkpoint(inner, *v, use_reentrant=False)\n"
            )
        return text

    def function(self):
        scope = {"torch": torch, "F": F, "checkpoint": checkpoint, "packed_linear": _packed_linear}
        exec(self.source(), scope)
        return scope["program"]

    def arguments(self, target):
        return place([each.make() for each in self.inputs], target)


class _Generator:
    """Runs each candidate line as it is drawn, and keeps those that eager accepts."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        shape = [self.pick(SIZES) for _ in range(self.pick([1, 1, 2, 2, 2, 3]))]
        while math.prod(shape) > MAX_ELEMENTS // 2:
            shape.pop(0)
        self.inputs = [self._input(shape, number) for number in range(self.pick([1, 2, 2, 3]))]
        self.values = {f"v{number}": each.make() for number, each in enumerate(self.inputs)}
        self.lines = []

    def _input(self, shape, number):
        if number:
            shape = [self.pick([size] * 4 + [1]) for size in shape[self.pick([0, 0, 0, 1]) :]]
        order, plain = list(range(len(shape))), self.random.random() < 0.6
        if not plain:
            self.random.shuffle(order)
        steps = [1 if plain else self.pick([1, 1, 2, 3]) for _ in shape]
        offset, seed = self.pick([0, 0, 0, 1, 2, 5]), self.random.getrandbits(31)
        return Input(self.pick(DTYPES), tuple(shape), tuple(order), tuple(steps), offset, seed)

    def _name(self):
        names = list(self.values)
        return self.pick(names[-2:] if self.random.random() < 0.7 else names)

    def _operand(self):
        roll = self.random.random()
        if roll < 0.5:
            return self._name()
        literals = (
            LITERALS if roll < 0.87 else LARGE_LITERALS if roll < 0.94 else [0.5, 0.1, -3.0, True]
        )
        return f"({self.pick(literals)})"

    def _arithmetic(self, x, value):
        y = self._operand()
        form = self.pick("+ - * & & | ^ << >> >> < <= > >= == != /".split())  # noqa: SIM905
        return self.pick([f"{x} {form} {y}"] * 4 + [f"{y} {form} {x}"])

    def _integer_function(self, x, value):
        # Which zero the larger of two is, and MIN // -1, are not specified.
        if value.is_floating_point():
            return self.pick([
                f"{x}.abs()", f"-{x}", f"{x}.floor()", f"{x}.round()", f"{x}.ceil()",
                f"{x}.trunc()", f"{x}.isnan()", f"{x}.clamp(1, 77)", f"{x}.frexp()[1]",
            ])  # fmt: skip
        other, low = f"{self._name()}.ne(0)", self.pick([0, 1, 5])
        y = self.pick([name for name, each in self.values.items() if not each.is_floating_point()])
        divisor = self.pick([3, 7, 16, 100, -3, -4, f"(({y} | 1) & -3)"])
        return self.pick([
            f"~{x}", f"-{x}", f"{x}.abs()", f"{x}.sign()", f"{x}.clamp({low}, {low + 90})",
            f"{x} // {divisor}", f"{x} % {divisor}", f"{x}.fmod({divisor})",
            f"{x}.div({divisor}, rounding_mode='trunc')", f"{x}.minimum({y})", f"{x}.maximum({y})",
            f"torch.where({other}, {x}, {y})", f"{x}.logical_xor({y})",
            f"{x}.masked_fill({other}, 3)",
        ])  # fmt: skip

    def _cast(self, x, value):
        dtype = self.pick([*DTYPES, "float64"])
        # Neither a NaN's bits nor a float outside an integer's range are specified.
        safe = f"{x}.nan_to_num()" if value.is_floating_point() else x
        roll = self.random.random()
        if roll < 0.35 and dtype != "bool":
            return f"{safe}.view(torch.{dtype})"
        if roll < 0.45:
            return f"{safe}.{self.pick(['to', 'view'])}(torch.{self.pick(FLOAT8S)}).float()"
        if value.is_floating_point() and dtype in INTEGERS:
            safe = f"{safe}.clamp({0 if dtype.startswith('u') else -120}, 120)"
        return f"{safe}.to(torch.{dtype})"

    def _slice(self, size):
        start = self.pick([0, 0, 1, size // 4, size // 2, -(size // 3) - 1])
        return f"{start}:{self.pick(['', '', size - 1, size // 2])}:{self.pick([1, 1, 2, 3, 4])}"

    def _movement(self, x, value):
        dim = self.random.randrange(value.ndim)
        size, y, before = value.shape[dim], self._name(), ":, " * dim
        factor = self.pick([each for each in range(1, size + 1) if size % each == 0] or [1])
        return self.pick([
            f"{x}[{before}{self._slice(size)}]", f"{x}.select({dim}, {self.pick([0, -1])})",
            f"{x}.unflatten({dim}, ({factor}, -1))", f"{x}.flatten({dim})",
            f"{x}.transpose({dim}, -1)", f"{x}.unsqueeze({self.pick([dim, -1])})",
            f"{x}.flip({dim})", f"{x}.roll({factor}, {dim})", f"torch.cat([{x}, {y}], {dim})",
            f"torch.cat([{y}, {x}[{before}{factor}:], {x}], {dim})",
            f"torch.stack([{x}, {y}], {self.pick([dim, -1])}).flatten(-2)", f"{x}.contiguous()",
            f"torch.stack([{x} & 15, {x} >> 4], -1).flatten(-2)", f"{x}.split({factor}, {dim})[-1]",
            f"{x}.repeat_interleave({self.pick([2, 3, 8])}, {dim})", f"{x}.tile(2)",
            f"torch.nn.functional.pad({x}, ({self.pick([0, 1, 16, -1])}, {self.pick([0, 3, 8])}))",
            f"{x}[..., None] >> torch.arange(0, 8, {self.pick([1, 2, 4])}, device={x}.device)"
            f".to({x}.dtype)",
        ])  # fmt: skip

    def _lookup(self, x, value):
        table = self._name()
        length = self.pick([2, 4, 5, 16, 16, 40, 64, 256])
        if self.random.random() < 0.5:
            entries = [self.random.randint(-100, 100) for _ in range(length)]
            dtype = self.pick(["int8", "int16", "int32", "int64", "bool", *FLOATS])
            table = f"torch.tensor({entries}, device={x}.device).to(torch.{dtype})"
        else:
            length, table = min(length, self.values[table].numel()), f"{table}.flatten()"
        codes = f"({x} != 0).long()" if value.is_floating_point() else f"{x}.long()"
        return f"{table}[{codes} % {length} - {self.pick([0, 0, length // 2])}]"

    def _reduction(self, x, value):
        dim = self.pick([self.random.randrange(value.ndim), -1, None])
        ops = ["any", "all", "argmin", "argmax"] + ["sum", "amin", "amax"] * (
            not value.is_floating_point()
        )
        arguments = "" if dim is None else f"{dim}, keepdim={self.pick([True, False])}"
        return f"{x}.{self.pick(ops)}({arguments})"

    def _line(self, name):
        x = self._name()
        value, roll = self.values[x], self.random.random()
        if roll < 0.07 and value.ndim:
            part = f"[..., {self._slice(value.shape[-1])}]"
            source = (
                f"{self._name()}{part}.ne(0).to({x}.dtype)" if roll < 0.03 else f"{x}{part} + 1"
            )
            return f"{name} = {x}.clone(); {name}{part} = {source}"
        if roll < 0.1:
            # Only arguments, since whether another value is a view depends on its layout.
            x = f"v{self.random.randrange(len(self.inputs))}"
            return (
                f"{name} = {x}.clone(); {x} {self.pick(['+=', '^=', '*='])} {self.pick(LITERALS)}"
            )
        kinds = [self._arithmetic] * 6 + [self._integer_function, self._cast] * 3 + [self._lookup]
        kinds += [self._movement] * 5 + [self._reduction] if value.ndim else []
        return f"{name} = {self.pick(kinds)(x, value)}"

    def generate(self):
        wanted = self.random.randint(2, 12)
        for _ in range(wanted * 6):
            name = f"v{len(self.values)}"
            scope = {"torch": torch, **self.values}
            try:
                line = self._line(name)
                with Oracle():
                    exec(line, scope)
            except (RuntimeError, TypeError, ValueError, IndexError, OverflowError):
                continue
            if scope[name].numel() <= MAX_ELEMENTS and (
                scope[name].numel() or self.random.random() < 0.1
            ):
                self.values[name] = scope[name]
                self.lines.append(line)
            if len(self.lines) == wanted:
                break
        results = {list(self.values)[-1], *(self._name() for _ in range(self.pick([0, 0, 1, 2])))}
        return Program(tuple(self.inputs), tuple(self.lines), tuple(sorted(results)))


def generate(seed):
    return _Generator(seed).generate()
