"""Judge each node of a model whose nodes read pinned operands, with no more work than it needs."""

import logging
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from onnx import ModelProto, TensorProto

from trt_bisect.backends.base import Arithmetic
from trt_bisect.graph import Graph, cut, edit, types, walk
from trt_bisect.judge.difference import Difference
from trt_bisect.judge.error_bound import light, noise, rounding, sensitivity
from trt_bisect.judge.error_bound.bound import ErrorBound
from trt_bisect.judge.error_bound.draws import light_controls
from trt_bisect.judge.error_bound.formula import Formula
from trt_bisect.judge.error_bound.in_worker import Check, Checks
from trt_bisect.judge.error_bound.partial_sums import PartialSum
from trt_bisect.judge.int8 import Scales
from trt_bisect.judge.reference import Reference, ReferenceFailed
from trt_bisect.tensors import Shape, Tensors

logger = logging.getLogger(__name__)

_Tier = Callable[[Tensors], dict[str, Difference]]
# Once pinned, no node waits for another, so the reference's workers can share out such parts.
_PART_BYTES = 2**25


class OwnErrors:
    """Takes each tensor through ever more costly tiers, until one passes it or the last decides."""

    def __init__(
        self,
        reference: Reference,
        model: ModelProto,
        inputs: Tensors,
        precision: Arithmetic,
        forgive_overflow: bool,
        scales: Scales | None = None,
        unmarked: Mapping[str, Shape] | None = None,
        known_faulty: Container[str] = (),
    ) -> None:
        """Set it up. `unmarked` has the shapes of the tensors that were too many to pin.

        A fault is known to reach the `known_faulty` tensors, so light draws may fail those.
        """
        self._scales, self._unmarked, self._known_faulty = scales, unmarked or {}, known_faulty
        self._reference, self._graph, self._inputs = reference, Graph(model), inputs
        self._precision, self._forgive_overflow = precision, forgive_overflow
        self._known = types.infer(model, inputs)
        self._spared = noise.spared(self._graph, inputs, self._known)

    def measure(self, actual: Tensors) -> dict[str, Difference]:
        """Give each tensor's own error. Those for which the reference cannot run are left out."""
        names = [name for name in actual if name in self._graph.outputs]
        left, found = {name: actual[name] for name in names}, dict[str, Difference]()

        def try_part(tier: _Tier, part: list[str]) -> None:
            try:
                found.update(passed := tier({name: actual[name] for name in part}))
                done: Iterable[str] = passed
            except ReferenceFailed as error:
                logger.info("The reference cannot run on the target's values: %s", error)
                done = part if tier in (self._by_results, self._by_draws) else ()
            for name in done:
                del left[name]
            count.done = len(names) - len(left)

        tiers: list[tuple[_Tier, Callable[[str], object]]] = [
            (self._by_light_draw, self._ends_a_stretch),
            (self._by_results, self._is_one_node),
            (self._by_operands, self._operand_slack),
            (self._by_sums, lambda name: self._operand_slack(name) and self._fp16_sum(name)),
            (self._by_draws, lambda _: True),
        ]
        with self._reference.runner.progress.counting("tensors", len(names)) as count:
            for tier, applies in tiers:
                sizes = {name: x.nbytes for name, x in left.items() if applies(name)}
                parts = self._reference.memory.batches(sizes, _PART_BYTES)
                self._reference.runner.schedule.each(parts, partial(try_part, tier))
        return {name: found[name] for name in names if name in found}

    def _by_results(self, actual: Tensors) -> dict[str, Difference]:
        """Pass the tensors that are within the slack of their own node's result."""
        return self._by_formula(edit.widen(self._part(list(actual))), actual)

    def _by_operands(self, actual: Tensors) -> dict[str, Difference]:
        """Pass those that the slack of the node's operands explains."""
        return self._by_formula(sensitivity.model_for(self._graph, dict.fromkeys(actual)), actual)

    def _by_sums(self, actual: Tensors) -> dict[str, Difference]:
        """Pass those that a running sum in FP16 explains."""
        sums = {name: self._fp16_sum(name) for name in actual}
        return self._by_formula(sensitivity.model_for(self._graph, sums), actual)

    def _by_formula(self, model: ModelProto, actual: Tensors) -> dict[str, Difference]:
        """Run a model that has equally many outputs for each tensor, in their order."""
        outputs = [value.name for value in model.graph.output]
        count = len(outputs) // len(actual)
        checks = {
            name: Check(array, self._formula(name), outputs[n * count : (n + 1) * count])
            for n, (name, array) in enumerate(actual.items())
        }
        return self._in_worker(model, Checks(checks), {})

    def _by_light_draw(self, actual: Tensors) -> dict[str, Difference]:
        """Pass the ends of stretches of several nodes, for which there is no formula."""
        shapes = {**self._unmarked, **{name: array.shape for name, array in actual.items()}}
        terms = self._reference.spelled(self._part(list(actual))), self._inputs, self._precision
        noisy = noise.NoisyModel(*terms, scales=self._scales, light_at=shapes)
        checks = {name: Check(array, self._formula(name), [name]) for name, array in actual.items()}
        exact = noisy.controls(0, 0, 0)
        return self._in_worker(noisy.graph.model, Checks(checks, light_controls(noisy)), exact)

    def _by_draws(self, actual: Tensors) -> dict[str, Difference]:
        model = self._part(list(actual))
        bound = ErrorBound(
            self._reference,
            model,
            {value.name: self._inputs[value.name] for value in model.graph.input},
            self._precision,
            forgive_overflow=self._forgive_overflow,
            scales=self._scales,
        )
        if faulty := {name: x for name, x in actual.items() if name in self._known_faulty}:
            bound.known_faulty = frozenset(bound.needing_costly_draws(faulty))
        return bound.measure(actual)

    def _in_worker(
        self, model: ModelProto, checks: Checks, controls: Tensors
    ) -> dict[str, Difference]:
        reply = self._reference.run_through(model, self._inputs | controls, checks)
        return checks.differences(reply)

    def _part(self, names: Sequence[str]) -> ModelProto:
        return cut.prune(self._graph, names, self._graph.outputs)

    def _is_one_node(self, name: str) -> bool:
        """Say whether the tensor's node has all its operands pinned."""
        reads = (self._graph.reads[index] for index in self._graph.producers([name]))
        return all(self._unmarked.keys().isdisjoint(each) for each in reads)

    def _ends_a_stretch(self, name: str) -> bool:
        return not self._is_one_node(name) and walk.opset(self._graph.model) >= light.FIRST_OPSET

    def _formula(self, name: str) -> Formula:
        element = types.declared(self._graph.outputs[name]).element
        formula = Formula(rounding.storage_slack(element, self._precision))
        if name not in self._graph.producer or name in self._spared:
            return formula
        node = self._graph.nodes[self._graph.producer[name]]
        result = rounding.result_slack(node, name, self._known, self._precision)
        operands = self._operand_slack(name)
        return replace(
            formula, result=result or formula.result, operands=operands or formula.operands
        )

    def _fp16_sum(self, name: str) -> PartialSum | None:
        node = self._graph.nodes[self._graph.producer[name]]
        return noise.fp16_sum(node, self._known, self._precision)

    def _operand_slack(self, name: str) -> rounding.Slack | None:
        """Give the slack of the node's operands, if a formula carries that through the node."""
        graph = self._graph
        if name not in graph.producer or name in self._spared or not self._is_one_node(name):
            return None
        node, element = (
            graph.nodes[graph.producer[name]],
            types.declared(graph.outputs[name]).element,
        )
        if element == TensorProto.DOUBLE or not sensitivity.has_rule(node, walk.opset(graph.model)):
            return None
        return rounding.operand_slack(node, 0, self._known, self._precision)
