"""Packed experts."""

import copy
import functools
import pickle

import fly_torch
import pytest
import torch
import transformers
from fly_torch._formats import FORMATS
from fly_torch._formats.format import Format
from fly_torch._nn.experts import PackedExperts, stack
from fly_torch._nn.slots import find_slot, place
from support.formats import BUILT_IN, random_parts
from support.targets import DEVICES, launches_during
from support.twins import assert_near, packed_and_twin, saved_for_backward
from torch import nn


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_experts_group_their_rows_inside_one_graph(device):
    layer = PackedExperts(1.7, 7).to(device)
    for name, rows in (("gate_up_proj", 128), ("down_proj", 64)):
        parts = torch.ops.fly.quantize(torch.randn(5, rows, 64, device=device) / 8, "mxfp4")
        layer.add_module(name, fly_torch.PackedLinear(parts, "mxfp4"))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    x, shares = torch.randn(47, 64, device=device), torch.rand(47, 2, device=device)
    # Spread evenly; all on one expert; and with much padding.
    worst = torch.tensor([1, 17, 17, 33, 26])
    for ids in (torch.arange(94) % 5, torch.full([94], 4), torch.repeat_interleave(worst)):
        ids = ids.view(47, 2).to(device)
        singly = [layer(*(each[row, None] for each in (x, ids, shares))) for row in range(47)]
        torch.testing.assert_close(compiled(x, ids, shares), torch.cat(singly))
        assert launches_during(functools.partial(compiled, x, ids, shares), "moe_linear")[1] == 2


def experts_of(name):
    """Four experts, in a module that holds nothing else."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_local_experts": 4}
    family, kind = {
        "mixtral": ("mixtral", "MixtralExperts"),
        "gpt_oss": ("gpt_oss", "GptOssExperts"),
        "llama4_text": ("llama4", "Llama4TextExperts"),
    }[name]
    config = transformers.AutoConfig.for_model(name, **sizes, experts_implementation="eager")
    module = getattr(getattr(transformers.models, family), f"modeling_{family}")
    model = nn.ModuleDict({"experts": getattr(module, kind)(config)})
    for each in model.parameters():
        nn.init.normal_(each, std=0.1)
    return model


def routing(tokens):
    ids = torch.rand(tokens, 4).argsort()[:, :2]
    return torch.randn(tokens, 64).requires_grad_(), ids, torch.rand(tokens, 2).requires_grad_()


def assert_same_function(model, twin, args):
    actual, sizes = saved_for_backward(lambda: model.experts(*args))
    expected, inputs = twin.experts(*args), [each for each in args if each.requires_grad]
    assert_near(actual, expected)
    gradients = (torch.autograd.grad(each.square().sum(), inputs) for each in (actual, expected))
    for pair in zip(*gradients, strict=True):
        assert_near(*pair)
    return sizes


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "llama4_text"])
def test_experts_keep_their_function(name):
    model, twin = packed_and_twin(experts_of(name), "int8")
    few, many = (routing(tokens)[: 1 if name == "llama4_text" else 3] for tokens in (4, 12))
    assert isinstance(model.experts, type(twin.experts))
    assert max(assert_same_function(model, twin, few)) < 64 * 64
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_function(each, twin, many)
    assert_near(torch.export.export(model.experts, many).module()(*many), twin.experts(*many))
    endings = ["part0", "part1", "packing", *["bias"] * (name == "gpt_oss")]
    keys = {f"experts.{each}_proj.{end}" for each in ("gate_up", "down") for end in endings}
    assert set(model.state_dict()) == keys
    # The first release left them dense.
    other = experts_of(name)
    model.load_state_dict(other.state_dict())
    assert_near(model.experts(*few), other.experts(*few), 0.03)


@torch.no_grad()
def test_transformers_experts_compile_whole():
    (model, twin), args = packed_and_twin(experts_of("mixtral"), "int8"), routing(4)
    compiled = torch.compile(model.experts, backend="fly", fullgraph=True)
    assert_near(compiled(*args), twin.experts(*args))


def packed_in_place(rows, format):
    """The rows become what the layer decodes to."""
    layer = fly_torch.PackedLinear(torch.ops.fly.quantize(rows, format), format, None, rows.shape)
    rows.copy_(layer.weight)
    return layer


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_halves_in_other_formats_and_experts_that_do_not_stack(name):
    twin = experts_of(name)
    model, both = copy.deepcopy(twin), twin.experts.gate_up_proj.detach()
    gate, up = (both.mT[:, ::2], both.mT[:, 1::2]) if name == "gpt_oss" else both.chunk(2, 1)
    assert find_slot(model, "experts.gate_proj").shape == (4, 64, 64)
    formats = ["int8", "gguf_q8_0", "int8", "int8"]
    layers = stack("experts.gate_proj", [packed_in_place(each, "gguf_q8_0") for each in gate])
    layers |= stack("experts.up_proj", list(map(packed_in_place, up, formats)))
    assert list(layers) == ["experts.gate_proj", *(f"experts.up_proj.{at}" for at in range(4))]
    for path, layer in layers.items():
        place(model, path, layer)
    assert not any("gate_up" in key for key in model.state_dict())
    # The last projection is still dense.
    for tokens in (4, 12):
        assert_same_function(model, twin, routing(tokens))


@pytest.mark.parametrize(
    "format",
    [
        pytest.param(each, marks=[pytest.mark.long] * (each not in ("nf4", "nvfp4")))
        for each in BUILT_IN
    ],
)
def test_stacked_experts_decode_as_they_did(format):
    parts = [random_parts(format, 32, 256, tame=True) for _ in range(2)]
    if format in ("nf4", "fp4"):
        parts[1][2] = parts[0][2]
    layers = [fly_torch.PackedLinear(each, format, None, (32, 256)) for each in parts]
    stacked = stack("proj", layers)
    # It has one scale, however many weights there are.
    if format != "bitnet":
        assert torch.equal(stacked["proj"].weight, torch.stack([each.weight for each in layers]))


def test_experts_in_a_users_format(monkeypatch):
    def decode(codes, scale):
        return codes.float() * scale

    def encode(weight):
        scale = weight.abs().amax() / 127
        return [(weight / scale).round().to(torch.int8), scale]

    monkeypatch.setitem(FORMATS, "one_scale", Format(decode, encode, stacks=False))
    model, other, args = experts_of("gpt_oss"), experts_of("gpt_oss"), routing(4)
    fly_torch.quantize_(model, "one_scale").load_state_dict(other.state_dict())
    assert [each.format for each in model.experts.down_proj] == ["one_scale"] * 4
    assert_near(model.experts(*args), other.experts(*args), 0.05)


def test_experts_by_themselves_stay_dense():
    with pytest.warns(UserWarning, match=r"gate_up_proj \(131,072 bytes\)"):
        fly_torch.quantize_(experts_of("mixtral").experts, "int8")
