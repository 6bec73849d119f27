"""Let builds share what takes them longest: the timing of kernels, or their compiling.

TensorRT keeps the first in a timing cache, and TensorRT-RTX the second in a runtime cache. Both
merge, so each build reads one file, and puts back what that holds by then with its own additions.
Two that do so at once lose some of those, which costs only time.
"""

import contextlib
import time
import uuid
from pathlib import Path
from typing import Any, Callable, Iterator, Optional

# Every later build pays for reading an addition, so only a far larger saving is worth one.
_WORTH_ADDING = 10
_LARGEST = 2**25


class SharedKernels:
    """One worker's handle on that file. With none, it keeps the bytes for its own builds."""

    def __init__(self) -> None:
        self._own, self._seconds_to_read = b"", 0.0

    @contextlib.contextmanager
    def using(
        self, cache: Any, merge: Callable[[bytes], object], path: Optional[str], *, warm: bool
    ) -> Iterator[None]:
        """Fill a cache if the block may start `warm`, and share what the block adds to it."""
        known = self._merge(merge, path) if warm else None
        started = time.monotonic()
        yield
        if time.monotonic() - started > _WORTH_ADDING * self._seconds_to_read:
            known = self._merge(merge, path, unless=known)
            merged = bytes(cache.serialize())
            if len(known) < len(merged) <= _LARGEST:
                self._write(merged, path)

    def _merge(
        self, merge: Callable[[bytes], object], path: Optional[str], unless: Optional[bytes] = None
    ) -> bytes:
        """Give the shared bytes, after merging them. TensorRT ignores any that do not fit."""
        started, content = time.monotonic(), b"" if path else self._own
        with contextlib.suppress(OSError):
            content = Path(path).read_bytes() if path else content
        if content and content != unless:
            if not merge(content):
                return b""
            self._seconds_to_read = time.monotonic() - started
        return content

    def _write(self, content: bytes, path: Optional[str]) -> None:
        if not path:
            self._own = content
            return
        draft = Path(path).with_name(f"kernels-{uuid.uuid4().hex}.part")
        with contextlib.suppress(OSError):
            try:
                draft.write_bytes(content)
                draft.replace(path)
            finally:
                draft.unlink()
