"""Which nodes can be kept wide, and the model or the settings that do that."""

from collections.abc import Collection, Iterable

from onnx import NodeProto

from trt_bisect.backends.base import Arithmetic
from trt_bisect.graph import Graph, external, narrowing, patch, types, walk
from trt_bisect.graph.pairing import stored_weight
from trt_bisect.judge.emulation import narrow_format
from trt_bisect.judge.error_bound.rounding import is_product
from trt_bisect.search.accuracy.goal import Goal
from trt_bisect.search.remedy import Change
from trt_bisect.search.workarounds import Changed
from trt_bisect.tensors import Array, identical


class Widening:
    """Finds the nodes that can be kept wide, and makes the change for a set of them.

    A set of nodes is given by their places in `every`, which has those in functions and bodies too.
    A DequantizeLinear stands for its Q/DQ pair. `base` is a change of scales that is made first.
    """

    def __init__(self, goal: Goal, base: Change | None = None) -> None:
        self._goal, self._can = goal, goal.session.target.capabilities
        self.base, self._is_own = base or Change(), goal.source is goal.graph
        # A builder flag takes nodes by name, so the model must stay as it is.
        flat = narrowing.flattened(goal.graph.model)
        is_flat = flat is goal.graph.model or self._can.has_layer_precision
        self.graph = graph = goal.graph if is_flat else Graph(flat)
        self._known = types.infer(graph.model, goal.samples[0])
        bodies = () if is_flat else walk.nested_graphs(flat.graph)[1:]
        self.every = [*graph.nodes, *(node for body in bodies for node in body.node)]
        self._has_bodies = bool(bodies)
        self._writers = {name: node for node in self.every for name in node.output}
        in_use = [*sorted(graph.in_use()), *range(len(graph.nodes), len(self.every))]
        # Without an original, the quantised model is what the user wants.
        self.pairs = {i for i in in_use if not self._is_own and self._can_be_unquantised(i)}
        self.nodes = [i for i in in_use if i in self.pairs or self._can_be_widened(self.every[i])]

    def touching(self, tensors: Collection[str]) -> frozenset[int]:
        """Find the nodes that read or write any of these tensors."""
        ends = ((i, (*self.every[i].input, *self.every[i].output)) for i in self.nodes)
        return frozenset(index for index, names in ends if any(name in tensors for name in names))

    def hidden(self) -> frozenset[int]:
        """Find the nodes whose values no run can show: those in bodies, and their holders."""
        inner = (i for i in self.nodes if i >= len(self.graph.nodes))
        return frozenset((*inner, *(i for i in self.nodes if any(walk.bodies(self.every[i])))))

    def is_heavy(self, index: int) -> bool:
        """Say whether a node is a product, or decides the type in which one runs."""
        users = self.graph.children(index) if index in self.pairs else [index]
        return any(is_product(self.every[each]) for each in users)

    def change(self, nodes: Collection[int]) -> Change:
        """Make the change that keeps these nodes wide.

        It includes the Casts that narrow what they read, or each would be undone at once.
        """
        wide = [self.every[index] for index in set(nodes) - self.pairs]
        writers = (self._writers.get(name) for node in wide for name in node.input)
        wide += [
            node
            for node in writers
            if node and walk.op(node) == "Cast" and self._is_narrow(node.output, "fp32")
            if not self._is_narrow(node.input, "fp32")
        ]
        return self.base | Change(
            widened=frozenset(node.name for node in wide),
            unquantised=frozenset(self.every[i].name for i in self.pairs.intersection(nodes)),
        )

    def changed(self, change: Change) -> Changed:
        names = change.widened | change.unquantised
        model, options = (self.graph if names else self._goal.graph).model, dict(change.options)
        chosen = (node for node in self.every if node.name in names)
        touched = {name for node in chosen for name in (*node.input, *node.output)}
        weights = {n: x for n in sorted(touched) if (x := self._original_weight(n)) is not None}
        if change.rescaled and not change.options:
            model = patch.rescaled(model, change.rescaled)
        if change.unquantised:
            pairing, graph = self._goal.pairing, self._goal.graph
            bounds = {name: pairing.bounds(graph.position(name)) for name in change.unquantised}
            model = patch.unquantised(model, bounds, self._known, weights)
        if change.widened and self._is_narrow(touched, "fp32"):
            model = patch.in_fp32(model, change.widened, self._known, weights)
        if change.widened and self._can.has_layer_precision:
            options["fp32_nodes"] = (*self._can.fp32_nodes, *sorted(change.widened))
        return Changed(model, options)

    def _can_be_widened(self, node: NodeProto) -> bool:
        if walk.op(node) in ("Constant", "Shape", "Size") or walk.op(node) != node.op_type:
            return False
        flag = self._can.precision if self._can.has_layer_precision else "fp32"
        is_free = self._has_bodies or not any(walk.bodies(node))
        is_free &= node.name not in self._can.fp32_nodes
        is_free &= not node.op_type.lower().endswith("quantizelinear")
        touched = [*node.input, *node.output]
        # A sequence has one type for all that is put into it.
        is_free &= all(self._known[name].element for name in touched if name in self._known)
        is_int8 = any(name in self._can.scales for name in touched)
        return is_free and (is_int8 or self._is_narrow(touched, flag))

    def _can_be_unquantised(self, index: int) -> bool:
        node = self.every[index]
        if walk.op(node) != "DequantizeLinear" or not self._goal.graph.named(node.name):
            return False
        writer = self._writers.get(node.input[0])
        has_source = bool(writer and walk.op(writer) == "QuantizeLinear")
        return has_source or self._original_weight(node.output[0]) is not None

    def _is_narrow(self, names: Iterable[str], flag: Arithmetic) -> bool:
        return any(narrow_format(self._known.get(name), flag) for name in names)

    def _original_weight(self, name: str) -> Array | None:
        if self._is_own or name not in self._known:
            return None
        source, paired = self._goal.source, self._goal.pairing.weights
        value = stored_weight(source, paired[name]) if name in paired else self._in_bodies(name)
        return value if value is not None and value.shape == self._known[name].dims else None

    def _in_bodies(self, name: str) -> Array | None:
        """Find the original's weight of the same name, for a body, if ours is that one rounded."""
        found = []
        for model in (self.graph.model, self._goal.source.model) if self._has_bodies else ():
            stored = [x for each in walk.nested_graphs(model.graph) for x in each.initializer]
            found += [external.to_array(x) for x in stored if x.name == name][:1]
        if len(found) != 2 or not self._is_narrow([name], "fp32"):
            return None
        rounded = narrowing.narrowed(found[1], self._known[name].element)
        return found[1] if identical({"": rounded}, {"": found[0]}) else None
