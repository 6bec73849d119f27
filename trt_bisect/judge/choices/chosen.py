"""Judge the outputs that depend on a choice, each in the sharpest way that applies to it.

1. Indices that are outputs are judged by the values that they select. What they gather is then
   judged against the reference with those very indices.
2. Lists of rows are judged as sets, by what the noisy draws do to their rows.
3. Any other index or label must be one that a draw has in its place.
"""

import contextlib
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from onnx import helper

from trt_bisect.graph import cut, edit
from trt_bisect.judge.choices import rows
from trt_bisect.judge.choices.indices import Ranking
from trt_bisect.judge.choices.rows import Group, Layout
from trt_bisect.judge.choices.sources import Choices
from trt_bisect.judge.choices.turnover import Judged, Turnover
from trt_bisect.judge.difference import Difference, describe, distance, is_few
from trt_bisect.judge.error_bound import rounding
from trt_bisect.judge.error_bound.elements import ElementBound
from trt_bisect.judge.reference import ReferenceFailed
from trt_bisect.tensors import Array, Tensors, cast, is_float, widened
from trt_bisect.trials.strands import lazy

_Differences: TypeAlias = dict[str, Difference]
# Every draw of a chosen output is kept in memory, if each is this small.
_LARGEST_KEPT_BYTES = 2**23


class ChosenOutputs:
    def __init__(self, bound: ElementBound, choices: Choices) -> None:
        # A cycle would keep the bound's builds alive, which are cancelled when it is dropped.
        self._bound: ElementBound = weakref.proxy(bound)
        self._choices, self._graph = choices, choices.graph
        self._operand_bounds: dict[int, ElementBound] = {}
        self.wrong_masks: Tensors = {}
        """The wrong elements of each output, as it was last measured here."""

    @lazy
    def groups(self) -> list[Group]:
        bound = self._bound
        return rows.find_groups(self._choices, bound.reference, bound.inputs, bound.expected)

    def needs_draws_of(self, name: str) -> bool:
        is_small = self._bound.expected[name].nbytes <= _LARGEST_KEPT_BYTES
        return is_small and name in self._choices.outputs

    def indices(self, actual: Mapping[str, Array], *, quick: bool) -> _Differences:
        """Judge the outputs that hold indices in a defined order, where they differ."""
        found = _Differences()
        for name in self._choices.outputs.intersection(actual):
            with contextlib.suppress(ReferenceFailed):
                if not self._choices.is_unsorted(name) and (
                    each := self._of_indices(name, actual[name], quick)
                ):
                    found[name] = each
        return found

    def measure(
        self, actual: Mapping[str, Array], by_elements: _Differences, *, quick: bool
    ) -> _Differences:
        """Judge anew the outputs that depend on a choice, as far as a sharper way applies."""
        for name in (name for name, each in by_elements.items() if not each.is_index):
            self.wrong_masks.pop(name, None)
        # Another order from an unsorted TopK is `undefined`, which is a verdict of its own.
        wrong = (name for name, each in by_elements.items() if each.is_wrong)
        reordered = set(filter(self._choices.is_unsorted, wrong))
        return self._judge(
            actual, {n: x for n, x in by_elements.items() if n not in reordered}, quick
        )

    def agree_in_any_order(self, actual: Mapping[str, Array], by_elements: _Differences) -> bool:
        unsorted = {n: x for n, x in by_elements.items() if self._choices.is_unsorted(n)}
        masks = dict(self.wrong_masks)
        found = self._judge(actual, unsorted, quick=False)
        self.wrong_masks = masks
        return not any(each.is_wrong for each in found.values())

    def _judge(
        self, actual: Mapping[str, Array], by_elements: _Differences, quick: bool
    ) -> _Differences:
        chosen = widened({n: actual[n] for n in by_elements if n in self._choices.outputs})
        if all(np.array_equal(array, self._bound.expected[n]) for n, array in chosen.items()):
            return {}
        found: _Differences = {}
        for way in (self._by_selected_values, self._as_sets, self._by_alternatives):
            with contextlib.suppress(ReferenceFailed):  # The next way may not need that run.
                found |= way(
                    {n: x for n, x in chosen.items() if n not in found}, by_elements, quick
                )
        return found

    def _by_selected_values(
        self, actual: Tensors, by_elements: _Differences, quick: bool
    ) -> _Differences:
        found, right = _Differences(), dict[int, Array]()
        for name, array in actual.items():
            if (index := self._choices.index_in(name)) is None:
                continue
            is_judged = by_elements[name].is_index or np.array_equal(
                array, self._bound.expected[name]
            )
            if each := by_elements[name] if is_judged else self._of_indices(name, array, quick):
                found[name] = each
                right |= {} if each.is_wrong or not array.size else {index: array}
        # Indices into a list that an unseen choice has ordered do not say what they select.
        right = {i: x for i, x in right.items() if self._choices.earlier_orders(i) <= right.keys()}
        after = set().union(*map(self._choices.follows_indices, right))
        if gathered := {n: x for n, x in actual.items() if n in after and n not in found}:
            found |= self._given_indices(right, gathered, quick)
        return found

    def _of_indices(self, name: str, actual: Array, quick: bool) -> Difference | None:
        """Judge an output of indices that differ. None for any other, or if a value is NaN."""
        index, expected = self._choices.index_in(name), self._bound.expected[name]
        if index is None or actual.shape != expected.shape or np.array_equal(actual, expected):
            return None
        node = self._graph.nodes[index]
        operand, operands = node.input[0], self._operand_bound(index)
        values = operands.expected[operand]
        if not is_float(values.dtype) or np.isnan(values).any():
            return None
        ranking, known = Ranking(node, values), self._choices.known
        is_narrowed = bool(rounding.operand_slack(node, 0, known, operands.precision))
        for bound in operands.ever_wider([operand], quick=quick):
            is_rounded = bound.has_moved(operand) | is_narrowed
            wrong = ranking.wrong(expected, actual, bound.allowance_so_far(operand), is_rounded)
            if not wrong.any():
                break
        self.wrong_masks[name] = wrong
        found = ranking.difference(name, expected, actual, wrong)
        return replace(found, relative_error=0.0) if self._choices.earlier_orders(index) else found

    def _operand_bound(self, index: int) -> ElementBound:
        """Give a bound for what a ranking node reads. Its expected values have the indices too."""
        if index not in self._operand_bounds:
            node, known = self._graph.nodes[index], self._choices.known
            declared = {
                name: helper.make_tensor_value_info(name, known[name].element, None)
                for name in (node.input[0], node.output[-1])
            }
            model = cut.prune(self._graph, list(declared), declared)
            self._operand_bounds[index] = self._bound.of(model, self._bound.inputs)
        return self._operand_bounds[index]

    def _given_indices(
        self, chosen: Mapping[int, Array], actual: Tensors, quick: bool
    ) -> _Differences:
        """Judge outputs against what the reference gathers with the target's own indices."""
        graph, pinned = self._graph, {}
        for index, array in chosen.items():
            name = graph.nodes[index].output[-1]
            shape = self._operand_bound(index).expected[name].shape
            pinned[name] = cast(array, np.int64).reshape(shape)
        model, feeds = edit.pin(cut.prune(graph, list(actual), graph.outputs), pinned)
        bound = self._bound.of(model, self._bound.inputs | feeds)
        found = bound.measure(actual, quick=quick)
        self.wrong_masks |= {name: bound.wrong_mask(name, actual[name]) for name in found}
        return found

    def _as_sets(self, actual: Tensors, _: _Differences, quick: bool) -> _Differences:
        found, kept = _Differences(), list(filter(self.needs_draws_of, actual))
        for group in (each.only(kept) for each in self.groups) if kept else ():
            if not group.layouts or not group.fits(self._bound.expected, actual):
                continue
            together = self._of_rows(group, actual, quick)
            if len(together) > 1 and _any_wrong(together):
                # One wrong output spoils whole rows, so see whether some are right by themselves.
                masks, apart = dict(self.wrong_masks), _Differences()
                for name in together:
                    apart |= self._of_rows(group.only([name]), actual, quick)
                if _any_wrong(apart):
                    together = apart
                else:
                    self.wrong_masks = masks
            found |= together
        return found

    def _by_alternatives(
        self, actual: Tensors, by_elements: _Differences, quick: bool
    ) -> _Differences:
        found = _Differences()
        for name in filter(self.needs_draws_of, self._choices.carried.intersection(actual)):
            before, expected = by_elements[name], self._bound.expected[name]
            if expected.dtype.kind in "iu" and before.unequal_elements and not before.is_wrong:
                alone = Group({name: Layout(expected.ndim, expected.ndim)})
                now = self._of_rows(alone, actual, quick).get(name, before)
                found[name] = now if now.is_wrong else replace(before, is_compared=now.is_compared)
        return found

    def _of_rows(self, group: Group, actual: Tensors, quick: bool) -> _Differences:
        expected, names = self._bound.expected, list(group.layouts)
        floor = group.table({name: self._bound.floor(name, expected[name]) for name in names})
        has_open_order = any(map(self._choices.has_open_order, names))
        for bound in self._bound.ever_wider(names, quick=quick):
            if bound.has_weakened_draws:  # They do not show which ties can flip.
                return {}
            draws = [group.table(each) for each in bound.kept_draws if group.fits(expected, each)]
            turnover = Turnover(group.table(expected), draws, floor, has_open_order=has_open_order)
            judged = turnover.judge(group.table(actual))
            if is_settled := not judged.wrong.any() and not judged.unknown:
                break
        allowances = group.arrays(turnover.allowance, expected)
        if judged.wrong.any():
            wrong = {n: self._wrong_rows(n, group, actual[n], judged, allowances[n]) for n in names}
            if _any_wrong(wrong):
                return wrong
        if any(actual[name].shape != expected[name].shape for name in names):
            is_settled &= is_few(judged.replaced, judged.wrong.size)
        found = _Differences()
        for name, array in group.arrays(judged.ordered, expected).items():
            self.wrong_masks[name] = np.zeros(actual[name].shape, bool)
            error = distance(expected[name], array)
            found[name] = replace(
                describe(
                    name, expected[name], array, error, np.maximum(allowances[name], error), 0
                ),
                actual_shape=actual[name].shape,
                is_compared=is_settled,
                moved_rows=judged.moved,
                replaced_rows=judged.replaced,
            )
        return found

    def _wrong_rows(
        self, name: str, group: Group, actual: Array, judged: Judged, allowance: Array
    ) -> Difference:
        """Describe an output by its elements, in the places of the wrong rows alone."""
        expected, layout = self._bound.expected[name], group.layouts[name]
        if expected.shape != actual.shape:
            self.wrong_masks.pop(name, None)
            return Difference(name, expected.shape, actual.shape, is_wrong=True)
        by_row = np.broadcast_to(judged.wrong[..., None], layout.sizes(expected.shape))
        error = np.where(layout.array(by_row, expected.shape), distance(expected, actual), 0)
        self.wrong_masks[name] = error > allowance
        return describe(name, expected, actual, error, allowance, 0)


def _any_wrong(differences: _Differences) -> bool:
    return any(each.is_wrong for each in differences.values())
