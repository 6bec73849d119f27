"""The model in parts, for when no workaround exists."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onnx import ModelProto, TensorProto, ValueInfoProto

from trt_bisect.backends.base import Backend
from trt_bisect.backends.onnx_runtime import OnnxRuntime
from trt_bisect.errors import BisectError
from trt_bisect.graph import Graph, edit, external, types
from trt_bisect.graph.partition import Part, admitting, feeds_of, profiles_of
from trt_bisect.graph.profiles import ranged_by_value
from trt_bisect.loading.inputs import load_samples
from trt_bisect.report import words
from trt_bisect.report.data import profiles_as_data
from trt_bisect.report.files import new_folder, write_manifest
from trt_bisect.report.model_file import write_model
from trt_bisect.report.scripts import script
from trt_bisect.report.settings import for_script
from trt_bisect.report.workaround import steps, tested, unchecked
from trt_bisect.search.remedy import Parts
from trt_bisect.tensors import Tensors, cast
from trt_bisect.trials.runner import Runner

FORMAT_VERSION = 1
_MANIFEST = "fallback.json"


@dataclass(frozen=True, eq=False, repr=False)
class Fallback:
    """The nodes at fault on ONNX Runtime, and the rest on the target.

    Attributes:
        description: Which nodes were moved, and how that was verified.
        parts: In running order. Each has `model`, `is_on_target` and `profile`.
    """

    description: str
    parts: list[Part]
    _ends: ModelProto = field(kw_only=True)
    """The inputs and outputs of the user's model, and no nodes."""
    _target: Backend = field(kw_only=True)
    _settings: Mapping[str, Any] | None = field(kw_only=True)
    _given: frozenset[Path] = field(default=frozenset(), kw_only=True)
    """The user's own files, which no save replaces."""

    def __repr__(self) -> str:
        return f"<Fallback: {words.printable(self.description)}>"

    def run(self, inputs: Any) -> Tensors:
        """The model's outputs by name, for one sample in any form that `bisect` takes.

        Each call builds the parts again. The script that `save` writes keeps its engines.
        """
        samples = load_samples(Graph(self._ends), inputs, {}, [])
        if len(samples) != 1:
            raise BisectError(f"run takes one sample, and got {len(samples)}. Call it for each.")
        values = dict(samples[0])
        with Runner(self._target) as target, Runner(OnnxRuntime()) as other:
            if why := target.capabilities.cannot_run:
                raise BisectError(f"The parts cannot be run here: {why}")
            for number, part in enumerate(self.parts, 1):
                feeds, runner = [feeds_of(part, values)], target if part.is_on_target else other
                outcome = runner.run(part.model, feeds, profiles_of(admitting(part, feeds)))
                if outcome.failure:
                    raise BisectError(f"Part {number} fails: {outcome.failure.message}")
                values |= outcome.results[0]
        return {
            x.name: cast(values[x.name], types.declared(x).dtype) for x in self._ends.graph.output
        }

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write a folder: the parts, a manifest, and run.py, which needs no trt_bisect.

        It must be absent or empty. With `overwrite`, an earlier save in it is replaced, and any
        other files stay.
        """
        entries = [
            {
                "file": f"part-{number}.onnx",
                "runtime": "target" if part.is_on_target else "onnxruntime",
                "inputs": _dtypes(part.model.graph.input),
                "outputs": _dtypes(part.model.graph.output),
                "profile": profiles_as_data([part.profile or {}])[0],
                "by_value": [
                    x.name
                    for x in part.model.graph.input
                    if ranged_by_value(x) and x.name in (part.profile or ())
                ],
                **for_script(part.model, self._settings),
            }
            for number, part in enumerate(self.parts, 1)
        ]
        manifest = {
            "format_version": FORMAT_VERSION,
            "description": self.description,
            "inputs": _dtypes(self._ends.graph.input),
            "outputs": _dtypes(self._ends.graph.output),
            "settings": self._settings,
            "parts": entries,
        }
        with new_folder(folder, _MANIFEST, overwrite=overwrite, given=self._given) as draft:
            for part, entry in zip(self.parts, entries, strict=True):
                write_model(part.model, draft / str(entry["file"]))
            (draft / "run.py").write_bytes(script("run_parts"))
            write_manifest(draft / _MANIFEST, manifest)
        return Path(folder)


def fallback_for(
    found: Parts,
    graph: Graph,
    target: Backend,
    name: str,
    settings: Mapping[str, Any] | None,
    given: frozenset[Path] = frozenset(),
) -> Fallback:
    ends = ModelProto()
    ends.graph.input.extend(graph.inputs.values())
    ends.graph.output.extend(graph.outputs.values())
    parts = [replace(x, model=external.without_spill(edit.copy(x.model))) for x in found.parts]
    return Fallback(
        describe(found, name), parts, _ends=ends, _target=target, _settings=settings, _given=given
    )


def describe(found: Parts, target: str) -> str:
    moved = words.listed([f"'{name}'" for name in found.moved])
    patches = f"In the parts for {target}, {steps(found.changes)}. " if found.changes else ""
    if found.is_by_part:
        proof = "Rounding can change the shape of the model's outputs, so each part was judged on "
        proof += f"what it was fed. {tested('Each is right', found)}"
    elif found.samples:
        proof = tested("Run in turn they are right", found)
    else:
        proof = f"Those for {target} build. Their values could not be checked here."
    proof = " ".join([proof, *unchecked(part.model for part in found.parts if part.is_on_target)])
    return (
        f"Run {moved} on ONNX Runtime and the rest on {target}, in {len(found.parts)} parts. "
        f"{patches}{proof} Get them from report.fallback, or with --save-workaround."
    )


def as_data(found: Parts, target: str) -> dict[str, Any]:
    parts = [
        {
            "runtime": "target" if part.is_on_target else "onnxruntime",
            "nodes": len(part.model.graph.node),
            "inputs": [each.name for each in part.model.graph.input],
            "outputs": [each.name for each in part.model.graph.output],
        }
        for part in found.parts
    ]
    return {"description": describe(found, target), "nodes": list(found.moved), "parts": parts}


def _dtypes(values: Iterable[ValueInfoProto]) -> dict[str, str]:
    """NumPy has no BF16, so the script holds it in FP32."""
    kinds = {value.name: types.declared(value) for value in values}
    return {
        name: "float32" if kind.element == TensorProto.BFLOAT16 else kind.dtype.name
        for name, kind in kinds.items()
    }
