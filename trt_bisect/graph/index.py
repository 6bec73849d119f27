"""An index of a sorted model, built once so that no cut has to walk or copy all of it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable
from functools import cached_property
from typing import TypeVar

from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from trt_bisect.graph import walk

RANDOM_OPS = frozenset(
    {"Bernoulli", "Multinomial"}
    | {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
SHAPE_OPS = frozenset({"Shape", "Size"})
FOURIER_OPS = ("DFT", "STFT")
# Ops that may run on tensor cores, and so in TF32. Fourier transforms become convolutions.
PRODUCT_OPS = frozenset(
    {"Attention", "Conv", "ConvTranspose", "DeformConv", "Einsum", "Gemm", "MatMul"}
    | {*FOURIER_OPS, "GRU", "LSTM", "RNN"}
)
_Item = TypeVar("_Item")


class Graph:
    """Nodes are known by their position, which is also their running order."""

    def __init__(self, model: ModelProto) -> None:
        self.model = model
        self.nodes: list[NodeProto] = list(model.graph.node)
        self.reads = [walk.reads(node) for node in self.nodes]
        self.writes = [walk.writes(node) for node in self.nodes]
        self.weights = {weight.name: weight for weight in model.graph.initializer}
        self.sparse_weights = {each.values.name: each for each in model.graph.sparse_initializer}
        self.inputs: dict[str, ValueInfoProto] = {value.name: value for value in model.graph.input}
        self.outputs: dict[str, ValueInfoProto] = {
            value.name: value for value in model.graph.output
        }
        self.producer = {name: index for index, names in enumerate(self.writes) for name in names}
        consumers = defaultdict(list)
        for index, names in enumerate(self.reads):
            for name in names:
                consumers[name].append(index)
        self.consumers: dict[str, list[int]] = dict(consumers)

    @cached_property
    def opaque_types(self) -> list[ValueInfoProto]:
        """Give the declared types, without shapes, of what the ops that ONNX lacks write."""
        nodes = (x for x in self.nodes if walk.is_opaque(x) and not walk.called(self.model, x))
        names = {name for node in nodes for name in node.output}
        values = (x for x in self.model.graph.value_info if x.name in names)
        elements = {x.name: x.type.tensor_type.elem_type for x in values}
        return [helper.make_tensor_value_info(n, x, None) for n, x in elements.items() if x]

    def op(self, index: int) -> str:
        return walk.op(self.nodes[index])

    def position(self, name: str) -> int:
        return self._positions[name]

    def named(self, name: str) -> list[int]:
        return [self._positions[name]] if name in self._positions else []

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {node.name: index for index, node in reversed(list(enumerate(self.nodes)))}

    def producers(self, tensors: Iterable[str]) -> list[int]:
        return [self.producer[name] for name in tensors if name in self.producer]

    def parents(self, index: int) -> list[int]:
        return self.producers(self.reads[index])

    def children(self, index: int) -> list[int]:
        return [child for name in self.writes[index] for child in self.consumers.get(name, ())]

    def neighbours(self, nodes: Iterable[int]) -> set[int]:
        return {other for i in nodes for other in (*self.parents(i), *self.children(i))}

    def ancestors(self, nodes: Iterable[int]) -> set[int]:
        """The nodes and all that they depend on."""
        return reachable(nodes, self.parents)

    def in_use(self) -> set[int]:
        """Find the nodes on which an output depends."""
        return self.ancestors(self.producers(self.outputs))

    def descendants(self, nodes: Iterable[int]) -> set[int]:
        """The nodes and all that depend on them."""
        return reachable(nodes, self.children)

    def quantising(self) -> list[int]:
        """The Q/DQ nodes."""
        ops = (node.op_type.lower() for node in self.nodes)
        return [index for index, op in enumerate(ops) if op.endswith("quantizelinear")]

    def data_free(
        self, *, shapes: bool, also: Collection[str] = (), without: Container[int] = ()
    ) -> set[str]:
        """Tensors computed from weights alone or, with `shapes`, from weights and shapes.

        The nodes in `without` count as reading data.
        """
        known = {*self.weights, *self.sparse_weights, *also}
        for index, node in enumerate(self.nodes):
            is_random = any(walk.op(inner) in RANDOM_OPS for inner in walk.nested_nodes([node]))
            if is_random or index in without:
                continue
            if known.issuperset(self.reads[index]) or (shapes and self.op(index) in SHAPE_OPS):
                known.update(self.writes[index])
        return known


def reachable(start: Iterable[_Item], step: Callable[[_Item], Iterable[_Item]]) -> set[_Item]:
    """Find the start and all that any number of steps lead to."""
    seen = set(start)
    stack = list(seen)
    while stack:
        for each in step(stack.pop()):
            if each not in seen:
                seen.add(each)
                stack.append(each)
    return seen
