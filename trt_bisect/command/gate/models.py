"""Find the models that the command names, and tell them apart."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from trt_bisect.errors import BisectError
from trt_bisect.report import fallback, reproducer

_SAVED = {reproducer.MANIFEST, fallback._MANIFEST}


def find_models(words: Sequence[str]) -> list[Path]:
    """List each file, and the ONNX files under each folder, once and in the order given."""
    found: dict[Path, Path] = {}
    for given in map(Path, words):
        paths = list(_under(given, ())) if os.path.isdir(given) else [given]  # noqa: PTH112
        if not paths:
            raise BisectError(f"There is no .onnx file under {given}. Give the models' folder.")
        for path in paths:
            found.setdefault(location(path), path)
    return list(found.values())


def location(model: Path) -> Path:
    """Give the same path for a model however it is reached.

    A link to a file keeps its own name, since a store such as DVC's changes what it leads to.
    """
    return Path(os.path.realpath(model.parent), model.name)


def distinct_names(models: Sequence[Path]) -> list[Path]:
    """Give each model's path from the folder that holds them all."""
    for form in (lambda x: Path(os.path.abspath(x)), location):  # noqa: PTH100
        # The first form keeps the names of linked folders, but may merge two paths with `..`.
        if len(set(paths := list(map(form, models)))) == len(models):
            break
    # On Windows the drive becomes a folder, since two drives have no top in common.
    paths = [Path(each.drive.strip("\\:"), *each.parts[1:]) for each in paths]
    top = os.path.commonpath([each.parent for each in paths])
    return [each.relative_to(top) for each in paths]


def _under(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Yield a folder's models, but none that is hidden or that a save of ours holds."""
    try:
        entries = sorted(each for each in folder.iterdir() if not each.name.startswith("."))
        folders = set(filter(Path.is_dir, entries))
    except OSError as error:
        raise BisectError(
            f"Cannot read the folder {folder}: {error.strerror}. Check its permissions."
        ) from None
    real = folder.resolve()
    if real in above or (above and _SAVED.intersection(each.name for each in entries)):
        return
    for entry in entries:
        if entry in folders:
            yield from _under(entry, (*above, real))
        elif entry.suffix.lower() == ".onnx":
            yield entry
