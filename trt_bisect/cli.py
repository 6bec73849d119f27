"""The `trt-bisect` command."""

import argparse
import contextlib
import difflib
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

from trt_bisect import api
from trt_bisect.backends.onnx_runtime import OnnxRuntime
from trt_bisect.command import building, doctor, foreign, parsers
from trt_bisect.errors import BisectError
from trt_bisect.report.files import require_free
from trt_bisect.report.report import Report
from trt_bisect.report.sweep import Sweep
from trt_bisect.report.words import printable

_EXIT_STATUS = {"match": 0, "unchecked": 3, "inconclusive": 3}
_FAULT, _BAD_INPUT, _INTERRUPTED = 1, 2, 130
_Shown: TypeAlias = Report | Sweep | doctor.Checkup
_Result = TypeVar("_Result", bound=_Shown)


def main(argv: Sequence[str] | None = None) -> int:
    commands: dict[str, tuple[Callable[[], parsers.Parser], Callable[..., _Shown]]] = {
        "run": (parsers.run_parser, _run),
        "compare": (parsers.compare_parser, _compare),
        "sweep": (parsers.sweep_parser, _sweep),
        "rerun": (parsers.rerun_parser, _rerun),
        "doctor": (parsers.doctor_parser, _doctor),
    }
    words = foreign.without_program(list(sys.argv[1:] if argv is None else argv))
    if words and words[0] == "bisect" and _is_bare(words[0]):
        words[0] = "run"
    if words and words[0] not in commands and _is_bare(words[0]):
        for near in difflib.get_close_matches(words[0], commands, 1, 0.65):
            _tell(f"trt-bisect: There is no command or file '{words[0]}'. Did you mean '{near}'?")
            return _BAD_INPUT
    parser, action = commands[words.pop(0) if words and words[0] in commands else "run"]
    args = parser().read(words)
    if args.passed_over:
        _tell(f"These have no effect here: {', '.join(dict.fromkeys(args.passed_over))}.")
    try:
        _check_places(args)
        with _showing_trials() if args.verbose else contextlib.nullcontext():
            result = action(args)
        if isinstance(result, doctor.Checkup):
            return _FAULT if result.problems else 0
        if args.html:  # Last, since it may go in the reproducer's folder.
            _tell(f"Saved the page as {result.save_html(args.html)}.")
        return _EXIT_STATUS.get(result.verdict, _FAULT)
    except BisectError as error:
        _tell(f"trt-bisect: {' '.join(str(error).split())}")
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED


def _is_bare(word: str) -> bool:
    """Whether it is neither a flag nor a path."""
    return word.isalpha() and not os.path.lexists(word)


def _run(args: argparse.Namespace) -> Report:
    steps = "shrink_nodes shrink_tensors workaround neutral max_seconds max_builds workers"
    has_opt = bool(args.optShapes or args.trt_min_shapes or args.trt_opt_shapes)
    report = api.bisect(
        args.model or args.onnx,
        building.inputs(args, has_opt=has_opt),
        profile=building.profiles(args),
        target=building.target(args),
        progress=not args.verbose,
        **_options(args, f"timeout cache max_marked_bytes atol rtol {steps}"),
    )
    _show(report, args)
    _save(report, args.output)
    if report.workaround and args.save_workaround:
        _tell(
            f"Saved the model for the workaround as {report.workaround.save(args.save_workaround)}."
        )
    return report


def _compare(args: argparse.Namespace) -> Report:
    options = _options(args, "outputs precision atol rtol")
    inputs = building.inputs(args, has_opt=False)
    report = api.compare(args.model or args.onnx, inputs, progress=not args.verbose, **options)
    return _show(report, args)


def _sweep(args: argparse.Namespace) -> Sweep:
    result = api.sweep(
        args.model or args.onnx,
        building.profiles(args),
        target=building.target(args),
        progress=not args.verbose,
        **_options(args, "timeout"),
    )
    return _show(result, args)


def _rerun(args: argparse.Namespace) -> Report:
    report = api.rerun(args.folder, progress=not args.verbose, **_options(args, "neutral"))
    _show(report, args)
    if args.output:
        _save(report, args.output)
    return report


def _doctor(args: argparse.Namespace) -> doctor.Checkup:
    return _show(doctor.examine(), args)


def _check_places(args: argparse.Namespace) -> None:
    """Before the search, not after it."""
    for flag in ("output", "save_workaround", "html"):
        if place := getattr(args, flag, None):
            require_free(place, may_be_folder=flag == "output")


@contextlib.contextmanager
def _showing_trials() -> Iterator[None]:
    logger, handler = logging.getLogger("trt_bisect"), logging.StreamHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _options(args: argparse.Namespace, names: str) -> dict[str, Any]:
    reference = args.reference and OnnxRuntime(args.reference)
    return {"reference": reference, **{name: getattr(args, name) for name in names.split()}}


def _show(result: _Result, args: argparse.Namespace) -> _Result:
    text = result.to_json() if args.json else str(result)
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
    return result


def _tell(message: str) -> None:
    print(printable(message), file=sys.stderr)


def _save(report: Report, folder: str | None) -> None:
    """The first reproducer goes in the folder, and any others in subfolders."""
    reproducers = [each.reproducer for each in report.findings if each.reproducer]
    if folder and reproducers:
        saved = reproducers[0].save(folder)
        for number, reproducer in enumerate(reproducers[1:], 2):
            reproducer.save(saved / f"finding-{number}")
        _tell(f"Saved the reproducer in {saved}.")
    elif folder:
        _tell("There is no reproducer, so nothing was saved.")
    elif reproducers:
        _tell("To save the reproducer, add -o FOLDER.")
