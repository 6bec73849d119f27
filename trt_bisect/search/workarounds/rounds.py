"""Combine a change for each fault, prove that, and go on to the faults that show behind it."""

import contextlib
import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

from trt_bisect.judge import Doubt
from trt_bisect.rewrites import INLINING
from trt_bisect.search.fault import Fault, Whole
from trt_bisect.search.findings import Findings
from trt_bisect.search.remedy import Change
from trt_bisect.search.subgraph.known import known_of
from trt_bisect.search.workarounds.applying import Changed, apply, at_every_such_op
from trt_bisect.search.workarounds.behind import (
    Faults,
    faults_of,
    list_faults,
    nodes_at_fault,
    search_in,
)
from trt_bisect.search.workarounds.changes import new_profile
from trt_bisect.search.workarounds.guarding import guards
from trt_bisect.search.workarounds.holders import at_holders
from trt_bisect.search.workarounds.proof import InModel, Proof, Shown
from trt_bisect.search.workarounds.settling import settling_for
from trt_bisect.search.workarounds.specialising import review_specialising
from trt_bisect.search.workarounds.trying import Candidates, each_mark, thinned
from trt_bisect.trials.schedule import ONE_AT_A_TIME

_MOST_ROUNDS = 20
_MOST_PATCHED_MODELS = 5


def work_around(whole: Whole, findings: Findings) -> None:
    review_specialising(whole, findings)
    session, faults = whole.oracle.session, faults_of(findings)
    if not session.steps.workaround or findings.facts.fix or not _can_be_avoided(faults):
        return
    session.target.progress.enter("Looking for a workaround")
    shared = _Shared(findings, Proof(whole, findings))
    with shared.listing_faults(findings):
        if not _keeping_profile(shared, whole):
            # That gives up what the user asked for, so it is the last resort.
            any(each.changing_profile() for each in shared.searches)


def work_around_in_part(whole: Whole, findings: Findings, part: InModel, users: Findings) -> None:
    """Look for a workaround in one part. Faults that show behind it are listed in `users`."""
    if _can_be_avoided(faults_of(findings)):
        shared = _Shared(findings, Proof(whole, findings, part), is_part=True)
        with shared.listing_faults(users):
            _keeping_profile(shared, whole)


def _keeping_profile(shared: "_Shared", whole: Whole) -> bool:
    search = _Search(shared, whole, shared.findings)
    if not (is_found := search.keeping_profile()):
        shared.findings.record(unavoided=search.unavoided())
    return is_found


def _can_be_avoided(faults: Faults) -> bool:
    """Say whether there are faults, all of a kind for which a workaround can be proven.

    If a fault cannot be made to show again, any change at all would seem to mend it.
    """
    if any(
        each.blame.doubt is Doubt.WENT_AWAY or each.evidence.effect == "untaken" for each in faults
    ):
        return False
    return bool(faults) and all(
        each.verdict in ("wrong", "fails", "overflow")
        or (cause and (cause.is_folded_nan or cause.may_divide_zeros))
        for each in faults
        for cause in [each.evidence.cause]
    )


@dataclass(frozen=True)
class _Shared:
    findings: Findings
    proof: Proof
    is_part: bool = False
    """A part's profile may yet be widened, so nothing may rest on the sizes that it fixes."""
    searches: list["_Search"] = field(default_factory=list)
    behind: list[Findings] = field(default_factory=list)
    """What was found in each patched model."""

    @contextlib.contextmanager
    def listing_faults(self, users: Findings) -> Iterator[None]:
        """List the faults of the patched models once the block is done with them, or is stopped."""
        try:
            yield
        finally:
            for found in self.behind:
                list_faults(found, users)


class _Search:
    """Searches for a workaround in the user's model, or in what `earlier` changes made of it."""

    def __init__(
        self, shared: _Shared, whole: Whole, findings: Findings, earlier: Sequence[Change] = ()
    ) -> None:
        shared.searches.append(self)
        faults, ops = at_holders(whole, findings)
        self._shared, self._oracle, self._earlier = shared, whole.oracle, earlier
        self._graph, self._known = whole.oracle.cutter.graph, known_of(whole.oracle.cutter)
        self._faults, self._tries = faults, max(each.oracle.tries for each in faults)
        self._candidates = [
            Candidates(fault, places, self._places_beside(fault), self._known, ops, self._give_up)
            for fault, places in faults.items()
        ]
        # Or else outputs that are right would not prove that a change has helped.
        self._are_shown = not any(map(_is_unseen, faults))
        self._first: dict[Fault, Change] = {}
        self._left_out: list[Fault] = []

    def keeping_profile(self) -> bool:
        unexplained: list[Change] = []
        for change in self._combined():
            shown = self._attempt(change)
            if shown is Shown.RIGHT:
                self._thin(change)
                return True
            self._give_up(change)
            if shown is Shown.NO_BETTER and not unexplained and self._at_every_such_op(change):
                return True
            if shown is Shown.OTHER_FAULT and self._go_behind(change):
                return True
            if shown is Shown.NO_BETTER:
                unexplained.append(change)
        # A second fault can look just like the first. And no rewrite reaches into a function.
        return any(map(self._go_behind, unexplained[:1])) or any(
            (self._are_shown and self._attempt(change) is Shown.RIGHT) or self._go_behind(change)
            for change in chain(self._settling(), self._inlining(), self._halfway())
        )

    def changing_profile(self) -> bool:
        dynamic = [each for each in self._faults if each.evidence.needs_dynamic_shape]
        others = [x for x in self._faults if x not in dynamic and x not in self._left_out]
        if not dynamic or not all(each in self._first for each in others):
            return False
        self._left_out = [each for each in self._left_out if each not in dynamic]
        for change in new_profile(dynamic[0]):
            # Only a static profile has been seen to mend a fault that the outputs do not show.
            if change.split and any(map(_is_unseen, dynamic)):
                continue
            change = _joined([change, *(self._first[each] for each in others)])
            if self._attempt(change) is Shown.RIGHT:
                return True
            self._give_up(change)
        return False

    def unavoided(self) -> list[str]:
        """Name the nodes of the faults that no change mends even in a subgraph."""
        lacking = (each for each in self._faults.items() if each[0] not in self._first)
        return [name for each in lacking for name in nodes_at_fault(*each)]

    def _at_every_such_op(self, change: Change) -> bool:
        """Try a change at every node of the same op, and say whether that mends the model.

        The fault may have places that were not found. One build then saves a search for each.
        """
        wider = at_every_such_op(change, self._graph, self._known)
        if wider == change or self._attempt(wider) is not Shown.RIGHT:
            return False
        guesses = [Change(rewritten={n: x}) for n, x in wider.without(change).rewritten.items()]
        self._thin(wider, guesses)
        return True

    def _combined(self) -> Iterator[Change]:
        """Yield one joint change for all faults in each round.

        Each round takes, for every fault, the next change that works on its subgraph.
        """
        streams = {each.fault: iter(each) for each in self._candidates}
        chosen: dict[Fault, Change] = {}
        for _ in range(_MOST_ROUNDS):
            fresh = {x: change for x, each in streams.items() if (change := next(each, None))}
            chosen, self._first = chosen | fresh, fresh | self._first
            lacking = [each for each in streams if each not in chosen]
            self._left_out = list(filter(_is_unseen, lacking))
            if not fresh or lacking != self._left_out:
                return
            yield _joined(chosen.values())

    def _settling(self) -> Iterator[Change]:
        """Yield the change that resolves what the profile fixes, with those for other faults.

        Only the whole model can show its worth, since a subgraph has lost where sizes come from.
        """
        lacking = [each for each in self._faults if each not in self._first]
        if self._earlier or self._shared.is_part:
            return
        if settling := settling_for(self._oracle.cutter, lacking or list(self._faults)):
            yield _joined([Change(settling=settling), *(self._first.values() if lacking else ())])

    def _inlining(self) -> Iterator[Change]:
        graph, model = self._graph, self._graph.model
        names = {n for x, places in self._faults.items() for n in nodes_at_fault(x, places)}
        ops = {graph.op(graph.position(name)) for name in names}
        forms = {
            node.name: form
            for index, node in enumerate(graph.nodes)
            for form in (INLINING if graph.op(index) in ops else ())
            if form.replacement(model, node, self._known)
        }
        if forms:
            yield Change(rewritten=forms)

    def _halfway(self) -> Iterator[Change]:
        """Yield one joint change that gets further, where none mends every fault.

        That needs some faults to have no change that works, but each of those one that gets
        further.
        """
        each = [self._first.get(x.fault) or x.halfway for x in self._candidates]
        if all(each) and len(self._first) < len(each):
            yield _joined(filter(None, each))

    def _changed(self, change: Change) -> Changed:
        return apply(change, self._oracle, self._known, self._graph.model)

    def _attempt(self, change: Change) -> Shown:
        left_out = [n for x in self._left_out for n in nodes_at_fault(x, self._faults[x])]
        changes = [*self._earlier, change := change | guards(self._oracle.cutter)]
        # The model's outputs pass with such a fault too, so only its subgraphs can prove a change.
        unseen = [
            x for x in self._candidates if _is_unseen(x.fault) and x.fault not in self._left_out
        ]
        if not change.changes_profile and not all(x.mends_each_place(change) for x in unseen):
            return Shown.UNFIT
        proof, changed = self._shared.proof, self._changed(change)
        return proof.attempt(changes, changed, self._tries, left_out, in_subgraphs=bool(unseen))

    def _go_behind(self, change: Change) -> bool:
        shared, changed = self._shared, self._changed(change)
        # A search has one target, so it cannot start from other settings.
        if changed.options or len(shared.searches) > _MOST_PATCHED_MODELS:
            return False
        session, samples = self._oracle.session, shared.proof.samples
        whole, found = search_in(changed.model, samples, session.case.profiles, session)
        shared.behind.append(found)
        session.target.progress.enter("Looking for a workaround")
        if not whole or not _can_be_avoided(faults_of(found)):
            return False
        return _Search(shared, whole, found, [*self._earlier, change]).keeping_profile()

    def _thin(self, change: Change, guesses: Sequence[Change] = ()) -> None:
        """Drop the guesses, marks and FP32 nodes that the whole model can do without."""
        culprits = {n for x, places in self._faults.items() for n in nodes_at_fault(x, places)}
        spare = [Change(widened=frozenset([name])) for name in sorted(change.widened - culprits)]
        needed = {name for each in self._candidates for name in each.needed_marks}
        if len(change.marks) > len(culprits) and not change.marks <= needed and self._are_shown:
            spare += each_mark(change, self._graph.producer)
        # Each attempt that is right becomes the workaround, so none may be made on a guess.
        thinned(
            change, [*guesses, *spare], lambda x: self._attempt(x) is Shown.RIGHT, ONE_AT_A_TIME
        )

    def _places_beside(self, fault: Fault) -> list[int]:
        alike = (
            (x, places)
            for x, places in self._faults.items()
            if x.cutter.graph is fault.cutter.graph
        )
        return [i for x, places in alike for i in (x.culprit, *places) if i is not None]

    def _give_up(self, change: Change) -> None:
        findings = self._shared.findings
        findings.record(fixes_tried=[*findings.facts.fixes_tried, change])


def _is_unseen(fault: Fault) -> bool:
    return fault.evidence.effect == "unseen"


def _joined(changes: Iterable[Change]) -> Change:
    return functools.reduce(operator.or_, changes)
