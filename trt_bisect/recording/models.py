"""What is recorded of one model, and the list of all that a program has run."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from trt_bisect.recording.keeper import Arrays, Keeper, Taken
from trt_bisect.tensors import Profile

logger = logging.getLogger(__name__)

_MOST_WARNINGS = 8


class Recorded(ABC):
    """One model of a recording, ready for `bisect`.

    Attributes:
        name: The file's name, or the module's class.
        calls: How many calls were seen.
    """

    def __init__(self, name: str, arrays: Arrays) -> None:
        self.name, self._keeper = name, Keeper(arrays)

    @property
    def calls(self) -> int:
        return self._keeper.calls

    @property
    @abstractmethod
    def model(self) -> Any:
        """The path or the bytes that the session was made from, or the module."""

    @property
    @abstractmethod
    def inputs(self) -> list[Any]:
        """Copies of the calls that were kept, in order."""

    @property
    @abstractmethod
    def profile(self) -> Profile | None:
        """Admits every call that was seen. None if the model has no dynamic input."""

    def __repr__(self) -> str:
        return f"<{self.name}: {self.calls} call{'s' * (self.calls != 1)}>"


_Kind = TypeVar("_Kind", bound=Recorded)
_Result = TypeVar("_Result")


class Models:
    """The models of one recording, in the order of their first calls."""

    def __init__(self) -> None:
        self.found: dict[Hashable, Any] = {}
        self.is_open = True
        self._missed: dict[str, None] = {}
        self._lock = threading.Lock()

    def entry(self, key: Hashable, make: Callable[[], _Kind]) -> _Kind:
        if key not in self.found:
            with self._lock:
                self.found.setdefault(key, make())
        found: _Kind = self.found[key]
        return found

    def during(
        self, run: Callable[[], _Result], take: Callable[[], tuple[Recorded, Taken] | None]
    ) -> _Result:
        """Make the program's call, and record it if it succeeds. No error of ours reaches it."""
        try:
            taken = take() if self.is_open else None
        except Exception as error:
            taken = None
            self.miss(error)
        result = run()
        if taken and self.is_open:
            try:
                taken[0]._keeper.add(taken[1])
            except Exception as error:
                self.miss(error)
        return result

    def miss(self, cause: object) -> None:
        """Warn, once for each cause, that a call is not in the recording."""
        if str(cause) not in self._missed and len(self._missed) < _MOST_WARNINGS:
            self._missed[str(cause)] = None
            logger.warning("A call was not recorded. %s", cause)

    def close(self) -> list[Recorded]:
        self.is_open = False
        found: list[Recorded] = [each for each in self.found.values() if each.calls]
        for each in found:
            try:
                each._keeper.close()
            except Exception as error:  # It would hide the program's own.
                self.miss(error)
        return found
