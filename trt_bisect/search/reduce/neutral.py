"""Replace a reproducer's names and values with neutral ones, as far as the fault survives.

The result is confirmed anew, so its log and its report are made from the neutral model alone.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from trt_bisect.graph import labels, stored, walk
from trt_bisect.search.fault import Fault
from trt_bisect.search.reduce.edit_oracle import Candidate, EditOracle
from trt_bisect.search.reduce.reducer import Reducer
from trt_bisect.search.reduce.runs import in_runs
from trt_bisect.search.subgraph import TestCase
from trt_bisect.tensors import Array

# A short INT64 weight is a shape, axes or bounds: part of the graph's structure.
_LONGEST_SETTING = 8


def neutralise(oracle: EditOracle) -> tuple[Fault, list[str]] | None:
    """The neutral fault, and what is original all the same. None if none could be confirmed."""
    start, is_minimal = oracle.start.test_case, oracle.origin.is_minimal
    model = labels.without_unused_opsets(labels.without_metadata(start.model))
    model = stored.with_tensor_constants(model)
    (bare,) = oracle.in_turn([Candidate(replace(start, model=model), oracle.start.suspects)])
    if bare is None:
        return None
    edits, names = _Edits(oracle, Reducer(bare)), labels.neutral_names(bare.test_case.model)
    in_runs(list(names.items()), edits.rename, len(names))
    named = edits.reducer.best
    originals = _values(named.test_case)
    secret = [n for n, x in originals.items() if not _is_setting(named.test_case, n, x)]
    for scaled in (False, True):
        left = [name for name in secret if name not in edits.replaced]
        in_runs(left, partial(edits.replace, scaled=scaled), len(left))
    for candidate in dict.fromkeys((edits.reducer.best, named)):
        if found := oracle.confirm(candidate, is_minimal=is_minimal):
            kept = list(_kept(found.test_case, names, originals, edits.replaced))
            settings = found.oracle.session.target.capabilities.settings or {}
            kept += (f"the plugin's file name '{each}'" for each in settings.get("plugins", ()))
            return replace(found, origin=None, is_minimal=is_minimal), kept
    return None


class _Edits:
    def __init__(self, oracle: EditOracle, reducer: Reducer) -> None:
        self._oracle, self.reducer = oracle, reducer
        self.replaced: dict[str, bool] = {}
        """For each value that was replaced, whether its size was copied."""

    def rename(self, runs: Iterable[Sequence[tuple[str, str]]]) -> int | None:
        return self._first(self._renamed(dict(pairs)) for pairs in runs)

    def replace(self, runs: Iterable[Sequence[str]], scaled: bool) -> int | None:
        runs = list(runs)
        if (taken := self._first(self._randomised(names, scaled) for names in runs)) is not None:
            self.replaced |= dict.fromkeys(runs[taken], scaled)
        return taken

    def _renamed(self, names: dict[str, str]) -> Candidate:
        old = self.reducer.best.test_case
        inputs = {names.get(name, name): array for name, array in old.inputs.items()}
        profiles = [{names.get(n, n): b for n, b in each.items()} for each in old.profiles]
        suspects = frozenset(names.get(name, name) for name in self.reducer.best.suspects)
        return Candidate(TestCase(labels.renamed(old.model, names), inputs, profiles), suspects)

    def _randomised(self, names: Sequence[str], scaled: bool) -> Candidate:
        old, rng = self.reducer.best.test_case, np.random.default_rng(len(self.replaced))
        model = stored.randomised(old.model, names, rng, scaled)
        new = {n: stored.random_like(x, rng, scaled) for n, x in old.inputs.items() if n in names}
        suspects = self.reducer.best.suspects
        return Candidate(TestCase(model, old.inputs | new, old.profiles), suspects)

    def _first(self, candidates: Iterable[Candidate]) -> int | None:
        for position, fault in enumerate(self._oracle.in_turn(candidates)):
            if fault:
                self.reducer.keep(fault)
                return position
        return None


def _values(test_case: TestCase) -> dict[str, Array]:
    every = stored.values(test_case.model) | test_case.inputs
    return {name: array for name, array in every.items() if array.size}


def _is_setting(test_case: TestCase, name: str, array: Array) -> bool:
    is_short = array.ndim <= 1 and array.size <= _LONGEST_SETTING
    return is_short and array.dtype == np.int64 and name not in test_case.inputs


def _kept(
    test_case: TestCase,
    names: Mapping[str, str],
    originals: Mapping[str, Array],
    scaled: Mapping[str, bool],
) -> Iterator[str]:
    yield "the graph's structure: its ops, their attributes, types and shapes"
    yield from (f"the name '{n}'" for n in labels.neutral_names(test_case.model) if n in names)
    for name, array in _values(test_case).items():
        before = originals.get(name)
        if before is None or before.tobytes() == array.tobytes() or name not in scaled:
            yield f"the values of '{name}'"
        elif scaled[name]:
            yield f"the sign and rough size of the values of '{name}'"
    for function in test_case.model.functions:
        given = (*function.attribute, *(each.name for each in function.attribute_proto))
        yield from (f"the attribute name '{name}'" for name in given)
    local = {(each.domain, each.name) for each in test_case.model.functions}
    others = (x for x in walk.every_node(test_case.model) if x.domain not in walk.STANDARD_DOMAINS)
    custom = {walk.op(node) for node in others if (node.domain, node.op_type) not in local}
    yield from (f"the custom op '{op}', with its attributes" for op in sorted(custom))
