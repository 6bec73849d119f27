"""What a gate needs to know of a search: what was checked, and each cause by its lasting marks."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnx import ModelProto

from trt_bisect.graph import walk
from trt_bisect.graph.digest import digest
from trt_bisect.graph.dimensions import names_of
from trt_bisect.judge.failures import same_failure
from trt_bisect.loading.case import Case
from trt_bisect.report import causes
from trt_bisect.report.story import Sides
from trt_bisect.search.result import Diagnosis, Result
from trt_bisect.trials.outcome import Failure

_DIGEST_LENGTH = 16
_WORD = re.compile("[A-Za-z0-9]+")


@dataclass(frozen=True)
class Signature:
    """Holds what a cause is recognised by in another export of its model."""

    verdict: str
    op: str | None
    nodes: int
    """At how many it was seen."""
    failure: Failure | None = None
    names: Sequence[str] = ()
    """The model's own names in the failure's message, which another export may change."""
    among: Sequence[str] = ()
    """For wrong values, the other ops that they need."""

    @property
    def stops_build(self) -> bool:
        return self.failure is not None and self.failure.phase != "run"

    def covers(self, other: "Signature") -> bool:
        """Say whether whoever accepts this cause accepts the other too.

        Only a message tells that a further node has the same cause. Wrong values, a crash or a
        hang at a further node may have one of their own.
        """
        if (self.verdict, self.op, list(self.among)) != (other.verdict, other.op, [*other.among]):
            return False
        ours, theirs = self.failure, other.failure
        if not (ours and theirs):
            return ours is theirs and other.nodes <= self.nodes
        is_explained = ours.stage == ours.phase
        return same_failure(ours, theirs, (*self.names, *other.names)) and (
            is_explained or other.nodes <= self.nodes
        )


@dataclass(frozen=True)
class Standing:
    has_built: bool
    """Whether the untouched model was built."""
    causes: Sequence[Signature]
    """In the order of the report's."""
    is_settled: bool
    """Whether the search came to its end, and the model and its feeding are not at fault."""
    is_complete: bool
    """Whether nothing can lie behind the causes."""
    graph: str | None
    """For a model that does not build and may have more causes, a digest of all that is built."""
    lacks_inputs: bool
    lacks_profile: bool


def standing(result: Result, case: Case, sides: Sides) -> Standing:
    found = list(map(_signature, result.causes))
    is_settled = not (result.stopped or result.flaw or result.hints)
    is_complete = is_settled and result.is_complete and not result.obstacle
    # What an engine does at run time depends on the weights and inputs too.
    stops_build = bool(found) and all(each.stops_build for each in found)
    return Standing(
        _has_built(result, sides),
        found,
        is_settled,
        is_complete,
        _graph(case, sides) if stops_build and is_settled and not is_complete else None,
        case.is_generated,
        bool(case.profiles) and not case.has_given_profile,
    )


def _has_built(result: Result, sides: Sides) -> bool:
    # A function's building cannot be told from its running, and a given engine is only loaded.
    has_phases = sides.target.takes_any_model and not sides.target.is_function
    failures = (*sides.counts.of_first_build, result.whole and result.whole.failure)
    return bool(sides.counts.of_first_build) and all(
        has_phases and each.phase == "run" for each in failures if each
    )


def _graph(case: Case, sides: Sides) -> str:
    """Digest the model with the release and its settings, which decide what fails as much."""
    target = sides.target
    settings = sorted((target.settings or {}).items())
    release = target.environment.get("tensorrt", target.description)
    facts = (digest(case.graph.model, case.profiles), release, settings)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:_DIGEST_LENGTH]


def _signature(group: Sequence[Diagnosis]) -> Signature:
    found, nodes = group[0], len(causes.nodes(group))
    op = None if found.culprit is None else walk.op(found.culprit)
    if not (failure := found.trial.failure if found.trial else found.evidence.failure):
        return Signature(found.verdict, op, nodes, among=found._needed_ops)
    models = [found.graph.model, *([found.test_case.model] if found.test_case else ())]
    names = {name for each in models for name in _names(each) if name and name in failure.message}
    words = set(_WORD.findall(failure.message))
    names = {name for name in names if words.issuperset(_WORD.findall(name))}
    plain = Failure(failure.stage, failure.phase, failure.message)
    return Signature(found.verdict, op, nodes, plain, sorted(names))


def _names(model: ModelProto) -> Iterator[str | None]:
    for graph in walk.every_graph(model):
        yield graph.name
        yield from (name for value in graph.input for name in names_of(value))
    for node in walk.every_node(model):
        yield from (node.name, *node.input, *node.output)
        # The parser's own name for a node that has none.
        yield from (f"node_of_{name}" for name in node.output[:1] if not node.name)
