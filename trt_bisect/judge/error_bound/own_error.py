"""Judge each node of a model whose nodes read pinned operands, with no more work than it needs."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
from onnx import ModelProto

from trt_bisect.backends.base import Arithmetic
from trt_bisect.graph import Graph, cut, edit, types, walk
from trt_bisect.judge.difference import Difference
from trt_bisect.judge.error_bound import noise, rounding, sensitivity
from trt_bisect.judge.error_bound.bound import ErrorBound
from trt_bisect.judge.error_bound.cheap_bound import CheapBound
from trt_bisect.judge.int8 import Scales
from trt_bisect.judge.reference import Reference, ReferenceFailed
from trt_bisect.tensors import Array, Tensors, is_float

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")
# Once pinned, no node waits for another, so the reference's workers can share out such parts.
_PART_BYTES = 2**25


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

    def measure(self, actual: Tensors) -> dict[str, Difference]:
        """Leaves out the tensors for which the reference cannot run."""
        sizes = {name: x.nbytes for name, x in actual.items() if name in self._graph.outputs}
        found: dict[str, Difference] = {}
        doubtful: Tensors = {}
        for results in self._in_parts(sizes, self._start_expected):
            for name, expected in results.items():
                if passed := self._passing(name, expected, actual[name]):
                    found[name] = passed
                else:
                    doubtful[name] = expected
        ruled = {n: sizes[n] for n, x in doubtful.items() if self._operand_slack(n, x)}
        for results in self._in_parts(ruled, self._start_sensitivity):
            for name, moves in results.items():
                if passed := self._passing(name, doubtful[name], actual[name], moves):
                    found[name] = passed
                    del doubtful[name]
        rest = {name: sizes[name] for name in doubtful}
        for differences in self._in_parts(rest, partial(self._start_draws, doubtful, actual)):
            found |= differences
        return {name: found[name] for name in sizes if name in found}

    def _in_parts(
        self, sizes: dict[str, int], start: Callable[[list[str]], Callable[[], _Result]]
    ) -> Iterator[_Result]:
        """A few parts are started ahead, and each is let go as soon as it has been used."""
        waiting = deque(self._reference.memory.batches(sizes, _PART_BYTES))
        started = deque[Callable[[], _Result]]()
        while waiting or started:
            while waiting and len(started) < 2 * self._reference.runner.width:
                started.append(start(waiting.popleft()))
            try:
                yield started.popleft()()
            except ReferenceFailed as error:
                logger.info("The reference cannot run on the target's values: %s", error)

    def _start_expected(self, names: Sequence[str]) -> Callable[[], Tensors]:
        build = self._reference.submit(edit.widen(self._part(names)), [self._inputs])
        return lambda: self._reference.results(build)[0]

    def _start_sensitivity(self, names: Sequence[str]) -> Callable[[], Tensors]:
        model = sensitivity.model_for(self._graph, names)
        build = self._reference.submit(model, [self._inputs])
        pairs = dict(zip((value.name for value in model.graph.output), names, strict=True))
        return lambda: {pairs[n]: x for n, x in self._reference.results(build)[0].items()}

    def _start_draws(
        self, expected: Tensors, actual: Tensors, names: Sequence[str]
    ) -> Callable[[], dict[str, Difference]]:
        model = self._part(names)
        bound = ErrorBound(
            self._reference,
            model,
            {value.name: self._inputs[value.name] for value in model.graph.input},
            self._precision,
            forgive_overflow=self._forgive_overflow,
            scales=self._scales,
            expected={name: expected.pop(name) for name in names},
        )
        bound.prefetch()
        return lambda: bound.measure(actual)

    def _part(self, names: Sequence[str]) -> ModelProto:
        return cut.prune(self._graph, names, self._graph.outputs)

    def _passing(
        self, name: str, expected: Array, actual: Array, moves: Array | None = None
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
            bound = replace(bound, operands=self._operand_slack(name, expected) or bound.operands)
        return bound.passing(name, expected, actual, moves)

    def _operand_slack(self, name: str, expected: Array) -> rounding.Slack | None:
        """None if no rule gives the node's sensitivity."""
        graph = self._graph
        if name not in graph.producer or name in self._spared or expected.dtype != np.float32:
            return None
        node = graph.nodes[graph.producer[name]]
        if not sensitivity.has_rule(node, walk.opset(graph.model)):
            return None
        return rounding.operand_slack(node, 0, self._known, self._precision)

    @cached_property
    def _spared(self) -> set[str]:
        return noise.spared(self._graph, self._inputs, self._known)
