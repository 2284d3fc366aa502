"""Packed layers in models: swapping, storing, moving, compiling and sharding."""

import base64
import copy
import sys

import fly_torch
import gguf
import pytest
import safetensors.torch
import torch
import transformers
from support.formats import oracle, random_parts
from support.kernels import output_of, start_python
from support.products import assert_within_bound
from support.targets import DEVICES, assert_same_bits, launches_during, run
from torch import nn


def two_layers(dtype=torch.float32):
    return nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 32, bias=False)).to(dtype)


def gpt2():
    config = transformers.GPT2Config(vocab_size=50, n_embd=64, n_layer=3, n_head=2)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_gives_its_decoded_twins_logits(device, count_compiled):
    twin, ids = gpt2().to(device), torch.randint(50, (2, 9), device=device)
    model = fly_torch.quantize_(copy.deepcopy(twin), "mxfp6_e3m2")
    packed = {
        name: each
        for name, each in model.named_modules()
        if isinstance(each, fly_torch.PackedLinear)
    }
    assert len(packed) == 12 and model.lm_head.weight is model.transformer.wte.weight
    for name, layer in packed.items():
        twin.get_submodule(name).weight.data = layer.weight.t()
    before = count_compiled()
    torch.testing.assert_close(model(ids).logits, twin(ids).logits)
    # Its three blocks have the same four shapes of layer.
    assert count_compiled() - before == 4


def test_a_layer_records_the_public_ops_gradient_by_itself():
    layer = fly_torch.quantize_(two_layers(), "int4")[0]
    x, above = torch.randn(3, 128, requires_grad=True), torch.randn(3, 64)
    actual, launches = launches_during(lambda: layer(x), "_forward_linear")
    wanted = torch.ops.fly.linear(x, layer.parts, "int4", layer.bias)
    assert launches == 1
    assert_same_bits(actual.detach(), wanted.detach())
    gradients = (torch.autograd.grad(each, [x, layer.bias], above) for each in (actual, wanted))
    for own, other in zip(*gradients, strict=True):
        assert_same_bits(own, other)


def test_without_gradients_a_layer_skips_autograd_but_exports_the_public_op():
    layer, x = fly_torch.quantize_(two_layers(), "int4")[0], torch.randn(3, 128)
    wanted, files = layer(x).detach(), []
    with torch.no_grad():
        layer(x)
        sys.setprofile(lambda frame, *_: files.append(frame.f_code.co_filename))
        try:
            actual = layer(x)
        finally:
            sys.setprofile(None)
        assert_same_bits(actual, wanted)
        assert_same_bits(torch.compile(layer, fullgraph=True)(x), wanted)
        programs = [torch.export.export(layer, (x,), strict=each) for each in (False, True)]
    assert files and not any(name.endswith("_ops/gradients.py") for name in files)
    for program in programs:
        assert program.graph.find_nodes(op="call_function", target=torch.ops.fly.linear.default)


def test_skipped_shared_and_unfit_layers():
    shared = nn.Linear(64, 64)
    model = nn.Sequential(shared, shared, nn.Sequential(nn.Linear(64, 40)), nn.Linear(40, 8))
    with pytest.warns(UserWarning, match=r"3 \(1,280 bytes\): .*multiple of 32 values, but got 40"):
        assert type(fly_torch.quantize_(copy.deepcopy(model), "mxfp4")[3]) is nn.Linear
    with pytest.raises(ValueError, match="'head', which names no module"):
        fly_torch.quantize_(model, "mxfp4", skip=["head"])
    assert model[0] is shared
    fly_torch.quantize_(model, "mxfp4", skip=["2", "3"])
    assert model[0] is model[1] and isinstance(model[0], fly_torch.PackedLinear)
    assert type(model[2][0]) is type(model[3]) is nn.Linear


@pytest.mark.parametrize("format", ["int4", "nvfp4", "nf4", "gguf_q8_0"])
def test_a_state_dict_goes_through_safetensors(format):
    saved = fly_torch.quantize_(two_layers(), format)
    state = safetensors.torch.load(safetensors.torch.save(saved.state_dict()))
    loaded = fly_torch.quantize_(two_layers(torch.bfloat16), format).float()
    loaded.load_state_dict(state)
    x = torch.randn(3, 128)
    assert torch.equal(loaded(x), saved(x))


def test_a_layer_of_version_1_still_opens():
    stored = safetensors.torch.load(base64.b64decode(VERSION_1))
    layer = fly_torch.PackedLinear(random_parts("mxfp4", 1, 32), "mxfp4", torch.zeros(1))
    layer.load_state_dict(stored)
    assert layer(torch.eye(32)[:4]).flatten().tolist() == [11, 12, 11, 12]
    record = b'{"version": 1, "format": "mxfp4", "shape": [1, 32], "parts": 2, "order": true}'
    stored |= {"packing": torch.tensor(list(record)).byte(), "order": torch.arange(32).roll(1)}
    layer.load_state_dict(stored)
    assert layer(torch.eye(32)[:4]).flatten().tolist() == [12, 11, 12, 11]


VERSION_1 = """
8AAAAAAAAAB7ImJpYXMiOnsiZHR5cGUiOiJGMzIiLCJzaGFwZSI6WzFdLCJkYXRhX29mZnNldHMiOlswLDRdfSwicGFja2lu
ZyI6eyJkdHlwZSI6IlU4Iiwic2hhcGUiOls2M10sImRhdGFfb2Zmc2V0cyI6WzQsNjddfSwicGFydDAiOnsiZHR5cGUiOiJV
OCIsInNoYXBlIjpbMSwxNl0sImRhdGFfb2Zmc2V0cyI6WzY3LDgzXX0sInBhcnQxIjp7ImR0eXBlIjoiVTgiLCJzaGFwZSI6
WzEsMV0sImRhdGFfb2Zmc2V0cyI6WzgzLDg0XX19ICAAACBBeyJ2ZXJzaW9uIjogMSwgImZvcm1hdCI6ICJteGZwNCIsICJz
aGFwZSI6IFsxLCAzMl0sICJwYXJ0cyI6IDJ9ISEhISEhISEhISEhISEhIYA=
"""


def test_another_format_or_version_is_refused():
    state = fly_torch.quantize_(two_layers(), "mxfp4").state_dict()
    model = fly_torch.quantize_(two_layers(), "mxfp4")
    newer = bytes(state["0.packing"].tolist()).replace(b'"version": 1', b'"version": 9')
    for target, stored, message in [
        (fly_torch.quantize_(two_layers(), "int4"), state, r"expected int4 .* but got mxfp4"),
        (model, state | {"0.packing": torch.tensor(list(newer))}, "version 9"),
        (model, state | {"0.packing": state["0.packing"][:9]}, "0.packing is damaged"),
        (model, {key: state[key] for key in state if key != "2.part1"}, "2.part1 is missing"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            target.load_state_dict(stored, strict=False)


def test_a_layer_with_an_order():
    parts, order, x = (
        random_parts("mxfp4", 8, 64, tame=True),
        torch.randperm(64),
        torch.randn(3, 64),
    )
    weight = torch.empty(8, 64).index_copy_(1, order, oracle("mxfp4", parts, None))
    layer, plain = (fly_torch.PackedLinear(parts, "mxfp4", order=each) for each in (order, None))
    assert torch.equal(layer.weight, weight)
    assert_within_bound(layer(x), x.double() @ weight.double().t())
    with pytest.raises(RuntimeError, match=r"64 columns, but got float32\[65\]"):
        layer(torch.ones(65))
    with pytest.raises(ValueError, match="each of the 64 columns once"):
        fly_torch.PackedLinear(parts, "mxfp4", order=order // 2)

    with_order, without = copy.deepcopy([each.state_dict() for each in (layer, plain)])
    plain.load_state_dict(with_order)
    layer.load_state_dict(without)
    assert torch.equal(plain.weight, weight) and layer.order is None
    for damaged in (order // 2, order + 1, order - 1, order[1:], order.float()):
        with pytest.raises(RuntimeError, match="expected order to"):
            plain.load_state_dict(with_order | {"order": damaged})
    assert torch.equal(plain.weight, weight)
    del with_order["order"]
    with pytest.raises(RuntimeError, match="order is missing"):
        layer.load_state_dict(with_order, strict=False)


def test_a_cast_leaves_the_parts_alone():
    parts = random_parts("nvfp4", 8, 64, tame=True)
    layer = fly_torch.PackedLinear(parts, "nvfp4", torch.ones(8)).bfloat16()
    assert_same_bits(layer.parts, parts)
    assert layer.bias.dtype == layer.weight.dtype == torch.bfloat16
    with torch.autocast("cpu"):
        assert layer(torch.ones(64)).dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["Q4_K", "Q8_0"])
def test_diffusers_gguf_layer_fuses_as_it_is(name):
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    (blocks,) = random_parts(f"gguf_{name.lower()}", 64, 512, tame=True)
    layer = GGUFLinear(512, 64, bias=True, compute_dtype=torch.bfloat16).bfloat16()
    layer.weight = GGUFParameter(blocks, quant_type=gguf.GGMLQuantizationType[name])
    x = torch.randn(5, 512).bfloat16()
    with torch.no_grad():
        weight = oracle(f"gguf_{name.lower()}", [blocks], None).double()
        assert_within_bound(run(layer, x), x.double() @ weight.t() + layer.bias)


RANK = """
    import copy, fly_torch, pytest, torch, torch.distributed as dist
    from torch.distributed.tensor.parallel import parallelize_module
    from support.formats import random_parts

    dist.init_process_group("gloo", "file://{path}", rank={rank}, world_size=2)
    mesh = dist.init_device_mesh("cpu", (2,))
    torch.manual_seed(0)

    def layer(format, n, k, *more, mode=None):
        parts = [*random_parts(format, n, k, tame=True), *more]
        order = torch.randperm(k).int() if format == "int8" else None
        return fly_torch.PackedLinear(parts, format, torch.randn(n), (n, k), order, mode)

    def size(model):
        return sum(each.untyped_storage().nbytes() for each in model.buffers())

    for format in ["mxfp4", "gguf_q4_0", "nf4", "bitnet", "gptq_int4", "int8"]:
        g_idx = [torch.randperm(256).int() // 64] * (format == "gptq_int4")
        layers = layer(format, 256, 128), torch.nn.ReLU(), layer(format, 64, 256, *g_idx)
        whole = torch.nn.Sequential(*layers, torch.nn.Linear(64, 8))
        plan = {{"0": fly_torch.ColwiseParallel(), "2": fly_torch.RowwiseParallel()}}
        plan["3"] = fly_torch.ColwiseParallel(output_layouts=dist.tensor.Replicate())
        shared = parallelize_module(copy.deepcopy(whole), mesh, plan)
        assert size(shared) < 0.55 * size(whole)
        stored = copy.deepcopy(shared.state_dict())
        shared[2].part0.zero_()
        shared.load_state_dict(stored)
        x, results = torch.randn(3, 128, requires_grad=True), []
        for model in (whole, shared):
            y = model(x)
            results.append([y, *torch.autograd.grad(y.sum(), [x, model[2].bias])])
        for wanted, got in zip(*results):
            assert (got - wanted).norm() < 1e-5 * wanted.norm(), format

    for format, mode in [("mxfp4", "int8"), ("mxfp4", "mxfp4"), ("int8", "fp8")]:
        whole, x = layer(format, 64, 256, mode=mode), torch.randn(3, 256, requires_grad=True)
        style = fly_torch.RowwiseParallel(input_layouts=dist.tensor.Replicate())
        shared = parallelize_module(copy.deepcopy(whole), mesh, style)
        results = [[y, *torch.autograd.grad(y.sum(), x)] for y in (whole(x), shared(x))]
        for wanted, got in zip(*results):
            assert (got - wanted).norm() < 1e-5 * wanted.norm(), mode

    with pytest.raises(ValueError, match="cannot share the columns of .*q4_k.* among 2 ranks"):
        parallelize_module(layer("gguf_q4_k", 8, 256), mesh, fly_torch.RowwiseParallel())
    dist.destroy_process_group()
"""


def test_two_ranks_share_layers(tmp_path):
    ranks = [
        start_python(RANK.format(path=tmp_path / "store", rank=rank), GLOO_SOCKET_IFNAME="lo")
        for rank in range(2)
    ]
    try:
        for each in ranks:
            output_of(each)
    finally:
        for each in ranks:
            each.kill()
