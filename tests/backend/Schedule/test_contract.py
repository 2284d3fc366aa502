"""`fly.contract` as it is written by hand: several accumulators, and integers of either sign."""

import fly_torch
import pytest
import torch
from support.products import assert_within_bound
from support.simulator import simulate
from support.targets import GPU, random_bits

TARGETS = ["cpu", "gfx942", "gfx1201", "sm_90", GPU]


def matrix(storage, rows, columns):
    return f"!fly.memref<{storage}, ({rows}, {columns}):({columns}, 1), align 16>"


def contract(m, n, k, lhs, rhs, weights, result, decode=""):
    """`decode` makes %weightN of the Nth matrix's %byteN. Each sum is stored as it is."""
    x, codes, out = matrix(lhs, m, k), matrix("i8" if decode else rhs, n, k), matrix(result, m, n)

    def each(text, joint="\n"):
        return joint.join(text.replace("N", str(at)) for at in range(weights))

    def offset(row, length, column):
        return f"%a = arith.muli {row}, {length} : index\n %at = arith.addi %a, {column} : index"

    return f"""
      fly.kernel @products(%x: {x}, {each(f"%codesN: {codes}", ",")},
                           {each(f"%outN: {out}", ",")}) {{
        %one = arith.constant 1 : index
        %m = arith.constant {m} : index
        %n = arith.constant {n} : index
        %k = arith.constant {k} : index
        fly.contract [%one, %m, %n, %k] for {m} lhs {lhs} {{
        ^bb0(%batch: index, %i: index, %t: index):
          {offset("%i", "%k", "%t")}
          %activation = fly.load %x[%at] : {x}
          fly.yield %activation : {lhs.removeprefix("u")}
        }} rhs {rhs} {{
        ^bb0(%batch: index, %j: index, %t: index):
          {offset("%j", "%k", "%t")}
          {each(f"%byteN = fly.load %codesN[%at] : {codes} {decode}")}
          fly.yield {each("%weightN" if decode else "%byteN", ",")}
            : {each(rhs.removeprefix("u"), ",")}
        }} epilogue {{
        ^bb0(%batch: index, %i: index, %j: index, {each(f"%sumN: {result}", ",")}):
          {offset("%i", "%n", "%j")}
          {each(f"fly.store %sumN, %outN[%at] : {out}")}
          fly.yield
        }}
      }}"""


def launch(text, inputs, outputs, target):
    if target not in ("cpu", "cuda"):
        simulate(text, target, inputs, outputs, [])
        return outputs
    placed = [each.to(target) for each in (*inputs, *outputs)]
    fly_torch.Kernel(text)(*placed)
    return [each.cpu() for each in placed[len(inputs) :]]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("m", "k"), [(1, 320), (9, 300), (40, 128), (3, 7)])
def test_each_weight_has_its_own_accumulator(m, k, target):
    decode = """
      %realN = arith.sitofp %byteN : i8 to f32
      %weightN = arith.truncf %realN : f32 to bf16"""
    x, codes = torch.randn(m, k).bfloat16(), [random_bits(70, k, dtype=torch.int8) for _ in "abc"]
    outputs = [torch.full((m, 70), torch.nan) for _ in codes]
    text = contract(m, 70, k, "bf16", "bf16", len(codes), "f32", decode)
    for actual, weight in zip(launch(text, [x, *codes], outputs, target), codes, strict=True):
        assert_within_bound(actual, x.double() @ weight.double().t())


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("lhs", ["ui8", "i8"])
@pytest.mark.parametrize("rhs", ["ui8", "i8"])
def test_integers_sum_exactly_with_the_sign_of_each_operand(lhs, rhs, target):
    dtypes = {"ui8": torch.uint8, "i8": torch.int8}
    x, codes = random_bits(3, 200, dtype=dtypes[lhs]), random_bits(20, 200, dtype=dtypes[rhs])
    text = contract(3, 20, 200, lhs, rhs, 1, "i32")
    (actual,) = launch(text, [x, codes], [torch.zeros(3, 20, dtype=torch.int32)], target)
    assert torch.equal(actual, x.int() @ codes.int().t())
