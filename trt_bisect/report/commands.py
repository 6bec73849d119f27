"""The Polygraphy and trtexec commands that replay a reproducer, and the files that they read."""

import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from trt_bisect.backends.trt_settings import parser_flags_in
from trt_bisect.judge.difference import distance
from trt_bisect.portable.layouts import packed, quantised
from trt_bisect.portable.network import io_scales, layout_name
from trt_bisect.report import polygraphy_files
from trt_bisect.report.files import write_json
from trt_bisect.report.record import Record
from trt_bisect.report.scripts import script
from trt_bisect.report.settings import (
    LONG_TYPES,
    TRTEXEC_PARSER_FLAGS,
    names_in,
    pairs,
    polygraphy_flags,
    trtexec_flags,
)
from trt_bisect.tensors import Array, Profile, Shape, Tensors, cast

_RTOLS = (0.0, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
_BAD_NAMES = "This tool cannot take the names in this model."
# Their trtexec hands over every shape tensor as INT32.
_NARROWS_SHAPES = re.compile(r"TensorRT 10\.[0-8]\.")


@dataclass(frozen=True)
class Command:
    lines: Sequence[Sequence[str]]
    """Its arguments, grouped as they are best read."""
    notes: Sequence[str]
    refusal: str | None
    """Why it must not be run, if so."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """Defaults, which the user's own variables override."""

    @property
    def _instead(self) -> str:
        return f"{self.refusal} Use reproduce.py."

    def as_shell_script(self) -> str:
        if self.refusal:
            command = f"echo {shlex.quote(self._instead)} >&2\nexit 3"
        else:
            command = " \\\n  ".join([*map(shlex.join, self.lines), '"$@"'])
        head = ["#!/bin/sh", *(f"# {x}" for x in self.notes), 'cd "$(dirname "$0")" || exit']
        setup = (f'export {name}="${{{name}:-{x}}}"' for name, x in self.environment.items())
        return "\n".join([*head, *setup, command, ""])

    def as_data(self) -> dict[str, Any]:
        return {
            "arguments": [] if self.refusal else [word for line in self.lines for word in line],
            "environment": self.environment,
            "notes": self.notes,
            "refusal": self.refusal and self._instead,
        }


def write_commands(folder: Path, **commands: Command) -> None:
    """Save each command as a shell script, and as data for `run_with.py`.

    That takes the place of a batch file, in which no quoting would keep every name as text.
    """
    for tool, command in commands.items():
        (folder / f"{tool}.sh").write_bytes(command.as_shell_script().encode())
        (folder / f"{tool}.sh").chmod(0o755)
    write_json(folder / "commands.json", {tool: x.as_data() for tool, x in commands.items()})
    (folder / "run_with.py").write_bytes(script("run_with"))


def polygraphy_command(
    folder: Path,
    record: Record,
    model: ModelProto,
    profiles: Sequence[Profile],
    inputs: Tensors,
    expected: Tensors,
    tolerance: "Tolerance",
) -> Command:
    """Give the command, and write the files that it reads."""
    polygraphy_files.write_inputs(folder / "polygraphy_inputs.json", inputs)
    settings, notes = record.settings, list(_shared_notes(record))
    lines = [["polygraphy", "run", "model.onnx", "--trt"], *polygraphy_flags(settings, model)]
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
    if settings.get("layer_output_types") or settings.get("dummy_ranges"):
        notes.append("Polygraphy has no flag for output types or dummy ranges. Use reproduce.py.")
    if settings.get("cuda_graph") or settings.get("contexts"):
        notes.append(
            "The original ran under a CUDA graph or in several contexts. Use reproduce.py."
        )
    if settings.get("compute_capability"):
        notes.append("The original was built for another GPU. reproduce.py does that.")
    is_rtx = settings["product"] == "tensorrt_rtx"
    environment = {"POLYGRAPHY_USE_TENSORRT_RTX": "1"} if is_rtx else {}
    # One would be read as a flag. And Polygraphy copies its arguments into a comment in a script
    # that it runs, so a line break would let a name run as Python.
    names = [
        *(name for each in profiles for name in each),
        *names_in(settings),
        *settings["plugins"],
    ]
    refused = any(name.startswith("-") or not name.isprintable() for name in names)
    return Command(lines, notes, _BAD_NAMES if refused else None, environment)


def trtexec_command(
    folder: Path, record: Record, model: ModelProto, profiles: Sequence[Profile], inputs: Tensors
) -> Command:
    """Give the command, and write the files that it reads."""
    settings = record.settings
    files = {name: f"input_{number}.bin" for number, name in enumerate(inputs)}
    for name, array in inputs.items():
        (folder / files[name]).write_bytes(_as_the_engine_takes(name, array, settings).tobytes())
    flags, refusal = list(trtexec_flags(settings, model)), None
    if profiles:
        profile = profiles[record.active_profile]
        for corner, word in enumerate(("min", "opt", "max")):
            flags.append(
                f"--{word}Shapes={pairs({n: _dims(b[corner]) for n, b in profile.items()})}"
            )
        flags.append(f"--shapes={pairs({n: _dims(record.extents[n]) for n in profile})}")
        if settings["product"] == "tensorrt" and not settings["narrows_int64"]:
            # It reads a shape tensor's file as INT32 up to 10.11 and as INT64 after, whatever the
            # tensor's type. With no file it takes the values from --shapes.
            for name in profile:
                if tuple(record.extents[name]) != inputs[name].shape:
                    del files[name]
                    is_narrowed = _NARROWS_SHAPES.match(record.environment.get("tensorrt", ""))
                    if is_narrowed and inputs[name].dtype == np.int64:
                        refusal = "This trtexec would give wrong values to an INT64 shape tensor."
    if files:
        flags.append(f"--loadInputs={pairs(files)}")
    flags += ["--useCudaGraph"] * bool(settings.get("cuda_graph"))
    if contexts := settings.get("contexts"):
        # The newer name came with 8.6, which still takes the older.
        name = "--streams" if settings["narrows_int64"] else "--infStreams"
        flags += [f"{name}={contexts}", "--threads"]
    if built_for := settings.get("compute_capability"):
        flags.append(f"--computeCapabilities={built_for.replace('.', '')}")
    flags.append("--exportOutput=trtexec_outputs.json")
    program = "tensorrt_rtx" if settings["product"] == "tensorrt_rtx" else "trtexec"
    notes = [*_shared_notes(record), "It does not compare values. They go to trtexec_outputs.json."]
    if set(parser_flags_in(settings)) - TRTEXEC_PARSER_FLAGS.keys():
        notes.append("It cannot set all the parser flags of the original build. reproduce.py does.")
    if len(profiles) > 1:
        notes.append("It builds only the profile in use, of several.")
    # It splits its lists at commas and quotes, and has no way to escape them.
    if any("," in name or "'" in name for name in (*inputs, *names_in(settings))):
        refusal = _BAD_NAMES
    lines = [[program, "--onnx=model.onnx"], *([flag] for flag in flags)]
    return Command(lines, notes, refusal)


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


def _as_the_engine_takes(name: str, array: Array, settings: Mapping[str, Any]) -> Array:
    kind, _, layouts = settings.get("io_formats", {}).get(name, "").partition(":")
    if array.dtype == object:  # Its bytes are addresses.
        array = array.astype(str)
    elif kind == "int8" and (scale := io_scales(dict(settings)).get(name)):
        array = quantised(array, scale)
    elif kind:
        array = cast(array, np.dtype(LONG_TYPES.get(kind, kind)))
    elif settings["narrows_int64"] and array.dtype == np.int64:
        array = cast(array, np.int32)
    return np.asarray(packed(array, layout_name(layouts.split("+")[0])))


def _shared_notes(record: Record) -> Iterator[str]:
    if record.earlier_calls:
        yield "The fault needs other calls on the same engine first. Only reproduce.py makes them."
    if record.settings["has_hook"]:
        yield "The original build also had settings made by code, which are not here."
    if record.settings.get("strict_nans"):
        yield "The original build also had the STRICT_NANS flag. reproduce.py sets it."
    if record.settings.get("refused_tactics"):
        yield "The original build also refused some tactics. reproduce.py does that."
    if record.settings.get("has_timing_cache"):
        yield "The original build started from a timing cache, which is not here."
    if record.settings.get("unspecialised"):
        yield "The original engine ran only its fallback kernels. reproduce.py does that."
    if record.settings["fp32_nodes"]:
        yield "Only layers named as the FP32 nodes are pinned. reproduce.py pins their helpers too."
    if record.settings["plugins"]:
        yield "Copy the plugin libraries into this folder first. Python ones need reproduce.py."


def _dims(shape: Shape) -> str:
    return "x".join(map(str, shape))
