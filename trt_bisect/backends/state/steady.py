"""Pickle a value to the same bytes in every process, for a digest. They cannot be loaded."""

import dataclasses
import io
import sys
from types import CodeType
from typing import Any

import cloudpickle

from trt_bisect.backends.state.gather import Watcher


class SteadyPickler(Watcher):
    """Leaves out what differs between two processes that run the same code on the same state."""

    def persistent_id(self, value: Any) -> object:
        """Replace a string or a set. No other hook of a pickler is called for those."""
        if type(value) is str:
            # cloudpickle gives a random name to each class and TypeVar that it copies.
            is_random = value in cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID
            # A pickle also shows which equal strings are one object.
            return sys.intern("" if is_random else value)
        if isinstance(value, set | frozenset):
            return type(value), self._members(value), getattr(value, "__dict__", None)
        return None

    def reducer_override(self, value: object) -> object:
        if isinstance(value, CodeType):
            # The file of a notebook's cell is named after the kernel's process.
            return self.dispatch_table[CodeType](value.replace(co_filename=""))
        reduced = super().reducer_override(value)
        if isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) > 2:
            attributes, _ = reduced[2]
            attributes.pop("__slotnames__", None)  # Pickling an instance adds it.
            doc = attributes.get("__doc__") or ""
            if dataclasses.is_dataclass(value) and doc.startswith(f"{value.__name__}("):
                del attributes["__doc__"]  # It is generated, with the addresses of defaults.
        return reduced

    def _members(self, members: set[Any] | frozenset[Any]) -> object:
        """Sort a set, whose own order depends on the hash seed and on addresses."""
        return sorted(members, key=_sort_key)


class _Shallow(SteadyPickler):
    """Gives only the size of each set, since a member may lead back to the set being sorted."""

    def _members(self, members: set[Any] | frozenset[Any]) -> object:
        return len(members)


def _sort_key(value: object) -> bytes:
    if isinstance(value, frozenset):
        return b"".join(sorted(map(_sort_key, value)))
    if isinstance(value, tuple):
        return b"".join(map(_sort_key, value))
    _Shallow(file := io.BytesIO(), lambda _: None).dump(value)
    return file.getvalue()
