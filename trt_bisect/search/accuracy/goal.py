"""What the outputs should be on the user's samples, and how close is close enough."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from onnx import ModelProto

from trt_bisect.graph import Graph, edit, types
from trt_bisect.graph.pairing import paired_results
from trt_bisect.judge import ReferenceFailed
from trt_bisect.judge.difference import largest_relative_error, relative_gap
from trt_bisect.judge.emulation import emulated
from trt_bisect.search.remedy import Figure
from trt_bisect.search.session import Session
from trt_bisect.tensors import FP16_MAX, Tensors, cast, is_float


class Goal:
    """Its `source` is the original if the user gave one, and else the model itself, widened."""

    def __init__(
        self, session: Session, samples: Sequence[Tensors], expected: Sequence[Tensors] = ()
    ) -> None:
        """`expected` are the reference's outputs for the model itself, if they are at hand."""
        self.session, self.samples, self.graph = session, samples, session.case.graph
        self.source: Graph = session.case.original or self.graph
        self._at_hand = () if session.case.original else expected

    @cached_property
    def expected(self) -> Sequence[Tensors]:
        return self._at_hand or self.on_reference(edit.widen(self.source.model), self.samples)

    def on_reference(self, model: ModelProto, samples: Sequence[Tensors]) -> list[Tensors]:
        """For a widened model."""
        return self.session.reference.run_many(model, samples)

    def emulated(
        self, model: ModelProto, wide: Sequence[str] = (), *, by_flags: bool = True
    ) -> ModelProto:
        can = self.session.target.capabilities
        known = types.infer(model, self.samples[0])
        return emulated(
            model, known, can.precision if by_flags else "fp32", {*can.fp32_nodes, *wide}
        )

    def errors(self, actual: Sequence[Tensors]) -> list[float]:
        return [largest_relative_error(*x) for x in zip(self.expected, actual, strict=True)]

    def breach(self, expected: Tensors, actual: Tensors) -> str | None:
        """For one sample. No error bound has been through these, so NaN and inf count too."""
        tolerance = self.session.tolerance
        for name in () if tolerance.is_given else expected.keys() & actual.keys():
            want, got = expected[name], actual[name]
            if want.shape != got.shape or not is_float(want.dtype):
                continue
            if (~np.isfinite(cast(got, np.float32)) & (np.abs(want) <= FP16_MAX)).any():
                return f"'{name}' has NaN or inf"
        return tolerance.breach(expected, actual)

    def figure(self, actual: Sequence[Tensors]) -> Figure:
        """For the outputs on every sample."""
        tolerance, pairs = self.session.tolerance, zip(self.expected, actual, strict=True)
        breach, score = tolerance.on_all(self.expected, actual)
        each = ((n, found) for n, pair in enumerate(pairs) if (found := self.breach(*pair)))
        if not breach and (first := next(each, None)):
            breach = first[1] + (f", on sample {first[0]}" if len(actual) > 1 else "")
        return Figure(max(self.errors(actual)), score, breach)

    def along(
        self, model: ModelProto, sample: Tensors, wide: Sequence[str] = ()
    ) -> dict[str, float]:
        """The relative error after each node that the source has too, by emulation."""
        reference, graph = self.session.reference, Graph(model)
        pairs = paired_results(graph, self.source)
        try:
            right = reference.every_value(self.source.model, sample, pairs.values())
            found = reference.every_value(self.emulated(model, wide), sample, pairs)
        except ReferenceFailed:
            return {}
        return {
            graph.nodes[graph.producer[ours]].name: relative_gap(right[theirs], found[ours])
            for ours, theirs in pairs.items()
            if ours in found and theirs in right
            if is_float(right[theirs].dtype) and is_float(found[ours].dtype)
            if right[theirs].shape == found[ours].shape
        }
