"""What `sweep` returns."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from itertools import zip_longest
from pathlib import Path

from trt_bisect.backends.base import Capabilities
from trt_bisect.judge.verdict import WORST_FIRST, Verdict, worst
from trt_bisect.prose import shortened
from trt_bisect.report import advice, layout, words
from trt_bisect.report.data import json_safe
from trt_bisect.report.page import render
from trt_bisect.report.page.shape_map import shape_map
from trt_bisect.report.points import Point
from trt_bisect.search.result import Result
from trt_bisect.tensors import format_shape

FORMAT_VERSION = 1
_LONGEST_MESSAGE = 300


class Sweep:
    """Print it, show it in a notebook, or read its attributes.

    Attributes:
        points: One for each shape, with `shapes`, `verdict`, `relative_error`, `target_ms`,
            `reference_ms` and `message`.
        verdict: The worst of theirs. Shapes that the model itself cannot take count only if
            most are such.
        builds: How many times the target built the model.
    """

    def __init__(
        self,
        points: Sequence[Point],
        target: Capabilities,
        reference: Capabilities,
        builds: int,
        results: Sequence[Result] = (),
        notes: Sequence[str] = (),
        given: frozenset[Path] = frozenset(),
    ) -> None:
        self.points = list(points)
        verdicts, obstacles = (x.verdict for x in points), (x.obstacle for x in results)
        self.verdict: Verdict = worst(list(zip_longest(verdicts, obstacles)))
        faults = (found for x in results if x.verdict == self.verdict for found in x.diagnoses)
        self._lead = next((f"{words.headline(found, target.name)} " for found in faults), "")
        self._is_stopped = any(each.stopped for each in results)
        self.builds, self._notes, self._given = builds, notes, given
        latency = "" if target.cannot_run else f" Latency: {target.timing}."
        self._target = f"{target.description}.{latency}"
        self._reference = (
            f"{reference.description}, with FP16 and BF16 as FP32. Latency: {reference.timing}."
        )

    def __str__(self) -> str:
        return f"{self._section().as_text()}\n\n{layout.text_table(self._rows())}"

    __repr__ = __str__

    def _repr_html_(self) -> str:
        worst_last = sorted(self.points, key=lambda each: -WORST_FIRST.index(each.verdict))
        grid = shape_map(worst_last)
        return render.fragment("sweep", section=self._section(), map=grid, rows=self._rows())

    def save_html(self, file: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write what a notebook shows to a file. Only with `overwrite` may it exist already."""
        return render.save(file, self.verdict, self._repr_html_(), overwrite, self._given)

    def to_json(self) -> str:
        data = {
            "format_version": FORMAT_VERSION,
            "verdict": self.verdict,
            "builds": self.builds,
            "target": self._target,
            "reference": self._reference,
            "notes": list(self._notes),
            "points": [asdict(point) for point in self.points],
        }
        return json.dumps(json_safe(data), indent=2, allow_nan=False)

    def _section(self) -> layout.Section:
        counts = Counter(point.verdict for point in self.points)
        shares = ", ".join(f"{counts[each]} {each}" for each in WORST_FIRST if counts[each])
        first = {point.verdict: point.message for point in reversed(self.points) if point.message}
        paragraphs = [
            (verdict.title(), shortened(text, _LONGEST_MESSAGE)) for verdict, text in first.items()
        ]
        paragraphs += [("Target", self._target), ("Reference", self._reference)]
        paragraphs.append(("Note", "The inputs were generated. Latencies are warmed-up medians."))
        paragraphs += [("Note", note) for note in self._notes]
        headline = f"{self._lead}Of {words.count(len(self.points), 'shape')}: {shares}."
        step = advice.for_sweep(self.verdict)
        if self._is_stopped and self.verdict == "inconclusive":
            step = "Let it run for longer, or pass fewer `shapes`."
        return layout.Section(self.verdict, headline, step, paragraphs)

    def _rows(self) -> list[list[str]]:
        columns = words.varied_inputs([point.shapes for point in self.points])
        heads = [words.listed(names, 1 if len(names) > 2 else 2) for names in columns]
        rows = [[*heads, "Verdict", "Relative error", "Target ms", "Reference ms"]]
        for point in sorted(self.points, key=lambda each: list(each.shapes.values())):
            figures = (point.relative_error, point.target_ms, point.reference_ms)
            shapes = (format_shape(point.shapes[names[0]]) for names in columns)
            rows.append(
                [*shapes, point.verdict, *("" if x is None else f"{x:.3g}" for x in figures)]
            )
        return rows
