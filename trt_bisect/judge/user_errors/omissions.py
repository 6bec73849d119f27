"""Recognise an output buffer that the engine's result has not reached, or only in part.

The expected values stand in for those that are missing.
"""

from collections.abc import Iterator

import numpy as np

from trt_bisect.judge.extent import leading
from trt_bisect.judge.user_errors import sizes
from trt_bisect.judge.user_errors.misreading import BY_NAME, NAMES, Reading, reinterpret
from trt_bisect.tensors import Array, Tensors, cast, is_float

# A few integers can be 0 for any reason. It takes fewer if they are all that a buffer holds.
_TELLING_ZEROS, _TELLING_IN_ALL = 8, 3
_COPY_BACK = "you copy the result back and synchronise the stream."


def unwritten(
    name: str, plain: Array, expected: Array, before: Array | None, after: Array | None
) -> Iterator[Reading]:
    """Yield the readings of a buffer that holds none of the result.

    `before` and `after` are what it held in the calls on either side.
    """
    if _looks_untouched(plain, expected):
        if after is not None:
            hint = f"Each result reaches {NAMES} one call late. Check that {_COPY_BACK}"
            yield Reading((hint,), after)
        hint = (
            f"The buffer of '{name}' looks untouched: every element is {float(plain.flat[0]):g}. "
            f"Check that the run succeeded, and that {_COPY_BACK}"
        )
        is_few = not is_float(expected.dtype) and np.count_nonzero(expected) < _TELLING_IN_ALL
        yield Reading((hint,), expected, is_weak=bool(is_few))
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
    plain: Array, expected: Array, before: Array | None, width: int, batch: int
) -> Iterator[Reading]:
    """Yield the readings of a buffer that holds only the start of the result.

    The rest is absent, a fill, or left from the call before. An element has `width` bytes.
    """
    values, wanted = plain.ravel(), expected.ravel()
    if not 0 < values.size <= wanted.size:
        return
    is_short = values.size < wanted.size
    batch = len(expected) if batch == 1 and expected.ndim > 1 and is_short else batch
    copies = sizes.short_copies(expected.shape, wanted.size, width, batch, "results")
    for kept, is_new in _written(values, before, is_short):
        written = values.size - leading(~is_new[::-1])
        fitting = [
            x for x in copies if written <= -(-x.size // width) and x.size // width <= values.size
        ]
        if not written or not fitting:
            continue
        # The result itself may end in what looks like the rest.
        most = written + leading(values[written:] == wanted[written : values.size])
        copy = next((x for x in fitting if x.size // width <= most), min(fitting))
        count = copy.size // width  # One more element may be copied in part.
        lost = np.count_nonzero(values[count:] != wanted[count : values.size])
        is_telling = is_short or lost >= (1 if is_float(expected.dtype) else _TELLING_ZEROS)
        array = np.concatenate([cast(values[:count], wanted.dtype), wanted[count:]])
        hint = f"The copy of {NAMES} {kept}holds only {copy.words}{copy.aside}"
        yield Reading((hint,), array.reshape(expected.shape), is_weak=not (count and is_telling))


def _written(values: Array, before: Array | None, is_short: bool) -> Iterator[tuple[str, Array]]:
    """Mark the elements that differ from what the buffer may have held, with words for that."""
    is_fill = _is_one_byte(values[-1]) and np.isfinite(cast(values[-1:], np.float64)[0])
    yield "", is_short | (values != (values[-1] if is_fill else 0))
    if before is not None and before.size == values.size:
        yield "keeps values from the call before, and ", values != before.ravel()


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
