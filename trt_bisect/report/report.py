"""What `bisect` and `compare` return."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from onnx import NodeProto

from trt_bisect.backends.base import Backend, Capabilities
from trt_bisect.graph import edit, profiles
from trt_bisect.graph.index import Graph
from trt_bisect.loading.case import Case
from trt_bisect.report import data, layout, words, workaround
from trt_bisect.report.layout import Section
from trt_bisect.report.record import DEFAULT_SETTINGS, Record, this_system
from trt_bisect.report.reproducer import Reproducer, as_given
from trt_bisect.search.result import Diagnosis, Result, Verdict
from trt_bisect.trials.outcome import Stage

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Node:
    name: str
    op_type: str


@dataclass(frozen=True, eq=False)
class Finding:
    """One independent fault."""

    verdict: Verdict
    stage: Stage | None
    culprit: Node | None
    reproducer: Reproducer | None
    needs: tuple[Node, ...] = field(repr=False)
    """The reproducer's other nodes."""
    summary: str = field(repr=False)
    is_minimal: bool = field(repr=False)
    """Whether no single node can be removed from the reproducer."""


@dataclass(frozen=True)
class Sides:
    """What a result was made with."""

    target: Capabilities
    reference: Capabilities
    builds: int = 0
    backend: Backend | None = None
    timeout: float | None = None


class Report:
    """Print it, show it in a notebook, or read its attributes.

    Attributes:
        verdict: "match", "rounding", "overflow", "undefined", "wrong", "fails", "unchecked"
            or "inconclusive".
        stage: For "fails": "parse", "build", "run", "crash" or "timeout".
        culprit: The node at fault, or None if there is none or it is not certain.
        reproducer: A small model that was run and failed, or None.
        findings: Every independent fault, in graph order. The first sets the four above.
        workaround: A change with which the whole model agreed, or None.
        hints: Mistakes in the calling code that would explain the outputs given to `compare`.
        builds: How many times the target built a model.
        log: What the target printed for the untouched model.
    """

    def __init__(self, result: Result, case: Case, sides: Sides) -> None:
        for found in result.diagnoses:
            found.nodes = found.nodes or case.graph.nodes
        self._sections = _sections(result, case, sides)
        self._data = _as_data(result, case, sides, self._sections)
        self.verdict: Verdict = result.verdict
        self.findings = [_finding(each, sides, self._data) for each in result.diagnoses]
        first = self.findings[0] if self.findings else None
        self.stage: Stage | None = first.stage if first else None
        self.culprit: Node | None = first.culprit if first else None
        self.reproducer: Reproducer | None = first.reproducer if first else None
        self.workaround: workaround.Workaround | None = None
        if result.fix and sides.backend:
            self.workaround = workaround.workaround_for(result.fix, case.graph.model, sides.backend)
        self.hints = list(result.hints)
        self.builds = sides.builds
        self.log = result.log

    def __str__(self) -> str:
        return str(self._data["text"])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return layout.page(section.as_html() for section in self._sections)

    def to_json(self) -> str:
        return json.dumps(self._data, indent=2, allow_nan=False)


def _node(node: NodeProto) -> Node:
    return Node(node.name, node.op_type)


def _finding(found: Diagnosis, sides: Sides, report: dict[str, Any]) -> Finding:
    reproducer = None
    if found.neutral:
        reproducer = _neutral_reproducer(found.neutral.diagnosis, list(found.neutral.kept), sides)
    elif found.piece and not found.is_withheld:
        reproducer = _reproducer(found, sides, report)
    return Finding(
        found.verdict,
        found.trial.failure.stage if found.trial and found.trial.failure else None,
        None if found.culprit is None else _node(found.nodes[found.culprit]),
        reproducer,
        tuple(_node(found.nodes[index]) for index in found.others),
        words.headline(found),
        found.is_minimal,
    )


def _neutral_reproducer(found: Diagnosis, kept: list[str], sides: Sides) -> Reproducer:
    """Its report is about the neutral model alone, so it cannot hold a name from the other."""
    assert found.piece
    piece = found.piece
    case = Case(Graph(piece.model), [piece.inputs], list(piece.profiles), [])
    result = Result(found.verdict, [found])
    # The target's description would give away the names of plugins, nodes and functions.
    unnamed = replace(
        sides.target, description=sides.target.environment.get("tensorrt", "the target")
    )
    sides = replace(sides, target=unnamed)
    return _reproducer(
        found, sides, _as_data(result, case, sides, _sections(result, case, sides)), kept
    )


def _reproducer(
    found: Diagnosis, sides: Sides, report: dict[str, Any], kept: list[str] | None = None
) -> Reproducer:
    assert found.piece and found.trial
    piece, trial, failure = found.piece, found.trial, found.trial.failure
    declarations = {value.name: value for value in piece.model.graph.input}
    active = profiles.first_admitting(piece.profiles, declarations, piece.inputs) or 0
    ranged = piece.profiles[active] if piece.profiles else {}
    settings = dict(sides.target.settings or DEFAULT_SETTINGS)
    present = {node.name for node in piece.model.graph.node}
    settings["fp32_nodes"] = [name for name in settings["fp32_nodes"] if name in present]
    record = Record(
        found.verdict,
        words.headline(found),
        list(words.details(found, of_reproducer=True)),
        data.culprit_as_data(found),
        failure.phase if failure else None,
        sides.timeout if failure and failure.stage == "timeout" else None,
        sides.target.description,
        sides.reference.description,
        {**sides.target.environment, **this_system()},
        settings,
        active,
        {name: profiles.extent(declarations[name], piece.inputs[name]) for name in ranged},
        kept,
    )
    return Reproducer(
        edit.copy(piece.model),
        piece.inputs,
        as_given(list(piece.profiles)),
        found.expected,
        trial.actual,
        found.allowance,
        trial.log,
        _record=record,
        _report=report,
    )


def _as_data(result: Result, case: Case, sides: Sides, sections: list[Section]) -> dict[str, Any]:
    findings = [data.finding_as_data(each) for each in result.diagnoses]
    fix = result.fix
    content: dict[str, Any] = data.json_safe(
        {
            "format_version": FORMAT_VERSION,
            "verdict": result.verdict,
            "stage": findings[0]["stage"] if findings else None,
            "culprit": findings[0]["culprit"] if findings else None,
            "summary": sections[0].headline,
            "hints": result.hints,
            "builds": sides.builds,
            "target": sides.target.description,
            "reference": sides.reference.description,
            "sample": result.sample,
            "notes": [*result.notes, *case.notes],
            "findings": findings,
            "differences": list(map(asdict, result.agreement.differences))
            if result.agreement
            else [],
            "workaround": fix
            and {
                "description": workaround.describe(fix),
                "patches_model": fix.model is not None,
                "options": dict(fix.options),
                "profiles": data.profiles_as_data(fix.profiles),
            },
            "text": "\n".join(section.as_text() for section in sections),
        }
    )
    return content


def _sections(result: Result, case: Case, sides: Sides) -> list[Section]:
    sections = [
        Section(x.verdict, words.headline(x), list(words.details(x))) for x in result.diagnoses
    ]
    if not sections:
        agreement = result.agreement
        headline = result.reason or "The differences are what the target's precision explains."
        if agreement and agreement.breach:
            headline = f"The differences are only rounding, but {agreement.breach}."
        paragraphs = list(words.agreement(agreement, case.graph.nodes)) if agreement else []
        sections.append(Section(result.verdict, headline, paragraphs))
    sections[-1].paragraphs.extend(_circumstances(result, case, sides))
    return sections


def _circumstances(result: Result, case: Case, sides: Sides) -> Iterator[tuple[str, str]]:
    if result.fix:
        yield "Workaround", workaround.describe(result.fix)
    elif result.fixes_tried:
        yield "Workaround", workaround.describe_tried(result.fixes_tried)
    yield from (("Hint", hint) for hint in result.hints)
    yield from (("Note", note) for note in (*result.notes, *case.notes))
    if not result.diagnoses:
        yield from (("Also seen", notice) for notice in words.notices(result.log))
    inputs = words.shapes(case.samples[result.sample]) or "none"
    if len(case.samples) > 1:
        which = "" if case.is_generated else f" inputs[{result.sample}]:"
        inputs = f"{len(case.samples)} samples. This is about{which} {inputs}"
        if not result.diagnoses:
            tried = dict.fromkeys(f"({words.shapes(sample)})" for sample in case.samples)
            inputs += f". Shapes tried: {words.listed(list(tried))}"
    yield "Inputs", inputs
    yield "Target", sides.target.description
    yield "Reference", sides.reference.description
