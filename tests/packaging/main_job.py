"""What test-installed and test-portable run on an installed fly-torch: main_job.py FOLDER"""

import importlib.metadata
import sys
from pathlib import Path

import fly_torch
import torch
from fly_torch import _C

assert Path(fly_torch.__file__).is_relative_to(sys.prefix), fly_torch.__file__
notices = {each.parent.name for each in importlib.metadata.files("fly-torch")}
assert {"llvm", "mlir", "lld", "pybind11", "torch"} <= notices


def linear(x, packed, scales):
    codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)
    return torch.nn.functional.linear(x, (codes.to(torch.int8) - 8) * scales)


def check(label, work, expected):
    before = _C.launch_count()
    torch.testing.assert_close(work(), expected, rtol=1e-3, atol=1e-2)
    assert _C.launch_count() == before + 1
    print(f"{label}: right, in one kernel")


x, scales = torch.randn(4, 2048), torch.rand(512, 1)
packed = torch.randint(256, (512, 1024), dtype=torch.uint8)
compiled = torch.compile(linear, backend="fly")
check("torch.compile", lambda: compiled(x, packed, scales), linear(x, packed, scales))

report = fly_torch.explain(linear, x, packed, scales, target="gfx942")
assert report.kernels[0].binary.startswith(b"\x7fELF") and not report.fallbacks
print("gfx942: compiled and linked")

try:
    torch.ops.fly.pack(torch.tensor([1, 16]), 4, False)
except IndexError as error:
    print(f"an exception crosses torch: {error}")
else:
    raise AssertionError("16 was packed into 4 bits")

model = fly_torch.quantize_(torch.nn.Sequential(torch.nn.Linear(2048, 64, bias=False)), "mxfp4")
expected = x @ torch.ops.fly.dequantize(model[0].parts, "mxfp4", torch.float32).T
check("a packed layer", lambda: model(x), expected)

exported = torch.export.export(model, (x,))
path = fly_torch.compile_and_package(exported, package_path=Path(sys.argv[1], "model.pt2"))
check("a package", lambda: torch._inductor.aoti_load_package(path)(x), expected)
