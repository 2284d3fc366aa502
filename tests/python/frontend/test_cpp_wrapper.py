"""Each graph costs a run of the C++ compiler, so a few hold many cases."""

import functools

import pytest
import torch
import torch.nn.functional as F
from fly_torch import _C
from support.products import assert_within_bound
from support.targets import DEVICES, assert_same_bits, random_bits
from torch._inductor.utils import run_and_get_code

OPTIONS = {"cpp_wrapper": True, "cpp_cache_precompile_headers": False}
SOURCE = """
def function(packed, table, x, *many):
    fields = packed >> 4, packed & 15
    constant = torch.tensor(TABLE, device=packed.device)[packed.long()]
    mixed = functools.reduce(torch.bitwise_xor, many)
    (blocks,) = torch.ops.fly.quantize(table, "gguf_q8_0")
    return *fields, constant, mixed, blocks, torch.ops.fly.linear(x, [blocks], "gguf_q8_0")
"""


@pytest.mark.parametrize("device", DEVICES)
def test_as_an_option(device, tmp_path):
    # Descriptions name their source files.
    path = tmp_path / 'a "quoted" \\n naïve name.py'
    path.write_text(SOURCE)
    scope = {"torch": torch, "functools": functools, "TABLE": torch.randn(256).tolist()}
    exec(compile(SOURCE, path, "exec"), scope)
    function = scope["function"]
    compiled = torch.compile(function, backend="fly", fullgraph=True, options=OPTIONS)

    def arguments(size):
        many = [random_bits(7) for _ in range(10)]
        args = random_bits(size, 8), torch.randn(16, 64), torch.randn(size, 64), *many
        return [each.to(device) for each in args]

    first = arguments(5)
    for dynamic in (first[0], first[2]):
        torch._dynamo.mark_dynamic(dynamic, 0)
    _, (code,) = run_and_get_code(compiled, *first)
    assert "inductor_entry_impl" in code
    for args in (first, arguments(9)):
        before = _C.launch_count()
        with torch.compiler.set_stance("fail_on_recompile"):
            *actual, product = compiled(*args)
        assert _C.launch_count() - before >= 4
        *expected, _ = function(*args)
        assert_same_bits(actual, expected)
        weight = torch.ops.fly.dequantize(expected[-1:], "gguf_q8_0", torch.float32)
        assert_within_bound(product, F.linear(args[2].double(), weight.double()))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.long
def test_set_globally_in_training(device):
    def linear(x, packed):
        return F.linear(x, (packed >> 4).to(x.dtype))

    x = torch.randn(4, 64, device=device, requires_grad=True)
    packed, weights = random_bits(32, 64).to(device), torch.randn(4, 32, device=device)
    before = _C.launch_count()

    def step():
        result = torch.compile(linear, backend="fly")(x, packed)
        result.backward(weights)
        return result

    with torch._inductor.config.patch(OPTIONS):
        result, codes = run_and_get_code(step)
    assert ["inductor_entry_impl" in code for code in codes] == [True, True]
    assert _C.launch_count() - before == 2
    assert_within_bound(result, linear(x.double(), packed))
    assert_within_bound(x.grad, weights.double() @ (packed >> 4).double())
