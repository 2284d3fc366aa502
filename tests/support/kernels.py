"""Small kernels as text, and Python in a new process."""

import os
import subprocess
import sys
import textwrap

from support.paths import ROOT


def add_kernel(amount, storage="ui8", value="i8", wide=False):
    """out[i] = in[i] + amount. Each amount is a kernel that no cache has seen."""
    tensor = f"!fly.memref<{storage}, (s0):(1), align 16>"
    return f"""
      fly.kernel @add(%in: {tensor}, %out: {tensor}, %n: index){" attributes {wide}" * wide} {{
        %amount = arith.constant {amount} : {value}
        fly.map [%n] {{
        ^bb0(%i: index):
          %x = fly.load %in[%i] : {tensor}
          %y = arith.addi %x, %amount : {value}
          fly.store %y, %out[%i] : {tensor}
        }}
      }}"""


def start_python(source, **environment):
    paths = [str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(source)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output_of(process):
    output, _ = process.communicate(timeout=600)
    assert process.returncode == 0, output
    return output


def run_python(source, **environment):
    return output_of(start_python(source, **environment))
