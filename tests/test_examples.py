"""The scripts in examples/."""

import functools
import re
import runpy
import sys

import torch
from fly_torch import _C
from support.paths import ROOT


def test_fine_tuning_on_a_packed_base_lowers_the_loss(capsys, monkeypatch, request):
    # Beside other test processes, a second thread mostly waits.
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    monkeypatch.setattr(sys, "argv", ["finetune.py", "--steps", "4"])
    launches = _C.launch_count()
    runpy.run_path(str(ROOT / "examples/finetune.py"), run_name="__main__")
    assert _C.launch_count() - launches >= 4 * 210
    packed, before, after, merged = map(float, re.findall(r": ([\d.]+)", capsys.readouterr().out))
    assert packed == 210
    assert after < 0.6 * before
    assert abs(merged - after) < 0.01
