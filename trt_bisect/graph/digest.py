"""Digest what a parser and a builder see of a model, whatever its names and trained weights are."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from trt_bisect.graph import external, types
from trt_bisect.tensors import Profile

# Up to this size a weight may be axes, a shape, pads or scales, which a parser reads.
_MOST_READ = 16


def digest(model: ModelProto, profiles: Sequence[Profile]) -> str:
    """Give text that is equal for two models only if they have the same nodes, types and shapes."""
    parts = _Parts()
    facts: list[object] = [sorted((each.domain, each.version) for each in model.opset_import)]
    facts += parts.of_graph(model.graph)
    for function in model.functions:
        facts += function.domain, function.name, parts.numbers((*function.input, *function.output))
        facts += parts.of_nodes(function.node)
    facts += ([each.get(value.name) for value in model.graph.input] for each in profiles)
    return hashlib.sha256(repr(facts).encode()).hexdigest()


class _Parts:
    """Lists a model's facts, with each tensor numbered in the order of its first use."""

    def __init__(self) -> None:
        self._numbers = defaultdict[str, int](count(1).__next__, {"": 0})

    def numbers(self, names: Iterable[str]) -> list[int]:
        return [self._numbers[name] for name in names]

    def of_graph(self, graph: GraphProto) -> Iterator[object]:
        yield from self.of_nodes(graph.node)
        for values in (graph.input, graph.output):
            kinds = [(kind.element, kind.dims) for kind in map(types.declared, values)]
            yield self.numbers(each.name for each in values), kinds
        yield sorted((self._numbers[each.name], _weight(each)) for each in graph.initializer)

    def of_nodes(self, nodes: Iterable[NodeProto]) -> Iterator[object]:
        for node in nodes:
            yield node.domain, node.op_type, self.numbers(node.input), self.numbers(node.output)
            for each in node.attribute:
                if each.type == AttributeProto.GRAPH:
                    yield each.name, list(self.of_graph(each.g))
                elif each.type == AttributeProto.TENSOR:
                    yield each.name, _weight(each.t)
                else:
                    yield each.SerializeToString()


def _weight(weight: TensorProto) -> tuple[int, list[int], str]:
    if math.prod(weight.dims) > _MOST_READ:
        values = ""
    elif external.is_external(weight):
        values = external.to_array(weight).tobytes().hex()
    else:  # Not decoded, since a malformed weight may be why the model fails.
        values = repr([x for field, x in weight.ListFields() if field.name.endswith("_data")])
    return weight.data_type, list(weight.dims), values
