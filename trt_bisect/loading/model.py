"""Read a model into a private, sorted copy in which every node has its own name."""

import os
from collections import Counter
from pathlib import Path
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto

from trt_bisect.errors import BisectError
from trt_bisect.graph import edit, types, walk
from trt_bisect.loading import files, limits
from trt_bisect.loading.weights import PROTOBUF_LIMIT, load_weights

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | ModelProto

# From this IR version on, a weight need not be listed as an input.
_SEPARATE_WEIGHTS_IR = 4
_OPSETS_IR = 3


def load_model(source: ModelSource) -> ModelProto:
    folder = None
    if isinstance(source, ModelProto):
        limits.check_structure(source)  # Copying recurses.
        model = edit.copy(source)
    elif isinstance(source, bytes | bytearray | memoryview):
        model = _parse(bytes(source), "The data given as the model")
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        model, folder = _parse(_read(path), str(path)), path.parent
    else:
        raise BisectError(
            f"The model is of the type {type(source).__name__}, not ONNX. Give a path, bytes or "
            "an onnx.ModelProto. Only compare does not take a torch.nn.Module."
        )
    if not model.graph.node or not model.graph.output:
        raise BisectError("The model has no nodes or no outputs. Export it again.")
    if not model.opset_import and model.ir_version >= _OPSETS_IR:  # They come last in the file.
        raise BisectError(
            "The model names no opset, so it may be cut off. Export or copy it again."
        )
    load_weights(model, folder)
    _separate_weights(model)
    _name_nodes(model.graph)
    _check_connections(model.graph)
    _sort(model.graph)
    _drop_stale_types(model)
    return model


def _read(path: Path) -> bytes:
    with files.opened(path, "model") as file:
        files.refuse_other_format(file.peek(files.HEAD_BYTES), str(path))  # It may be gigabytes.
        if (size := os.fstat(file.fileno()).st_size) > PROTOBUF_LIMIT:
            raise BisectError(
                f"{path} is over 2 GB, which no ONNX file can be. "
                "Give the .onnx file, with its weights in external files beside it."
            )
        # After a peek, a read with no size copies everything twice. A pipe has no size.
        return file.read(size or -1)


def _parse(data: bytes, origin: str) -> ModelProto:
    files.refuse_other_format(data[: files.HEAD_BYTES], origin)
    if not data:
        raise BisectError(f"{origin} is empty. Export or copy the model again.")
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise BisectError(limits.TOO_DEEP) from None
        raise BisectError(
            f"{origin} is not an ONNX model, or is cut off. "
            "Give the whole .onnx file, not an engine or a checkpoint."
        ) from None
    limits.check_structure(model)
    return model


def _separate_weights(model: ModelProto) -> None:
    """TensorRT treats an input that has an initializer as a constant, so both sides must."""
    weights = {weight.name for weight in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, _SEPARATE_WEIGHTS_IR)


def _drop_stale_types(model: ModelProto) -> None:
    """Converters leave them behind. TensorRT takes no notice, but ONNX Runtime would refuse."""
    if not (noted := list(model.graph.value_info)):
        return
    del model.graph.value_info[:]
    true = {name: kind.element for name, kind in types.infer(model, {}).items()}
    model.graph.value_info.extend(
        value for value in noted if true.get(value.name) in (None, types.declared(value).element)
    )


def _name_nodes(graph: GraphProto) -> None:
    """Call an unnamed node `<op>_<position>`, and a repeated name `<name>_<position>`."""
    taken = {node.name for node in graph.node}
    seen = {""}
    for position, node in enumerate(graph.node):
        if node.name in seen:
            name = f"{node.name or node.op_type}_{position}"
            while name in taken:
                name += "_"
            node.name = name
            taken.add(name)
        seen.add(node.name)


def _check_connections(graph: GraphProto) -> None:
    sources = Counter(name for node in graph.node for name in walk.writes(node))
    sources.update(walk.given_names(graph))
    for name, count in sources.items():
        if count > 1:
            raise BisectError(f"The tensor '{name}' has {count} sources. Export the model again.")
    used = [name for node in graph.node for name in walk.reads(node)]
    for name in (*used, *(value.name for value in graph.output)):
        if name not in sources:
            raise BisectError(f"Nothing writes the tensor '{name}'. Export the model again.")


def _sort(graph: GraphProto) -> None:
    nodes = list(graph.node)
    order = walk.topological_order(nodes)
    if len(order) < len(nodes):
        stuck = nodes[min(set(range(len(nodes))) - set(order))]
        raise BisectError(f"The graph has a cycle at '{stuck.name}'. Export the model again.")
    if order != sorted(order):
        del graph.node[:]
        graph.node.extend(nodes[index] for index in order)
