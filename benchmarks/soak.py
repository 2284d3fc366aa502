"""Many generations of changing lengths and batches: memory must stay flat, and nothing may compile
once each power of two has been met."""

import argparse
import gc
import os
import random
from pathlib import Path
from typing import Any

import fly_torch
import psutil
import torch
import transformers
from report import Row, Tables, main, print_table
from torch._dynamo.utils import counters

LONGEST_PROMPT, LARGEST_BATCH, MOST_NEW_TOKENS, STAGES = 300, 8, 8, 4
SMALL: dict[str, Any] = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256}


def measure(device: str, options: Any) -> Tables:
    heads: dict[str, Any] = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, **heads, **SMALL)
    model: Any = transformers.LlamaForCausalLM(config).bfloat16().eval()
    model = fly_torch.compile_(fly_torch.quantize_(model, "int4").to(device))

    def generate(batch: int, length: int, count: int) -> None:
        ids = torch.randint(256, (batch, length), device=device)
        mask = torch.ones_like(ids)
        mask[0, : length // 2] = random.getrandbits(1)
        model.generate(
            ids, attention_mask=mask, max_new_tokens=count, eos_token_id=[], pad_token_id=0
        )

    def state() -> Row:
        gc.collect()
        used = (
            psutil.Process().memory_info().rss if device == "cpu" else torch.cuda.memory_reserved()
        )
        return {
            "MB": used / 1e6,
            "kernels": len(list(Path(os.environ["FLY_TORCH_CACHE"]).glob("*.kernel"))),
            "graphs": counters["stats"]["unique_graphs"],
        }

    random.seed(0)
    for batch in (1, 2, 4, LARGEST_BATCH):
        for length in (*(1 << each for each in range(9)), 3, LONGEST_PROMPT):
            generate(batch, length, 3)
    rows = {"the start": state()}
    for stage in range(1, STAGES + 1):
        for _ in range(options.generations // STAGES):
            generate(
                *(random.randint(1, it) for it in (LARGEST_BATCH, LONGEST_PROMPT, MOST_NEW_TOKENS))
            )
        rows[f"after {options.generations * stage // STAGES}"] = state()

    def missed(_: str, row: Row) -> list[str]:
        slack = {"MB": 1.05, "kernels": 1, "graphs": 1}
        return [
            f"{it} grew" for it, most in slack.items() if row[it] > most * rows["the start"][it]
        ]

    print_table(f"{device}: soak", rows, missed)
    return {f"{device}: soak": rows}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generations", type=int, default=2000)
    main(parser, "soak", measure)
