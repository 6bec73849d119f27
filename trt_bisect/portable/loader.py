"""The first text that another Python gets. It imports the rest from memory."""

import importlib
import json
import os
import sys
import traceback
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_loader
from types import ModuleType
from typing import IO, Dict, Optional

# Ends whatever the command prints before Python takes over, such as a login banner.
GREETING = b"\0trt_bisect\0"
LAST_BYTES = 4096
_PACKAGES = ("trt_bisect", "trt_bisect.portable")


class _Importer:
    def __init__(self, sources: Dict[str, str]) -> None:
        self._sources = sources

    def find_spec(self, name: str, *_: object) -> Optional[ModuleSpec]:
        is_ours = name in self._sources or name in _PACKAGES
        return spec_from_loader(name, self, is_package=name in _PACKAGES) if is_ours else None  # type: ignore[arg-type]

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(self._sources.get(module.__name__, ""), module.__name__, "exec"), vars(module))


def take_over(module: str) -> None:
    """Give standard input and output to a module's `main`, out of reach of all that prints.

    Never returns, since an interactive Python saves its history on the way out.
    """
    try:
        incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        os.write(outgoing.fileno(), GREETING)
        sources = json.loads(incoming.readline())
        sys.meta_path.insert(0, _Importer(sources))
        importlib.import_module(module).main(incoming, outgoing, sources)
    except Exception:
        traceback.print_exc()
        os._exit(1)
    finally:
        os._exit(0)


def program(sources: Dict[str, str], module: str) -> str:
    """Give the text that makes a Python print the greeting, read `sources` and run that module."""
    return f"{sources[__name__]}\ntake_over({module!r})"


def await_greeting(stream: IO[bytes], printed: bytearray) -> None:
    """Read past the greeting, or raise EOFError. Until then `printed` has the last that came."""
    while not printed.endswith(GREETING):
        byte = stream.read(1)
        if not byte:
            raise EOFError
        printed[:] = printed[-LAST_BYTES:] + byte
    printed.clear()
