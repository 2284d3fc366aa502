"""Tiny models that generate, with and without `compile_`."""

import copy

import fly_torch
import torch
import transformers
from fly_torch import _C
from torch._dynamo.utils import counters

LAYERS = 3


def tiny(kind="llama", device="cpu", **settings):
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=96,
        hidden_size=128,
        intermediate_size=256,
        head_dim=32,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_hidden_layers=LAYERS,
        **{"pad_token_id": 0, "eos_token_id": None, "initializer_range": 0.2, **settings},
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    return fly_torch.quantize_(model, "gguf_q4_0", embeddings=True).to(device)


def prompt(length, batch=1, device="cpu"):
    """Each row has more padding than the last."""
    mask = torch.arange(length) >= torch.arange(batch)[:, None]
    ids = torch.randint(1, 96, mask.shape) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def generate(model, inputs, **options):
    torch.manual_seed(1)
    options = {"max_new_tokens": 6, "output_logits": True, "do_sample": False} | options
    return model.generate(**inputs, return_dict_in_generate=True, **options)


def assert_alike(actual, expected):
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, atol=2e-3, rtol=2e-3)


def pair(*args, **settings):
    plain = tiny(*args, **settings)
    return fly_torch.compile_(copy.deepcopy(plain)), plain


def graphs():
    return counters["stats"]["unique_graphs"]


def launches_in_a_step(model, inputs):
    counts = []

    def count(ids, scores):
        counts.append(_C.launch_count())
        return scores

    generate(model, inputs, logits_processor=[count])
    return counts[-1] - counts[-2]
