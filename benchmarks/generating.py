"""`generate` as a user calls it, plain and after `compile_`, by the wall clock."""

import functools
import os
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import fly_torch
import torch
from llamas import describe, model_for
from plot import plot_bars
from processes import alone, side_by_side
from report import Row, Tables, print_table
from torch import Tensor

VARIANTS = {"cuda": ["bf16", "int4", "mxfp4", "q4_k_m"], "cpu": ["bf16", "int4", "mxfp4"]}
# Of the prompt, and new.
TOKENS = {"cuda": (512, 256), "cpu": (64, 32)}
ROUNDS = 3
SPEEDS = ("plain", "compile_")


def _generate(model: Any, batch: int, count: int, after_token: Callable[[int], Any]) -> None:
    ids = torch.randint(1000, (batch, TOKENS[model.device.type][0]), device=model.device)

    def watch(so_far: Tensor, scores: Tensor) -> Tensor:
        after_token(so_far.shape[1] - ids.shape[1])
        return scores

    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": [], "pad_token_id": 0}
    model.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=[watch], **options)


def _tokens_a_second(model: Any, batch: int) -> float:
    """From the first new token to the last, so with the recording of graphs."""
    count, times = TOKENS[model.device.type][1], []

    def note(position: int) -> None:
        if position in (0, count - 1):
            getattr(torch, model.device.type).synchronize()
            times.append(time.perf_counter())

    with alone():
        _generate(model, batch, count, note)
    return batch * (count - 1) / (times[1] - times[0])


def _kind_of(name: str) -> str:
    if name.startswith(("fly_", "fly::")):
        return "ours"
    return (
        "attention" if any(word in name for word in ("attention", "sdpa", "fmha")) else "other ops"
    )


def _where_time_goes(model: Any) -> Row:
    """Microseconds of a token in each kind of kernel."""
    first, last, on_gpu = 4, 12, model.device.type == "cuda"
    activity = torch.profiler.ProfilerActivity
    profiler = torch.profiler.profile(activities=[activity.CUDA if on_gpu else activity.CPU])
    switches = {first: profiler.start, last: profiler.stop}
    with alone():
        _generate(model, 1, last + 1, lambda position: switches.get(position, tuple)())
    spent: Counter[str] = Counter()
    for event in profiler.key_averages():
        if on_gpu or event.key.startswith(("aten::", "fly::")):
            own = event.self_device_time_total if on_gpu else event.self_cpu_time_total
            spent[_kind_of(event.key)] += own / (last - first)
    return {kind: spent[kind] for kind in ("ours", "attention", "other ops")}


def run_case(
    device: str, variant: str, options: Any, folder: str, is_warm: bool
) -> tuple[Row, Row]:
    os.environ.update(FLY_TORCH_CACHE=f"{folder}/fly", TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor")
    model = model_for(device, variant, options.layers)
    speeds: Row = {}
    if is_warm:
        with alone():
            start = time.perf_counter()
            _generate(fly_torch.compile_(model), 1, 3, int)
            return {"warm s": time.perf_counter() - start}, {}

    def median(model: Any, batch: int) -> float:
        with alone():
            _generate(model, batch, 3, int)
        return statistics.median(_tokens_a_second(model, batch) for _ in range(ROUNDS))

    # Up to the third token, by which all is compiled and recorded.
    with alone():
        start = time.perf_counter()
        _generate(fly_torch.compile_(model), 1, 3, int)
        speeds["cold s"] = time.perf_counter() - start
    speeds["compile_"] = median(model, 1)
    if device == "cuda":
        speeds["batch 16"] = median(model, 16)
    spent = _where_time_goes(model)
    spent["the rest"] = 1e6 / speeds["compile_"] - sum(spent.values())
    linear = [each for name, each in model.state_dict().items() if "embed" not in name]
    speeds["GB"] = sum(each.nbytes for each in linear) / 1e9
    del model, linear
    return {"plain": median(model_for(device, variant, options.layers), 1)} | speeds, spent


def missed(device: str, rows: dict[str, Row], variant: str, row: Row) -> list[str]:
    if variant == "bf16":
        return []
    targets = {"plain no slower than bf16": row["plain"] >= rows["bf16"]["plain"]}
    if device == "cuda":
        best = rows["int4"]["compile_"] * rows["int4"]["GB"]
        targets |= {
            "400 tokens/s": variant != "int4" or row["compile_"] >= 400,
            "4,000 at batch 16": variant != "int4" or row["batch 16"] >= 4000,
            "85% of int4 for its bytes": row["compile_"] * row["GB"] >= 0.85 * best,
            "20 s cold": row["cold s"] < 20,
            "5 s warm": row["warm s"] < 5,
        }
    return [name for name, is_met in targets.items() if not is_met]


def measure(device: str, options: Any) -> Tables:
    variants = VARIANTS[device]
    if device == "cpu":
        # Inductor's pool of workers would start up on the cores that are being timed.
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        cold, warm = (
            side_by_side(
                run_case, [(device, it, options, f"{folder}/{it}", again) for it in variants]
            )
            for again in (False, True)
        )
    speeds = {it: a[0] | b[0] for it, a, b in zip(variants, cold, warm, strict=True)}
    spent = {it: each[1] for it, each in zip(variants, cold, strict=True)}
    title = f"{device}: generate, {describe(device, options.layers)}"
    tables = {f"{title}, tokens/s": speeds, f"{title}, microseconds of a token": spent}
    first, second = tables
    print_table(first, speeds, functools.partial(missed, device, speeds))
    print_table(second, spent, lambda *_: [])
    bars = {it: {column: row[column] for column in SPEEDS} for it, row in speeds.items()}
    panels = {"tokens a second": bars, "microseconds of a token, after compile_": spent}
    plot_bars(panels, title, options.output / f"generate-{device}.png")
    return tables
