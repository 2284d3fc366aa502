"""Small results that are slow to work out, kept beside the kernels in the cache."""

import contextlib
import functools
import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fly_torch import _C


@functools.cache
def build_identity() -> str:
    """Changes whenever our kernels may, or the built-in formats that they hold."""
    digest = hashlib.sha256(_C.build_id().encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def recorded(kind: str, facts: Any, work: Callable[[], Any]) -> Any:
    """What `work` gives, or gave for these facts. Both are JSON. A damaged record is a miss."""
    if not (folder := _C.cache_folder()):
        return work()
    key = _digest([build_identity(), facts])
    path = Path(folder, f"{key}.{kind}")
    with contextlib.suppress(OSError, ValueError, TypeError):
        check, value = json.loads(path.read_bytes())
        if check == _digest([key, value]):
            return value
    value = work()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
            json.dump([_digest([key, value]), value], file)
        os.replace(file.name, path)
    return value
