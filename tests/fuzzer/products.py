"""Random products of decoded weights, and programs to take their gradients.

The first two inputs are x and the bias. A line takes its float type from x wherever precision is
not part of the decode, so that the program with those two in float64 is its own reference.
"""

import random

import torch

from fuzzer.programs import Input, Program

# The bounds hold over 256 outputs or more.
WIDTHS = [256, 256, 257, 272, 320]
DEPTHS = [32, 64, 64, 96, 128, 160, 256]
ROWS = [1, 1, 2, 3, 5, 8, 16, 17, 33]
FLOATS = ["bfloat16", "float16", "float32"]
EXPERTS = 3


class ProductGenerator:
    def __init__(self, seed, trains):
        self.random = random.Random(seed)
        self.pick, self.trains = self.random.choice, trains
        self.inputs, self.lines, self.integers = [], [], []
        self.dtype = self.pick(FLOATS + ["float32"] * 2 * trains)
        self.m, self.n = self.pick(ROWS), self.pick(WIDTHS)
        # A gradient's outputs lie along k.
        self.k = self.pick([256, 288] if trains else DEPTHS)
        self.form = self.pick(["linear"] * 3 + ["mm", "addmm", "sum", "bmm", "experts", "direct"])
        self.stack = (EXPERTS,) if self.form in ("bmm", "experts") else ()
        self.rows = (*self.stack, self.m) if self.form != "sum" else (min(self.m, 5),)
        self.is_ranged = not trains and self._sometimes(0.3)
        self._input(self.dtype, (*self.rows, self.k), "rows" if self.is_ranged else "normal")
        self._input(self.dtype, (self.n,), "normal")

    def _sometimes(self, chance):
        return self.random.random() < chance

    def _input(self, dtype, shape, values="any"):
        order, steps, offset = list(range(len(shape))), [1] * len(shape), 0
        if self._sometimes(0.2):
            self.random.shuffle(order)
            steps, offset = [self.pick([1, 1, 2]) for _ in shape], self.pick([0, 1, 2])
        seed, name = self.random.getrandbits(31), f"v{len(self.inputs)}"
        self.inputs.append(Input(dtype, shape, tuple(order), tuple(steps), offset, seed, values))
        self.integers += [name] * ("int" in dtype and values == "any")
        return name

    def _codes(self):
        """An expression for small integers [..., n, k], and their bits."""
        dtype, bits = self.pick(
            [("uint8", each) for each in (1, 2, 4, 4, 8)]
            + [("int8", 4), ("int8", 8), ("int16", 4), ("int32", 4), ("int32", 2), ("int32", 8)]
        )
        width = getattr(torch, dtype).itemsize * 8
        shifts = list(range(0, width, bits))[:: self.pick([1, 1, -1])]
        count, along = len(shifts), self.pick(["k", "k", "k", "planes", "n"])
        along = "k" if self.n % count else along
        shape = (self.n // count, self.k) if along == "n" else (self.n, self.k // count)
        words = self._input(dtype, (*self.stack, *shape))
        fields = f"[{words} >> at & {2**bits - 1} for at in {shifts}]"
        if width == bits:
            return words, bits
        return {
            "k": f"torch.stack({fields}, -1).flatten(-2)",
            "planes": f"torch.cat({fields}, -1)",
            "n": f"torch.stack({fields}, -2).flatten(-3, -2)",
        }[along], bits

    def _spread(self, dtype, values):
        """An expression for one stored value a group."""
        size = self.pick([each for each in (16, 32, 32, 64, 128, self.k) if self.k % each == 0])
        stored = self._input(dtype, (*self.stack, self.n, self.k // size), values)
        return f"{stored}.repeat_interleave({size}, -1)"

    def _decode(self, w):
        codes, bits = self._codes()
        mask, half, real = 2**bits - 1, 2 ** (bits - 1), self.pick([self.dtype] * 2 + ["float32"])
        yield f"{w} = ({codes}).int() & {mask}"
        for _ in range(self.pick([0, 0, 1, 2])):
            yield f"{w} = " + self.pick([
                f"{w} ^ {self.random.randint(1, mask)}", f"{mask} - {w}", f"({w} * 3 + 1) & {mask}",
                f"{w}.roll({self.pick([1, 16])}, -1)", f"{w}.flip({self.pick([-1, -2])})",
                f"({w} >> 1 | {w} << {bits - 1}) & {mask}",
            ])  # fmt: skip
        style = self.pick(["centred", "centred", "zeros", "table", "signed"])
        if style == "table":
            entries = [round(self.random.uniform(0.1, 1) * (-1) ** at, 3) for at in range(mask + 1)]
            yield f"{w} = torch.tensor({entries}, device={w}.device)[{w}.long()]"
        elif style == "zeros":
            yield f"{w} = {w} - ({self._spread('uint8', 'any')} & {mask})"
        elif style == "signed":
            yield f"{w} = {w} << {32 - bits} >> {32 - bits}"
        else:
            yield f"{w} = {w} - {half}"
        yield f"{w} = {w}.to(torch.{real})"
        for _ in range(self.pick([0, 1, 1, 1, 2])):
            if self._sometimes(0.25):
                yield f"{w} = {w} * torch.exp2(({self._spread('uint8', 'any')} & 3).to({w}.dtype))"
            else:
                yield f"{w} = {w} * {self.pick([self._spread(real, 'scale')] * 3 + ['0.37'])}"
        if self._sometimes(0.15):
            yield f"{w} = {w} + {self._spread(real, 'normal')} * 0.25"
        # Sums stay near 1, unless the range is what is tried.
        far = self.is_ranged and self.dtype != "float16"
        power = self.pick([-40, 0, 40]) if far else -3 - bits * (style != "table")
        yield f"{w} = ({w} * 2.0**{power}).to(torch.{self.dtype}).to(v0.dtype)"

    def _direct(self, y, bias):
        format, dtype, count = self.pick([("int4", "int32", 8), ("int8", "int8", 1)])
        codes = self._input(dtype, (self.n, self.k // count))
        scales = self._input(self.dtype, (self.n, self.k // 32), "scale")
        return f"{y} = packed_linear(v0, [{codes}, {scales} / 64], '{format}', {bias})"

    def _product(self, y):
        w, bias = f"w{y}", "v1" if not self.is_ranged and self._sometimes(0.4) else None
        if self.form == "direct":
            return self.lines.append(self._direct(y, bias))
        self.lines += self._decode(w)
        if self.form == "experts":
            w = f"{w}[{self._input('int64', self.stack)} % {EXPERTS}]"
        self.lines.append(f"{y} = " + {
            "linear": f"F.linear(v0, {w}, {bias})",
            "mm": f"v0 @ {w}.t()",
            "addmm": f"torch.addmm(v1, v0, {w}.t())" if bias else f"({w} @ v0.t()).t()",
            "sum": f"(v0[:, None] * {w}).sum(-1)",
            "bmm": f"torch.bmm(v0, {w}.mT)",
            "experts": f"v0 @ {w}.mT",
        }[self.form])  # fmt: skip
        if bias and self.form not in ("linear", "addmm"):
            self.lines.append(f"{y} = {y} + v1")
        return None

    def _epilogue(self):
        residual = lambda: self._input(self.dtype, (*self.rows, self.n), "normal")  # noqa: E731
        smooth = ["y * 0.3", "y * v1", "F.silu(y)", "-y", "y.transpose(0, -2).contiguous()"]
        # A kink would move a gradient by far more than any rounding.
        others = [] if self.trains else ["y.relu()", "y.clamp(-2, 2)", "y.abs()"]
        line = f"y + {residual()}" if self._sometimes(0.2) else self.pick(smooth + others)
        return f"y = {line}"

    def _update(self):
        name = self.pick(self.integers)
        return self.pick([f"{name} += 17", f"{name} ^= 85", f"{name}[..., ::2] = 3"])

    def generate(self):
        self._product("y")
        results = ["y"]
        if self._sometimes(0.3):
            self._product("z")
            if self.is_ranged or self._sometimes(0.3):
                results.append("z")
            else:
                self.lines.append(f"y = {self.pick(['y * z', 'F.silu(y) * z', 'y + z'])}")
        if not self.is_ranged:
            self.lines += [self._epilogue() for _ in range(self.pick([0, 0, 1, 2]))]
        twist = self.pick(["", "update", "update", "checkpoint"]) if self.trains else ""
        if self.trains and self._sometimes(0.3):
            self.lines.append(f"y = y * (({self._input('int32', (self.n,))} & 7) + 1).to(y.dtype)")
        for _ in range(self.pick([1, 2]) * (twist == "update")):
            at = self.pick([len(self.lines)] * 2 + [self.random.randrange(len(self.lines))])
            self.lines.insert(at, self._update())
        return Program(tuple(self.inputs), tuple(self.lines), tuple(results), twist == "checkpoint")


def generate_product(seed):
    return ProductGenerator(seed, trains=False).generate()


def generate_gradient(seed):
    return ProductGenerator(seed, trains=True).generate()
