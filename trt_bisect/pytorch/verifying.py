"""Check the export against PyTorch, before TensorRT is asked anything."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from trt_bisect.errors import BisectError
from trt_bisect.graph import Graph, walk
from trt_bisect.graph.dimensions import names_of
from trt_bisect.graph.profiles import with_size
from trt_bisect.judge import Difference, ErrorBound, Reference, ReferenceFailed, explain
from trt_bisect.judge.causes.undefined import random_source
from trt_bisect.judge.reference import plain
from trt_bisect.loading.case import Case
from trt_bisect.loading.shape_grid import Space, few_points
from trt_bisect.pytorch.calls import as_numpy, run, tiled, torch
from trt_bisect.pytorch.exporting import Exported
from trt_bisect.pytorch.submodules import Trace, first_to_differ
from trt_bisect.tensors import Profile, Tensors, first_shapes, format_shape

# A submodule's output is taken to be in the export if some tensor is this near, or much nearer
# than the model's outputs are.
_NEAR, _SHARE_OF_ERROR = 1e-2, 0.1
# The two sides have other algorithms, which the error bound for FP32 does not model.
_LEAST_ERROR = 1e-4


class Verified(NamedTuple):
    is_same: bool
    text: str
    """A note or, for a difference, the end of the sentence that says so."""


class _Sample(NamedTuple):
    words: str
    tensors: Mapping[str, Any]
    is_given: bool = False
    is_decisive: bool = True
    """False for values of ours, which the module may not be made for."""
    may_be_refused: bool = False
    """Whether it lies between the ends of the profile, where a module may need rounder sizes."""


def verify(exported: Exported, case: Case, reference: Reference) -> Verified:
    graph, agreed, remarks = case.graph, 0, list[str]()
    if random_source(graph, graph.outputs):
        return Verified(True, "The export was not checked, since the module draws random numbers.")
    for number, sample in enumerate(_samples(exported, case)):
        words, tensors = sample.words, sample.tensors
        try:
            theirs = dict(zip(graph.outputs, run(exported.flat, tensors), strict=True))
        except Exception as error:
            if sample.is_given:
                raise BisectError(f"The module fails on {words}: {error!r}. Drop those.") from error
            if not sample.may_be_refused and _shapes(tensors) != _shapes(exported.tensors[0]):
                remarks.append(f"PyTorch itself fails on {words}, so check the profile.")
            continue
        if not sample.is_given and not all(np.isfinite(x).all() for x in theirs.values()):
            continue
        try:
            wrong, excuse = _difference(graph, _feed(graph, tensors), theirs, exported, reference)
        except ReferenceFailed as error:
            if not number:
                return Verified(True, "The export was not checked, as the reference fails on it.")
            if sample.is_decisive:
                return Verified(
                    False, f". On {words} it fails, and PyTorch does not: {plain(str(error))}"
                )
            remarks.append(f"On {words} it fails, and PyTorch does not: {plain(str(error))}")
            continue
        if wrong is None:
            agreed += 1
            if not _keeps_ties(graph, tensors):
                remarks.append(
                    f"PyTorch takes {words}, but the exporter has made two axes equal, so the "
                    "engine is tested only where they are. To free them, export with an example "
                    "in which they differ."
                )
        elif excuse or not sample.is_decisive:
            reason = excuse or "That matters only if you feed such inputs."
            remarks.append(f"On {words}, {_described(wrong)}. {reason}")
        else:
            where = _where(exported, tensors, graph, reference, wrong, has_control=number > 0)
            return Verified(False, f"{where}. On {words}, {_described(wrong)}")
    if remarks:
        return Verified(True, f"The export was compared with PyTorch. {remarks[0]}")
    return Verified(True, f"The export agrees with PyTorch. Sets of inputs tried: {agreed}.")


def _samples(exported: Exported, case: Case) -> Iterator[_Sample]:
    """An export can fix a branch or a size, so that only other inputs show it to be wrong."""
    for number, tensors in enumerate(exported.tensors):
        yield _Sample(f"inputs[{number}]" if number else "the example inputs", tensors, True)
    first = exported.tensors[0]
    for profile in case.profiles:
        for end, words in ((0, "min"), (2, "max")):
            shapes = {n: x[end] for n, x in profile.items() if x[end] != tuple(first[n].shape)}
            if shapes:
                resized = {name: tiled(first[name], shape) for name, shape in shapes.items()}
                yield _Sample(f"inputs at the profile's {words}", first | resized)
    for point in case.shapes if case.shapes is not None else _between(case):
        if shapes := {n: x[1] for n, x in point.items() if x[1] != tuple(first[n].shape)}:
            resized = {name: tiled(first[name], shape) for name, shape in shapes.items()}
            words = f"inputs of the shapes {first_shapes(shapes)}"
            yield _Sample(words, first | resized, may_be_refused=True)
    if data := {n: x for n, x in first.items() if x.is_floating_point() and "mask" not in n}:
        for words, factor in (("negated", -1), ("times 8", 8), ("times 1/8", 1 / 8)):
            changed = first | {name: x * factor for name, x in data.items()}
            yield _Sample(f"the example inputs {words}", changed, False, exported.has_fixed_values)


def _between(case: Case) -> Iterator[Profile]:
    """Yield the other shapes at which the engine is tested, and some with tied axes set apart.

    The exporter gives two axes one name if the module has compared them and found them equal.
    """
    for profile in case.profiles:
        space = Space(case.graph, profile, ties_sums=True)
        inner = (x for x in few_points(space) if x not in (space.corner(0), space.corner(2)))
        yield from filter(None, map(space.at, inner))
        for name, (low, usual, high) in profile.items():
            axes = names_of(case.graph.inputs[name])
            for axis in (n for n, x in enumerate(axes) if x and x in axes[:n]):
                size = high[axis] if high[axis] != usual[axis] else low[axis]
                yield profile | {name: (low, with_size(usual, axis, size), high)}


def _keeps_ties(graph: Graph, tensors: Mapping[str, Any]) -> bool:
    """Say whether the axes of an input that share a name have one size."""
    for name, value in graph.inputs.items():
        sizes = {x for x in zip(names_of(value), tensors[name].shape, strict=False) if x[0]}
        if len(sizes) > len(dict(sizes)):
            return False
    return True


def _shapes(tensors: Mapping[str, Any]) -> list[Any]:
    return [each.shape for each in tensors.values()]


def _feed(graph: Graph, tensors: Mapping[str, Any]) -> Tensors:
    return {name: as_numpy(tensors[name]) for name in graph.inputs}


def _difference(
    graph: Graph, feed: Tensors, theirs: Tensors, exported: Exported, reference: Reference
) -> tuple[Difference | None, str | None]:
    """The first wrong output, and why that is no fault of the export, if so."""
    is_exact = torch().get_float32_matmul_precision() == "highest" and not any(
        x.is_cuda for x in (*exported.module.parameters(), *exported.tensors[0].values())
    )
    bound = ErrorBound(reference, graph.model, feed, "fp32" if is_exact else "tf32")
    found = bound.measure(theirs).values()
    wrong = [x for x in found if x.is_wrong and not _is_slight(x)]
    if not wrong:
        uncompared = next((x for x in found if not x.is_compared), None)
        return uncompared, "A near tie can change its shape." if uncompared else None
    if (cause := explain(bound, theirs)) and cause.verdict == "undefined":
        return wrong[0], f"'{cause.node}' has no one right result there."
    if cause and cause.verdict == "overflow":
        return wrong[0], f"'{cause.node}' overflows in PyTorch itself."
    tied = set(_tied_indices(graph, feed, reference))
    readers = graph.descendants(n for name in tied for n in graph.consumers.get(name, ()))
    tied.update(name for index in readers for name in graph.writes[index])
    if others := [x for x in wrong if x.tensor not in tied]:
        return others[0], None
    return wrong[0], "It depends on the order of equal values in a sort, which PyTorch leaves open."


def _is_slight(found: Difference) -> bool:
    """The relative error says nothing of another shape, or of a NaN or inf on one side."""
    is_measured = found.actual_shape == found.expected_shape and math.isfinite(found.largest_error)
    return is_measured and not found.is_discrete and found.relative_error <= _LEAST_ERROR


def _tied_indices(graph: Graph, feed: Tensors, reference: Reference) -> Iterator[str]:
    sorts = [node for node in graph.nodes if walk.op(node) == "TopK"]
    names = [name for node in sorts for name in (node.input[0], node.output[0])]
    values = reference.every_value(graph.model, feed, names) if sorts else {}
    for node in sorts:
        if node.input[0] in values:
            axis = walk.attribute(node, "axis", -1)
            order = np.sort(values[node.input[0]], axis)
            order = np.flip(order, axis) if walk.attribute(node, "largest", 1) else order
            taken = np.moveaxis(order, axis, 0)[: values[node.output[0]].shape[axis] + 1]
            if (taken[1:] == taken[:-1]).any():
                yield node.output[1]


def _described(wrong: Difference) -> str:
    if not wrong.is_compared:
        return f"'{wrong.tensor}' could not be compared"
    if wrong.actual_shape != wrong.expected_shape:
        ours, right = map(format_shape, (wrong.expected_shape, wrong.actual_shape))
        return f"'{wrong.tensor}' has the shape {ours}, not {right}"
    if not math.isfinite(wrong.largest_error):
        return f"'{wrong.tensor}' has NaN or inf on one side only"
    return f"'{wrong.tensor}' has a relative error of {wrong.relative_error:.2g}"


def _where(
    exported: Exported,
    tensors: Mapping[str, Any],
    graph: Graph,
    reference: Reference,
    wrong: Difference,
    *,
    has_control: bool,
) -> str:
    def traced(given: Mapping[str, Any]) -> Trace:
        values = reference.every_value(graph.model, _feed(graph, given))
        return Trace(exported, given, graph, values)

    near = min(_NEAR, _SHARE_OF_ERROR * wrong.relative_error or _NEAR)
    right = traced(exported.tensors[0]) if has_control else None
    if module := first_to_differ(traced(tensors), right, near):
        return f", first at the submodule '{module}'"
    return ". No submodule was seen to differ by itself, so look at its own forward"
