"""Say where each model's files go, and refuse a bad place before the first search."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from trt_bisect.command import output
from trt_bisect.command.gate import junit
from trt_bisect.errors import BisectError
from trt_bisect.report.files import require_free, require_kind, require_not_given, require_writable


def own_places(args: argparse.Namespace, name: Path) -> dict[str, str]:
    """Give the places for one of several models, in the folders that the flags name."""
    return {
        flag: str(Path(folder, f"{name}.html" if flag == "html" else name))
        for flag, folder in output.places(args).items()
    }


def check_folders(args: argparse.Namespace) -> None:
    if args.html and args.html.lower().endswith((".html", ".htm")):
        raise BisectError("Each of several models gets a page. Give --html a folder for them.")
    for folder in output.places(args).values():
        require_kind(Path(folder), is_folder=True)


def check_files(args: argparse.Namespace, each_model: Sequence[argparse.Namespace]) -> None:
    """Check the places of the JUnit file and the baseline, and then those of each model."""
    files = [Path(each) for each in (args.junit, args.baseline) if each]
    taken = set(map(os.path.realpath, output.places(args).values()))
    if len(set(map(os.path.realpath, files)) - taken) < len(files):
        raise BisectError("--junit and --baseline each need a file of their own. Rename one.")
    saves = (x for own in each_model for x in (*output.places(own).values(), own.junit))
    given = {path for own in each_model for path in output.given(own)}
    require_not_given(set(map(Path, filter(None, saves))), given)
    if args.junit:
        file = Path(args.junit)
        if not (args.overwrite or junit.is_ours(file)):
            require_free(file, may_be_folder=False)
        require_kind(file, is_folder=False)
        require_writable(file)
    if args.update_baseline:
        require_writable(args.baseline)
    for own in each_model:
        output.check_places(own)
