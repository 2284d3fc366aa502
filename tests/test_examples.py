"""The scripts in examples/."""

import re
import runpy
import sys

from support.paths import ROOT


def test_fine_tuning_on_a_packed_base_lowers_the_loss(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["finetune.py", "--steps", "6"])
    runpy.run_path(str(ROOT / "examples/finetune.py"), run_name="__main__")
    before, after, merged = map(float, re.findall(r": ([\d.]+)", capsys.readouterr().out))
    assert after < before / 2
    assert abs(merged - after) < 0.01
