"""Keep local paths and the user's name out of text that will be sent to others."""

import contextlib
import getpass
import os
import re
import sys
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any

_REST_OF_PATH = r"""[^\s"'<>|,;:()\[\]]*"""


class Scrubber:
    def __init__(self, model_names: Collection[str], sources: Iterable[str] = ()) -> None:
        """Exporters write names such as "/encoder/Add". Those are the user's to share.

        `sources` are the paths of source files, which may be of another machine.
        """
        self._sources = sorted(set(sources), key=len, reverse=True)
        self._names = tuple(name for name in model_names if name.startswith("/"))
        # These may hold spaces, at which any other path is taken to end.
        folders = {str(Path.home()), str(Path.cwd()), sys.prefix, tempfile.gettempdir()}
        starts = "|".join(map(re.escape, sorted(folders, key=len, reverse=True)))
        self._path = re.compile(rf"(?<![\w/.])(?:{starts}|/|[A-Za-z]:[\\/]){_REST_OF_PATH}")
        self._user = None
        with contextlib.suppress(OSError, KeyError, ImportError):
            word = re.compile(rf"(?<![A-Za-z0-9]){re.escape(getpass.getuser())}(?![A-Za-z0-9])")
            self._user = None if any(map(word.search, model_names)) else word

    def text(self, text: str) -> str:
        for path in self._sources:
            text = text.replace(path, PureWindowsPath(path).name)  # It takes both separators.
        text = self._path.sub(self._file_name, text)
        return self._user.sub("USER", text) if self._user else text

    def data(self, value: Any) -> Any:
        """The same for every string in JSON data."""
        if isinstance(value, dict):
            return {key: self.data(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.data(each) for each in value]
        return self.text(value) if isinstance(value, str) else value

    def _file_name(self, found: re.Match[str]) -> str:
        path = PurePath(found[0])
        if path.drive.startswith(
            "\\\\"
        ):  # Asking whether it exists would make Windows call a host.
            return found[0] if found[0].startswith("/") else path.name
        # TensorRT's messages name its own source files, which NVIDIA wants to see.
        is_local = len(path.parts) > 1 and os.path.lexists(Path(*path.parts[:2]))
        return path.name if is_local and not found[0].startswith(self._names) else found[0]
