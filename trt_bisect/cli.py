"""The `trt-bisect` command."""

import argparse
import logging
import sys
from collections.abc import Sequence
from typing import Any

from trt_bisect import api, cli_flags
from trt_bisect.backends.onnx_runtime import OnnxRuntime
from trt_bisect.errors import BisectError
from trt_bisect.report.files import require_free
from trt_bisect.report.report import Report
from trt_bisect.report.sweep import Sweep

_EXIT_STATUS = {"match": 0, "unchecked": 3, "inconclusive": 3}
_FAULT, _BAD_INPUT, _INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    commands = {
        "run": (cli_flags.run_parser, _run),
        "compare": (cli_flags.compare_parser, _compare),
        "sweep": (cli_flags.sweep_parser, _sweep),
        "rerun": (cli_flags.rerun_parser, _rerun),
    }
    words = list(sys.argv[1:] if argv is None else argv)
    parser, action = commands[words.pop(0) if words and words[0] in commands else "run"]
    args = parser().parse_args(words)
    if args.verbose:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("trt_bisect").setLevel(logging.INFO)
    try:
        return _EXIT_STATUS.get(action(args), _FAULT)
    except BisectError as error:
        print(f"trt-bisect: {error}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED


def _run(args: argparse.Namespace) -> str:
    if args.output:  # Before the search, not after it.
        require_free(args.output)
    if args.save_workaround:
        require_free(args.save_workaround, may_be_folder=False)
    steps = "shrink_nodes shrink_tensors workaround neutral max_seconds max_builds workers"
    report = api.bisect(
        args.model or args.onnx,
        args.inputs,
        profile=cli_flags.profile(args),
        target=cli_flags.target(args),
        **_options(args, f"timeout cache max_marked_bytes atol rtol {steps}"),
    )
    _show(report, args)
    _save(report, args.output)
    if report.workaround and args.save_workaround:
        _tell(
            f"Saved the model for the workaround as {report.workaround.save(args.save_workaround)}."
        )
    return report.verdict


def _compare(args: argparse.Namespace) -> str:
    options = _options(args, "outputs precision atol rtol")
    return _show(api.compare(args.model or args.onnx, args.inputs, **options), args)


def _sweep(args: argparse.Namespace) -> str:
    profile, target = cli_flags.profile(args), cli_flags.target(args)
    result = api.sweep(args.model or args.onnx, profile, target=target, **_options(args, "timeout"))
    return _show(result, args)


def _rerun(args: argparse.Namespace) -> str:
    if args.output:
        require_free(args.output)
    report = api.rerun(args.folder, **_options(args, "neutral"))
    _show(report, args)
    if args.output:
        _save(report, args.output)
    return report.verdict


def _options(args: argparse.Namespace, names: str) -> dict[str, Any]:
    reference = args.reference and OnnxRuntime(args.reference)
    return {"reference": reference, **{name: getattr(args, name) for name in names.split()}}


def _show(result: Report | Sweep, args: argparse.Namespace) -> str:
    print(result.to_json() if args.json else result, flush=True)
    return result.verdict


def _tell(message: str) -> None:
    print(message, file=sys.stderr)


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
