"""What `bisect` and `compare` return."""

import json
import os
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from onnx import ModelProto, NodeProto

from trt_bisect.backends.base import Capabilities
from trt_bisect.backends.earlier import NO_CALLS
from trt_bisect.errors import BisectError
from trt_bisect.graph import edit, external, profiles
from trt_bisect.graph.index import Graph
from trt_bisect.graph.sources import Source, source_of
from trt_bisect.judge import Flaw, Obstacle
from trt_bisect.judge.verdict import Verdict
from trt_bisect.loading.case import Case
from trt_bisect.report import (
    accuracy,
    causes,
    conversion,
    data,
    fallback,
    screen,
    sources,
    words,
    workaround,
)
from trt_bisect.report.layers import Layer, TensorRecord, Values
from trt_bisect.report.model_file import save_model
from trt_bisect.report.page import render
from trt_bisect.report.page.before_and_after import before_and_after
from trt_bisect.report.page.curves import curves
from trt_bisect.report.page.figures import Figures, report_html
from trt_bisect.report.record import DEFAULT_SETTINGS, Record, this_system
from trt_bisect.report.reproducer import Reproducer, as_given
from trt_bisect.report.settings import only_for
from trt_bisect.report.standing import standing
from trt_bisect.report.story import Sides, Story, tell
from trt_bisect.search.result import INTERRUPTED, Diagnosis, Result
from trt_bisect.tensors import shapes_of
from trt_bisect.trials.outcome import Stage

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Node:
    name: str
    op_type: str
    source: Source | None = field(default=None, compare=False, repr=False)
    """Its `file`, `line` and `module` in the PyTorch code, if the exporter left any."""


@dataclass(frozen=True, eq=False)
class Finding:
    """One independent fault. Print it for all its details."""

    verdict: Verdict
    stage: Stage | None
    culprit: Node | None
    reproducer: Reproducer | None
    needs: tuple[Node, ...] = field(repr=False)
    """The reproducer's other nodes."""
    summary: str = field(repr=False)
    is_minimal: bool = field(repr=False)
    """Whether no single node can be removed from the reproducer."""
    _text: str = field(default="", repr=False, kw_only=True)

    def __str__(self) -> str:
        return self._text


@dataclass(frozen=True, eq=False)
class Cause:
    """What goes wrong in the same way at one node or more."""

    summary: str
    nodes: list[str]
    """Every node at which it was seen, by name."""
    finding: Finding = field(repr=False)
    """Its first finding, which has the reproducer."""


class Report:
    """Print it, show it in a notebook, or read its attributes.

    Attributes:
        verdict: "match", "rounding", "overflow", "undefined", "wrong", "fails", "unchecked"
            or "inconclusive".
        stage: For "fails": "parse", "build", "run", "crash" or "timeout".
        culprit: The node at fault, or None if there is none or it is not certain.
        reproducer: A small model that was run and failed, or None.
        findings: Every independent fault, in graph order. The first sets the four above.
        causes: The faults grouped by cause, each with every node at which it occurs.
        is_complete: False whenever there may be faults that are not listed.
        kernels: Those of the reproducer's engine, the culprit's first. Each has `name`, `tactic`
            and `nodes`. Empty if no engine was loaded, or the target is not TensorRT.
        workaround: A change with which the whole model agreed, or None.
        fallback: With no workaround, the model in parts that agreed, or None.
        hints: Mistakes in the calling code that would explain the outputs given to `compare`,
            or those of a function.
        builds: How many times the target built a model.
        log: What the target printed for the untouched model.
    """

    def __init__(self, result: Result, case: Case, sides: Sides) -> None:
        self._story = tell(result, case, sides)
        self._data = _as_data(result, case, sides, self._story)
        self.verdict: Verdict = result.verdict
        self._given, self._model = case.files, external.Lasting(case.graph.model)
        self.findings = [
            _finding(found, result, sides, self._data, case, self._story.of_finding(number))
            for number, found in enumerate(result.diagnoses)
        ]
        first = self.findings[0] if self.findings else None
        self.stage: Stage | None = first.stage if first else None
        self.culprit: Node | None = first.culprit if first else None
        self.reproducer: Reproducer | None = first.reproducer if first else None
        self.kernels = list(result.diagnoses[0].kernels) if first else []
        self.workaround: workaround.Workaround | None = None
        if result.fix and sides.backend:
            self.workaround = workaround.workaround_for(result.fix, case, sides.backend)
        self.fallback: fallback.Fallback | None = None
        if result.fallback and sides.backend:
            self.fallback = fallback.fallback_for(
                result.fallback,
                case.graph,
                sides.backend,
                sides.target.name,
                sides.target.settings,
                case.files,
            )
        self._before_and_after = before_and_after(result, case, sides.target.name)
        self._curves = curves(result)
        self.hints = list(result.hints)
        self.builds, self._counts = sides.builds, sides.counts
        self.log = result.log
        self._symptoms = [each.symptom for each in result.diagnoses]
        self._is_interrupted = result.stopped == INTERRUPTED
        self._has_built = result.obstacle in (Obstacle.CANNOT_RUN, Obstacle.DUMMY_SCALES)
        about = sides.target.environment
        self._release = _unnamed(sides.target) + (
            f" (GPU: {about['gpu']})" if "gpu" in about else ""
        )
        if built_for := (sides.target.settings or {}).get("compute_capability"):
            self._release += f", built for {built_for}"
        pairs = list(zip(result.diagnoses, self.findings, strict=True))
        self.causes = [
            Cause(each["summary"], list(each["nodes"]), self.findings[each["finding"]])
            for each in self._data["causes"]
        ]
        self.is_complete = result.is_complete
        self._standing = standing(result, case, sides)
        blamed = (found.inside or finding.culprit for found, finding in pairs)
        culprits = {x.name for x in blamed if x}.union(*(cause.nodes for cause in self.causes))
        self._tensors = TensorRecord(case.graph, result, culprits)
        self._figures = [
            Figures(
                None if found.blame.is_set_up else finding.reproducer,
                result.as_the_user_has_it(found),
            )
            for found, finding in pairs
        ]

    def __str__(self) -> str:
        return str(self._data["text"])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return report_html(
            self._story, self._figures, self.layers, self._before_and_after, self._curves
        )

    def save_html(self, file: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write what a notebook shows to a file. Only with `overwrite` may it exist already."""
        return render.save(file, self.verdict, self._repr_html_(), overwrite, self._given)

    @cached_property
    def model(self) -> ModelProto:
        """The ONNX model that the verdict is about: a copy of yours, or your module's export."""
        return self._model.copy()

    def _save_model(self, file: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        return save_model(self.model, file, overwrite, self._given)

    @cached_property
    def layers(self) -> list[Layer]:
        """The errors of each tensor that both sides gave, in running order."""
        return list(self._tensors.layers())

    def to_pandas(self) -> Any:
        """`layers` as a DataFrame."""
        try:
            import pandas
        except ImportError:
            raise BisectError("pandas is not installed. Install it, or read `layers`.") from None
        table = pandas.DataFrame(map(vars, self.layers), columns=[x.name for x in fields(Layer)])
        floats = dict.fromkeys(("own_error", "allowance", "inherited_error"), float)
        return table.astype({**floats, "line": "Int64"})

    def values(self, tensor: str) -> Values:
        """The reference's and the target's array, as `(expected, actual)`. Either may be None.

        The target's inner tensors are those of the marked run.
        """
        return self._tensors.values(tensor)

    def to_json(self) -> str:
        return json.dumps(self._data, indent=2, allow_nan=False)


def _node(node: NodeProto) -> Node:
    return Node(node.name, node.op_type, source_of(node))


def _finding(
    found: Diagnosis, result: Result, sides: Sides, report: dict[str, Any], case: Case, text: str
) -> Finding:
    reproducer = None
    if found.neutral:
        reproducer = _neutral_reproducer(found.neutral[0], list(found.neutral[1]), sides)
    elif found.test_case and not found.is_withheld:
        reproducer = _reproducer(found, result, sides, report)
    return Finding(
        found.verdict,
        found.trial.failure.stage if found.trial and found.trial.failure else None,
        None if found.culprit is None else _node(found.culprit),
        reproducer and replace(reproducer, _given=case.files),
        tuple(map(_node, found.others)),
        words.headline(found, sides.target.name),
        found.is_minimal,
        _text=text,
    )


def _unnamed(target: Capabilities) -> str:
    """Its description would give away the names of plugins, nodes and functions."""
    kind = "a Python function" if target.is_function else target.name
    return target.environment.get("tensorrt", kind)


def _neutral_reproducer(found: Diagnosis, kept: list[str], sides: Sides) -> Reproducer:
    """Its report is about the neutral model alone, so it cannot hold a name from the other."""
    assert found.test_case
    test_case = found.test_case
    case = Case(Graph(test_case.model), [test_case.inputs], list(test_case.profiles), [])
    result = Result([found])
    sides = replace(sides, target=replace(sides.target, description=_unnamed(sides.target)))
    return _reproducer(
        found, result, sides, _as_data(result, case, sides, tell(result, case, sides)), kept
    )


def _reproducer(
    found: Diagnosis,
    result: Result,
    sides: Sides,
    report: dict[str, Any],
    kept: list[str] | None = None,
) -> Reproducer:
    assert found.test_case and found.trial
    test_case, trial, failure = found.test_case, found.trial, found.trial.failure
    declarations = {value.name: value for value in test_case.model.graph.input}
    active = profiles.first_admitting(test_case.profiles, declarations, test_case.inputs) or 0
    ranged = test_case.profiles[active] if test_case.profiles else {}
    settings = only_for(test_case.model, sides.target.settings or DEFAULT_SETTINGS)
    earlier = found.evidence.earlier or NO_CALLS
    calls = earlier.calls(test_case.model, test_case.inputs, test_case.profiles)
    record = Record(
        found.verdict,
        words.headline(found, sides.target.name),
        list(words.details(found, result, sides.target.name, of_reproducer=True)),
        data.culprit_as_data(found),
        failure.phase if failure else None,
        sides.timeout if failure and failure.stage == "timeout" else None,
        sides.target.description,
        sides.reference.description,
        {**this_system(), **sides.target.environment},
        settings,
        active,
        {name: profiles.extent(declarations[name], test_case.inputs[name]) for name in ranged},
        kept,
        earlier_calls=len(calls),
        earlier_steps=list(earlier.steps),
    )
    return Reproducer(
        edit.copy(test_case.model),
        test_case.inputs,
        as_given(list(test_case.profiles)),
        found.expected,
        trial.actual,
        found.allowance,
        trial.log,
        calls,
        _record=record,
        _report=report,
    )


def _flaw_as_data(flaw: Flaw) -> dict[str, Any]:
    node = flaw.node and data.node_as_data(flaw.node)
    return {"kind": flaw.kind, "node": node, "cause": flaw.cause, "shapes": dict(flaw.shapes)}


def _as_data(result: Result, case: Case, sides: Sides, story: Story) -> dict[str, Any]:
    findings = [
        data.finding_as_data(found, sides.target.name) | {"next_step": section.next_step}
        for found, section in zip(result.diagnoses, story.sections, strict=False)
    ]
    fix = result.fix
    content: dict[str, Any] = data.json_safe(
        {
            "format_version": FORMAT_VERSION,
            "verdict": result.verdict,
            "stage": findings[0]["stage"] if findings else None,
            "culprit": findings[0]["culprit"] if findings else None,
            "summary": story.lead.headline,
            "next_step": story.lead.next_step,
            "hints": list(result.hints),
            "builds": sides.builds,
            "runs": result.agreement.runs if result.agreement else None,
            "target": sides.target.description,
            "reference": sides.reference.description,
            "sample": result.sample if result.sample < len(case.samples) else 0,
            "is_sample_right": list(result.is_sample_right),
            "input_shapes": shapes_of(case.every_sample[result.sample]),
            "other_shapes": list(map(shapes_of, case.made_up_samples)),
            "model_fault": result.flaw and _flaw_as_data(result.flaw),
            "notes": story.notes,
            "skipped": [data.node_as_data(node) for node in result.skipped],
            "findings": findings,
            "causes": [
                {
                    "summary": causes.summary(group, sides.target.name),
                    "nodes": causes.nodes(group),
                    "sources": sources.as_data(case.graph, causes.nodes(group)),
                    "finding": result.diagnoses.index(group[0]),
                }
                for group in result.causes
            ],
            "kernels": findings[0]["kernels"] if findings else [],
            "is_complete": result.is_complete,
            "differences": list(map(asdict, result.differences)),
            **({"scales": accuracy.scales_as_data(result.scales)} if result.scales else {}),
            "accuracy": result.accuracy and accuracy.as_data(result.accuracy),
            "conversion": result.conversion and conversion.as_data(result.conversion, case.graph),
            "workaround": fix
            and {
                "description": workaround.describe(fix),
                "patches_model": fix.model is not None,
                "nodes": list(fix.nodes),
                "sources": sources.as_data(case.graph, fix.nodes),
                "slowdown": fix.slowdown,
                "repair": fix.repair and accuracy.repair_as_data(fix.repair),
                "options": workaround.public(fix.options),
                "profiles": data.profiles_as_data(fix.profiles),
            },
            "fallback": result.fallback and fallback.as_data(result.fallback, sides.target.name),
            "tried": story.tried,
            "details": [each.paragraphs for each in story.sections],
        }
    )
    paths = sorted(set(sources.files_in(content)), key=len, reverse=True)
    return content | {"text": screen.fitted(story, paths, has_findings=bool(findings))}
