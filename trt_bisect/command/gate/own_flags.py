"""Give each model its own flags: those in the file beside it, and the dimensions that it has."""

import argparse
import contextlib
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trt_bisect.command import foreign, output, parsers
from trt_bisect.errors import BisectError
from trt_bisect.graph import Graph
from trt_bisect.graph.dimensions import Dimensions
from trt_bisect.loading.files import read_file
from trt_bisect.loading.model import load_model

# A folder of models may come from anyone, so nothing in it may load code or say where to write.
_COMMAND_ONLY = {
    "python": "--python",
    "plugins": "--plugins",
    "loadEngine": "--loadEngine",
    "engine_host_code_allowed": "--engine-host-code-allowed",
    "provider_option": "--provider-option",
    "cache": "--cache or --no-cache",
}
_PATHS = ("inputs", "original", "calib", "calibration_data", "timingCacheFile")
_NO_EFFECT = ("onnx", "verbose", "passed_over")
_INPUTS = ("inputs", "loadInputs")


def with_own_flags(args: argparse.Namespace, *, tell: bool = False) -> argparse.Namespace:
    """Add the flags in MODEL.flags, if there is such a file. The command's own go before them."""
    file = Path(f"{args.model or args.onnx}.flags")
    if not os.path.lexists(file):
        return args
    defaults = vars(parsers.own_flags_parser().read([]))
    given = {name for name, default in defaults.items() if getattr(args, name) != default}
    given.update(_INPUTS if given.intersection(_INPUTS) else ())
    own = _read(file, defaults)
    merged = vars(args) | {name: value for name, value in own.items() if name not in given}
    merged["dimension"] = [*own.get("dimension", ()), *args.dimension]
    if tell:
        output.tell(f"Took further flags from {file}.")
    return argparse.Namespace(**merged, flags_file=str(file))


def own_dimensions(
    given: Sequence[tuple[str, Any]], models: Sequence[Path]
) -> list[list[tuple[str, Any]]]:
    """List for each model the `--dimension` flags that name one of its own."""
    shares = [list(given) for _ in models]
    for share, model in zip(shares, models if given else (), strict=False):
        with contextlib.suppress(Exception):  # Its own check will say what is wrong with it.
            names = Dimensions(Graph(load_model(model))).names
            share[:] = [each for each in given if each[0] in names]
    for name, _ in (each for each in given if not any(each in share for share in shares)):
        raise BisectError(f"No model has a dimension named '{name}'. Check the name, or drop it.")
    return shares


def _read(file: Path, defaults: dict[str, Any]) -> dict[str, Any]:
    """Give the values that the file sets, with its paths taken from its folder."""
    data = read_file(file, "flags")
    try:
        words = _split(data.decode("utf-8-sig"))
        args = parsers.own_flags_parser().read(foreign.without_program(words))
    except ValueError as error:
        raise BisectError(
            f"Cannot read {file}: {error}. Save it as UTF-8, with each quote closed."
        ) from None
    except BisectError as error:
        raise BisectError(f"In {file}: {error}") from None
    own = {n: x for n, x in vars(args).items() if x != defaults[n] and n not in _NO_EFFECT}
    for flag in (flag for name, flag in _COMMAND_ONLY.items() if name in own):
        raise BisectError(f"{file} may not hold {flag}. Give that in the command.")

    def placed(value: Any) -> Any:
        return list(map(placed, value)) if isinstance(value, list) else str(file.parent / value)

    own |= {name: placed(own[name]) for name in _PATHS if name in own}
    if "loadInputs" in own:
        own["loadInputs"] = [(name, placed(path)) for name, path in own["loadInputs"]]
    return own


def _split(text: str) -> list[str]:
    """Split text as a shell would, but keep the backslashes of Windows paths."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.escape = True, ""
    return [word for word in lexer if word != "\\"]
