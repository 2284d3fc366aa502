"""`activations=` on layers and models, and all that must keep it."""

import copy
import io
import json

import fly_torch
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from fly_torch._integrations.generation.prompts import _kind_of
from fly_torch._nn.activations import Activations
from fly_torch._nn.experts import stack
from support.folders import IDS, assert_logits, dense_model, read_tensors
from support.formats import random_parts
from support.products import assert_within_bound
from support.rounding_twins import MODES, rounded, twin_of
from support.targets import launches_during
from torch import nn

STEP = 0.0123456


def layer_with(mode, order=None):
    parts = torch.ops.fly.quantize(torch.randn(128, 128), "int8")
    return fly_torch.PackedLinear(parts, "int8", torch.randn(128), None, order, mode)


def static(layer, step=STEP):
    return layer._quantizing(Activations("_static_int8", (torch.tensor(step),)))


def by_step(x, step=STEP):
    return (x.float() / step).round().clamp(-128, 127) * step


def assert_rounds(layer, rounding, call=None, dtype=torch.float32):
    x = torch.randn(8, 128, dtype=dtype)
    y, launches = launches_during(lambda: (call or layer)(x), "fly::")
    assert launches
    exact = F.linear(rounding(x).double(), layer.weight.double(), layer.bias.double())
    assert_within_bound(y.detach(), exact.detach())


def record_of(layer):
    return bytes(layer.packing.tolist())


def modes_in(model):
    return {
        name: each.activations
        for name, each in model.named_modules()
        if isinstance(each, fly_torch.PackedLinear)
    }


@pytest.mark.parametrize("mode", MODES)
def test_a_layer_rounds_its_input(mode):
    layer = layer_with(mode)
    assert layer.activations == mode and f"activations={mode}" in repr(layer)
    assert_rounds(layer, lambda x: rounded(x, mode))


@pytest.mark.parametrize("mode", ["int8", "mxfp4"])
def test_an_order_changes_no_block(mode):
    layer = layer_with(mode, order=torch.randperm(128))
    assert_rounds(layer, lambda x: rounded(x, mode))
    x = torch.randn(8, 128, requires_grad=True)
    layer(x).sum().backward()
    assert_within_bound(x.grad, layer.weight.double().sum(0).expand(8, -1))


def test_repacking_changes_no_block():
    parts = [*random_parts("gptq_int4", 128, 128, tame=True), torch.randperm(128).int() // 64]
    parts[2] = parts[2].float()
    layer = fly_torch.PackedLinear(parts, "gptq_int4", torch.randn(128), activations="mxfp4")
    assert fly_torch.repack_(layer)._repacked.order is not None
    assert_rounds(layer, lambda x: rounded(x, "mxfp4"))


def test_only_a_layer_with_a_mode_is_version_2():
    first = b'{"version": 1, "format": "int8", "shape": [128, 128], "parts": 2}'
    parts = torch.ops.fly.quantize(torch.randn(128, 128), "int8")
    assert record_of(fly_torch.PackedLinear(parts, "int8")) == first
    second = json.loads(record_of(fly_torch.PackedLinear(parts, "int8", activations="fp8")))
    assert second == json.loads(first) | {"version": 2, "activations": "fp8"}


def _pickled(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def _loaded(layer):
    other = static(layer_with(None), 1.0)
    other.load_state_dict(layer.state_dict())
    return other


def _exported(layer):
    torch.export.save(torch.export.export(layer, (torch.randn(8, 128),)), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


CHANGES = {
    "copied": copy.deepcopy,
    "pickled": _pickled,
    "loaded": _loaded,
    "exported": _exported,
    "cast": lambda layer: layer.bfloat16().float(),
    "repacked": fly_torch.repack_,
    "compiled": lambda layer: torch.compile(layer, backend="fly", fullgraph=True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_static_scale_is_kept(change):
    layer = static(layer_with(None))
    assert_rounds(layer, by_step, CHANGES[change](layer))


def test_another_mode_or_a_damaged_scale_is_not_loaded():
    layer = static(layer_with(None))
    state = layer.state_dict()
    unknown = torch.tensor(list(record_of(layer).replace(b"_static_int8", b"int2")))
    for model, given, message in [
        (layer_with(None), state, "expected activations=None, but got '_static_int8'"),
        (layer_with("fp8"), layer_with(None).state_dict(), "activations='fp8', but got None"),
        (layer, state | {"input_scale": torch.tensor(0.0)}, "input_scale to be positive"),
        (layer, state | {"input_scale": torch.ones(2)}, "input_scale to be one float32"),
        (layer, state | {"packing": unknown}, "activations 'int2', which this fly-torch does not"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            model.load_state_dict(given)


@pytest.mark.parametrize("mode", ["int4", "_static_int8", "", 8, ["int8"]], ids=repr)
def test_a_bad_mode_is_refused_at_once(mode):
    model = nn.Sequential(nn.Linear(128, 8))
    for make in (
        lambda: layer_with(mode),
        lambda: fly_torch.quantize_(model, "int8", activations=mode),
        lambda: fly_torch.FlyConfig("int8", activations=mode),
        lambda: fly_torch.from_pretrained("./nowhere", activations=mode),
    ):
        with pytest.raises(ValueError, match=r"expected activations to be None or one of \['int8'"):
            make()
    assert type(model[0]) is nn.Linear


def test_a_subclass_multiplies_with_the_mode_and_keeps_its_own_attribute():
    class Watched(nn.Linear):
        def forward(self, x):
            self.activations = x @ self.weight.t() + self.bias
            return self.activations

    dense = nn.Sequential(Watched(128, 128))
    model = fly_torch.quantize_(copy.deepcopy(dense), "int8", activations="int8")
    model.load_state_dict(dense.state_dict())
    for _ in range(2):
        assert_rounds(model[0], lambda x: rounded(x, "int8"))
    assert model[0].activations.shape == (8, 128)


def test_kernels_are_compiled_for_each_mode():
    assert len({_kind_of(layer_with(mode)) for mode in (None, *MODES)}) == 1 + len(MODES)


def test_each_expert_has_its_scale():
    layers, steps = [layer_with(None) for _ in range(3)], [0.01, 0.05, 0.3]
    (stacked,) = stack("up_proj", [*map(static, layers, steps)]).values()
    x, ids = torch.randn(8, 128), torch.randint(3, (8, 2))
    y, launches = launches_during(lambda: stacked._multiply(x, None, ids=ids), "moe_linear")
    each = [
        by_step(x, step).double() @ it.weight.double().T
        for it, step in zip(layers, steps, strict=True)
    ]
    assert launches
    assert_within_bound(y, torch.stack(each, 1)[torch.arange(8)[:, None], ids])


@pytest.mark.filterwarnings("ignore:.*stay dense")
def test_experts_round_the_inputs_of_both_products():
    model = dense_model("mixtral", num_hidden_layers=1, num_local_experts=3)
    experts = fly_torch.quantize_(model, "int8", activations="int8").model.layers[0].mlp.experts
    x, ids, shares = torch.randn(8, 128), torch.randint(3, (8, 2)), torch.rand(8, 2)
    y, launches = launches_during(lambda: experts(x, ids, shares), "moe_linear")
    both = torch.einsum("tk,tenk->ten", rounded(x, "int8"), experts.gate_up_proj.weight[ids])
    hidden = rounded(F.silu(both[..., :128]) * both[..., 128:], "int8")
    exact = torch.einsum("tek,tenk,te->tn", hidden, experts.down_proj.weight[ids], shares)
    assert launches == 2 and (y - exact).norm() < 1e-3 * exact.norm()


def test_a_tied_head_has_the_mode_and_its_embedding_has_none(tmp_path):
    model = dense_model(num_hidden_layers=1, tie_word_embeddings=True)
    fly_torch.quantize_(model, "int8", embeddings=True, activations="mxfp4").to("cpu")
    twin = twin_of(model, "mxfp4")
    static(copied := copy.deepcopy(model).lm_head)
    assert copied._tied[0]._mode is None
    model.save_pretrained(tmp_path)
    stored = read_tensors(tmp_path / "model.safetensors")
    assert [key for key in stored if "lm_head" in key] == ["lm_head.packing"]
    loaders = fly_torch.from_pretrained, transformers.AutoModelForCausalLM.from_pretrained
    for each in (model, *(load(tmp_path) for load in loaders)):
        each.load_state_dict(model.state_dict())
        assert each.lm_head.part0 is each.model.embed_tokens.part0
        assert b'"version": 1' in record_of(each.model.embed_tokens)
        assert_logits(each, twin)


def test_static_scales_are_saved(tmp_path):
    model = dense_model(num_hidden_layers=1, tie_word_embeddings=True)
    fly_torch.quantize_(model, "int8", embeddings=True)
    static(model.lm_head), static(model.model.layers[0].mlp.up_proj, 0.5)
    model.save_pretrained(tmp_path)
    loaded = fly_torch.from_pretrained(tmp_path)
    assert modes_in(loaded) == modes_in(model)
    assert_logits(loaded, model, 0)


def test_a_mode_is_asked_for_while_loading(tmp_path):
    model = dense_model(num_hidden_layers=1)
    model.save_pretrained(tmp_path / "dense")
    fly_torch.quantize_(model, "int8", activations="fp8").save_pretrained(tmp_path / "packed")
    twin, plain = twin_of(model, "mxfp4"), fly_torch.FlyConfig("int8")
    packing = {"quantization_config": fly_torch.FlyConfig("int8", activations="mxfp4")}
    for loaded in (
        fly_torch.from_pretrained(tmp_path / "packed", activations="mxfp4"),
        fly_torch.from_pretrained(
            tmp_path / "dense", activations="mxfp4", quantization_config=plain
        ),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense", **packing),
    ):
        assert_logits(loaded, twin)
    assert plain.activations is None
    own = fly_torch.from_pretrained(tmp_path / "packed", activations="checkpoint")
    assert modes_in(own) == modes_in(model)


def test_a_merged_adapter_keeps_the_mode(tmp_path):
    model = fly_torch.quantize_(dense_model(num_hidden_layers=1), "int8")
    weight = static(model.model.layers[0].mlp.up_proj).weight
    config = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    lora, x = model.model.layers[0].mlp.up_proj, torch.randn(8, 128)
    change = lora.get_delta_weight("default").detach()
    unmerged = by_step(x).double() @ weight.double().T + x.double() @ change.double().T
    assert_within_bound(lora(x).detach(), unmerged)
    adapted.merge_adapter()
    adapted.unmerge_adapter()
    assert_within_bound(lora(x).detach(), unmerged)
    adapted.merge_and_unload().save_pretrained(tmp_path)
    merged = fly_torch.from_pretrained(tmp_path).model.layers[0].mlp.up_proj
    y, launches = launches_during(lambda: merged(x), "linear")
    assert launches
    assert_within_bound(y, by_step(x).double() @ (weight + change).double().T)


def test_a_compiled_model_generates_with_the_mode():
    model = fly_torch.quantize_(dense_model(num_hidden_layers=1), "int8", activations="mxfp4")
    twin, options = twin_of(model, "mxfp4"), {"max_new_tokens": 3, "min_new_tokens": 3}
    options |= {"return_dict_in_generate": True, "output_logits": True, "do_sample": False}
    actual, launches = launches_during(lambda: fly_torch.compile_(model).generate(IDS, **options))
    assert launches
    torch.testing.assert_close(
        actual.logits, twin.generate(IDS, **options).logits, atol=1e-3, rtol=0
    )
