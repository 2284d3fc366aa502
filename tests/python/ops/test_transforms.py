"""Autograd and `torch.func` over the ops and the layers, against the same on decoded weights."""

import copy
import functools

import fly_torch
import pytest
import torch
import torch.nn.functional as F
from fly_torch._nn.experts import PackedExperts
from fly_torch._nn.layers import PackedEmbedding
from support.formats import BUILT_IN, oracle, random_parts
from support.targets import DEVICES, assert_same_bits, launches_during, place, random_bits
from torch import func, nn
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

ops = torch.ops.fly
N, K, EXPERTS = 8, 32, 3


@pytest.fixture(autouse=True)
def _no_slow_batching():
    torch._C._functorch._set_vmap_fallback_enabled(False)
    yield
    torch._C._functorch._set_vmap_fallback_enabled(True)


def packed(*stack, device="cpu", format="mxfp4"):
    parts = ops.quantize(torch.randn(*stack, N, K, device=device) / 6, format)
    return parts, ops.dequantize(parts, format, torch.float32, (*stack, N, K))


def assert_close(actual, expected):
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)


def dense_experts(x, weights, ids, bias):
    if ids.ndim == x.ndim - 2:
        return x @ weights[ids].mT + bias[ids[..., None]]
    rows = x[..., None, :] if ids.ndim == x.ndim else x
    return (weights[ids] * rows[..., None, :]).sum(-1) + bias[ids]


def subject(name, device):
    """Our function of x and a bias, its twin, and their arguments."""
    x = torch.randn(2, 2, K, device=device)
    if name in ("linear", "layer"):
        (parts, weight), bias = packed(device=device), torch.randn(N, device=device)
        if name == "linear":
            ours = lambda x, bias: ops.linear(x, parts, "mxfp4", bias)  # noqa: E731
        else:
            order = torch.randperm(K, device=device)
            layer = fly_torch.PackedLinear(parts, "mxfp4", bias.clone(), order=order)
            weight = layer.weight
            ours = lambda x, bias: func.functional_call(layer, {"bias": bias}, x)  # noqa: E731
        return ours, lambda x, bias: F.linear(x, weight, bias), x, bias
    (parts, weights), bias = packed(EXPERTS, device=device), torch.randn(EXPERTS, N, device=device)
    shape = {"rows": (2, 2), "choices": (2, 2, 2), "tiles": (2,)}[name]
    ids = torch.randint(EXPERTS, shape, device=device)
    return (
        lambda x, bias: ops.moe_linear(x, parts, "mxfp4", ids, bias),
        lambda x, bias: dense_experts(x, weights, ids, bias),
        x,
        bias,
    )


def loss(f):
    return lambda *args: f(*args).sin().sum()


def jvp(f):
    return lambda *args: func.jvp(f, args, tuple(each.cos() for each in args))[1]


def duals(f):
    def tangent(*args):
        with forward_ad.dual_level():
            result = f(*(forward_ad.make_dual(each, each.cos()) for each in args))
            return forward_ad.unpack_dual(result).tangent

    return tangent


def three(tensor, dim=0):
    return torch.stack([tensor, tensor.sin(), tensor.cos()], dim)


def backward_twice(f, *args):
    args = [each.clone().requires_grad_() for each in args]
    first = torch.autograd.grad(loss(f)(*args), args, create_graph=True)
    return torch.autograd.grad(sum(each.square().sum() for each in first), args)


BOTH = (0, 1)
TRANSFORMS = {
    "grad": lambda f, x, b: func.grad(loss(f), BOTH)(x, b),
    "grad of the bias": lambda f, x, b: func.grad(loss(f), 1)(x, b),
    "vjp": lambda f, x, b: func.vjp(f, x, b)[1](f(x, b)),
    "jvp": lambda f, x, b: jvp(f)(x, b),
    "jvp of x": lambda f, x, b: jvp(lambda x: f(x, b))(x),
    "jvp of the bias": lambda f, x, b: jvp(lambda b: f(x, b))(b),
    "jvp of jvp": lambda f, x, b: jvp(jvp(lambda x, b: f(x.sin(), b.sin()).sin()))(x, b),
    "jvp under no_grad": lambda f, x, b: jvp(torch.no_grad()(f))(x, b),
    "grad under no_grad": lambda f, x, b: torch.no_grad()(func.grad(loss(f), BOTH))(x, b),
    "grad of grad": lambda f, x, b: func.grad(loss(func.grad(loss(f))), BOTH)(x, b),
    "grad of jvp": lambda f, x, b: func.grad(loss(jvp(f)), BOTH)(x, b),
    "duals": lambda f, x, b: duals(f)(x, b),
    "duals under no_grad": lambda f, x, b: torch.no_grad()(duals(f))(x, b),
    "backward twice": backward_twice,
    "checkpoint": lambda f, x, b: backward_twice(
        functools.partial(checkpoint, f, use_reentrant=False), x, b
    ),
    "jacrev": lambda f, x, b: func.jacrev(f, BOTH)(x, b),
    "jacfwd": lambda f, x, b: func.jacfwd(f, BOTH)(x, b),
    "jacfwd of the bias": lambda f, x, b: func.jacfwd(f, 1)(x, b),
    "hessian": lambda f, x, b: func.hessian(loss(f), BOTH)(x, b),
    "linearize": lambda f, x, b: func.linearize(f, x, b)[1](x.cos(), b.cos()),
    "functionalize": lambda f, x, b: func.functionalize(lambda x: f(x.clone().mul_(2), b))(x),
    "vmap of x": lambda f, x, b: func.vmap(f, (-1, None))(three(x, -1), b),
    "vmap of the bias": lambda f, x, b: func.vmap(f, (None, 1))(x, three(b, 1)),
    "vmap of vmap": lambda f, x, b: func.vmap(func.vmap(f, (0, None)), (None, 0))(
        three(x), three(b)
    ),
    "vmap of grad": lambda f, x, b: func.vmap(func.grad(loss(f), BOTH))(three(x), three(b)),
    "grad of vmap": lambda f, x, b: func.grad(loss(func.vmap(f)), BOTH)(three(x), three(b)),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["linear", "layer", "rows", "choices", "tiles"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_transform_gives_what_it_gives_on_decoded_weights(transform, name, device):
    ours, twin, *args = subject(name, device)
    actual, launches = launches_during(lambda: TRANSFORMS[transform](ours, *args), "linear")
    assert_close(actual, TRANSFORMS[transform](twin, *args))
    assert launches


@pytest.mark.parametrize("backend", ["eager", "fly"])
@pytest.mark.parametrize("name", ["linear", "layer", "choices"])
def test_transforms_compile(name, backend):
    def all_of(f, x, bias):
        names = ["grad", "jvp", "jvp under no_grad", "duals", "jacrev", "vmap of grad"]
        return [TRANSFORMS[each](f, x, bias) for each in names]

    ours, twin, *args = subject(name, "cpu")
    compiled = torch.compile(all_of, backend=backend, fullgraph=True)
    actual, launches = launches_during(lambda: compiled(ours, *args), "")
    assert_close(actual, all_of(twin, *args))
    assert launches


def test_a_graph_that_was_traced_without_gradients_has_them():
    from torch.fx.experimental.proxy_tensor import make_fx

    ours, twin, *args = subject("layer", "cpu")
    with torch.no_grad():
        traced = make_fx(ours)(*args)
    assert_close(jvp(traced)(*args), jvp(twin)(*args))


def test_dynamo_leaves_an_eager_call_alone():
    ours, twin, x, bias = subject("linear", "cpu")
    graphs, skipped = [], torch.compiler.disable(lambda x: ours(x, bias), recursive=False)
    torch._dynamo.eval_frame.skip_code(ours.__code__)
    compiled = torch.compile(lambda x: skipped(x), backend=lambda graph, _: graphs.append(graph))
    assert_close(compiled(x.requires_grad_()), twin(x, bias))
    assert not graphs


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("format", "launches"), [("mxfp4", 1), ("nvfp4", 1), ("nf4", 1)])
def test_an_ensemble_is_one_launch_if_its_parts_stack(format, launches, device):
    def layer():
        parts, order = packed(format=format)[0], torch.randperm(K)
        return fly_torch.PackedLinear(parts, format, torch.randn(N), (N, K), order).to(device)

    layers, x = [layer() for _ in range(3)], torch.randn(3, 5, K, device=device)
    state, base = func.stack_module_state(layers), copy.deepcopy(layers[0]).to("meta")
    call = functools.partial(func.functional_call, base)
    for dim, inputs in [(0, x), (None, x[0]), (None, x[0, 0])]:
        ensemble = functools.partial(func.vmap(call, (0, dim)), state, inputs)
        with torch.no_grad():
            actual, count = launches_during(ensemble, "linear")
        rows = inputs if dim == 0 else [inputs] * 3
        expected = [
            F.linear(row, each.weight, each.bias) for each, row in zip(layers, rows, strict=True)
        ]
        assert_close(actual, torch.stack(expected))
        assert count == launches
    gradients = func.vmap(func.grad(loss(call), 1))(state, x)
    expected = [func.grad(loss(each))(row) for each, row in zip(layers, x, strict=True)]
    assert_close(gradients, torch.stack(expected))


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("format", BUILT_IN)
def test_stacked_parts_decode_to_stacked_weights(format, count):
    """The batching rule and packed experts rely on it."""
    layers = [random_parts(format, 32, 256, tame=True) for _ in range(count)]
    stacked = [torch.stack(same) for same in zip(*layers, strict=True)]
    actual = fly_torch._formats.decode(format, stacked, (count, 32, 256))
    each = [fly_torch._formats.decode(format, parts, (32, 256)) for parts in layers]
    assert_same_bits(actual, torch.stack(each))


def test_a_users_format_need_not_stack():
    fly_torch.register_format("upside_down", lambda codes, scale: codes.flip(0) * scale)
    codes, scales, x = random_bits(N, K), torch.rand(3, N, 1), torch.randn(K) / 100
    actual = func.vmap(lambda scale: ops.linear(x, [codes, scale], "upside_down"))(scales)
    assert_close(actual, (codes.flip(0) * scales) @ x)
    nothing = func.vmap(lambda scale: ops.linear(x, [codes, scale], "upside_down"))(scales[:0])
    assert nothing.shape == (0, N)


def test_vmap_over_experts_and_their_ids():
    (parts, weights), bias = packed(2, EXPERTS), torch.randn(2, EXPERTS, N)
    x, ids = torch.randn(4, K), torch.randint(EXPERTS, (2, 4))

    def ours(parts, ids, bias):
        return ops.moe_linear(x, parts, "mxfp4", ids, bias)

    expected = [dense_experts(x, *each) for each in zip(weights, ids, bias, strict=True)]
    assert_close(func.vmap(ours)(parts, ids, bias), torch.stack(expected))
    expected = [dense_experts(x, weights[0], *each) for each in zip(ids, bias, strict=True)]
    first = [each[0] for each in parts]
    assert_close(func.vmap(ours, (None, 0, 0))(first, ids, bias), torch.stack(expected))


def test_vmap_over_the_other_ops():
    weights, codes = torch.randn(2, N, K), random_bits(5, 6)
    parts = func.vmap(lambda each: ops.quantize(each, "nvfp4"))(weights)
    singly = [ops.quantize(each, "nvfp4") for each in weights]
    assert_same_bits(parts, [torch.stack(same) for same in zip(*singly, strict=True)])
    decoded = func.vmap(lambda parts: ops.dequantize(parts, "nvfp4", torch.float32))(parts)
    assert_same_bits(decoded, torch.stack([oracle("nvfp4", each, None) for each in singly]))
    values = func.vmap(lambda each: ops.unpack(each, 4), 1)(codes)
    assert_same_bits(values, ops.unpack(codes.t(), 4))
    assert_same_bits(func.vmap(lambda each: ops.pack(each, 4), 0, 1)(values), codes)


def test_a_batch_does_not_stand_in_for_a_missing_dimension():
    parts = packed()[0]
    with pytest.raises(RuntimeError, match=r"32 columns.* but got float32\[\]"):
        func.vmap(lambda x: ops.linear(x, parts, "mxfp4"))(torch.ones(K))
    with pytest.raises(RuntimeError, match="to have a dimension"):
        func.vmap(lambda each: ops.unpack(each, 4))(random_bits(4))


@pytest.mark.parametrize("tokens", [2, 12])
def test_embeddings_and_experts_in_a_model(tokens):
    parts, table = packed(format="gguf_q8_0")
    embedding, experts = PackedEmbedding(parts, "gguf_q8_0", None), PackedExperts(1.7, 7)
    for name, rows in (("gate_up_proj", 2 * K), ("down_proj", K)):
        parts = ops.quantize(torch.randn(EXPERTS, rows, K) / 6, "mxfp4")
        experts.add_module(name, fly_torch.PackedLinear(parts, "mxfp4"))
    up, down = experts.gate_up_proj.weight, experts.down_proj.weight
    chosen, shares = torch.randint(EXPERTS, (tokens, 2)), torch.rand(tokens, 2)

    def ours(scale, ids):
        return experts(embedding(ids) * scale, chosen, shares)

    def twin(scale, ids):
        hidden = experts._apply_gate(dense_experts(table[ids] * scale, up, chosen, up[..., 0] * 0))
        return (dense_experts(hidden, down, chosen, down[..., 0] * 0) * shares[..., None]).sum(1)

    scale, ids = torch.rand(K), torch.randint(N, (2, tokens))
    for transform in (func.jacfwd, lambda f: func.grad(loss(f))):
        actual, expected = (func.vmap(transform(f), (None, 0))(scale, ids) for f in (ours, twin))
        assert_close(actual, expected)


@pytest.mark.parametrize("transform", [jvp, duals, lambda f: func.grad(loss(f)), func.jacfwd])
@pytest.mark.parametrize("use", ["linear", "layer", "moe_linear", "dequantize", "quantize"])
def test_what_has_no_derivative_raises(use, transform):
    (codes, scales), x = packed(format="int8")[0], torch.randn(2, K)
    layer = fly_torch.PackedLinear([codes, scales], "int8")
    function = {
        "linear": lambda scales: ops.linear(x, [codes, scales], "int8"),
        "layer": lambda scales: func.functional_call(layer, {"part1": scales}, x),
        "moe_linear": lambda scales: ops.moe_linear(
            x, [codes[None], scales[None]], "int8", torch.tensor([0, 0])
        ),
        "dequantize": lambda scales: ops.dequantize([codes, scales], "int8", torch.float32),
        "quantize": lambda scales: ops.quantize(scales.expand(N, K), "int8")[1],
    }[use]
    with pytest.raises(RuntimeError, match="no gradient and no tangent"):
        transform(function)(scales)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("changed", ["part0", "part1", "order", "ids"])
def test_backward_refuses_what_was_changed_in_place(changed, device):
    layer = fly_torch.PackedLinear(packed()[0], "mxfp4", order=torch.randperm(K)).to(device)
    x, ids = torch.randn(2, K, device=device, requires_grad=True), place(torch.arange(2), device)
    result = layer(x) + ops.moe_linear(x, packed(2, device=device)[0], "mxfp4", ids)
    (ids if changed == "ids" else getattr(layer, changed)).zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_result_may_be_changed_in_place():
    layer = nn.Sequential(fly_torch.PackedLinear(packed()[0], "mxfp4"), nn.ReLU(inplace=True))
    x, bias, tangent = torch.randn(K), torch.randn(N), torch.ones(N)
    assert_close(func.jacrev(layer)(x), layer[0].weight * (layer(x) > 0)[:, None])
    func.jvp(lambda b: ops.linear(x, layer[0].parts, "mxfp4", b).mul_(2), (bias,), (tangent,))
    assert (tangent == 1).all()
