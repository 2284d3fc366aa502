"""A chip that the compiler does not know costs speed, never the run. Here the CPU plays one."""

import functools
import types
import warnings

import fly_torch
import pytest
import torch
import torch.nn.functional as F
from fly_torch import _C, _formats
from fly_torch._frontend import chips, plain
from fly_torch._frontend.direct_ops import DIRECT_OPS
from support.targets import assert_same_bits, random_bits

ops = torch.ops.fly


@pytest.fixture
def unknown(monkeypatch):
    """A direct op remembers its program by layout, so these tests have shapes of their own."""
    monkeypatch.setattr(chips, "open_device", lambda _: types.SimpleNamespace(chip="gfx1250"))
    monkeypatch.setattr(chips, "_is_known", functools.cache(chips._is_known.__wrapped__))
    before = _C.launch_count()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    (said,) = [str(each.message) for each in caught if "chip" in str(each.message)]
    assert "unknown chip 'gfx1250'" in said and "PyTorch's own kernels" in said
    assert _C.launch_count() == before


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_direct_ops_run_their_definitions(format, unknown):
    weight, x, bias = torch.randn(37, 384), torch.randn(2, 3, 384), torch.randn(37)
    parts = ops.quantize(weight, format)
    assert_same_bits(parts, list(_formats.encode(format, weight)))
    decoded = _formats.decode(format, parts, None).float()
    assert_same_bits(ops.dequantize(parts, format, torch.float32), decoded)
    with torch.autocast("cpu"):
        result = ops.linear(x, parts, format, bias)
    torch.testing.assert_close(result, F.linear(x, decoded, bias))
    ids = torch.tensor([[36, 0, 5]])
    assert_same_bits(ops._embedding(ids, parts, format, torch.float32, None), decoded[ids])

    ops.linear(x.requires_grad_(), parts, format).sum().backward()
    torch.testing.assert_close(x.grad, decoded.sum(0).expand_as(x))


def test_codes_and_their_faults(unknown):
    codes = random_bits(37, 56).t() & 31
    assert torch.equal(ops.unpack(ops.pack(codes, 5), 5, count=37), codes)
    with pytest.raises(IndexError, match="a value does not fit its bits"):
        ops.pack(codes + 32, 5)


def test_experts_of_many_rows(unknown):
    parts = ops.quantize(torch.randn(3, 37, 128), "int4")
    x, ids = torch.randn(21, 128), torch.randint(-1, 3, (21, 2))
    weights = _formats.decode("int4", parts, None).float()[ids]
    expected = torch.einsum("tk,tenk->ten", x, weights)
    torch.testing.assert_close(ops.moe_linear(x, parts, "int4", ids), expected)


def test_the_backend_leaves_the_graph_to_inductor(unknown):
    def function(x, packed, parts):
        return F.linear(x, (packed >> 4).float()) + ops.linear(x, parts, "int4")

    args = torch.randn(3, 128), random_bits(41, 128), ops.quantize(torch.randn(41, 128), "int4")
    torch.testing.assert_close(torch.compile(function, backend="fly")(*args), function(*args))


def test_strict_still_raises(monkeypatch):
    monkeypatch.setattr(chips, "open_device", lambda _: types.SimpleNamespace(chip="gfx1250"))
    compiled = torch.compile(lambda a: a >> 4, backend="fly", options={"strict": True})
    with pytest.raises(Exception, match="unknown chip 'gfx1250'"):
        compiled(random_bits(8))


def test_tables_follow_the_tensors_to_their_device():
    table = torch.linspace(-1, 1, 256)
    fly_torch.register_format("tables_on_the_cpu", lambda a: table[a.long()] * torch.arange(8))
    parts = [torch.empty(4, 8, dtype=torch.uint8, device="meta")]
    (weight,) = plain.run_plainly(DIRECT_OPS["dequantize"], parts, "tables_on_the_cpu", torch.half)
    assert weight.is_meta and weight.shape == (4, 8)
