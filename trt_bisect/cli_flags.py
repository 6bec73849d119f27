"""The command's flags. Build flags are spelt as trtexec spells them."""

import argparse

from trt_bisect.backends.trt import TensorRT
from trt_bisect.errors import BisectError
from trt_bisect.tensors import Profile, Shape


def run_parser() -> argparse.ArgumentParser:
    parser = _parser(
        "[run]",
        "Find the node at which TensorRT gets a model wrong. The other commands are "
        "`compare` (your own code's outputs), `sweep` (which shapes are wrong) and `rerun` "
        "(a saved reproducer).",
    )
    _add_model(parser)
    _add_inputs(parser)
    _add_saving(parser)
    add = parser.add_argument
    add("--save-workaround", metavar="FILE", help="save the patched whole model in this new file")
    add("--max-seconds", type=float, metavar="N", help="stop there, with the best result so far")
    add("--max-builds", type=int, metavar="N", help="the same")
    add("--max-marked-bytes", type=float, metavar="N", help="mark inner tensors in such batches")
    add("--workers", type=int, metavar="N", help="how many builds may run at once")
    add("--cache", default=True, metavar="FOLDER", help="where to keep the results of builds")
    add("--no-cache", dest="cache", action="store_const", const=None, help="build everything anew")
    for step in ("shrink-nodes", "shrink-tensors", "workaround"):
        add(
            f"--no-{step}", dest=step.replace("-", "_"), action="store_false", help="skip that step"
        )
    _add_building(parser)
    return parser


def compare_parser() -> argparse.ArgumentParser:
    parser = _parser("compare", "Check what your own code produced against ONNX Runtime.")
    _add_model(parser)
    _add_inputs(parser)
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


def sweep_parser() -> argparse.ArgumentParser:
    parser = _parser("sweep", "Judge and time one engine at shapes all over its profile.")
    _add_model(parser)
    _add_building(parser)
    return parser


def rerun_parser() -> argparse.ArgumentParser:
    parser = _parser("rerun", "Run a saved reproducer again, with the settings saved in it.")
    parser.add_argument("folder", metavar="FOLDER")
    _add_saving(parser)
    return parser


def target(args: argparse.Namespace) -> TensorRT:
    return TensorRT(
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


def profile(args: argparse.Namespace) -> Profile | None:
    ranges = {}
    for name in {**args.minShapes, **args.optShapes, **args.maxShapes}:
        low, usual, high = (x.get(name) for x in (args.minShapes, args.optShapes, args.maxShapes))
        if usual is None or (low is None) != (high is None):
            raise BisectError(
                f"The shapes of '{name}' are incomplete. "
                "Give --minShapes, --optShapes and --maxShapes, or --optShapes alone."
            )
        ranges[name] = (usual, usual, usual) if low is None else (low, usual, high)
    return ranges or None


def _parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"trt-bisect {command}",
        description=description,
        epilog="Exit status: 0 match, 1 a fault, 2 bad input, 3 unchecked or inconclusive.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--json", action="store_true", help="print the result as JSON")
    add("--reference", choices=("cpu", "cuda"), help="ONNX Runtime's provider (default: cpu)")
    add("--verbose", action="store_true", help="show each trial; keep TensorRT's verbose log")
    return parser


def _add_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("model", nargs="?", metavar="MODEL", help="the ONNX file")
    add("--onnx", metavar="MODEL", help="the same, as trtexec takes it")


def _add_inputs(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--inputs", action="append", metavar="FILE", help=".npz or .npy; repeat for more samples")
    add("--atol", type=float, help="your own absolute tolerance")
    add("--rtol", type=float, help="your own relative tolerance")


def _add_saving(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", metavar="FOLDER", help="save the reproducer in this new folder")
    add("--neutral", action="store_true", help="replace its names and values with neutral ones")


def _add_building(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="for one build and run")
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
    add("--device", type=_devices, default=0, metavar="N", help="or several, as 0,1, or all")
    add("--loadEngine", metavar="FILE", help="check this built engine; it cannot be bisected")


def _shapes(text: str) -> dict[str, Shape]:
    shapes = {}
    for entry in text.split(","):
        name, _, dims = entry.strip().rpartition(":")  # A name may hold colons too.
        sizes = [] if dims == "scalar" else dims.split("x")
        if not name or not all(size.removeprefix("-").isdecimal() for size in sizes):
            raise argparse.ArgumentTypeError(f"write {entry!r} as NAME:1x3x224x224")
        shapes[name.strip("'\"")] = tuple(map(int, sizes))
    return shapes


def _devices(text: str) -> int | list[int] | str:
    if text == "all":
        return text
    return [int(each) for each in text.split(",")] if "," in text else int(text)
