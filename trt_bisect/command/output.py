"""What the command prints and saves."""

import argparse
import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path

from trt_bisect.errors import BisectError
from trt_bisect.report.files import (
    remove_saved,
    require_free,
    require_kind,
    require_not_given,
    require_writable,
)
from trt_bisect.report.report import Report
from trt_bisect.report.reproducer import MANIFEST
from trt_bisect.report.sweep import Sweep
from trt_bisect.report.versions import Versions
from trt_bisect.report.words import printable

FAULT, BAD_INPUT, UNDECIDED, INTERRUPTED = 1, 2, 3, 130
_ERROR_FORMAT_VERSION = 1
_PLACES = ("converted", "output", "save_workaround", "html")


def places(args: argparse.Namespace) -> dict[str, str]:
    """Give where to save each thing that was asked for. No subcommand has all these flags."""
    return {flag: place for flag in _PLACES if (place := getattr(args, flag, None))}


def exit_status(verdict: str) -> int:
    return {"match": 0, "unchecked": UNDECIDED, "inconclusive": UNDECIDED}.get(verdict, FAULT)


def tell(message: str) -> None:
    with contextlib.suppress(OSError):  # A closed pipe must not keep the rest from being saved.
        print(printable(message), file=sys.stderr)


def show(text: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError as error:
        # Or Python would try to write it again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # A reader such as `head` has had enough.
            raise BisectError(
                f"Cannot write the result: {error.strerror}. Send it elsewhere, or free space."
            ) from None


def deliver(text: str) -> bool:
    """Print a result, and say whether that could be done."""
    try:
        show(text)
    except BisectError as error:
        refuse(str(error), as_json=False)
        return False
    return True


def refuse(message: str, *, as_json: bool) -> int:
    """Say what is wrong with the input, and give the exit status for that."""
    message = " ".join(message.split())
    tell(f"trt-bisect: {message}")
    if as_json:
        with contextlib.suppress(BisectError):
            show(json.dumps({"format_version": _ERROR_FORMAT_VERSION, "error": message}, indent=2))
    return BAD_INPUT


def check_places(args: argparse.Namespace) -> None:
    """Refuse a place that cannot be saved to, before the search and not after it."""
    paths = {flag: Path(place) for flag, place in places(args).items()}
    if len(set(map(os.path.realpath, paths.values()))) < len(paths):
        raise BisectError("-o, --html and --save-workaround name one place. Give each its own.")
    for flag, place in paths.items():
        require_not_given([place], given(args))
        if not args.overwrite:
            require_free(place, may_be_folder=flag == "output")
        elif flag != "save_workaround":  # That may turn out to be a file or a folder.
            require_kind(place, is_folder=flag == "output")
        require_writable(place)


def save(
    result: Report | Sweep | Versions,
    args: argparse.Namespace,
    remark: Callable[[str], object] = tell,
) -> bool:
    """Save all that was asked for, and say whether each went to its place.

    `remark` is told what there was not to save.
    """
    # One failure does not stop the rest.
    saved = [save_one(*each, overwrite=args.overwrite) for each in _saves(result, args, remark)]
    return all(saved)


def given(args: argparse.Namespace) -> list[Path]:
    """List what the other arguments may name: the model, inputs, caches, plugins and so on."""

    def paths(value: object) -> Iterator[Path]:
        if isinstance(value, list | tuple):
            yield from (path for each in value for path in paths(each))
        elif isinstance(value, str) and value:
            yield Path(value)

    outs = (*_PLACES, "junit")
    return list(paths([value for flag, value in vars(args).items() if flag not in outs]))


def _saves(
    result: Report | Sweep | Versions, args: argparse.Namespace, remark: Callable[[str], object]
) -> Iterator[tuple[str, Callable[..., Path], str]]:
    """Yield the words, the function and the place of each save, and remark on what is lacking."""
    if isinstance(result, Report) and hasattr(args, "output"):
        has_reproducer = any(each.reproducer for each in result.findings)
        if args.output and has_reproducer:
            yield "the reproducer in", partial(_reproducers, result, given(args)), args.output
        elif args.output:
            remark("There is no reproducer, so nothing was saved.")
        elif has_reproducer and not hasattr(args, "folder"):  # A rerun has one already.
            remark("To save the reproducer, add -o FOLDER.")
        place = getattr(args, "save_workaround", None)
        if place and result.workaround:
            yield "the model for the workaround as", result.workaround.save, place
        elif place and result.fallback:
            yield "the model in parts in the folder", result.fallback.save, place
        elif place and result.findings:
            remark("No workaround or fallback was found, so no model was saved.")
    if isinstance(result, Report) and hasattr(args, "converted"):
        if result.verdict not in ("match", "unchecked"):
            remark("The converted model has not passed, so it was not saved.")
        elif args.converted:
            yield "the converted model as", result._save_model, args.converted
        else:
            remark("To save the converted model, add -o FILE.")
    if isinstance(result, Versions) and args.output:
        if result.reproducer:
            yield "the reproducer in", result.reproducer.save, args.output
        else:
            remark("There is no reproducer, so nothing was saved.")
    if args.html:  # Last, since it may go in the reproducer's folder.
        yield "the page as", result.save_html, args.html


def save_one(what: str, write: Callable[..., Path], place: str, *, overwrite: bool) -> bool:
    """Save to the place or, since the search may have taken hours, else to a temporary folder."""
    try:
        tell(f"Saved {what} {write(Path(place), overwrite=overwrite)}.")
    except BisectError as error:
        tell(f"trt-bisect: {error}")
        with contextlib.suppress(BisectError, OSError):
            name = Path(os.path.realpath(place)).name  # The place may be "." or "..".
            spare = Path(tempfile.mkdtemp(prefix="trt-bisect-saved-"), name)
            tell(f"Saved {what} {write(spare, overwrite=False)} instead.")
        return False
    return True


def _reproducers(report: Report, given: Collection[Path], folder: Path, *, overwrite: bool) -> Path:
    """Save the first reproducer in the folder, and any others in subfolders."""
    first, *others = (each.reproducer for each in report.findings if each.reproducer)
    first.save(folder, overwrite=overwrite)
    subfolders = {folder / f"finding-{number}": each for number, each in enumerate(others, 2)}
    for subfolder, reproducer in subfolders.items():
        reproducer.save(subfolder, overwrite=overwrite)
    for stale in set(folder.glob("finding-[0-9]*")) - subfolders.keys():
        if stale.name.removeprefix("finding-").isdigit():
            remove_saved(stale, MANIFEST, given)
    return folder
