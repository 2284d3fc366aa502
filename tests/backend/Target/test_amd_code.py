"""Budgets for AMD code, read from the code objects. docs/rocm.md has the arithmetic."""

import functools
import re
import struct
import subprocess

import fly_torch
import pytest
import torch
from fly_torch import _C
from fly_torch._frontend.trace import trace
from fly_torch._tools.figures import read_figures
from fly_torch._tools.workloads import WORKLOADS
from support.paths import llvm_tools
from support.products import check_linear
from support.small_floats import CONVERSIONS, OCP
from support.targets import AMD_CHIPS, check, random_bits

# Vector instructions for each weight, at batches of 1 and 16, in the order of AMD_CHIPS.
BUDGETS = {
    "mxfp4": [2.7, 2.7, 2.0, 5.8, 5.8, 3.0],
    "mxfp6": [2.7, 2.7, 1.6, 12.0, 12.0, 6.0],
    "int4": [4.1, 3.8, 2.4, 9.0, 9.2, 4.3],
    "nf4": [3.7, 3.8, 2.4, 7.7, 8.1, 4.2],
    "q4_k": [4.8, 4.33, 2.9, 10.0, 10.7, 5.1],
    "ternary": [4.0, 3.6, 2.3, 9.0, 9.0, 4.3],
}
MATRIX = {
    "gfx90a": "v_mfma_f32_16x16x16bf16_1k",
    "gfx942": "v_mfma_f32_16x16x16_bf16",
    "gfx950": "v_mfma_f32_16x16x32_bf16",
    **dict.fromkeys(["gfx1100", "gfx1151", "gfx1201"], "v_wmma_f32_16x16x16_bf16"),
}
# Lanes, hertz and bytes a second of an MI300X, an MI355X, an RX 7900 XTX and an RX 9070 XT. No
# credit is taken for RDNA's dual issue.
PEAKS = {
    "gfx942": (304 * 64, 2.1e9, 5.3e12),
    "gfx950": (256 * 64, 2.4e9, 8e12),
    "gfx1100": (96 * 64, 2.5e9, 960e9),
    "gfx1201": (64 * 64, 2.97e9, 640e9),
}


# The cycles of a matrix instruction, and the bytes that a compute unit's LDS gives in a cycle.
MATRIX_CYCLES = {
    "gfx90a": 32,
    "gfx942": 16,
    "gfx950": 16,
    "gfx1100": 32,
    "gfx1151": 32,
    "gfx1201": 16,
}
LDS_BYTES = {"gfx950": 256}


@functools.cache
def mlir_of(name, batch, chip="gfx942:panel=1", activations=None):
    """Of a decode, or with a batch of a product's main loop. By default that takes one launch."""
    make, decode = WORKLOADS[name]
    found = []

    def record(call):
        kernels = _C.sources_of(call.description, chip, call.example()).kernels
        found.extend(each.text for each in kernels if not re.search("phase (stage|fin)", each.text))
        return call.allocate_outputs()

    x = torch.empty(batch, 4096, dtype=torch.bfloat16)
    function = (lambda x, *parts: x @ decode(*parts).t()) if batch else lambda _, *p: decode(*p)
    if activations:
        function = lambda x, *parts: torch.ops.fly.linear(x, parts, name, None, None, activations)  # noqa: E731
    _, fallbacks = trace(function, (x, *make(14336 if batch else 8, 4096, "cpu")), record)
    assert len(found) == 1 and not fallbacks
    return found[0]


@pytest.fixture
def from_binary(tmp_path):
    def read(mlir, chip):
        built = _C.compile(mlir, chip)
        binary, path = built.binary, tmp_path / "kernel.hsaco"
        code_object_v5, shared_object, amdgpu = 3, 3, 224
        assert (binary[8], *struct.unpack_from("<HH", binary, 16)) == (
            code_object_v5,
            shared_object,
            amdgpu,
        )
        path.write_bytes(binary)
        listing = "".join(
            subprocess.check_output([llvm_tools() / tool, *flags, path], text=True)
            for tool, *flags in (
                ["llvm-objdump", "-d", "--symbolize-operands", "--no-leading-addr"],
                ["llvm-readelf", "-n"],
            )
        )
        assert f"amdgcn-amd-amdhsa--{chip}" in listing
        # Our runtime passes every argument as eight bytes, and no hidden ones.
        assert set(re.findall(r"\.size: +(\d+)", listing)) == {"8"} and "hidden_" not in listing
        figures = read_figures(listing, built)
        assert figures.scratch_bytes == 0 and figures.waves >= 2
        # Where a panel's turn has to fit the LDS, a lane's codes are fewer.
        assert figures.widest_load == 16 or ("panel = " in mlir and figures.widest_load >= 8)
        return figures

    return read


def expected_conversion(name, chip):
    if chip == "gfx950" and name.startswith("mx"):
        return "v_cvt_scalef32_pk_f32_fp4" if name == "mxfp4" else "v_cvt_scalef32_pk32_f32_fp6"
    if name in ("mxfp4", "nf4") or (name == "mxfp6" and chip.startswith("gfx9")):
        return "ds_bpermute_b32"
    if name == "mxfp6":
        # Its table is longer than the wave, so its bits are moved, across words too.
        return "v_alignbit_b32"
    return "v_cvt_pk_f32_fp8" if chip in ("gfx942", "gfx950", "gfx1201") else "v_cvt_f32_ubyte"


@pytest.mark.parametrize("chip", AMD_CHIPS)
@pytest.mark.parametrize("name", WORKLOADS)
class TestEachWorkload:
    def test_decode(self, name, chip, from_binary):
        figures = from_binary(mlir_of(name, 0), chip)
        assert set(figures.matching("global_store")) in (
            {"global_store_dwordx4"},
            {"global_store_b128"},
        )
        if chip == "gfx950" and name.startswith("mx"):
            assert figures.matching(expected_conversion(name, chip))

    @pytest.mark.parametrize("batch", [1, 16])
    def test_product(self, name, chip, batch, from_binary):
        figures = from_binary(mlir_of(name, batch), chip)
        uses_dot = batch == 1 and chip in ("gfx1100", "gfx1151")
        assert figures.matching("v_(dual_)?dot2(acc)?_f32_bf16" if uses_dot else MATRIX[chip])
        assert figures.matching(expected_conversion(name, chip))
        assert figures.each("v_") <= BUDGETS[name][AMD_CHIPS.index(chip)]

    def test_a_large_batch(self, name, chip, from_binary):
        assert from_binary(mlir_of(name, 256, chip), chip).matching(MATRIX[chip])


@pytest.mark.parametrize("chip", AMD_CHIPS)
@pytest.mark.parametrize("name", ["int4", "mxfp4"])
def test_the_matrix_unit_is_busy_on_paper_at_a_batch_of_512(name, chip, from_binary):
    assert_busy(from_binary(mlir_of(name, 512, chip), chip), MATRIX[chip], chip)


@pytest.mark.parametrize("chip", ["gfx1100", "gfx1151", "gfx1201"])
@pytest.mark.parametrize("name", ["mxfp6", "nf4", "q4_k", "ternary"])
def test_rdna_spreads_a_longer_decode_over_enough_columns(name, chip, from_binary):
    assert_busy(from_binary(mlir_of(name, 512, chip), chip), MATRIX[chip], chip)


def assert_busy(figures, instruction, chip):
    is_cdna = chip.startswith("gfx9")
    multiplying = figures.opcodes[instruction] * MATRIX_CYCLES[chip]
    vector = figures.matching("v_").total()
    # CDNA issues one in four cycles, also while it multiplies. RDNA multiplies on its vector lanes.
    issuing = 4 * vector if is_cdna else multiplying + vector - figures.opcodes[instruction]
    # The lanes of all SIMDs. RDNA3's two halves read the same bytes.
    lanes = 256 if is_cdna else 32 if chip.startswith("gfx11") else 64
    words = (
        4 * figures.matching(r"ds_(read|load)_b128").total() + figures.opcodes["ds_bpermute_b32"]
    )
    sharing = 4 * words * lanes / LDS_BYTES.get(chip, 128)
    assert multiplying >= 0.8 * max(multiplying, issuing, sharing)
    if is_cdna:
        assert figures.matching("buffer_load_dword") and figures.opcodes["s_setprio"]
        assert not figures.matching("ds_write")


def test_mxfp4_on_both_sides_keeps_the_matrix_unit_busy_on_paper(from_binary):
    figures = from_binary(mlir_of("mxfp4", 512, "gfx950", "mxfp4"), "gfx950")
    assert_busy(figures, "v_mfma_scale_f32_16x16x128_f8f6f4", "gfx950")


@pytest.mark.parametrize("chip", PEAKS)
@pytest.mark.parametrize("name", ["mxfp4", "int4", "nf4", "q4_k"])
def test_four_bits_are_bound_by_memory_at_a_batch_of_one(name, chip, from_binary):
    lanes, hertz, bytes_in_second = PEAKS[chip]
    stored = sum(part.nbytes for part in WORKLOADS[name].make(256, 4096, "cpu")) / (256 * 4096)
    issued = from_binary(mlir_of(name, 1), chip).each("v_")
    assert issued <= lanes * hertz / (bytes_in_second / stored)


@pytest.mark.parametrize("depth", [16384, 20480])
def test_turns_that_are_taken_in_pairs_add_up(depth):
    make, decode = WORKLOADS["q4_k"]
    x, parts = torch.zeros(1, depth).bfloat16(), make(16, depth, "cpu")
    report = fly_torch.explain(lambda x, *p: x @ decode(*p).t(), x, *parts, target="gfx950")
    assert report.kernels[0]._figures.opcodes["s_barrier"] == 2
    check_linear(decode, parts, 1, "gfx950")


def test_explain_shows_the_binarys_figures(from_binary):
    make, decode = WORKLOADS["int4"]
    x, parts = torch.zeros(9, 8192).bfloat16(), make(64, 8192, "cpu")
    report = fly_torch.explain(lambda x, *p: x @ decode(*p).t(), x, *parts, target="gfx942")
    figures = from_binary(report.kernels[0].mlir, "gfx942")
    assert str(figures) in str(report)
    assert "instructions a weight in the inner loop" in str(figures)


def test_float16_is_decoded_in_pairs():
    make, _ = WORKLOADS["int4"]

    def linear(x, words, scale, _zeros):
        codes = torch.stack([words >> shift & 15 for shift in range(0, 32, 4)], -1)
        return x @ ((codes.view(*scale.shape, 128) - 8) * scale[..., None]).flatten(1).t()

    words, scale, zeros = make(64, 4096, "cpu")
    args = torch.zeros(8, 4096).half(), words, scale.half(), zeros
    figures = fly_torch.explain(linear, *args, target="gfx942").kernels[0]._figures
    assert figures.each("v_and_or_b32") == 0.5 and figures.each("v_pk_(fma|mul|add)_f16") == 1


@pytest.mark.parametrize("chip", ["gfx90a", "gfx942", "gfx1100"])
def test_an_exact_bfloat16_is_not_rounded(chip, from_binary):
    """A rounding would have to test for NaN."""
    assert not from_binary(mlir_of("mxfp4", 0), chip).matching("v_cmp_[uo]_f32")
    assert from_binary(mlir_of("nf4", 0), chip).matching("v_cmp_[uo]_f32")


@pytest.mark.parametrize("chip", ["gfx906", "gfx942", "gfx1100", "gfx1201"])
def test_a_product_that_is_rounded_to_float16_keeps_a_negative_zero(chip):
    """Adding +0 would lose it. The simulator runs no machine code, and cannot see that."""
    args = random_bits(64, 64), torch.zeros(64, 1)
    (kernel,) = fly_torch.explain(lambda a, b: (a * b).half(), *args, target=chip).kernels
    addends = re.findall(r"v_fma_mix(?:lo|hi)_f16 \S+ \S+ \S+ (\w+)", kernel.asm)
    assert addends and "0" not in addends


def test_reductions_trade_within_the_wave():
    figures = fly_torch.explain(lambda a: a.amax(), random_bits(4096), target="gfx942").kernels[0]
    assert "quad_perm" in figures.asm and "ds_swizzle_b32" in figures.asm


@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_conversion_is_used_where_it_gives_the_table(name):
    decode, opcode, chips = CONVERSIONS[name]
    packed = torch.arange(768).byte()
    mlir = fly_torch.explain(decode, packed).kernels[0].mlir
    assert [chip for chip in AMD_CHIPS if opcode in _C.compile(mlir, chip).assembly] == chips
    for chip in ("gfx942", *OCP):
        check(decode, packed, target=chip)
