"""A repacked layer is, to all but its kernels, the layer that it was."""

import copy
import io
import weakref

import fly_torch
import pytest
import torch
from fly_torch import _C
from support.formats import random_parts
from support.narrow import exact_linear
from support.products import assert_within_bound
from support.targets import DEVICES, assert_same_bits, needs_gpu
from torch import nn

FORMAT, N, K = "gguf_q4_0", 64, 256


def new_layer(device="cpu"):
    parts = random_parts(FORMAT, N, K, tame=True)
    return fly_torch.PackedLinear(parts, FORMAT, torch.randn(N)).to(device)


@pytest.fixture
def pair():
    plain = new_layer()
    layer = fly_torch.repack_(copy.deepcopy(plain))
    assert layer._repacked
    return layer, plain


def assert_alike(layer, plain, call=None):
    x, before = torch.randn(3, K, device=plain._device), _C.launch_count()
    actual = (call or layer)(x)
    assert _C.launch_count() > before
    assert_within_bound(
        actual.detach(), (x.double() @ plain.weight.double().t() + plain.bias).detach()
    )


@pytest.mark.parametrize("device", DEVICES)
def test_it_frees_the_old_parts_and_multiplies_as_before(device):
    plain = new_layer(device)
    layer = copy.deepcopy(plain)
    old = weakref.ref(layer.parts[0].untyped_storage())
    assert fly_torch.repack_(layer) is layer and old() is None
    assert_alike(layer, plain)
    assert_same_bits(layer.weight, plain.weight)
    assert layer._repacked and (layer.format, repr(layer)) == (FORMAT, repr(plain))


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    assert b"repack" not in file.getvalue()
    file.seek(0)
    return torch.load(file, weights_only=False)


VIEWS = {
    "parts": lambda it: it.parts,
    "attribute": lambda it: it.part0,
    "state_dict": lambda it: dict(it.state_dict()),
    "buffers": lambda it: dict(nn.Sequential(it).named_buffers()),
    "pickle": lambda it: dict(through_a_file(it).state_dict()),
    "copy": lambda it: dict(copy.deepcopy(it).state_dict()),
    "export": lambda it: dict(torch.export.export(it, (torch.ones(2, K),)).state_dict),
    "strict": lambda it: dict(torch.export.export(it, (torch.ones(2, K),), strict=True).state_dict),
}


@pytest.mark.parametrize("view", VIEWS)
def test_it_shows_the_formats_parts(view, pair):
    layer, plain = pair
    assert_same_bits(VIEWS[view](layer), VIEWS[view](plain))
    assert_alike(layer, plain)


def test_it_is_repacked_again_once_nothing_holds_its_parts(pair):
    layer, plain = pair
    for held in (lambda: layer.parts[0], layer.state_dict, lambda: layer.part0[3].numpy()):
        kept = held()
        for _ in range(5):
            assert_alike(layer, plain)
        assert not layer._repacked
        del kept
        assert_alike(layer, plain)
        assert layer._repacked


def test_asking_at_every_call_seldom_repacks(pair):
    layer, repacks = pair[0], 0
    for _ in range(40):
        assert len(layer.parts) == 1
        layer(torch.ones(K))
        repacks += layer._repacked is not None
    assert repacks == 5


WRITES = {
    "parts": lambda it, other: it.parts[0].copy_(other.parts[0]),
    "data": lambda it, other: it.state_dict()["part0"].data.copy_(other.parts[0]),
    "assignment": lambda it, other: setattr(it, "part0", other.parts[0].clone()),
    "load": lambda it, other: it.load_state_dict(other.state_dict()),
    "assign": lambda it, other: it.load_state_dict(copy.deepcopy(other.state_dict()), assign=True),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_changes_the_layer(write, pair):
    (layer, plain), other = pair, new_layer()
    other.bias = plain.bias
    WRITES[write](layer, other)
    assert_alike(layer, other)
    assert layer._repacked


def test_a_write_to_what_it_held_before_is_reported():
    layer = new_layer()
    earlier = layer.state_dict()
    fly_torch.repack_(layer)
    earlier["part0"].zero_()
    with pytest.warns(UserWarning, match="does not change the layer"):
        layer(torch.ones(K))


@pytest.mark.parametrize("backend", ["fly", "aot_eager"])
def test_compiling_leaves_it_repacked(backend, pair):
    layer, plain = pair
    compiled = torch.compile(nn.Sequential(layer), backend=backend, fullgraph=True)
    for _ in range(2):
        assert_alike(layer, plain, compiled)
        assert layer._repacked
    layer.parts[0].zero_()
    assert torch.equal(compiled(torch.ones(3, K)), plain.bias.expand(3, N))


def test_gradients_reach_the_input(pair):
    x = torch.randn(3, K, requires_grad=True)
    got, wanted = (torch.autograd.grad(each(x).square().sum(), x)[0] for each in pair)
    assert pair[0]._repacked
    assert_within_bound(got, wanted.double())


def test_experts():
    parts = [random_parts(FORMAT, 3 * N, K, tame=True)[0].view(3, N, -1)]
    layer, x, ids = fly_torch.PackedLinear(parts, FORMAT), torch.randn(2, K), torch.tensor([2, 0])
    exact = (layer.weight[ids].double() @ x[..., None].double())[..., 0]
    new, name, _ = fly_torch.repack_(layer)._operand()
    assert name != FORMAT
    assert_within_bound(torch.ops.fly.moe_linear(x, new, name, ids), exact)


def test_explain_says_why_a_layer_stays():
    model = fly_torch.repack_(fly_torch.quantize_(nn.Sequential(nn.Linear(K, N)), "int4"))
    assert "int4 [64, 256] stays as it is, because" in repr(fly_torch.explain(model, torch.ones(K)))


def test_what_is_no_module_is_refused():
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module, not a list"):
        fly_torch.repack_([])


@needs_gpu
def test_it_follows_its_device_and_outlives_a_captured_graph(pair):
    layer, plain = (each.cuda() for each in pair)
    assert_alike(layer, plain)
    assert layer._repacked.parts[0].is_cuda
    x, graph = torch.randn(3, K, device="cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad():
        wanted = layer(x)
        with torch.cuda.graph(graph):
            result = layer(x)
    layer.state_dict()
    junk = [torch.full((size,), 255, dtype=torch.uint8, device="cuda") for size in (1024, 8192) * 9]
    graph.replay()
    assert torch.equal(result, wanted) and junk


@pytest.mark.parametrize("format", ["gguf_q4_0", "gguf_q4_k", "gguf_q6_k", "mxfp4"])
def test_short_groups_take_turns_for_integer_activations(format):
    parts = random_parts(format, N, 512, tame=True)
    layer = fly_torch.PackedLinear([each.clone() for each in parts], format, activations="int8")
    weight = layer.weight
    assert fly_torch.repack_(layer)._repacked._recipe.layout.dealt in (16, 32)
    for x in (torch.randn(rows, 512) for rows in (1, 3, 40)):
        assert_within_bound(layer(x), exact_linear(x, weight, "int8"))
    assert_same_bits((layer.weight, list(layer.parts)), (weight, parts))
