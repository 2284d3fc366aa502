"""Peak memory while `from_pretrained` loads a checkpoint and every weight is read once."""

import argparse
import re
import tempfile
from pathlib import Path
from typing import Any

import fly_torch
import torch
from llamas import small_model
from processes import side_by_side
from report import Row, Tables, main, print_table


def resident_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def load(path: Path) -> Row:
    # The first load imports the model's code. Its files are mapped, so that costs no memory.
    fly_torch.from_pretrained(path)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes("VmRSS")
    model = fly_torch.from_pretrained(path)
    for tensor in model.state_dict().values():
        tensor.flatten().view(torch.uint8).max()
    peak = resident_bytes("VmHWM") - before
    files = [path] if path.is_file() else path.glob("*.safetensors")
    size = sum(each.stat().st_size for each in files)
    layer = max(
        each.in_features * each.out_features * model.dtype.itemsize
        for each in model.modules()
        if isinstance(each, fly_torch.PackedLinear)
    )
    return {"stored MB": size / 1e6, "peak MB": peak / 1e6, "limit MB": (1.3 * size + layer) / 1e6}


def measure(device: str, options: Any) -> Tables:
    if device != "cpu":
        return {}
    with tempfile.TemporaryDirectory() as folder:
        paths = options.checkpoints or [Path(folder, "int4")]
        if not options.checkpoints:
            small_model("int4").save_pretrained(paths[0])
        rows = {path.name: side_by_side(load, [[path]])[0] for path in paths}
    print_table("cpu: loading", rows, lambda _, row: ["limit"] * (row["peak MB"] > row["limit MB"]))
    return {"cpu: loading": rows}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", nargs="*", type=Path, help="folders or GGUF files")
    main(parser, "loading", measure)
