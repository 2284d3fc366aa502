"""A differential fuzzer. From tests/: python -m fuzzer --target gfx942 --count 2000"""

import argparse
import logging
import os
import sys

import torch

from fuzzer.compare import compare, report
from fuzzer.programs import generate


def fuzz(seeds, target, check_facts=True):
    """Gives the number of programs that ran our kernels, and a report of each failure."""
    ran, reports = 0, []
    for seed in seeds:
        options = {"dynamic": seed % 8 == 0, "check_facts": check_facts}
        program = generate(seed)
        outcome = compare(program, target, **options)
        ran += outcome.kernels > 0
        if outcome.failure:
            reports.append(f"seed {seed} on {target}:\n{report(program, target, **options)}\n")
            print(reports[-1], flush=True)
    return ran, reports


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cpu", help="cpu, cuda, or a chip to simulate")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--no-facts", action="store_true", help="skip the check of known bits")
    options = parser.parse_args()
    # Nothing here is worth keeping, and no cache can be made inside a device file.
    os.environ["FLY_TORCH_CACHE"] = os.devnull
    torch.set_num_threads(1)
    logging.disable(logging.ERROR)
    seeds = range(options.first, options.first + options.count)
    ran, reports = fuzz(seeds, options.target, check_facts=not options.no_facts)
    print(
        f"{options.target}: {options.count} programs, {ran} ran our kernels, {len(reports)} failed"
    )
    sys.exit(bool(reports))


if __name__ == "__main__":
    main()
