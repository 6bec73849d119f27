"""Wrap another library's methods for the length of a block."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

Method: TypeAlias = Callable[..., Any]
Wrap: TypeAlias = Callable[[Method], Method]


@dataclass
class _Patch:
    method: Method
    own: Any
    """What the owner itself held under that name. None if it inherits the method."""
    wraps: list[Wrap] = field(default_factory=list)


_lock = threading.Lock()
_patches: dict[tuple[int, str], _Patch] = {}


@contextlib.contextmanager
def wrapped(owner: Any, name: str, wrap: Wrap) -> Iterator[None]:
    """Put `wrap(method)` in a method's place. Blocks in several threads may end in any order."""
    key = id(owner), name
    with _lock:
        patch = _patches.setdefault(key, _Patch(getattr(owner, name), vars(owner).get(name)))
        patch.wraps.append(wrap)
        _apply(owner, name, patch)
    try:
        yield
    finally:
        with _lock:
            patch.wraps.remove(wrap)
            _apply(owner, name, patch)
            if not patch.wraps:
                del _patches[key]


def _apply(owner: Any, name: str, patch: _Patch) -> None:
    method = patch.method
    for wrap in patch.wraps:
        # Libraries read a forward's signature to see which arguments they may pass.
        method = functools.wraps(patch.method)(wrap(method))
    if patch.wraps or patch.own is not None:
        setattr(owner, name, method if patch.wraps else patch.own)
    else:
        delattr(owner, name)
