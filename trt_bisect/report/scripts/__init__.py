"""The scripts that go into saved folders. They run on Python 3.6, with no trt_bisect."""

import re
from importlib import resources

_IMPORT = re.compile(r"^from (trt_bisect[\w.]*)\.(\w+) import (?:\([^)]*\)|.*)\n", re.MULTILINE)


def script(name: str) -> bytes:
    """One file, with the text of each of our modules in the place of its first import."""
    return _text(__name__, name, set()).encode()


def _text(package: str, name: str, included: set[str]) -> str:
    def body(found: re.Match[str]) -> str:
        if found[2] in included:
            return ""
        included.add(found[2])
        return _text(found[1], found[2], included).partition('"""\n\n')[2] + "\n\n"

    return _IMPORT.sub(body, resources.files(package).joinpath(f"{name}.py").read_text("utf-8"))
