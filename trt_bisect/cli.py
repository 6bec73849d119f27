"""The `trt-bisect` command. Build flags are spelt as trtexec spells them."""

import argparse
import logging
import sys
from collections.abc import Sequence
from typing import Any

from trt_bisect.api import bisect, compare
from trt_bisect.backends.onnx_runtime import OnnxRuntime
from trt_bisect.backends.trt import TensorRT
from trt_bisect.errors import BisectError
from trt_bisect.report.report import Report
from trt_bisect.report.reproducer import require_free
from trt_bisect.tensors import Profile, Shape

_EXIT_STATUS = {"match": 0, "unchecked": 3, "inconclusive": 3}
_FAULT, _BAD_INPUT, _INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    command = words.pop(0) if words[:1] in (["run"], ["compare"]) else "run"
    parser = _run_parser() if command == "run" else _compare_parser()
    args = parser.parse_args(words)
    if (args.model is None) == (args.onnx is None):
        parser.error("give one model, as MODEL or --onnx=MODEL")
    try:
        report = _run(args) if command == "run" else _compare(args)
        print(report.to_json() if args.json else report, flush=True)
        if command == "run":
            _save(report, args.output)
    except BisectError as error:
        print(f"trt-bisect: {error}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
    return _EXIT_STATUS.get(report.verdict, _FAULT)


def _common_parser(prog: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=prog,
        description=description,
        epilog="Exit status: 0 match, 1 a fault, 2 bad input, 3 unchecked or inconclusive.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="the ONNX file")
    add("--onnx", metavar="MODEL", help="the same, as trtexec takes it")
    add("--inputs", action="append", metavar="FILE", help=".npz or .npy; repeat for more samples")
    add("--json", action="store_true", help="print the report as JSON")
    add("--atol", type=float, help="your own absolute tolerance")
    add("--rtol", type=float, help="your own relative tolerance")
    add("--reference", choices=("cpu", "cuda"), help="ONNX Runtime's provider (default: cpu)")
    return parser


def _run_parser() -> argparse.ArgumentParser:
    parser = _common_parser(
        "trt-bisect [run]",
        "Find the node at which TensorRT gets a model wrong. "
        "To check the outputs of your own code, see `trt-bisect compare --help`.",
    )
    add = parser.add_argument
    add("-o", "--output", metavar="FOLDER", help="save the reproducer in this new folder")
    add("--timeout", type=float, metavar="SECONDS", help="limit for one build and run")
    add("--verbose", action="store_true", help="show each trial; keep TensorRT's verbose log")
    add = parser.add_argument_group("build flags, as in trtexec").add_argument
    for flag in ("--minShapes", "--optShapes", "--maxShapes"):
        add(flag, type=_shapes, default={}, metavar="NAME:1x3x8x8,...")
    add(
        "--shapes", dest="optShapes", type=_shapes, default={}, metavar="...", help="as --optShapes"
    )
    for flag in ("--fp16", "--bf16", "--int8", "--noTF32", "--stronglyTyped"):
        add(flag, action="store_true")
    add("--workspace", metavar="SIZE", help="MiB, or with a unit such as 20G")
    add("--builderOptimizationLevel", type=int, metavar="N")
    add("--tacticSources", metavar="+CUBLAS,-CUDNN")
    add("--plugins", "--staticPlugins", action="append", default=[], metavar="LIBRARY")
    add("--device", type=int, default=0, metavar="N")
    add("--loadEngine", metavar="FILE", help="check this built engine; it cannot be bisected")
    return parser


def _compare_parser() -> argparse.ArgumentParser:
    parser = _common_parser(
        "trt-bisect compare", "Check what your own code produced against ONNX Runtime."
    )
    add = parser.add_argument
    add(
        "--outputs",
        action="append",
        required=True,
        metavar="FILE",
        help=".npz, .npy, raw bytes or trtexec's --exportOutput JSON; one for each sample",
    )
    add("--precision", choices=("fp32", "tf32", "fp16", "bf16"), help="default: tf32, then fp16")
    return parser


def _shapes(text: str) -> dict[str, Shape]:
    shapes = {}
    for entry in text.split(","):
        name, _, dims = entry.strip().rpartition(":")  # A name may hold colons too.
        sizes = [] if dims == "scalar" else dims.split("x")
        if not name or not all(size.removeprefix("-").isdecimal() for size in sizes):
            raise argparse.ArgumentTypeError(f"write {entry!r} as NAME:1x3x224x224")
        shapes[name.strip("'\"")] = tuple(map(int, sizes))
    return shapes


def _profile(args: argparse.Namespace) -> Profile | None:
    profile = {}
    for name in {**args.minShapes, **args.optShapes, **args.maxShapes}:
        low, usual, high = (x.get(name) for x in (args.minShapes, args.optShapes, args.maxShapes))
        if usual is None or (low is None) != (high is None):
            raise BisectError(
                f"The shapes of '{name}' are incomplete. "
                "Give --minShapes, --optShapes and --maxShapes, or --optShapes alone."
            )
        profile[name] = (usual, usual, usual) if low is None else (low, usual, high)
    return profile or None


def _shared_options(args: argparse.Namespace) -> dict[str, Any]:
    reference = args.reference and OnnxRuntime(args.reference)
    return {"reference": reference, "atol": args.atol, "rtol": args.rtol}


def _run(args: argparse.Namespace) -> Report:
    if args.output:
        require_free(args.output)  # Before the search, not after it.
    if args.verbose:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("trt_bisect").setLevel(logging.INFO)
    target = TensorRT(
        fp16=args.fp16,
        bf16=args.bf16,
        int8=args.int8,
        tf32=False if args.noTF32 else None,
        strongly_typed=args.stronglyTyped or None,
        workspace=args.workspace,
        optimization_level=args.builderOptimizationLevel,
        tactic_sources=args.tacticSources,
        plugins=tuple(args.plugins),
        device=args.device,
        engine=args.loadEngine,
        verbose=args.verbose,
    )
    return bisect(
        args.model or args.onnx,
        args.inputs,
        profile=_profile(args),
        target=target,
        timeout=args.timeout,
        **_shared_options(args),
    )


def _compare(args: argparse.Namespace) -> Report:
    return compare(
        args.model or args.onnx,
        args.inputs,
        outputs=args.outputs,
        precision=args.precision,
        **_shared_options(args),
    )


def _save(report: Report, folder: str | None) -> None:
    """The first reproducer goes in the folder, and any others in subfolders."""
    reproducers = [each.reproducer for each in report.findings if each.reproducer]
    if not folder:
        if reproducers:
            print("To save the reproducer, add -o FOLDER.", file=sys.stderr)
        return
    if not reproducers:
        print("There is no reproducer, so nothing was saved.", file=sys.stderr)
        return
    saved = reproducers[0].save(folder)
    for number, reproducer in enumerate(reproducers[1:], 2):
        reproducer.save(saved / f"finding-{number}")
    try:
        (saved / "report.json").write_text(report.to_json() + "\n")
    except OSError as error:
        raise BisectError(f"Cannot write the report in {saved}: {error.strerror}.") from None
    print(f"Saved the reproducer in {saved}.", file=sys.stderr)
