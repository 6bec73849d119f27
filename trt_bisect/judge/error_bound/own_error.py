"""Judge each node of a model whose nodes read pinned operands, with no more work than it needs."""

import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from onnx import ModelProto

from trt_bisect import machine
from trt_bisect.backends.base import Arithmetic
from trt_bisect.graph import Graph, cut, types, walk
from trt_bisect.judge.difference import Difference, norm
from trt_bisect.judge.error_bound import noise, rounding, sensitivity
from trt_bisect.judge.error_bound.bound import ErrorBound
from trt_bisect.judge.error_bound.cheap_bound import CheapBound
from trt_bisect.judge.error_bound.partial_sums import TIMES_TYPICAL, PartialSum
from trt_bisect.judge.int8 import Scales
from trt_bisect.judge.reference import Reference, ReferenceFailed
from trt_bisect.tensors import Array, Tensors, is_float
from trt_bisect.trials.strands import wait_for

logger = logging.getLogger(__name__)

# What the reference has given for one tensor so far: the last arguments of `_passing`.
_Facts: TypeAlias = tuple[Array, ...]
# Once pinned, no node waits for another, so the reference's workers can share out such parts.
_PART_BYTES = 2**25
_MOST_THREADS = 4  # More would only wait for Python's lock.


class OwnErrors:
    def __init__(
        self,
        reference: Reference,
        model: ModelProto,
        inputs: Tensors,
        precision: Arithmetic,
        forgive_overflow: bool,
        scales: Scales | None = None,
    ) -> None:
        self._scales = scales
        self._reference, self._graph, self._inputs = reference, Graph(model), inputs
        self._precision, self._forgive_overflow = precision, forgive_overflow
        self._known = types.infer(model, inputs)
        self._spared = noise.spared(self._graph, inputs, self._known)

    def measure(self, actual: Tensors) -> dict[str, Difference]:
        """Leaves out the tensors for which the reference cannot run."""
        sizes = {name: x.nbytes for name, x in actual.items() if name in self._graph.outputs}
        found: dict[str, Difference] = {}
        doubtful: dict[str, _Facts] = {}

        def judge(name: str, more: _Facts) -> None:
            facts = (*doubtful.pop(name, ()), *more)
            if passed := self._passing(name, actual[name], *facts):
                found[name] = passed
            else:
                doubtful[name] = facts

        def try_with(run: Callable[[list[str]], dict[str, _Facts]], names: Iterable[str]) -> None:
            def judge_part(part: list[str]) -> None:
                for each in [threads.submit(judge, *each) for each in run(part).items()]:
                    wait_for(each)

            with ThreadPoolExecutor(min(_MOST_THREADS, machine.cores())) as threads:
                self._in_parts({name: sizes[name] for name in names}, judge_part)

        def left(facts: int) -> list[str]:
            return [name for name in sizes if len(doubtful.get(name, ())) == facts]

        try_with(self._expected, sizes)
        try_with(self._sensitivity, (n for n in left(1) if self._has_rule(n, doubtful[n][0])))
        try_with(self._sums, filter(self._fp16_sum, left(2)))
        expected = {name: doubtful.pop(name)[0] for name in sizes if name in doubtful}
        rest = {name: sizes[name] for name in expected}
        self._in_parts(rest, lambda names: found.update(self._drawn(expected, actual, names)))
        return {name: found[name] for name in sizes if name in found}

    def _in_parts(self, sizes: dict[str, int], judge: Callable[[list[str]], None]) -> None:
        """Judge tensors a part at a time, on each of the reference's workers."""

        def attempt(names: list[str]) -> None:
            try:
                judge(names)
            except ReferenceFailed as error:
                logger.info("The reference cannot run on the target's values: %s", error)

        parts = self._reference.memory.batches(sizes, _PART_BYTES)
        self._reference.runner.schedule.each(parts, attempt)

    def _expected(self, names: Sequence[str]) -> dict[str, _Facts]:
        return {n: (x,) for n, x in self._reference.run(self._part(names), self._inputs).items()}

    def _sensitivity(self, names: Sequence[str]) -> dict[str, _Facts]:
        return self._facts(sensitivity.model_for(self._graph, names), names)

    def _sums(self, names: Sequence[str]) -> dict[str, _Facts]:
        sums = {name: each for name in names if (each := self._fp16_sum(name))}
        return self._facts(sensitivity.model_for_sums(self._graph, sums), names)

    def _facts(self, model: ModelProto, names: Sequence[str]) -> dict[str, _Facts]:
        """Run a model that has equally many outputs for each name, in their order."""
        (results,) = self._reference.run_wide(model, [self._inputs])
        outputs = np.reshape([value.name for value in model.graph.output], (len(names), -1))
        rows = zip(names, outputs.tolist(), strict=True)
        return {name: tuple(results[each] for each in row) for name, row in rows}

    def _drawn(
        self, expected: Tensors, actual: Tensors, names: Sequence[str]
    ) -> dict[str, Difference]:
        model = self._part(names)
        return ErrorBound(
            self._reference,
            model,
            {value.name: self._inputs[value.name] for value in model.graph.input},
            self._precision,
            forgive_overflow=self._forgive_overflow,
            scales=self._scales,
            expected={name: expected.pop(name) for name in names},
        ).measure(actual)

    def _part(self, names: Sequence[str]) -> ModelProto:
        return cut.prune(self._graph, names, self._graph.outputs)

    def _passing(
        self,
        name: str,
        actual: Array,
        expected: Array,
        moves: Array | None = None,
        largest_of_sums: Array | None = None,
        typical_of_sums: Array | None = None,
    ) -> Difference | None:
        element = types.declared(self._graph.outputs[name]).element
        storage = rounding.storage_slack(element, self._precision)
        if expected.shape != actual.shape:
            return None
        if not storage or expected.dtype != np.float32 or not is_float(actual.dtype):
            is_same = np.array_equal(expected, actual)
            return Difference(name, actual.shape, actual.shape, is_wrong=False) if is_same else None
        bound = CheapBound(storage)
        if name in self._graph.producer and name not in self._spared:
            node = self._graph.nodes[self._graph.producer[name]]
            result = rounding.result_slack(node, name, self._known, self._precision)
            bound = replace(bound, result=result or bound.result)
        if moves is not None:
            bound = replace(bound, operands=self._operand_slack(name) or bound.operands)
        passed = bound.passing(name, expected, actual, moves, largest_of_sums)
        if passed and typical_of_sums is not None:
            error = passed.relative_error * (norm(expected) or 1.0)
            return passed if error <= TIMES_TYPICAL * norm(typical_of_sums) else None
        return passed

    def _has_rule(self, name: str, expected: Array) -> bool:
        return expected.dtype == np.float32 and bool(self._operand_slack(name))

    def _fp16_sum(self, name: str) -> PartialSum | None:
        node = self._graph.nodes[self._graph.producer[name]]
        return noise.fp16_sum(node, self._known, self._precision)

    def _operand_slack(self, name: str) -> rounding.Slack | None:
        """None if no rule gives the node's sensitivity."""
        graph = self._graph
        if name not in graph.producer or name in self._spared:
            return None
        node = graph.nodes[graph.producer[name]]
        if not sensitivity.has_rule(node, walk.opset(graph.model)):
            return None
        return rounding.operand_slack(node, 0, self._known, self._precision)
