"""Lay out labelled paragraphs and tables as text."""

import re
import textwrap
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from trt_bisect.prose import CUT, shortened
from trt_bisect.report.words import printable

_WIDTH = 100
_LABEL_WIDTH = 16
# It stands for a space at which no line may end. Printable text has none of its own.
_GLUE = "\0"
_WHOLE_SENTENCES = re.compile(r"(?s).*\.(?= [A-Z])")


@dataclass(frozen=True)
class Section:
    verdict: str
    headline: str
    next_step: str
    paragraphs: list[tuple[str, str]]

    @property
    def lead(self) -> list[tuple[str, str]]:
        """Give the headline, which has no label, and the next step."""
        return [("", f"{self.verdict}: {self.headline}"), ("Next", self.next_step)]

    def as_text(self) -> str:
        return "\n".join(line for each in (*self.lead, *self.paragraphs) for line in lines(*each))


def lines(label: str, text: str, most: int | None = None, paths: Collection[str] = ()) -> list[str]:
    """Wrap a paragraph, and cut it to `most` lines after a sentence or a word.

    No line ends inside one of `paths`, since only a whole one can be clicked or scrubbed.
    """
    text = printable(text)
    for path in paths:
        text = text.replace(path, path.replace(" ", _GLUE))
    wrapped = _wrapped(label, text)
    if most is not None and len(wrapped) > most:
        kept = shortened(text, min(most * _WIDTH, len(text) - 1))
        while len(_wrapped(label, kept)) > most and len(kept) > len(CUT) + 1:
            kept = shortened(text, len(kept) - 1)
        # Half a sentence may mislead, so it goes unless that would waste much of the room.
        sentences = _WHOLE_SENTENCES.match(kept)
        if sentences and 2 * sentences.end() > len(kept):
            kept = sentences[0] + CUT
        wrapped = _wrapped(label, kept)[:most]
    return [line.replace(_GLUE, " ") for line in wrapped]


def _wrapped(label: str, text: str) -> list[str]:
    if not label:
        return textwrap.wrap(text, _WIDTH)
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=f"  {label}: ".ljust(_LABEL_WIDTH),
        subsequent_indent=" " * _LABEL_WIDTH,
        break_on_hyphens=False,
        break_long_words="/" not in text,  # A path must stay whole, to be clicked.
    )


def text_table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[" ".join(printable(cell).split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
