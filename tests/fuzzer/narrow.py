"""Random products of integers, which must be exact, and of quantised activations."""

from fuzzer.products import ROWS, ProductGenerator
from fuzzer.programs import Program

DEPTHS = [32, 48, 64, 128, 256, 256, 384, 512, 1024]


class _NarrowGenerator(ProductGenerator):
    def __init__(self, seed):
        super().__init__(seed, trains=False)
        self.inputs, self.stack, self.is_ranged = [], (), False
        self.rows, self.k = (self.pick([*ROWS, 70]),), self.pick(DEPTHS)

    def _bytes(self, name):
        """Lines that leave any 8-bit integers in `name`."""
        for _ in range(self.pick([0, 0, 1, 2])):
            number = self.pick([1, 3, 8, 127, self.random.randint(1, 127)])
            yield f"{name} = {name} {self.pick('-+^*&')} {number}"
        yield f"{name} = {name}.to(torch.{self.pick(['int8', 'int8', 'uint8'])})"

    def integers_program(self):
        x, self.n = (
            self._input(self.pick(["int8", "uint8"]), (*self.rows, self.k)),
            self.pick([8, 19, 64, 136]),
        )
        self.lines += [f"x = {x}", *self._bytes("x"), f"w = {self._codes()[0]}", *self._bytes("w")]
        self.lines.append("y = " + self.pick([
            "torch._int_mm(x.view(torch.int8), w.view(torch.int8).t())",
            "x.int() @ w.int().t()",
            "(w.int() @ x.int().t()).t()",
        ]))  # fmt: skip
        if self._sometimes(0.5):
            other = self._input("int32", (self.n,))
            self.lines.append(
                f"y = {self.pick([f'y + {other}', f'y * {other}', 'y >> 3', 'y.float()'])}"
            )
        return Program(tuple(self.inputs), tuple(self.lines), ("y",))

    def _quantizer(self):
        largest, narrow = self.pick([
            (127, "round().clamp(-127, 127).to(torch.int8)"),
            (127, "round().to(torch.int8)"),
            (7, "round().clamp(-8, 7).to(torch.int8)"),
            (255, "abs().round().clamp(0, 255).to(torch.uint8)"),
            (448, "clamp(-448, 448).to(torch.float8_e4m3fn)"),
            (448, "to(torch.float8_e5m2)"),
        ])  # fmt: skip
        # A GPU's eager divides by a Python number in another way.
        found = self.pick(["amax(-1, keepdim=True)"] * 3 + ["amax()"])
        yield f"step = v0.float().abs().{found} * {1 / largest}"
        yield f"x = (v0.float() / step).{narrow}.to(v0.dtype)"

    def quantized_program(self):
        self._input(self.dtype, (*self.rows, self.k), "normal")
        self._input(self.dtype, (self.n,), "normal")
        self.lines += self._quantizer()
        results = ["y", "z"][: self.pick([1, 1, 2])]
        for y in results:
            self.lines += self._decode(f"w{y}")
            self.lines.append(f"{y} = torch.ops.fly._narrow_product(x, w{y}.t()) * step")
            self.lines.append(f"{y} = {y}.to(v0.dtype)")
        self.lines += [self._epilogue() for _ in range(self.pick([0, 0, 1, 2]))]
        return Program(tuple(self.inputs), tuple(self.lines), tuple(results))


def generate_integers(seed):
    return _NarrowGenerator(seed).integers_program()


def generate_quantized(seed):
    return _NarrowGenerator(seed).quantized_program()
