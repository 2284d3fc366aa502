"""The plugin's layers, against vLLM's real classes on its CPU platform."""

import warnings
from unittest import mock

import ml_dtypes
import pytest
import torch
import torch.nn.functional as F
import vllm
from fly_torch import _C
from fly_torch._integrations.vllm import RELEASES, SWITCH, register
from support import vllm_layers
from support.kernels import run_python
from support.rounding_twins import rounded
from support.targets import launches_during
from support.vllm_layers import DEPTH, NVFP4_W4A4, SLICES, WEIGHT_ONLY, gptq, loaded, stored
from vllm import envs
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.quantization import auto_awq, auto_gptq
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import (
    ref_nvfp4_quant_dequant,
)
from vllm.platforms import PlatformEnum

BF16 = torch.bfloat16
newest = pytest.mark.skipif(not vllm.__version__.startswith(RELEASES[-1]), reason="an older vLLM")


@pytest.fixture(autouse=True)
def switch(monkeypatch):
    def turn(mode):
        monkeypatch.setenv(SWITCH, mode)
        register()

    turn("auto")
    return turn


def as_on_rocm(monkeypatch, table):
    """The kernels that vLLM lists for ROCm. Those that need its hardware refuse."""
    table = getattr(kernels, table)
    monkeypatch.setitem(table, PlatformEnum.CPU, [*table[PlatformEnum.ROCM]])


def fused_integers(monkeypatch):
    """vLLM's CPU kernel, as in a build that has its op."""
    monkeypatch.setattr(torch.ops._C, "cpu_gemm_wna16", print, raising=False)


def made(scheme, name="down_proj", **options):
    slices, weight = stored(scheme, name)
    return loaded(scheme.settings, name, slices, **options), weight


def by_us(layer, x):
    before = _C.launch_count()
    y, _ = layer(x)
    assert _C.launch_count() > before
    return y


def assert_product(y, x, weight, bias=None):
    expected = x.double() @ weight.T + (0 if bias is None else bias)
    assert (y.dtype, y.shape) == (x.dtype, expected.shape)
    assert (y - expected).norm() < torch.finfo(x.dtype).eps * expected.norm()


def assert_served(layer, weight, dtype=BF16):
    x = torch.randn(3, DEPTH, dtype=dtype)
    assert_product(by_us(layer, x), x, weight, layer.bias)


def kernel_of(layer):
    owner = getattr(layer, "scheme", layer.quant_method)
    return getattr(owner, "kernel", None) or owner.ocp_mx_linear


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize("scheme", WEIGHT_ONLY)
def test_a_fused_layer(scheme, dtype, switch):
    switch("all")
    assert_served(*made(WEIGHT_ONLY[scheme], "qkv_proj", dtype=dtype), dtype)


@pytest.mark.sampled
@pytest.mark.parametrize("name", SLICES)
@pytest.mark.parametrize("scheme", WEIGHT_ONLY)
def test_each_rank_has_its_share(scheme, name, switch):
    switch("all")
    slices, weight = stored(WEIGHT_ONLY[scheme], name)
    for rank in range(2):
        layer = loaded(WEIGHT_ONLY[scheme].settings, name, slices, rank=rank, ranks=2)
        if name == "down_proj":
            share = weight.chunk(2, 1)[rank]
        else:
            each_slice = weight.split([*SLICES[name].values()])
            share = torch.cat([each.chunk(2)[rank] for each in each_slice])
        x = torch.randn(3, share.shape[1], dtype=BF16)
        assert_product(by_us(layer, x), x, share, layer.bias)


@pytest.mark.parametrize("scheme", ["gptq in act-order", "gptq with zero points by rows"])
def test_a_rank_whose_columns_are_in_any_group(scheme):
    slices, weight = stored(WEIGHT_ONLY[scheme], "down_proj")
    layer = loaded(WEIGHT_ONLY[scheme].settings, "down_proj", slices, rank=1, ranks=2)
    x = torch.randn(3, DEPTH // 2, dtype=BF16)
    assert_product(by_us(layer, x), x, weight[:, DEPTH // 2 :])


@pytest.mark.parametrize("scheme", ["awq", "gptq in act-order", "quark mxfp4", "modelopt nvfp4"])
def test_one_graph_serves_every_batch(scheme, switch):
    switch("all")
    layer, weight = made(WEIGHT_ONLY[scheme], "qkv_proj")
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for batch in (3, 2, 40):
        x = torch.randn(batch, DEPTH, dtype=BF16)
        torch._dynamo.mark_dynamic(x, 0)
        with torch.compiler.set_stance("default" if batch == 3 else "fail_on_recompile"):
            assert_product(by_us(compiled, x), x, weight, layer.bias)


@pytest.mark.parametrize("scheme", NVFP4_W4A4)
def test_nvfp4_activations_are_rounded_as_vllm_does(scheme, monkeypatch):
    as_on_rocm(monkeypatch, "_POSSIBLE_NVFP4_KERNELS")
    layer, weight = made(NVFP4_W4A4[scheme], "qkv_proj")
    x = torch.randn(3, DEPTH, dtype=BF16)
    rounded = ref_nvfp4_quant_dequant(x, torch.tensor(512.0), 16)
    assert_product(by_us(layer, x), rounded, weight, layer.bias)


def test_nvfp4_agrees_with_vllms_emulation(monkeypatch):
    as_on_rocm(monkeypatch, "_POSSIBLE_NVFP4_KERNELS")
    ours, _ = made(NVFP4_W4A4["modelopt"])
    x = torch.randn(3, DEPTH, dtype=BF16)
    theirs = kernels.EmulationNvFp4LinearKernel(kernel_of(ours).config).apply_weights(ours, x)
    assert (by_us(ours, x) - theirs).norm() < 0.01 * theirs.norm()


def as_quark_rounds(x, format):
    """vLLM's own rounding needs Quark and a GPU. A block's peak is rounded before it sets the
    scale, with ties away from zero."""
    kind = getattr(ml_dtypes, format.replace("mxfp4", "mxfp4_e2m1").replace("mxfp", "float") + "fn")
    limits, blocks = ml_dtypes.finfo(kind), x.float().unflatten(-1, (-1, 32))
    fraction, exponent = blocks.abs().amax(-1, keepdim=True).frexp()
    step = 2.0 ** (exponent + (fraction >= 1 - 2.0 ** -(limits.nmant + 2)) - limits.maxexp)
    codes = (blocks / step).clamp(-float(limits.max), float(limits.max)).numpy().astype(kind)
    return (torch.from_numpy(codes.astype("float32")) * step).flatten(-2).to(x.dtype)


@pytest.mark.parametrize("is_emulated", [False, True])
@pytest.mark.parametrize("format", ["mxfp4", "mxfp6_e2m3", "mxfp6_e3m2"])
def test_mx_activations_are_rounded_as_the_checkpoint_asks(format, is_emulated, monkeypatch):
    if is_emulated:
        emulation = getattr(kernels, format[:5]).emulation
        as_on_rocm(monkeypatch, f"_POSSIBLE_{format[:5].upper()}_KERNELS")
        monkeypatch.setattr(emulation, "has_quark", lambda: True, raising=False)
    layer, weight = made(vllm_layers.quark_mx(format, rounds=True))
    x = torch.randn(3, DEPTH, dtype=BF16)
    assert_product(by_us(layer, x), as_quark_rounds(x, format), weight)


@newest
def test_fp8_activations_of_mxfp4_weights_are_followed():
    layer, weight = made(vllm_layers.MXFP4_WITH_FP8)
    x = torch.randn(3, DEPTH, dtype=BF16)
    y = by_us(layer, x)
    expected = rounded(x, "fp8").double() @ weight.T
    assert (y - expected).norm() < torch.finfo(BF16).eps * expected.norm()


def through_experts(x, ids, shares, weights, rounding=torch.clone, gating=None):
    def product(rows, each):
        return torch.einsum("tek,tenk->ten", rounding(rows.float()).double(), each[ids])

    gate, up = (product(x[:, None].expand(-1, 2, -1), each) for each in weights[:2])
    results = product(gating(gate, up) if gating else F.silu(gate) * up, weights[2])
    return (results * (shares * (ids >= 0))[..., None]).sum(1)


def routing():
    """The first token goes nowhere, and the second to one expert."""
    ids = torch.rand(12, vllm_layers.EXPERTS).topk(2).indices.int()
    ids.view(-1)[:3] = -1
    return torch.randn(12, DEPTH), ids, torch.rand(12, 2)


def by_our_experts(runner, x, ids, shares):
    layer = runner.routed_experts
    y, launches = launches_during(lambda: layer.forward_modular(x, shares, ids), "moe_linear")
    assert launches == 2 and y.dtype == x.dtype and not y[0].any()
    return y


def assert_rows(y, expected):
    """A rare value lies at a tie, where the last bit of a sum decides how it is rounded."""
    errors = (y - expected)[1:].norm(dim=1) / expected[1:].norm(dim=1)
    assert errors.sort().values[-2] < 1e-4


def experts_of(scheme, **options):
    tensors, weights = vllm_layers.stored_experts(scheme)
    return vllm_layers.loaded_experts(scheme.settings, tensors, **options), weights


@newest
@pytest.mark.parametrize("scheme", vllm_layers.OF_EXPERTS)
def test_experts(scheme, switch):
    switch("all")
    (runner, weights), inputs = experts_of(WEIGHT_ONLY[scheme]), routing()
    assert_rows(by_our_experts(runner, *inputs), through_experts(*inputs, weights))


@newest
@pytest.mark.parametrize("takes_marlin", [False, True])
@pytest.mark.parametrize("scheme", ["gptq", "awq"])
def test_experts_in_both_of_vllms_layouts(scheme, takes_marlin, switch, monkeypatch):
    switch("all")
    monkeypatch.setattr(auto_awq.AutoAWQConfig, "get_min_capability", lambda *_: -1)
    for module in (auto_awq, auto_gptq):
        monkeypatch.setattr(
            module, "check_moe_marlin_supports_layer", lambda *_, **__: takes_marlin
        )
    (runner, weights), inputs = experts_of(WEIGHT_ONLY[scheme]), routing()
    assert (type(runner.routed_experts.quant_method).__name__ != "MoeWNA16Method") == takes_marlin
    assert_rows(by_our_experts(runner, *inputs), through_experts(*inputs, weights))


@newest
@pytest.mark.parametrize("scheme", [*NVFP4_W4A4, "mxfp4", "mxfp6_e2m3"])
def test_experts_follow_the_checkpoints_activations(scheme):
    def rounding(rows):
        if scheme not in NVFP4_W4A4:
            return as_quark_rounds(rows, scheme)
        return ref_nvfp4_quant_dequant(rows.flatten(0, 1), torch.tensor(512.0), 16).view(rows.shape)

    runner, weights = experts_of(NVFP4_W4A4.get(scheme) or vllm_layers.quark_mx(scheme, True))
    inputs = routing()
    assert_rows(by_our_experts(runner, *inputs), through_experts(*inputs, weights, rounding))


@newest
def test_each_expert_has_its_static_scale():
    scheme, steps = vllm_layers.MXFP4_WITH_STATIC_FP8, torch.tensor([0.003, 0.011, 0.07, 1.3])
    (tensors, weights), (x, ids, shares) = vllm_layers.stored_experts(scheme), routing()
    for experts in tensors.values():
        for parts, step in zip(experts, steps, strict=True):
            parts[".input_scale"] = step

    def rounding(rows):
        step = steps[ids, None]
        return (rows / step).clamp(-448, 448).to(torch.float8_e4m3fn).float() * step

    y = by_our_experts(vllm_layers.loaded_experts(scheme.settings, tensors), x, ids, shares)
    assert_rows(y, through_experts(x, ids, shares, weights, rounding))


@newest
def test_a_routing_weight_may_come_first():
    scheme, (x, ids, shares) = WEIGHT_ONLY["quark mxfp6_e2m3"], routing()
    runner, weights = experts_of(scheme, apply_router_weight_on_input=True)

    def gating(gate, up):
        return F.silu(gate * shares[..., None]) * up

    expected = through_experts(x, ids, shares, weights, gating=gating)
    assert_rows(by_our_experts(runner, x, ids, shares), expected)


@newest
@pytest.mark.parametrize("by_experts", [False, True])
@pytest.mark.parametrize("scheme", ["quark mxfp6_e2m3", "compressed-tensors 4 with zero points"])
def test_the_shares_of_experts_add_up(scheme, by_experts, switch):
    switch("all")
    (tensors, weights), inputs = vllm_layers.stored_experts(WEIGHT_ONLY[scheme]), routing()
    settings = WEIGHT_ONLY[scheme].settings
    ranks = [vllm_layers.loaded_experts(settings, tensors, at, 2, by_experts) for at in range(2)]
    assert (ranks[0].routed_experts.expert_map is not None) == by_experts
    y = sum(by_our_experts(each, *inputs) for each in ranks)
    assert_rows(y, through_experts(*inputs, weights))


@newest
@pytest.mark.parametrize("name", ["swigluoai", "gelu_tanh", "silu"])
def test_experts_gate_as_vllm_does(name):
    theirs = {
        "swigluoai": lambda: activation.SwigluOAIAndMul(),
        "gelu_tanh": lambda: activation.GeluAndMul("tanh"),
        "silu": lambda: activation.SiluAndMulWithClamp(0.5),
    }
    options = {"activation": name, "swiglu_limit": 0.5 if name == "silu" else None}
    (runner, weights), inputs = experts_of(WEIGHT_ONLY["quark mxfp6_e2m3"], **options), routing()
    with vllm_layers.as_in_an_engine(gptq().settings):
        gate = theirs[name]().forward_native
    expected = through_experts(*inputs, weights, gating=lambda *both: gate(torch.cat(both, -1)))
    assert_rows(by_our_experts(runner, *inputs), expected)


@newest
def test_gpt_oss_experts_with_biases_in_vllms_runner(switch):
    switch("all")
    scheme = vllm_layers.GPT_OSS
    runner, weights = experts_of(scheme, has_bias=True)
    layer, x, logits = runner.routed_experts, torch.randn(12, DEPTH), torch.randn(12, 4)
    biases = [each.data.normal_().double() for each in (layer.w13_bias, layer.w2_bias)]
    shares, ids = logits.topk(2)
    shares = shares.softmax(-1)

    def gating(gate, up):
        return F.silu(gate + biases[0][ids, :128]) * (up + biases[0][ids, 128:])

    expected = through_experts(x, ids, shares, weights, gating=gating)
    expected += (biases[1][ids] * shares[..., None]).sum(1)
    with mock.patch.object(runner.router, "select_experts", return_value=(shares, ids)):
        (_, y), launches = launches_during(
            lambda: runner._apply_quant_method(x, logits, None), "moe_linear"
        )
    assert launches == 2
    assert_rows(y, expected)


@newest
def test_experts_stay_with_a_backend_that_the_user_names():
    with pytest.raises(ValueError, match=r"(?i)marlin"):
        experts_of(NVFP4_W4A4["modelopt"], backend="marlin")


@pytest.mark.parametrize("scheme", ["gptq", "awq", "compressed-tensors 4"])
def test_vllm_keeps_its_fused_kernel_until_the_switch(scheme, switch, monkeypatch):
    fused_integers(monkeypatch)
    assert type(kernel_of(made(WEIGHT_ONLY[scheme])[0])) is kernels.CPUWNA16LinearKernel
    switch("all")
    assert_served(*made(WEIGHT_ONLY[scheme]))


@pytest.mark.parametrize("scheme", ["compressed-tensors 8 by rows", "gptq in act-order"])
def test_by_default_we_serve_what_vllm_has_no_kernel_for(scheme, monkeypatch):
    fused_integers(monkeypatch)
    assert_served(*made(WEIGHT_ONLY[scheme]))


def test_by_default_we_replace_a_cpu_kernel_whose_op_is_missing(monkeypatch):
    monkeypatch.setattr(torch.ops, "_C", object())
    assert_served(*made(WEIGHT_ONLY["awq"]))


def test_the_switch_takes_awq_that_marlin_refuses(switch, monkeypatch):
    """Only on a GPU does vLLM use this method."""
    monkeypatch.setattr(auto_awq, "AutoAWQMarlinLinearMethod", auto_awq.AutoAWQLinearMethod)
    assert type(made(WEIGHT_ONLY["awq"])[0].quant_method) is auto_awq.AutoAWQLinearMethod
    switch("all")
    assert_served(*made(WEIGHT_ONLY["awq"], "qkv_proj"))


def test_a_backend_that_the_user_names_is_kept(switch, monkeypatch):
    switch("all")
    as_on_rocm(monkeypatch, "_POSSIBLE_NVFP4_KERNELS")
    layer, _ = made(NVFP4_W4A4["modelopt"], backend="emulation")
    assert type(kernel_of(layer)) is kernels.EmulationNvFp4LinearKernel


def test_integer_activations_stay_with_vllm(switch):
    switch("all")
    assert type(kernel_of(made(vllm_layers.INT8_ACTIVATIONS)[0])).__module__.startswith("vllm.")


@pytest.mark.parametrize("symmetric", [False, True])
def test_gptq_layers_of_several_widths(symmetric):
    slices, weight = stored(gptq(8, sym=symmetric), "down_proj")
    settings = gptq(sym=symmetric, dynamic={r"+:.*down_proj": {"bits": 8}}).settings
    assert_served(loaded(settings, "down_proj", slices), weight)


@pytest.mark.parametrize("bits", [2, 3])
def test_narrow_gptq_is_repacked_and_held_once(bits):
    layer, weight = made(gptq(bits))
    assert layer.qweight.numel() == 0 and len(layer.repacked0) == len(weight)
    held = sum(each.nbytes for name, each in layer.named_parameters() if name != "g_idx")
    assert held < weight.numel() * (bits + 1) / 8
    assert_served(layer, weight)


def test_an_act_order_that_is_missing_or_differs_is_refused():
    scheme = WEIGHT_ONLY["gptq in act-order"]
    slices, _ = stored(scheme, "qkv_proj")
    slices["k"][".g_idx"] = slices["k"][".g_idx"].flip(0)
    with pytest.raises(ValueError, match="qkv_proj: vLLM fuses layers whose g_idx differ"):
        loaded(scheme.settings, "qkv_proj", slices)
    del slices["q"][".g_idx"]
    with pytest.raises(ValueError, match="qkv_proj: its g_idx is missing"):
        loaded(scheme.settings, "qkv_proj", slices)


def test_a_gptq_width_that_neither_has_is_refused():
    with pytest.raises(
        ValueError, match="in vLLM, the packing of codes of width 5 is not supported"
    ):
        made(gptq(5))


def test_a_share_that_splits_a_word_is_refused():
    with pytest.raises(ValueError, match="smaller tensor-parallel size"):
        made(gptq(3), ranks=16)


def test_vllms_compiled_graphs_are_keyed_by_what_we_do(switch):
    keys = [envs.compile_factors()]
    switch("all")
    keys.append(envs.compile_factors())
    made(WEIGHT_ONLY["gptq in act-order"])
    assert keys[0] != keys[1] != envs.compile_factors()


def test_a_bad_switch_is_refused(switch):
    with pytest.raises(ValueError, match="FLY_TORCH_VLLM to be auto or all or off, but got 'on'"):
        switch("on")


@pytest.mark.parametrize("version", ["0.31.0", "1.36.0", "0.36.1rc1.dev7+g1234567"])
def test_an_unknown_release_is_named(version, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", version)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        register()
    assert [str(each.message).rpartition(" ")[2] for each in caught] == [version]


def test_vllm_finds_the_plugin_which_leaves_an_unknown_release_as_it_is():
    output = run_python("""
        import os, sys, vllm
        from vllm import envs, plugins

        def changed():
            patched = "fly_torch._integrations.vllm.selection" in sys.modules
            return patched or "FLY_TORCH_VLLM" in envs.environment_variables

        known, vllm.__version__ = vllm.__version__, "0.99.0"
        plugins.load_general_plugins()
        plugins.load_general_plugins()
        assert not changed()
        vllm.__version__ = known
        for mode in ("off", "auto"):
            os.environ["FLY_TORCH_VLLM"], plugins.plugins_loaded = mode, False
            plugins.load_general_plugins()
            assert changed() == (mode == "auto")
    """)
    assert output.count("UserWarning: fly-torch leaves every layer to vLLM") == 1
