"""The Polygraphy and trtexec commands that replay a reproducer, and the files that they read."""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trt_bisect.judge.difference import distance
from trt_bisect.report import polygraphy_files
from trt_bisect.report.record import Record
from trt_bisect.tensors import Profile, Shape, Tensors, cast

_RTOLS = (0.0, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
_PRECISIONS = ("fp16", "bf16", "int8")


def write_polygraphy(
    folder: Path,
    record: Record,
    profiles: Sequence[Profile],
    inputs: Tensors,
    expected: Tensors,
    tolerance: "Tolerance",
) -> None:
    polygraphy_files.write_inputs(folder / "polygraphy_inputs.json", inputs)
    settings, notes = record.settings, list(_shared_notes(record))
    lines = [["polygraphy", "run", "model.onnx", "--trt"], *_polygraphy_flags(settings)]
    for profile in profiles:
        for corner, word in enumerate(("min", "opt", "max")):
            shapes = (f"{n}:[{','.join(map(str, b[corner]))}]" for n, b in profile.items())
            lines.append([f"--trt-{word}-shapes", *shapes])
    if record.active_profile:
        lines.append(["--optimization-profile", str(record.active_profile)])
    lines.append(["--load-inputs", "polygraphy_inputs.json"])
    if expected:
        polygraphy_files.write_outputs(folder / "polygraphy_outputs.json", expected)
        lines.append(["--load-outputs", "polygraphy_outputs.json", "--infinities-compare-equal"])
        lines.append(["--atol", f"{tolerance.atol:g}", "--rtol", f"{tolerance.rtol:g}"])
        notes += tolerance.caveats
    setup = []
    if settings["product"] == "tensorrt_rtx":
        setup.append('export POLYGRAPHY_USE_TENSORRT_RTX="${POLYGRAPHY_USE_TENSORRT_RTX:-1}"')
    # One would be read as a flag. And Polygraphy copies its arguments into a comment in a script
    # that it runs, so a line break would let a name run as Python.
    names = [
        *(name for each in profiles for name in each),
        *settings["fp32_nodes"],
        *settings["plugins"],
    ]
    refused = any(name.startswith("-") or not name.isprintable() for name in names)
    _write_script(folder / "polygraphy.sh", notes, setup, None if refused else lines)


def write_trtexec(
    folder: Path, record: Record, profiles: Sequence[Profile], inputs: Tensors
) -> None:
    settings = record.settings
    files = {name: f"input_{number}.bin" for number, name in enumerate(inputs)}
    for name, array in inputs.items():
        if array.dtype == object:  # Its bytes are addresses.
            array = array.astype(str)
        narrow = settings["narrows_int64"] and array.dtype == np.int64
        (folder / files[name]).write_bytes((cast(array, np.int32) if narrow else array).tobytes())
    flags = list(_trtexec_flags(settings))
    if profiles:
        profile = profiles[record.active_profile]
        for corner, word in enumerate(("min", "opt", "max")):
            flags.append(
                f"--{word}Shapes={_pairs({n: _dims(b[corner]) for n, b in profile.items()})}"
            )
        flags.append(f"--shapes={_pairs({n: _dims(record.extents[n]) for n in profile})}")
        if settings["product"] == "tensorrt" and not settings["narrows_int64"]:
            # It reads a shape tensor's file as INT32 up to 10.11 and as INT64 after, whatever the
            # tensor's type. With no file it takes the values from --shapes.
            for name in profile:
                if tuple(record.extents[name]) != inputs[name].shape:
                    del files[name]
    if files:
        flags.append(f"--loadInputs={_pairs(files)}")
    flags.append("--exportOutput=trtexec_outputs.json")
    program = "tensorrt_rtx" if settings["product"] == "tensorrt_rtx" else "trtexec"
    notes = [*_shared_notes(record), "It does not compare values. They go to trtexec_outputs.json."]
    if len(profiles) > 1:
        notes.append("It builds only the profile in use, of several.")
    # It splits its lists at commas and quotes, and has no way to escape them.
    refused = any("," in name or "'" in name for name in (*inputs, *settings["fp32_nodes"]))
    lines = [[program, "--onnx=model.onnx"], *([flag] for flag in flags)]
    _write_script(folder / "trtexec.sh", notes, [], None if refused else lines)


class Tolerance:
    """One `atol` and `rtol` that all rounding passes, and that show the most of the fault.

    Polygraphy passes an element that is within either.
    """

    def __init__(self, expected: Tensors, actual: Tensors, allowance: Tensors) -> None:
        self._expected, self._actual, self._allowance = expected, actual, allowance
        failing, self.atol, self.rtol = max(map(self._with_rtol, _RTOLS), key=lambda each: each[0])
        self.caveats = []
        if actual and not failing:
            self.caveats.append("The fault is within this tolerance. reproduce.py does show it.")
        if any(x.dtype.kind == "f" and np.isnan(x).any() for x in expected.values()):
            self.caveats.append(
                "A NaN is expected, and Polygraphy fails every NaN. Use reproduce.py."
            )

    def _with_rtol(self, rtol: float) -> tuple[int, float, float]:
        sizes = {
            name: np.nan_to_num(np.abs(cast(self._expected[name], np.float64)), posinf=0.0)
            for name in self._allowance
            if self._expected[name].dtype.kind not in "OSU"
        }
        atol = 0.0
        for name, size in sizes.items():
            allowed = self._allowance[name]
            atol = max(
                atol, float(allowed[np.isfinite(allowed) & (allowed > rtol * size)].max(initial=0))
            )
        if atol:
            step = 10.0 ** (math.floor(math.log10(atol)) - 1)
            atol = math.ceil(atol / step) * step
        failing = 0
        for name in sizes.keys() & self._actual.keys():
            want, got = self._expected[name], self._actual[name]
            limit = np.maximum(atol, rtol * sizes[name])
            failing += int((distance(want, got) > limit).sum()) if want.shape == got.shape else 1
        return failing, atol, rtol


def _polygraphy_flags(settings: Mapping[str, Any]) -> Iterator[list[str]]:
    # Unlike TensorRT, Polygraphy has TF32 off unless asked.
    yield from ([f"--{name}"] for name in ("tf32", *_PRECISIONS) if settings[name])
    if settings["strongly_typed"]:
        yield ["--strongly-typed"]
    if settings["workspace"] is not None:
        yield ["--pool-limit", f"workspace:{settings['workspace']}"]
    if settings["optimization_level"] is not None:
        yield ["--builder-optimization-level", str(settings["optimization_level"])]
    if (sources := settings["tactic_sources"]) is not None:
        yield ["--tactic-sources", *(name for name, is_on in sources.items() if is_on)]
    if names := settings["fp32_nodes"]:
        yield [
            "--precision-constraints",
            "obey",
            "--layer-precisions",
            *(f"{n}:float32" for n in names),
        ]
    if settings["plugins"]:
        yield ["--plugins", *(f"./{name}" for name in settings["plugins"])]


def _trtexec_flags(settings: Mapping[str, Any]) -> Iterator[str]:
    yield from (f"--{name}" for name in _PRECISIONS if settings[name])
    if not settings["tf32"]:
        yield "--noTF32"
    if settings["strongly_typed"]:
        yield "--stronglyTyped"
    if settings["workspace"] is not None:
        yield f"--memPoolSize=workspace:{settings['workspace'] / 2**20:.12g}"
    if settings["optimization_level"] is not None:
        yield f"--builderOptimizationLevel={settings['optimization_level']}"
    if (sources := settings["tactic_sources"]) is not None:
        yield "--tacticSources=" + ",".join(f"{'+' if on else '-'}{n}" for n, on in sources.items())
    if names := settings["fp32_nodes"]:
        yield "--precisionConstraints=obey"
        yield from (
            f"--layer{x}={_pairs(dict.fromkeys(names, 'fp32'))}"
            for x in ("Precisions", "OutputTypes")
        )
    yield from (f"--plugins=./{name}" for name in settings["plugins"])


def _shared_notes(record: Record) -> Iterator[str]:
    if record.settings["has_hook"]:
        yield "The original build also had settings made by code, which are not here."
    if record.settings.get("strict_nans"):
        yield "The original build also had the STRICT_NANS flag. reproduce.py sets it."
    if record.settings["fp32_nodes"]:
        yield "Only layers named as the FP32 nodes are pinned, not their helper layers."
    if record.settings["plugins"]:
        yield "Copy the plugin libraries into this folder first. Python ones need reproduce.py."


def _dims(shape: Shape) -> str:
    return "x".join(map(str, shape))


def _pairs(values: Mapping[str, str]) -> str:
    return ",".join(f"{name}:{value}" for name, value in values.items())


def _write_script(
    path: Path, notes: Sequence[str], setup: Sequence[str], lines: Sequence[Sequence[str]] | None
) -> None:
    if lines is None:
        command = (
            "echo 'This tool cannot take the names in this model. Use reproduce.py.' >&2\nexit 3"
        )
    else:
        command = " \\\n  ".join([*map(shlex.join, lines), '"$@"'])
    head = ["#!/bin/sh", *(f"# {note}" for note in notes), 'cd "$(dirname "$0")" || exit', *setup]
    path.write_bytes("\n".join([*head, command, ""]).encode())
    path.chmod(0o755)
