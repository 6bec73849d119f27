"""What the command prints and saves."""

import argparse
import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from trt_bisect.errors import BisectError
from trt_bisect.report.files import require_free, require_writable
from trt_bisect.report.report import Report
from trt_bisect.report.sweep import Sweep
from trt_bisect.report.versions import Versions
from trt_bisect.report.words import printable

BAD_INPUT = 2
_ERROR_FORMAT_VERSION = 1


def tell(message: str) -> None:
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


def refuse(message: str, *, as_json: bool) -> int:
    """Say what is wrong with the input, and give the exit status for that."""
    message = " ".join(message.split())
    tell(f"trt-bisect: {message}")
    if as_json:
        with contextlib.suppress(BisectError):
            show(json.dumps({"format_version": _ERROR_FORMAT_VERSION, "error": message}, indent=2))
    return BAD_INPUT


def check_places(args: argparse.Namespace) -> None:
    """Before the search, not after it."""
    places = {flag: getattr(args, flag, None) for flag in ("output", "save_workaround", "html")}
    given = [os.path.realpath(place) for place in places.values() if place]
    if len(set(given)) < len(given):
        raise BisectError("-o, --html and --save-workaround name one place. Give each its own.")
    for flag, place in places.items():
        if place:
            require_writable(require_free(place, may_be_folder=flag == "output"))


def save(result: Report | Sweep | Versions, args: argparse.Namespace) -> bool:
    """Whether all went where it was asked to. One failure does not stop the rest."""
    saved = []
    if isinstance(result, Report) and hasattr(args, "output"):
        has_reproducer = any(each.reproducer for each in result.findings)
        if args.output and has_reproducer:
            saved.append(_save("the reproducer in", partial(_reproducers, result), args.output))
        elif args.output:
            tell("There is no reproducer, so nothing was saved.")
        elif has_reproducer and not hasattr(args, "folder"):  # A rerun has one already.
            tell("To save the reproducer, add -o FOLDER.")
        place = getattr(args, "save_workaround", None)
        if place and result.workaround:
            saved.append(_save("the model for the workaround as", result.workaround.save, place))
        elif place and result.fallback:
            saved.append(_save("the model in parts in the folder", result.fallback.save, place))
        elif place and result.findings:
            tell("There is no workaround or fallback, so no model was saved.")
    if isinstance(result, Versions) and args.output:
        if result.reproducer:
            saved.append(_save("the reproducer in", result.reproducer.save, args.output))
        else:
            tell("There is no reproducer, so nothing was saved.")
    if args.html:  # Last, since it may go in the reproducer's folder.
        saved.append(_save("the page as", result.save_html, args.html))
    return all(saved)


def _save(what: str, write: Callable[[Path], Path], place: str) -> bool:
    """The search may have taken hours, so what cannot go there goes to a temporary folder."""
    try:
        tell(f"Saved {what} {write(Path(place))}.")
    except BisectError as error:
        tell(f"trt-bisect: {error}")
        with contextlib.suppress(BisectError, OSError):
            spare = Path(tempfile.mkdtemp(prefix="trt-bisect-saved-"), Path(place).name)
            tell(f"Saved {what} {write(spare)} instead.")
        return False
    return True


def _reproducers(report: Report, folder: Path) -> Path:
    """The first goes in the folder, and any others in subfolders."""
    first, *others = (each.reproducer for each in report.findings if each.reproducer)
    first.save(folder)
    for number, reproducer in enumerate(others, 2):
        reproducer.save(folder / f"finding-{number}")
    return folder
