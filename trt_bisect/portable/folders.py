"""Work in another folder for a while."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Iterator, Optional


@contextlib.contextmanager
def working_in(folder: Optional[str]) -> Iterator[None]:
    start = Path.cwd() if folder else None
    try:
        if folder:
            sys.path[:] = [str(Path(entry).absolute()) for entry in sys.path]
            os.chdir(folder)
        yield
    finally:
        if start:
            os.chdir(start)
