"""Find each cause of failure in a model that the target cannot parse, build or run.

The nodes that are known to fail are cut out, and the rest is built again, until it passes.
A cause gets one reproducer. Each further node needs the parser's word, or a build of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

from trt_bisect.judge import Doubt, Evidence
from trt_bisect.judge.failure_kinds import Setting, setting_named
from trt_bisect.judge.failures import same_failure
from trt_bisect.prose import shortened
from trt_bisect.search.cut import Reducer
from trt_bisect.search.fault import Whole
from trt_bisect.search.findings import Findings
from trt_bisect.search.locate.places import first_failing_place, other_failing_places
from trt_bisect.search.locate.rest import Rest
from trt_bisect.search.oracle import Request, Trial
from trt_bisect.search.result import Diagnosis, UntilMended
from trt_bisect.search.trace import trace
from trt_bisect.trials.outcome import Failure

_MOST_REPRODUCERS, _MOST_ROUNDS = 20, 100
# Without a node's name, each search takes many builds. So beyond this many, or in a large model
# that the parser refuses too, they are left until after the remedy, which may not need them.
_MOST_UNNAMED, _LARGEST_BEHIND_PARSER = 5, 256


@dataclass
class _Known:
    """Holds a cause of failure that has its reproducer."""

    reducer: Reducer
    failure: Failure
    op: str
    is_surveyed: bool = False


class Failures:
    def __init__(self, whole: Whole, findings: Findings) -> None:
        self._whole, self._rest, self._findings = whole.trial, Rest(whole.oracle), findings
        self._graph = whole.oracle.cutter.graph
        self._causes: list[_Known] = []
        self._may_postpone = True

    def search(self) -> None:
        self._search_from(self._whole)

    def resume(self) -> None:
        """Go on behind every failure that is listed by now, wherever that was found."""
        findings, graph, self._may_postpone = self._findings, self._graph, False
        for reducer in findings.reducers:
            fault = reducer.confirmed
            nodes = [index for name in findings.names(reducer) for index in graph.named(name)]
            if nodes and fault.trial.failure:
                is_elsewhere = fault.cutter.graph is not graph
                self._causes.append(
                    _Known(reducer, fault.trial.failure, graph.op(nodes[0]), is_elsewhere)
                )
                self._rest.remove(nodes, fault.trial.failure)
        self._search_from(self._failing_rest())

    def _search_from(self, trial: Trial | None) -> None:
        postponed = self._findings.postponed
        for number in count():
            if not trial or not trial.failure or self._lacks_setting(trial, trial.failure):
                break
            search = self._named if trial.failure.refusals else self._unnamed
            goes_on = (
                search(trial, trial.failure) if number < _MOST_ROUNDS else self._give_up(trial)
            )
            goes_on = goes_on and not self._postpones_rest(trial.failure)
            trial = self._failing_rest() if goes_on else None
        if self._findings.postponed == postponed:
            self._findings.postponed = None
            self._findings.unchecked = [self._graph.nodes[i].name for i in self._rest.not_checked()]

    def _postpones_rest(self, failure: Failure) -> bool:
        """Leave a slow build of the rest until after the remedy, and say whether that is done.

        It takes as long as the remedy's proof, which would show any further cause too.
        """
        is_slow = not failure.refusals and self._rest.oracle.session.target.builds_slowly
        if not (is_slow and self._may_postpone):
            return False
        self._survey(self._causes[-1])
        self._findings.postponed = UntilMended("The rest of the model was not built by itself.")
        return True

    def _failing_rest(self) -> Trial | None:
        """Build the model without the nodes that are known to fail, and give any failure."""
        if not (left := self._rest.subgraph()).nodes:
            return None
        if (trial := self._rest.oracle.trials.run(Request(left))).was_refused:
            self._findings.incomplete("The rest of the model could not be built by itself.")
        return trial if trial.failure else None

    def _lacks_setting(self, trial: Trial, failure: Failure) -> bool:
        """Record a failure that a setting mends, and say whether this is one. It has no culprit."""
        if not (setting := setting_named(failure)) or not self._may_help(setting, trial, failure):
            return False
        if trial is self._whole:
            evidence = Evidence(failure, untraced=Doubt.LACKS_SETTING)
            self._findings.record(diagnoses=[Diagnosis(evidence, self._graph, trial)])
        else:
            self._give_up(trial, f"it needs {setting.option}, or {setting.flag}")
        return True

    def _may_help(self, setting: Setting, trial: Trial, failure: Failure) -> bool:
        """Build with the setting. Where that cannot be done, the message's word is taken."""
        oracle = self._rest.oracle
        if oracle.session.target.capabilities.settings is None:
            return True
        outcome = oracle.trials.attempt(oracle.cutter.test_case(trial.subgraph), setting.options)
        return not outcome or not outcome.failure or setting_named(outcome.failure) != setting

    def _named(self, trial: Trial, failure: Failure) -> bool:
        """Trace each new cause among the nodes that the parser names, and say whether to go on."""
        order, rest = sorted(trial.subgraph.nodes), self._rest
        for refusal in failure.refusals:
            index, own = order[refusal.node], failure.of(refusal)
            alone = replace(trial, failure=own)
            if not refusal.is_static and rest.may_come_of_cutting(alone, index, [index]):
                rest.skip(index, own)
            elif cause := self._known(own, index):
                self._add(cause, [index])
                if not refusal.is_static and trial is not self._whole:
                    self._survey(cause)
            elif len(self._causes) >= _MOST_REPRODUCERS:
                return self._give_up(alone)
            else:
                trace(reducer := self._findings.follow(rest.oracle, alone))
                self._settle(reducer, alone, index)
        return True

    def _unnamed(self, trial: Trial, failure: Failure) -> bool:
        """Trace a failure that names no node, and say whether to go on."""
        rest, first = self._rest, self._causes[0] if self._causes else None
        alike = [each for each in self._causes if self._is_same(each.failure, failure)]
        if any(map(self._survey, alike)) or any(self._next_place(x, trial) for x in alike):
            return True
        is_large = len(rest.oracle.cutter.main_nodes(trial.subgraph.nodes)) > _LARGEST_BEHIND_PARSER
        searches = sum(not each.failure.refusals for each in self._causes)
        if len(self._causes) >= _MOST_REPRODUCERS:
            return self._give_up(trial)
        is_slow = searches == _MOST_UNNAMED or (first and first.failure.refusals and is_large)
        if is_slow and self._may_postpone:
            self._findings.postponed = _still_fails(failure, "the search stopped before that")
            return False
        trace(reducer := self._findings.follow(rest.oracle, trial))
        culprit = reducer.best.culprit
        if culprit is not None and not rest.may_come_of_cutting(trial, culprit, reducer.nodes):
            self._settle(reducer, trial, culprit)
            return True
        self._findings.settle(reducer, "absent" if first else "present")
        return bool(first) and self._give_up(trial, "no node was confirmed for that")

    def _settle(self, reducer: Reducer, trial: Trial, index: int) -> None:
        assert trial.failure
        is_users = not self._causes or trial.subgraph.untouched
        self._findings.settle(reducer, "present" if is_users else "behind")
        self._causes.append(_Known(reducer, trial.failure, self._graph.op(index)))
        self._add(self._causes[-1], [index])

    def _known(self, failure: Failure, index: int) -> _Known | None:
        alike = (each for each in self._causes if each.op == self._graph.op(index))
        return next((each for each in alike if self._is_same(each.failure, failure)), None)

    def _is_same(self, first: Failure, second: Failure) -> bool:
        return same_failure(first, second, self._rest.oracle.trials.names)

    def _add(self, cause: _Known, nodes: Sequence[int]) -> None:
        self._findings.also_at(cause.reducer, (self._graph.nodes[i].name for i in nodes))
        self._rest.remove(nodes, cause.failure)

    def _survey(self, cause: _Known) -> bool:
        """Try the other nodes of its op, and say whether any has the cause too."""
        cutter, evidence = self._rest.oracle.cutter, cause.reducer.confirmed.evidence
        is_lone = evidence.size <= 1
        can_tell = evidence.is_steady and not evidence.hangs
        if cause.is_surveyed or not can_tell or (cause.failure.refusals and not is_lone):
            return False
        cause.is_surveyed, unsure = True, self._rest.unsure()
        left = {i for i in self._rest.subgraph().nodes if unsure.isdisjoint(self._graph.reads[i])}
        nodes = [index for index in sorted(left) if self._graph.op(index) == cause.op]
        if not cause.failure.refusals:
            oracle = replace(self._rest.oracle, failure=cause.failure)
            nodes = other_failing_places(cause.reducer.confirmed, oracle, left)
        elif nodes:
            subgraph = cutter.runnable(nodes)
            failure = self._rest.oracle.trials.run(Request(subgraph, is_survey=True)).failure
            order, named = sorted(subgraph.nodes), failure.each_named() if failure else []
            same = {order[x.node or 0] for x in named if self._is_same(x, cause.failure)}
            nodes = [index for index in nodes if index in same]
        self._add(cause, nodes)
        return bool(nodes)

    def _next_place(self, cause: _Known, trial: Trial) -> bool:
        """Look for a node of a cause's op at which it comes up again, and say whether one does."""
        evidence = cause.reducer.confirmed.evidence
        if cause.failure.refusals or not evidence.is_steady or evidence.hangs:
            return False
        oracle = replace(self._rest.oracle, failure=cause.failure)
        index = first_failing_place(cause.op, oracle, trial.subgraph.nodes)
        if index is None or not self._rest.unsure().isdisjoint(self._graph.reads[index]):
            return False
        self._add(cause, [index])
        return True

    def _give_up(self, trial: Trial, why: str = "the search has reached its limit") -> bool:
        assert trial.failure
        self._findings.incomplete(_still_fails(trial.failure, why))
        return False


def _still_fails(failure: Failure, why: str) -> str:
    return UntilMended(
        f"With the nodes above cut out, the rest still fails, and {why}. "
        f"Mend these first, and run it again. The message: {shortened(failure.message)}"
    )
