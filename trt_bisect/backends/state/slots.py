"""Name a place in a module, and describe the value there, in the same way in every process."""

import contextlib
import functools
import hashlib
import inspect
import threading
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

import numpy as np

# Larger numbers are mostly handles and addresses, which each process has its own of.
_LARGEST_SETTING = 2**16
_PLUMBING = {
    *("thread", "threading", "queue", "concurrent", "multiprocessing", "asyncio", "subprocess"),
    *("io", "tempfile", "socket", "sqlite3", "logging", "ctypes"),
}


class Step(NamedTuple):
    kind: Literal["vars", "attribute", "item"]
    key: Any

    def read(self, owner: Any) -> Any:
        if self.kind == "attribute":
            return getattr(owner, self.key)
        return (vars(owner) if self.kind == "vars" else owner)[self.key]

    def write(self, owner: Any, value: object) -> None:
        if self.kind == "attribute" or (self.kind == "vars" and isinstance(owner, type)):
            setattr(owner, self.key, value)
        else:
            (vars(owner) if self.kind == "vars" else owner)[self.key] = value


class Slot(NamedTuple):
    """A global of one of the user's modules, or a part of one."""

    module: str
    steps: tuple[Step, ...]
    pickled: bytes | None
    """None if the value cannot be pickled."""
    outline: str | None
    """If it is set, the worker keeps a value of its own that has this outline."""
    keys: tuple[Any, ...] | None
    """For a dict that goes entry by entry."""
    alias: int
    """Slots that hold one object have the same number."""

    @property
    def name(self) -> str:
        parts = (f"[{x.key!r}]" if x.kind == "item" else f".{x.key}" for x in self.steps)
        return self.module + "".join(parts)


def outline(value: object, *, with_settings: bool) -> str:
    """Describe a value by its type and name and, if asked, by the plain values that it shows."""
    kind = type(value)
    facts: list[object] = [kind.__module__, kind.__qualname__]
    if inspect.isfunction(value):
        facts += [value.__module__, value.__qualname__, value.__code__.co_firstlineno]
    elif isinstance(value, type) or inspect.isgenerator(value):
        facts.append(getattr(value, "__qualname__", None))
    elif isinstance(value, list | tuple):
        facts.append(len(value))
    if with_settings:
        facts += _settings(value)
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _settings(value: object) -> Iterator[tuple[str, object]]:
    """Yield the plain attributes by which two objects that cannot be pickled may differ."""
    found: dict[str, object] = {}
    if inspect.isfunction(value):
        with contextlib.suppress(ValueError):
            found = dict(inspect.getclosurevars(value).nonlocals)
    elif inspect.isgenerator(value):
        found = dict(inspect.getgeneratorlocals(value))
    elif isinstance(value, ContextVar):
        found = {"value": value.get(None)}
    elif isinstance(value, dict | set | deque):
        found = {"size": len(value)}
    elif not is_plumbing(value):
        for name in (each for each in dir(value) if not each.startswith("__")):
            with contextlib.suppress(Exception):  # A property may raise anything.
                found[name] = getattr(value, name)
    for name, each in sorted(found.items()):
        if isinstance(each, np.ndarray | bytes):
            yield name, hashlib.sha256(np.asarray(each).tobytes()).hexdigest()
        elif _is_plain(each):
            yield name, str(each)


def is_plumbing(value: object) -> bool:
    """Say whether it is a lock, a pool, a file or the like, which changes just by being used."""
    package = type(value).__module__.partition(".")[0].lstrip("_")
    return package in _PLUMBING and not isinstance(value, threading.local)


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, int):
        return abs(value) < _LARGEST_SETTING
    return isinstance(value, str | float | None) or hasattr(type(value), "__members__")


def wrapped_parts(value: object) -> tuple[str, ...]:
    """Name the attributes in which a descriptor, a decorator or the like holds its function."""
    if isinstance(value, property):
        return "fget", "fset"
    if isinstance(value, staticmethod | classmethod):
        return ("__func__",)
    if isinstance(value, functools.cached_property):
        return ("func",)
    return ("__wrapped__",) if inspect.getattr_static(value, "__wrapped__", None) else ()
