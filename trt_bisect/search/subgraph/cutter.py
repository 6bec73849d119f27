"""A model at one sample, and the test cases that can be cut from it."""

import copy
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from trt_bisect.graph import Graph, cut, edit, external, reachable, types
from trt_bisect.graph.dimensions import names_of
from trt_bisect.graph.profiles import ranged_by_value
from trt_bisect.judge import ModelValues, Reference
from trt_bisect.judge.values import left_out, zeros
from trt_bisect.search.subgraph.gaps import ReferenceGap, values_around_gaps
from trt_bisect.search.subgraph.ranges import Ranges
from trt_bisect.search.subgraph.unknown_ops import made_up
from trt_bisect.tensors import Profile, Tensors, is_float, widened
from trt_bisect.trials.strands import lazy


@dataclass(frozen=True)
class Subgraph:
    """Names some of a model's nodes, by position, and says how to make a test case of them."""

    nodes: frozenset[int]
    marks: tuple[str, ...] = ()
    """Inner tensors to add to the outputs."""
    untouched: bool = False
    """The user's own model, with its annotations and unused inputs."""
    static: bool = False
    one_profile: bool = False
    padded: bool = False
    """With Identity nodes standing in for the neighbours that were cut away."""


@dataclass(frozen=True)
class TestCase:
    """Holds a model with its inputs and profiles: all that one build and run needs."""

    __test__ = False  # Or pytest would collect it.

    model: ModelProto
    inputs: Tensors
    profiles: Sequence[Profile]

    def with_model(self, model: ModelProto) -> "TestCase":
        """Put in an edited model, and keep only the inputs that this still takes."""
        inputs = {value.name: self.inputs[value.name] for value in model.graph.input}
        profiles = [{n: x for n, x in each.items() if n in inputs} for each in self.profiles]
        return TestCase(model, inputs, profiles if any(profiles) else [])


class Cutter:
    def __init__(
        self, graph: Graph, sample: Tensors, profiles: Sequence[Profile], reference: Reference
    ) -> None:
        self.graph, self.sample, self.profiles = graph, sample, profiles
        self.reference = reference
        self.whole = Subgraph(frozenset(range(len(graph.nodes))), untouched=True)
        self.constant = graph.data_free(shapes=False)
        """The tensors that are computed from weights alone."""
        ranged = {n for profile in profiles for n in profile if ranged_by_value(graph.inputs[n])}
        self.data_free = graph.data_free(shapes=True, also=ranged)
        """And those that are computed from weights and shapes."""
        self._values: ModelValues | None = None
        self._gaps: list[ReferenceGap] = []
        self.removed: frozenset[int] = frozenset()
        """The nodes that are known to fail, which no subgraph should take back in."""
        self.guessed: set[str] = set()
        """With nodes removed, the tensors whose type or shape is not known."""
        self.holders: dict[str, NodeProto] = {}
        """For nodes that were taken out of a body or a function, the user's node that held each."""

    @classmethod
    def of(cls, test_case: TestCase, reference: Reference) -> "Cutter":
        return cls(Graph(test_case.model), test_case.inputs, test_case.profiles, reference)

    def without(self, nodes: Iterable[int]) -> "Cutter":
        """Make a cutter that leaves out those nodes, to find the failures behind them."""
        behind = copy.copy(self)
        behind.removed = self.removed.union(nodes)
        if not self.removed:
            behind._values, behind.guessed = made_up(self.values, self.gaps)
            if behind._values is not self._values:
                vars(behind).pop("ranges", None)
        return behind

    def with_zeros(self) -> "Cutter | None":
        """Make a cutter that can mark the model before the reference has run.

        Gives None unless all shapes are known.
        """
        known = types.infer(self.graph.model, self.sample)
        kinds = types.written(self.graph.model, known)
        found = {n: zeros(kind) for n, kind in kinds.items() if kind and kind.shape is not None}
        if len(found) < len(self.graph.producer):
            return None
        found |= widened(self.sample) | left_out(self.graph, kinds, self.reference.memory)
        guess = copy.copy(self)
        guess._values = ModelValues(self.reference, self.graph, self.sample, found)
        return guess

    @property
    def values(self) -> ModelValues:
        if self._values is None:
            self._values, self._gaps = self._on_reference
        return self._values

    @lazy
    def _on_reference(self) -> tuple[ModelValues, list[ReferenceGap]]:
        return values_around_gaps(self.reference, self.graph, self.sample)

    def require_every_value(self) -> None:
        """Run the reference, and raise ReferenceFailed in place of looking for the gaps."""
        self._values = ModelValues(self.reference, self.graph, self.sample)

    @property
    def values_so_far(self) -> ModelValues | None:
        """Give the reference's values, or None if it has not run yet."""
        return self._values

    @property
    def gaps(self) -> list[ReferenceGap]:
        """List the nodes that the reference cannot run. What follows them has no values."""
        _ = self.values
        return self._gaps

    @lazy
    def ranges(self) -> Ranges:
        watched = [name for name in self.graph.producer if self.is_shape_tensor(name)]
        return Ranges(self.values, self.profiles, watched)

    def main_nodes(self, nodes: Iterable[int]) -> list[int]:
        """Sort the nodes, and drop those that only prepare weights or shapes for others."""
        return [index for index in sorted(nodes) if not self._is_support(index)]

    def real_nodes(self, nodes: Iterable[int]) -> list[int]:
        """Sort the nodes, and drop Constant nodes, which are weights by another name."""
        return [index for index in sorted(nodes) if self.graph.op(index) != "Constant"]

    def with_support(self, nodes: Iterable[int]) -> set[int]:
        """Add the nodes that prepare these nodes' weights and shapes."""
        graph, free = self.graph, self.data_free

        def support(index: int) -> set[int]:
            return set(graph.producers(free.intersection(graph.reads[index]))) - self.removed

        return reachable(nodes, support)

    def around(self, nodes: Iterable[int], radius: int, within: Set[int]) -> set[int]:
        """Add the main nodes of `within` that are up to `radius` steps from these nodes."""
        near = set(nodes)
        for _ in range(radius):
            near.update(self.main_nodes(self.graph.neighbours(self.main_nodes(near)) & within))
        return near

    def runnable(self, nodes: Iterable[int]) -> Subgraph:
        """Make a subgraph of the nodes, with all that they need."""
        return Subgraph(self.close(self.with_support(nodes)))

    def close(self, nodes: Iterable[int], *, keep_pairs: bool = True) -> frozenset[int]:
        """Add the nodes that cannot be cut away from these."""
        graph = self.graph
        chosen = set(nodes)
        while True:
            chosen = reachable(chosen, self._inseparable_parents)
            loose = [n for n in cut.leaving(graph, chosen) if n not in graph.outputs]
            stuck = [n for n in loose if self._is_opaque(n) or (keep_pairs and self._is_qdq(n))]
            readers = {reader for name in stuck for reader in graph.consumers.get(name, ())}
            if readers <= chosen:
                return frozenset(chosen)
            chosen |= readers

    def all_but(self, node: int, nodes: Iterable[int]) -> frozenset[int]:
        """Remove a node. What follows it goes too, if the tensor between them cannot be cut."""
        rest = set(self.real_nodes(nodes) or nodes) - {node}
        if node in self.close(rest, keep_pairs=False):
            rest -= self.graph.descendants([node])
        return self.close(rest, keep_pairs=False)

    def markable(self, nodes: frozenset[int]) -> list[str]:
        """List the inner tensors of a subgraph that a target can be asked for, in order."""
        outputs = set(cut.leaving(self.graph, nodes))
        return [
            name
            for index in sorted(nodes)
            for name in self.graph.writes[index]
            if name in self.graph.consumers and name in self.values
            if name not in outputs and name not in self.data_free
            if is_float(dtype := self.values.dtype(name)) or dtype in (np.int32, np.int64, np.bool_)
        ]

    def stretch(self, node: int) -> set[int]:
        """Give a node with those before it whose results were left out, and so are not marked."""
        graph, unmarked = self.graph, self.values.left_out - self.data_free
        return reachable([node], lambda i: graph.producers(unmarked.intersection(graph.reads[i])))

    def test_case(self, subgraph: Subgraph) -> TestCase:
        graph = self.graph
        marks = [self.declare_output(name) for name in subgraph.marks]
        if subgraph.untouched:
            model = edit.mark(graph.model, marks) if marks else graph.model
            return TestCase(model, self.sample, self.profiles)
        inputs: Tensors = {}
        constants: Tensors = {}
        for name in cut.entering(graph, subgraph.nodes):
            # An integer that sets a shape must stay known to the parser.
            known = name in self.constant or self.is_shape_tensor(name)
            (constants if known else inputs)[name] = self.values.typed(name)
        declarations = [self._declare_input(name, subgraph.static) for name in inputs]
        if not any(name for x in graph.inputs.values() for name in names_of(x)):
            declarations = cut.named_alike(declarations)  # The user's own mixture must stay.
        outputs = [self.declare_output(name) for name in cut.leaving(graph, subgraph.nodes)]
        model = cut.extract(graph, subgraph.nodes, declarations, outputs + marks, constants)
        if subgraph.padded:
            model = edit.pad(model)
        return TestCase(model, inputs, self._profiles_for(declarations, subgraph))

    def standalone(self, subgraph: Subgraph) -> TestCase:
        """Make a test case that outlasts the call, as that of `test_case` does not."""
        test_case = self.test_case(subgraph)
        inputs = {n: x if x.flags.writeable else x.copy() for n, x in test_case.inputs.items()}
        model = external.without_spill(external.self_contained(test_case.model))
        return TestCase(model, inputs, test_case.profiles)

    def _is_support(self, index: int) -> bool:
        written = self.graph.writes[index]
        is_inner = self.graph.children(index) and self.graph.outputs.keys().isdisjoint(written)
        return bool(is_inner) and self.data_free.issuperset(written)

    def is_shape_tensor(self, name: str) -> bool:
        """Say whether a tensor is a vector or scalar that nodes compute from shapes."""
        if name not in self.data_free or name in self.constant or name in self.graph.inputs:
            return False
        return name in self.values and self.values.outline(name).ndim <= 1

    def _is_opaque(self, name: str) -> bool:
        kind = self.values.types.get(name)
        return kind is not None and kind.element not in types.PORTABLE_TYPES

    def _is_qdq(self, name: str) -> bool:
        """Say whether a tensor lies between a Q and its DQ. Ops on integers make no pair."""
        sources = self.graph.producers([name])
        if not self.removed.isdisjoint([*sources, *self.graph.consumers.get(name, ())]):
            return False
        readers = map(self.graph.op, self.graph.consumers.get(name, ()))
        if all("QLinear" in op or op.endswith("Integer") for op in list(readers) or [""]):
            return False
        ops = map(self.graph.op, sources)
        return any(op.endswith("QuantizeLinear") and "Dynamic" not in op for op in ops)

    def _inseparable_parents(self, index: int) -> list[int]:
        return self.graph.producers(filter(self._cannot_enter, self.graph.reads[index]))

    def _cannot_enter(self, name: str) -> bool:
        """Say whether a subgraph that reads the tensor must hold the node that writes it."""
        if name not in self.graph.producer:
            return False
        if name not in self.values or self._is_qdq(name):
            return True
        if self.graph.op(self.graph.producer[name]) == "Constant":
            return True
        return bool(self.profiles) and self.is_shape_tensor(name) and self.ranges.varies(name)

    def _declare_input(self, name: str, static: bool) -> ValueInfoProto:
        if name in self.graph.inputs and not static:
            return self.graph.inputs[name]
        dynamic = self.profiles and not static
        return self._declare(
            name, self.ranges.dims(name) if dynamic else self.values.outline(name).shape
        )

    def _declare(self, name: str, dims: Sequence[int | str | None] | None) -> ValueInfoProto:
        return cut.declare(name, np.empty(0, self.values.dtype(name)), dims)

    def declare_output(self, name: str) -> ValueInfoProto:
        """Declare a tensor as an output, with only its rank.

        Sizes may depend on the data, or on a profile that is gone.
        """
        if name in self.values:
            return self._declare(name, [None] * self.values.outline(name).ndim)
        if name in self.graph.outputs:
            return self.graph.outputs[name]
        kind = self.values.types.get(name) or types.TensorType(TensorProto.FLOAT, None)
        return helper.make_tensor_value_info(name, kind.element, kind.dims)

    def _profiles_for(self, inputs: Sequence[ValueInfoProto], subgraph: Subgraph) -> list[Profile]:
        if subgraph.static or not self.profiles:
            return []
        kept = [self.ranges.active] if subgraph.one_profile else range(len(self.profiles))
        profiles = []
        for index in kept:
            given, profile = self.profiles[index], {}
            for value in inputs:
                if value.name in given:
                    profile[value.name] = given[value.name]
                elif types.declared(value).size is None:
                    profile[value.name] = self.ranges.bounds(value.name, index)
            profiles.append(profile)
        return profiles if any(profiles) else []
