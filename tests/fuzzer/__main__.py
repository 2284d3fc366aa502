"""A differential fuzzer. From tests/: python -m fuzzer --kind products --target gfx942"""

import argparse
import functools
import logging
import os
import sys

import torch

from fuzzer.accuracy import compare_accuracy, compare_gradients
from fuzzer.compare import compare, report
from fuzzer.layers import generate_layer
from fuzzer.narrow import generate_integers, generate_quantized
from fuzzer.products import generate_gradient, generate_product
from fuzzer.programs import generate

KINDS = {
    "elementwise": (generate, compare),
    "products": (generate_product, compare_accuracy),
    "integers": (generate_integers, functools.partial(compare, check_facts=False)),
    "quantized": (generate_quantized, compare_accuracy),
    "layers": (generate_layer, compare_accuracy),
    "gradients": (generate_gradient, compare_gradients),
}


def fuzz(seeds, target, kind="elementwise", **options):
    """Gives the number of programs that ran our kernels, and a report of each failure."""
    (write, check), ran, reports = KINDS[kind], 0, []
    for seed in seeds:
        judge = functools.partial(check, target=target, dynamic=seed % 8 == 0, **options)
        program = write(seed)
        outcome = judge(program)
        ran += outcome.kernels > 0
        if outcome.failure:
            reports.append(f"seed {seed} on {target}:\n{report(program, judge)}\n")
            print(reports[-1], flush=True)
    return ran, reports


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=KINDS, default="elementwise")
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
    facts = {"check_facts": not options.no_facts} if options.kind == "elementwise" else {}
    ran, reports = fuzz(seeds, options.target, options.kind, **facts)
    print(
        f"{options.target}: {options.count} programs, {ran} ran our kernels, {len(reports)} failed"
    )
    sys.exit(bool(reports))


if __name__ == "__main__":
    main()
