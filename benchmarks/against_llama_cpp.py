"""One GGUF file on a CPU: `generate` and a prompt, beside llama.cpp on the same threads. Its
`llama-quantize` and `llama-bench` must be on the PATH."""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import fly_torch
import gguf
import torch
import transformers
from report import Row, Tables, main, print_table

# Llama-3.2-1B's, with half of its layers.
VOCABULARY, HIDDEN, INNER, HEADS, KEY_HEADS, LAYERS = 128256, 2048, 8192, 32, 8, 8
PROMPT, NEW_TOKENS = 256, 64


def _write_dense(path: Path) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(LAYERS)
    writer.add_context_length(2048)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(INNER)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KEY_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(VOCABULARY)
    writer.add_tokenizer_model("none")
    keys = HIDDEN // HEADS * KEY_HEADS
    block = dict.fromkeys(["attn_q", "attn_output"], (HIDDEN, HIDDEN))
    block |= dict.fromkeys(["attn_k", "attn_v"], (keys, HIDDEN))
    block |= dict.fromkeys(["ffn_gate", "ffn_up"], (INNER, HIDDEN)) | {"ffn_down": (HIDDEN, INNER)}
    matrices = {f"blk.{at}.{name}": it for at in range(LAYERS) for name, it in block.items()}
    for name, shape in (matrices | {"token_embd": (VOCABULARY, HIDDEN)}).items():
        writer.add_tensor(f"{name}.weight", (torch.randn(shape) * 0.02).half().numpy())
    norms = [f"blk.{at}.{name}" for at in range(LAYERS) for name in ("attn", "ffn")]
    for name in [*norms, "output"]:
        writer.add_tensor(f"{name}_norm.weight", torch.ones(HIDDEN).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _llama(program: str, *arguments: object) -> str:
    command = [f"llama-{program}", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _theirs(path: Path) -> Row:
    work = ["-p", PROMPT, "-n", NEW_TOKENS, "-t", torch.get_num_threads()]
    prefill, decode = json.loads(_llama("bench", "-m", path, *work, "-r", 1, "-o", "json"))
    return {"generate": decode["avg_ts"], "prefill": prefill["avg_ts"]}


class _Clock(transformers.generation.BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _value: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _token_times(model: Any, prompt: int, count: int) -> list[float]:
    """From the call of `generate`."""
    ids, start, clock = torch.randint(1000, (1, prompt)), time.perf_counter(), _Clock()
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": [], "pad_token_id": 0}
    model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **options)
    # The prompt comes first.
    return [each - start for each in clock.times[1:]]


def _ours(model: Any) -> Row:
    first, *_, last = _token_times(model, 2, NEW_TOKENS + 1)
    return {
        "generate": NEW_TOKENS / (last - first),
        "prefill": PROMPT / _token_times(model, PROMPT, 1)[0],
    }


def _in_turns(runs: dict[str, Callable[[], Row]], rounds: int) -> dict[str, Row]:
    """The first round compiles."""
    _, *timed = [{name: run() for name, run in runs.items()} for _ in range(rounds + 1)]
    return {
        name: {each: statistics.median(it[name][each] for it in timed) for each in timed[0][name]}
        for name in runs
    }


def _missed(rows: dict[str, Row], name: str, row: Row) -> list[str]:
    return [each for each in row if name == "fly, int8" and row[each] < rows["llama.cpp"][each]]


def measure(_device: str, options: Any) -> Tables:
    tables: Tables = {}
    with tempfile.TemporaryDirectory() as folder:
        dense = Path(folder, "dense.gguf")
        _write_dense(dense)
        for mix in options.mixes:
            path = Path(folder, f"{mix}.gguf")
            _llama("quantize", dense, path, mix)
            runs: dict[str, Callable[[], Row]] = {"llama.cpp": partial(_theirs, path)}
            for name, mode in {"fly, int8": "int8", "fly": None}.items():
                model = fly_torch.from_pretrained(path, dtype=torch.bfloat16, activations=mode)
                runs[name] = partial(_ours, fly_torch.compile_(model))
            title = f"cpu: {mix}, Llama-3.2-1B's shapes in {LAYERS} layers, tokens a second"
            rows = tables[title] = _in_turns(runs, options.rounds)
            print_table(title, rows, partial(_missed, rows))
    return tables


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mixes", nargs="+", default=["Q4_0", "Q4_K_M"])
    parser.add_argument("--rounds", type=int, default=9)
    main(parser, "against_llama_cpp", measure, devices=["cpu"])
