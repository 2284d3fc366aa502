"""The perplexity of a packed model, token by token through `generate`, before and after `compile_`.
Both round differently, so both are set against the same packed weights in float32. So is each
format of a cache, and each mode of activations."""

import argparse
import copy
from pydoc_data.topics import topics
from typing import Any

import fly_torch
import torch
import torch.nn.functional as F
import transformers
from fly_torch._ops.activations import PUBLIC_MODES
from llamas import SMALL_MODEL, small_model
from report import Row, Tables, main, print_table
from torch import Tensor

TOPICS, LENGTH = ("compound", "specialnames", "types"), 128
CACHES = ["int8", "gguf_q8_0", "int4", "gguf_q4_0", "nf4"]


def _losses_in_generate(model: Any, ids: Tensor, format: str | None) -> Tensor:
    losses = []

    def follow_the_text(so_far: Tensor, scores: Tensor) -> Tensor:
        wanted = ids[:, so_far.shape[1]]
        losses.append(F.cross_entropy(scores, wanted, reduction="none"))
        return F.one_hot(wanted, scores.shape[1]).float()

    start, options = ids[:, :1], {"do_sample": False, "eos_token_id": [], "pad_token_id": 0}
    if format:
        options["past_key_values"] = fly_torch.PackedCache(model.config, format)
    model.generate(
        start,
        attention_mask=torch.ones_like(start),
        max_new_tokens=LENGTH,
        logits_processor=[follow_the_text],
        **options,
    )
    return torch.stack(losses, dim=1).flatten()


def _losses_at_once(model: Any, ids: Tensor) -> Tensor:
    return F.cross_entropy(model(ids[None, :-1]).logits[0].float(), ids[1:], reduction="none")


@torch.no_grad()
def measure(device: str, options: Any) -> Tables:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL)
    text = " ".join(" ".join(topics[each] for each in TOPICS).split())
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"], device=device)
    ids = tokens.unfold(0, LENGTH + 1, LENGTH)[: options.chunks]
    model = small_model("int4").to(device)
    wide = copy.deepcopy(model).float()
    losses = {"float32": torch.cat([_losses_at_once(wide, each) for each in ids])}
    caches = {"plain": None, "compile_": None} | {f"{it} cache": it for it in options.caches}
    for name, format in caches.items():
        model = fly_torch.compile_(model) if name == "compile_" else model
        batches = ids.split(options.batch)
        losses[name] = torch.cat([_losses_in_generate(model, it, format) for it in batches])
    for mode in options.activations:
        narrow = small_model(f"int4,{mode}").to(device)
        losses[f"{mode} activations"] = torch.cat([_losses_at_once(narrow, each) for each in ids])

    def row(own: Tensor) -> Row:
        figures = {"perplexity": own.mean().exp()}
        for name, other in (("float32", losses["float32"]), ("plain", losses["plain"])):
            figures[f"% > {name}"] = 100 * (own - other).mean().expm1()
            figures[f"+- {name}"] = 100 * (own - other).std() / len(own) ** 0.5
        return {name: float(value) for name, value in figures.items()}

    title = f"{device}: {SMALL_MODEL} in int4, {ids[:, 1:].numel()} tokens, with standard errors"
    rows = {name: row(each) for name, each in losses.items()}
    print_table(
        title,
        rows,
        lambda name, row: ["0.5%"] * (name == "compile_" and abs(row["% > plain"]) > 0.5),
    )
    return {title: rows}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, default=32, help=f"of {LENGTH} tokens")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--caches", nargs="*", default=CACHES, help="formats of a PackedCache")
    parser.add_argument("--activations", nargs="*", default=PUBLIC_MODES, help="modes")
    main(parser, "perplexities", measure)
