"""Settle the settings that depend on the whole model, so that every subgraph shares them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from trt_bisect.backends.trt_settings import Formats, Settings
from trt_bisect.errors import BisectError
from trt_bisect.graph import Graph, types, walk
from trt_bisect.loading.calibration import Calibration, read_cache
from trt_bisect.loading.case import Case, load_case
from trt_bisect.loading.files import read_file
from trt_bisect.portable.network import matching
from trt_bisect.tensors import Tensors, is_float

_Settings = TypeVar("_Settings", bound=Settings)
_FOR_FLOATS = ("fp32", "fp16", "bf16", "int8")


def fitted(
    given: _Settings, case: Case, calibrate: Callable[[_Settings, Case], Tensors | str]
) -> _Settings:
    """`calibrate` builds a case, and gives its first result or why there is none."""
    graph = case.graph
    names = [node.name for node in walk.every_node(graph.model)]
    layers = (*given.fp32_nodes, *(given.layer_precisions or ()), *(given.layer_output_types or ()))
    for pattern in dict.fromkeys(layers):
        if not any(matching({pattern: "fits"}, name) for name in names):
            case.notes.append(f"No node is named '{pattern}', so its precision may not be set.")
    ends = (
        _by_name(given.input_formats, "input", graph),
        _by_name(given.output_formats, "output", graph),
    )
    is_plain = all(_is_default(n, x, graph) for each in ends for n, x in (each or {}).items())
    if is_plain and given.dla_core is None:  # A strongly typed TensorRT would refuse them.
        ends = None, None
    result = replace(given, input_formats=ends[0], output_formats=ends[1], calibration_data=None)
    if given.int8 and not graph.quantising():
        found = _calibration(given, case, calibrate)
        result = replace(result, _scales=found or (None if given.engine else "dummy"))
    elif given.calibration_cache is not None or given.calibration_data is not None:
        case.notes.append("The model has Q/DQ nodes, so the calibration was not used.")
    scales = result._scales
    for name, text in result._formats().items():
        is_scaled = name in scales.scales if isinstance(scales, Calibration) else bool(scales)
        if text.startswith("int8") and _is_float(name, graph) and not is_scaled:
            raise BisectError(
                f"'{name}' is to be INT8, and has no scale. Give int8 and a calibration that has "
                "one, or give it another type."
            )
    return result


def _calibration(
    given: _Settings, case: Case, calibrate: Callable[[_Settings, Case], Tensors | str]
) -> Calibration | None:
    path = None if given.calibration_cache is None else Path(given.calibration_cache)
    if path and (given.calibration_data is None or path.exists()):
        if given.calibration_data is not None:
            case.notes.append("The calibration cache exists, so the samples for it were not used.")
        return read_cache(read_file(path, "calibration cache"), str(path), case.graph)
    if given.calibration_data is None:
        return given._scales if isinstance(given._scales, Calibration) else None
    if path and not path.parent.is_dir():
        raise BisectError(f"There is no folder {path.parent} for the calibration cache. Make it.")
    plain = replace(
        given, calibration_data=None, input_formats=None, output_formats=None, _scales="wanted"
    )
    found = calibrate(plain, _data(given, case))
    if isinstance(found, str):  # The search finds out why, if the model fails anyway.
        case.notes.append(f"Calibration gave no scales: {found}")
        return None
    cache = found["cache"].tobytes()
    result = read_cache(cache, "TensorRT's calibration", case.graph)
    if path:
        try:
            with path.open("xb") as file:
                file.write(cache)
        except OSError as error:
            case.notes.append(f"The calibration cache could not be saved: {error.strerror}.")
    return result


def _data(given: Settings, case: Case) -> Case:
    try:
        data = load_case(case.graph.model, given.calibration_data)
    except BisectError as error:
        raise BisectError(f"In the calibration data: {error}") from None
    if len({tuple(x[name].shape for name in case.graph.inputs) for x in data.samples}) > 1:
        raise BisectError("TensorRT calibrates at one shape. Give samples that all have the same.")
    for number, sample in enumerate(data.samples):
        for name in (n for n, x in sample.items() if is_float(x.dtype) and np.isnan(x).any()):
            raise BisectError(f"Calibration sample {number} has NaN in '{name}'. Leave it out.")
    return data


def _by_name(formats: Formats, side: str, graph: Graph) -> dict[str, str] | None:
    if not formats:
        return None
    if not isinstance(formats, Mapping):
        names = list(graph.inputs if side == "input" else graph.outputs)
        each: Sequence[str] = list(formats) * len(names) if len(formats) == 1 else formats
        if len(each) != len(names):
            raise BisectError(
                f"There are {len(formats)} {side} formats for the {side}s {names}. "
                "Give one for each, or one for all."
            )
        formats = dict(zip(names, each, strict=True))
    for name, text in formats.items():
        if name not in graph.inputs and name not in graph.outputs:
            raise BisectError(f"The model has no input or output '{name}' to give a format to.")
        kind = text.partition(":")[0]
        if kind not in ("", "int8") and (kind in _FOR_FLOATS) != _is_float(name, graph):
            raise BisectError(
                f"'{name}' cannot be {kind}. Give each {side} a type of its own kind."
            )
    return dict(formats)


def _is_default(name: str, text: str, graph: Graph) -> bool:
    dtype = types.declared({**graph.outputs, **graph.inputs}[name]).dtype
    return text in ("fp32:chw", "fp32:linear") and dtype == np.float32


def _is_float(name: str, graph: Graph) -> bool:
    return is_float(types.declared({**graph.outputs, **graph.inputs}[name]).dtype)
