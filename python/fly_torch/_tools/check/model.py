"""A small Llama with random weights, so that nothing is downloaded."""

import time
from typing import Any

import torch

from fly_torch import _C
from fly_torch._integrations.compiling import compile_
from fly_torch._nn.quantizing import quantize_

_TOKENS = 64
# Both round to bfloat16, at other places.
_BOUND = 2**-4


def _build(device: str) -> Any:
    import transformers

    width, layers = (512, 4) if device == "cpu" else (2048, 16)
    config = transformers.LlamaConfig(
        vocab_size=8 * width,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 256,
    )
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _generate(model: Any, count: int, **options: bool) -> Any:
    ids = torch.arange(3, 19, device=model.device)[None]
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    return model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths, **options
    )


def _tokens_a_second(model: Any) -> float:
    _generate(model, _TOKENS).cpu()
    start = time.perf_counter()
    _generate(model, _TOKENS).cpu()
    return _TOKENS / (time.perf_counter() - start)


@torch.no_grad()
def _check_steps(model: Any) -> None:
    """Against one pass over all the tokens, which is not compiled."""
    output = _generate(model, 8, output_logits=True, return_dict_in_generate=True)
    stepped = torch.stack(output.logits, 1).double()
    whole = model(output.sequences[:, :-1]).logits[:, -8:].double()
    if not (error := float((stepped - whole).norm() / whole.norm())) < _BOUND:
        raise RuntimeError(f"the logits' relative error is {error:.3g}, and its bound {_BOUND:.3g}")


def time_model(device: str) -> str:
    try:
        model = _build(device)
    except ModuleNotFoundError as error:
        return f"not run, as it needs {error.name}: install fly-torch[models]"
    millions, dense = model.num_parameters() / 1e6, _tokens_a_second(model)
    before = _C.launch_count()
    _check_steps(compile_(quantize_(model, "int4")))
    if _C.launch_count() == before:
        raise RuntimeError("none of our kernels ran")
    return (
        f"{millions:.0f} M weights: {_tokens_a_second(model):.0f} tokens/s in int4 with compile_, "
        f"{dense:.0f} in bfloat16 without"
    )
