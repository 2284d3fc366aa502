"""Each architecture that transformers builds small is packed, saved and loaded, and read under its
published names."""

import contextlib
import inspect
import json
import re

import fly_torch
import pytest
import safetensors.torch
import torch
import transformers
from fly_torch import _C
from fly_torch._nn.packed import Packed
from fly_torch._nn.slots import slots
from support.architectures import CLASSES, image_features, logits_of, small_model
from support.folders import IDS, read_tensors
from support.twins import packed_and_twin

pytestmark = pytest.mark.filterwarnings("ignore:.*(stay dense|decoded to dense)")

# Between them, they have each kind of renaming, conversion and tie.
SLICE = [
    *("BertForMaskedLM", "DeepseekV3ForCausalLM", "Gemma3ForConditionalGeneration"),
    *("GPT2LMHeadModel", "GPTNeoXForCausalLM", "MixtralForCausalLM", "NomicBertForMaskedLM"),
    *("Qwen2_5_VLForConditionalGeneration", "T5EncoderModel", "ViTForImageClassification"),
    # The first has no parameter left, and the second has a `dense_bias` beside its `dense`.
    *("OlmoForCausalLM", "GPTNeoXJapaneseForCausalLM"),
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


def round_weights(model):
    """To values that the format holds, so that packing changes no result."""
    for slot in slots(model).values():
        if slot.shape[-1] % 32 == 0 and slot.weight in dict(model.named_parameters()):
            weight = model.get_parameter(slot.weight).data
            blocks = (weight.mT if slot.transposed else weight).unflatten(-1, (-1, 32))
            scales = (blocks.abs().amax(-1, keepdim=True) / 127).half().float()
            blocks.copy_((blocks / scales).round().clamp(-127, 127) * scales)


def quantise_files(folder, model, names=LINEAR):
    """Leaves compressed-tensors' int8 in `folder`, and the decoded weights in a folder in it."""
    dense, packed = safetensors.torch.load((folder / "model.safetensors").read_bytes()), {}
    inputs_first = {
        name.rpartition(".")[2] for name, it in model.named_modules() if hasattr(it, "nf")
    }
    for key, weight in dense.items():
        if weight.ndim != 2 or not weight.numel() or not names.search(key):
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
def test_architecture(name, tmp_path, record_property):
    dense, saved = tmp_path / "dense", tmp_path / "saved"
    try:
        model, inputs = small_model(name)
        round_weights(model)
        model.save_pretrained(dense)
        kind = type(model)
        assert_close(logits_of(kind.from_pretrained(dense), inputs), logits_of(model, inputs))
    except Exception as error:
        assert name not in SLICE
        pytest.skip(f"transformers does not build, run and reload it small: {error!r:.400}")

    before, features = logits_of(model, inputs), None
    with contextlib.suppress(Exception):
        features = image_features(model)
    record_property("sees an image", features is not None)
    fly_torch.quantize_(model, FORMAT, embeddings=True)
    if not any(isinstance(each, Packed) for each in model.modules()):
        pytest.skip("it has no layer to pack")
    launches = _C.launch_count()
    expected = logits_of(model, inputs)
    assert _C.launch_count() > launches
    assert_close(expected, before)
    if features is not None:
        assert_close(image_features(model), features)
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


@pytest.mark.parametrize(
    "name", ["Gemma3ForConditionalGeneration", "GPTNeoXForCausalLM", "ViTForImageClassification"]
)
def test_the_first_release_saved_layers_under_their_published_names(name, tmp_path):
    model, inputs = small_model(name)
    fly_torch.quantize_(model, FORMAT)
    inspect.unwrap(type(model).save_pretrained)(model, tmp_path)
    assert read_tensors(tmp_path / "model.safetensors").keys() - model.state_dict().keys()
    again = fly_torch.from_pretrained(tmp_path)
    assert_same_state(again, model)
    assert torch.equal(logits_of(again, inputs), logits_of(model, inputs))


def test_weights_that_the_model_writes_to_are_dense(tmp_path):
    sizes = {"attention_hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3}
    config = transformers.RwkvConfig(vocab_size=64, hidden_size=64, rescale_every=1, **sizes)
    dense, inputs = transformers.RwkvForCausalLM(config).eval(), {"input_ids": IDS}
    dense.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="blocks.2.attention.output.*its model writes to it"):
        model, twin = packed_and_twin(dense, FORMAT)
    assert_close(logits_of(model, inputs), logits_of(twin, inputs))
    quantise_files(tmp_path, dense, re.compile(r"(output|value)\.weight$"))
    with pytest.warns(UserWarning, match="blocks.2.attention.output.*decoded to dense"):
        model = fly_torch.from_pretrained(tmp_path)
    assert isinstance(model.rwkv.blocks[0].attention.output, Packed)
    twin = type(dense).from_pretrained(tmp_path / "decoded")
    assert_close(logits_of(model, inputs), logits_of(twin, inputs))
