"""An output folder that appears whole or not at all."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path


def _expect_free(folder: Path, own: Path | None = None) -> None:
    if folder.exists() and not (folder.is_dir() and {*folder.iterdir()} <= {own}):
        raise FileExistsError(f"{folder} already exists: give a new or empty folder as --output")


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Gives a hidden folder on the same file system, whose files become `folder`'s on success."""
    _expect_free(folder)
    folder = folder.resolve()
    nearest = next(each for each in (folder, *folder.parents) if each.exists())
    try:
        hidden = tempfile.TemporaryDirectory(prefix=".fly-torch-", dir=nearest)
    except OSError as error:
        raise OSError(f"cannot write to {folder}: {error.strerror}") from None
    with hidden:
        # Unlike the temporary folder, it has the user's usual permissions.
        draft = Path(hidden.name, "draft")
        draft.mkdir()
        yield draft
        _expect_free(folder, own=draft.parent)
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(folder)
            return
        # It may be a mount point or the working directory. Nothing loads without the config.
        for file in sorted(draft.iterdir(), key=lambda each: each.name == "config.json"):
            file.rename(folder / file.name)
