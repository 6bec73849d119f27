"""Find each cause of failure in a model that the target cannot parse, build or run.

The nodes that are known to fail are cut out, and the rest is built again, until it passes.
A cause gets one reproducer. Each further node needs the parser's word, or a build of its own.
"""

import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from trt_bisect.backends.base import Refusal
from trt_bisect.graph import cut
from trt_bisect.judge.failures import got_further, same_failure
from trt_bisect.search.fault import Whole
from trt_bisect.search.findings import Findings
from trt_bisect.search.oracle import Answer, Oracle, Request, Trial, Trials
from trt_bisect.search.reduce import Reducer
from trt_bisect.search.subgraph import Subgraph
from trt_bisect.trials.outcome import Failure

_MOST_REPRODUCERS, _MOST_ROUNDS = 20, 100
# Without a node's name, each search takes many builds.
_MOST_UNNAMED = 5
# Mending what the parser refuses changes the graph, so behind that only a small one is bisected.
_LARGEST_BEHIND_PARSER = 256


@dataclass
class _Cause:
    reducer: Reducer
    failure: Failure
    op: str
    is_surveyed: bool = False


class Failures:
    def __init__(self, whole: Whole, findings: Findings) -> None:
        self._whole, self._oracle, self._findings = whole.trial, whole.oracle, findings
        self._graph = whole.oracle.cutter.graph
        self._causes: list[_Cause] = []
        self._unchecked: set[int] = set()

    def each(self) -> Iterator[Reducer]:
        trial = self._whole
        for _ in range(_MOST_ROUNDS):
            assert trial.failure
            search = self._named if trial.failure.refusals else self._unnamed
            if not (yield from search(trial, trial.failure)):
                break
            rest = self._rest()
            if not rest.nodes or not (trial := self._oracle.trials.run(Request(rest))).failure:
                if trial.was_refused:
                    self._findings.incomplete("The rest of the model could not be built by itself.")
                break
        else:
            self._give_up(trial)
        self._note_the_unchecked()

    def _named(self, trial: Trial, failure: Failure) -> Generator[Reducer, None, bool]:
        """Returns whether to go on."""
        order, cutter = sorted(trial.subgraph.nodes), self._oracle.cutter
        for refusal in failure.refusals:
            index, own = order[refusal.node], failure.of(refusal)
            if self._may_come_of_cutting(trial, refusal, index, cutter.guessed):
                self._unchecked.add(index)
                self._remove([index])
            elif cause := self._known(own, index):
                self._add(cause, [index])
                if not refusal.is_static and trial is not self._whole:
                    self._survey(cause)
            elif len(self._causes) == _MOST_REPRODUCERS:
                return self._give_up(replace(trial, failure=own))
            else:
                yield (reducer := self._findings.follow(self._oracle, replace(trial, failure=own)))
                self._add(self._settle(reducer, own, index), [index])
        return True

    def _unnamed(self, trial: Trial, failure: Failure) -> Generator[Reducer, None, bool]:
        cutter, first = self._oracle.cutter, self._causes[0] if self._causes else None
        alike = (x for x in self._causes if self._is_same(x.failure, failure))
        if any(map(self._survey, alike)):
            return True
        is_large = len(cutter.main_nodes(trial.subgraph.nodes)) > _LARGEST_BEHIND_PARSER
        searches = sum(not each.failure.refusals for each in self._causes)
        if first and (searches == _MOST_UNNAMED or (first.failure.refusals and is_large)):
            return self._give_up(trial)
        yield (reducer := self._findings.follow(self._oracle, trial))
        found = reducer.best
        reads = (name for index in found.nodes for name in self._graph.reads[index])
        if first and (
            found.culprit is None
            or self._was_passed(found.culprit, failure)
            or not cutter.guessed.isdisjoint(reads)
        ):
            self._findings.settle(reducer, "absent")
            return self._give_up(trial)
        if found.culprit is None:
            self._findings.settle(reducer, "present")
            return False
        self._add(self._settle(reducer, failure, found.culprit), [found.culprit])
        self._remove(cutter.main_nodes(found.nodes))
        return True

    def _settle(self, reducer: Reducer, failure: Failure, index: int) -> _Cause:
        is_users = not self._causes or reducer.start.trial.subgraph.untouched
        self._findings.settle(reducer, "present" if is_users else "behind")
        self._causes.append(_Cause(reducer, failure, self._graph.op(index)))
        return self._causes[-1]

    def _known(self, failure: Failure, index: int) -> _Cause | None:
        alike = (each for each in self._causes if each.op == self._graph.op(index))
        return next((each for each in alike if self._is_same(each.failure, failure)), None)

    def _is_same(self, first: Failure, second: Failure) -> bool:
        return same_failure(first, second, self._oracle.trials.names)

    def _add(self, cause: _Cause, nodes: Sequence[int]) -> None:
        self._findings.occurs_at(cause.reducer, nodes)
        self._remove(nodes)

    def _remove(self, nodes: Iterable[int]) -> None:
        self._oracle = Oracle(Trials(self._oracle.session, self._oracle.cutter.without(nodes)))

    def _survey(self, cause: _Cause) -> bool:
        """Try the other nodes of its op, all at once, and say whether any has the cause too."""
        cutter, evidence = self._oracle.cutter, cause.reducer.best.evidence
        is_lone = evidence.size <= 1 and evidence.is_steady and not evidence.hangs
        if cause.is_surveyed or not is_lone:
            return False
        cause.is_surveyed = True
        nodes = [
            index
            for index in sorted(self._rest().nodes)
            if self._graph.op(index) == cause.op
            if cutter.guessed.isdisjoint(self._graph.reads[index])
        ]
        if not cause.failure.refusals:
            nodes = list(self._failing_alone(replace(self._oracle, failure=cause.failure), nodes))
        elif nodes:
            subgraph = cutter.runnable(nodes)
            failure = self._oracle.trials.run(Request(subgraph, is_survey=True)).failure
            order, named = sorted(subgraph.nodes), failure.each_named() if failure else []
            same = {order[x.node or 0] for x in named if self._is_same(x, cause.failure)}
            nodes = [index for index in nodes if index in same]
        self._add(cause, nodes)
        return bool(nodes)

    def _failing_alone(self, oracle: Oracle, nodes: Sequence[int]) -> Iterator[int]:
        subgraph = oracle.cutter.runnable(nodes)
        if not nodes or (answer := oracle.check(subgraph)[0]) is Answer.CLEAR:
            return
        if len(nodes) > 1:
            for half in (nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]):
                yield from self._failing_alone(oracle, half)
        elif answer is Answer.SAME and set(oracle.cutter.main_nodes(subgraph.nodes)) == {*nodes}:
            yield nodes[0]

    def _rest(self) -> Subgraph:
        cutter = self._oracle.cutter
        left = set(cutter.main_nodes(cutter.whole.nodes)) - cutter.removed - self._unchecked
        # An output of 8 bits would be a failure of our own making.
        loose = (n for n in cut.leaving(self._graph, left) if n not in self._graph.outputs)
        narrow = (n for n in loose if n in cutter.values and cutter.values[n].dtype.char in "bB")
        left -= {i for i in self._graph.producers(narrow) if self._was_parsed(i)}
        if not cutter.removed.isdisjoint(cutter.runnable(left).nodes):
            tied = {i for i in left if not cutter.removed.isdisjoint(cutter.runnable([i]).nodes)}
            self._unchecked |= tied
            left -= tied
        return cutter.runnable(left)

    def _was_parsed(self, index: int) -> bool:
        return bool(self._causes[0].failure.refusals) and index < max(self._oracle.cutter.removed)

    def _may_come_of_cutting(
        self, trial: Trial, refusal: Refusal, index: int, guessed: set[str]
    ) -> bool:
        assert trial.failure
        if trial is self._whole or refusal.is_static:
            return False
        made = set(cut.entering(self._graph, trial.subgraph.nodes)).difference(self._graph.inputs)
        blamed = re.findall(r"[Nn]etwork input (\S+)", refusal.message)
        return (
            self._was_passed(index, trial.failure)
            or not guessed.isdisjoint(self._graph.reads[index])
            or not made.isdisjoint(blamed)
        )

    def _was_passed(self, index: int, failure: Failure) -> bool:
        """Whether the target got past this node, in this phase, with the user's own model."""
        first = self._causes[0]
        return index < (first.reducer.best.culprit or 0) and not got_further(failure, first.failure)

    def _give_up(self, trial: Trial) -> bool:
        assert trial.failure
        self._findings.incomplete(
            "With the nodes above cut out, the rest still fails, and no node was confirmed for "
            f"that. Mend these first, and run it again. The message: {trial.failure.message[:300]}"
        )
        return False

    def _note_the_unchecked(self) -> None:
        cutter, graph = self._oracle.cutter, self._graph
        readers = {index for name in cutter.guessed for index in graph.consumers.get(name, ())}
        if nodes := sorted(self._unchecked | (readers - cutter.removed)):
            self._findings.incomplete(
                f"The rest was not checked in full: {len(nodes)} of its nodes, from "
                f"'{graph.nodes[nodes[0]].name}' on, need a type, a shape or a tensor that only a "
                "failing or unknown op can give."
            )
