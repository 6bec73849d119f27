"""The flags of each subcommand."""

import argparse
import difflib
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import NoReturn

from trt_bisect.command import building, foreign, output, specs
from trt_bisect.errors import BisectError
from trt_bisect.loading.deepstream import is_config
from trt_bisect.report.words import capitalised


class Parser(argparse.ArgumentParser):
    """Says what is wrong in one line, in place of the whole usage."""

    _wants_json = False

    def read(self, words: Sequence[str]) -> argparse.Namespace:
        self._wants_json = "--json" in words
        # First, since the value of an unknown flag would be taken for the model.
        flags = [word.partition("=")[0] for word in words if word.startswith("--")]
        flags = flags[: flags.index("--")] if "--" in flags else flags
        unknown = [flag for flag in flags if flag not in self._option_string_actions]
        if refusal := foreign.refusal(words[0] if words else "", unknown):
            self._refuse(refusal)
        if unknown:
            near = difflib.get_close_matches(unknown[0], self._option_string_actions, 1, 0.75)
            self.error(
                f"there is no flag {unknown[0]}" + "".join(f", but there is {x}" for x in near)
            )
        args, rest = self.parse_known_args(foreign.one_plugin_each(list(words)))
        if hasattr(args, "more_models"):
            args.more_models = list(filter(_may_be_models, rest))
            rest = [word for word in rest if word not in (*args.more_models, "--")]
        if rest:
            self.error(f"unrecognized arguments: {' '.join(rest)}")
        return args

    def error(self, message: str) -> NoReturn:
        self._refuse(f"{capitalised(message)}. See --help.")

    def _refuse(self, text: str) -> NoReturn:
        self.exit(output.refuse(text, as_json=self._wants_json))


class _FileParser(Parser):
    """Raises what is wrong, since one model's flags must not end the command."""

    def _refuse(self, text: str) -> NoReturn:
        raise BisectError(text)


def _may_be_models(word: str) -> bool:
    """Tell a further model or folder from a value that has lost its flag."""
    return word.lower().endswith(".onnx") or is_config(word) or Path(word).is_dir()


def run_parser() -> Parser:
    parser = _parser(
        "[run] MODEL_OR_FOLDER ...",
        "Find the node at which TensorRT gets a model wrong. Several models, or a folder of them, "
        "get a line each. The other commands are `convert` (to FP16 or BF16), "
        "`compare` (your own code's outputs), `sweep` (which shapes are wrong), `rerun` "
        "(a saved reproducer), `versions` (which releases have a fault), `probe` (one part) and "
        "`doctor` (what works here).",
    )
    _add_model(parser)
    parser.set_defaults(more_models=[])
    _add_inputs(parser)
    _add_saving(parser)
    _add_gate(parser)
    add = parser.add_argument
    add("--version", action="version", version=f"trt-bisect {_version()}")
    add(
        "--save-workaround",
        metavar="PATH",
        help="a file for the patched model, or else a folder for the model in parts",
    )
    _add_search(parser)
    return parser


def own_flags_parser() -> Parser:
    """Make the parser for the file of flags beside a model."""
    parser = _FileParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--onnx")  # A pasted line has these.
    parser.add_argument("--verbose", action="store_true")
    foreign.add_harmless(parser)
    building.add_shapes(parser)
    _add_inputs(parser)
    _add_search(parser)
    return parser


def _add_gate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a gate for CI").add_argument
    add("--build-only", action="store_true", help="pass a model that builds; it needs no GPU")
    add("--baseline", metavar="FILE", help="accept the causes in this file, and fail on others")
    add("--update-baseline", action="store_true", help="write the causes that are found there")
    add("--junit", metavar="FILE", help="save the results as JUnit XML")


def _add_search(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--original",
        metavar="MODEL",
        help="the model that this one was converted or quantised from",
    )
    add(
        "--also-shapes",
        action="append",
        type=specs.shapes,
        metavar="NAME:1x3x8x8,...",
        help="test these shapes too, in place of those that are chosen; repeat it for more",
    )
    add(
        "--only-given-shapes",
        dest="also_shapes",
        action="store_const",
        const=[],
        help="test no other shape or branch than the inputs have",
    )
    add("--max-marked-bytes", type=float, metavar="N", help="mark all tensors, in such batches")
    _add_budget(parser)
    for step in ("shrink-nodes", "shrink-tensors", "workaround"):
        add(
            f"--no-{step}", dest=step.replace("-", "_"), action="store_false", help="skip that step"
        )
    building.add_building(parser)
    building.add_provider(parser)


def _add_budget(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--max-seconds", type=float, metavar="N", help="stop there, with the best result so far")
    add("--max-builds", type=int, metavar="N", help="the same")
    add("--workers", type=int, metavar="N", help="how many builds may run at once")
    add("--cache", default=True, metavar="FOLDER", help="where to keep the results of builds")
    add("--no-cache", dest="cache", action="store_const", const=None, help="build everything anew")


def convert_parser() -> Parser:
    parser = _parser(
        "convert MODEL -o FILE", "Convert an FP32 model to FP16 or BF16, and prove it."
    )
    _add_model(parser)
    _add_inputs(parser)
    add = parser.add_argument
    add("--to", choices=("fp16", "bf16"), help="as --fp16 or --bf16 (default: fp16)")
    add("-o", "--output", dest="converted", metavar="FILE", help="save the model as this file")
    _add_budget(parser)
    building.add_building(parser)
    building.add_provider(parser)
    return parser


def probe_parser() -> Parser:
    parser = _parser("probe MODEL", "Build one part of a model, fed the reference's values.")
    _add_model(parser)
    _add_inputs(parser)
    add = parser.add_argument
    for flag, text in (("start", "it starts after"), ("end", "ends it"), ("mark", "is marked")):
        text = f"a tensor, node or module that {text}; repeat it for more"
        add(f"--{flag}", action="append", default=[], metavar="NAME", help=text)
    add("-o", "--output", metavar="FOLDER", help="save the reproducer in this folder")
    building.add_building(parser)
    building.add_provider(parser)
    return parser


def compare_parser() -> Parser:
    parser = _parser("compare MODEL", "Check what your own code produced against ONNX Runtime.")
    _add_model(parser)
    _add_inputs(parser)
    add = parser.add_argument
    add(
        "--outputs",
        "--load-outputs",
        action="append",
        required=True,
        metavar="FILE",
        help="as --inputs, or trtexec's --exportOutput JSON; one for each sample",
    )
    add("--precision", choices=("fp32", "tf32", "fp16", "bf16"), help="default: tf32, then fp16")
    return parser


def sweep_parser() -> Parser:
    parser = _parser("sweep MODEL", "Judge and time one engine at shapes all over its profile.")
    parser.add_argument("--max-seconds", type=float, metavar="N", help="stop there")
    _add_model(parser)
    building.add_building(parser)
    building.add_provider(parser)
    return parser


def rerun_parser() -> Parser:
    parser = _parser("rerun FOLDER", "Run a saved reproducer again, with the settings saved in it.")
    parser.add_argument("folder", metavar="FOLDER")
    building.add_python(parser)
    _add_saving(parser)
    return parser


def versions_parser() -> Parser:
    parser = _parser(
        "versions MODEL --python OLDEST ... --python NEWEST",
        "Run a model, or a reproducer's folder, on several TensorRTs. Say which have the fault.",
    )
    _add_model(parser)
    building.add_inputs(parser)
    add = parser.add_argument
    add("-o", "--output", metavar="FOLDER", help="save the reproducer, with the table, there")
    building.add_building(parser, action="append")
    return parser


def doctor_parser() -> Parser:
    parser = Parser(
        prog="trt-bisect doctor",
        description="Say which TensorRT, ONNX Runtime and GPU are found, which features work, "
        "and what is wrong.",
        epilog="Exit status: 0 no problem, 1 a problem.",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    building.add_python(parser)
    parser.set_defaults(verbose=False, passed_over=[])
    return parser


def _version() -> str:
    try:
        return metadata.version("trt-bisect")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _parser(command: str, description: str) -> Parser:
    parser = Parser(
        prog="trt-bisect",
        usage=f"%(prog)s {command} [flags]",
        description=description,
        epilog="Exit status: 0 match, 1 a fault, 2 bad input, 3 unchecked or inconclusive.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--json", action="store_true", help="print the result as JSON")
    add("--html", metavar="FILE", help="save the result as a page, in this file")
    add("--overwrite", action="store_true", help="replace what an earlier save left at each place")
    add("--reference", choices=("cpu", "cuda"), help="ONNX Runtime's provider (default: cpu)")
    add(
        "--custom-op",
        action="append",
        type=specs.custom_op,
        default=[],
        metavar="OP=FILE.py:FUNCTION",
        help="the reference's NumPy function for an op that it lacks",
    )
    add("-v", "--verbose", action="store_true", help="show each trial; keep TensorRT's verbose log")
    foreign.add_harmless(parser)
    return parser


def _add_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("model", nargs="?", metavar="MODEL", help="the ONNX file, or a DeepStream config")
    add("--onnx", metavar="MODEL", help="the same, as trtexec takes it")
    building.add_shapes(parser)


def _add_inputs(parser: argparse.ArgumentParser) -> None:
    building.add_inputs(parser)
    parser.add_argument("--atol", type=specs.tolerance, help="your own absolute tolerance")
    parser.add_argument("--rtol", type=specs.tolerance, help="your own relative tolerance")


def _add_saving(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", metavar="FOLDER", help="save the reproducer in this folder")
    add("--neutral", action="store_true", help="replace its names and values with neutral ones")
