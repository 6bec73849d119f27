"""What the outputs should be on the user's samples, and how close is close enough."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from onnx import ModelProto

from trt_bisect.graph import Graph, edit, types
from trt_bisect.graph.pairing import Pairing, stored_weight
from trt_bisect.judge import ReferenceFailed
from trt_bisect.judge.difference import largest_relative_error, relative_gap
from trt_bisect.judge.emulation import emulated
from trt_bisect.judge.tolerance import SHIPPABLE
from trt_bisect.search.remedy import Figure
from trt_bisect.search.session import Session
from trt_bisect.tensors import FEW_SAMPLES, FP16_MAX, Tensors, cast, is_float

# Values this large are a mask, whose own error does not matter.
_MASK = 1e9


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
    def pairing(self) -> Pairing:
        return Pairing(self.graph, self.source)

    @cached_property
    def expected(self) -> Sequence[Tensors]:
        if self._at_hand:
            return self._at_hand
        model, count = edit.widen(self.source.model), len(self.samples)
        parts = (
            range(count)[start : start + FEW_SAMPLES] for start in range(0, count, FEW_SAMPLES)
        )
        return [x for part in parts for x in self.on_reference(model, list(map(self.given, part)))]

    def given(self, index: int) -> Tensors:
        """A sample for the source. Rounding it to the model's input types is part of the loss."""
        unrounded = self.session.case.unrounded
        return self.samples[index] | (unrounded[index] if index < len(unrounded) else {})

    def on_reference(self, model: ModelProto, samples: Sequence[Tensors]) -> list[Tensors]:
        """For a widened model."""
        return self.session.reference.run_many(model, samples)

    def emulated(
        self, model: ModelProto, wide: Sequence[str] = (), *, by_flags: bool = True
    ) -> ModelProto:
        can = self.session.target.capabilities
        known = types.infer(model, self.samples[0])
        if not by_flags:
            return emulated(model, known, "fp32", ())
        return emulated(model, known, can.precision, {*can.fp32_nodes, *wide}, can.scales)

    def errors(self, actual: Sequence[Tensors]) -> list[float]:
        return [largest_relative_error(*x) for x in zip(self.expected, actual, strict=True)]

    def breach(self, expected: Sequence[Tensors], actual: Sequence[Tensors]) -> str | None:
        """How the outputs fall short of the tolerance, `accept_all` aside."""
        tolerance, has_original = self.session.tolerance, self.source is not self.graph
        for number, (want, got) in enumerate(zip(expected, actual, strict=True)):
            spoilt = None if tolerance.is_given else _spoilt(want, got, is_strict=has_original)
            if found := spoilt or tolerance.breach(want, got):
                return found + (f", on sample {number}" if len(actual) > 1 else "")
        return _flipped(expected, actual) if has_original and not tolerance.is_given else None

    def figure(self, actual: Sequence[Tensors]) -> Figure:
        """For the outputs on every sample."""
        breach, score = self.session.tolerance.on_all(self.expected, actual)
        return Figure(max(self.errors(actual)), score, breach or self.breach(self.expected, actual))

    def along(self, model: ModelProto, index: int, wide: Sequence[str] = ()) -> dict[str, float]:
        """On that sample, the relative error after each node that the source has too."""
        reference, graph = self.session.reference, Graph(model)
        pairs, source = Pairing(graph, self.source).results, self.source
        try:
            computed = reference.every_value(source.model, self.given(index), pairs.values())
            found = reference.every_value(self.emulated(model, wide), self.samples[index], pairs)
        except ReferenceFailed:
            return {}
        errors = {}
        for ours, theirs in pairs.items():
            right, got = computed.get(theirs, stored_weight(source, theirs)), found.get(ours)
            if right is None or got is None or right.shape != got.shape:
                continue
            if is_float(right.dtype) and is_float(got.dtype):
                counts = ~(np.abs(right) >= _MASK)
                errors[graph.nodes[graph.producer[ours]].name] = relative_gap(
                    right[counts], got[counts]
                )
        return errors


def _spoilt(expected: Tensors, actual: Tensors, *, is_strict: bool) -> str | None:
    """Unless `is_strict`, the error bound has been through shapes and harmless overflow."""
    for name in (each for each in expected if each in actual):
        want, got = expected[name], actual[name]
        if want.shape != got.shape:
            if is_strict:
                return f"'{name}' has another shape"
        elif is_float(want.dtype):
            fits = np.isfinite(want) if is_strict else np.abs(want) <= FP16_MAX
            if (fits & ~np.isfinite(cast(got, np.float32))).any():
                return f"'{name}' has NaN or inf"
    return None


def _flipped(expected: Sequence[Tensors], actual: Sequence[Tensors]) -> str | None:
    """Over all samples, since one index may flip on a near tie."""
    for name in (n for n, x in expected[0].items() if n in actual[0] and not is_float(x.dtype)):
        pairs = zip(expected, actual, strict=True)
        differ = sum(np.count_nonzero(want[name] != got[name]) for want, got in pairs)
        if differ > SHIPPABLE * (count := sum(each[name].size for each in expected)):
            return f"{differ} of {count} elements of '{name}' differ"
    return None
