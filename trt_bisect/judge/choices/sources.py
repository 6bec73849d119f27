"""Find the nodes that choose among values by rank, and the outputs that follow from them."""

from onnx import ModelProto, NodeProto, TensorProto

from trt_bisect.graph import Graph, edit, reachable, types, walk
from trt_bisect.judge.error_bound import rounding
from trt_bisect.tensors import Tensors
from trt_bisect.trials.strands import lazy

RANKING = ("ArgMax", "ArgMin", "TopK")
"""The ops whose indices can be checked against the values that they select."""
ORDERING = ("NonMaxSuppression", "TopK")
"""The ops whose results are a list, in an order that a near tie can change."""
_CHOOSING = {*RANKING, *ORDERING, "MaxPool"}
_KEEPING_ORDER = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_WIDE_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
# Their results count or add up what was chosen, so the distance between two is meaningful.
_COUNTING = (
    "Conv",
    "CumSum",
    "Einsum",
    "Gemm",
    "MatMul",
    "ReduceMean",
    "ReduceSum",
    "Shape",
    "Size",
)


def choices_in(model: ModelProto, inputs: Tensors) -> "Choices | None":
    """Find the choices that rounding can change. None if no output depends on one."""
    found = Choices(model, inputs) if any(map(_chooses, walk.every_node(model))) else None
    return found if found and found.outputs else None


class Choices:
    """Holds the choosing nodes of a model. An If or a Loop that holds one counts as one."""

    def __init__(self, model: ModelProto, inputs: Tensors) -> None:
        self.graph = graph = Graph(edit.inline_functions(model) if model.functions else model)
        self.known = types.infer(graph.model, inputs)
        held = {
            i: list(filter(self._can_flip, walk.nested_nodes([x])))
            for i, x in enumerate(graph.nodes)
        }
        self._held = {index: nodes for index, nodes in held.items() if nodes}

    def upstream(self, tensor: str) -> list[int]:
        """List the choosing nodes on which a tensor depends, in running order."""
        return [index for index, after in self._descendants.items() if tensor in after]

    def earlier_orders(self, index: int) -> set[int]:
        """Find the TopK and NMS nodes on whose order a node's operand depends."""
        earlier = self.upstream(self.graph.nodes[index].input[0])
        return {each for each in earlier if self.nodes_in([each], ORDERING)}

    def nodes_in(self, positions: list[int], ops: tuple[str, ...]) -> list[NodeProto]:
        return [node for index in positions for node in self._held[index] if walk.op(node) in ops]

    def index_in(self, output: str) -> int | None:
        """Find the ranking node whose indices an output holds in their own order, if any."""
        graph, name = self.graph, output
        while (index := graph.producer.get(name)) is not None:
            node = graph.nodes[index]
            if graph.op(index) in RANKING:
                is_typed = self.known.keys() >= {node.input[0], name}
                return (
                    index if index in self._held and name == _indices(node) and is_typed else None
                )
            if graph.op(index) not in _KEEPING_ORDER or not self._holds_any_index(node):
                break
            name = node.input[0]
        return None

    def follows_indices(self, index: int) -> set[str]:
        """Find the outputs that depend on what a node chose.

        A TopK's values alone move smoothly.
        """
        return self._from_indices(index, stops=())

    @lazy
    def carried(self) -> set[str]:
        """Find the outputs that hold indices or what those select, and not a count or a sum."""
        return set().union(*(self._from_indices(index, _COUNTING) for index in self._held))

    @lazy
    def outputs(self) -> set[str]:
        """Find every output that depends on a choosing node."""
        return set(self.graph.outputs).intersection(set().union(*self._descendants.values()))

    def is_unsorted(self, output: str) -> bool:
        sorts = self.nodes_in(self.upstream(output), ("TopK",))
        return not all(walk.attribute(node, "sorted", 1) for node in sorts)

    def has_open_order(self, output: str) -> bool:
        """Say whether ONNX leaves the order of an output's rows open, as among an NMS's classes."""
        suppressing = self.nodes_in(self.upstream(output), ("NonMaxSuppression",))
        scores = (self.known.get(node.input[1]) for node in suppressing)
        has_classes = any(not x or not x.dims or x.dims[1:2] != (1,) for x in scores)
        return has_classes or self.is_unsorted(output)

    @lazy
    def _descendants(self) -> dict[int, set[str]]:
        graph = self.graph
        after = {index: graph.descendants([index]) for index in self._held}
        return {i: {name for n in nodes for name in graph.writes[n]} for i, nodes in after.items()}

    def _from_indices(self, index: int, stops: tuple[str, ...]) -> set[str]:
        graph, node = self.graph, self.graph.nodes[index]
        chosen = [_indices(node)] if _chooses(node) else graph.writes[index]

        def readers(names: list[str]) -> list[int]:
            found = (reader for name in names for reader in graph.consumers.get(name, ()))
            return [reader for reader in found if graph.op(reader) not in stops]

        after = reachable(readers(chosen), lambda reader: readers(graph.writes[reader]))
        return graph.outputs.keys() & {*chosen, *(n for i in after for n in graph.writes[i])}

    def _can_flip(self, node: NodeProto) -> bool:
        return _chooses(node) and rounding.can_jump(node, self.known)

    def _holds_any_index(self, node: NodeProto) -> bool:
        return node.op_type != "Cast" or walk.attribute(node, "to") in _WIDE_INTEGERS


def _chooses(node: NodeProto) -> bool:
    op = walk.op(node)
    return op in _CHOOSING and (op != "MaxPool" or len(node.output) > 1)


def _indices(node: NodeProto) -> str:
    return str(node.output[-1])
