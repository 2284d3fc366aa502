"""Each way in which a GGUF file scales its rotations, with the model that it stands for."""

import math

import torch

from support.gguf_twins import rope, twin, yarn

SHORT, LONG = [1 + each / 8 for each in range(8)], [1.0 + each for each in range(8)]


def longrope(short=SHORT, long=LONG, original=64, gain=1.0):
    own = {"original_max_position_embeddings": original, "attention_factor": gain}
    return rope("longrope", short_factor=short, long_factor=long, factor=4.0, **own)


PAIR = {"rope_factors_short.weight": SHORT, "rope_factors_long.weight": LONG}
SCALE = "rope.scaling."
# The model, its rotation, and the keys and tensors besides the usual ones. None removes a key.
ROPES = {
    "linear": ("qwen2", rope("linear", factor=4.0), {}, {}),
    "a factor with no type": ("qwen2", rope("linear", factor=4.0), {SCALE + "type": None}, {}),
    "the older key": (
        "llama-tied",
        rope("linear", factor=4.0),
        {SCALE + "type": None, SCALE + "factor": None, "rope.scale_linear": 4.0},
        {},
    ),
    "none": ("qwen2", rope(), {SCALE + "type": "none", SCALE + "factor": 4.0}, {}),
    "no base": ("qwen2", rope(rope_theta=1e4), {"rope.freq_base": None}, {}),
    "yarn": ("qwen2", yarn(), {}, {}),
    "yarn's bands": ("qwen2", yarn(beta_fast=4.0, beta_slow=2.0), {}, {}),
    "yarn's gain": ("qwen2", yarn(attention_factor=1.5), {SCALE + "yarn_attn_factor": 1.5}, {}),
    "yarn untruncated": ("qwen2", yarn(truncate=False), {SCALE + "yarn_truncate": False}, {}),
    "yarn and a gain": (
        "qwen2",
        yarn(attention_factor=1.5 * (1 + 0.1 * math.log(4))),
        {SCALE + "attn_factor": 1.5},
        {},
    ),
    "linear and factors": (
        "llama-tied",
        longrope([2 * each for each in SHORT]),
        {SCALE + "factor": 2.0},
        {"rope_freqs.weight": SHORT},
    ),
    "longrope": (
        "llama-tied",
        longrope(original=16),
        {SCALE + "type": "longrope", SCALE + "original_context_length": 16},
        PAIR,
    ),
    **{
        f"phi3 trained on {original}": (
            "phi3",
            longrope(original=original, gain=1.25) | {"original_max_position_embeddings": original},
            {SCALE + "original_context_length": original, SCALE + "attn_factor": 1.25},
            PAIR,
        )
        for original in (16, 64)
    },
}


def with_rope(case):
    name, settings, keys, tensors = ROPES[case]
    made = twin(name, **settings)
    made.keys = {key: value for key, value in (made.keys | keys).items() if value is not None}
    made.tensors |= {key: torch.tensor(values) for key, values in tensors.items()}
    return made
