"""`tune`: finds the fastest schedule of each of a model's products, on the GPU at hand."""

import argparse
from typing import Any

import torch
from tqdm import tqdm

from fly_torch import _C
from fly_torch._frontend.chips import target_of
from fly_torch._integrations.compiling import compile_
from fly_torch._integrations.disguises import packed_layers
from fly_torch._tools.commands.sources import Source
from fly_torch._tools.tune import products_run, tune


def _exercise(model: Any, batches: list[int]) -> None:
    compile_(model)
    for batch in batches:
        ids = torch.zeros(batch, 4, dtype=torch.long, device=model.device)
        lengths = {"min_new_tokens": 3, "max_new_tokens": 3}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)


def _label(first: _C.FirstCall) -> str:
    """The shapes of its largest tensor, and of the sizes that may change."""
    largest = max((each.sizes for each in first.inputs), key=lambda it: torch.Size(it).numel())
    return f"{len(first.inputs)} tensors up to {largest}, sizes {first.numbers}"


def run(options: argparse.Namespace) -> None:
    if options.device == "cpu":
        raise ValueError("tune needs a GPU: on a CPU a product has only one schedule")
    if not _C.cache_folder():
        raise ValueError("there is no cache to keep the winners in: set FLY_TORCH_CACHE")
    _C.check_chip(target_of(torch.device(options.device)))
    model = Source(options).language_model()
    if not packed_layers(model):
        raise ValueError(f"{options.model} has no packed layers: quantize it first")
    tune_model(model, options.batch)


def tune_model(model: Any, batches: list[int]) -> None:
    _exercise(model, batches)
    improved, products = 0, products_run(model.device)
    for first in tqdm(products, desc="Timing", unit="product", delay=1):
        outcome = tune(first, model.device)
        improved += outcome.kept < outcome.default
        tqdm.write(f"{outcome.default:9.1f} us -> {outcome.kept:9.1f} us  {_label(first)}")
    print(f"{improved} of {len(products)} products are faster. They are in {_C.cache_folder()}.")
