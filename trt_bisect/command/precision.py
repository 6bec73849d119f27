"""The flags for types, formats, calibration and DLA, as trtexec and Polygraphy spell them."""

import argparse
import logging
from collections import ChainMap
from typing import Any

from trt_bisect.command import specs
from trt_bisect.errors import BisectError

logger = logging.getLogger(__name__)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("precision flags, as in trtexec or Polygraphy").add_argument
    for flag in ("--fp16", "--bf16", "--int8", "--best"):
        add(flag, action="store_true")
    add("--calib", "--calibration-cache", metavar="FILE", help="the INT8 scales")
    add("--calibration-data", action="append", metavar="FILE", help="samples, as for --inputs")
    add("--precisionConstraints", "--precision-constraints", choices=("none", "prefer", "obey"))
    by_name: dict[str, Any] = {"type": specs.types_by_name, "default": [], "metavar": "NAME:TYPE"}
    add("--layerPrecisions", action="append", **by_name)
    add("--layer-precisions", dest="layerPrecisions", action="extend", nargs="+", **by_name)
    add("--layerOutputTypes", action="append", **by_name)
    for side in ("input", "output"):
        add(f"--{side}IOFormats", metavar="fp16:chw,...")
    add("--tensor-dtypes", "--tensor-datatypes", action="extend", nargs="+", **by_name)
    by_name |= {"type": specs.formats_by_name, "metavar": "NAME:[linear]"}
    add("--tensor-formats", action="extend", nargs="+", **by_name)
    add("--sparsity", type=specs.sparsity, default=False, metavar="enable")
    add("--sparse-weights", dest="sparsity", action="store_true")
    add("--useDLACore", type=int, default=-1, metavar="N")
    add("--use-dla", dest="useDLACore", action="store_const", const=0)
    add("--allowGPUFallback", "--allow-gpu-fallback", action="store_true")


def settings(args: argparse.Namespace) -> dict[str, Any]:
    """For `TensorRT`. What trtexec would pass over is passed over here, with a warning."""
    int8, is_dla, data = args.int8 or args.best, args.useDLACore >= 0, args.calibration_data
    if args.calib and not int8:
        logger.warning("Without --int8 the calibration cache has no effect, as in trtexec.")
    return {
        "fp16": args.fp16 or args.best,
        "bf16": args.bf16 or (args.best and "auto"),
        "int8": int8,
        "calibration_cache": args.calib if int8 else None,
        "calibration_data": data[0] if data and len(data) == 1 else data,
        "sparsity": args.sparsity,
        "dla_core": args.useDLACore if is_dla else None,
        "gpu_fallback": args.allowGPUFallback and is_dla,
        **_layers(args),
        **_formats(args),
    }


def _layers(args: argparse.Namespace) -> dict[str, Any]:
    precisions, kinds = (_merged(each) for each in (args.layerPrecisions, args.layerOutputTypes))
    if args.precisionConstraints in (None, "none"):
        if precisions or kinds:
            logger.warning(
                "Without --precisionConstraints the layers' types have no effect, as in trtexec."
            )
        return {}
    is_repair = (
        precisions == kinds and set(kinds.values()) == {"fp32"} and "*" not in "".join(kinds)
    )
    is_narrow = args.fp16 or args.bf16 or args.int8 or args.best
    if is_repair and is_narrow and args.precisionConstraints == "obey":
        return {"fp32_nodes": list(kinds)}
    return {
        "precision_constraints": args.precisionConstraints,
        "layer_precisions": precisions or None,
        "layer_output_types": kinds or None,
    }


def _formats(args: argparse.Namespace) -> dict[str, Any]:
    kinds, layouts = _merged(args.tensor_dtypes), _merged(args.tensor_formats)
    named = {name: f"{kinds.get(name, '')}:{layouts.get(name, 'chw')}" for name in kinds | layouts}
    if named and (args.inputIOFormats or args.outputIOFormats):
        raise BisectError("The formats are given as in trtexec and as in Polygraphy. Drop one.")
    return {"input_formats": named or args.inputIOFormats, "output_formats": args.outputIOFormats}


def _merged(parts: list[dict[str, str]]) -> dict[str, str]:
    return dict(ChainMap(*reversed(parts)))
