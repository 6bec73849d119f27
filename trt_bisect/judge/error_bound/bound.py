"""Work out what a model should give, and how far rounding can take each output from that.

Most outputs are judged element by element. That says little of one that a TopK, an ArgMax or an
NMS has chosen, since a near tie moves its elements anywhere, so `choices/` judges those anew.
"""

from collections.abc import Iterable, Mapping

from trt_bisect.judge.choices import rows
from trt_bisect.judge.choices.chosen import ChosenOutputs
from trt_bisect.judge.choices.sources import choices_in
from trt_bisect.judge.columns import Columns
from trt_bisect.judge.difference import Difference, distance
from trt_bisect.judge.error_bound.elements import ElementBound
from trt_bisect.judge.tolerance import Tolerance
from trt_bisect.tensors import Array, Tensors, in_common, widened
from trt_bisect.trials.strands import lazy


class ErrorBound(ElementBound):
    """Judges a model's outputs on one sample. It raises ReferenceFailed as its base class does."""

    def measure(self, actual: Mapping[str, Array], *, quick: bool = False) -> dict[str, Difference]:
        if not self._chosen:
            return super().measure(actual, quick=quick)
        with self._judging:
            # Judging indices by their elements would take every draw, to no purpose.
            indices = self._chosen.indices(actual, quick=quick)
            rest = {name: array for name, array in actual.items() if name not in indices}
            found = super().measure(rest, quick=quick) | indices
            found |= self._chosen.measure(actual, found, quick=quick)
        return {name: found[name] for name in self.expected if name in found}

    def agrees_in_any_order(self, actual: Mapping[str, Array]) -> bool:
        """Say whether no output is seen to be wrong once each unsorted TopK may give any order."""
        found = super().measure(actual)
        return not self._chosen or self._chosen.agree_in_any_order(actual, found)

    def compares(self, actual: Mapping[str, Array]) -> bool:
        """Say whether every output could be judged.

        `agrees` also passes one that ties leave open.
        """
        if not self._chosen and not self._has_moving_shapes:
            return True
        return all(each.is_compared for each in self.measure(actual).values())

    def wrong_mask(self, name: str, actual: Array) -> Array:
        mask = self._chosen.wrong_masks.get(name) if self._chosen else None
        return super().wrong_mask(name, actual) if mask is None else mask

    def allowances_that_show(self, actual: Mapping[str, Array]) -> Tensors:
        """Give allowances by which a script that compares elements sees this fault.

        A wrong index may be nearer than a right one. If no element of a wrong output is beyond
        its allowance, that of the wrong element which comes closest is lowered.
        """
        wrong = [each.tensor for each in self.measure(actual).values() if each.is_wrong]
        allowances = self.allowances(in_full=True)
        for name in (each for each in wrong if actual[each].shape == self.expected[each].shape):
            error = distance(self.expected[name], widened({name: actual[name]})[name])
            if not (error > allowances[name]).any():
                used = self.wrong_mask(name, actual[name]) * error / (1 + allowances[name])
                allowances[name].flat[used.argmax()] = error.flat[used.argmax()] / 2
        return allowances

    def breach(
        self, tolerance: Tolerance, actual: Tensors, differences: Iterable[Difference]
    ) -> str | None:
        """Say how outputs that were measured here fall short of a tolerance, if they do."""
        in_order = self._in_order(actual)
        return tolerance.breach(self.expected, actual, in_order, differences, self.columns)

    @lazy
    def columns(self) -> Columns:
        return Columns(self.reference, self.model, self.inputs, self.expected)

    def _in_order(self, actual: Mapping[str, Array]) -> Tensors:
        """Give the outputs, with the rows that a TopK or an NMS chose in the expected order."""
        given = in_common(self.expected, actual)
        return rows.in_order(self._chosen.groups, self.expected, given) if self._chosen else given

    def typical_error(self) -> dict[str, tuple[float, float]]:
        """Give the likely relative error of each output that was judged by its elements."""
        closer = self._chosen.wrong_masks if self._chosen else {}
        return {name: x for name, x in super().typical_error().items() if name not in closer}

    def keeps_draws_of(self, name: str) -> bool:
        return self._chosen is not None and self._chosen.needs_draws_of(name)

    @lazy
    def _chosen(self) -> ChosenOutputs | None:
        choices = choices_in(self.reference.spelled(self.model), self.inputs)
        return ChosenOutputs(self, choices) if choices else None
