"""The flags that say which engine to build and what to feed it, and what they come to."""

import argparse
import itertools
import logging
import operator
import re
import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trt_bisect.backends.onnx_runtime import OnnxRuntime
from trt_bisect.backends.trt import TensorRT
from trt_bisect.command import precision, specs
from trt_bisect.errors import BisectError
from trt_bisect.loading.samples import Recipe
from trt_bisect.report.settings import TRTEXEC_PARSER_FLAGS
from trt_bisect.tensors import Profile, Shape

logger = logging.getLogger(__name__)

_ENDS = ("min", "opt", "max")
_ALIASES = {"--pluginInstanceNorm": ("--pi", "--plugin-instancenorm")}


def add_inputs(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--inputs",
        action="append",
        metavar="FILE",
        help=".npz, .npy, .json, .pb, .bin or a test_data_set folder; repeat it for more samples",
    )
    add(
        "--load-inputs",
        "--load-input-data",
        dest="inputs",
        action="extend",
        nargs="+",
        metavar="FILE",
        help="the same, as Polygraphy takes it",
    )
    add(
        "--loadInputs",
        action="extend",
        type=lambda text: list(specs.files(text)),
        metavar="NAME:FILE,...",
        help="a raw file for each input, as trtexec takes them",
    )


def add_shapes(parser: argparse.ArgumentParser) -> None:
    options: dict[str, Any] = {"type": specs.shapes, "dest": "shapes", "default": []}
    add = parser.add_argument
    add("--shapes", nargs=1, metavar="NAME:1x3x8x8,...", help="the inputs' shapes", **options)
    add("--input-shapes", nargs="+", metavar="NAME:[1,3,8,8]", help="the same", **options)


def add_python(parser: argparse.ArgumentParser, **options: Any) -> None:
    parser.add_argument(
        "--python",
        metavar="COMMAND",
        help="use the TensorRT of that Python: a path, or such as 'ssh jetson python3'",
        **options,
    )


def add_provider(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--provider", choices=("tensorrt", "tensorrt-rtx"), help="use TensorRT through ONNX Runtime"
    )
    add(
        "--provider-option",
        action="append",
        type=specs.option,
        default=[],
        metavar="KEY=VALUE",
        help="such as trt_fp16_enable=True",
    )


def add_building(parser: argparse.ArgumentParser, **for_python: Any) -> None:
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="for one build and run")
    parser.add_argument(
        "--dimension",
        action="append",
        type=specs.dimension,
        default=[],
        metavar="NAME:MIN,OPT,MAX",
        help="the profile of each dimension of that name",
    )
    add_python(parser, **for_python)
    add = parser.add_argument_group("build flags, as in trtexec").add_argument
    for end in _ENDS:
        add(f"--{end}Shapes", type=specs.shapes, default={}, metavar="NAME:1x3x8x8,...")
    add("--noTF32", action="store_true")
    add("--stronglyTyped", "--strongly-typed", action="store_true")
    add("--workspace", metavar="SIZE", help="MiB, or with a unit such as 20G")
    add("--memPoolSize", type=specs.workspace_pool, metavar="workspace:SIZE")
    add("--builderOptimizationLevel", "--builder-optimization-level", type=int, metavar="N")
    add("--tacticSources", metavar="+CUBLAS,-CUDNN")
    add("--plugins", "--staticPlugins", action="append", default=[], metavar="LIBRARY")
    add("--device", type=specs.devices, default=0, metavar="N", help="or several, as 0,1, or all")
    add("--loadEngine", metavar="FILE", help="check this built engine; it cannot be bisected")
    add("--engine-host-code-allowed", action="store_true", help="let that engine run its own code")
    add("--timingCacheFile", "--load-timing-cache", metavar="FILE", help="it is never written")
    add(
        "--specializeStrategyDS",
        choices=("lazy", "eager", "none"),
        help="none keeps TensorRT-RTX on its fallback kernels; otherwise both sets are run",
    )
    add(
        "--computeCapabilities",
        "--compute-capability",
        metavar="75,89",
        help="TensorRT-RTX builds for those GPUs; `versions` tries each by itself",
    )
    add("--useCudaGraph", action="store_true", help="replay each run from a CUDA graph")
    add("--infStreams", "--streams", type=int, default=1, metavar="N", help="contexts at once")
    add("--threads", action="store_true", help="each context has its own thread in any case")
    parsing: dict[str, Any] = {"dest": "parser_flags", "default": []}
    for change, flag in TRTEXEC_PARSER_FLAGS.items():
        add(flag, *_ALIASES.get(flag, ()), action="append_const", const=change, **parsing)
    add("--strict-nans", action="store_true", help="set the STRICT_NANS flag")

    add = parser.add_argument_group("build flags, as in Polygraphy").add_argument
    add("--trt", action="store_true", help="its defaults: TF32 is off, and --workspace is bytes")
    add("--tf32", action="store_true", help="with --trt, leave TF32 on")
    for end in _ENDS:
        add(
            f"--trt-{end}-shapes",
            action="append",
            nargs="+",
            type=specs.shapes,
            default=[],
            metavar="NAME:[1,3,8,8]",
        )
    add("--pool-limit", "--memory-pool-limit", type=specs.workspace_pool, metavar="workspace:BYTES")
    add("--tactic-sources", dest="tacticSources", nargs="*", metavar="NAME")
    add("--onnx-flags", action="extend", nargs="+", metavar="NAME", **parsing)
    precision.add_flags(parser)


def target(args: argparse.Namespace) -> TensorRT | OnnxRuntime:
    own = tensorrt(args, args.python)
    if not args.provider:
        if args.provider_option:
            raise BisectError("--provider-option needs --provider. Give that too.")
        return own
    if args.python:
        raise BisectError("--provider uses this Python's ONNX Runtime. Drop it, or --python.")
    if own != TensorRT(verbose=args.verbose):
        raise BisectError("With --provider, give the settings as --provider-option KEY=VALUE.")
    return OnnxRuntime(args.provider, options=dict(args.provider_option))


def reference(args: argparse.Namespace) -> OnnxRuntime | None:
    functions = {}
    for op, file, name in args.custom_op:
        try:
            functions[op] = runpy.run_path(str(file))[name]
        except Exception as error:
            raise BisectError(f"Cannot get '{name}' from {file}: {error!r}. Mend that.") from None
    is_given = args.reference or functions
    return OnnxRuntime(args.reference or "cpu", custom_ops=functions or None) if is_given else None


def tensorrt(args: argparse.Namespace, python: str | None) -> TensorRT:
    if args.noTF32 and args.tf32:
        raise BisectError("--tf32 and --noTF32 contradict each other. Drop one.")
    if size := re.fullmatch(r"([\d.]+)\s*([KMG])I?B", args.memPoolSize or "", re.IGNORECASE):
        logger.warning(
            "From 10.3, trtexec reads %s as %s bytes, so your engine may have had that limit. "
            "Here it is %s%s. To check that engine, give workspace:%sB.",
            *(size[0], size[1], size[1], size[2].upper(), size[1]),
        )
    # Both tools begin with an empty one if there is no such file yet.
    timing_cache = args.timingCacheFile
    if timing_cache and (args.provider or not (python or Path(timing_cache).exists())):
        logger.warning(
            "The timing cache %s is not there to use, so builds start cold.", timing_cache
        )
        timing_cache = None
    in_bytes = args.pool_limit or (args.trt and args.workspace)
    return TensorRT(
        **precision.settings(args),
        tf32=False if args.noTF32 or (args.trt and not args.tf32) else None,
        strongly_typed=args.stronglyTyped or None,
        workspace=specs.in_bytes(in_bytes) if in_bytes else args.memPoolSize or args.workspace,
        optimization_level=args.builderOptimizationLevel,
        tactic_sources=args.tacticSources,
        parser_flags=args.parser_flags,
        plugins=tuple(args.plugins),
        device=args.device,
        engine=args.loadEngine,
        engine_host_code_allowed=args.engine_host_code_allowed,
        strict_nans=args.strict_nans,
        timing_cache=timing_cache,
        specialize=args.specializeStrategyDS != "none",
        compute_capability=args.computeCapabilities,
        cuda_graph=args.useCudaGraph,
        contexts=args.infStreams,
        verbose=args.verbose,
        python=python,
    )


def profiles(args: argparse.Namespace) -> list[dict[str, Any]]:
    return [dict(args.dimension) | each for each in _by_input(args)]


def _by_input(args: argparse.Namespace) -> list[Profile]:
    lists = (args.trt_min_shapes, args.trt_opt_shapes, args.trt_max_shapes)
    if not any(lists):
        return [_as_trtexec(args.minShapes, _merged(args.shapes) | args.optShapes, args.maxShapes)]
    if args.minShapes or args.optShapes or args.maxShapes:
        raise BisectError("The profile is given as in trtexec and as in Polygraphy. Drop one.")
    ends = itertools.zip_longest(*lists, fillvalue=())
    return [_as_polygraphy(_merged(args.shapes), *map(_merged, each)) for each in ends]


def inputs(args: argparse.Namespace, *, has_opt: bool) -> Any:
    """Unless the profile `has_opt` of its own, --shapes is its opt, which is tried first anyway."""
    if args.loadInputs or (args.shapes and has_opt and not args.inputs):
        return Recipe(_merged(args.shapes), dict(args.loadInputs or ()))
    return args.inputs


def _merged(parts: Sequence[dict[str, Shape]]) -> dict[str, Shape]:
    return {name: shape for part in parts for name, shape in part.items()}


def _as_trtexec(*ends: dict[str, Shape]) -> Profile:
    profile = {}
    for name in _merged(ends):
        low, usual, high = (each.get(name) for each in ends)
        if usual is None or (low is None) != (high is None):
            raise BisectError(
                f"The shapes of '{name}' are incomplete. "
                "Give --minShapes, --optShapes and --maxShapes, or --optShapes alone."
            )
        profile[name] = (usual if low is None else low, usual, usual if high is None else high)
    return profile


def _as_polygraphy(fed: dict[str, Shape], *ends: dict[str, Shape]) -> Profile:
    """Its min falls back on the inputs' shapes, its opt on its min, and its max on its opt."""
    _, low, opt, high = itertools.accumulate(ends, operator.or_, initial=fed)
    if lacking := [name for name in high if name not in low]:
        raise BisectError(f"The shapes of '{lacking[0]}' are incomplete. Give --trt-min-shapes.")
    return {name: (low[name], opt[name], high[name]) for name in low}
