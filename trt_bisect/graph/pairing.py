"""Pair the tensors of a model with those of the one that it was made from.

Converters keep the names of nodes, or else those of tensors, and put Cast or Q/DQ nodes between.
"""

import math
from collections import defaultdict
from functools import cached_property

import numpy as np
from onnx import NodeProto

from trt_bisect.graph import external, walk
from trt_bisect.graph.index import Graph
from trt_bisect.tensors import FP16_MAX, Array, cast, is_float

# Wider than BF16's rounding, and than the floor of 1e-7 that converters give to small weights.
_RELATIVE, _ABSOLUTE, _CLAMPED_FROM = 2.0**-7, 1e-6, FP16_MAX / 8


class Pairing:
    def __init__(self, ours: Graph, theirs: Graph) -> None:
        self._ours, self._theirs = ours, theirs
        self._nodes = _counterparts(ours, theirs)

    def counterpart(self, index: int) -> NodeProto | None:
        """Their node of the same op that ours at this position was made from."""
        return self._theirs.nodes[self._nodes[index]] if index in self._nodes else None

    @cached_property
    def results(self) -> dict[str, str]:
        """Their name for each of our computed tensors that has one, in running order."""
        ours, theirs, pairs = self._ours, self._theirs, dict[str, str]()
        for index, node in enumerate(ours.nodes):
            if ours.op(index) == "Constant":
                continue
            if (other := self._nodes.get(index)) is not None:
                pairs |= dict(zip(node.output, theirs.nodes[other].output, strict=False))
            elif (source := self._quantised(index)) in pairs or source in ours.inputs:
                dropped = self._dropped(index)
                pairs[node.output[0]] = (
                    pairs.get(source, source) if dropped is None else theirs.writes[dropped][0]
                )
            elif ours.op(index) == "DequantizeLinear" and node.output[0] in self.weights:
                pairs[node.output[0]] = self.weights[node.output[0]]
            else:
                pairs |= {name: name for name in ours.writes[index] if name in theirs.producer}
        pairs.pop("", None)
        return pairs

    @cached_property
    def weights(self) -> dict[str, str]:
        """For each operand that we compute from weights alone, the weight that it was made from."""
        return {name: old for name, old in self._operands.items() if name not in self.unlike}

    @cached_property
    def unlike(self) -> list[str]:
        """Our weights that rounding cannot have made of theirs."""
        return [name for name, old in self._operands.items() if not self._is_alike(name, old)]

    def bounds(self, index: int) -> tuple[float, float]:
        """For a DequantizeLinear, those of a Relu or a Clip whose work the range has taken over."""
        if (dropped := self._dropped(index)) is None:
            return -math.inf, math.inf
        node = self._theirs.nodes[dropped]
        if node.op_type == "Relu":
            return 0.0, math.inf
        given = (stored_weight(self._theirs, name) for name in [*node.input, "", ""][1:3])
        low, high = (
            float(walk.attribute(node, end, far) if value is None else value.item())
            for value, end, far in zip(given, ("min", "max"), (-math.inf, math.inf), strict=True)
        )
        return low, high

    @cached_property
    def _operands(self) -> dict[str, str]:
        ours, theirs, pairs = self._ours, self._theirs, {}
        constant = ours.data_free(shapes=False)
        for index, node in enumerate(ours.nodes):
            other = self._nodes.get(index)
            operands = node.input if other is None else theirs.nodes[other].input
            for name, old in zip(node.input, operands, strict=False):
                if name in constant and _is_weight(theirs, old):
                    pairs[name] = old
        return pairs

    def _is_alike(self, name: str, theirs: str) -> bool:
        new, old = stored_weight(self._ours, name), stored_weight(self._theirs, theirs)
        if new is None or old is None or not is_float(new.dtype) or not is_float(old.dtype):
            return True
        if new.shape != old.shape:
            return False
        new, old = cast(new, np.float32), cast(old, np.float32)
        fits = np.abs(old) < _CLAMPED_FROM
        return bool(np.allclose(new[fits], old[fits], _RELATIVE, _ABSOLUTE))

    def _quantised(self, index: int) -> str:
        """What the Q before this DQ reads, if it is such a pair."""
        ours = self._ours
        if ours.op(index) != "DequantizeLinear":
            return ""
        writers = (ours.nodes[each] for each in ours.producers(ours.nodes[index].input[:1]))
        return next((x.input[0] for x in writers if walk.op(x) == "QuantizeLinear"), "")

    def _dropped(self, index: int) -> int | None:
        for writer in self._ours.producers([self._quantised(index)]):
            readers = self._theirs.children(self._nodes[writer]) if writer in self._nodes else []
            is_activation = len(readers) == 1 and self._theirs.op(readers[0]) in ("Relu", "Clip")
            if is_activation and readers[0] not in self._nodes.values():
                return readers[0]
        return None


def stored_weight(graph: Graph, name: str) -> Array | None:
    """The value of an initializer or of a Constant node."""
    tensor = graph.weights.get(name)
    if tensor is None and _is_weight(graph, name):
        tensor = walk.attribute(graph.nodes[graph.producer[name]], "value")
    return None if tensor is None else external.to_array(tensor)


def _is_weight(graph: Graph, name: str) -> bool:
    return name in graph.weights or "Constant" in map(graph.op, graph.producers([name]))


def _counterparts(ours: Graph, theirs: Graph) -> dict[int, int]:
    """Of the same op: one that writes the same tensor, has the same name, or comes in turn."""
    turns = [_by_op(ours), _by_op(theirs)]
    pairs = {}
    for op, nodes in turns[0].items():
        in_turn = turns[1][op] if len(turns[1][op]) == len(nodes) else []
        for turn, index in enumerate(nodes):
            node = ours.nodes[index]
            # A name that only tells the position shifts with each node that is put in.
            named = [] if node.name == f"{op}_{index}" else theirs.named(node.name)
            found = [*theirs.producers(node.output), *named, *in_turn[turn : turn + 1]]
            if (other := next((x for x in found if theirs.op(x) == op), None)) is not None:
                pairs[index] = other
    return pairs


def _by_op(graph: Graph) -> defaultdict[str, list[int]]:
    nodes = defaultdict(list)
    for index in range(len(graph.nodes)):
        nodes[graph.op(index)].append(index)
    return nodes
