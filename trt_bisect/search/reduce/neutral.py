"""Replace a reproducer's names and values with neutral ones, as far as the fault survives.

The result is confirmed anew, so its log and its report are made from the neutral model alone.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from trt_bisect.graph import edit, external, labels, walk
from trt_bisect.search.fault import Fault
from trt_bisect.search.reduce.edit_oracle import Candidate, EditOracle
from trt_bisect.search.reduce.reducer import Reducer
from trt_bisect.search.reduce.runs import in_runs
from trt_bisect.search.subgraph import TestCase
from trt_bisect.tensors import Array, cast, is_float

# A short INT64 weight is a shape, axes or bounds: part of the graph's structure.
_LONGEST_SETTING = 8
_LARGEST_POWER = 1022


def neutralise(oracle: EditOracle) -> tuple[Fault, list[str]] | None:
    """The neutral fault, and what is original all the same. None if none could be confirmed."""
    start, is_minimal = oracle.start.test_case, oracle.origin.is_minimal
    model = _with_tensor_constants(labels.without_metadata(start.model))
    used = {*walk.STANDARD_DOMAINS, *(node.domain for node in walk.every_node(model))}
    for owner in (model, *model.functions):
        imports = [each for each in owner.opset_import if each.domain in used]
        del owner.opset_import[:]
        owner.opset_import.extend(imports)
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
        model = edit.copy(old.model)
        for name, tensor in _tensors(model):
            if name in names:
                array = _random_like(external.to_array(tensor), rng, scaled)
                tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
        new = {n: _random_like(x, rng, scaled) for n, x in old.inputs.items() if n in names}
        return Candidate(
            TestCase(model, old.inputs | new, old.profiles), self.reducer.best.suspects
        )

    def _first(self, candidates: Iterable[Candidate]) -> int | None:
        for position, fault in enumerate(self._oracle.in_turn(candidates)):
            if fault:
                self.reducer.keep(fault)
                return position
        return None


def _with_tensor_constants(model: ModelProto) -> ModelProto:
    """Constant has several forms. As tensors, their values are replaced like any weight."""
    forms = {"value_float": np.float32, "value_int": np.int64, "value_string": object}
    for node in walk.every_node(model):
        for each in node.attribute if walk.op(node) == "Constant" else ():
            if (dtype := forms.get(each.name.removesuffix("s"))) and not each.ref_attr_name:
                array = np.array(helper.get_attribute_value(each), dtype)
                each.CopyFrom(helper.make_attribute("value", numpy_helper.from_array(array)))
    return model


def _tensors(model: ModelProto) -> Iterator[tuple[str, TensorProto]]:
    """Every stored value. One in an attribute goes by its node's result or its function."""
    for graph in walk.every_graph(model):
        yield from ((weight.name, weight) for weight in graph.initializer)
        yield from ((each.values.name, each.values) for each in graph.sparse_initializer)
    owners = [(node.output[0], node.attribute) for node in walk.every_node(model)]
    owners += [(function.name, function.attribute_proto) for function in model.functions]
    for name, attributes in owners:
        for each in attributes:
            held = [*each.tensors, each.t, each.sparse_tensor.values]
            yield from ((name, tensor) for tensor in held if tensor.data_type)


def _values(test_case: TestCase) -> dict[str, Array]:
    stored = {name: external.to_array(tensor) for name, tensor in _tensors(test_case.model)}
    return {name: array for name, array in (stored | test_case.inputs).items() if array.size}


def _is_setting(test_case: TestCase, name: str, array: Array) -> bool:
    return (
        name not in test_case.inputs
        and array.dtype == np.int64
        and array.ndim <= 1
        and array.size <= _LONGEST_SETTING
    )


def _random_like(array: Array, rng: np.random.Generator, scaled: bool) -> Array:
    """With `scaled`, up to the next power of two above its values, and with their signs' range."""
    if array.dtype.kind in "OSU":
        return np.full(array.shape, "text", object)
    low, high = (-1.0, 1.0) if is_float(array.dtype) else (0.0, 2.0)
    if scaled:
        values = np.nan_to_num(cast(array, np.float64), posinf=0.0, neginf=0.0)
        size = 2.0 ** min(math.ceil(math.log2(np.abs(values).max(initial=0) or 1)), _LARGEST_POWER)
        low = -size if values.min(initial=0) < 0 else size / 2 if values.all() else 0.0
        high = size if values.max(initial=0) > 0 or low == 0 else -size / 2
    drawn = np.asarray(rng.uniform(low, high, array.shape))
    return cast(drawn if is_float(array.dtype) else np.asarray(np.floor(drawn)), array.dtype)


def _kept(
    test_case: TestCase,
    names: Mapping[str, str],
    originals: Mapping[str, Array],
    scaled: Mapping[str, bool],
) -> Iterator[str]:
    yield "the graph's structure: its ops, their attributes, types and shapes"
    yield from (
        f"the name '{name}'" for name in labels.neutral_names(test_case.model) if name in names
    )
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
    custom = {
        walk.op(node)
        for node in walk.every_node(test_case.model)
        if node.domain not in walk.STANDARD_DOMAINS and (node.domain, node.op_type) not in local
    }
    yield from (f"the custom op '{op}', with its attributes" for op in sorted(custom))
