"""`generate` as a user calls it, plain and after `compile_`, by the wall clock."""

import functools
import gc
import os
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import fly_torch
import torch
from fly_torch._integrations import generation
from llamas import describe, model_for
from plot import plot_bars
from processes import alone, side_by_side
from report import Row, Tables, print_table
from torch import Tensor
from torch.autograd import DeviceType

VARIANTS = {"cuda": ["bf16", "int4", "mxfp4", "q4_k_m"], "cpu": ["bf16", "int4", "mxfp4"]}
# Of the prompt, and new.
TOKENS = {"cuda": (512, 256), "cpu": (64, 32)}
# Plain `generate` is bound by Python, and a bare step is the same each time: a few tokens will do.
FEW_TOKENS = 32
ROUNDS = 3
# With what each adds to a column's name.
BATCHES = {"cuda": {1: "", 16: " 16"}, "cpu": {1: ""}}
# By this token, all is compiled and recorded.
READY = 4
# Seconds to the first token and to that one, with empty caches and with full ones.
COLD, WARM = ("cold 1st", "cold 4th"), ("warm 1st", "warm 4th")
SPEEDS = ("plain", "compile_", "bare")


@dataclass
class _Watcher:
    """transformers reads a processor's signature at every token, which is slow for a function."""

    prompt: int
    after_token: Callable[[int], Any]

    def __call__(self, so_far: Tensor, scores: Tensor) -> Tensor:
        self.after_token(so_far.shape[1] - self.prompt)
        return scores


def generate(
    model: Any, batch: int, count: int, after_token: Callable[[int], Any], cache: Any = None
) -> None:
    """The prompt is one token more than a cache holds."""
    length = TOKENS[model.device.type][0] if cache is None else cache.get_seq_length() + 1
    ids = torch.randint(1000, (batch, length), device=model.device)

    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": [], "pad_token_id": 0}
    options |= {} if cache is None else {"past_key_values": cache}
    watcher = _Watcher(ids.shape[1], after_token)
    model.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=[watcher], **options)


def tokens_a_second(model: Any, batch: int, count: int | None = None, cache: Any = None) -> float:
    """From the first new token to the last, so with the recording of graphs."""
    count, times = count or TOKENS[model.device.type][1], []

    def note(position: int) -> None:
        if position in (0, count - 1):
            getattr(torch, model.device.type).synchronize()
            times.append(time.perf_counter())

    with alone():
        generate(model, batch, count, note, cache)
    return batch * (count - 1) / (times[1] - times[0])


def bare_tokens_a_second(model: Any, batch: int, cache: Any = None) -> float:
    """The recorded step and an argmax, with none of transformers' loop. The position stays the
    same, which saves nothing: attention reads the whole buffer."""
    count, took = FEW_TOKENS, []

    def repeat_step(position: int) -> None:
        if position != READY:
            return
        step: Any = generation.current(model._fly_generation).step  # type: ignore[union-attr]
        if step is None or step.replayer.play is None:
            raise SystemExit("the step is not replayed: see the warning")
        ids = step.inputs["input_ids"]
        ids.cpu()
        start = time.perf_counter()
        for _ in range(count):
            _, outputs = step.replayer.play()
            torch.argmax(outputs["logits"], dim=-1, out=ids)
        ids.cpu()
        took.append(time.perf_counter() - start)

    with alone():
        generate(model, batch, READY + 1, repeat_step, cache)
    return batch * count / took[0]


def _kind_of(name: str) -> str:
    if any(word in name for word in ("attention", "sdpa", "fmha")):
        return "attention"
    return "ours" if name.startswith(("fly_", "fly::")) else "other ops"


def where_time_goes(model: Any, batch: int = 1, cache: Any = None) -> Row:
    """Microseconds of a token in each kind of kernel."""
    first, last, on_gpu = READY, READY + 8, model.device.type == "cuda"
    activity = torch.profiler.ProfilerActivity
    profiler = torch.profiler.profile(activities=[activity.CUDA if on_gpu else activity.CPU])

    def switch(position: int) -> None:
        if position in (first, last):
            getattr(torch, model.device.type).synchronize()
            (profiler.start if position == first else profiler.stop)()

    with alone():
        generate(model, batch, last + 1, switch, cache)
    spent: Counter[str] = Counter()
    if on_gpu:
        kernels = [it for it in profiler.events() if it.device_type == DeviceType.CUDA]
        done = 0.0
        # A kernel that starts early counts from the end of the one before it.
        for kernel in sorted(kernels, key=lambda it: it.time_range.end):
            spent[_kind_of(kernel.name)] += kernel.time_range.end - max(
                done, kernel.time_range.start
            )
            done = kernel.time_range.end
    else:
        for op in profiler.key_averages():
            if op.key.startswith(("aten::", "fly::")):
                spent[_kind_of(op.key)] += op.self_cpu_time_total
    return {kind: spent[kind] / (last - first) for kind in ("ours", "attention", "other ops")}


def _seconds_to_start(model: Any) -> tuple[float, float]:
    """To the first token, and to the one by which all is ready."""
    times = []

    def note(_position: int) -> None:
        getattr(torch, model.device.type).synchronize()
        times.append(time.perf_counter())

    with alone():
        start = time.perf_counter()
        generate(fly_torch.compile_(model), 1, READY, note)
    return times[0] - start, times[-1] - start


def _use_caches(folder: str) -> None:
    os.environ.update(FLY_TORCH_CACHE=f"{folder}/fly", TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor")
    # The driver compiles our PTX, and has a cache of its own.
    os.environ.update(CUDA_CACHE_DISABLE="0", CUDA_CACHE_PATH=f"{folder}/cuda")


def run_cold(device: str, variant: str, options: Any, folder: str) -> Row:
    speeds: Row = {}

    def note(column: str, value: float) -> None:
        speeds[column] = value
        print(f"{variant}, {column}: {value:.1f}", flush=True)

    def median(speed: Callable[[Any, int], float], model: Any, batch: int) -> float:
        generate(model, batch, READY, int)
        return statistics.median(speed(model, batch) for _ in range(ROUNDS))

    _use_caches(folder)
    model = model_for(device, variant, options.layers)
    for column, seconds in zip(COLD, _seconds_to_start(model), strict=True):
        note(column, seconds)
    for batch, suffix in BATCHES[device].items():
        note(f"compile_{suffix}", median(tokens_a_second, model, batch))
        note(f"bare{suffix}", median(bare_tokens_a_second, model, batch))
    del model
    gc.collect()
    plain = model_for(device, variant, options.layers)
    note("GB", sum(it.nbytes for key, it in plain.state_dict().items() if "embed" not in key) / 1e9)
    note("plain", median(functools.partial(tokens_a_second, count=FEW_TOKENS), plain, 1))
    return {"plain": speeds["plain"]} | speeds


def run_warm(device: str, variant: str, options: Any, folder: str) -> Row:
    """The profiler comes last, as it may slow all later launches."""
    _use_caches(folder)
    model = model_for(device, variant, options.layers)
    start = dict(zip(WARM, _seconds_to_start(model), strict=True))
    print(variant, start, flush=True)
    return start | where_time_goes(model)


def missed(device: str, rows: dict[str, Row], variant: str, row: Row) -> list[str]:
    if variant == "bf16":
        return []
    targets = {"plain no slower than bf16": row["plain"] >= rows["bf16"]["plain"]}
    if device == "cuda":
        best = rows["int4"]["bare"] * rows["int4"]["GB"]
        targets |= {
            "500 tokens/s": variant != "int4" or row["bare"] >= 500,
            "5,000 at batch 16": variant != "int4" or row["bare 16"] >= 5000,
            "85% of int4 for its bytes": row["bare"] * row["GB"] >= 0.85 * best,
            "80% of the bare step": row["compile_"] >= 0.8 * row["bare"],
            "80% of it at batch 16": row["compile_ 16"] >= 0.8 * row["bare 16"],
            "20 s cold": row[COLD[0]] < 20,
            "5 s warm": row[WARM[0]] < 5,
        }
    return [name for name, is_met in targets.items() if not is_met]


def measure(device: str, options: Any) -> Tables:
    variants = VARIANTS[device]
    if device == "cpu":
        # Inductor's pool of workers would start up on the cores that are being timed.
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        cases = [(device, it, options, f"{folder}/{it}") for it in variants]
        speeds, spent = (
            dict(zip(variants, side_by_side(run, cases), strict=True))
            for run in (run_cold, run_warm)
        )
    for variant, row in spent.items():
        speeds[variant] |= {column: row.pop(column) for column in WARM}
        row["the rest"] = 1e6 / speeds[variant]["compile_"] - sum(row.values())
    title = f"{device}: generate, {describe(device, options.layers)}"
    tables = {f"{title}, tokens/s": speeds, f"{title}, microseconds of a token": spent}
    first, second = tables
    print_table(first, speeds, functools.partial(missed, device, speeds))
    print_table(second, spent, lambda *_: [])
    bars = {it: {column: row[column] for column in SPEEDS} for it, row in speeds.items()}
    panels = {"tokens a second": bars, "microseconds of a token, after compile_": spent}
    plot_bars(panels, title, options.output / f"generate-{device}.png")
    return tables
