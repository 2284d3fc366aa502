"""Assembles the schedules of products with ptxas, and fits the registers of Schedule/Blocking.cpp.
It needs no GPU."""

import os
import re
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from fitting import Formula, constants_of, error_of, fit, print_beside
from variants import Problem, gather, parser_for, variants_of


class Count(NamedTuple):
    estimate: Formula
    registers: int
    spills: bool


def assemble(ptx: str, ptxas: str) -> tuple[int, bool]:
    """The registers of a thread, and whether they were too few."""
    (chip,) = re.findall(r"(?m)^\.target (\w+)", ptx)
    command = [ptxas, "--verbose", f"--gpu-name={chip}", "--output-file", os.devnull, "-"]
    said = subprocess.check_output(command, input=ptx, stderr=subprocess.STDOUT, text=True)
    (registers,) = re.findall(r"Used (\d+) registers", said)
    return int(registers), ", 0 bytes spill stores" not in said


def measure(problems: list[Problem], ranks: list[int], chip: str, ptxas: str) -> list[Count]:
    return [
        Count(variant.registers, *assemble(variant.assembly, ptxas))
        for problem in problems
        for variant in variants_of(problem, "cpu", chip, ranks)
    ]


def refit(counts: Sequence[Count]) -> list[dict[str, float]]:
    """The old constants and the new, each with its error. A kernel that spills wants more registers
    than it shows, and is left out."""
    formulas, registers, _ = zip(*(each for each in counts if not each.spills), strict=True)
    return [
        constants | {"error, %": 100 * error_of(formulas, constants, registers)}
        for constants in (constants_of(formulas), fit(formulas, registers))
    ]


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--chip", default="sm_90")
    parser.add_argument("--ptxas", default="ptxas", help="the assembler's path")
    options = parser.parse_args()
    measured = gather(measure, options, options.chip, options.ptxas)
    spilling = sum(each.spills for each in measured)
    print(f"{len(measured)} kernels for {options.chip}, of which {spilling} spill")
    print_beside(*refit(measured))
