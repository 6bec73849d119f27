"""Fit a report's paragraphs on one screen, by cutting those that matter least."""

import re
from collections import Counter
from collections.abc import Collection

from trt_bisect.report import layout, words
from trt_bisect.report.story import Story

MOST_LINES = 40
# The cheapest lines are printed. Each label has the cost of a paragraph's first line, and what
# each further line adds. A label's next paragraph costs one more, so that no kind takes all room.
_COSTS = {
    "": (-9, 1),
    "Next": (-6, 1.5),
    **dict.fromkeys(("Workaround", "Fallback", "Checked", "Hint"), (-3, 1)),
    **dict.fromkeys(("Cause", "More causes"), (-5, 6)),
    **dict.fromkeys(("Message", "Why", "No culprit", "Error", "Neutral"), (0, 1)),
    **dict.fromkeys(("Note", "Not checked", "Target", "Source", "At", "Trigger"), (1, 1)),
}
_USUAL_COST = (3, 1)
_LINES_OF_A_CAUSE = 3
# These are our own sentences, whose lists of names have no bound but the model's size.
_WITH_LISTS = ("Workaround", "Fallback", "Checked", "Note")


def fitted(story: Story, paths: Collection[str], *, has_findings: bool) -> str:
    """Give a story's gist in at most `MOST_LINES` lines, and say where to find what is left out.

    `paths` are those of source files, which are never split.
    """
    paragraphs = [*story.gist, *story.circumstances]
    brief = [(x, words.counted(text) if x in _WITH_LISTS else text) for x, text in paragraphs]
    costs, seen = list[tuple[float, int]](), Counter[str]()
    for number, (label, text) in enumerate(brief):
        kind = re.sub(r" \d+$", "", label)
        first, further = _COSTS.get(kind, _USUAL_COST)
        length = len(layout.lines(label, text, paths=paths))
        length = min(length, _LINES_OF_A_CAUSE) if kind == "Cause" else length
        costs += ((first + seen[label] + line * further, number) for line in range(length))
        seen[label] += 1
    is_gist_all = len(story.sections) == 1 and not story.tried
    is_whole = is_gist_all and brief == paragraphs and len(costs) <= MOST_LINES
    where = "print(report.findings[i]), " * has_findings + "the page (--html) and the JSON (--json)"
    rest = [] if is_whole else layout.lines("More", f"The rest is in {where}.")
    room = Counter(number for _, number in sorted(costs)[: MOST_LINES - len(rest)])
    shown = (layout.lines(*brief[number], room[number], paths) for number in sorted(room))
    return "\n".join([*(line for each in shown for line in each), *rest])
