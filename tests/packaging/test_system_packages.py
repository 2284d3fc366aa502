"""Which way `make deps` takes on a bare machine, whose apt and conda-forge are stand-ins."""

import shutil
import subprocess

import pytest
from support.paths import ROOT

DEBIAN = [
    "apt-get update -qq",
    "apt-get install -y --no-install-recommends libmlir-22-dev mlir-22-tools llvm-22-dev",
]
CONDA_FORGE = ["install-toolchain --default"]


@pytest.fixture
def install(tmp_path):
    scripts, programs = tmp_path / "scripts", tmp_path / "bin"
    scripts.mkdir()
    programs.mkdir()
    script = shutil.copy(ROOT / "scripts/install-system-packages", scripts)
    for name in ("dirname", "env", "grep"):
        (programs / name).symlink_to(shutil.which(name))

    def stand_in(path, body):
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)

    def run(task, user, apt_status):
        record = f'echo "${{0##*/}} $*" >>{tmp_path}/calls'
        (tmp_path / "calls").touch()
        stand_in(scripts / "find-llvm", "exit 1")
        stand_in(scripts / "install-toolchain", record)
        stand_in(
            programs / "id", f'[ "$1" = -u ] && echo {0 if user == "root" else 9} || echo {user}'
        )
        stand_in(programs / "sudo", 'exec "$@"' if user == "sudo" else "exit 1")
        if apt_status is not None:
            stand_in(programs / "apt-get", f'{record}; [ "$1" = update ] || exit {apt_status}')
        result = subprocess.run(
            [script, task], env={"PATH": programs}, capture_output=True, text=True
        )
        calls = (tmp_path / "calls").read_text().splitlines()
        return result, [call.partition(" liblld")[0] for call in calls]

    return run


@pytest.mark.parametrize(
    ("user", "apt_status", "expected"),
    [
        pytest.param("root", 0, DEBIAN, id="root on Debian"),
        pytest.param("sudo", 0, DEBIAN, id="sudo on Debian"),
        pytest.param("users", 0, CONDA_FORGE, id="no root"),
        pytest.param("root", 100, DEBIAN + CONDA_FORGE, id="apt lacks LLVM 22"),
        pytest.param("root", None, CONDA_FORGE, id="no apt"),
    ],
)
def test_a_build_gets_a_toolchain(install, user, apt_status, expected):
    result, calls = install("build", user, apt_status)
    assert (result.returncode, calls) == (0, expected), result.stderr


def test_a_checkout_keeps_to_its_own_toolchain(install, tmp_path):
    (tmp_path / ".toolchain").mkdir()
    (tmp_path / ".toolchain/default").symlink_to("conda")
    assert install("build", "root", 0)[1] == CONDA_FORGE


def test_lint_names_what_it_cannot_install(install):
    result, calls = install("lint", "users", 0)
    assert (result.returncode, calls) == (1, []) and "clang-tidy-22" in result.stderr
