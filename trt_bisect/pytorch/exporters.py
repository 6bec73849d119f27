"""Call PyTorch's two ONNX exporters, until one gives a model."""

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from onnx import ModelProto, load_model_from_string

from trt_bisect.errors import BisectError
from trt_bisect.graph import sources
from trt_bisect.prose import shortened
from trt_bisect.pytorch.calls import torch

_OLDEST_DYNAMO_OPSET = 18
_LONGEST_CAUSE = 300
_STANDARD_OUTPUT = 1


class Task(NamedTuple):
    module: Any
    tensors: Mapping[str, Any]
    outputs: list[str]
    axes: Mapping[str, list[int]]
    newest_opset: int | None
    """That the target can parse."""


def by_either_exporter(task: Task, notes: list[str]) -> tuple[ModelProto, bool]:
    """The model, and whether tracing took a tensor's value for a constant."""
    opset = task.newest_opset
    exporters = {"dynamo": _by_dynamo, "TorchScript": _by_tracing}
    is_old = opset is not None and opset < _OLDEST_DYNAMO_OPSET
    causes: dict[str, str] = {}
    for name in reversed(exporters) if is_old else exporters:
        try:
            with _quietly() as caught:
                model = exporters[name](task)
        except Exception as error:
            causes[name], last = _cause(error), error
            continue
        for other, cause in causes.items():
            how = "traced" if exporters[name] is _by_tracing else "exported with a newer opset"
            notes.append(
                f"The module was {how}, since the {other} exporter could not be used: {cause}."
            )
        if is_old and not causes:
            notes.append(f"The module was traced with opset {opset}, which this TensorRT knows.")
        fixed = (x for x in caught if "Converting a tensor" in str(x.message))
        if places := list(dict.fromkeys(f"{x.filename}:{x.lineno}" for x in fixed))[:5]:
            notes.append(
                f"Tracing took a tensor's value for a constant at {', '.join(places)}. A branch "
                "there that none of the inputs takes is unchecked, so give a sample for each."
            )
        return model, bool(places)
    both = " ".join(f"The {name} exporter: {cause}." for name, cause in causes.items())
    raise BisectError(
        f"The module cannot be exported. {both} Replace that op or branch, make fewer dimensions "
        "dynamic, or export it your own way and give that file."
    ) from last


def _by_dynamo(task: Task) -> ModelProto:
    if not find_spec("onnxscript"):
        raise ImportError("onnxscript is not installed")
    dynamic = torch().export.Dim.DYNAMIC
    shapes = [dict.fromkeys(task.axes[name], dynamic) or None for name in task.tensors]
    program = _export(
        task,
        dynamo=True,
        dynamic_shapes=(tuple(shapes),) if any(shapes) else None,
        opset_version=task.newest_opset and _OLDEST_DYNAMO_OPSET,
        verbose=False,
    )
    model: ModelProto = program.model_proto
    _restore_sources(model, program.exported_program)
    return model


def _restore_sources(model: ModelProto, program: Any) -> None:
    """Give a node with a BatchNorm folded in the traces of the call that reads its weight."""
    weights = program.graph_signature.inputs_to_parameters
    readers = {weights[x.name]: list(x.users) for x in program.graph.nodes if x.name in weights}
    for node in model.graph.node:
        calls = readers.get(sources.folded_weight(node), [])
        if len(calls) == 1:
            modules = [path for path, _ in calls[0].meta.get("nn_module_stack", {}).values()]
            sources.set_traces(node, calls[0].meta.get("stack_trace") or "", modules)


def _by_tracing(task: Task) -> ModelProto:
    _export(
        task,
        f=(file := io.BytesIO()),
        dynamo=False,
        dynamic_axes={n: {a: f"{n}_{a}" for a in x} for n, x in task.axes.items() if x},
        opset_version=min(task.newest_opset or _OLDEST_DYNAMO_OPSET, _OLDEST_DYNAMO_OPSET - 1),
        verbose=True,  # Or it leaves out the source lines.
    )
    return load_model_from_string(file.getvalue())


def _export(task: Task, **options: Any) -> Any:
    tensors = tuple(x.clone() for x in task.tensors.values())
    return torch().onnx.export(
        task.module, tensors, input_names=list(task.tensors), output_names=task.outputs, **options
    )


@contextlib.contextmanager
def _quietly() -> Iterator[list[warnings.WarningMessage]]:
    """The exporters print pages, even when they succeed."""
    before, sink = logging.root.manager.disable, io.StringIO()
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(record=True) as caught,
            contextlib.redirect_stdout(sink),
            contextlib.redirect_stderr(sink),
            _without_native_output(),
        ):
            warnings.simplefilter("always")
            yield caught
    finally:
        logging.disable(before)


@contextlib.contextmanager
def _without_native_output() -> Iterator[None]:
    """The tracer prints its graph from C++."""
    saved = os.dup(_STANDARD_OUTPUT)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), _STANDARD_OUTPUT)
        yield
    finally:
        os.dup2(saved, _STANDARD_OUTPUT)
        os.close(saved)


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    text = " ".join(str(error).strip().partition("\n\n")[0].split())
    return f"{type(error).__name__}: {shortened(text, _LONGEST_CAUSE)}".rstrip(". ")
