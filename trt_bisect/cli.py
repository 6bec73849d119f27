"""The `trt-bisect` command."""

import argparse
import contextlib
import difflib
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from trt_bisect import api
from trt_bisect.backends.trt import TensorRT
from trt_bisect.command import building, doctor, foreign, gate, output, parsers
from trt_bisect.errors import BisectError
from trt_bisect.report.report import Report
from trt_bisect.report.sweep import Sweep
from trt_bisect.report.versions import Versions
from trt_bisect.trials.interrupts import handling_ctrl_c

_Shown: TypeAlias = Report | Sweep | Versions | doctor.Checkup


def main(argv: Sequence[str] | None = None) -> int:
    commands: dict[str, tuple[Callable[[], parsers.Parser], Callable[..., _Shown]]] = {
        "run": (parsers.run_parser, _run),
        "convert": (parsers.convert_parser, _convert),
        "compare": (parsers.compare_parser, _compare),
        "sweep": (parsers.sweep_parser, _sweep),
        "probe": (parsers.probe_parser, _probe),
        "rerun": (parsers.rerun_parser, _rerun),
        "versions": (parsers.versions_parser, _versions),
        "doctor": (parsers.doctor_parser, _doctor),
    }
    words = foreign.without_program(list(sys.argv[1:] if argv is None else argv))
    if words and words[0] == "bisect" and _is_bare(words[0]):
        words[0] = "run"
    if words and words[0] not in commands and _is_bare(words[0]):
        for near in difflib.get_close_matches(words[0], commands, 1, 0.65):
            text = f"There is no command or file '{words[0]}'. Did you mean '{near}'?"
            return output.refuse(text, as_json="--json" in words)
    parser, action = commands[words.pop(0) if words and words[0] in commands else "run"]
    args = parser().read(words)
    if args.passed_over:
        output.tell(f"These have no effect here: {', '.join(dict.fromkeys(args.passed_over))}.")
    try:
        with handling_ctrl_c(), _showing_trials() if args.verbose else contextlib.nullcontext():
            if action is _run and gate.is_wanted(args):
                return gate.run(args, _run)
            args = gate.with_own_flags(args, tell=True) if action is _run else args
            output.check_places(args)
            return _deliver(action(args), args)
    except (BisectError, PermissionError) as error:
        return output.refuse(str(error), as_json=args.json)
    except KeyboardInterrupt:
        return output.INTERRUPTED


def _deliver(result: _Shown, args: argparse.Namespace) -> int:
    is_whole = output.deliver(result.to_json() if args.json else str(result))
    if isinstance(result, doctor.Checkup):
        status = output.FAULT if result.problems else 0
    else:
        verdict = result._section().verdict if isinstance(result, Versions) else result.verdict
        status = output.exit_status(verdict)
        is_whole &= output.save(result, args)
    return status if is_whole else output.BAD_INPUT


def _is_bare(word: str) -> bool:
    """Whether it is neither a flag nor a path."""
    return word.isalpha() and not os.path.lexists(word)


def _run(args: argparse.Namespace) -> Report:
    steps = "shrink_nodes shrink_tensors workaround neutral max_seconds max_builds workers"
    target = building.target(args)
    if args.build_only:
        if not isinstance(target, TensorRT) or target.engine:
            raise BisectError(
                "--build-only needs TensorRT to build. Drop --provider or --loadEngine."
            )
        target = replace(target, _only_builds=True)
    return api.bisect(
        args.model or args.onnx,
        building.inputs(args, has_opt=_has_opt(args)),
        profile=building.profiles(args),
        target=target,
        shapes=args.also_shapes,
        progress=not args.verbose,
        **_options(args, f"timeout cache original max_marked_bytes atol rtol {steps}"),
    )


def _convert(args: argparse.Namespace) -> Report:
    if (args.fp16 or args.to == "fp16") and (args.bf16 or args.to == "bf16"):
        raise BisectError("--fp16 and --bf16 are two conversions. Choose one.")
    precision: Any = args.to or ("bf16" if args.bf16 else "fp16")
    return api.convert(
        args.model or args.onnx,
        building.inputs(args, has_opt=_has_opt(args)),
        precision,
        profile=building.profiles(args),
        target=building.target(argparse.Namespace(**vars(args) | {"fp16": False, "bf16": False})),
        progress=not args.verbose,
        **_options(args, "timeout cache atol rtol max_seconds max_builds workers"),
    )


def _probe(args: argparse.Namespace) -> Report:
    return api.probe(
        args.model or args.onnx,
        building.inputs(args, has_opt=_has_opt(args)),
        profile=building.profiles(args),
        target=building.target(args),
        progress=not args.verbose,
        **_options(args, "start end mark timeout atol rtol"),
    )


def _compare(args: argparse.Namespace) -> Report:
    options = _options(args, "outputs precision atol rtol")
    inputs = building.inputs(args, has_opt=False)
    return api.compare(args.model or args.onnx, inputs, progress=not args.verbose, **options)


def _sweep(args: argparse.Namespace) -> Sweep:
    return api.sweep(
        args.model or args.onnx,
        building.profiles(args),
        target=building.target(args),
        progress=not args.verbose,
        **_options(args, "timeout max_seconds"),
    )


def _rerun(args: argparse.Namespace) -> Report:
    target = None if args.python is None else TensorRT(python=args.python)
    options = _options(args, "neutral")
    return api.rerun(args.folder, target=target, progress=not args.verbose, **options)


def _versions(args: argparse.Namespace) -> Versions:
    if not args.python and not args.computeCapabilities:
        raise BisectError("Give --python for each TensorRT, or --computeCapabilities for each GPU.")
    gpus = args.computeCapabilities.split(",") if args.computeCapabilities else [None]
    releases = [building.tensorrt(args, each) for each in args.python or [None]]
    return api.versions(
        args.model or args.onnx,
        building.inputs(args, has_opt=_has_opt(args)),
        profile=[each for each in building.profiles(args) if each] or None,
        targets=[replace(each, compute_capability=gpu) for each in releases for gpu in gpus],
        progress=not args.verbose,
        **_options(args, "timeout"),
    )


def _has_opt(args: argparse.Namespace) -> bool:
    return bool(args.optShapes or args.trt_min_shapes or args.trt_opt_shapes)


def _doctor(args: argparse.Namespace) -> doctor.Checkup:
    return doctor.examine(args.python)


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
    return {
        "reference": building.reference(args),
        **{name: getattr(args, name) for name in names.split()},
    }
