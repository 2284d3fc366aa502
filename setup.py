"""Builds the native libraries with CMake. The metadata is in pyproject.toml."""

import os
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()


def run(*command: object) -> None:
    subprocess.run([str(each) for each in command], check=True)


class BuildWithCMake(build_ext):
    """FLY_TORCH_BUILD may name a configured build folder, which is then used as it is."""

    def run(self) -> None:
        folder = os.environ.get("FLY_TORCH_BUILD")
        if not folder:
            folder = self.build_temp
            # An earlier isolated build left paths in the cache that are gone.
            options = ["--fresh", "-DFLY_BUILD_TOOLS=OFF", f"-DPython_EXECUTABLE={sys.executable}"]
            run("cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *options)
        run("cmake", "--build", folder)
        module = Path(self.get_ext_fullpath(self.extensions[0].name)).resolve()
        run("cmake", "--install", folder, "--prefix", module.parents[1])


class WheelWithNotices(bdist_wheel):
    def write_wheelfile(self, wheelfile_base: str, *args: str) -> None:
        super().write_wheelfile(wheelfile_base, *args)
        notices = Path(wheelfile_base, "licenses", "third_party")
        run(sys.executable, ROOT / "scripts/collect_notices.py", notices)


setup(
    ext_modules=[Extension("fly_torch._C", sources=[])],
    cmdclass={"build_ext": BuildWithCMake, "bdist_wheel": WheelWithNotices},
    options={"build": {"build_base": "build/setuptools"}},
)
