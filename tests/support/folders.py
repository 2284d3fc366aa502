"""Small checkpoints to change, and what they must load as."""

import json

import safetensors.torch
import torch
import transformers
from fly_torch import _C

SIZES = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "initializer_range": 0.1,
}
IDS = torch.arange(3, 11)[None]


def dense_model(model_type="llama", **changes):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, each in model.named_parameters():
        if "bias" in name:
            each.data.normal_(std=0.1)
    return model


@torch.no_grad()
def assert_logits(model, twin, bound=2e-3):
    """A product may skip the rounding of a weight to float16."""
    before = _C.launch_count()
    actual = model(IDS)[0]
    assert _C.launch_count() > before
    expected = twin(IDS)[0]
    assert (actual - expected).norm() <= bound * expected.norm()


def read_tensors(path):
    return safetensors.torch.load(path.read_bytes())


def edit_tensors(folder, edit):
    tensors = read_tensors(folder / "model.safetensors")
    edit(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    result = edit(config)
    (folder / "config.json").write_text(json.dumps(config))
    return result
