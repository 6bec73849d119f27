"""Replace a reproducer's names and values with neutral ones, as far as the fault survives.

The result is diagnosed anew, so its log and its report are made from the neutral model alone.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from trt_bisect.graph import edit, external, labels, walk
from trt_bisect.search.reduce.edit_oracle import SameFault, Shown
from trt_bisect.search.reduce.editor import in_runs
from trt_bisect.search.result import Neutral
from trt_bisect.search.subgraph.cutter import TestCase
from trt_bisect.tensors import Array, cast, is_float

# A short INT64 weight is a shape, axes or bounds: part of the graph's structure.
_LONGEST_SETTING = 8
_LARGEST_POWER = 1022


def neutralise(fault: SameFault, *, is_minimal: bool) -> Neutral | None:
    """None if the fault could not be confirmed on any neutral model."""
    start = fault.start
    model = _with_tensor_constants(labels.without_metadata(start.test_case.model))
    used = {*walk.STANDARD_DOMAINS, *(node.domain for node in walk.every_node(model))}
    for owner in (model, *model.functions):
        imports = [each for each in owner.opset_import if each.domain in used]
        del owner.opset_import[:]
        owner.opset_import.extend(imports)
    bare = TestCase(model, start.test_case.inputs, start.test_case.profiles)
    shown = fault.shown_by(bare, start.suspects)
    if shown is None:
        return None
    state = _State(fault, shown)
    names = labels.neutral_names(shown.test_case.model)
    in_runs(list(names.items()), state.rename, len(names))
    named = state.best
    originals = _values(named.test_case)
    for scaled in (False, True):
        left = [
            n
            for n in originals
            if n not in state.replaced and not _is_setting(named.test_case, n, originals[n])
        ]
        in_runs(left, partial(state.replace, scaled=scaled), len(left))
    for candidate in dict.fromkeys((state.best, named)):
        if found := fault.confirm(candidate, is_minimal=is_minimal):
            found.is_minimal = is_minimal
            assert found.test_case
            kept = list(_kept(found.test_case, names, originals, state.replaced))
            settings = candidate.problem.target.capabilities.settings or {}
            kept += (f"the plugin's file name '{each}'" for each in settings.get("plugins", ()))
            return Neutral(found, kept)
    return None


class _State:
    def __init__(self, fault: SameFault, start: Shown) -> None:
        self._fault, self.best = fault, start
        self.replaced: dict[str, bool] = {}
        """For each value that was replaced, whether its size was copied."""

    def rename(self, pairs: Sequence[tuple[str, str]]) -> bool:
        names, test_case = dict(pairs), self.best.test_case
        inputs = {names.get(name, name): array for name, array in test_case.inputs.items()}
        profiles = [{names.get(n, n): b for n, b in each.items()} for each in test_case.profiles]
        suspects = [names.get(name, name) for name in self.best.suspects]
        return self._offer(
            TestCase(labels.renamed(test_case.model, names), inputs, profiles), suspects
        )

    def replace(self, names: Sequence[str], scaled: bool) -> bool:
        test_case = self.best.test_case
        model, inputs = edit.copy(test_case.model), dict(test_case.inputs)
        rng = np.random.default_rng(len(self.replaced))
        for name, tensor in _tensors(model):
            if name in names:
                array = _random_like(external.to_array(tensor), rng, scaled)
                tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
        inputs |= {n: _random_like(x, rng, scaled) for n, x in inputs.items() if n in names}
        if accepted := self._offer(
            TestCase(model, inputs, test_case.profiles), list(self.best.suspects)
        ):
            self.replaced |= dict.fromkeys(names, scaled)
        return accepted

    def _offer(self, test_case: TestCase, suspects: Sequence[str]) -> bool:
        shown = self._fault.shown_by(test_case, suspects)
        self.best = shown or self.best
        return shown is not None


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
