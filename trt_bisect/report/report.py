"""What `bisect` and `compare` return."""

import html
import json
import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from onnx import NodeProto

from trt_bisect.graph import edit
from trt_bisect.loading.case import Case
from trt_bisect.report import words
from trt_bisect.report.reproducer import Reproducer, as_given, profiles_as_data
from trt_bisect.search.result import Diagnosis, Result, Verdict
from trt_bisect.trials.outcome import Stage

FORMAT_VERSION = 1
_WIDTH = 100
_LABEL_WIDTH = 16

_Paragraphs = list[tuple[str, str]]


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


class Report:
    """Print it, show it in a notebook, or read its attributes.

    Attributes:
        verdict: "match", "rounding", "overflow", "undefined", "wrong", "fails", "unchecked"
            or "inconclusive".
        stage: For "fails": "parse", "build", "run", "crash" or "timeout".
        culprit: The node at fault, or None if there is none or it is not certain.
        reproducer: A small model that was run and failed, or None.
        findings: Every independent fault, in graph order. The first sets the four above.
        hints: Mistakes in the calling code that would explain the outputs given to `compare`.
        builds: How many times the target built a model.
        log: What the target printed for the untouched model.
    """

    def __init__(
        self, result: Result, case: Case, *, target: str, reference: str, builds: int
    ) -> None:
        nodes = case.graph.nodes
        self.verdict: Verdict = result.verdict
        self.findings = [_finding(each, nodes) for each in result.diagnoses]
        first = self.findings[0] if self.findings else None
        self.stage: Stage | None = first.stage if first else None
        self.culprit: Node | None = first.culprit if first else None
        self.reproducer: Reproducer | None = first.reproducer if first else None
        self.hints = list(result.hints)
        self.builds = builds
        self.log = result.log
        self._sections = list(_sections(result, nodes))
        self._sections[-1][2].extend(_circumstances(result, case, target, reference))
        self._extra = {
            "target": target,
            "reference": reference,
            "sample": result.sample,
            "notes": [*result.notes, *case.notes],
            "findings": list(map(_finding_as_data, self.findings, result.diagnoses)),
            "differences": [asdict(d) for d in result.agreement.differences]
            if result.agreement
            else [],
        }

    def __str__(self) -> str:
        lines = []
        for verdict, headline, paragraphs in self._sections:
            if verdict:
                lines.append(textwrap.fill(f"{verdict}: {_printable(headline)}", _WIDTH))
            for label, text in paragraphs:
                lines.append(
                    textwrap.fill(
                        _printable(text),
                        _WIDTH,
                        initial_indent=f"  {label}:".ljust(_LABEL_WIDTH),
                        subsequent_indent=" " * _LABEL_WIDTH,
                        break_on_hyphens=False,
                    )
                )
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        parts = []
        for verdict, headline, paragraphs in self._sections:
            if verdict:
                parts.append(f"<p><strong>{verdict}:</strong> {html.escape(headline)}</p>")
            cell = 'style="text-align: left; vertical-align: top"'
            rows = "".join(
                f"<tr><th {cell}>{label}</th><td {cell}>{html.escape(text)}</td></tr>"
                for label, text in paragraphs
            )
            parts.append(f"<table>{rows}</table>")
        # The classes stop notebooks from reading a name with dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    def to_json(self) -> str:
        data = {
            "format_version": FORMAT_VERSION,
            "verdict": self.verdict,
            "stage": self.stage,
            "culprit": self.culprit and asdict(self.culprit),
            "summary": self._sections[0][1],
            "hints": self.hints,
            "builds": self.builds,
            **self._extra,
            "text": str(self),
        }
        return json.dumps(_json_safe(data), indent=2, allow_nan=False)


def _node(node: NodeProto) -> Node:
    return Node(node.name, node.op_type)


def _finding(found: Diagnosis, nodes: Sequence[NodeProto]) -> Finding:
    trial, piece = found.trial, found.piece
    reproducer = None
    if trial and piece:
        profile = as_given(list(piece.profiles))
        model = edit.copy(piece.model)
        reproducer = Reproducer(
            model, piece.inputs, profile, found.expected, trial.actual, trial.log
        )
    return Finding(
        found.verdict,
        trial.failure.stage if trial and trial.failure else None,
        None if found.culprit is None else _node(nodes[found.culprit]),
        reproducer,
        tuple(_node(nodes[index]) for index in found.others),
        words.headline(found, nodes),
    )


def _finding_as_data(finding: Finding, found: Diagnosis) -> dict[str, Any]:
    trial, reproducer = found.trial, finding.reproducer
    return {
        "verdict": finding.verdict,
        "stage": finding.stage,
        "culprit": finding.culprit and asdict(finding.culprit),
        "summary": finding.summary,
        "message": trial.failure.message if trial and trial.failure else found.reason,
        "differences": [asdict(each) for each in trial.wrong] if trial else [],
        "needs": [asdict(node) for node in finding.needs],
        "needs_dynamic_shape": found.needs_dynamic_shape,
        "hidden_by_marking": found.hidden_by_marking,
        "evaluator_agrees": found.evaluator_agrees,
        "repeats": found.repeats and asdict(found.repeats),
        "reproducer": reproducer
        and {
            "nodes": len(reproducer.model.graph.node),
            "profiles": profiles_as_data(reproducer.profile),
        },
    }


def _sections(result: Result, nodes: Sequence[NodeProto]) -> Iterator[tuple[str, str, _Paragraphs]]:
    for found in result.diagnoses:
        yield found.verdict, words.headline(found, nodes), list(words.details(found, nodes))
    if not result.diagnoses:
        agreement = result.agreement
        headline = result.reason or "The differences are what the target's precision explains."
        if agreement and agreement.breach:
            headline = f"The differences are only rounding, but {agreement.breach}."
        yield result.verdict, headline, list(words.agreement(agreement, nodes)) if agreement else []


def _circumstances(result: Result, case: Case, target: str, reference: str) -> _Paragraphs:
    paragraphs = [("Hint", hint) for hint in result.hints]
    paragraphs += [("Note", note) for note in (*result.notes, *case.notes)]
    if not result.diagnoses:
        paragraphs += [("Also seen", notice) for notice in words.notices(result.log)]
    inputs = words.shapes(case.samples[result.sample]) or "none"
    if len(case.samples) > 1:
        inputs = f"{len(case.samples)} samples. This is about inputs[{result.sample}]: {inputs}"
        if not result.diagnoses:
            tried = dict.fromkeys(f"({words.shapes(sample)})" for sample in case.samples)
            inputs += f". Shapes tried: {words.listed(list(tried))}"
    return [*paragraphs, ("Inputs", inputs), ("Target", target), ("Reference", reference)]


def _printable(text: str) -> str:
    """Names come from the model, and must not drive the terminal."""
    return "".join(c if c.isprintable() or c.isspace() else ascii(c)[1:-1] for c in text)


def _json_safe(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings "nan", "inf" and "-inf"."""
    if isinstance(value, dict):
        return {key: _json_safe(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_json_safe(each) for each in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
