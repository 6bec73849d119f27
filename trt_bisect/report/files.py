"""Write files and folders whole or not at all, and over something else only on request."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from trt_bisect.errors import BisectError

Place: TypeAlias = str | os.PathLike[str]


def require_free(place: Place, *, may_be_folder: bool = True) -> None:
    """Raise unless there is nothing at that place, or only an empty folder."""
    is_free = not os.path.lexists(place)
    with contextlib.suppress(OSError):
        is_free = is_free or (may_be_folder and not any(Path(place).iterdir()))
    if not is_free:
        raise BisectError(
            f"{place} is in use and will not be overwritten. "
            "Choose a new name, or pass overwrite=True or --overwrite."
        )


def require_kind(place: Path, *, is_folder: bool) -> None:
    """Raise if a folder would replace a file, or a file would replace a folder or a device."""
    if os.path.lexists(place) and not (place.is_dir() if is_folder else place.is_file()):
        kind = "folder" if is_folder else "file"
        raise BisectError(f"{place} is not a {kind}. Remove it, or choose another name.")


def require_not_given(places: Iterable[Path], given: Collection[Path]) -> None:
    """Raise if one of the places is a file that the user gave, under any of its names."""
    for place in filter(os.path.exists, places):
        if any(map(place.samefile, filter(os.path.exists, given))):
            raise BisectError(
                f"{place} holds the model or the data that you gave, so it is never overwritten. "
                "Choose another name."
            )


def require_writable(place: Place) -> None:
    """Try writing in the nearest folder that exists, and leave nothing behind."""
    path = Path(os.path.realpath(place))
    start = path.parent if os.path.isfile(path) else path  # noqa: PTH113 - it never raises
    # On Windows even the drive may be missing.
    nearest = next(filter(os.path.lexists, (start, *start.parents)), Path(path.anchor))
    with _draft(nearest, Path(place)) as draft:
        (draft / path.relative_to(nearest)).mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def new_folder(
    folder: Place, manifest: str, *, overwrite: bool = False, given: Collection[Path] = ()
) -> Iterator[Path]:
    """Yield a draft to fill, and then move its files to the folder.

    With `overwrite` they take the place of an earlier save. All else in the folder stays.
    """
    target = Path(folder)
    if not overwrite:
        require_free(target)
    require_kind(target, is_folder=True)
    place = Path(os.path.realpath(target))
    with _draft(place if os.path.isdir(place) else place.parent, target) as draft:  # noqa: PTH112
        yield draft
        if draft.parent != place:
            draft.rename(place)
            return
        # The folder itself stays, since it may be a mount point or a shell's directory.
        names = sorted(_names_in(draft), key=lambda name: name == manifest)
        old = _saved_in(target, manifest, names) if overwrite else []
        require_not_given((target / name for name in (*old, *names)), given)
        _swap(draft, target, old, names)


@contextlib.contextmanager
def new_file(
    file: Place, *, overwrite: bool = False, given: Collection[Path] = ()
) -> Iterator[Path]:
    """Yield a draft to write, and then move it to its place with any files put beside it."""
    target = Path(file)
    if not overwrite:
        require_free(target, may_be_folder=False)
    require_kind(target, is_folder=False)
    require_writable(target)  # Windows would take `a:b.html` for a hidden stream of a file `a`.
    with _draft(target.parent, target) as draft:
        yield draft / target.name
        names = sorted(_names_in(draft), key=lambda name: name == target.name)
        require_not_given(map(target.with_name, names), given)
        is_replaced = overwrite and os.path.lexists(target)
        if is_replaced and len(names) == 1:
            (draft / target.name).replace(target)
        else:
            old = [name for name in reversed(names) if os.path.lexists(target.with_name(name))]
            _swap(draft, target.parent, old if is_replaced else [], names)


def remove_saved(folder: Path, manifest: str, given: Collection[Path]) -> None:
    """Remove the files of an earlier save, and their folder if it holds nothing else."""
    files = [folder / name for name in _saved_in(folder, manifest, ())]
    require_not_given(files, given)
    with contextlib.suppress(OSError):
        for file in files:
            file.unlink()
        if files:
            folder.rmdir()


def write_json(path: Path, data: object) -> None:
    path.write_bytes(json.dumps(data, indent=2, allow_nan=False).encode() + b"\n")


def write_manifest(path: Path, data: Mapping[str, object]) -> None:
    """Write a draft's last file. It lists the others, so that a later save knows them as ours."""
    write_json(path, {**data, "files": sorted(_names_in(path.parent))})


def _names_in(folder: Path) -> list[str]:
    return [each.name for each in folder.iterdir()]


def _saved_in(folder: Path, manifest: str, usual: Sequence[str]) -> list[str]:
    """Name the files of an earlier save, the manifest first. Without a list, they are `usual`."""
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
        saved = json.loads((folder / manifest).read_bytes())
        if "format_version" in saved:
            present = {each.name for each in folder.iterdir() if each.is_file()} - {manifest}
            return [manifest, *present.intersection(saved.get("files", usual))]
    return []


def _swap(draft: Path, folder: Path, old: Sequence[str], new: Sequence[str]) -> None:
    """Move the old files out and the new ones in, and move all back if that is cut short.

    The file that makes a save loadable leaves first and comes last, so even after a power cut
    there is no mixture of two saves that looks whole.
    """
    for name in new:
        if name not in old and os.path.lexists(folder / name):
            raise BisectError(
                f"{folder / name} is not from an earlier save, and will not be overwritten. "
                "Move it away, or choose another place."
            )
    (aside := draft / ".replaced").mkdir()
    moves = [(folder / name, aside / name) for name in old]
    moves += [(draft / name, folder / name) for name in new]
    try:
        for source, destination in moves:
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(moves):
            if os.path.lexists(destination) and not os.path.lexists(source):
                destination.rename(source)
        raise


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
