"""Faults grouped by cause, in words."""

from collections.abc import Sequence

from trt_bisect.graph import Graph
from trt_bisect.prose import shortened
from trt_bisect.report import sources, words
from trt_bisect.report.layout import Section
from trt_bisect.search.result import Diagnosis, Result

_LONGEST_MESSAGE = 240
_MOST_NAMED = 24


def nodes(group: Sequence[Diagnosis]) -> list[str]:
    """The parser names the If, Loop or call that holds a culprit. The culprit says more."""
    names: list[str] = []
    for found in (each for each in group if each.culprit is not None):
        assert found.culprit
        inner = {found.inside.name: found.culprit.name} if found.inside else {}
        names += (inner.get(name, name) for name in (*found.occurs_at, found.culprit.name))
    return list(dict.fromkeys(names))


def summary(group: Sequence[Diagnosis], target: str) -> str:
    found = group[0]
    if found.culprit is None:
        return words.headline(found, target)
    ops = found.culprit.op_type
    if found.verdict == "wrong" and found.evidence.confirmed.marking.may_start_earlier:
        ops += (
            f" together with {words.listed(list(dict.fromkeys(x.op_type for x in found.others)))}"
        )
    where = f"{ops}, at {words.count(len(nodes(group)), 'node')}"
    if failure := found.trial.failure if found.trial else None:
        message = shortened(" ".join(failure.message.split()), _LONGEST_MESSAGE)
        return f"{where}, while {words.GERUNDS[failure.phase]}: {message}"
    what = {"overflow": "a value does not fit in its type", "undefined": "the result is undefined"}
    return f"{where}: {what.get(found.verdict, 'wrong values')}."


def overview(result: Result, graph: Graph, target: str) -> Section | None:
    """None if there is just one node to tell of."""
    groups = result.causes
    total = len({name for group in groups for name in nodes(group)})
    if total <= 1 and len(groups) <= 1:
        return None
    paragraphs = []
    for number, group in enumerate(groups, 1):
        paragraphs.append((f"Cause {number}", summary(group, target)))
        if names := [f"'{name}'" for name in nodes(group)]:
            paragraphs.append(("At", words.listed(names, _MOST_NAMED)))
        if places := sources.briefly(sources.of_nodes(graph, nodes(group))):
            paragraphs.append(("Source", words.listed(places)))
    what = "stop" if result.verdict == "fails" else "spoil"
    headline = (
        f"{words.count(len(groups), 'cause')} at {words.count(total, 'node')} "
        f"{what}{'s' if len(groups) == 1 else ''} this model on {target}."
    )
    more = "" if result.is_complete else " There may be more: see the notes at the end."
    step = f"Mend {'it at each node' if len(groups) == 1 else 'each cause'}."
    if result.fix or result.fallback:
        step = f"Use the {'workaround' if result.fix else 'fallback'} at the end."
    elif result.verdict == "wrong":
        step = "Report each cause."
    return Section(result.verdict, headline, f"{step} The details follow.{more}", paragraphs)
