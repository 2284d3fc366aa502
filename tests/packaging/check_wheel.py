"""What scripts/build-portable-wheels runs on the oldest libraries: check_wheel.py WHEEL FOLDER"""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

wheel, folder = map(Path, sys.argv[1:])
package = folder / "fly_torch"
with zipfile.ZipFile(wheel) as archive:
    archive.extractall(folder)

size = wheel.stat().st_size / 1e6
assert size < 60, f"{size} MB"
assert not list(folder.glob("*.libs")), "auditwheel added libraries, which have no notice"
notices = {each.parent.name for each in folder.glob("*.dist-info/licenses/third_party/*/*")}
missing = {"llvm", "mlir", "lld", "zlib", "zstd", "gcc", "glibc", "pybind11", "torch"} - notices
assert not missing, f"no notice of {missing}"

libraries = list(package.glob("*.so"))
assert len(libraries) == 4, libraries
for library in libraries:
    listing = subprocess.check_output(
        ["objdump", "-pT", library], text=True, env={"PATH": os.environ["PATH"]}
    )
    assert re.findall(r"R(?:UN)?PATH +(.*)", listing) == ["$ORIGIN"], library
    # With no version, it was found in one build of torch, and auditwheel does not see it.
    unversioned = re.findall(r"\*UND\*\s+0+\s+(?:Base\s+)?(_ZN?K?S\S+)", listing)
    assert not unversioned, (library, unversioned)
    # A copy of its own would lose count of the exceptions that cross into torch.
    for name in ("__cxa_throw", "__cxa_begin_catch", "__gxx_personality_v0", "_Unwind_Resume"):
        assert re.search(rf"\*UND\*.* {name}$", listing, re.MULTILINE), (library, name)

# The module by itself needs no torch.
sys.path.insert(0, str(package))
import _C  # noqa: E402

assert "gfx942" in _C.chips()
try:
    _C.check_chip("no such chip")
except RuntimeError as error:
    assert "gfx942" in str(error)
else:
    raise AssertionError("the compiler's exception was lost")

assert os.confstr("CS_GNU_LIBC_VERSION") == "glibc 2.28"
loaded = set(re.findall(r"libstdc\+\+\S*", Path("/proc/self/maps").read_text()))
assert loaded == {"libstdc++.so.6.0.24"}, loaded
print(f"{wheel.name}: {size:.1f} MB, and loads on glibc 2.28")
