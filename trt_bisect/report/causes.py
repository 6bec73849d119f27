"""Faults grouped by cause, in words."""

import re
from collections.abc import Iterator, Sequence

from trt_bisect.graph import Graph
from trt_bisect.prose import shortened
from trt_bisect.report import sources, words
from trt_bisect.report.layout import Section
from trt_bisect.search.result import Diagnosis, Result

_LONGEST_MESSAGE = 240
_MOST_NAMED = 24
_MOST_CAUSES = 10
MAY_BE_MORE = "There may be more: see the notes at the end."
# The details that say best what goes wrong. A cause's line has the first that its finding has.
_TELLING = ("Message", "Why", "No culprit", "Error")
# As in "IBuilder::build: Error Code 4: API Usage Error (What is wrong. In f at /src/f.cpp:1)".
_WRAPPED = re.compile(r".*?Error Code \d+: [\w ]+ \((.+?) In \w+ at /")
# The C++ of an assertion, before its words or around them.
_CONDITION = re.compile(r'^(?:Assertion failed: )?\w+ && (?:"(.+)"$|.+?: (?=[A-Z]\w* ))')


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
    where = f"{_ops(found)}, at {words.count(len(nodes(group)), 'node')}"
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
    more = "" if result.is_complete else f" {MAY_BE_MORE}"
    step = f"Mend {'it at each node' if len(groups) == 1 else 'each cause'}."
    if result.fix or result.fallback:
        step = f"Use the {'workaround' if result.fix else 'fallback'} at the end."
    elif result.verdict == "wrong":
        step = "Report each cause."
    return Section(result.verdict, headline, f"{step} The details follow.{more}", paragraphs)


def places(group: Sequence[Diagnosis], graph: Graph) -> str:
    """Give a cause's nodes as a count and one example, with the example's line of code."""
    names = nodes(group)
    lines = [x for x in sources.of_nodes(graph, names[:1]) if x.file]
    example = f"'{names[0]}'" + "".join(f" ({sources.in_words(x)})" for x in lines)
    return example if len(names) == 1 else f"{len(names)} nodes, such as {example}"


def one_each(
    result: Result, graph: Graph, sections: Sequence[Section]
) -> Iterator[tuple[str, str]]:
    """Give one short paragraph for each cause. `sections` are those of the findings."""
    groups, first_with = result.causes, dict[str, int]()
    for number, group in enumerate(groups[:_MOST_CAUSES], 1):
        section = sections[result.diagnoses.index(group[0])]
        details = dict(section.paragraphs)
        what = _gist(next((details[x] for x in _TELLING if x in details), ""))
        if what and first_with.setdefault(what, number) != number:
            what = f"As for cause {first_with[what]}."
        where = section.headline
        if group[0].culprit is not None:
            where = f"{_ops(group[0])} at {places(group, graph)}:"
        yield f"Cause {number}", f"{where} {what}".rstrip(": ")
    if rest := groups[_MOST_CAUSES:]:
        first = result.diagnoses.index(rest[0][0])
        yield (
            "More causes",
            f"{len(rest)} more: print(report.findings[{first}]), and those after it.",
        )


def next_step(result: Result, sections: Sequence[Section]) -> str:
    """Join the causes' next steps: each sentence once, with its causes unless it is for all."""
    groups, causes_of = result.causes, dict[str, list[str]]()
    for number, group in enumerate(groups, 1):
        step = sections[result.diagnoses.index(group[0])].next_step
        for sentence in re.split(r"(?<=\.) (?=[A-Z])", step):
            causes_of.setdefault(sentence, []).append(str(number))
    steps: dict[str, list[str]] = {"": []}
    for sentence, numbers in causes_of.items():
        which = f"For cause{'s' * (len(numbers) > 1)} {words.listed(numbers)}: "
        steps.setdefault("" if len(numbers) == len(groups) else which, []).append(sentence)
    return " ".join(which + " ".join(said) for which, said in steps.items() if said)


def _gist(message: str) -> str:
    """Drop what TensorRT wraps a message in, so that the few lines of a cause say what is wrong."""
    message = " ".join(message.split())
    if wrapped := _WRAPPED.match(message):
        return wrapped[1]
    return _CONDITION.sub(lambda found: found[1] or "", message)


def _ops(found: Diagnosis) -> str:
    """Name the culprit's op, with the others in which a wrong value may begin."""
    assert found.culprit
    if found.verdict == "wrong" and found.evidence.confirmed.marking.may_start_earlier:
        others = words.listed(list(dict.fromkeys(x.op_type for x in found.others)))
        return f"{found.culprit.op_type} together with {others}"
    return str(found.culprit.op_type)
