"""The model in parts, for when no workaround exists."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onnx import ModelProto, TensorProto, ValueInfoProto

from trt_bisect.backends.base import Backend
from trt_bisect.backends.onnx_runtime import OnnxRuntime
from trt_bisect.errors import BisectError
from trt_bisect.graph import Graph, edit, external, plugins, types
from trt_bisect.graph.partition import Part, admits, feeds_of, profiles_of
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
_MOST_NAMED = 16


@dataclass(frozen=True, eq=False, repr=False)
class Fallback:
    """Runs the heavy work on the target, and the rest, with the nodes at fault, on ONNX Runtime.

    Attributes:
        description: What runs where, and how that was verified.
        parts: In running order. Each has `model`, `is_on_target` and `profile`.
        share: The share of the model's multiplications that runs on the target, from 0 to 1.
    """

    description: str
    parts: list[Part]
    share: float
    _ends: ModelProto = field(kw_only=True)
    """The inputs and outputs of the user's model, and no nodes."""
    _target: Backend = field(kw_only=True)
    _settings: Mapping[str, Any] | None = field(kw_only=True)
    _given: frozenset[Path] = field(default=frozenset(), kw_only=True)
    """The user's own files, which no save replaces."""

    def __repr__(self) -> str:
        return f"<Fallback: {words.printable(self.description)}>"

    def run(self, inputs: Any) -> Tensors:
        """Give the model's outputs by name, for one sample in any form that `bisect` takes.

        Each call builds the parts again. The script that `save` writes keeps its engines, and also
        gives the outputs that are no tensors.
        """
        samples = load_samples(Graph(self._ends), inputs, {}, [])
        if len(samples) != 1:
            raise BisectError(f"run takes one sample, and got {len(samples)}. Call it for each.")
        values = dict(samples[0])
        with Runner(self._target) as target, Runner(OnnxRuntime()) as other:
            if why := target.capabilities.cannot_run:
                raise BisectError(f"The parts cannot be run here: {why}")
            for number, part in enumerate(self.parts, 1):
                feeds = feeds_of(part, values)
                if part.is_on_target and admits(part, feeds):
                    outcome = target.run(part.model, [feeds], profiles_of(part))
                else:
                    outcome = other.run(part.model, [feeds])
                if outcome.failure:
                    raise BisectError(f"Part {number} fails: {outcome.failure.message}")
                values |= outcome.results[0]
        kinds = {x.name: types.declared(x) for x in self._ends.graph.output}
        return {name: cast(values[name], x.dtype) for name, x in kinds.items() if x.element}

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
    parts = [x if x.is_on_target else replace(x, model=plugins.spelled_out(x.model)) for x in parts]
    each = (
        f"Part {number}, on {_runtime(part, name)}, has {share:.0%} of the work: {_all(nodes)}."
        for number, (part, nodes, share) in enumerate(
            zip(parts, found.nodes, found.shares, strict=True), 1
        )
    )
    description = "\n".join([describe(found, name), *each])
    return Fallback(
        description,
        parts,
        found.share,
        _ends=ends,
        _target=target,
        _settings=settings,
        _given=given,
    )


def describe(found: Parts, target: str) -> str:
    on_target = [x for part, x in zip(found.parts, found.nodes, strict=True) if part.is_on_target]
    others = sum(map(len, found.nodes)) - sum(map(len, on_target))
    moved = words.listed([f"'{name}'" for name in found.moved])
    if more := others - len(found.moved):
        moved += f", with {words.count(more, 'other node')},"
    sentences = [
        f"Run {moved} on ONNX Runtime and the rest on {target}, in {len(found.parts)} parts.",
        f"That leaves {found.share:.0%} of the work in {words.count(len(on_target), 'engine')}.",
    ]
    if found.latencies:
        ours, alone = (f"{1e3 * seconds:.3g} ms" for seconds in found.latencies)
        sentences.append(
            f"A run takes {ours} besides the copies, and {alone} on ONNX Runtime alone."
        )
    if found.changes:
        sentences.append(f"In the parts, {steps(found.changes)}.")
    if found.is_by_part:
        sentences += (
            "The model's outputs are random, hang on a near tie or are no tensors, so each part "
            "was judged on what it was fed.",
            tested("Each is right", found),
        )
    elif found.samples:
        sentences.append(tested("Run in turn they are right", found))
    else:
        sentences.append(f"The parts for {target} build. Their values could not be checked here.")
    sentences += unchecked(part.model for part in found.parts if part.is_on_target)
    return " ".join([*sentences, "Get them from report.fallback, or with --save-workaround."])


def as_data(found: Parts, target: str) -> dict[str, Any]:
    parts = [
        {
            "runtime": "target" if part.is_on_target else "onnxruntime",
            "nodes": len(part.model.graph.node),
            "node_names": list(nodes),
            "share": share,
            "inputs": [each.name for each in part.model.graph.input],
            "outputs": [each.name for each in part.model.graph.output],
        }
        for part, nodes, share in zip(found.parts, found.nodes, found.shares, strict=True)
    ]
    seconds, alone = found.latencies or (None, None)
    return {
        "description": describe(found, target),
        "nodes": list(found.moved),
        "parts": parts,
        "share": found.share,
        "seconds": seconds,
        "seconds_on_onnxruntime": alone,
    }


def _runtime(part: Part, target: str) -> str:
    return target if part.is_on_target else "ONNX Runtime"


def _all(nodes: Sequence[str]) -> str:
    """Name the nodes of a part or, if they are many, the first and the last."""
    if len(nodes) > _MOST_NAMED:
        return f"{len(nodes)} nodes, from '{nodes[0]}' to '{nodes[-1]}'"
    return ", ".join(f"'{name}'" for name in nodes) or "only constants"


def _dtypes(values: Iterable[ValueInfoProto]) -> dict[str, str | None]:
    """Name each value's NumPy type. A sequence or a map has none, and BF16 is held in FP32."""

    def held_as(kind: types.TensorType) -> str | None:
        if not kind.element:
            return None
        return "float32" if kind.element == TensorProto.BFLOAT16 else kind.dtype.name

    return {value.name: held_as(types.declared(value)) for value in values}
