"""`quantize_` keeps a model's function, and says what it leaves."""

import copy
import functools
import gc
import pickle
import warnings
import weakref

import fly_torch
import pytest
import torch
import torch.nn.functional as F
from fly_torch import PackedLinear, quantize_
from support.targets import launches_during
from support.twins import assert_near, packed_and_twin, saved_for_backward
from torch import nn
from torch.nn.utils import parametrizations, prune

pytestmark = pytest.mark.filterwarnings("error:.*stay dense")
X = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))


def one(kind=nn.Linear):
    return nn.Sequential(kind(64, 32))


def first_release_state(dense, name="0"):
    """It kept nothing of a layer but its packed weight and its bias."""
    layer = dense.get_submodule(name)
    parts = torch.ops.fly.quantize(layer.weight.detach(), "int8")
    return PackedLinear(parts, "int8", layer.bias).state_dict(prefix=f"{name}.")


def test_hooks_of_every_kind_go_on_and_their_handles_remove_them():
    model, calls = one(), []
    layer = model[0]

    def note(kind):
        return lambda module, *_: calls.append((kind, module))

    handles = [
        layer.register_forward_pre_hook(lambda _, args, kw: ((args[0] / 4,), kw), with_kwargs=True),
        layer.register_forward_hook(lambda _module, _args, output: output + 3),
        layer.register_full_backward_pre_hook(note("before backward")),
        layer.register_full_backward_hook(note("backward")),
        layer.register_state_dict_pre_hook(note("saving")),
        layer.register_load_state_dict_post_hook(note("loaded")),
    ]
    layer.register_load_state_dict_pre_hook(note("loading"))
    expected, weight = model(X), weakref.ref(layer.weight)
    del layer
    quantize_(model, "int8")
    assert_near(model(X), expected, 0.01)
    del expected
    gc.collect()
    assert weight() is None
    calls.clear()
    model(X.clone().requires_grad_()).sum().backward()
    model.load_state_dict(model.state_dict())
    kinds = ["before backward", "backward", "saving", "loading", "loaded"]
    assert calls == [(kind, model[0]) for kind in kinds]
    for handle in handles:
        handle.remove()
    assert_near(model(X), F.linear(X, model[0].weight, model[0].bias))


def test_the_layer_that_was_swapped_out_is_as_it_was():
    model = one().eval()
    dense, before = model[0], model(X)
    quantize_(model, "int8")[0].register_forward_hook(lambda *_: X)
    assert type(dense) is nn.Linear and torch.equal(dense(X), before) and not model[0].training


def doubled(module, x):
    return module.plain_forward(x) * 2


def test_a_forward_that_is_bound_to_the_layer_follows_it():
    model = one()
    model[0].plain_forward, model[0].forward = (
        model[0].forward,
        functools.partial(doubled, model[0]),
    )
    model, twin = packed_and_twin(model, "int8")
    result, launches = launches_during(lambda: model(X), "linear")
    assert_near(result, twin(X))
    assert launches


def wrap_forward(layer):
    plain = layer.forward
    layer.forward = lambda x: plain(x) * 2


def clamp_before_each_call(layer):
    def clamp(module, _args):
        module.weight.data.clamp_(-0.05, 0.05)

    layer.register_forward_pre_hook(clamp)


@pytest.mark.parametrize(
    "change, reason", [(wrap_forward, "was replaced"), (clamp_before_each_call, "a hook may")]
)
def test_a_layer_whose_function_would_change_stays_dense(change, reason):
    model, other = one(), one()
    change(model[0])
    with pytest.warns(UserWarning, match=rf"0 \(8,192 bytes\): .*{reason}") as caught:
        quantize_(model, "int8")
    assert type(model[0]) is nn.Linear and caught[0].filename == __file__
    model.load_state_dict(first_release_state(other))
    assert_near(model[0].weight, other[0].weight, 0.01)


@pytest.mark.parametrize(
    "change",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        functools.partial(prune.l1_unstructured, name="weight", amount=0.5),
    ],
)
def test_a_computed_weight_is_packed_with_its_present_value(change):
    model, twin = one().eval(), one().eval()
    for each in (model, twin):
        change(each[0])
    twin.load_state_dict({key: each * 3 for key, each in twin.state_dict().items()})
    model.load_state_dict(twin.state_dict())
    quantize_(model, "int8")
    assert type(model[0]) is PackedLinear
    assert_near(model(X), twin(X), 0.01)
    model.load_state_dict(first_release_state(twin))
    assert_near(pickle.loads(pickle.dumps(model))(X), twin(X), 0.01)


class ByMatmul(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class Scaled(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.scale, self.norm = nn.Parameter(torch.rand(sizes[1])), nn.LayerNorm(sizes[0])

    def forward(self, x):
        return super().forward(self.norm(x)) * self.scale.to(self.weight.dtype)


class Functional(nn.Linear):
    def forward(self, x, twice=False):
        weight = self.weight * 2 if twice else self.weight.to(x.dtype)
        return F.linear(x, weight, bias=self.bias).relu()


@pytest.mark.parametrize("kind", [ByMatmul, Scaled, Functional])
def test_a_subclass_keeps_its_own_forward(kind):
    model, twin = packed_and_twin(one(kind), "int8")
    assert isinstance(model[0], PackedLinear) and isinstance(model[0], kind)
    assert type(model[0].weight) is torch.Tensor
    x = X.clone().requires_grad_()
    (result, sizes), decodes = launches_during(
        lambda: saved_for_backward(lambda: model(x)), "dequantize"
    )
    assert not decodes and 64 * 32 not in sizes
    assert_near(*(torch.autograd.grad(each.square().sum(), x)[0] for each in (result, twin(x))))
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_near(each(X), twin(X))
    for strict in (False, True):
        program = torch.export.export(model, (X,), strict=strict)
        assert "fly.linear" in str(program.graph) and "dequantize" not in str(program.graph)
        assert_near(program.module()(X), twin(X))
    # The first release left it dense.
    other = one(kind)
    model.load_state_dict(other.state_dict())
    assert_near(model(X), other(X), 0.02)
    layer = model[0]
    assert type(layer.unpack_()) is kind and model[0] is layer
    assert set(model.state_dict()) == set(other.state_dict())
    assert_near(model(X), other(X), 0.02)


@pytest.mark.parametrize("backend", ["fly", "inductor"])
def test_a_subclass_compiles_whole(backend):
    model, twin = packed_and_twin(one(ByMatmul), "int8")
    with torch.no_grad():
        assert_near(torch.compile(model, backend=backend, fullgraph=True)(X), twin(X))


def test_a_subclass_that_uses_its_weight_otherwise_on_some_calls_decodes_it():
    model, twin = packed_and_twin(one(Functional), "int8")
    assert_near(model[0](X, twice=True), twin[0](X, twice=True))


class Signs(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.sign())


class Renormed(nn.Linear):
    def forward(self, x):
        if self.training:
            self.weight.data = self.weight.renorm(2, 0, 0.1)
        return super().forward(x)


class TwoInputs(nn.Linear):
    def forward(self, x, y):
        return super().forward(x + y)


def test_one_warning_names_all_that_stays_dense():
    kinds = {"signs": Signs, "renormed": Renormed, "two": TwoInputs, "fine": nn.Linear}
    model = nn.ModuleDict({name: kind(64, 32) for name, kind in kinds.items()})
    model.update({"odd": nn.Linear(41, 8), "conv": nn.Conv2d(4, 8, 3), "no": nn.Linear(41, 8)})
    with pytest.warns(UserWarning) as caught:
        quantize_(model, "int8", skip="no")
    (message,) = (str(each.message) for each in caught)
    assert message.startswith(f"{3 * 8192 + 1312 + 1152:,} bytes")
    for name in (
        "signs (8,192",
        "renormed (8,192",
        "two (8,192",
        "odd (1,312",
        "conv.weight (1,152",
    ):
        assert name in message
    assert [name for name in model if isinstance(model[name], PackedLinear)] == ["fine"]


def test_a_layer_keeps_its_other_tensors_and_takes_a_state_dict_without_them():
    model, other = one(), one()
    model[0].register_buffer("smoothing", torch.rand(64))
    model[0].register_forward_pre_hook(lambda module, args: args[0] / module.smoothing)
    model, twin = packed_and_twin(model, "int8")
    assert_near(model(X), twin(X))
    model.load_state_dict(first_release_state(other))
    assert_near(model(X), other(X / twin[0].smoothing), 0.01)


def test_attention_that_reads_its_layers_weight():
    dense = nn.TransformerEncoderLayer(64, 2, 32, batch_first=True).eval()
    with pytest.warns(UserWarning, match="in_proj_weight"):
        model, twin = packed_and_twin(dense, "int8")
    assert type(model.self_attn.out_proj) is PackedLinear
    for has_grad in (False, True):
        with torch.set_grad_enabled(has_grad):
            assert_near(model(X[None]), twin(X[None]))


def test_adapters_stay_dense():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(one(), peft.LoraConfig(r=32, target_modules=["0"]))
    layer = quantize_(model, "int8").base_model.model[0]
    assert type(layer.base_layer) is PackedLinear
    assert type(layer.lora_A["default"]) is type(layer.lora_B["default"]) is nn.Linear


def test_a_format_that_nothing_can_be_packed_in_is_refused():
    for format, message in [("int5", "one of the formats"), ("awq", "can be quantised to")]:
        with pytest.raises(ValueError, match=message):
            fly_torch.quantize_(one(), format)


def test_a_pattern_never_matches_the_word_weight():
    model = nn.ModuleDict({"mlp": nn.ModuleDict({"w1": one(), "up": nn.Linear(64, 32)})})
    quantize_(model, "int8", skip="*.w*")
    assert type(model.mlp.up) is PackedLinear and type(model.mlp.w1[0]) is nn.Linear


def test_layers_that_share_a_weight_share_its_parts():
    def make():
        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
        model[1].weight = model[0].weight
        return model.append(model[1])

    model, other = quantize_(make(), "int8"), make()
    model.load_state_dict(other.state_dict())
    assert model[0].part0 is model[1].part0 and model[1] is model[2]
    assert_near(model(X), other(X), 0.02)


def test_a_layer_that_accelerate_has_placed():
    hooks = pytest.importorskip("accelerate.hooks")
    model = one()
    hooks.add_hook_to_module(model[0], hooks.AlignDevicesHook("cpu"))
    expected, weight = model(X).detach(), weakref.ref(model[0].weight)
    quantize_(model, "int8")
    gc.collect()
    assert weight() is None and hasattr(model[0], "_hf_hook")
    assert_near(model(X), expected, 0.01)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.ParameterList([nn.Parameter(torch.eye(64).to_sparse())]),
        lambda: nn.LazyConv1d(4, 3),
        lambda: nn.Embedding(8, 64, max_norm=1),
        lambda: nn.LSTM(64, 32),
        lambda: one(ByMatmul).to("meta"),
        lambda: one(ByMatmul).double(),
        lambda: nn.Sequential(ByMatmul(41, 8)),
        lambda: quantize_(one(), "int8"),
        lambda: torch.compile(one(), backend="eager"),
    ],
    ids=["sparse", "lazy", "max_norm", "lstm", "meta", "double", "odd", "packed", "compiled"],
)
def test_no_neighbour_keeps_a_layer_from_being_packed(make):
    model = nn.ModuleDict({"layer": nn.Linear(64, 32), "neighbour": make()})
    expected = model.layer(X)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*stay dense")
        quantize_(model, "int8", embeddings=True)
    assert type(model.layer) is PackedLinear
    assert_near(model.layer(X), expected, 0.01)
