"""Lay out labelled paragraphs and tables as text."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from trt_bisect.report.words import printable

_WIDTH = 100
_LABEL_WIDTH = 16


@dataclass(frozen=True)
class Section:
    verdict: str
    headline: str
    next_step: str
    paragraphs: list[tuple[str, str]]

    def as_text(self) -> str:
        lines = [textwrap.fill(f"{self.verdict}: {printable(self.headline)}", _WIDTH)]
        lines += (
            textwrap.fill(
                printable(text),
                _WIDTH,
                initial_indent=f"  {label}: ".ljust(_LABEL_WIDTH),
                subsequent_indent=" " * _LABEL_WIDTH,
                break_on_hyphens=False,
                break_long_words="/" not in text,  # A path must stay whole, to be clicked.
            )
            for label, text in [("Next", self.next_step), *self.paragraphs]
        )
        return "\n".join(lines)


def text_table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[" ".join(printable(cell).split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
