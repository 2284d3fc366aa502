"""A GGUF file's keys and tensors: checked, and mapped but not read."""

import itertools
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from fly_torch._formats import FORMATS
from fly_torch._formats.ggml import FORMAT_OF_TYPE

# Real files stay far below these.
_MOST_HEADER_BYTES = 1 << 28
_MOST_ITEMS = 1 << 22
_MOST_KEYS = 1 << 16
_MOST_TENSORS = 1 << 17
_NUMBERED = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_LENGTH = struct.Struct("<Q")


class GgufTensor(NamedTuple):
    # With a format, its one part: the bytes of each row.
    data: Tensor
    format: str | None
    shape: tuple[int, ...]

    def decoded(self) -> Tensor:
        return FORMATS[self.format].decode(self.data) if self.format else self.data.float()


class GgufFile(NamedTuple):
    path: Path
    # An array of numbers is NumPy's, and one of strings is `Strings`.
    keys: dict[str, Any]
    tensors: dict[str, GgufTensor]
    # The paths that the tensors lie in.
    mapped: list[str]


@dataclass(frozen=True)
class Strings:
    """An array of strings that stays in the file: a vocabulary has some 100,000."""

    data: memoryview
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[bytes]:
        end = 0
        for _ in range(self.count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(self.data, end)[0]
            yield bytes(self.data[start:end])


def _check_count(owner: str, count: int, things: str, most: int) -> None:
    if count > most:
        raise ValueError(f"{owner} claims {count} {things}, and the limit is {most}")


class _Reader(gguf.GGUFReader):
    """The package's reader believes every count, and keeps an object for each item of an array."""

    _items = 0

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if self.byte_order != "I":
            raise ValueError("it is big-endian: convert it with gguf-convert-endian")
        self._check_end(int(offset) + int(count) * np.dtype(dtype).itemsize)
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _check_end(self, end: int) -> None:
        if end > len(self.data):
            raise ValueError(f"it has {len(self.data)} bytes, and its header asks for {end}")
        if end > _MOST_HEADER_BYTES and not hasattr(self, "data_offset"):
            raise ValueError(f"its header is longer than {_MOST_HEADER_BYTES} bytes")

    def _build_fields(self, offs: int, count: int) -> int:
        tensors = self.fields["GGUF.tensor_count"].contents()
        _check_count("its header", tensors, "tensors", _MOST_TENSORS)
        _check_count("its header", count, "keys", _MOST_KEYS)
        return super()._build_fields(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = gguf.GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, start = self._get(orig_offs + 4, np.uint64), orig_offs + 12
        self._items += int(count[0])
        _check_count("its header", self._items, "items in arrays", _MOST_ITEMS)
        if kind == gguf.GGUFValueType.ARRAY:
            raise ValueError("a key is an array of arrays")
        if kind == gguf.GGUFValueType.STRING:
            end, data = start, self.data.data
            self._check_end(start + int(count[0]) * _LENGTH.size)
            for _ in range(count[0]):
                if end + _LENGTH.size > len(data):
                    self._check_end(end + _LENGTH.size)
                end += _LENGTH.size + _LENGTH.unpack_from(data, end)[0]
            items = self._get(start, np.uint8, end - start)
        else:
            items = self._get(start, self.gguf_scalar_to_np[kind], count[0])
        return 12 + items.nbytes, [count, items], [1], [gguf.GGUFValueType.ARRAY, kind]

    def _get_tensor_info_field(self, orig_offs: int) -> gguf.ReaderField:
        field = super()._get_tensor_info_field(orig_offs)
        *_, sizes, (kind,), (offset,) = field.parts
        if not field.name or len(sizes) > 8 or not sizes.all() or offset > len(self.data):
            raise ValueError(f"the entry of the tensor {field.name[:80]!r} has no valid extent")
        if kind not in gguf.GGML_QUANT_SIZES:
            raise _UnknownTypeError(field.name, f"number {kind}")
        return field


class _UnknownTypeError(ValueError):
    def __init__(self, name: str, kind: str) -> None:
        super().__init__(
            f"{name} has the GGUF type {kind}, which is not supported: "
            f"use a file with {', '.join(FORMAT_OF_TYPE)} or floats"
        )


def _value(field: gguf.ReaderField) -> Any:
    last, is_text = field.parts[-1], field.types[-1] == gguf.GGUFValueType.STRING
    if field.types[0] == gguf.GGUFValueType.ARRAY:
        return Strings(last.data, int(field.parts[-2][0])) if is_text else last
    return str(last.data, "utf-8", "replace") if is_text else last.item()


def _tensor(entry: gguf.ReaderTensor) -> GgufTensor:
    kind, data = entry.tensor_type.name, torch.from_numpy(entry.data)
    if kind == "BF16":
        data = data.view(torch.bfloat16)
    elif data.dtype == torch.uint8 and kind not in FORMAT_OF_TYPE:
        raise _UnknownTypeError(entry.name, kind)
    return GgufTensor(data, FORMAT_OF_TYPE.get(kind), tuple(entry.shape.tolist()[::-1]))


def _check_places(reader: _Reader) -> None:
    entries = sorted(reader.tensors, key=lambda each: each.data_offset)
    for entry in entries:
        if entry.data_offset % int(reader.alignment):
            raise ValueError(f"{entry.name} starts at no multiple of {reader.alignment} bytes")
    for first, second in itertools.pairwise(entries):
        if first.data_offset + first.n_bytes > second.data_offset:
            raise ValueError(f"{first.name} and {second.name} overlap")


def _map_one(path: Path) -> GgufFile:
    try:
        reader = _Reader(path, "c")
        _check_places(reader)
    except _UnknownTypeError:
        raise
    except (ValueError, KeyError) as error:
        raise ValueError(f"{path} is truncated or damaged, or is no GGUF file: {error}") from None
    fields = [each for each in reader.fields.values() if not each.name.startswith("GGUF.")]
    keys = {each.name: _value(each) for each in fields}
    return GgufFile(path, keys, {each.name: _tensor(each) for each in reader.tensors}, [str(path)])


def file_names(name: str) -> list[str]:
    """All the files of a model that is split, from the name of any. Otherwise, the name."""
    if not (numbered := _NUMBERED.fullmatch(name)):
        return [name]
    stem, _, count = numbered.groups()
    return [f"{stem}-{number + 1:05}-of-{count}.gguf" for number in range(int(count))]


def _place(file: GgufFile) -> tuple[int, int]:
    """Which file this is, from 1, and of how many."""
    index, count = file.keys.get("split.no", 0), file.keys.get("split.count", 1)
    if type(index) is not int or type(count) is not int:
        raise ValueError(f"expected split.no and split.count of {file.path} to be integers")
    return index + 1, max(count, 1)


def map_file(path: Path) -> GgufFile:
    """With the tensors of the files beside it, if it is one of several."""
    given = _map_one(path)
    if _place(given) == (1, 1):
        return given
    count, names = _place(given)[1], file_names(path.name)
    if len(names) != count or count == 1:
        raise ValueError(
            f"{path} has a split.no and a split.count that make it file {_place(given)[0]} of "
            f"{count}: expected names such as model-00001-of-{count:05}.gguf"
        )
    files = []
    for number, each in enumerate(map(path.with_name, names), 1):
        if not each.is_file():
            raise ValueError(f"{each} is missing: put all {count} files in one folder")
        files.append(given if each == path else _map_one(each))
        if _place(files[-1]) != (number, count):
            raise ValueError(f"the split.no and split.count of {each} disagree with its name")
    first, *others = files
    for file in others:
        for name in first.tensors.keys() & file.tensors.keys():
            raise ValueError(f"{file.path} has the tensor {name}, which an earlier file has too")
        first.tensors.update(file.tensors)
        first.mapped.extend(file.mapped)
    if str(total := first.keys.get("split.tensors.count")) != str(len(first.tensors)):
        raise ValueError(
            f"the split.tensors.count of {first.path} is {total}, "
            f"but its files have {len(first.tensors)} tensors"
        )
    return first
