"""Fingerprints of the code that a target runs, for the cache."""

import hashlib
import sys
from pathlib import Path

from trt_bisect.backends.state.gather import defining_module, gather
from trt_bisect.backends.state.steady import SteadyPickler


def of_file(path: str | Path) -> str | None:
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:
        return None


def of_function(function: object) -> str | None:
    """Digest its own state, that of the user's modules which it reads, and their files."""
    try:
        pickled, slots = gather(function, [function], SteadyPickler)
    except Exception:
        return None
    digest = hashlib.sha256(pickled)
    for slot in slots:
        digest.update(repr((slot.name, slot.outline)).encode() + (slot.pickled or b""))
    names = {defining_module(function), *(slot.module for slot in slots)}
    # The pickle holds the code of any other.
    modules = (sys.modules[name] for name in sorted(names - {"__main__"}) if name in sys.modules)
    sources = [of_file(getattr(each, "__file__", None) or "") for each in modules]
    return digest.hexdigest() + "".join(map(str, sources)) if all(sources) else None
