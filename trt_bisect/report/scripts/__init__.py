"""The scripts that go into saved folders, where trt_bisect may not be installed."""

import re
from importlib import resources

_IMPORT = re.compile(r"from trt_bisect\.report\.scripts\.engine import \([^)]*\)\n")


def script(name: str) -> bytes:
    """One file, with the text of engine.py in the place of its import."""
    folder = resources.files(__name__)
    own, engine = (folder.joinpath(f"{each}.py").read_text("utf-8") for each in (name, "engine"))
    before, after = _IMPORT.split(own)
    return (before + engine.partition("import annotations\n\n")[2] + "\n" + after).encode()
