"""Peak memory while `from_pretrained` loads a checkpoint and every weight is read once, and its
time for expert models of up to 50,000 tensors."""

import argparse
import ctypes
import gc
import json
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import fly_torch
import safetensors.torch
import torch
import transformers
from llamas import small_model
from processes import side_by_side
from report import Row, Tables, main, print_table
from torch import Tensor

EXPERTS, WIDTH, INNER, GROUP = 128, 512, 256, 128
# A GPTQ layer has 1,549 tensors.
EXPERT_MODELS = [("gptq", 4), ("gptq", 16), ("gptq", 33), ("awq", 8), ("fp8", 8)]


def stored_parts(method: str, n: int, k: int) -> dict[str, Tensor]:
    def words(*shape: int) -> Tensor:
        return torch.randint(1 << 31, shape, dtype=torch.int32)

    if method == "fp8":
        codes = words(n, k // 4).view(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": torch.rand(n // GROUP, k // GROUP)}
    parts = {"qzeros": words(k // GROUP, n // 8), "scales": torch.rand(k // GROUP, n).half()}
    if method == "awq":
        return parts | {"qweight": words(k, n // 8)}
    return parts | {"qweight": words(k // 8, n), "g_idx": torch.arange(k).int() // GROUP}


def write_expert_model(folder: Path, method: str, layers: int) -> Path:
    """A Qwen3-MoE with random experts, which are stored one by one."""
    sizes: dict[str, Any] = {"hidden_size": WIDTH, "moe_intermediate_size": INNER}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    sizes |= {"num_experts": EXPERTS, "num_hidden_layers": layers, "vocab_size": 1024}
    config = transformers.Qwen3MoeConfig(**sizes, dtype="float16")
    with torch.device("meta"):
        state = transformers.Qwen3MoeForCausalLM(config).state_dict()
    tensors = {key: torch.ones(it.shape).half() for key, it in state.items() if it.ndim < 3}
    shapes = {"gate": (INNER, WIDTH), "up": (INNER, WIDTH), "down": (WIDTH, INNER)}
    for name, shape in shapes.items():
        parts = stored_parts(method, *shape)
        tensors |= {
            f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj.{ending}": part.clone()
            for layer in range(layers)
            for expert in range(EXPERTS)
            for ending, part in parts.items()
        }
    settings: dict[str, Any] = {"bits": 4, "group_size": GROUP}
    if method == "fp8":
        settings = {"weight_block_size": [GROUP, GROUP]}
    stored = config.to_diff_dict() | {"quantization_config": settings | {"quant_method": method}}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(stored))
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return folder


def resident_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def load(path: Path, warm_up: Path, format: str | None = None) -> Row:
    options: dict[str, Any] = {"quantization_config": format and fly_torch.FlyConfig(format)}
    # The first load imports the model's code, and compiles what repacking needs.
    fly_torch.from_pretrained(warm_up, **options)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, start = resident_bytes("VmRSS"), time.process_time()
    model = fly_torch.from_pretrained(path, **options)
    seconds = time.process_time() - start
    for tensor in model.state_dict().values():
        tensor.flatten().view(torch.uint8).max()
    peak = resident_bytes("VmHWM") - before
    files = [path] if path.is_file() else list(path.glob("*.safetensors"))
    size = sum(each.stat().st_size for each in files)
    row = {"stored MB": size / 1e6, "peak / size": peak / size, "CPU s": seconds}
    if path.is_dir():
        count = sum(len(safetensors.safe_open(each, "pt").keys()) for each in files)
        row |= {"tensors": count, "us each": seconds / count * 1e6}
    return row


def measure_expert_models() -> dict[str, Row]:
    rows = {}
    for method, layers in EXPERT_MODELS:
        with tempfile.TemporaryDirectory() as folder:
            paths = [write_expert_model(Path(folder, str(it)), method, it) for it in (layers, 1)]
            rows[f"{method}, {layers} layers"] = side_by_side(load, [paths])[0]
    return rows


def measure(device: str, options: Any) -> Tables:
    if device != "cpu":
        return {}
    with tempfile.TemporaryDirectory() as folder:
        paths = options.checkpoints or [Path(folder, "int4")]
        rows = {}
        if not options.checkpoints:
            model, dense = small_model("bf16"), Path(folder, "dense")
            model.save_pretrained(dense)
            fly_torch.quantize_(model, "int4").save_pretrained(paths[0])
            rows["bf16, packed as it loads"] = side_by_side(load, [[dense, dense, "int4"]])[0]
        rows |= {path.name: side_by_side(load, [[path, path]])[0] for path in paths}
    rows |= {} if options.checkpoints else measure_expert_models()

    def missed(name: str, row: Row) -> list[str]:
        least = rows.get("gptq, 4 layers")
        is_slow = least and name.startswith("gptq, ") and row["us each"] > 1.5 * least["us each"]
        return ["memory"] * (row["peak / size"] > 1.3) + ["linear time"] * bool(is_slow)

    print_table("cpu: loading", rows, missed)
    return {"cpu: loading": rows}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", nargs="*", type=Path, help="folders or GGUF files")
    main(parser, "loading", measure)
