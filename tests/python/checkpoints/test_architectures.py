"""Each architecture that transformers builds small is packed, saved and loaded, and read under its
published names."""

import json
import re

import fly_torch
import pytest
import safetensors.torch
import torch
from fly_torch import _C
from fly_torch._nn.packed import Packed
from support.architectures import CLASSES, logits_of, small_model

pytestmark = pytest.mark.filterwarnings("ignore:.*(stay dense|decoded to dense)")

# Between them, they have each kind of renaming, conversion and tie.
SLICE = [
    *("BertForMaskedLM", "DeepseekV3ForCausalLM", "Gemma3ForConditionalGeneration"),
    *("GPT2LMHeadModel", "GPTNeoXForCausalLM", "MixtralForCausalLM", "NomicBertForMaskedLM"),
    *("Qwen2_5_VLForConditionalGeneration", "T5EncoderModel", "ViTForImageClassification"),
]
LINEAR = re.compile(
    r"(_proj\w*|dense\w*|fc\d|\.w[123io]|qkv|query|key|value|\.[qkvo]|c_attn|c_fc|_linear)\.weight$"
)
FORMAT = "gguf_q8_0"


def assert_same_state(model, other):
    state, others = model.state_dict(), other.state_dict()
    assert state.keys() == others.keys()
    assert not [key for key in state if not torch.equal(state[key], others[key])]


def assert_close(actual, expected):
    assert (actual - expected).norm() <= 1e-3 * expected.norm()


def quantise_files(folder, model):
    """Leaves compressed-tensors' int8 in `folder`, and the decoded weights in a folder in it."""
    dense, packed = safetensors.torch.load((folder / "model.safetensors").read_bytes()), {}
    inputs_first = {
        name.rpartition(".")[2] for name, it in model.named_modules() if hasattr(it, "nf")
    }
    for key, weight in dense.items():
        if weight.ndim != 2 or not LINEAR.search(key):
            packed[key] = weight
            continue
        rows = weight.T if key.split(".")[-2] in inputs_first else weight
        scales = rows.abs().amax(1, keepdim=True) / 127
        codes = (rows / scales).round().to(torch.int8).contiguous()
        packed |= {key: codes, f"{key}_scale": scales}
        rows.copy_(codes * scales)
    config = json.loads((folder / "config.json").read_text())
    (folder / "decoded").mkdir()
    (folder / "decoded/config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(dense, folder / "decoded/model.safetensors")
    weights = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"all": {"targets": ["re:.*"], "weights": weights}},
    }
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(packed, folder / "model.safetensors")
    return len(packed) > len(dense)


@pytest.mark.parametrize(
    "name",
    [each if each in SLICE else pytest.param(each, marks=pytest.mark.long) for each in CLASSES],
)
def test_architecture(name, tmp_path):
    dense, saved = tmp_path / "dense", tmp_path / "saved"
    try:
        model, inputs = small_model(name)
        model.save_pretrained(dense)
        kind = type(model)
        assert_close(logits_of(kind.from_pretrained(dense), inputs), logits_of(model, inputs))
    except Exception:
        assert name not in SLICE
        pytest.skip("transformers does not build, run and reload it small")

    before = logits_of(model, inputs)
    fly_torch.quantize_(model, FORMAT, embeddings=True)
    if not any(isinstance(each, Packed) for each in model.modules()):
        pytest.skip("it has no layer to pack")
    launches = _C.launch_count()
    expected = logits_of(model, inputs)
    assert _C.launch_count() > launches
    assert (expected - before).norm() < 0.3 * before.norm()
    model.save_pretrained(saved)
    settings = fly_torch.FlyConfig(FORMAT, embeddings=True)
    for again in (
        fly_torch.from_pretrained(saved),
        kind.from_pretrained(saved),
        kind.from_pretrained(dense, quantization_config=settings),
    ):
        assert_same_state(again, model)
        torch.testing.assert_close(logits_of(again, inputs), expected)

    if quantise_files(dense, model):
        twin = kind.from_pretrained(dense / "decoded")
        assert_close(logits_of(fly_torch.from_pretrained(dense), inputs), logits_of(twin, inputs))
