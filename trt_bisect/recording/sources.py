"""Find the model that an ONNX Runtime session was made from, also after its file has gone."""

import hashlib
import shutil
import tempfile
import weakref
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from onnx import ModelProto

from trt_bisect.errors import BisectError
from trt_bisect.graph import external

_ALWAYS_COPIED_BYTES = 2**24


class Source:
    """A session's bytes, or its file, with a copy if that is small or temporary."""

    def __init__(self, session: Any) -> None:
        self.key: Hashable
        self._copy: Any = None
        if session._model_path is None:
            self._given: Path | bytes = session._model_bytes
            self.name = session.get_modelmeta().graph_name or "model"
            self.key = hashlib.sha256(session._model_bytes).digest()
            return
        # Not resolved: a hub's cache links to files that do not lie beside their weights.
        path = self._given = Path(session._model_path).absolute()
        self.name, self._stamp = path.name, _stamp(path)
        self.key = path.resolve(), self._stamp
        is_temporary = path.is_relative_to(tempfile.gettempdir())
        if self._stamp and (is_temporary or self._stamp[0] <= _ALWAYS_COPIED_BYTES):
            self._copy = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._copy.close)
            with path.open("rb") as file:
                shutil.copyfileobj(file, self._copy)

    def model(self) -> Path | bytes:
        if isinstance(self._given, bytes) or (self._stamp and self._stamp == _stamp(self._given)):
            return self._given
        if self._copy:
            self._copy.seek(0)
            copy = bytes(self._copy.read())
            if not any(external.weights(ModelProto.FromString(copy))):
                return copy
        raise BisectError(
            f"{self._given} has gone or changed since its session was made. "
            "Keep the file and any external weights, and record again."
        )


def _stamp(path: Path) -> tuple[int, int] | None:
    """Give a file's size and time, or None if it is missing."""
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None
