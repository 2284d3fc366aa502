import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("FLY_TORCH_BUILD", ROOT / "build"))


def llvm_tools():
    prefix = subprocess.check_output([ROOT / "scripts/find-llvm"], text=True).strip()
    return Path(prefix) / "bin"
