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
from trt_bisect.search.minimise import Minimiser
from trt_bisect.search.reduce.edit_oracle import EditOracle
from trt_bisect.search.subgraph import TestCase
from trt_bisect.tensors import Array

# An input's name, or a position in `stored.values`: sibling bodies and functions may share names.
_Key: TypeAlias = str | int

# A short INT64 weight is a shape, axes or bounds: part of the graph's structure.
_LONGEST_SETTING = 8


def neutralise(oracle: EditOracle) -> tuple[Fault, list[str]] | None:
    """Give the neutral fault, and what is original all the same. None unless confirmed."""
    start, is_minimal = oracle.start.test_case, oracle.origin.is_minimal
    model = labels.without_unused_opsets(labels.without_metadata(start.model))
    if not (bare := _shown(oracle, replace(start, model=model), oracle.start.suspects)):
        return None
    edits, names = _Edits(oracle, bare), labels.neutral_names(bare.test_case.model)
    edits.rename(names)
    named = edits.best
    secret = [key for key, _, x in _values(named.test_case) if not _is_setting(key, x)]
    for scaled in (False, True):
        edits.replace([key for key in secret if key not in edits.replaced], scaled=scaled)
    for candidate in dict.fromkeys((edits.best, named)):
        if found := oracle.confirm(candidate, is_minimal=is_minimal):
            kept = list(_kept(found.test_case, names, _values_kept(found, named, edits.drawn)))
            settings = found.oracle.session.target.capabilities.settings or {}
            kept += (f"the plugin's file name '{each}'" for each in settings.get("plugins", ()))
            return replace(found, origin=None, is_minimal=is_minimal), kept
    return None


class _Edits:
    """Replaces as many names and values as the fault can do without."""

    def __init__(self, oracle: EditOracle, start: Fault) -> None:
        self._oracle, self.best, self._schedule = oracle, start, start.oracle.session.schedule
        self.replaced: set[_Key] = set()
        self.drawn: dict[bytes, bool] = {}
        """For the digest of each array that was put in, whether its size was copied."""

    def rename(self, names: Mapping[str, str]) -> None:
        def keep(fault: Fault) -> None:
            self.best = fault

        Minimiser(self._schedule, self._renamed).in_runs(list(names.items()), keep, len(names))

    def replace(self, keys: Sequence[_Key], *, scaled: bool) -> None:
        def keep(found: tuple[Fault, Sequence[_Key]]) -> None:
            self.best, taken = found
            self.replaced.update(taken)
            new = (x for key, _, x in _values(self.best.test_case) if key in taken)
            self.drawn |= dict.fromkeys(map(_digest, new), scaled)

        Minimiser(self._schedule, partial(self._randomised, scaled)).in_runs(keys, keep, len(keys))

    def _renamed(self, pairs: Sequence[tuple[str, str]]) -> Fault | None:
        old, names = self.best.test_case, dict(pairs)
        inputs = {names.get(name, name): array for name, array in old.inputs.items()}
        profiles = [{names.get(n, n): b for n, b in each.items()} for each in old.profiles]
        suspects = frozenset(names.get(name, name) for name in self.best.suspects)
        return self._holding(TestCase(labels.renamed(old.model, names), inputs, profiles), suspects)

    def _randomised(
        self, scaled: bool, keys: Sequence[_Key]
    ) -> tuple[Fault, Sequence[_Key]] | None:
        old, rng = self.best.test_case, np.random.default_rng(len(self.replaced))
        model = stored.randomised(old.model, keys, rng, scaled)
        new = {n: stored.random_like(x, rng, scaled) for n, x in old.inputs.items() if n in keys}
        fault = self._holding(TestCase(model, old.inputs | new, old.profiles), self.best.suspects)
        return (fault, keys) if fault else None

    def _holding(self, test_case: TestCase, suspects: frozenset[str]) -> Fault | None:
        fault = _shown(self._oracle, test_case, suspects)
        return fault if fault and self._oracle.passes_controls(fault) else None


def _shown(oracle: EditOracle, test_case: TestCase, suspects: frozenset[str]) -> Fault | None:
    candidate = oracle.for_candidate(test_case, suspects)
    return oracle.with_same_cause(candidate, suspects) if candidate else None


def _values(test_case: TestCase) -> list[tuple[_Key, str, Array]]:
    """List the key, name and values of each array in the model and its inputs that is not empty."""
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
