"""Mark inner tensors as outputs, and list the suspects that they show: a guess, never proof."""

import logging
from collections import deque
from collections.abc import Iterable, Set
from dataclasses import dataclass, field, replace

from trt_bisect.graph import Graph, cut
from trt_bisect.judge import Difference
from trt_bisect.judge.memory import on_disk
from trt_bisect.search.oracle.oracle import Oracle
from trt_bisect.search.oracle.pinning import own_errors
from trt_bisect.search.oracle.trials import Request, Trial
from trt_bisect.search.subgraph import Cutter, Subgraph
from trt_bisect.tensors import Tensors, identical
from trt_bisect.trials.workers import FEW_NODES

logger = logging.getLogger(__name__)

_MOST_BUILDS = 9
# Mere rounding gives an excess of about a quarter. So many stretches above that are looked into.
_DOUBTFUL_EXCESS, _MOST_DOUBTFUL = 0.25, 2


@dataclass(frozen=True)
class Scan:
    own: dict[str, Difference] = field(default_factory=dict)
    """Each seen tensor against what the reference makes of the target's own operands."""
    seen: Tensors = field(default_factory=dict)
    suspects: list[int] = field(default_factory=list)
    """The nodes whose own error is beyond rounding, in order."""
    unseen: int = 0
    """How many tensors could not be marked or judged."""
    left_out: int = 0
    """How many more were too many to mark, so that their nodes were judged with later ones."""

    def vouches_for(self, outputs: Tensors) -> list[str]:
        """List the outputs that the marked run gave too, if every node of that run passed."""
        if self.suspects or self.unseen or not all(x.is_compared for x in self.own.values()):
            return []
        judged = (name for name in outputs if name in self.own)
        return [n for n in judged if identical({n: outputs[n]}, {n: self.seen[n]})]


class _Marks:
    """Holds the inner tensors of a subgraph, in batches that fit in memory."""

    def __init__(self, cutter: Cutter, subgraph: Subgraph) -> None:
        self._cutter, self._graph, self._subgraph = cutter, cutter.graph, subgraph
        values, every = cutter.values, cutter.markable(subgraph.nodes)
        # The culprit among a few nodes must not rest on which tensors a large model could spare.
        spared = values.left_out if len(every) > FEW_NODES or subgraph.untouched else set()
        self.tensors = [name for name in every if name not in spared]
        self.left_out = len(every) - len(self.tensors)
        sizes = {n: values.outline(n).size * values.dtype(n).itemsize for n in self.tensors}
        self.batches = cutter.reference.memory.batches(sizes) or [[]]
        self.fits = len(self.batches) == 1

    def subgraph_for(self, batch: list[str]) -> Subgraph:
        """Give the subgraph with a batch of tensors marked, and the operands of their nodes.

        A node's own error shows only if its operands are marked too.
        """
        graph, wanted = self._graph, set(batch)
        if not self.fits:
            writers = graph.producers(self.judged_with(batch))
            nodes = [index for each in writers for index in self._cutter.stretch(each)]
            wanted.update(name for index in nodes for name in graph.reads[index])
        return replace(self._subgraph, marks=tuple(n for n in self.tensors if n in wanted))

    def judged_with(self, batch: list[str]) -> list[str]:
        """List the tensors that are judged with a batch.

        The subgraph's outputs go with the last of several batches.
        """
        is_last = self.tensors[-1] in batch
        return [*batch, *(cut.leaving(self._graph, self._subgraph.nodes) if is_last else ())]


def fits_in_memory(cutter: Cutter) -> bool:
    """Say whether all the model's inner tensors can be marked at once."""
    return not cutter.values.left_out and _Marks(cutter, cutter.whole).fits


def first_request(oracle: Oracle, subgraph: Subgraph) -> Request:
    """Give the request for the build that `scan` starts with."""
    marks = _Marks(oracle.cutter, subgraph)
    return Request(marks.subgraph_for(marks.batches[0]), is_proof=oracle.is_proof)


def scan(
    oracle: Oracle, subgraph: Subgraph, first: Trial | None = None, faulty: Set[int] = frozenset()
) -> Scan:
    """Judge each node of a subgraph. `first` is the trial of `first_request`, if that was made.

    A large stretch that has one of the `faulty` nodes becomes a suspect with no full draw.
    If the marked subgraph will not build, each half of the tensors is marked in turn, and so on.
    """
    marks = _Marks(oracle.cutter, subgraph)
    batches, cutter = deque(marks.batches), oracle.cutter
    ends = (index for index in subgraph.nodes if faulty and cutter.stretch(index) & faulty)
    known_faulty = {name for index in ends for name in cutter.graph.writes[index]}
    own: dict[str, Difference] = {}
    seen: Tensors = {}
    for _ in range(len(batches) - 1 + _MOST_BUILDS):
        if not batches:
            break
        batch = batches.popleft()
        request = Request(marks.subgraph_for(batch), is_proof=oracle.is_proof)
        is_made = first and first.subgraph == request.subgraph and not first.was_refused
        trial = first if first and is_made else oracle.trials.run(request)
        if trial.actual:
            seen |= trial.actual if marks.fits else on_disk(trial.actual)
            errors = own_errors(oracle, trial, known_faulty)
            judged = errors if marks.fits else marks.judged_with(batch)
            own |= {name: errors[name] for name in judged if name in errors}
        elif len(batch) > 1 and not (trial.failure and trial.failure.stage == "timeout"):
            batches += (batch[: len(batch) // 2], batch[len(batch) // 2 :])
    for each in own.values():
        if each.is_wrong:
            logger.info("Own error when marked: %s", each)
    unseen = sum(name not in own for name in marks.tensors)
    suspects = suspects_in(oracle.cutter.graph, own)
    if marks.left_out and subgraph.untouched and not suspects:
        suspects = _inside_doubtful_stretches(oracle, own)
    return Scan(own, seen, suspects, unseen, marks.left_out)


def _inside_doubtful_stretches(oracle: Oracle, own: dict[str, Difference]) -> list[int]:
    """Find suspects in the stretches that passed narrowly, whose bound can hide a small fault."""
    cutter = oracle.cutter
    doubtful = (name for name, each in own.items() if each.excess > _DOUBTFUL_EXCESS)
    ends = cutter.graph.producers(sorted(doubtful, key=lambda name: -own[name].excess))
    stretches = [each for each in map(cutter.stretch, ends) if len(each) > 1]
    return suspects_inside(oracle, stretches[:_MOST_DOUBTFUL])


def suspects_inside(oracle: Oracle, stretches: Iterable[Set[int]]) -> list[int]:
    """Cut out each stretch, and judge its nodes one by one."""
    cutter = oracle.cutter
    subgraphs = [cutter.runnable(cutter.main_nodes(each)) for each in stretches]
    scans = oracle.session.schedule.each(subgraphs, lambda each: scan(oracle, each))
    return sorted({index for each in scans for index in each.suspects})


def suspects_in(graph: Graph, own: dict[str, Difference]) -> list[int]:
    return sorted(set(graph.producers(name for name, each in own.items() if each.is_wrong)))
