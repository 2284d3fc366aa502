"""Copies the licence notices of all that our libraries link: collect_notices.py FOLDER

Each comes from the package that the build used: pip's, conda's or Debian's.
"""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path


def output_of(*command: object) -> str:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True).stdout.strip()


def of_python_package(name: str) -> list[Path]:
    """Only its own: we use its headers, and none of the libraries that it bundles."""
    pattern = re.compile(r"[^/]+\.dist-info/(licenses/)?(LICENSE|NOTICE)[^/]*")
    files = importlib.metadata.files(name) or []
    return [Path(each.locate()) for each in files if pattern.fullmatch(str(each))]


def of_conda_package(member: Path) -> list[Path]:
    """conda leaves them in its cache of packages. GCC's are installed."""
    for prefix in member.parents:
        for record in prefix.glob("conda-meta/*.json"):
            package = json.loads(record.read_text())
            if str(member.relative_to(prefix)) in package["files"]:
                folder = Path(package["link"]["source"], "info/licenses")
                cached = [each for each in folder.rglob("*") if each.is_file()]
                return cached + [prefix / each for each in package["files"] if "/licenses/" in each]
    return []


def of_debian_package(member: Path) -> list[Path]:
    if not shutil.which("dpkg-query"):
        return []
    owner = output_of("dpkg-query", "--search", member).partition(":")[0]
    notice = Path("/usr/share/doc", owner, "copyright")
    return [notice] if notice.exists() else []


def native_members() -> dict[str, Path]:
    """A file of each package that is linked."""
    llvm = Path(output_of(Path(__file__).with_name("find-llvm")))

    def library(name: str) -> Path:
        if (llvm / "lib" / name).exists():
            return llvm / "lib" / name
        compiler = os.environ.get("CXX") or shutil.which(llvm / "bin/clang++") or "c++"
        found = output_of(compiler, f"-print-file-name={name}")
        return Path(found).parent.resolve() / name

    members = {
        "llvm": library("libLLVMCore.a"),
        "mlir": library("libMLIRIR.a"),
        "lld": library("liblldELF.a"),
        "polly": library("libPolly.a"),
        "zlib": library("libz.so"),
        "zstd": library("libzstd.so"),
        "gcc": library("libstdc++.so"),
        "glibc": library("libc.so"),
    }
    # Not every LLVM is built with Polly.
    return {name: member for name, member in members.items() if member.exists()}


def main(folder: Path) -> None:
    notices = {name: of_python_package(name) for name in ("pybind11", "torch")}
    for name, member in native_members().items():
        notices[name] = of_conda_package(member) or of_debian_package(member)
    for name, files in notices.items():
        if not files:
            print(f"warning: found no notice of {name}; do not pass this wheel on", file=sys.stderr)
        for file in files:
            (folder / name).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name / file.name)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
