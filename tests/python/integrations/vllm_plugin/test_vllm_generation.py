"""vLLM generates from a pretrained model, with the plugin and without."""

import json

import pytest
import torch
import transformers
from support import packers, vllm_layers, writers
from support.formats import MODEL, oracle
from support.kernels import run_python

TOKENS = 16
# vLLM fuses each block's seven projections into four.
PRODUCTS = 30 * 4


def _in_format(format, *names):
    def pack(weight):
        parts = torch.ops.fly.quantize(weight, format)
        return dict(zip(names, parts, strict=True)), oracle(format, parts, weight.shape)

    return pack


def _gptq_in_act_order(weight):
    """Rounded to nearest, in groups of 64 columns that are not neighbours."""
    order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
    groups, g_idx = weight[:, order].unflatten(1, (-1, 64)), order.argsort() // 64
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    scales = ((high - low) / 255).half()
    zeros = (-low / scales).round().clamp(0, 255)
    codes = (weight / scales[:, g_idx] + zeros[:, g_idx]).round().clamp(0, 255)
    parts = {".qweight": packers.words(codes, 8).T, ".qzeros": packers.words(zeros.T - 1, 8)}
    parts |= {".scales": scales.T, ".g_idx": g_idx.int()}
    return parts, (codes - zeros[:, g_idx]) * scales[:, g_idx]


def written(folder, scheme):
    """The packed checkpoint, and a dense one of the same weights."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.requires_grad_(False)
    replacements, folders = {}, (folder / "packed", folder / "dense")
    for name, layer in writers.linears(model).items():
        parts, weight = scheme.pack(layer.weight.data)
        replacements[f"{name}.weight"] = {name + end: each for end, each in parts.items()}
        layer.weight.data = weight.float()
    for each in folders:
        transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(each)
    writers.save(model, folders[0], scheme.settings, replacements)
    model.save_pretrained(folders[1])
    return folders


def generated(folder, mode, **options):
    options = {"enforce_eager": True} | options
    run_python(
        f"from support.vllm_engine import generate; generate('{folder}', {TOKENS}, **{options})",
        FLY_TORCH_VLLM=mode,
        VLLM_CACHE_ROOT=str(folder.parents[1] / "vllm-cache"),
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        OMP_NUM_THREADS="1",
    )
    return json.loads((folder / "results.json").read_text())


def assert_agreement(ours, theirs, ranks=1):
    difference = (torch.tensor(ours["logprobs"]) - torch.tensor(theirs["logprobs"])).abs().max()
    print(ours["texts"], f"{ours['launches']} launches, log-probabilities within {difference:.1e}")
    assert "Paris" in ours["texts"][0]
    assert ours["tokens"] == theirs["tokens"]
    assert difference < 1e-3
    assert theirs["launches"] == [0]
    assert len(ours["launches"]) == ranks
    assert min(ours["launches"]) >= PRODUCTS * TOKENS


def test_mxfp6_generates_as_vllms_emulation_does(tmp_path):
    pack = _in_format("mxfp6_e2m3", ".weight", ".weight_scale")
    packed, _ = written(tmp_path, vllm_layers.quark_mx("mxfp6_e2m3")._replace(pack=pack))
    ours, theirs = generated(packed, "auto"), generated(packed, "off")
    assert_agreement(ours, theirs)


_MXFP4 = vllm_layers.WEIGHT_ONLY["compressed-tensors mxfp4"]
CASES = {
    "int4": (vllm_layers.integers(4, False, 32), {}),
    "mxfp4, compiled": (
        _MXFP4._replace(pack=_in_format("mxfp4", ".weight_packed", ".weight_scale")),
        {"enforce_eager": False},
    ),
    "gptq in act-order, on three ranks": (
        vllm_layers.gptq(8, desc_act=True)._replace(pack=_gptq_in_act_order),
        {"tensor_parallel_size": 3},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_generates_as_from_the_decoded_weights(case, tmp_path):
    scheme, options = CASES[case]
    packed, dense = written(tmp_path, scheme)
    ours = generated(packed, "all", **options)
    theirs = generated(dense, "off")
    assert_agreement(ours, theirs, options.get("tensor_parallel_size", 1))
