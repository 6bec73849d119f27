"""Which nodes can be kept wide, and the model or the settings that do that."""

from collections.abc import Collection

from trt_bisect.backends.base import Arithmetic
from trt_bisect.graph import patch, types, walk
from trt_bisect.graph.pairing import stored_weight
from trt_bisect.judge.emulation import narrow_format
from trt_bisect.judge.error_bound.rounding import is_product
from trt_bisect.search.accuracy.goal import Goal
from trt_bisect.search.remedy import Change
from trt_bisect.search.workarounds import Changed
from trt_bisect.tensors import Array


class Widening:
    """Finds the nodes that can be kept wide, and makes the change for a set of them.

    A set of nodes is given by their positions. A DequantizeLinear stands for its Q/DQ pair.
    """

    def __init__(self, goal: Goal) -> None:
        self._graph, self._can = goal.graph, goal.session.target.capabilities
        self._known = types.infer(goal.graph.model, goal.samples[0])
        self._source, self._pairing = goal.source, goal.pairing
        is_own = goal.source is goal.graph
        self._weights = {} if is_own else goal.pairing.weights
        in_use = sorted(self._graph.in_use())
        # Without an original, the quantised model is what the user wants.
        self._pairs = {i for i in in_use if not is_own and self._can_be_unquantised(i)}
        self.nodes = [i for i in in_use if i in self._pairs or self._can_be_widened(i)]

    def is_heavy(self, index: int) -> bool:
        """Say whether a node is a product, or decides the type in which one runs."""
        users = self._graph.children(index) if index in self._pairs else [index]
        return any(is_product(self._graph.nodes[each]) for each in users)

    def change(self, nodes: Collection[int]) -> Change:
        """Make the change that keeps these nodes wide.

        It includes the Casts that narrow what they read, or each would be undone at once.
        """
        graph, wide = self._graph, set(nodes) - self._pairs
        casts = {i for n in wide for i in graph.parents(n) if graph.op(i) == "Cast"}
        wide |= {
            index
            for index in casts
            if self._is_narrow(graph.writes[index], "fp32")
            if not self._is_narrow(graph.reads[index], "fp32")
        }
        return Change(
            widened=frozenset(graph.nodes[index].name for index in wide),
            unquantised=frozenset(graph.nodes[i].name for i in self._pairs.intersection(nodes)),
        )

    def changed(self, change: Change) -> Changed:
        model, graph, options = self._graph.model, self._graph, {}
        chosen = map(graph.position, change.widened | change.unquantised)
        touched = {name for index in chosen for name in (*graph.reads[index], *graph.writes[index])}
        weights = {n: x for n in sorted(touched) if (x := self._original_weight(n)) is not None}
        if change.unquantised:
            bounds = {
                name: self._pairing.bounds(graph.position(name)) for name in change.unquantised
            }
            model = patch.unquantised(model, bounds, self._known, weights)
        if change.widened and self._is_narrow(touched, "fp32"):
            model = patch.in_fp32(model, change.widened, self._known, weights)
        if change.widened and self._can.has_layer_precision:
            options["fp32_nodes"] = (*self._can.fp32_nodes, *sorted(change.widened))
        return Changed(model, options)

    def _can_be_widened(self, index: int) -> bool:
        graph, node = self._graph, self._graph.nodes[index]
        if graph.op(index) in ("Constant", "Shape", "Size") or graph.op(index) != node.op_type:
            return False
        flag = self._can.precision if self._can.has_layer_precision else "fp32"
        is_free = not any(walk.bodies(node)) and node.name not in self._can.fp32_nodes
        is_free &= (
            not node.op_type.endswith("QuantizeLinear") and node.op_type != "DequantizeLinear"
        )
        touched = [*graph.reads[index], *graph.writes[index]]
        is_int8 = any(name in self._can.scales for name in touched)
        return is_free and (is_int8 or self._is_narrow(touched, flag))

    def _can_be_unquantised(self, index: int) -> bool:
        graph, node = self._graph, self._graph.nodes[index]
        if graph.op(index) != "DequantizeLinear":
            return False
        has_source = "QuantizeLinear" in map(graph.op, graph.producers(node.input[:1]))
        return has_source or self._original_weight(node.output[0]) is not None

    def _is_narrow(self, names: Collection[str], flag: Arithmetic) -> bool:
        return any(narrow_format(self._known.get(name), flag) for name in names)

    def _original_weight(self, name: str) -> Array | None:
        if name not in self._weights or name not in self._known:
            return None
        value = stored_weight(self._source, self._weights[name])
        return value if value is not None and value.shape == self._known[name].dims else None
