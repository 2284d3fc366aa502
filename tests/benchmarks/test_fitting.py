"""The fitting scripts find the constants that synthetic measurements were made from."""

import fit_batches
import fit_cycles
import fit_registers
import pytest
import torch
from fitting import constants_of, evaluate
from variants import Problem, variants_of

RANKS = [0, 1, 3, 5, 8]


@pytest.fixture(scope="module")
def variants():
    """NVIDIA decodes the first workload in pairs, and the second weight by weight."""
    problems = [Problem("int4", 4096, 512, 64), Problem("nf4", 2048, 1024, 8)]
    return {each: list(variants_of(each, "cpu", "sm_90", RANKS)) for each in problems}


def changed(constants):
    return {
        name: value * (0.7, 1.5)[position % 2]
        for position, (name, value) in enumerate(constants.items())
    }


def test_the_formulas_are_those_that_rank_the_schedules(variants):
    for ranked in variants.values():
        assert len({each.assembly for each in ranked}) == len(RANKS)
        formulas = [each.cycles for each in ranked]
        cycles = evaluate(formulas, constants_of(formulas)).tolist()
        assert cycles == sorted(cycles) and cycles[0] < cycles[-1]


def test_cycles(variants):
    cases = [(problem, each.cycles) for problem, ranked in variants.items() for each in ranked]
    formulas = [fit_cycles.in_microseconds(cycles) for _, cycles in cases]
    times = evaluate(formulas, changed(constants_of(formulas))).tolist()
    timings = [fit_cycles.Timing(*case, time) for case, time in zip(cases, times, strict=True)]
    old, new = fit_cycles.refit(timings)
    assert old["kTurnLatency"] == constants_of(formulas)["kTurnLatency"]
    assert old["error, %"] > 2 and new["error, %"] < 0.1
    assert new["first choice over fastest, %"] == pytest.approx(0)


def test_registers(variants):
    formulas = [each.registers for ranked in variants.values() for each in ranked]
    wanted = changed(constants_of(formulas))
    registers = evaluate(formulas, wanted).tolist()
    counts = [fit_registers.Count(*each, False) for each in zip(formulas, registers, strict=True)]
    old, new = fit_registers.refit([*counts, fit_registers.Count(formulas[0], 1000, spills=True)])
    assert {name: new[name] for name in wanted} == pytest.approx(wanted, rel=1e-3)
    assert old["error, %"] > 2 and new["error, %"] < 0.1


def test_the_largest_fused_batch():
    measured = [{batch: batch / even for batch in fit_batches.BATCHES} for even in (150, 200)]
    old, new = fit_batches.refit(measured, old=512)
    assert (new["largest fused batch"], new["choice over fastest, %"]) == (128, pytest.approx(0))
    assert old["choice over fastest, %"] > 10


def test_a_product_is_timed_fused_at_batches_where_it_is_not_chosen(monkeypatch):
    def compare(candidates, _device):
        fused = candidates["fused"]
        fused()
        torch.testing.assert_close(fused.args[1][-1], candidates["apart"](), rtol=0, atol=0.02)
        return {"fused": 3, "apart": 2}

    monkeypatch.setattr(fit_batches, "_time", compare)
    monkeypatch.setattr(fit_batches, "BATCHES", [16, 512])
    assert fit_batches.largest_fused("cpu", torch.float32) == 16
    ratios = fit_batches.measure(Problem("int4", 64, 256, 16), "cpu", torch.float32)
    assert ratios == {16: 1.5, 512: 1.5}
