"""What earlier releases stored (write.py) opens whole, and gives its values on our kernels."""

import io
import pickle
from pathlib import Path

import fly_torch
import pytest
import safetensors.torch
import torch
from support.kernels import run_python
from support.targets import launches_during

RELEASES = sorted(each.parent for each in Path(__file__).parent.glob("*/expected.pt"))
LAYERS = ["plain", "bias", "order", "order_and_bias", "quantized"]
MODELS = ["gguf", "gpt_oss", "gptq", "llama"]

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def unpickle(release, name):
    return torch.load(release / f"{name}.pt", weights_only=False)


def assert_gives_its_values(module, release, name, op="linear"):
    args, expected = torch.load(release / "expected.pt")[name]
    result, launches = launches_during(lambda: module(*args), op)
    actual = getattr(result, "logits", result)
    # A product may skip the rounding of a weight, and GPTQ's are float16.
    assert (actual - expected).norm() < (3e-3 if name == "gptq" else 2e-5) * expected.norm()
    assert launches


@pytest.mark.parametrize("name", LAYERS + MODELS)
def test_a_pickled_module(release, name):
    module = unpickle(release, name)
    assert_gives_its_values(module, release, name)
    with torch.no_grad():
        assert_gives_its_values(module, release, name)


@pytest.mark.parametrize("name", ["order_and_bias", "gguf", "gpt_oss"])
@torch.no_grad()
def test_a_pickled_module_compiles(release, name):
    compiled = torch.compile(unpickle(release, name), backend="fly", fullgraph=True)
    compiled(*torch.load(release / "expected.pt")[name][0])
    assert_gives_its_values(compiled, release, name, op="")


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_model_and_its_pickle_lack_nothing_of_each_other(release, name, tmp_path):
    new, old = fly_torch.from_pretrained(release / name), unpickle(release, name)
    assert_gives_its_values(new, release, name)
    for path, module in new.named_modules():
        if type(module).__module__.startswith("fly_torch"):
            lacking = set(vars(module)) - set(dir(old.get_submodule(path)))
            assert lacking <= {"_is_hf_initialized"}
    old.save_pretrained(tmp_path)
    assert_gives_its_values(fly_torch.from_pretrained(tmp_path), release, name)


@pytest.mark.parametrize("name", LAYERS)
def test_a_state_dict(release, name):
    module = unpickle(release, name).half().float()
    for tensor in module.state_dict().values():
        tensor.zero_()
    module.load_state_dict(safetensors.torch.load_file(release / f"{name}.safetensors"))
    assert_gives_its_values(module, release, name)


@pytest.mark.parametrize("name", ["every_op", "layer", "forward", "backward"])
def test_an_exported_program(release, name):
    module = torch.export.load(release / f"{name}.pt2").module()
    assert_gives_its_values(module, release, name)
    with torch.no_grad():
        compiled = torch.compile(module, backend="fly")
        assert_gives_its_values(compiled, release, name, op="")


@pytest.mark.parametrize("name", [*MODELS, "styles"])
def test_a_new_pickle_names_the_same_classes(release, name):
    def ours(file):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        return {each for each in names if each.startswith("fly_torch")}

    again = io.BytesIO()
    torch.save(unpickle(release, name), again)
    again.seek(0)
    assert ours(again) == ours(release / f"{name}.pt") != set()


def test_a_layer_opens_as_weights_only(release):
    with torch.serialization.safe_globals([fly_torch.PackedLinear]):
        assert_gives_its_values(torch.load(release / "bias.pt"), release, "bias")


def test_a_compiled_module(release):
    """Its pickle has Dynamo's own objects, which only the torch that wrote them takes back."""
    if torch.__version__.startswith("2.11."):
        compiled = unpickle(release, "compiled")
    else:
        backend = pickle.loads(b"cfly_torch._backend\n_Backend\n)\x81}V_used_cuda_graphs\nI00\nsb.")
        compiled = torch.compile(unpickle(release, "bias"), backend=backend)
    assert_gives_its_values(compiled, release, "compiled", op="")


def test_a_pickle_imports_all_that_it_needs(release):
    run_python(f"""
        import torch
        expected = torch.load("{release}/expected.pt")
        for name in ("order_and_bias", "gpt_oss"):
            args, wanted = expected[name]
            result = torch.load(f"{release}/{{name}}.pt", weights_only=False)(*args)
            torch.testing.assert_close(getattr(result, "logits", result), wanted)
    """)
