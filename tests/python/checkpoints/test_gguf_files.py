"""The header, the table of tensors and split files."""

import struct
import tracemalloc

import gguf
import numpy as np
import pytest
import torch
from fly_torch._checkpoints.gguf_files import map_file

TYPE = gguf.GGMLQuantizationType
VALUES = np.linspace(-1, 1, 4 * 64, dtype=np.float32).reshape(4, 64)
KINDS = {"one": TYPE.Q4_0, "two": TYPE.F32, "six": TYPE.BF16, "ten": TYPE.F16}


def write(folder, words=("a", "bc"), **options):
    writer = gguf.GGUFWriter(folder / "model.gguf", "any", **options)
    writer.add_array("words", list(words))
    writer.add_array("numbers", [3] * len(words))
    writer.add_uint32("general.alignment", 32)
    for name, kind in KINDS.items():
        writer.add_tensor(name, gguf.quantize(VALUES, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(folder.glob("*.gguf"))


def assert_whole(file):
    assert list(file.keys["words"]) == [b"a", b"bc"] and file.keys["numbers"].tolist() == [3, 3]
    assert [each.format for each in file.tensors.values()] == ["gguf_q4_0", None, None, None]
    for name, kind in KINDS.items():
        expected = torch.from_numpy(gguf.dequantize(gguf.quantize(VALUES, kind), kind))
        assert file.tensors[name].shape == (4, 64)
        assert torch.equal(file.tensors[name].decoded(), expected)


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_one_file(tmp_path):
    assert_whole(map_file(*write(tmp_path)))


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_split_files_open_by_any_of_their_names(small_first_shard, tmp_path):
    paths = write(tmp_path, split_max_tensors=2, small_first_shard=small_first_shard)
    assert len(paths) == 2 + small_first_shard
    for path in paths:
        assert_whole(map_file(path))


def test_split_files_must_belong_together(tmp_path):
    first, second, third, _ = write(tmp_path, split_max_tensors=1)
    third.write_bytes(third.read_bytes().replace(b"six", b"one"))
    with pytest.raises(ValueError, match="has the tensor one, which an earlier file has too"):
        map_file(first)
    third.replace(second)
    with pytest.raises(ValueError, match=r"00002-of-00004\.gguf disagree with its name"):
        map_file(first)
    second.unlink()
    with pytest.raises(ValueError, match=r"00002-of-00004\.gguf is missing"):
        map_file(first)
    with pytest.raises(ValueError, match="file 1 of 4: expected names such as"):
        map_file(first.rename(tmp_path / "renamed.gguf"))


def test_a_file_that_ends_anywhere_early_is_refused(tmp_path):
    (path,) = write(tmp_path)
    whole = path.read_bytes()
    for length in [*range(0, 400, 3), *range(400, len(whole), 97), len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"model\.gguf is truncated"):
            map_file(path)


# What is found, how far after its start the number lies, its layout, its new value, and the error.
DAMAGE = {
    "magic": (b"GGUF", 0, "I", 7, "no GGUF file"),
    "version": (b"GGUF", 4, "I", 9, "version 9"),
    "big-endian": (b"GGUF", 4, ">I", 3, "big-endian"),
    "tensors": (b"GGUF", 8, "Q", 2**60, r"claims \d+ tensors"),
    "keys": (b"GGUF", 16, "Q", 2**60, r"claims \d+ keys"),
    "length of a key": (b"words", -8, "Q", 2**63, "header asks for"),
    "type of a key": (b"words", 5, "I", 99, "not a valid GGUFValueType"),
    "arrays in an array": (b"words", 9, "I", 9, "array of arrays"),
    "strings": (b"words", 13, "Q", 2**60, "claims"),
    "fewer strings": (b"words", 13, "Q", 2**21, "header asks for"),
    "length of a string": (b"words", 21, "Q", 2**64 - 1, "header asks for"),
    "numbers": (b"numbers", 15, "Q", 2**60, "claims"),
    "too many in all": (b"numbers", 15, "Q", 2**22 - 1, "claims 4194305 items"),
    "alignment": (b"alignment", 13, "I", 48, "power of two"),
    "a name twice": (b"two", 0, "3s", b"one", "duplicated tensor with name one"),
    "dimensions": (b"two", 3, "I", 2**31, "header asks for"),
    "size": (b"two", 7, "Q", 2**40, "header asks for"),
    "size that overflows": (b"two", 7, "Q", 2**62 + 64, "damaged"),
    "no size": (b"two", 7, "Q", 0, "'two' has no valid extent"),
    "part of a block": (b"one", 7, "Q", 48, "not a multiple of Q4_0 block size"),
    "unknown type": (b"one", 23, "I", 200, "one has the GGUF type number 200"),
    "type with no decode": (b"two", 23, "I", TYPE.Q8_1, "two has the GGUF type Q8_1"),
    "offset": (b"two", 27, "Q", 2**64 - 32, "'two' has no valid extent"),
    "odd offset": (b"two", 27, "Q", 148, "two starts at no multiple of 32"),
    "overlap": (b"two", 27, "Q", 128, "one and two overlap"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_a_damaged_header_is_refused_in_little_memory(case, tmp_path):
    (path,) = write(tmp_path)
    mark, distance, layout, value, message = DAMAGE[case]
    data = bytearray(path.read_bytes())
    struct.pack_into(layout, data, data.index(mark) + distance, value)
    path.write_bytes(data)

    def refuse():
        with pytest.raises(ValueError, match=message):
            map_file(path)

    assert peak_of(refuse) < 1 << 20


@pytest.mark.parametrize("counts", [(2**17, 0), (0, 2**16)])
def test_a_large_file_of_zeros_is_not_walked(counts, tmp_path):
    with open(tmp_path / "model.gguf", "wb") as file:
        file.write(struct.pack("<4sIQQ", b"GGUF", 3, *counts))
        file.truncate(1 << 29)
    with pytest.raises(ValueError, match="damaged"):
        map_file(tmp_path / "model.gguf")


def test_a_vocabulary_stays_in_the_file(tmp_path):
    (path,) = write(tmp_path, [f"word{each}" for each in range(20_000)])
    assert peak_of(lambda: map_file(path)) < 1 << 16
