"""Make a worker's modules agree with the caller's, or say which value cannot be had."""

import contextlib
import importlib
import pickle
from collections.abc import Sequence, Sized
from typing import Any

import cloudpickle

from trt_bisect.backends.state.slots import Slot, outline
from trt_bisect.errors import BisectError

_MISSING = object()


class Restored:
    """The caller's state in this process. Making it sets all that could be sent."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self._loaded: dict[int, object] = {}
        self._unsettled: list[tuple[Slot, Sized | None, int]] = []
        """What differs and cannot be sent, with any dict or list that the function may fill."""
        for slot in slots:
            # If the function needs a module that does not import, it will say so itself.
            with contextlib.suppress(ImportError):
                self._restore(slot)

    def check(self) -> None:
        """Raise if a value that could not be sent still differs, now that the function has run.

        Until then it may be one that the function makes on its first call.
        """
        for slot, holder, size in self._unsettled:
            is_a_cache = holder is not None and len(holder) > size
            if not is_a_cache and not _is_like(_read(slot)[1], slot):
                raise _cannot_send(slot, "it cannot be pickled")
        self._unsettled.clear()

    def _restore(self, slot: Slot) -> None:
        if any(_holds(each, slot) for each, _, _ in self._unsettled):
            return
        owner, own = _read(slot)
        if _is_like(own, slot):
            for key in own.keys() - slot.keys if slot.keys is not None else ():
                del own[key]
        elif slot.pickled is None:
            holder = own if isinstance(own, dict | list) else owner if own is _MISSING else None
            holder = holder if isinstance(holder, dict | list) else None
            self._unsettled.append((slot, holder, len(holder or ())))
        else:
            try:
                if slot.alias not in self._loaded:
                    self._loaded[slot.alias] = pickle.loads(slot.pickled)
                slot.steps[-1].write(owner, self._loaded[slot.alias])
            except Exception as error:
                raise _cannot_send(slot, repr(error)) from None


def _read(slot: Slot) -> tuple[Any, Any]:
    """Give the holder of a slot in this process, and its value."""
    owner, value = None, importlib.import_module(slot.module)
    for step in slot.steps:
        try:
            owner, value = value, step.read(value)
        except (LookupError, AttributeError, TypeError, ValueError):
            owner, value = value, _MISSING  # type: ignore[assignment]
    return owner, value


def _is_like(own: object, slot: Slot) -> bool:
    """Say whether this process's value will do. Keeping it keeps its identity, as of a sentinel."""
    if own is _MISSING:
        return False
    if slot.outline is not None:
        return any(outline(own, with_settings=each) == slot.outline for each in (False, True))
    try:
        return bool(cloudpickle.dumps(own) == slot.pickled)
    except Exception:  # Each type has its own way to refuse.
        return False


def _holds(outer: Slot, inner: Slot) -> bool:
    return (outer.module, outer.steps) == (inner.module, inner.steps[: len(outer.steps)])


def _cannot_send(slot: Slot, why: str) -> BisectError:
    return BisectError(
        f"{slot.name} is not what importing its module gives, and cannot be sent to the worker "
        f"process that calls your function: {why}. Create it on import or inside the function, "
        "from settings that can be pickled."
    )
