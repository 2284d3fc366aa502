"""What an AMD kernel costs, read from its assembly."""

import re
from collections import Counter
from dataclasses import dataclass

from fly_torch import _C

_LOAD_BYTES = {"dwordx4": 16, "b128": 16, "dwordx3": 12, "b96": 12, "dwordx2": 8, "b64": 8}
_LOAD_BYTES |= {"dword": 4, "b32": 4}
_BRANCH = re.compile(r"s_c?branch\w* (\S+)")


@dataclass(frozen=True)
class Figures:
    registers: int
    scratch_bytes: int
    shared_bytes: int
    waves: int
    # The opcodes of a product's inner loop, or else of the whole kernel.
    opcodes: Counter[str]
    # The weights, or elements, that one lane takes in that code.
    share: float
    is_product: bool

    def matching(self, pattern: str) -> Counter[str]:
        return Counter({name: n for name, n in self.opcodes.items() if re.match(pattern, name)})

    def each(self, pattern: str) -> float:
        return self.matching(pattern).total() / self.share

    @property
    def widest_load(self) -> int:
        widths = (name.removeprefix("global_load_") for name in self.matching("global_load"))
        return max(
            (
                _LOAD_BYTES.get(width, 2 if re.search("(?<!d)16|short", width) else 1)
                for width in widths
            ),
            default=0,
        )

    def __str__(self) -> str:
        unit = "a weight in the inner loop" if self.is_product else "an element"
        special = self.matching(r"v_(mfma|wmma|dot2|cvt_(pk|scale|f32_ubyte))")
        return (
            f"{self.registers} vector registers, {self.shared_bytes} bytes of LDS, "
            f"{self.scratch_bytes} of scratch; registers allow {self.waves} waves a SIMD\n"
            f"{self.each('v_'):.2f} vector and {self.each('ds_'):.2f} LDS instructions {unit}; "
            f"loads of up to {self.widest_load} bytes\n"
            f"matrix and conversion instructions: {', '.join(sorted(special)) or 'none'}"
        )


def _opcodes(lines: list[str]) -> Counter[str]:
    """Without their encodings. Two instructions that are issued together count once."""
    found = (re.match(r"\s+([a-z]+_\w+)", line) for line in lines)
    return Counter(re.sub(r"_(e32|e64|sdwa|dpp)$", "", each[1]) for each in found if each)


def _weight_loop(lines: list[str]) -> list[str]:
    """The code that the first barrier is repeated in."""
    labels = {
        found[1]: number
        for number, line in enumerate(lines)
        if (found := re.match(r"<?([.\w]+)>?:", line))
    }
    first = last = next(number for number, line in enumerate(lines) if "s_barrier" in line)
    jumps = [
        (labels[found[1]], number)
        for number, line in enumerate(lines)
        if (found := _BRANCH.search(line)) and labels.get(found[1], number) < number
    ]
    # A loop that stores is the one over a stream's tiles.
    jumps = [
        (start, end) for start, end in jumps if "global_store" not in "".join(lines[start:end])
    ]
    for _ in jumps:
        for start, end in jumps:
            if start <= last and end >= first:
                first, last = min(first, start), max(last, end)
    # A product of one turn has no loop.
    return lines[first : last + 1] if first < last else lines


def _waves(registers: int, built: _C.Listing) -> int:
    """A SIMD gives its registers out in 64 parts."""
    parts = max(-(-registers * 64 // built.lane_registers), 1)
    return min(built.most_waves, 64 // parts)


def read_figures(listing: str, built: _C.Listing) -> Figures:
    """`listing` has the code and its metadata, from the compiler or from LLVM's object tools."""

    def field(name: str) -> int:
        return int(re.findall(rf"\.{name}: +(\d+)", listing)[0])

    lines = listing.splitlines()
    return Figures(
        registers=field("vgpr_count"),
        scratch_bytes=field("private_segment_fixed_size"),
        shared_bytes=field("group_segment_fixed_size"),
        waves=_waves(field("vgpr_count"), built),
        opcodes=_opcodes(_weight_loop(lines) if built.turn_size else lines),
        share=(built.turn_size or built.item_size) / built.threads,
        is_product=built.turn_size > 0,
    )
