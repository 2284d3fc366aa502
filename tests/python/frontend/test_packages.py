"""One package for each device, since Inductor takes a minute to build one."""

import base64
import os
import re
import shutil
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import fly_torch
import pytest
import torch
import torch.nn.functional as F
from fly_torch import _C
from support.kernels import run_python
from support.paths import ROOT
from support.products import assert_within_bound
from support.targets import DEVICES, assert_same_bits, random_bits

DEPTH, ROWS, LARGEST_BATCH = 128, 48, 700


def decode(packed, scales):
    codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)
    return (codes.to(torch.int8) - 8) * scales


class Model(torch.nn.Module):
    def __init__(self, format):
        super().__init__()
        self.register_buffer("packed", random_bits(ROWS, DEPTH // 2))
        self.register_buffer("scales", torch.rand(ROWS, 1))
        parts = [random_bits(ROWS, DEPTH // 2), torch.rand(ROWS, 1)]
        self.layer = fly_torch.PackedLinear(parts, format, torch.randn(ROWS))

    def forward(self, x, codes, flag):
        own = F.linear(x, decode(self.packed, self.scales).to(x.dtype))
        chosen = torch.cond(flag, lambda c: (c >> 1) + 1, lambda c: (c >> 2) * 3, (codes,))
        return own, self.layer(x), torch.ops.fly.unpack(codes, 2), chosen


class Package:
    def __init__(self, device, folder):
        self.device, self.folder = device, folder
        self.dtype = torch.float32 if device == "cpu" else torch.bfloat16
        fly_torch.register_format(f"packaged_for_{device}", decode)
        self.model = Model(f"packaged_for_{device}").to(device)
        batch = {0: torch.export.Dim("batch", min=1, max=LARGEST_BATCH)}
        dynamic = batch, batch, None
        exported = torch.export.export(self.model, self.inputs(5), dynamic_shapes=dynamic)
        self.path = str(folder / "model.pt2")
        configs = {"aot_inductor.precompile_headers": False}
        self.given = fly_torch.compile_and_package(
            exported, package_path=Path(self.path), inductor_configs=configs
        )

    def inputs(self, batch):
        x = torch.randn(batch, DEPTH).to(self.device, self.dtype)
        return x, random_bits(batch, 24).to(self.device), torch.tensor(batch % 2 == 1).to(x.device)

    def check(self, inputs, outputs):
        (x, codes, flag), model = inputs, self.model
        own = decode(model.packed, model.scales).to(x.dtype).double()
        assert_within_bound(outputs[0], F.linear(x.double(), own))
        weight, bias = decode(*model.layer.parts).to(x.dtype), model.layer.bias.to(x.dtype)
        assert_within_bound(outputs[1], F.linear(x.double(), weight.double(), bias.double()))
        fields = torch.stack([codes >> shift & 3 for shift in (0, 2, 4, 6)], -1).flatten(1)
        chosen = (codes >> 1) + 1 if flag else (codes >> 2) * 3
        assert_same_bits(list(outputs[2:]), [fields, chosen])

    def edited(self, name, edit):
        """A copy in which `edit` has changed each executable, from its magic on."""
        path = self.folder / f"{name}.pt2"
        with zipfile.ZipFile(self.path) as source, zipfile.ZipFile(path, "w") as copy:
            for entry in source.namelist():
                data = bytearray(source.read(entry))
                for found in re.finditer(b"FLYX\1\0{7}", bytes(data)):
                    edit(memoryview(data)[found.start() :])
                copy.writestr(entry, bytes(data))
        return path


@pytest.fixture(scope="module", params=DEVICES)
def package(request, tmp_path_factory):
    return Package(request.param, tmp_path_factory.mktemp("package"))


def test_every_batch_runs_on_our_kernels(package):
    assert package.given == package.path
    loaded = torch._inductor.aoti_load_package(package.path)
    for batch in [*range(1, 70), 100, 128, 129, 255, 256, 257, 513, LARGEST_BATCH]:
        inputs, before = package.inputs(batch), _C.launch_count()
        outputs = loaded(*inputs)
        launches = _C.launch_count() - before
        # Fused products share a launch. A bias, or its cast, may be a kernel of its own.
        assert launches in ((3,) if batch <= 64 and package.device == "cpu" else (3, 4, 5)), batch
        package.check(inputs, outputs)


def test_an_input_may_be_misaligned(package):
    x, codes, flag = package.inputs(3)
    shifted = torch.cat([codes.flatten()[:1], codes.flatten()])[1:].view(codes.shape)
    loaded = torch._inductor.aoti_load_package(package.path)
    package.check((x, codes, flag), loaded(x, shifted, flag))


def test_loading_needs_no_compiler_and_no_format(package, tmp_path):
    inputs = [package.inputs(batch) for batch in (1, 7, 300)]
    torch.save(inputs, tmp_path / "inputs.pt")
    (tmp_path / "cache").mkdir()
    source = f"""
        import fly_torch, torch
        loaded = torch._inductor.aoti_load_package("{package.path}")
        outputs = [loaded(*each) for each in torch.load("{tmp_path}/inputs.pt")]
        torch.save(outputs, "{tmp_path}/outputs.pt")
        print(open("/proc/self/maps").read())
    """
    mapped = run_python(source, FLY_TORCH_CACHE=str(tmp_path / "cache"))
    assert "libfly_runtime" in mapped and "libfly_compiler" not in mapped
    assert not list((tmp_path / "cache").iterdir())
    for pair in zip(inputs, torch.load(tmp_path / "outputs.pt"), strict=True):
        package.check(*pair)


def test_no_file_holds_ir(package):
    with zipfile.ZipFile(package.path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    assert any(b"FLYX" in data for data in files.values())
    assert any(name.endswith(".cpp") for name in files)
    for name, data in files.items():
        assert not re.search(rb"fly\.(kernel|memref|load)|fly_graph|arith\.|fly::_run", data), name
        # A description is one long word.
        for word in re.findall(rb"[0-9a-f]{32}((?:[\w+/]{4}){32})", data):
            assert not base64.b64decode(word.replace(b"_", b"/")).isascii(), name


def test_what_cannot_run_is_refused_by_name(package):
    def damage(executable):
        executable[100] ^= 1

    def from_the_future(executable):
        executable[4] = 2

    def for_another_chip(executable):
        # Nothing says where it ends, but its checksum.
        (stored,), end, checksum = struct.unpack_from("<q", executable, 12), 20, 0
        while checksum != stored:
            checksum, end = zlib.crc32(executable[end : end + 1], checksum), end + 1
        (length,) = struct.unpack_from("<q", executable, 20)
        executable[28:31] = b"zzz"
        if package.device == "cpu":
            executable[28 + length + 16] = ord("z")
        struct.pack_into("<q", executable, 12, zlib.crc32(executable[20:end]))

    edits = (damage, from_the_future, for_another_chip)
    paths = [str(package.edited(edit.__name__, edit)) for edit in edits]
    torch.save(package.inputs(2), package.folder / "inputs.pt")
    # Torch 2.11 prints the cause, and raises an error without it.
    source = f"""
        import fly_torch, pytest, torch
        for path in {paths}:
            with pytest.raises(RuntimeError) as caught:
                torch._inductor.aoti_load_package(path)(*torch.load("{package.folder}/inputs.pt"))
            print(caught.value, flush=True)
    """
    output = run_python(source)
    assert re.search(r"damaged.*format 2.*compiled for zzz.*, and cannot run on", output, re.S)


@pytest.fixture(scope="module")
def cpp_program(tmp_path_factory):
    """Beside it is no compiler library."""
    folder = tmp_path_factory.mktemp("example")
    for name in ("libfly_ops.so", "libfly_runtime.so"):
        shutil.copy(Path(fly_torch.__file__).with_name(name), folder)
    options = [f"-Dfly_torch_FOLDER={folder}", f"-DPython_EXECUTABLE={sys.executable}"]
    source = ROOT / "examples/run_package"
    subprocess.run(["cmake", "-S", source, "-B", folder, *options], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)
    return folder / "run_package"


def test_a_cpp_program_runs_it(package, cpp_program, tmp_path):
    linked = subprocess.check_output(["ldd", cpp_program], text=True)
    assert "libfly_ops" in linked and not re.search("libpython|libtorch_python|LLVM", linked)
    for batch in (1, 300):
        inputs = package.inputs(batch)
        torch.save(list(inputs), tmp_path / "inputs.pt")
        files = [package.path, tmp_path / "inputs.pt", tmp_path / "outputs.pt"]
        environment = os.environ | {"FLY_TORCH_CACHE": str(tmp_path / "cache")}
        subprocess.run([cpp_program, *files], check=True, env=environment)
        package.check(inputs, torch.load(tmp_path / "outputs.pt"))
    assert not (tmp_path / "cache").exists()
