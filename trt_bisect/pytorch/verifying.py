"""Check the export against PyTorch, before TensorRT is asked anything."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from trt_bisect.errors import BisectError
from trt_bisect.graph import Graph, walk
from trt_bisect.graph.index import RANDOM_OPS
from trt_bisect.graph.sources import is_within, module_of
from trt_bisect.judge import ErrorBound, Reference, ReferenceFailed
from trt_bisect.judge.difference import relative_gap
from trt_bisect.loading.case import Case
from trt_bisect.pytorch.calls import as_numpy, leaves, tiled, torch
from trt_bisect.pytorch.exporting import Exported
from trt_bisect.tensors import Array, Tensors, format_shape, widened

# A submodule's output is taken to be in the export if some tensor is this near, or much nearer
# than the model's outputs are.
_NEAR, _SHARE_OF_ERROR = 1e-2, 0.1
_EXAMPLE = "the example inputs"


class Verified(NamedTuple):
    is_same: bool
    text: str
    """A note or, for a difference, the end of the sentence that says so."""


class _Seen(NamedTuple):
    module: str
    reads: set[int]
    writes: dict[int, Array]
    """By the id of the tensor."""


def verify(exported: Exported, case: Case, reference: Reference) -> Verified:
    graph, agreed = case.graph, 0
    if any(walk.op(node) in RANDOM_OPS for node in walk.every_node(graph.model)):
        return Verified(True, "The export was not checked, since the module draws random numbers.")
    for words, tensors, is_given in _samples(exported, case):
        try:
            theirs = dict(zip(graph.outputs, _run(exported.flat, tensors), strict=True))
        except Exception as error:
            if is_given:
                raise BisectError(f"The module fails on {words}: {error!r}. Drop those.") from error
            continue  # The module was not made for such values or shapes.
        if not is_given and not all(np.isfinite(x).all() for x in theirs.values()):
            continue
        sample = {name: as_numpy(tensors[name]) for name in graph.inputs}
        try:
            found = ErrorBound(reference, graph.model, sample, "tf32").measure(theirs)
        except ReferenceFailed as error:
            if words == _EXAMPLE:
                return Verified(True, "The export was not checked, as the reference fails on it.")
            return Verified(False, f". On {words} it fails, and PyTorch does not: {error}")
        for each in (each for each in found.values() if each.is_wrong):
            what = f"'{each.tensor}' has a relative error of {each.relative_error:.2g}"
            if each.actual_shape != each.expected_shape:
                ours, right = map(format_shape, (each.expected_shape, each.actual_shape))
                what = f"'{each.tensor}' has the shape {ours}, not {right}"
            near = min(_NEAR, _SHARE_OF_ERROR * each.relative_error or _NEAR)
            values = reference.every_value(graph.model, sample)
            module = _first_module(exported, tensors, graph, values, near)
            where = f"first at the submodule '{module}'" if module else "in its own forward"
            return Verified(False, f", {where}. On {words}, {what}")
        agreed += 1
    return Verified(True, f"The export agrees with PyTorch. Sets of inputs tried: {agreed}.")


def _samples(exported: Exported, case: Case) -> Iterator[tuple[str, dict[str, Any], bool]]:
    """An export can fix a branch or a size, so that only other inputs show it to be wrong."""
    for number, tensors in enumerate(exported.tensors):
        yield f"inputs[{number}]" if number else _EXAMPLE, tensors, True
    first = exported.tensors[0]
    if any(x.is_floating_point() for x in first.values()):
        for words, factor in (("negated", -1), ("times 8", 8), ("times 1/8", 1 / 8)):
            changed = {n: x * factor if x.is_floating_point() else x for n, x in first.items()}
            yield f"{_EXAMPLE} {words}", changed, False
    for profile in case.profiles:
        for end, words in ((0, "min"), (2, "max")):
            shapes = {n: x[end] for n, x in profile.items() if x[end] != tuple(first[n].shape)}
            if shapes:
                resized = {name: tiled(first[name], shape) for name, shape in shapes.items()}
                yield f"inputs at the profile's {words}", first | resized, False


def _run(flat: Any, tensors: Mapping[str, Any]) -> list[Array]:
    with torch().no_grad(), torch().random.fork_rng(devices=[]):
        outputs = flat(*(each.clone() for each in tensors.values()))
    return [widened({"": as_numpy(each)})[""] for each in outputs]


def _first_module(
    exported: Exported, tensors: Mapping[str, Any], graph: Graph, values: Tensors, near: float
) -> str:
    """The first to end with an output that is nowhere in the export."""
    by_size: dict[int, list[Array]] = {}
    for array in values.values():
        by_size.setdefault(array.size, []).append(array.ravel())

    def differs(seen: _Seen) -> bool:
        return not all(
            any(relative_gap(x.ravel(), other) <= near for other in by_size.get(x.size, ()))
            for x in seen.writes.values()
        )

    exported_modules = set(map(module_of, graph.nodes))
    calls = _calls(exported, tensors)
    for number, seen in enumerate(calls):
        # One that has no nodes is on a branch that the export left out, so its caller is at fault.
        if any(is_within(x, seen.module) for x in exported_modules) and differs(seen):
            # An exporter may merge it with the next, as a convolution with its BatchNorm.
            readers = [each for each in calls[number + 1 :] if each.reads & seen.writes.keys()]
            holders = [x for x in calls[number + 1 :] if is_within(seen.module, x.module)]
            if all(map(differs, [*readers[:1], *holders[:1]])):
                return seen.module
    return ""


def _calls(exported: Exported, tensors: Mapping[str, Any]) -> list[_Seen]:
    """Of each submodule, in the order in which they end."""
    calls: list[_Seen] = []
    held: list[Any] = []  # So that no id is used twice.

    def hook_for(name: str) -> Any:
        def hook(_: Any, arguments: Any, result: Any) -> None:
            reads, writes = ([x for _, x in leaves(each, "")] for each in (arguments, result))
            held.extend([*reads, *writes])
            arrays = {id(x): widened({"": as_numpy(x)})[""] for x in writes[:1]}
            calls.append(_Seen(name, set(map(id, reads)), arrays))

        return hook

    with contextlib.ExitStack() as hooks:
        for name, module in exported.module.named_modules():
            if name and not isinstance(module, torch().jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(hook_for(name)))
        _run(exported.flat, tensors)
    return calls
