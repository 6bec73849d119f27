"""Imitate the usual mistakes in code that feeds an engine."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from trt_bisect.judge.user_errors.calls import Calls
from trt_bisect.judge.user_errors.copying import Change, Miscopy, miscopies
from trt_bisect.judge.user_errors.images import image_mistakes, in_memory_order
from trt_bisect.judge.user_errors.misreading import (
    BUFFER_TYPES,
    BY_NAME,
    axis_orders,
    channel_orders,
    named,
)
from trt_bisect.tensors import Array, DType, Tensors, cast, is_float

_MOST_SWAPS = 30
# A decoder has dozens of inputs, and one loop copies them all.
_MOST_ALONE = 6
_COPY_IN = "Check the copy to the GPU, and the address that you bind."


@dataclass(frozen=True)
class Misfeed:
    """Says what the engine would have been given in place of the right inputs."""

    hints: tuple[str, ...]
    changed: Callable[[], Tensors]


def misfeeds(inputs: Tensors, calls: Calls, batch: int, right_items: int) -> list[Misfeed]:
    """List the single mistakes and, for images, their combinations.

    Of two mistakes with one effect, the one that comes first is the more specific. `right_items`
    is how many results are right at the start of the batch.
    """
    numeric = {name: x for name, x in inputs.items() if x.dtype.kind != "O" and x.size}
    found = [*_of_other_calls(inputs, calls), *_shared_buffer_mistakes(numeric)]
    if len(numeric) > 1:
        hint = f"The inputs reached the engine as zeros. {_COPY_IN}"
        found.append(Misfeed((hint,), partial(_changed, numeric, np.zeros_like)))
    for name, array in numeric.items():
        for kind in (_lost_values, image_mistakes, _buffer_mistakes):
            for hints, change in kind(name, array):
                found.append(Misfeed(hints, partial(_changed, {name: array}, change)))
    return [*found, *_misbound(inputs), *_miscopied(numeric, calls, batch, right_items)]


def _changed(inputs: Tensors, change: Change) -> Tensors:
    with np.errstate(all="ignore"):
        return {n: np.asarray(cast(change(x), x.dtype), order="C") for n, x in inputs.items()}


def _of_other_calls(inputs: Tensors, calls: Calls) -> Iterator[Misfeed]:
    for other in calls.others:
        theirs = {name: calls.inputs[other][name] for name in inputs}
        remedy = "Copy each call's inputs in, and synchronise the stream before you read."
        if other > calls.index:
            remedy = "Copy each result out before a later call overwrites it, and check the order."
        hint = f"The outputs for inputs[{calls.index}] are those of inputs[{other}]. {remedy}"
        yield Misfeed((hint,), theirs.copy)
        is_stale = other < calls.index and other in (0, calls.index - 1)
        for name in list(inputs)[:_MOST_ALONE] if is_stale else ():
            hint = f"The input '{name}' still holds that of inputs[{other}]. {_COPY_IN}"
            if theirs[name].shape == inputs[name].shape:
                yield Misfeed((hint,), {name: theirs[name]}.copy)


def _misbound(inputs: Tensors) -> Iterator[Misfeed]:
    """Yield the mistakes in which inputs get one another's buffers."""

    def fit(a: str, b: str) -> bool:
        return inputs[a].size == inputs[b].size and inputs[a].dtype == inputs[b].dtype

    def bound(hint: str, sources: Mapping[str, str]) -> Misfeed:
        arrays = {name: inputs[x].reshape(inputs[name].shape) for name, x in sources.items()}
        return Misfeed((f"{hint} {BY_NAME}",), arrays.copy)

    pairs = [pair for pair in itertools.combinations(inputs, 2) if fit(*pair)]
    for a, b in pairs[:_MOST_SWAPS]:
        yield bound(f"The inputs '{a}' and '{b}' are swapped.", {a: b, b: a})
    for a, b in (x for pair in pairs[:_MOST_ALONE] for x in (pair, pair[::-1])):
        yield bound(f"The input '{a}' is bound to the buffer of '{b}'.", {a: b})
    names = list(inputs)
    for order in (sorted(names), names[::-1], names[1:] + names[:1], names[-1:] + names[:-1]):
        if all(map(fit, names, order)):
            hint = f"The inputs {named(names)} got the buffers of {named(order)}, in that order."
            yield bound(hint, dict(zip(names, order, strict=True)))


def _miscopied(inputs: Tensors, calls: Calls, batch: int, right_items: int) -> Iterator[Misfeed]:
    """Yield each mistake in copying for all the inputs that it can befall, then for each alone."""
    changes = defaultdict[str, dict[str, Miscopy]](dict)
    for name, array in inputs.items():
        before = calls.inputs[calls.index - 1][name] if calls.index else None
        for miscopy in miscopies(array, before, batch, right_items):
            changes[miscopy.words][name] = miscopy
    alone = list(inputs)[:_MOST_ALONE]
    for words, each in changes.items():
        if len(each) > 1:
            aside = min(x.aside for x in each.values())  # It is empty unless all have one.
            hint = f"Each of the inputs {named(list(each))} {words}{aside}"
            yield Misfeed((hint,), partial(_each_changed, inputs, each))
        for name in (name for name in each if name in alone):
            hint = f"The input '{name}' {words}{each[name].aside}"
            yield Misfeed((hint,), partial(_each_changed, inputs, {name: each[name]}))


def _each_changed(inputs: Tensors, changes: Mapping[str, Miscopy]) -> Tensors:
    return {n: _changed({n: inputs[n]}, x.change)[n] for n, x in changes.items()}


def _copied_as(source: DType, target: DType, array: Array) -> Array:
    """Give what the engine reads from a zeroed buffer of `target` that was filled with `source`."""
    size = array.size * target.itemsize
    data = cast(array, source).tobytes()[:size].ljust(size, b"\0")
    return np.frombuffer(data, target).reshape(array.shape)


def _lost_values(name: str, array: Array) -> Iterator[tuple[tuple[str, ...], Change]]:
    yield (f"The input '{name}' reached the engine as zeros. {_COPY_IN}",), np.zeros_like
    if array.size > 1 and np.isin(cast(array, np.float64), (0, 1)).all():
        yield (
            (f"The mask '{name}' reached the engine as all ones. Pass the real one.",),
            np.ones_like,
        )


def _confused_types(dtype: DType) -> list[tuple[DType, DType]]:
    """List likely pairs of types: what the values were copied as, and what the engine reads."""
    if is_float(dtype):
        return [(each, dtype) for each in BUFFER_TYPES[:3] if each != dtype]
    integers = (np.dtype(np.int64), np.dtype(np.int32))
    return [integers, integers[::-1]] if dtype in integers else []


def _wrong_type(what: str, source: DType, target: DType) -> str:
    return (
        f"{what} was copied as {source} into a buffer that the engine reads as {target}. "
        "Convert it to the engine's own dtype."
    )


def _shared_buffer_mistakes(inputs: Tensors) -> Iterator[Misfeed]:
    """Yield the mistakes in which all the inputs of one type are copied as another.

    One loop usually copies all the inputs, so it gets all of one type wrong.
    """
    for dtype in dict.fromkeys(array.dtype for array in inputs.values()):
        alike = {name: array for name, array in inputs.items() if array.dtype == dtype}
        for pair in _confused_types(dtype) if len(alike) > 1 else ():
            hint = _wrong_type(f"Each of the inputs {list(alike)}", *pair)
            yield Misfeed((hint,), partial(_changed, alike, partial(_copied_as, *pair)))


def _buffer_mistakes(name: str, array: Array) -> Iterator[tuple[tuple[str, ...], Change]]:
    for pair in _confused_types(array.dtype):
        yield (_wrong_type(f"The input '{name}'", *pair),), partial(_copied_as, *pair)
    by_channel = [order for _, order in channel_orders(array.ndim)]
    hint = (
        f"The input '{name}' was a non-contiguous view, and its raw memory was copied. "
        "Call numpy.ascontiguousarray first."
    )
    for order in axis_orders(array.ndim):
        if order not in by_channel:
            yield (hint,), partial(in_memory_order, order)
