"""The formats by name. Each is plain PyTorch, and none has a kernel of its own."""

import inspect
from collections.abc import Callable, Sequence

from torch import Tensor

from fly_torch._formats import codebook, float8, ggml, integer, microscaling, offset
from fly_torch._formats.format import FLOATS, Format, expect


def _decode_dense(weight: Tensor) -> Tensor:
    expect("weight", weight, *FLOATS)
    return weight


FORMATS = microscaling.FORMATS | integer.FORMATS | codebook.FORMATS | ggml.FORMATS
# An expert that a checkpoint left as it was stands among the packed ones as "fly.dense".
FORMATS |= float8.FORMATS | offset.FORMATS | {"fly.dense": Format(_decode_dense)}
_BUILT_IN = frozenset(FORMATS)
# Those of repacked layers. No file holds their names.
_DERIVED: dict[str, Format] = {}


def register_format(
    name: str,
    decode: Callable[..., Tensor],
    quantize: Callable[[Tensor], Sequence[Tensor]] | None = None,
) -> None:
    """Adds a format for `torch.ops.fly.*` and packed layers.

    `decode(*parts)` gives the weight, and also gets `shape` if it has such a parameter.
    `quantize(weight)` gives the parts. Both are plain PyTorch that the compiler can take whole.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"expected a format's name, but got {name!r}")
    if not callable(decode) or not (quantize is None or callable(quantize)):
        raise TypeError(f"expected functions for {name!r}, but got {decode!r} and {quantize!r}")
    # Compiled calls and stored layers know a format by its name alone.
    if name in FORMATS:
        raise ValueError(f"the format {name!r} already exists: choose another name")
    if name.startswith("fly."):
        raise ValueError(f"names such as {name!r} are kept for the formats of later releases")
    FORMATS[name] = Format(decode, quantize, stacks=False)


def add_derived(digest: str, decode: Callable[..., Tensor]) -> str:
    """The digest must tell the decode from all others: caches know a format by its name."""
    name = f"fly.repacked.{digest}"
    _DERIVED.setdefault(name, Format(decode, stacks=False))
    return name


def any_registered() -> bool:
    """Whether the user has added a format."""
    return not _BUILT_IN.issuperset(FORMATS)


def find_format(name: str) -> Format:
    if name in _DERIVED:
        return _DERIVED[name]
    if name not in FORMATS:
        raise ValueError(f"expected one of the formats {', '.join(FORMATS)}, but got {name!r}")
    return FORMATS[name]


def decode(name: str, parts: Sequence[Tensor], shape: Sequence[int] | None) -> Tensor:
    """The weight, in the type that the format computes in."""
    function = find_format(name).decode
    signature = inspect.signature(function)
    parameters = dict(signature.parameters)
    keywords = {}
    if wanted := parameters.pop("shape", None):
        if shape is None and wanted.default is wanted.empty:
            raise ValueError("expected `shape`, which these parts do not tell, but got None")
        keywords["shape"] = shape and tuple(shape)
    try:
        signature.replace(parameters=list(parameters.values())).bind(*parts)
    except TypeError:
        names = [key + "?" * (each.default is None) for key, each in parameters.items()]
        raise ValueError(f"expected the parts [{', '.join(names)}], but got {len(parts)}") from None
    return function(*parts, **keywords)


def encoder_of(name: str) -> Callable[[Tensor], Sequence[Tensor]]:
    function = find_format(name).encode
    if function is None:
        names = ", ".join(key for key, each in FORMATS.items() if each.encode)
        raise ValueError(f"expected a format that can be quantised to ({names}), but got {name!r}")
    return function


def encode(name: str, weight: Tensor) -> Sequence[Tensor]:
    return encoder_of(name)(weight)
