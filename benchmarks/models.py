"""Whole models, packed and not: tokens a second, peak memory and compile time. `generate` is timed
as a user calls it; the other phases time one compiled call of the model."""

import argparse
import contextlib
import functools
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import generating
import torch
import transformers
from llamas import describe, model_for
from processes import alone, side_by_side
from report import Row, Tables, main, print_table
from torch import Tensor

VARIANTS = {"cuda": ["bf16", "tinygemm", "int4", "mxfp4"], "cpu": ["fp32", "bf16", "int4", "mxfp4"]}
# Prefill on a GPU has these too, with a target of their own.
NARROW_VARIANTS, NARROW_OVER_BF16 = ["int4,int8", "int4,fp8", "fly.fp8,fp8"], 1.4
# The batch of each. Prefill takes one long prompt.
PHASES = {"decode-1": 1, "decode-16": 16, "prefill": 1}
PREFILL_TOKENS = {"cuda": 2048, "cpu": 256}
# All of a decode fits the cache.
CACHE_TOKENS, PROMPT_TOKENS, STEPS, ROUNDS = 256, 64, 20, 9
OVER_BF16_ON_GPU = {"decode-1": 1.8, "decode-16": 1.5, "prefill": 1 / 1.25}


def seconds(work: Callable[[], Tensor], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        result = work()
    result.cpu()
    return (time.perf_counter() - start) / calls


@torch.no_grad()
def run_case(device: str, variant: str, phase: str, options: Any, folder: str) -> Row:
    os.environ.update(FLY_TORCH_CACHE=f"{folder}/fly", TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor")
    model = model_for(device, variant, options.layers)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()

    def next_token(ids: Tensor, cache: Any) -> Any:
        return model(ids, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)

    decodes = phase != "prefill"
    mode = "reduce-overhead" if device == "cuda" and decodes else None
    compiled = torch.compile(
        next_token, backend=options.backend, mode=mode, fullgraph=True, disable=options.eager
    )
    length = PROMPT_TOKENS if decodes else PREFILL_TOKENS[device]
    ids, cache = torch.randint(1000, (PHASES[phase], length), device=device), None
    if decodes:
        cache = transformers.StaticCache(model.config, max_cache_len=CACHE_TOKENS)
        ids = next_token(ids, cache)

    def step() -> Tensor:
        token: Tensor = compiled(ids, cache)
        return ids.copy_(token) if decodes else token

    def turn() -> float:
        with alone():
            return seconds(step, STEPS if decodes else 1)

    with contextlib.nullcontext() if options.together else alone():
        first = seconds(step, 1)
        # A CUDA graph is recorded in the calls after the first.
        seconds(step, 3)
    took = statistics.median(turn() for _ in range(ROUNDS))
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = resident if device == "cpu" else torch.cuda.max_memory_allocated()
    return {"tokens/s": ids.numel() / took, "peak MB": peak / 1e6, "cold s": first}


def missed(device: str, phase: str, rows: dict[str, Row], variant: str, row: Row) -> list[str]:
    if variant in NARROW_VARIANTS:
        factors = {"bf16": NARROW_OVER_BF16}
    elif variant not in ("int4", "mxfp4"):
        factors = {}
    elif device == "cpu":
        factors = {"fp32": 1.0, "bf16": 1.0} if phase == "decode-1" else {}
    else:
        factors = {"bf16": OVER_BF16_ON_GPU[phase], "tinygemm": float(phase == "decode-1")}
    return [
        f"{factor:.2g} x {peer}"
        for peer, factor in factors.items()
        if row["tokens/s"] < factor * rows[peer]["tokens/s"]
    ]


def measure(device: str, options: Any) -> Tables:
    model = describe(device, options.layers)
    # A shared CPU's speed drifts by more than the variants differ, so they must take turns.
    take_turns = options.together or device == "cpu"
    tables: Tables = {}
    for phase in options.phases:
        if phase == "generate":
            tables |= generating.measure(device, options)
            continue
        title = f"{device}: {phase}, {model}, {'eager' if options.eager else options.backend}"
        rows = tables[title] = {}
        timed = VARIANTS[device] + NARROW_VARIANTS * (device == "cuda" and phase == "prefill")
        for variants in [timed] if take_turns else zip(timed):
            with tempfile.TemporaryDirectory() as folder:
                cases = [(device, each, phase, options, f"{folder}/{each}") for each in variants]
                cold, warm = side_by_side(run_case, cases), side_by_side(run_case, cases)
            for variant, first, second in zip(variants, cold, warm, strict=True):
                rows[variant] = first | {"warm s": second["cold s"]}
        print_table(title, rows, functools.partial(missed, device, phase, rows))
    return tables


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    phases = ["generate", *PHASES]
    parser.add_argument("--phases", nargs="+", choices=phases, default=phases)
    parser.add_argument("--layers", type=int, default=32, help="of the GPU's model")
    parser.add_argument("--backend", choices=["fly", "inductor"], default="fly")
    parser.add_argument("--eager", action="store_true", help="without torch.compile")
    parser.add_argument(
        "--together", action="store_true", help="compile a phase's variants at once, in 40 GB"
    )
    main(parser, "models", measure)
