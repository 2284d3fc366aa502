"""What the loaders' errors share."""

from collections.abc import Iterable


class NotPacked(ValueError):
    """The checkpoint is dense, and transformers loads it by itself."""


def some(names: Iterable[str]) -> str:
    """For a message."""
    names = sorted(names)
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
