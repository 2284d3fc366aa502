"""A quantiser's settings. Each is read, or is known to change no weight, or is refused."""

import json
import re
from collections.abc import Iterable
from typing import Any, TypeVar

T = TypeVar("T")
ADVICE = "use the library that wrote this checkpoint, or pack the dense model with fly_torch"
# Who wrote a checkpoint, and which layers they chose or a server may join. The tensors tell which
# are packed.
_ALWAYS_HARMLESS = """quant_method provider producer transformers_version ignore ignored_layers
    exclude exclude_modules skip_modules modules_to_not_convert modules_to_convert dequantize
    packed_modules_mapping"""
_KINDS = {bool: "true or false", int: "a whole number", str: "text", dict: "an object"}


def unsupported(what: str, value: object, known: Iterable[object] = ()) -> ValueError:
    expected = " or ".join(map(repr, known))
    return ValueError(
        f"{what} {value!r:.200} is not supported"
        + (f": expected {expected}. If it is right, {ADVICE}" if expected else f": {ADVICE}")
    )


def pattern(text: str, setting: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError) as error:
        raise ValueError(f"{setting} has the pattern {text!r}, which is damaged: {error}") from None


class Settings:
    """A key such as "bits|w_bit" lists the names that writers have for one setting."""

    def __init__(self, values: object, path: str = "") -> None:
        if not isinstance(values, dict):
            raise ValueError(
                f"expected the setting {path} to be an object, but got {values!r:.200}"
            )
        self.values: dict[str, Any] = values
        self._path = f"{path}." if path else ""
        self._read: set[str] = set()

    def name(self, key: str) -> str:
        keys = key.split("|")
        return self._path + next((each for each in keys if each in self.values), keys[0])

    def raw(self, key: str) -> Any:
        self._read.update(keys := key.split("|"))
        found = {each: self.values[each] for each in keys if self.values.get(each) is not None}
        if len({str(each).lower() for each in found.values()}) > 1:
            raise ValueError(f"the settings {found} disagree: correct the one that is wrong")
        return next(iter(found.values()), None)

    def optional(self, key: str, kind: type[T]) -> T | None:
        value = self.raw(key)
        if kind is int and isinstance(value, float) and value.is_integer():
            value = int(value)
        elif kind is bool and value in (0, 1):
            value = bool(value)
        if value is not None and type(value) is not kind:
            raise ValueError(
                f"expected the setting {self.name(key)} to be {_KINDS.get(kind, 'a list')}, "
                f"but got {value!r:.200}"
            )
        return value

    def get(self, key: str, default: T) -> T:
        value = self.optional(key, type(default))
        return default if value is None else value

    def choice(self, key: str, *known: T, default: T | None = None, what: str = "") -> T:
        """Text is compared in lower case."""
        value: Any = self.optional(key, type(known[0]))
        value = default if value is None else value.lower() if isinstance(value, str) else value
        if value not in known:
            raise unsupported(f"the setting {self.name(key)}{what and f': {what}'}", value, known)
        return known[known.index(value)]

    def bits(self, key: str, *known: int, default: int | None = None) -> int:
        return self.choice(key, *known, default=default, what="the bit width")

    def group_size(self, key: str, default: int | None = None) -> int | None:
        """-1 stands for a whole row."""
        size = self.optional(key, int)
        if size is not None and size < 1 and size != -1:
            raise ValueError(f"expected {self.name(key)} to be positive or -1, but got {size}")
        return default if size is None else size

    def block(self, key: str) -> tuple[int, int] | None:
        value = self.raw(key)
        if isinstance(value, str) and re.fullmatch(r"\d{1,9}x\d{1,9}", value):
            value = [int(each) for each in value.split("x")]
        if value is None:
            return None
        if not isinstance(value, list) or [*map(type, value)] != [int, int] or min(value) < 1:
            raise ValueError(f"expected {self.name(key)} to be two sizes, but got {value!r:.200}")
        return value[0], value[1]

    def section(self, key: str) -> "Settings":
        return Settings(self.raw(key) or {}, self.name(key))

    def sections(self, key: str) -> dict[str, "Settings"]:
        table, path = self.section(key).values, self.name(key)
        return {name: Settings(each or {}, f"{path}.{name}") for name, each in table.items()}

    def finish(self, *harmless: str) -> None:
        """Refuses what was not read and is not among these words, unless it is switched off."""
        known = self._read.union(*(each.split() for each in (_ALWAYS_HARMLESS, *harmless)))
        for key, value in self.values.items():
            if value and key not in known:
                raise ValueError(
                    f"the setting {self._path}{key} of {value!r:.200} is not supported: remove it "
                    f"if it changes no result, or else {ADVICE}"
                )


def parse(text: str | bytes, name: str) -> Settings:
    """The settings that a layer has for itself."""
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its {name} is damaged: {error}") from None
    return Settings(values, name)
