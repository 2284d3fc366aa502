"""Blocks with thousands of tokens, where packed weights can only hope to keep up with dense ones:
one of Flux's in Q4_K, and a LoRA step on one of Llama-3-8B's."""

import argparse
import copy
import functools
from collections.abc import Callable
from typing import Any

import fly_torch
import peft
import torch
import transformers
from diffusers.models.transformers.transformer_flux import FluxTransformerBlock
from fly_torch._tools.timing import host_times
from llamas import LLAMA_3_8B, packed
from report import Row, Tables, main, print_table
from torch import Tensor, nn

# Of an image, of its prompt, and of a training step.
TOKENS = {"cuda": (4096, 512, 2048), "cpu": (64, 16, 32)}
FLUX_HEADS, FLUX_DEPTH = 24, 128
# As in a model, a block is queued while the one before it runs.
BLOCKS_IN_A_ROW = {"cuda": 8, "cpu": 1}
OVER_DENSE = {"Flux": 1.1, "LoRA": 1.15}
Works = dict[str, Callable[[], Tensor]]


def _with_layers(model: nn.Module, convert: Callable[[nn.Linear], nn.Module]) -> nn.Module:
    model = copy.deepcopy(model)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear):
            new = convert(layer)
            new.bias = layer.bias
            model.set_submodule(name, new)
    return model


def _flux(device: str) -> Works:
    width = FLUX_HEADS * FLUX_DEPTH
    dense = FluxTransformerBlock(width, FLUX_HEADS, FLUX_DEPTH).bfloat16().requires_grad_(False)
    image, text = (torch.randn(1, count, width).bfloat16() for count in TOKENS[device][:2])
    time_step = torch.randn(1, width).bfloat16()

    def work(block: nn.Module) -> Callable[[], Tensor]:
        fly_torch.compile_(block)
        return torch.no_grad()(lambda: block(image, text, time_step)[1])

    ours = _with_layers(dense, lambda layer: packed(layer, "gguf_q4_k"))
    return {"bf16": work(dense), "fly": work(ours)}


def _bitsandbytes(layer: nn.Linear) -> nn.Module:
    from bitsandbytes.nn import Linear4bit

    peer = Linear4bit(layer.in_features, layer.out_features, False, torch.bfloat16, False, "nf4")
    peer.load_state_dict(layer.state_dict())
    return peer.to(layer.weight.device)


def _lora(device: str, with_peer: bool) -> Works:
    sizes: dict[str, Any] = LLAMA_3_8B | {"num_hidden_layers": 1, "vocab_size": 8}
    config = transformers.LlamaConfig(**sizes)
    dense = transformers.LlamaModel(config).bfloat16()
    # As in any block but the first, the input needs a gradient too.
    x = torch.randn(1, TOKENS[device][2], config.hidden_size).bfloat16().requires_grad_()
    models = {"bf16": dense, "fly": _with_layers(dense, lambda layer: packed(layer, "nf4"))}
    if with_peer:
        peer: Any = _with_layers(dense, _bitsandbytes)
        peer.is_loaded_in_4bit = True
        models["bitsandbytes"] = peer

    def work(base: Any) -> Callable[[], Tensor]:
        model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear"))
        wanted = [x, *(each for each in model.parameters() if each.requires_grad)]
        return lambda: torch.autograd.grad(model(inputs_embeds=x)[0].sum(), wanted)[0]

    return {name: work(model) for name, model in models.items()}


def _milliseconds(works: Works, count: int) -> Row:
    def in_a_row(work: Callable[[], Tensor]) -> None:
        [work() for _ in range(count)][-1].flatten()[0].item()

    ended = {name: functools.partial(in_a_row, work) for name, work in works.items()}
    return {name: time / count / 1e3 for name, time in host_times(ended, 7, calls=1).items()}


def missed(block: str, row: Row) -> list[str]:
    limits = {"bf16": OVER_DENSE[block], "bitsandbytes": 1.0}
    return [
        f"{factor} x {peer}"
        for peer, factor in limits.items()
        if peer in row and row["fly"] > factor * row[peer]
    ]


def measure(device: str, options: Any) -> Tables:
    with torch.device(device):
        blocks = {"Flux": _flux(device), "LoRA": _lora(device, not options.no_peer)}
    rows = {name: _milliseconds(works, BLOCKS_IN_A_ROW[device]) for name, works in blocks.items()}
    title = f"{device}: blocks, milliseconds"
    print_table(title, rows, missed if device == "cuda" else lambda *_: [])
    return {title: rows}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peer", action="store_true", help="without bitsandbytes")
    main(parser, "blocks", measure)
