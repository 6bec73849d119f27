"""Decide whether a model passes, and say why in a line."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias

from trt_bisect.command import output
from trt_bisect.command.gate.baseline import Baseline, paired
from trt_bisect.prose import shortened
from trt_bisect.report.report import Report
from trt_bisect.report.standing import Standing
from trt_bisect.report.words import count, listed, printable

Status: TypeAlias = Literal["passed", "known", "failed", "undecided", "error", "not run"]
EXIT_STATUS: dict[Status, int] = {
    "passed": 0,
    "known": 0,
    "failed": output.FAULT,
    "undecided": output.UNDECIDED,
    "error": output.BAD_INPUT,
    "not run": output.INTERRUPTED,
}


@dataclass(frozen=True)
class Ruling:
    """Holds what came of one model. It keeps no report, which may hold gigabytes."""

    model: Path
    status: Status
    reason: str
    details: str = ""
    """The report's text, or a traceback."""
    report: dict[str, Any] | None = None
    new_causes: Sequence[int] = field(default_factory=list)
    seconds: float = 0.0

    def __str__(self) -> str:
        line = f"{self.model}: {self.reason}"
        return f"{self.status:<{max(map(len, EXIT_STATUS))}}  {printable(' '.join(line.split()))}"

    def as_data(self) -> dict[str, Any]:
        return {
            "model": str(self.model),
            "status": self.status,
            "reason": self.reason,
            "new_causes": list(self.new_causes),
            "seconds": round(self.seconds, 3),
        }


def rule(model: Path, report: Report, baseline: Baseline | None, *, build_only: bool) -> Ruling:
    found, data = report._standing, json.loads(report.to_json())
    known = paired(baseline.causes(model) if baseline else (), found.causes).values()
    new = [index for index in range(len(found.causes)) if index not in known]
    ruling = Ruling(model, "passed", "", str(report), data, new)
    summary = f"{report.verdict}: {shortened(data['summary'])}"
    status: Status = "passed"
    if report.verdict == "match":
        reason = f"It matches{_limits(found, has_run=True)}."
    elif build_only and found.has_built:
        reason = f"It builds{_limits(found, has_run=False)}."
        reason += f" {shortened(data['summary'])}" if data["model_fault"] else ""
    elif output.exit_status(report.verdict) == output.UNDECIDED:
        status, reason = "undecided", summary
    elif not found.causes:
        status, reason = "failed", summary
    elif new:
        status, reason = "failed", _causes(report, new, "new cause" if baseline else "cause")
    else:
        assert baseline
        status, reason = _all_known(report, is_accepted=baseline.accepts_open_list(model, found))
    if baseline and not new and (gone := baseline.gone(model, found, report.verdict)):
        reason += f" No longer seen: {count(len(gone), 'known cause')}. Use --update-baseline."
    return replace(ruling, status=status, reason=reason)


def _all_known(report: Report, *, is_accepted: bool) -> tuple[Status, str]:
    """Rule on a model whose listed causes are all known, but may not be all that it has."""
    found = report._standing
    known = _named(report, range(len(found.causes)), "known cause")
    if found.is_complete:
        return "known", known
    if is_accepted:
        return "known", f"{known} There may be more, but the graph is the one that was accepted."
    why = "the search could not check all of the model. See its report."
    if found.graph:
        why = "the graph or its build is not the one that was accepted. Use --update-baseline."
    elif not found.is_settled:
        why = "the search was cut short, or the model itself is at fault. See its report."
    return "undecided", f"{known} A new one may lie behind, since {why}"


def _causes(report: Report, positions: Sequence[int], noun: str) -> str:
    lead = _named(report, positions, noun) if len(positions) > 1 else f"1 {noun}:"
    return f"{lead} {report.causes[positions[0]].summary}"


def _named(report: Report, positions: Sequence[int], noun: str) -> str:
    ops = [report._standing.causes[index].op or "no known node" for index in positions]
    return f"{count(len(ops), noun)}, at {listed(ops)}."


def _limits(found: Standing, *, has_run: bool) -> str:
    """Say what a pass rests on, where that is less than the user may think."""
    inputs = ", on generated inputs" if has_run and found.lacks_inputs else ""
    return inputs + (", with no profile given for its dynamic shapes" * found.lacks_profile)
