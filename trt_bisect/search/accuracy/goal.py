"""What the outputs should be on the user's samples, and how close is close enough."""

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import ModelProto

from trt_bisect.graph import Graph, edit, narrowing, types
from trt_bisect.graph.pairing import Pairing, stored_weight
from trt_bisect.judge import ReferenceFailed
from trt_bisect.judge.choices import rows
from trt_bisect.judge.choices.sources import choices_in
from trt_bisect.judge.columns import Columns
from trt_bisect.judge.difference import SHIPPABLE, largest_relative_error, relative_gap
from trt_bisect.judge.emulation import emulated
from trt_bisect.judge.shipping import loses_a_class, shortfall
from trt_bisect.search.remedy import Figure
from trt_bisect.search.session import Session
from trt_bisect.tensors import FEW_SAMPLES, Array, Tensors, cast, in_common, is_float
from trt_bisect.trials.strands import lazy

# Values this large are a mask, whose own error does not matter.
MASK = 1e9
_SAMPLES_FOR_ROWS = 4
_MARGIN = 1.5


class Goal:
    """Says what a model's outputs should be on every sample, and how far others fall short.

    Its `source` is the original if the user gave one, and else the model itself, widened.
    """

    def __init__(
        self, session: Session, samples: Sequence[Tensors], expected: Sequence[Tensors] = ()
    ) -> None:
        """Set the goal for these samples.

        `expected` are the reference's outputs for the model itself, if they are at hand.
        """
        self.session, self.samples, self.graph = session, samples, session.case.graph
        self.source: Graph = session.case.original or self.graph
        self._at_hand = () if session.case.original else expected

    @lazy
    def pairing(self) -> Pairing:
        return Pairing(self.graph, self.source)

    @lazy
    def expected(self) -> Sequence[Tensors]:
        if self._at_hand:
            return self._at_hand
        model, count = edit.widen(self.source.model), len(self.samples)
        parts = (
            range(count)[start : start + FEW_SAMPLES] for start in range(0, count, FEW_SAMPLES)
        )
        return [x for part in parts for x in self.on_reference(model, list(map(self.given, part)))]

    def given(self, index: int) -> Tensors:
        """Give a sample for the source. Rounding it to the model's types is part of the loss."""
        unrounded = self.session.case.unrounded
        return self.samples[index] | (unrounded[index] if index < len(unrounded) else {})

    def on_reference(self, model: ModelProto, samples: Sequence[Tensors]) -> list[Tensors]:
        """Run a widened model on the reference."""
        return self.session.reference.run_many(model, samples)

    def emulated(
        self,
        model: ModelProto,
        wide: Sequence[str] = (),
        scales: Mapping[str, Array] | None = None,
        *,
        by_flags: bool = True,
        wants_headroom: bool = False,
    ) -> ModelProto:
        """Make the reference round as the target does. `scales` replace some of its own."""
        can, model = self.session.target.capabilities, narrowing.flattened(model)
        known = types.infer(model, self.samples[0])
        if not by_flags:
            return emulated(model, known, "fp32", ())
        steps = {**can.scales, **{name: float(x) for name, x in (scales or {}).items()}}
        exempt = {*can.fp32_nodes, *wide}
        return emulated(model, known, can.precision, exempt, steps, wants_headroom=wants_headroom)

    def with_margin(self, expected: Sequence[Tensors], actual: Sequence[Tensors]) -> list[Tensors]:
        """Make each float's error larger, since that of the next sample may be."""

        def worse(want: Array, got: Array) -> Array:
            if not is_float(want.dtype) or want.shape != got.shape:
                return got
            with np.errstate(all="ignore"):
                return np.where(np.isfinite(want), want + _MARGIN * (got - want), got)

        pairs = (
            (want, self.in_order(want, got)) for want, got in zip(expected, actual, strict=True)
        )
        return [{name: worse(want[name], x) for name, x in got.items()} for want, got in pairs]

    def errors(self, actual: Sequence[Tensors]) -> list[float]:
        pairs = zip(self.expected, actual, strict=True)
        return [largest_relative_error(want, self.in_order(want, got)) for want, got in pairs]

    def in_order(self, expected: Tensors, actual: Tensors) -> Tensors:
        """Put the rows that a TopK or an NMS has chosen in the expected order."""
        given = in_common(expected, actual)
        return rows.in_order(self._groups, expected, given)

    def breach(self, expected: Sequence[Tensors], actual: Sequence[Tensors]) -> str | None:
        """Say how the outputs fall short of the tolerance, `accept_all` aside."""
        tolerance, has_original = self.session.tolerance, self.source is not self.graph
        ordered = list(map(self.in_order, expected, actual))
        for number, (want, got, in_order) in enumerate(zip(expected, actual, ordered, strict=True)):
            if tolerance.is_given:
                found = tolerance.breach(want, got, in_order)
            else:  # Indices and flags are counted below, over all samples.
                floats = {name: x for name, x in in_order.items() if is_float(x.dtype)}
                found = _spoilt(want, got, in_order) if has_original else None
                found = found or tolerance.breach(want, got, floats, (), self._columns)
            if found:
                return found + (f", on sample {number}" if len(actual) > 1 else "")
        return None if tolerance.is_given else _flipped(expected, ordered, is_strict=has_original)

    @lazy
    def _columns(self) -> Columns:
        return Columns(self.session.reference, self.source.model, self.given(0), self.expected[0])

    @lazy
    def _groups(self) -> list[rows.Group]:
        """Find the outputs that are lists of rows. A few samples are tried, as one may be empty."""
        for index in range(len(self.samples))[:_SAMPLES_FOR_ROWS]:
            if not (
                choices := choices_in(
                    self.session.reference.spelled(self.source.model), sample := self.given(index)
                )
            ):
                break
            reference, expected = self.session.reference, self.expected[index]
            if groups := rows.find_groups(choices, reference, sample, expected):
                return groups
        return []

    def figure(self, actual: Sequence[Tensors]) -> Figure:
        """Rate the outputs of all samples together."""
        breach, score = self.session.tolerance.on_all(self.expected, actual)
        return Figure(max(self.errors(actual)), score, breach or self.breach(self.expected, actual))

    def along(
        self,
        model: ModelProto,
        index: int,
        wide: Sequence[str] = (),
        scales: Mapping[str, Array] | None = None,
        *,
        by_flags: bool = True,
    ) -> dict[str, float]:
        """Measure, on one sample, the relative error after each node that the source has too."""
        reference, graph = self.session.reference, Graph(model)
        pairs, source = Pairing(graph, self.source).results, self.source
        try:
            computed = reference.every_value(source.model, self.given(index), pairs.values())
            found = reference.every_value(
                self.emulated(model, wide, scales, by_flags=by_flags), self.samples[index], pairs
            )
        except ReferenceFailed:
            return {}
        errors = {}
        for ours, theirs in pairs.items():
            right, got = computed.get(theirs, stored_weight(source, theirs)), found.get(ours)
            if right is None or got is None or right.shape != got.shape:
                continue
            if is_float(right.dtype) and is_float(got.dtype):
                counts = ~(np.abs(right) >= MASK)
                errors[graph.nodes[graph.producer[ours]].name] = relative_gap(
                    right[counts], got[counts]
                )
        return errors


def _spoilt(expected: Tensors, actual: Tensors, in_order: Tensors) -> str | None:
    """Describe another shape, or a NaN or inf. No bound has judged those against the original."""
    for name, got in in_order.items():
        if (want := expected[name]).shape != got.shape:
            return f"'{name}' has another shape"
        if is_float(want.dtype):
            given = cast(actual[name], np.float32)  # A row that is exchanged counts too.
            if np.count_nonzero(~np.isfinite(given)) > np.count_nonzero(~np.isfinite(want)):
                return f"'{name}' has NaN or inf"
    return None


def _flipped(
    expected: Sequence[Tensors], actual: Sequence[Tensors], *, is_strict: bool
) -> str | None:
    """Count the indices and flags that differ over all samples, since one may flip at a tie."""
    for name in (n for n, x in expected[0].items() if n in actual[0] and not is_float(x.dtype)):
        pairs = ((want[name], got[name]) for want, got in zip(expected, actual, strict=True))
        if alike := [(want.ravel(), got.ravel()) for want, got in pairs if want.shape == got.shape]:
            want, got = map(np.concatenate, zip(*alike, strict=True))
            differ = np.count_nonzero(want != got)
            matters = differ > SHIPPABLE * want.size or (differ and loses_a_class(want, got))
            if matters and (is_strict or shortfall(want, got)):
                return f"{differ} of {want.size} elements of '{name}' differ"
    return None
