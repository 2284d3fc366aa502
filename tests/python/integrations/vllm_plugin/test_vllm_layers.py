"""The plugin's layers, against vLLM's real classes on its CPU platform."""

import warnings

import pytest
import torch
import vllm
from fly_torch import _C
from fly_torch._integrations.vllm import SWITCH, register
from support import vllm_layers
from support.kernels import run_python
from support.vllm_layers import DEPTH, NVFP4_W4A4, SLICES, WEIGHT_ONLY, gptq, loaded, stored
from vllm import envs
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.quantization import auto_awq
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import (
    ref_nvfp4_quant_dequant,
)
from vllm.platforms import PlatformEnum

BF16 = torch.bfloat16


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


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6_e2m3"])
def test_we_replace_an_mx_emulation_and_keep_its_rounding(format, monkeypatch):
    """vLLM's own rounding needs Quark and a GPU."""
    emulation = getattr(kernels, format[:5]).emulation
    as_on_rocm(monkeypatch, f"_POSSIBLE_{format[:5].upper()}_KERNELS")
    monkeypatch.setattr(emulation, "has_quark", lambda: True, raising=False)
    for key in emulation._ACTIVATION_QUANT_DEQUANT_FUNCS:
        monkeypatch.setitem(emulation._ACTIVATION_QUANT_DEQUANT_FUNCS, key, torch.round)
    layer, weight = made(vllm_layers.quark_mx(format, rounds=True))
    x = torch.randn(3, DEPTH, dtype=BF16)
    assert_product(by_us(layer, x), x.round(), weight)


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
