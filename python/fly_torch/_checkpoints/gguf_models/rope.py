"""The keys and tensors of a rotation, as `rope_parameters`: a saved config then holds it whole."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from fly_torch._checkpoints.gguf_models.keys import Keys

Parameters = dict[str, Any]
_LLAMA3 = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
# Gemma 4's files stop a pair from rotating with a divisor of 1e30.
_STILL = 1e29


def _take_divisors(keys: Keys, name: str, width: int) -> Tensor | None:
    if (stored := keys.tensors.pop(name, None)) is None:
        return None
    if stored.shape != (width // 2,) or not (divisors := stored.decoded()).gt(0).all():
        raise ValueError(f"expected {name} of {keys.file.path} to be {width // 2} positive numbers")
    return divisors


def _effect(parameters: Parameters, width: int) -> tuple[Tensor, float]:
    """What each frequency is divided by, and what the rotated values are multiplied by."""
    if parameters["rope_type"] == "default":
        return torch.ones(width // 2), 1.0
    config = LlamaConfig(head_dim=width)
    config.rope_parameters = dict(parameters)
    frequencies, gain = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config)
    return parameters["rope_theta"] ** -(torch.arange(0, width, 2) / width) / frequencies, gain


def _yarn(keys: Keys, factor: float, original: int, truncates: bool) -> Parameters:
    keys.choice("rope.scaling.yarn_ext_factor", 1, -1)
    parameters = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1.0),
        "truncate": keys.flag("rope.scaling.yarn_truncate", truncates),
    }
    gain = keys.number("rope.scaling.yarn_attn_factor", None)
    # The converter also puts a config's `attn_factor` here, the reciprocal of the usual gain, which
    # neither transformers nor llama.cpp applies.
    if gain and not math.isclose(gain * (1 + 0.1 * math.log(factor)), 1, rel_tol=1e-5):
        parameters["attention_factor"] = gain
    return parameters


def _by_name(divisors: Tensor, theta: float, width: int) -> Parameters | None:
    """The kinds that transformers computes once, where `longrope` chooses in every step."""
    turning = int((divisors < _STILL).sum())
    proportional = {"rope_type": "proportional", "partial_rotary_factor": 2 * turning / width}
    llama3 = _LLAMA3 | {"factor": float(divisors.max())}
    for kind in ({"rope_type": "default"}, llama3, proportional):
        parameters = kind | {"rope_theta": theta}
        effect = _effect(parameters, width)[0]
        if torch.allclose(effect.clamp(max=_STILL), divisors.clamp(max=_STILL), rtol=1e-5):
            return parameters
    return None


def read_rope(
    keys: Keys, head: int, partial: bool = False, as_lists: bool = False, truncates: bool = True
) -> Parameters:
    """`partial` if the model can rotate a part of each head, and `as_lists` if it knows no scaling
    but `longrope`."""
    name = "rope.dimension_count"
    width = keys.size(name, head) if partial else keys.choice(name, head)
    if width % 2 or width > head:
        raise keys.refusal(name, f"even, and at most a head's {head}")
    width, theta = int(width), keys.number("rope.freq_base", 10000.0)
    if theta <= 1:
        raise keys.refusal("rope.freq_base", "above 1")
    kind = keys.choice("rope.scaling.type", "linear", "none", "yarn", "longrope")
    older = keys.number("rope.scale_linear", 0, or_zero=True)
    factor = keys.number("rope.scaling.factor", older, or_zero=True) or 1.0
    gain = keys.number("rope.scaling.attn_factor", 1.0)
    context = keys.size("context_length", 1 << 32)
    original = keys.size("rope.scaling.original_context_length", 0, least=0) or context

    parameters: Parameters = {"rope_type": "default"}
    yarn = _yarn(keys, factor, original, truncates)
    if kind == "yarn":
        parameters = yarn
    elif kind != "none" and factor != 1:
        parameters = {"rope_type": "linear", "factor": factor}
    parameters["rope_theta"] = theta

    short = long = _take_divisors(keys, "rope_freqs.weight", width)
    if short is None:
        short = _take_divisors(keys, "rope_factors_short.weight", width)
        long = _take_divisors(keys, "rope_factors_long.weight", width)
    if (short is None) != (long is None) or (kind == "longrope" and short is None):
        raise ValueError(
            f"longrope needs rope_factors_short.weight and rope_factors_long.weight, and "
            f"{keys.file.path} lacks one or both: load the model from safetensors"
        )

    is_plain = parameters["rope_type"] == "default" and gain == 1
    if short is not None or gain != 1 or (as_lists and not is_plain):
        is_named = is_plain and short is long and width == head and not as_lists
        if is_named and short is not None and (named := _by_name(short, theta, width)):
            return named
        divisors, own_gain = _effect(parameters, width)
        parameters = {
            "rope_type": "longrope",
            "rope_theta": theta,
            "short_factor": (divisors if short is None else divisors * short).tolist(),
            "long_factor": (divisors if long is None else divisors * long).tolist(),
            "factor": max(context / original, 1.0),
            "attention_factor": gain * own_gain,
            "original_max_position_embeddings": original,
        }
    if partial:
        # transformers rounds the product down.
        exact = int(head * (width / head)) == width
        parameters["partial_rotary_factor"] = (width if exact else width + 0.5) / head
    return parameters
