"""List the wrong sizes that people give to a copy, in either direction."""

from typing import NamedTuple

from trt_bisect.tensors import Shape

_EVERY_COUNT = 8
_BY_SHAPE = "Size each buffer and copy by the real shape, batch included."
BY_BYTES = "Multiply the count by the size of the engine's own dtype."
# By the bytes that are copied for each element.
_ALIKE: dict[float, str] = {
    1: " A count of elements, where bytes are wanted, copies as much.",
    **dict.fromkeys((2, 4), " A count with the size of a narrower dtype copies as much."),
}


class ShortCopy(NamedTuple):
    size: int
    """In bytes."""
    words: str
    """What was copied, and the remedy. They are the same for any tensor."""
    aside: str = ""
    """Another mistake that copies as much of this tensor."""


def short_copies(shape: Shape, size: int, width: int, batch: int, noun: str) -> list[ShortCopy]:
    """List them for `size` elements of `width` bytes. Of two with one size, the first is likelier.

    `noun` names what the batch holds.
    """
    whole, found = size * width, []
    items = batch if shape[:1] == (batch,) else 1
    for count in range(1, items):
        words = f"the first {count} of {items} {noun} of the batch. {_BY_SHAPE}"
        aside = _ALIKE.get(count * width / items, "")
        found.append(ShortCopy(whole // items * count, words, aside))
    if width > 1:
        found.append(ShortCopy(size, f"as many bytes as it has elements. {BY_BYTES}"))
    for narrow in (each for each in (2, 4) if each < width):
        found.append(ShortCopy(size * narrow, f"{narrow} bytes for each element. {BY_BYTES}"))
    if width > 1 and items > 1:
        words = f"as many bytes as one item has elements. {_BY_SHAPE} {BY_BYTES}"
        found.append(ShortCopy(size // items, words))
    for axis in range(1, len(shape) - 2):  # An image's size without its channels.
        if shape[axis] > 1:
            words = f"as much as if axis {axis} had the size 1. Size the copy by the whole shape."
            found += (ShortCopy(whole // shape[axis] // n, words) for n in {1, items})
    return [each for each in found if 0 < each.size < whole]


def is_worth_a_run(copy: ShortCopy, whole: int, batch: int, right_items: int) -> bool:
    """Pass over most counts of items in a large batch, where each guess may cost a run.

    `right_items` is how many results are right at the start of the batch.
    """
    count, rest = divmod(copy.size * batch, whole)
    is_share = batch in (2 * count, 4 * count, 8 * count)
    return bool(rest) or is_share or count <= _EVERY_COUNT or count in (right_items, batch - 1)
