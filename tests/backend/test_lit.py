import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.paths import BUILD, ROOT, llvm_tools

SUITE = ROOT / "tests/backend"


@pytest.mark.parametrize(
    "name", sorted(str(each.relative_to(SUITE)) for each in SUITE.rglob("*.mlir"))
)
def test_pass(name):
    tools = [BUILD, llvm_tools(), llvm_tools().parent / "libexec/llvm", "/usr/lib/llvm-22/bin"]
    parameters = [f"-Dtools={os.pathsep.join(map(str, tools))}", f"-Doutput={BUILD / 'lit'}"]
    command = [Path(sys.executable).with_name("lit"), "-v", *parameters, SUITE / name]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
