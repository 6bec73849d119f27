"""Fingerprints of the code that a target runs, for the cache."""

import hashlib
import inspect
from pathlib import Path

import cloudpickle


def of_file(path: str | Path) -> str | None:
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:
        return None


def of_function(function: object) -> str | None:
    """Its state and the file that defines it. What it imports or reads is beyond our sight."""
    inner = inspect.unwrap(getattr(function, "func", function))  # type: ignore[arg-type]
    defined = inner if inspect.isroutine(inner) else type(inner)
    module = inspect.getmodule(defined)
    try:
        state = hashlib.sha256(cloudpickle.dumps(function)).hexdigest()
    except Exception:
        return None
    if module is None or module.__name__ == "__main__":  # Then the pickle holds its code.
        return state
    source = of_file(getattr(module, "__file__", None) or "")
    return source and state + source
