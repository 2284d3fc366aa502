"""Files from each library's own writer, against that library's weights and perplexity."""

import functools
import importlib.util
import math

import fly_torch
import pytest
import safetensors.torch
import torch
import transformers
from support import libraries
from support.formats import MODEL
from support.kernels import run_python
from support.targets import launches_during

INSTALLED = ("bitsandbytes", "compressed_tensors", "torchao", "transformers")
QUICK = ("bitsandbytes int8", "torchao int8", "transformers fp8")
# Three values leave nothing of a model not trained for them. On a CPU, the other takes minutes.
ONLY_TINY = ("transformers bitnet", "bitsandbytes int8")
SIZES = {
    "vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.05,
    "moe_intermediate_size": 128, "num_experts": 3, "num_experts_per_tok": 2,
}  # fmt: skip


@pytest.fixture(scope="module")
def source(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    torch.manual_seed(0)
    if request.param == "pretrained":
        model = libraries.load(MODEL)
    else:
        config = transformers.AutoConfig.for_model(request.param, **SIZES)
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder


def run_apart(package, function, first, source, folder):
    """Importing these changes transformers. Some leave logs, or collect garbage at each layer."""
    if not importlib.util.find_spec(package):
        pytest.skip(f"it needs {package}: pip install --group large-oracles")
    script = f"""
        import gc, os, {package}
        from support.libraries import {function}
        os.chdir({str(folder)!r})
        gc.freeze()
        {function}{first, str(source), str(folder)}
    """
    # GPTQModel does not start with the one worker that it takes on two cores.
    run_python(script, GPTQMODEL_CPU_WORKERS="2")


def by_the_library(name, source, folder):
    if (package := name.split()[0]) in INSTALLED:
        libraries.record(name, source, folder)
    else:
        run_apart(package, "record", name, source, folder)
    return safetensors.torch.load_file(folder / "library.safetensors")


def error_of(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def perplexity(logits, ids):
    return math.exp(torch.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:]))


def cases():
    for kind in ("llama", "pretrained"):
        for name in libraries.WRITERS:
            if kind == "llama" or name not in ONLY_TINY:
                marks = [] if kind == "llama" and name in QUICK else [pytest.mark.long]
                yield pytest.param(kind, name, marks=marks)


@pytest.mark.parametrize(("source", "name"), [*cases()], indirect=["source"])
@torch.no_grad()
def test_logits_and_perplexity(source, name, tmp_path):
    weights, ids = by_the_library(name, source, tmp_path), libraries.tokens(source)
    own_logits, twin = weights.pop("logits"), libraries.load(source)
    assert not twin.load_state_dict(weights, strict=False).unexpected_keys
    model = fly_torch.from_pretrained(tmp_path / "packed", dtype=torch.float32)
    logits, launches = launches_during(lambda: model(ids).logits, "")
    error, ours, own = (
        error_of(logits, twin(ids).logits),
        *(perplexity(each, ids) for each in (logits, own_logits)),
    )
    print(f"\n{name}: logits off by {error:.0e}, perplexity {ours:.3f} and its own {own:.3f}")
    assert launches >= len(weights) == 7 * twin.config.num_hidden_layers
    # Some libraries round their weights to 16 bits.
    assert error < 1e-2
    assert ours == pytest.approx(own, rel=0.02)


@pytest.mark.long
@pytest.mark.parametrize(
    "name", ["gptqmodel gptq", "auto_round 4", "modelopt nvfp4", "modelopt fp8", "transformers fp8"]
)
@pytest.mark.parametrize("source", ["qwen3_moe"], indirect=True)
@torch.no_grad()
def test_experts(source, name, tmp_path):
    expected, ids = by_the_library(name, source, tmp_path)["logits"], libraries.tokens(source)
    model = fly_torch.from_pretrained(tmp_path / "packed", dtype=torch.float32)
    logits, launches = launches_during(lambda: model(ids).logits, "moe_linear")
    assert launches >= 2
    # Rounding may send a token to another expert.
    errors = (logits - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.quantile(0.95) < 1e-2


@pytest.mark.long
@pytest.mark.parametrize("package", libraries.SAVERS)
@pytest.mark.parametrize("source", ["llama"], indirect=True)
def test_weights_are_the_dense_ones_rounded(source, package, tmp_path):
    run_apart(package, "save_all", package, source, tmp_path)
    dense = safetensors.torch.load_file(source / "model.safetensors")
    for name, (_, bound) in libraries.SAVERS[package].items():
        model = fly_torch.from_pretrained(tmp_path / name, dtype=torch.float32)
        errors = [
            error_of(each.weight, dense[f"{key}.weight"])
            for key, each in model.named_modules()
            if isinstance(each, fly_torch.PackedLinear)
        ]
        assert len(errors) == 7, name
        assert max(errors) < bound, name


@pytest.mark.long
@pytest.mark.parametrize("source", ["llama"], indirect=True)
@pytest.mark.parametrize("package", libraries.ROUNDERS)
def test_activations_are_rounded_as_by_the_library(package, source, tmp_path):
    run_apart(package, "round_all", package, source, tmp_path)
    errors = {}
    for name in libraries.ROUNDERS[package][1]:
        model = fly_torch.from_pretrained(
            tmp_path / name, activations="checkpoint", dtype=torch.float32
        )
        layer = model.get_submodule(libraries.ROUNDED)
        pair = safetensors.torch.load_file(tmp_path / f"{name}.safetensors")
        y, launches = launches_during(functools.partial(layer, pair["x"]), "linear")
        assert launches
        # By rows, since a library may break a rare tie the other way.
        errors[name] = sorted(map(error_of, y, pair["rounded"] @ layer.weight.T))[-3]
    assert all(each < 1e-4 for each in errors.values()), errors
