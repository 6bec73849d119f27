"""Read the values of flags, in trtexec's and Polygraphy's notations."""

import re
from argparse import ArgumentTypeError
from collections.abc import Iterator
from pathlib import Path

from trt_bisect.backends.trt_settings import UNITS
from trt_bisect.tensors import Shape

_TYPES = {"float32": "fp32", "float": "fp32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16"}


def shapes(text: str) -> dict[str, Shape]:
    """`a:1x3,b:scalar` or `a:[1,3]`."""
    found = {}
    for entry in re.split(r",(?![^\[]*\])", text):
        name, _, dims = entry.strip().rpartition(":")  # A name may hold colons too.
        inner = dims.removeprefix("[").removesuffix("]")
        sizes = [] if inner in ("scalar", "") else re.split(r"x|\s*,\s*", inner.strip(" ,"))
        if not name or not all(size.removeprefix("-").isdecimal() for size in sizes):
            raise ArgumentTypeError(f"write {entry!r} as NAME:1x3x224x224 or NAME:[1,3,224,224]")
        found[name.strip("'\"")] = tuple(map(int, sizes))
    return found


def files(text: str) -> Iterator[tuple[str, str]]:
    """`a:a.bin,'b:0':b.bin`."""
    for entry in text.split(","):
        # A drive letter belongs to the path.
        found = re.fullmatch(r"""(['"]?)(.+?)\1:((?:[A-Za-z]:[\\/])?[^:]+)""", entry.strip())
        if not found:
            raise ArgumentTypeError(f"write {entry!r} as NAME:FILE")
        yield found[2], found[3]


def types_by_name(text: str) -> dict[str, str]:
    """`a:fp32,'b:0':fp16+fp32` or `a:float32`."""
    found = {}
    for entry in text.split(","):
        name, _, kinds = entry.strip().rpartition(":")
        if not name:
            raise ArgumentTypeError(f"write {entry!r} as NAME:TYPE, such as {entry}:fp32")
        found[name.strip("'\"")] = "+".join(_TYPES.get(x, x) for x in kinds.lower().split("+"))
    return found


def formats_by_name(text: str) -> dict[str, str]:
    """`a:[linear,chw4]`."""
    name, _, formats = text.rpartition(":")
    if not name:
        raise ArgumentTypeError(f"write {text!r} as NAME:[linear,chw4]")
    return {name: formats.strip("[]").lower().replace(",", "+")}


def sparsity(text: str) -> bool:
    if text not in ("disable", "enable"):
        raise ArgumentTypeError(
            "give enable or disable. With force, trtexec overwrites weights to measure speed, "
            "so the outputs mean nothing"
        )
    return text == "enable"


def workspace_pool(text: str) -> str:
    pool, _, size = text.partition(":")
    if pool.lower() != "workspace" or "," in size:
        raise ArgumentTypeError("only workspace:SIZE can be set here")
    return size


def in_bytes(size: str) -> str:
    """Polygraphy reads a bare number as bytes, where trtexec reads MiB."""
    found = re.fullmatch(r"(\d+(?:\.\d*)?(?:E\+?\d{1,2})?)([KMG]?)", size.upper())
    return f"{int(float(found[1]) * UNITS[found[2] or 'B'])}B" if found else size


def tolerance(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ArgumentTypeError(f"give one number for all outputs, not {text!r}") from None


def dimension(text: str) -> tuple[str, Shape]:
    """`batch:1,4,8`, or `batch:4`."""
    name, _, sizes = text.rpartition(":")
    if not name or not re.fullmatch(r"\d+(,\d+,\d+)?", sizes):
        raise ArgumentTypeError(f"write {text!r} as NAME:1,4,8")
    return name, (tuple(map(int, sizes.split(","))) * 3)[:3]


def option(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"write {text!r} as KEY=VALUE")
    return key, value


def devices(text: str) -> int | list[int] | str:
    if text == "all":
        return text
    return [int(each) for each in text.split(",")] if "," in text else int(text)


def custom_op(text: str) -> tuple[str, Path, str]:
    """Read an op type, a Python file and the name of a function in it."""
    found = re.fullmatch(r"([^=]+)=(.+):(\w+)", text)
    if not found or not Path(found[2]).is_file():
        raise ArgumentTypeError(f"{text!r} is not OP=FILE.py:FUNCTION, with a file that exists")
    return found[1], Path(found[2]), found[3]
