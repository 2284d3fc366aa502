"""`generate`: the model's answer goes to standard output as it is made, and nothing else does."""

import argparse
import sys
from typing import Any

import torch
from tqdm import tqdm
from transformers import TextStreamer

from fly_torch._integrations.compiling import compile_
from fly_torch._tools.commands.sources import Source, expect_known_tokens, longest_input


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, bar: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._bar = bar

    def put(self, value: Any) -> None:
        self._bar.update(not self.next_tokens_are_prompt)
        super().put(value)


def _encode(tokenizer: Any, options: argparse.Namespace) -> torch.Tensor:
    if tokenizer.chat_template and not options.raw:
        turns = {"system": options.system, "user": options.prompt}
        messages = [
            {"role": role, "content": text} for role, text in turns.items() if text is not None
        ]
        tokens = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True
        )
    elif options.system is not None:
        raise ValueError("--system needs a chat template: put that text in the --prompt")
    else:
        tokens = tokenizer(options.prompt)
    if not tokens["input_ids"]:
        raise ValueError("the --prompt is empty")
    return torch.tensor([tokens["input_ids"]])


def _room(model: Any, length: int, wanted: int) -> int:
    limit = longest_input(model)
    if not limit or model.config.is_encoder_decoder:
        return wanted
    if length >= limit:
        raise ValueError(f"the --prompt has {length} tokens, and the model takes {limit} in all")
    return min(wanted, limit - length)


def _sampling(options: argparse.Namespace) -> dict[str, Any]:
    if not options.temperature:
        return {"do_sample": False}
    settings = {"do_sample": True, "temperature": options.temperature, "top_p": options.top_p}
    return {name: value for name, value in settings.items() if value is not None}


def run(options: argparse.Namespace) -> None:
    source = Source(options)
    model = source.language_model()
    tokenizer = source.tokenizer(model)
    ids = _encode(tokenizer, options).to(model.device)
    expect_known_tokens(model, ids)
    count = _room(model, ids.shape[1], options.max_new_tokens)
    if not options.no_compile:
        compile_(model)
    torch.manual_seed(torch.seed() if options.seed is None else options.seed)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    # On a terminal, the text shows the progress.
    with tqdm(
        total=count, desc="Generating", unit="token", disable=sys.stdout.isatty(), delay=1
    ) as bar:
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            num_beams=1,
            num_return_sequences=1,
            streamer=_Streamer(tokenizer, bar),
            **_sampling(options),
        )
