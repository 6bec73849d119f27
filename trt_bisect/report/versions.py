"""What `versions` returns."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from trt_bisect.graph import walk
from trt_bisect.judge.failure_kinds import kind_of
from trt_bisect.judge.verdict import Verdict
from trt_bisect.judge.versions import Symptom, first_change, has_fault
from trt_bisect.prose import shortened
from trt_bisect.report import layout, words
from trt_bisect.report.page import render
from trt_bisect.report.report import Report
from trt_bisect.report.reproducer import Reproducer

FORMAT_VERSION = 1
_ANSWERS = {True: "yes", False: "no", None: "cannot tell"}
_LONGEST_MESSAGE = 400


@dataclass(frozen=True, eq=False)
class Version:
    target: str
    """Its product, version, GPU and settings."""
    verdict: Verdict
    """"inconclusive" if it could not be reached."""
    has_fault: bool | None
    """Whether it has the same fault. None if that cannot be told."""
    message: str = field(repr=False)
    report: Report | None = field(repr=False)


class Versions:
    """Print it, show it in a notebook, or read its attributes.

    Attributes:
        results: One for each target, with `target`, `verdict`, `has_fault`, `message` and `report`.
        first_bad: The index of the first that has the fault after one that lacks it, or None.
        first_good: The index of the first that lacks it after one that has it, or None.
        reproducer: The fault's, with the table in its bug report. None if there is no fault.
    """

    def __init__(self, outcomes: Sequence[Report | str], saved: Reproducer | None) -> None:
        """An outcome is text where a target could not be used."""
        reports = [each for each in outcomes if isinstance(each, Report)]
        faulty = [x for x in reports if x.findings and x.verdict != "inconclusive"]
        reproducer = saved or (faulty[-1].reproducer if faulty else None)
        fault = _saved(saved) if saved else faulty[-1]._symptoms[0] if faulty else None
        self._fault = saved._record.summary if saved else faulty and faulty[-1].findings[0].summary
        self._verdict = fault.verdict if fault else None
        failure, has_culprit = fault and fault.failure, bool(fault and fault.culprit)
        self._is_defect = not failure or kind_of(failure, has_culprit=has_culprit) == "defect"
        self._hints = list(dict.fromkeys(hint for each in reports for hint in each.hints))
        self._given = [file for each in reports for file in each._given]
        self.results = [_version(each, fault) for each in outcomes]
        answers = [each.has_fault for each in self.results]
        self.first_bad = first_change(answers, to=True)
        self.first_good = first_change(answers, to=False)
        self.reproducer = reproducer and replace(
            reproducer, _record=replace(reproducer._record, versions=self._public_rows())
        )

    def __str__(self) -> str:
        return f"{self._section().as_text()}\n\n{layout.text_table(self._rows())}"

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return render.fragment("versions", section=self._section(), rows=self._rows())

    def save_html(self, file: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write what a notebook shows to a file. Only with `overwrite` may it exist already."""
        return render.save(
            file, self._section().verdict, self._repr_html_(), overwrite, self._given
        )

    def to_json(self) -> str:
        keys = ("target", "verdict", "has_fault", "message")
        data = {
            "format_version": FORMAT_VERSION,
            "fault": self._fault or None,
            "hints": self._hints,
            "first_bad": self.first_bad,
            "first_good": self.first_good,
            "results": [{key: getattr(each, key) for key in keys} for each in self.results],
        }
        return json.dumps(data, indent=2)

    def _section(self) -> layout.Section:
        answers = [each.has_fault for each in self.results]
        count = f"{answers.count(True)} of {words.count(len(answers), 'target')}"
        headline = f"The fault is on {count}." if self._fault else "No target showed a fault."
        if set(answers) == {None}:
            is_built = all(each.verdict == "unchecked" for each in self.results)
            headline = (
                "Each target builds the model, but its values were not all checked."
                if is_built
                else "Nothing could be told of any target."
            )
        for index, change in ((self.first_bad, "first appears"), (self.first_good, "is gone")):
            if index is not None:
                headline += f" It {change} in {self.results[index].target}."
        step = "Report it with the reproducer, whose bug report has this table."
        if self._hints and not self._fault:
            step = "Do as the hint below says, and try again."
        elif True not in answers:
            step = "Check what could not be told below." if None in answers else "None."
        elif False in answers and len({x.target.split(" (")[0] for x in self.results}) == 1:
            step = "The release is the same throughout. Bisect on a target that has the fault."
        elif answers[-1] is False:
            step = "Move to a release that lacks it, or bisect on yours for a workaround."
        elif not self._is_defect and self.first_bad is None:  # Support that was lost is news.
            step = (
                "This is no defect. Bisect the model for the setting or workaround that it needs."
            )
        paragraphs = [("Fault", self._fault)] if self._fault else []
        paragraphs += [("Hint", hint) for hint in self._hints]
        paragraphs += [
            (f"Target {number}", shortened(each.message, _LONGEST_MESSAGE))
            for number, each in enumerate(self.results)
            if each.has_fault is None
        ]
        verdict = "inconclusive" if None in answers else "match"
        if self._verdict and True in answers:
            verdict = self._verdict
        elif verdict == "match" and any(each.verdict != "match" for each in self.results):
            verdict = next(each.verdict for each in self.results if each.verdict != "match")
        return layout.Section(verdict, headline, step, paragraphs)

    def _rows(self) -> list[list[str]]:
        rows = [
            [str(number), each.target, each.verdict, _ANSWERS[each.has_fault]]
            for number, each in enumerate(self.results)
        ]
        return [["", "Target", "Verdict", "Has the fault"], *rows]

    def _public_rows(self) -> list[list[str]]:
        """A target's settings may name nodes, which a neutral reproducer must not."""
        names = ["Target", *(x.report._release if x.report else x.target for x in self.results)]
        return [[name, *row[2:]] for name, row in zip(names, self._rows(), strict=True)]


def _version(outcome: Report | str, fault: Symptom | None) -> Version:
    if isinstance(outcome, str):
        return Version("not checked", "inconclusive", None, outcome, None)
    data = outcome._data
    answer = has_fault(fault, outcome.verdict, outcome._symptoms, has_built=outcome._has_built)
    message = " ".join([data["summary"], *(x["message"] or "" for x in data["findings"][:1])])
    return Version(data["target"], outcome.verdict, answer, message.strip(), outcome)


def _saved(saved: Reproducer) -> Symptom:
    record, nodes = saved._record, list(walk.every_node(saved.model))
    return Symptom.of(record.verdict, saved._failure, nodes, (record.culprit or {}).get("name"))
