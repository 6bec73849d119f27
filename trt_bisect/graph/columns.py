"""Find the outputs whose columns were computed apart and then joined, as boxes and scores are."""

from collections.abc import Iterator

from onnx import ModelProto

from trt_bisect.graph import types, walk
from trt_bisect.graph.index import Graph
from trt_bisect.tensors import Tensors

# If the last axis keeps its length, these keep the columns of their first operand.
_KEEPING_COLUMNS = (
    *("Identity", "Cast", "QuantizeLinear", "DequantizeLinear", "Reshape", "Flatten", "Squeeze"),
    *("Unsqueeze", "Slice", "Gather", "GatherND", "GatherElements", "Compress"),
)


def joined_columns(model: ModelProto, inputs: Tensors) -> dict[str, list[int]]:
    """Give, for each such output, how many of its columns each operand of the Concat has."""
    graph = Graph(model)
    paths = {name: list(_back_from(graph, name)) for name in graph.outputs}
    paths = {name: x for name, x in paths.items() if x and graph.op(x[-1]) == "Concat"}
    known = types.infer(model, inputs) if paths else {}

    def dims(name: str) -> tuple[int | None, ...]:
        return (known[name].dims if name in known else None) or (None,)

    found = {}
    for name, path in paths.items():
        concat = graph.nodes[path[-1]]
        widths = [dims(each)[-1] or 0 for each in concat.input]
        is_last = walk.attribute(concat, "axis") in (-1, len(dims(concat.output[0])) - 1)
        lengths = {dims(graph.nodes[index].output[0])[-1] for index in path}
        if is_last and lengths == {sum(widths)}:
            found[name] = widths
    return found


def _back_from(graph: Graph, name: str) -> Iterator[int]:
    """Yield the writer of a tensor, and then each earlier node whose columns it has kept."""
    while (index := graph.producer.get(name)) is not None:
        yield index
        if graph.op(index) not in _KEEPING_COLUMNS:
            return
        name = graph.nodes[index].input[0]
