"""Lay out labelled paragraphs, as text and as HTML."""

import html
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trt_bisect.report.words import printable

_WIDTH = 100
_LABEL_WIDTH = 16
_CELL = 'style="text-align: left; vertical-align: top"'


@dataclass(frozen=True)
class Section:
    verdict: str
    headline: str
    paragraphs: list[tuple[str, str]]

    def as_text(self) -> str:
        lines = [textwrap.fill(f"{self.verdict}: {printable(self.headline)}", _WIDTH)]
        lines += (
            textwrap.fill(
                printable(text),
                _WIDTH,
                initial_indent=f"  {label}:".ljust(_LABEL_WIDTH),
                subsequent_indent=" " * _LABEL_WIDTH,
                break_on_hyphens=False,
            )
            for label, text in self.paragraphs
        )
        return "\n".join(lines)

    def as_html(self) -> str:
        rows = "".join(
            f"<tr><th {_CELL}>{label}</th><td {_CELL}>{html.escape(text)}</td></tr>"
            for label, text in self.paragraphs
        )
        headline = f"<p><strong>{self.verdict}:</strong> {html.escape(self.headline)}</p>"
        return f"{headline}<table>{rows}</table>"


def text_table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[" ".join(printable(cell).split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def html_table(rows: Sequence[Sequence[str]]) -> str:
    def line(tag: str, row: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag} {_CELL}>{html.escape(cell)}</{tag}>' for cell in row)}</tr>"

    return f"<table>{line('th', rows[0])}{''.join(line('td', row) for row in rows[1:])}</table>"


def page(parts: Iterable[str]) -> str:
    # The classes stop notebooks from reading a name with dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
