"""Replace a reproducer's names and values with neutral ones, as far as the fault survives.

The result is confirmed anew, so its log and its report are made from the neutral model alone.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from trt_bisect.graph import labels, stored, walk
from trt_bisect.search.fault import Fault
from trt_bisect.search.reduce.edit_oracle import Candidate, EditOracle
from trt_bisect.search.reduce.reducer import Reducer
from trt_bisect.search.reduce.runs import in_runs
from trt_bisect.search.subgraph import TestCase
from trt_bisect.tensors import Array

# An input's name, or a position in `stored.values`: sibling bodies and functions may share names.
_Key: TypeAlias = str | int

# A short INT64 weight is a shape, axes or bounds: part of the graph's structure.
_LONGEST_SETTING = 8


def neutralise(oracle: EditOracle) -> tuple[Fault, list[str]] | None:
    """The neutral fault, and what is original all the same. None if none could be confirmed."""
    start, is_minimal = oracle.start.test_case, oracle.origin.is_minimal
    model = labels.without_unused_opsets(labels.without_metadata(start.model))
    (bare,) = oracle.in_turn([Candidate(replace(start, model=model), oracle.start.suspects)])
    if bare is None:
        return None
    edits, names = _Edits(oracle, Reducer(bare)), labels.neutral_names(bare.test_case.model)
    in_runs(list(names.items()), edits.rename, len(names))
    named = edits.reducer.best
    secret = [key for key, _, x in _values(named.test_case) if not _is_setting(key, x)]
    for scaled in (False, True):
        left = [key for key in secret if key not in edits.replaced]
        in_runs(left, partial(edits.replace, scaled=scaled), len(left))
    for candidate in dict.fromkeys((edits.reducer.best, named)):
        if found := oracle.confirm(candidate, is_minimal=is_minimal):
            kept = list(_kept(found.test_case, names, _values_kept(found, named, edits.drawn)))
            settings = found.oracle.session.target.capabilities.settings or {}
            kept += (f"the plugin's file name '{each}'" for each in settings.get("plugins", ()))
            return replace(found, origin=None, is_minimal=is_minimal), kept
    return None


class _Edits:
    def __init__(self, oracle: EditOracle, reducer: Reducer) -> None:
        self._oracle, self.reducer = oracle, reducer
        self.replaced: set[_Key] = set()
        self.drawn: dict[bytes, bool] = {}
        """For the digest of each array that was put in, whether its size was copied."""

    def rename(self, runs: Iterable[Sequence[tuple[str, str]]]) -> int | None:
        return self._first(self._renamed(dict(pairs)) for pairs in runs)

    def replace(self, runs: Iterable[Sequence[_Key]], scaled: bool) -> int | None:
        runs = list(runs)
        if (taken := self._first(self._randomised(keys, scaled) for keys in runs)) is not None:
            self.replaced.update(runs[taken])
            new = (x for key, _, x in _values(self.reducer.best.test_case) if key in runs[taken])
            self.drawn |= dict.fromkeys(map(_digest, new), scaled)
        return taken

    def _renamed(self, names: dict[str, str]) -> Candidate:
        old = self.reducer.best.test_case
        inputs = {names.get(name, name): array for name, array in old.inputs.items()}
        profiles = [{names.get(n, n): b for n, b in each.items()} for each in old.profiles]
        suspects = frozenset(names.get(name, name) for name in self.reducer.best.suspects)
        return Candidate(TestCase(labels.renamed(old.model, names), inputs, profiles), suspects)

    def _randomised(self, keys: Sequence[_Key], scaled: bool) -> Candidate:
        old, rng = self.reducer.best.test_case, np.random.default_rng(len(self.replaced))
        model = stored.randomised(old.model, keys, rng, scaled)
        new = {n: stored.random_like(x, rng, scaled) for n, x in old.inputs.items() if n in keys}
        suspects = self.reducer.best.suspects
        return Candidate(TestCase(model, old.inputs | new, old.profiles), suspects)

    def _first(self, candidates: Iterable[Candidate]) -> int | None:
        for position, fault in enumerate(self._oracle.in_turn(candidates)):
            if fault and self._oracle.passes_controls(fault):
                self.reducer.keep(fault)
                return position
        return None


def _values(test_case: TestCase) -> list[tuple[_Key, str, Array]]:
    """The key, name and values of each array in the model and its inputs that is not empty."""
    found: list[tuple[_Key, str, Array]] = [
        (position, each.name, each.read())
        for position, each in enumerate(stored.values(test_case.model))
    ]
    found += ((name, name, array) for name, array in test_case.inputs.items())
    return [each for each in found if each[2].size]


def _is_setting(key: _Key, array: Array) -> bool:
    is_short = array.ndim <= 1 and array.size <= _LONGEST_SETTING
    return is_short and array.dtype == np.int64 and isinstance(key, int)


def _digest(array: Array) -> bytes:
    content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return hashlib.blake2b(content).digest()


def _values_kept(found: Fault, before: Fault, drawn: Mapping[bytes, bool]) -> Iterator[str]:
    """List each array that will be saved, unless its bytes were drawn and are not the user's."""
    originals = {_digest(array) for _, _, array in _values(before.test_case)}
    for _, name, array in _values(found.test_case):
        if (digest := _digest(array)) in originals or digest not in drawn:
            yield f"the values of '{name}'"
        elif drawn[digest]:
            yield f"the sign and rough size of the values of '{name}'"
    ours, theirs = found.cutter.values, before.cutter.values
    for name in (value.name for value in found.test_case.model.graph.output):
        is_known = name in ours and name in theirs and ours[name].size
        if is_known and _digest(ours[name]) == _digest(theirs[name]):
            yield f"the expected values of '{name}'"


def _kept(test_case: TestCase, names: Mapping[str, str], values: Iterable[str]) -> Iterator[str]:
    yield "the graph's structure: its ops, their attributes, types and shapes"
    yield from (f"the name '{n}'" for n in labels.neutral_names(test_case.model) if n in names)
    yield from dict.fromkeys(values)
    for function in test_case.model.functions:
        given = (*function.attribute, *(each.name for each in function.attribute_proto))
        yield from (f"the attribute name '{name}'" for name in given)
    local = {(each.domain, each.name) for each in test_case.model.functions}
    others = (x for x in walk.every_node(test_case.model) if x.domain not in walk.STANDARD_DOMAINS)
    custom = {walk.op(node) for node in others if (node.domain, node.op_type) not in local}
    yield from (f"the custom op '{op}', with its attributes" for op in sorted(custom))
