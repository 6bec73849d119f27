"""Put a fault's wrong values into the reference, to see what they do to the model's outputs.

Cutting, like marking, can cause a fault that the user's engine does not have.
"""

from collections.abc import Sequence

from trt_bisect.judge import Effect, ErrorBound, ReferenceFailed, gap
from trt_bisect.search.fault import Fault, Whole
from trt_bisect.search.subgraph import TestCase
from trt_bisect.tensors import Tensors

CLEARLY = 3.0
"""One error is clearly larger than another if it is this many times it."""


class Replay:
    def __init__(self, whole: Whole) -> None:
        self._whole, self._cutter = whole, whole.oracle.cutter
        self._bounds: dict[tuple[int, ...], tuple[Tensors, ErrorBound]] = {}

    def effect(self, fault: Fault) -> Effect:
        """Say whether a fault's wrong values are present in the model's outputs, absent or unseen.

        If they move the outputs clearly further than the engine's did, the engine lacks those
        values.
        """
        whole = self._whole.trial
        expected, actual, wrong = whole.expected, whole.actual, [x.tensor for x in whole.wrong]
        if fault.trial.subgraph.untouched or fault.evidence.is_flaky:
            return "present"
        if (predicted := self._outputs_with(fault)) is None:
            return "present" if wrong else "absent"
        moved = {name: gap(x, predicted[name]) for name, x in expected.items() if name in actual}
        if any(moved[name] for name in wrong):
            return "present"
        is_absent = any(far > CLEARLY * gap(expected[n], actual[n]) for n, far in moved.items())
        return "absent" if is_absent else "unseen"

    def may_explain(self, *faults: Fault) -> bool:
        """Say whether these faults' values give most of the error, or all that counts.

        This test takes no new draws.
        """
        whole, bound = self._whole.trial, self._whole.bound
        if not bound or not whole.wrong or (predicted := self._outputs_with(*faults)) is None:
            return False
        return all(
            gap(predicted[name], whole.actual[name])
            <= gap(whole.expected[name], whole.actual[name]) / 2
            or bound.close_to(predicted, whole.actual, [name])
            for name in (each.tensor for each in whole.wrong)
        )

    def explains(self, faults: Sequence[Fault], *, quick: bool = False) -> bool:
        """Say whether these faults' wrong values make the reference give the target's outputs."""
        actual, bound = self._whole.trial.actual, self._whole.bound
        if not faults:
            return False
        # Where the model itself was spared its full draws, they would take minutes here too.
        if quick and bound and bound.known_faulty and not self.may_explain(*faults):
            return False
        try:
            return self._bound(faults).agrees(actual, quick=quick)
        except ReferenceFailed:
            return False

    def rules_out(self, first: Fault, second: Fault) -> bool:
        """Say whether the second fault would have shown in outputs that the first explains."""
        assert self._whole.bound
        outputs = None if second.evidence.is_flaky else self._outputs_with(second)
        if outputs is None or self._whole.bound.agrees(outputs) or self.explains([second]):
            return False
        # If the second comes before the first, the first one's values hide its effect.
        graph = self._cutter.graph
        ours, theirs = (graph.producers(self._wrong_tensors([each])) for each in (first, second))
        return not self.explains([first, second]) or not graph.ancestors(ours).isdisjoint(theirs)

    def _wrong_tensors(self, faults: Sequence[Fault]) -> Tensors:
        wrong = ((x.tensor, fault.trial.actual) for fault in faults for x in fault.trial.wrong)
        return {name: actual[name] for name, actual in wrong if name in self._cutter.values}

    def _bound(self, faults: Sequence[Fault]) -> ErrorBound:
        wrong = self._wrong_tensors(faults)
        key = tuple(map(id, wrong.values()))
        if key not in self._bounds:
            test_case = TestCase(*self._cutter.values.with_values(wrong), ())
            bound = self._whole.oracle.error_bound(test_case)
            self._bounds[key] = wrong, bound  # The arrays are kept, so their ids stay theirs.
        return self._bounds[key][1]

    def _outputs_with(self, *faults: Fault) -> Tensors | None:
        try:
            return self._bound(faults).expected
        except ReferenceFailed:
            return None
