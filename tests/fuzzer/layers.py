"""Random products with what surrounds them in a layer: norms, rotations, writes and residuals."""

from fuzzer.products import ProductGenerator
from fuzzer.programs import Program

CACHE_LENGTH = 9


class _LayerGenerator(ProductGenerator):
    def __init__(self, seed):
        super().__init__(seed, trains=False)
        self.inputs, self.stack, self.is_ranged = [], (), False
        self.rows = (self.pick([1, 1, 2, 3]), self.pick([1, 1, 1, 2, 5]))
        self.head = self.pick([16, 32, 64, 24])
        self._input(self.dtype, (*self.rows, self.k), "normal")
        self._input(self.dtype, (self.k,), "scale")

    def _floats(self, *shape):
        return self._input(self.dtype, shape, "normal")

    def _norm(self, x):
        return f"{x} = " + self.pick([
            f"{x} * torch.rsqrt({x}.pow(2).mean(-1, keepdim=True) + 1e-6)",
            f"F.layer_norm({x}, {x}.shape[-1:])",
            f"F.rms_norm({x}, {x}.shape[-1:], eps=1e-6)",
            f"{x} / ({x}.abs().amax(-1, keepdim=True) + 1)",
            f"{x} - {x}.mean(-1, keepdim=True)",
            f"{x} + {x}.flatten(1).amin(1).view(-1, *[1] * ({x}.ndim - 1)) * 0.25",
        ])  # fmt: skip

    def _move(self, y):
        half, step = self.head // 2, self.pick([1, 2, 4])
        turned = self.pick([
            f"torch.cat([-{y}[..., {half}:], {y}[..., :{half}]], -1)",
            f"torch.stack([-{y}[..., 1::2], {y}[..., ::2]], -1).flatten(-2)",
            f"{y}.unflatten(-1, (-1, 2, {step})).flip(-2).flatten(-3)",
            f"{y}.roll({self.pick([1, half])}, -1)",
            f"{y}.flip({self.pick([0, 1, 2, 3])})",
            f"{y}[..., :1]",
        ])  # fmt: skip
        cos, sin = (self._floats(self.rows[0], 1, self.rows[1], self.head) for _ in range(2))
        return f"{y} = {y} * {cos} + {turned} * {sin}"

    def _write(self, y, heads):
        cache = self._input(self.dtype, (self.rows[0], heads, CACHE_LENGTH, self.head), "cache")
        start = f"{self._input('int64', (1,))} % {CACHE_LENGTH}"
        places = f"(torch.arange({self.rows[1]}, device=v0.device) * 2 + {start}) % {CACHE_LENGTH}"
        return cache, self.pick([
            f"{cache}.index_copy_(2, {places}, {y})",
            f"{cache}[:, :, {places}] = {y}",
            f"{cache}[:, :, {places} - {CACHE_LENGTH}] = {y}",
        ])  # fmt: skip

    def _branch(self, y):
        """Adds a product and what follows it, and gives the results."""
        heads = -(-256 // self.head) + self.pick([0, 0, 1, 2])
        self.n = heads * self.head
        self.lines += self._decode(f"w{y}")
        bias = self._floats(self.n) + ".to(x.dtype)" if self._sometimes(0.3) else None
        self.lines.append(f"{y} = F.linear(x, w{y}, {bias})")
        if self._sometimes(0.3):
            self.lines.append(self.pick([
                self._norm(y), f"{y} = F.silu({y}) * {y}.roll({self.n // 2}, -1)",
                f"{y} = {y} + {self._floats(*self.rows, self.n)}",
            ]))  # fmt: skip
        if self._sometimes(0.25):
            return [y]
        self.lines.append(f"{y} = {y}.unflatten(-1, (-1, {self.head})).transpose(1, 2)")
        self.lines += [self._norm(y)] * self._sometimes(0.25)
        self.lines += [self._move(y) for _ in range(self.pick([0, 1, 1, 1, 2]))]
        if self._sometimes(0.5):
            return [f"{y}.flatten(1)"]
        cache, line = self._write(y, heads)
        self.lines.append(line)
        return [f"{each}.flatten(1)" for each in [cache, y][: self.pick([1, 1, 1, 2])]]

    def generate(self):
        self.lines.append("x = v0")
        if self._sometimes(0.7):
            self.lines += [self._norm("x"), "x = x * v1"]
        results = [each for y in "abc"[: self.pick([1, 2, 3])] for each in self._branch(y)]
        results += ["x"] * (self._sometimes(0.1) and self.k == 256)
        return Program(tuple(self.inputs), tuple(self.lines), tuple(results))


def generate_layer(seed):
    return _LayerGenerator(seed).generate()
