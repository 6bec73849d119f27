"""All that a search has found so far. Reading it runs nothing, so that is safe after Ctrl-C."""

import contextlib
import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from onnx import NodeProto

from trt_bisect.judge import Doubt, Effect, Evidence, Obstacle
from trt_bisect.judge.failures import PHASES, same_failure
from trt_bisect.judge.verdict import counts_against_model
from trt_bisect.prose import shortened
from trt_bisect.search.cut import Reducer
from trt_bisect.search.fault import Fault
from trt_bisect.search.oracle import Oracle, Trial
from trt_bisect.search.result import Diagnosis, Result, UntilMended
from trt_bisect.search.session import Session
from trt_bisect.tensors import Array
from trt_bisect.trials.budget import BudgetSpent

logger = logging.getLogger(__name__)


class Findings:
    """Holds the facts on the model, and for each fault a Reducer that owns its best test case."""

    def __init__(self, session: Session) -> None:
        self._session, self._facts = session, Result()
        self._oracle: Oracle | None = None
        self._reducers: list[Reducer] = []
        self._places: defaultdict[Reducer, set[str]] = defaultdict(set)
        self._inner: dict[Reducer, Reducer] = {}
        self.has_run_past_gaps = False
        """Whether the target has run a model with ops that the reference lacks."""
        self.postponed: str | None = None
        """A note on failures that are left until after the remedy, for a call that stops first."""
        self.unchecked: list[str] = []
        """The nodes that could not be built without a failing one, and so may fail too."""

    @property
    def facts(self) -> Result:
        return self._facts

    @property
    def oracle(self) -> Oracle:
        """Give the oracle for the sample that the search is about."""
        assert self._oracle
        return self._oracle

    @property
    def reducers(self) -> list[Reducer]:
        """List the reducers whose fault is confirmed in the user's model.

        They are sorted by phase, and then in graph order.
        """
        standing = [each for each in self._reducers if counts_against_model(each.best.evidence)]
        if (flaw := self._facts.flaw) and flaw.node and flaw.kind != "original":
            # The target is right to refuse a node that the reference refuses.
            refusals = (each for each in standing if each.best.trial.failure)
            right = [
                x for x in refusals if (x.best.users_node or NodeProto()).name == flaw.node.name
            ]
            standing = [each for each in standing if each not in right]
        return sorted(standing, key=lambda each: self._rank(each.confirmed))

    @property
    def reported(self) -> list[Reducer]:
        """List the faults to report, with a failure inside a node in place of that node's own."""
        inner = set(self._inner.values())
        return [self._inner.get(each, each) for each in self.reducers if each not in inner]

    def record(self, **facts: Any) -> None:
        """Set these fields of the Result that holds the facts."""
        self._facts = replace(self._facts, **facts)

    def note(self, *notes: str) -> None:
        self._facts = self._facts.noting(*notes)

    def incomplete(self, why: str) -> None:
        """Record that there may be faults that are not listed, and why."""
        notes = () if why in self._facts.notes else (why,)
        self._facts = replace(self._facts.noting(*notes), is_partial=True)

    def occurs_at(self, reducer: Reducer, nodes: Iterable[int]) -> None:
        """Record further nodes at which a fault occurs.

        They must be of the graph in which it was found, and have evidence of their own for it.
        """
        self.also_at(reducer, (reducer.confirmed.cutter.graph.nodes[i].name for i in nodes))

    def also_at(self, reducer: Reducer, names: Iterable[str], instead_of: str = "") -> None:
        """Record further places by name. They may lie in another body or part."""
        self._places[reducer].discard(instead_of)
        self._places[reducer].update(names)

    def places(self, reducer: Reducer) -> list[int]:
        """List a fault's places in the graph in which it was found."""
        graph = reducer.confirmed.cutter.graph
        return sorted(index for name in self._places[reducer] for index in graph.named(name))

    def names(self, reducer: Reducer) -> list[str]:
        """Name all of a fault's places."""
        own = [reducer.confirmed.cutter.graph.nodes[i].name for i in self.places(reducer)]
        return [*own, *sorted(self._places[reducer].difference(own))]

    def failing_like(self, fault: Fault) -> list[Reducer]:
        """List the faults that fail in the same way as this one, at whatever op."""
        known, failure = self.reported, fault.trial.failure
        names = [n for each in (fault, *(x.best for x in known)) for n in each.oracle.trials.names]
        earlier = ((each, each.best.trial.failure) for each in known)
        return [x for x, own in earlier if failure and own and same_failure(failure, own, names)]

    def cause_of(self, fault: Fault) -> Reducer | None:
        """Find the listed fault of which this one is a further place.

        One message, such as that of a missing plugin, may stand for the failures of many ops.
        """
        alike = self.failing_like(fault)
        return next((x for x in alike if _op(x.confirmed) in (None, _op(fault))), None)

    def take(
        self, reducer: Reducer, inner: "Findings", holders: dict[str, NodeProto], effect: Effect
    ) -> None:
        """List a fault of a body, a part or a patched model among the model's own.

        `holders` has, for its nodes, the user's node that each is or that holds it.
        """
        reducer.best.cutter.holders = holders
        self.add(reducer, inner.names(reducer))
        self.settle(reducer, effect)

    def conclude(self, result: Result) -> None:
        """Take this result as the facts on a model that cannot be searched.

        A flaw that was recorded earlier stays, as do the notes and `is_partial`.
        """
        flaw, is_partial = self._facts.flaw or result.flaw, self._facts.is_partial
        self._facts = replace(
            result,
            flaw=flaw,
            is_partial=is_partial or result.is_partial,
            notes=list(dict.fromkeys([*self._facts.notes, *result.notes])),
        )

    def include(self, other: "Findings") -> None:
        """List the faults that another search of the model found after this one's."""
        for reducer in other.reducers:
            self.add(reducer, other.names(reducer))
        facts = other.facts
        self.record(diagnoses=[*self._facts.diagnoses, *facts.diagnoses], scan=facts.scan)
        self.record(is_partial=self._facts.is_partial or facts.is_partial)
        self.note(*facts.notes)
        self.unchecked = [*self.unchecked, *other.unchecked]

    def adopt(self, other: "Findings") -> None:
        """Take all that another search of the model found, in place of this one's."""
        of_the_model = {name: getattr(self._facts, name) for name in ("flaw", "bodies_run", "fix")}
        vars(self).update(vars(other))
        self.record(**of_the_model)

    def choose(self, sample: int, oracle: Oracle) -> None:
        self._facts, self._oracle = replace(self._facts, sample=sample), oracle

    def follow(self, oracle: Oracle, trial: Trial) -> Reducer:
        self._reducers.append(Reducer(Fault.of(oracle, trial)))
        return self._reducers[-1]

    def add(self, reducer: Reducer, places: Iterable[str] = ()) -> None:
        """List a fault that another search has confirmed."""
        self._reducers.append(reducer)
        self.also_at(reducer, places)

    def lies_in(self, inner: Reducer, outer: Reducer) -> None:
        """Report the failure of a holder by the node in its body that fails in the same way."""
        self._inner.setdefault(outer, inner)

    def settle(self, reducer: Reducer, effect: Effect) -> None:
        """Record what a confirmed fault does to the user's model."""
        reducer.keep(reducer.best.knowing(effect=effect))
        if counts_against_model(reducer.best.evidence):
            size = len(reducer.cutter.real_nodes(reducer.nodes))
            self._session.target.counts.confirm(size)
            logger.info("Confirmed a fault in %d nodes", size)

    @contextlib.contextmanager
    def extra_step(self, name: str, *, finds_faults: bool = False) -> Iterator[None]:
        """Time a step, and turn any error in it but BudgetSpent into a note.

        A fault that took an hour to confirm must not be lost to an error in a later step.
        """
        started = time.monotonic()
        try:
            yield
            self._session.target.counts.seconds[name] += time.monotonic() - started
        except BudgetSpent:
            raise
        except Exception as error:
            logger.warning("%s stopped early.", name, exc_info=True)
            (self.incomplete if finds_faults else self.note)(f"{name} stopped early, on {error!r}.")

    def result(self, stopped: str | None = None) -> Result:
        effects = {inner: outer.best.evidence.effect for outer, inner in self._inner.items()}
        result, faults = self._facts, [each.best.reportable for each in self.reported]
        faults = [
            fault.knowing(effect=effects[each]) if each in effects else fault
            for each, fault in zip(self.reported, faults, strict=True)
        ]
        if stopped:
            result = replace(result, stopped=stopped)
            is_settled = result.diagnoses or (result.agreement and result.agreement.breach)
            if not faults and not is_settled:
                result, faults = replace(result, obstacle=Obstacle.STOPPED), self._unconfirmed()
        if self.unchecked:
            result = replace(result, is_partial=True).noting(_not_checked(self.unchecked))
        if self.postponed:
            result = replace(result, is_partial=True).noting(self.postponed)
        if recalled := self._session.target.recalled:
            result = result.noting(
                f"{recalled} of the builds came from the cache. "
                "To build them again, pass cache=None or --no-cache."
            )
        if (flaky := self._session.flaky) and not (result.whole and result.whole.failure):
            result = replace(result, is_partial=True).noting(
                "Another build failed to run. That could not be traced to a node, and may be the "
                f"same fault or a second one. The message: {shortened(flaky[0].message)}"
            )
        if not self._oracle:
            return result
        cutter, values = self._oracle.cutter, self._oracle.cutter.values_so_far
        # In a large model, a test case's inputs may take a short run. That is worth the delay.
        with self._session.reference.runner.without_deadline():
            diagnoses = [_diagnosis(each, self._session.steps.neutral) for each in faults]
        for number, reducer in enumerate(self.reported):
            diagnoses[number] = replace(diagnoses[number], occurs_at=self.names(reducer))
        return replace(
            result,
            diagnoses=[*diagnoses, *result.diagnoses],
            expected=result.expected or (values.computed if values else {}),
            outputs=cutter.sample | result.outputs,
            refusal=self._oracle.trials.refusal or result.refusal,
        )

    def _rank(self, fault: Fault) -> tuple[bool, int, float]:
        """Give the key that sorts faults by phase, and then in graph order.

        The first finding must be the fault that the user sees, so those that only a body, a part
        or a patched model has shown come last.
        """
        failure, holder = fault.trial.failure, fault.users_node
        is_elsewhere = fault.evidence.effect in ("untaken", "behind")
        phase = PHASES.index(failure.phase) if failure else len(PHASES) + is_elsewhere
        if self._oracle and holder and fault.cutter.holders:
            return (
                fault.evidence.effect == "behind",
                phase,
                self._oracle.cutter.graph.position(holder.name),
            )
        return False, phase, _position(fault)

    def _unconfirmed(self) -> list[Fault]:
        """List the smallest test case of each unconfirmed fault.

        With none, the whole model is listed if that has gone wrong.
        """
        whole = self._facts.whole
        faults = [each.best for each in self._reducers if each.best.evidence.effect is None]
        if not faults and self._oracle and whole and whole.is_faulty:
            faults = [Fault.of(self._oracle, whole)]
        agrees = not (whole and whole.is_faulty)
        return [
            replace(each, evidence=Evidence(each.trial.failure, Doubt.STOPPED, agrees))
            for each in faults
        ]


def _not_checked(names: list[str]) -> str:
    return UntilMended(
        f"The rest was not checked in full: {len(names)} of its nodes, from '{names[0]}' on, "
        "depend on a failing or unknown op for a type, a shape or a tensor. "
        "Mend the causes above, and run it again."
    )


def _op(fault: Fault) -> str | None:
    return None if fault.culprit is None else fault.cutter.graph.op(fault.culprit)


def _position(fault: Fault) -> float:
    if fault.culprit is not None:
        return fault.culprit
    return max(fault.cutter.real_nodes(fault.nodes), default=math.inf)


def _diagnosis(fault: Fault, wants_neutral: bool = False) -> Diagnosis:
    cutter, trial, outer = fault.cutter, fault.trial, fault.users_node
    test_case, nodes = cutter.standalone(trial.subgraph), fault.nodes - {fault.culprit}
    others = dict.fromkeys(cutter.main_nodes(nodes) + cutter.real_nodes(nodes))
    known: Mapping[str, Array] = cutter.values_so_far or {}
    outputs = (value.name for value in test_case.model.graph.output if value.name in known)
    expected, allowance = fault.full_bound or (trial.expected, trial.allowance)
    origin, neutral = fault.origin, fault.neutral
    return Diagnosis(
        fault.evidence,
        cutter.graph,
        trial,
        test_case,
        [cutter.graph.nodes[index] for index in others],
        expected or {name: known[name] for name in outputs},
        allowance,
        fault.is_minimal,
        inside=outer if outer and outer.name != fault.blame.node else None,
        measured=Diagnosis(origin.evidence, origin.cutter.graph, origin.trial) if origin else None,
        neutral=neutral and (_diagnosis(neutral[0]), neutral[1]),
        is_withheld=wants_neutral and not neutral,
    )
