"""`perplexity`: every token of the text but the first is predicted once."""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from fly_torch._tools.commands.sources import Source, expect_known_tokens, longest_input

_USUAL_CONTEXT = 2048
# Widening all of a window's logits at once would take gigabytes.
_ROWS_AT_ONCE = 256


def _read_text(path: Path, encoding: str) -> str:
    try:
        text = path.read_text(encoding)
    except UnicodeError as error:
        raise ValueError(f"cannot read {path}, so name its --encoding: {error}") from None
    if "\0" in text:
        raise ValueError(f"{path} has zero bytes: if it is text, name its --encoding")
    if not text.strip():
        raise ValueError(f"{path} has no text")
    return text


def _windows(ids: Tensor, context: int, start_token: int | None) -> list[Tensor]:
    """A window's first token is not predicted. It is the last of the window before, or the start
    token if the text has one: some models make no sense of a window without that."""
    pieces = ids[1:].split(context - 1)
    firsts = ids[:1].expand(len(pieces)) if int(ids[0]) == start_token else ids[:: context - 1]
    return [torch.cat([first[None], piece]) for first, piece in zip(firsts, pieces, strict=False)]


def _total_loss(model: Any, window: Tensor) -> float:
    logits = model(input_ids=window[None], use_cache=False).logits[0, :-1]
    rows = zip(
        logits.split(_ROWS_AT_ONCE), window[1:].to(logits.device).split(_ROWS_AT_ONCE), strict=True
    )
    return sum(
        torch.nn.functional.cross_entropy(each.float(), wanted, reduction="sum").item()
        for each, wanted in rows
    )


def _context(model: Any, wanted: int | None) -> int:
    limit = longest_input(model)
    if wanted and limit and wanted > limit:
        raise ValueError(f"--context is {wanted}, but the model takes at most {limit} tokens")
    return wanted or min(limit or _USUAL_CONTEXT, _USUAL_CONTEXT)


def run(options: argparse.Namespace) -> None:
    text = _read_text(options.text, options.encoding)
    source = Source(options)
    model = source.language_model()
    tokenizer = source.tokenizer(model)
    if model.config.is_encoder_decoder:
        raise ValueError(f"{options.model} is a {type(model).__name__}, no causal language model")
    context = _context(model, options.context)
    ids = torch.tensor(tokenizer(text)["input_ids"][: options.max_tokens])
    if len(ids) < 2:
        raise ValueError("the --text has fewer than two tokens, so there is nothing to predict")
    expect_known_tokens(model, ids)
    total, count = 0.0, len(ids) - 1
    with torch.no_grad(), tqdm(total=count, desc="Scoring", unit="token") as bar:
        for window in _windows(ids, context, tokenizer.bos_token_id):
            total += _total_loss(model, window.to(model.device))
            bar.update(len(window) - 1)
    value = torch.tensor(total / count, dtype=torch.float64).exp()
    if not value.isfinite():
        raise ValueError(
            f"the model's loss in {model.dtype} is {total / count}: try another --dtype"
        )
    print(f"perplexity {value:.4f} ({count} tokens, in windows of {context})")
