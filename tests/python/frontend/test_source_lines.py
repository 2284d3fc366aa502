"""Locations lead to the user's line, and change no kernel."""

import re

import fly_torch
import torch
from fly_torch._frontend.trace import run_natively, trace
from support.targets import random_bits


def shifted(a):
    low = a & 15
    return low >> 1


def shifted_elsewhere(a):
    return (a & 15) >> 1


def line_of(op, text):
    """Of the last op of that name in IR that has its locations as aliases."""
    alias = re.findall(rf"{op} .* loc\((#loc\d*)\)", text)[-1]
    return int(re.findall(rf'{alias} = loc\(".*test_source_lines.py":(\d+)', text)[-1])


def test_explain_shows_the_line_of_each_op():
    for function, offsets in ((shifted, [1, 2]), (shifted_elsewhere, [1, 1])):
        report = str(fly_torch.explain(function, random_bits(32)))
        lines = [line_of(op, report) for op in ("arith.andi", "arith.shrui")]
        assert lines == [function.__code__.co_firstlineno + each for each in offsets]


def test_the_log_has_the_line_in_every_stage(capfd, monkeypatch):
    monkeypatch.setenv("FLY_TORCH_LOG", "1")
    torch.compile(shifted, backend="fly")(random_bits(77))
    log = capfd.readouterr().err
    line = f'test_source_lines.py":{shifted.__code__.co_firstlineno + 2}:'
    for stage in ("after fusion", "after import", "after fly-schedule"):
        assert line in log.split(stage)[1].split("[fly-torch]")[0]


def test_like_code_on_other_lines_is_one_kernel():
    calls = []
    for function in (shifted, shifted_elsewhere):
        trace(function, [random_bits(32)], lambda call: calls.append(call) or run_natively(call))
    assert calls[0].description != calls[1].description
    assert calls[0].digest == calls[1].digest
    first, second = (
        fly_torch.explain(each, random_bits(32)).kernels[0] for each in (shifted, shifted_elsewhere)
    )
    assert (first.name, first.mlir, first.binary) == (second.name, second.mlir, second.binary)
