"""Recognise an output buffer that the engine's result has not reached, or only in part.

The expected values stand in for those that are missing.
"""

from collections.abc import Iterator

import numpy as np

from trt_bisect.judge.user_errors import sizes
from trt_bisect.judge.user_errors.misreading import BY_NAME, NAMES, Reading, reinterpret
from trt_bisect.tensors import Array, Tensors, cast, is_float

_TELLING_ZEROS = 8
_COPY_BACK = "you copy the result back and synchronise the stream."


def unwritten(
    name: str,
    plain: Array,
    expected: Array,
    before: Array | None,
    after: Array | None,
    *,
    is_alone: bool,
) -> Iterator[Reading]:
    """Yield the readings of a buffer that holds none of the result.

    `before` and `after` are what it held in the calls on either side. `is_alone` if no other
    output can bear out that the engine was right.
    """
    if _looks_untouched(plain, expected):
        if after is not None:
            hint = f"Each result reaches {NAMES} one call late. Check that {_COPY_BACK}"
            yield Reading((hint,), after)
        hint = (
            f"The buffer of '{name}' looks untouched: every element is {float(plain.flat[0]):g}. "
            f"Check that the run succeeded, and that {_COPY_BACK}"
        )
        is_few = not is_float(expected.dtype) and np.count_nonzero(expected) < _TELLING_ZEROS
        yield Reading((hint,), expected, is_guess=bool(is_alone and is_few))
    elif before is not None and np.array_equal(plain, before):
        hint = (
            f"The result of the call before is still in {NAMES}. "
            f"Check that you copy each call's inputs in, and that {_COPY_BACK}"
        )
        yield Reading((hint,), expected, is_guess=True)


def misbound(plain: Array, expected: Array, buffers: Tensors) -> Iterator[Reading]:
    """Yield a reading if the buffer has the very bytes of one of these others."""
    for other, array in buffers.items():
        held = reinterpret(array, plain.dtype) if array.dtype.kind != "O" else plain[:0]
        count = min(held.size, plain.size)
        values, rest = np.split(plain.ravel(), [count])
        if count and not rest.any() and np.array_equal(held[:count], values):
            hint = f"What is given for {NAMES} is the buffer of '{other}'. {BY_NAME}"
            yield Reading((hint,), expected, is_guess=True)


def cut_short(
    name: str, plain: Array, expected: Array, before: Array | None, width: int, batch: int
) -> Iterator[Reading]:
    """Yield the readings of a buffer that holds only the start of the result.

    The rest is absent, a fill, or left from the call before. An element has `width` bytes.
    """
    values, wanted = plain.ravel(), expected.ravel()
    if not 0 < values.size <= wanted.size:
        return
    is_short = values.size < wanted.size
    rests: dict[str, Array] = {"": np.zeros((), values.dtype)}
    if _is_one_byte(values[-1]) and np.isfinite(cast(values[-1:], np.float64)[0]):
        rests[""] = values[-1]
    if before is not None and before.size == values.size:
        rests["keeps values from the call before, and "] = before.ravel()
    batch = len(expected) if batch == 1 and expected.ndim > 1 and is_short else batch
    copies = sizes.short_copies(expected.shape, wanted.size, width, batch, "results")
    for kept, rest in rests.items():
        is_new = values != rest
        written = values.size - int(is_new[::-1].argmax()) if is_new.any() else 0
        fitting = (x for x in copies if written <= -(-x.size // width) and x.size <= plain.nbytes)
        if not written or not (copy := min(fitting, key=lambda x: x.size, default=None)):
            continue
        count = min(copy.size // width, values.size)  # One element may be copied in part.
        lost = (
            wanted[count:]
            if is_short
            else wanted[count:] != np.broadcast_to(rest, values.shape)[count:]
        )
        # A few integers can be 0 for any reason.
        least = 1 if is_short or is_float(expected.dtype) else _TELLING_ZEROS
        if count and np.count_nonzero(lost) >= least:
            array = np.concatenate([cast(values[:count], wanted.dtype), wanted[count:]])
            hint = f"The buffer of '{name}' {kept}holds only {copy.words}"
            yield Reading((hint,), array.reshape(expected.shape))


def _looks_untouched(array: Array, expected: Array) -> bool:
    """Say whether a buffer is all zeros, or one fill value, where the result is not."""
    is_truncated = is_float(expected.dtype) and not is_float(array.dtype)
    if is_truncated or array.size < min(expected.size, _TELLING_ZEROS):
        return False
    values = np.unique(cast(array, np.float64))
    if len(values) != 1 or not np.isfinite(values[0]):  # NaN everywhere is overflow at work.
        return False
    if values[0] == 0:
        return bool(expected.any())
    # A fill is a marker such as -1, or one byte over and over. Many ops saturate at 1, and a
    # fault often gives one label throughout.
    is_marker = values[0] != 1 and values[0] % 1 == 0 and (is_float(array.dtype) or values[0] < 0)
    is_fill = is_marker or _is_one_byte(array.flat[0])
    return is_fill and array.size >= expected.size and len(np.unique(expected)) > 1


def _is_one_byte(value: np.generic) -> bool:
    return len(set(value.tobytes())) == 1
