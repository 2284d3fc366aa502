import re
import subprocess
import sys

import pytest
import torch
from fly_torch._tools import check, timing
from fly_torch._tools.check import model, speeds, values
from support.targets import DEVICES

WITHOUT_TRANSFORMERS = """
import runpy, sys
sys.modules["transformers"] = None
runpy.run_module("fly_torch", run_name="__main__")
"""


def test_check_writes_one_report(tmp_path):
    command = [sys.executable, "-c", WITHOUT_TRANSFORMERS, "check", "--output", tmp_path / "report"]
    printed = subprocess.check_output(command, text=True)
    report = (tmp_path / "report").read_text()
    assert report in printed and "All is well" in report
    for part in ("device cpu", "q4_k product", "GB/s", "% of the bandwidth", "bfloat16 by "):
        assert part in report
    assert "not run, as it needs transformers" in report


def test_check_notices_wrong_values(monkeypatch):
    monkeypatch.setattr(
        values, "run_natively", lambda call: [each.zero_() for each in call.allocate_outputs()]
    )
    cases = [case for case in values.cases() if case[0].startswith("ternary")]
    monkeypatch.setattr(values, "cases", lambda: cases)
    monkeypatch.setattr(speeds, "batches", lambda _: [])
    monkeypatch.setattr(check, "time_model", lambda _: "")
    report = []
    assert not check.check("cpu", report.append)
    assert "".join(report).count("FAILED: RuntimeError") == len(cases) == 4


@pytest.mark.long
@pytest.mark.parametrize("device", DEVICES)
def test_a_small_model_is_checked_and_timed(device):
    assert re.search(
        r"\d+ tokens/s in int4 with compile_, \d+ in bfloat16", model.time_model(device)
    )


def test_copies_outgrow_the_cache_beyond_the_one_that_hip_tells_of(tmp_path, monkeypatch):
    for cache, (level, kib) in enumerate([(1, 32), (3, 262144), (2, 4096)]):
        path = tmp_path / f"2/caches/{cache}/properties"
        path.parent.mkdir(parents=True)
        path.write_text(f"level {level}\nsize {kib}\ncache_line_size 128\n")
    monkeypatch.setattr(timing, "_AMD_NODES", tmp_path)
    card = type("Card", (), {"L2_cache_size": 4 << 20})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    assert timing.last_level_cache("cuda:7") == 256 << 20
    assert len(timing.rotation(list, 32 << 20, "cuda:7")) == 24
