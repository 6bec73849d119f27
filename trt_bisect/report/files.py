"""Write files and folders whole or not at all, and never over something else."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from trt_bisect.errors import BisectError


def require_free(place: str | os.PathLike[str], *, may_be_folder: bool = True) -> Path:
    path = Path(place)
    is_free = not os.path.lexists(path)
    with contextlib.suppress(OSError):
        is_free = is_free or (may_be_folder and not any(path.iterdir()))
    if not is_free:
        raise BisectError(f"{path} is in use and will not be overwritten. Choose a new name.")
    return path


def require_writable(place: str | os.PathLike[str]) -> None:
    """Try it out in the nearest folder that exists, and leave nothing behind."""
    path = Path(os.path.realpath(place))
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    with _draft(nearest, Path(place)) as draft:
        (draft / path.relative_to(nearest)).mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def new_folder(folder: str | os.PathLike[str], last: str) -> Iterator[Path]:
    """Yields a draft to fill. An empty folder is kept, and gets the file `last` after the rest."""
    target = require_free(folder)
    with _draft(target.resolve() if target.is_dir() else target.resolve().parent, target) as draft:
        yield draft
        if draft.parent != target.resolve():
            draft.rename(target)
            return
        # It may be a mount point or a shell's directory, so it cannot be replaced.
        for file in sorted(draft.iterdir(), key=lambda each: each.name == last):
            file.rename(require_free(target / file.name, may_be_folder=False))


@contextlib.contextmanager
def new_file(file: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a draft to write. Any files that are put beside it are moved too, before it."""
    target = require_free(file, may_be_folder=False)
    with _draft(target.resolve().parent, target) as draft:
        yield draft / target.name
        files = sorted(draft.iterdir(), key=lambda each: each.name == target.name)
        places = [require_free(target.with_name(each.name), may_be_folder=False) for each in files]
        for each, place in zip(files, places, strict=True):
            each.rename(place)


def write_json(path: Path, data: object) -> None:
    path.write_bytes(json.dumps(data, indent=2, allow_nan=False).encode() + b"\n")


@contextlib.contextmanager
def _draft(parent: Path, target: Path) -> Iterator[Path]:
    draft = parent / f".trt-bisect-{uuid.uuid4().hex}"
    try:
        draft.mkdir(parents=True)
        yield draft
    except OSError as error:
        raise BisectError(
            f"Cannot write {target}: {error.strerror}. Choose another place, or free space."
        ) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
