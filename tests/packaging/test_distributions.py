"""What a wheel and an sdist hold. `make test-installed` installs them."""

import email
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import fly_torch
import pytest
from support.paths import ROOT

# The notice that covers each library that ours may need.
NOTICES = {
    "libz": "zlib",
    "libzstd": "zstd",
    "libtorch_cpu": "torch",
    **dict.fromkeys(["libstdc++", "libgcc_s"], "gcc"),
    **dict.fromkeys(["libc", "libm", "libdl", "libpthread", "ld-linux-x86-64"], "glibc"),
}


def test_all_that_is_linked_has_a_notice(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/collect_notices.py", tmp_path], check=True)
    libraries = list(Path(fly_torch.__file__).parent.glob("*.so"))
    dynamic = subprocess.check_output(["readelf", "--dynamic", *libraries], text=True)
    needed = set(re.findall(r"\(NEEDED\).*\[(?!libfly_|libclang_rt)(.*?)\.so", dynamic))
    assert "libtorch_cpu" in needed
    for name in {"llvm", "mlir", "lld", "pybind11", *(NOTICES[each] for each in needed)}:
        text = "".join(file.read_text() for file in (tmp_path / name).iterdir())
        assert "copyright" in text.lower(), name


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a checkout")
def test_the_sdist_is_complete(tmp_path):
    tracked = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    for name in tracked:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "python/fly_torch/libfly_ops.so").touch()
    build = "from setuptools.build_meta import build_sdist; build_sdist('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    top = f"fly_torch-{fly_torch.__version__}"
    with tarfile.open(tmp_path / f"dist/{top}.tar.gz") as archive:
        held = {name.removeprefix(f"{top}/") for name in archive.getnames()}
        metadata = email.message_from_binary_file(archive.extractfile(f"{top}/PKG-INFO"))
    assert set(tracked) - held == {".gitignore"}
    assert not [name for name in held if name.endswith(".so")]
    assert (metadata["License-Expression"], metadata["License-File"]) == ("Apache-2.0", "LICENSE")
