"""The scripts that go into saved folders, where trt_bisect may not be installed."""

import re
from importlib import resources

_IMPORT = re.compile(r"^from (trt_bisect[\w.]*)\.(\w+) import (?:\([^)]*\)|.*)\n", re.MULTILINE)


def script(name: str) -> bytes:
    """One file, with the text of each of our modules in the place of its import."""
    return _text(__name__, name).encode()


def _text(package: str, name: str) -> str:
    own = resources.files(package).joinpath(f"{name}.py").read_text("utf-8")
    return _IMPORT.sub(lambda x: _text(*x.groups()).partition("annotations\n\n")[2] + "\n", own)
