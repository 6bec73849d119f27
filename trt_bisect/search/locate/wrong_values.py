"""Find each independent fault in a model that runs."""

import math
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import replace
from functools import partial

from trt_bisect.judge import gap
from trt_bisect.judge.causes.divisors import lost_quotients
from trt_bisect.judge.verdict import counts_against_model
from trt_bisect.search.cut import Reducer
from trt_bisect.search.fault import Fault, Whole
from trt_bisect.search.findings import Findings
from trt_bisect.search.locate.head_start import HeadStart
from trt_bisect.search.locate.places import in_model, other_places
from trt_bisect.search.locate.replay import CLEARLY, Replay
from trt_bisect.search.oracle import Scan, Trial, scan, suspects_inside
from trt_bisect.search.subgraph import Cutter, Subgraph, inlined
from trt_bisect.search.trace import trace

_MOST_FINDINGS = 10
_MOST_UNCONFIRMED = 4
_TRIES_IF_LATE = 4
# Two places may be alike by chance, so each gets a reproducer.
_FEWEST_OTHER_PLACES = 2
_RADII = (0, 1, 3)
# If the outputs are wrong, one more cut is cheap beside bisecting the whole model.
_RADII_IF_WRONG = (*_RADII, 8)
_LARGEST_NEIGHBOURHOOD = 32
# Mere rounding gives an excess of about a quarter. Well under that, there is nothing to follow.
_NOTABLE_EXCESS = 0.05
# Outputs with a smaller relative error hide no fault that is worth another run of the reference.
_NOTABLE_ERROR = 0.01
# A relative error at which nothing of an output is left, and how many parts are then built for it.
_RUINED, _MOST_PARTS = 0.5, 40
_MORE_FAULTS = "There may be more faults: not every suspect node was tested."
_BEHIND_NAN = "Behind a NaN or inf, the further nodes of a cause were seen only in subgraphs."


def around(
    cutter: Cutter, centre: int, among: Set[int], radii: Sequence[int] = _RADII
) -> Iterator[set[int]]:
    """Yield ever larger neighbourhoods of a node."""
    nodes = {centre}
    for radius in range(radii[-1] + 1):
        if radius in radii:
            yield nodes
        wider = nodes.union(cutter.main_nodes(cutter.graph.neighbours(nodes) & among))
        nodes = set(sorted(wider, key=lambda n: abs(n - centre))[:_LARGEST_NEIGHBOURHOOD])


class WrongValues:
    """Traces one fault after another, each in what the earlier ones have left of the model."""

    def __init__(self, whole: Whole, findings: Findings) -> None:
        self._start, self._schedule = whole, whole.oracle.session.schedule
        self._whole, self._oracle, self._cutter = whole.trial, whole.oracle, whole.oracle.cutter
        self._replay, self._findings = Replay(whole), findings
        self._left = self._cutter.graph.in_use()
        self._followed: list[Reducer] = []
        self._places: list[Fault] = []
        self._suspects: list[int] = []

    def search(self, head_start: HeadStart) -> None:
        oracle, target, lead = self._oracle, self._oracle.session.target, None
        if head_start.seam:
            self._follow(head_start.seam)
        faulty = self._cutter.graph.in_use() - self._left
        with self._schedule.beside(
            lambda: scan(oracle, self._cutter.whole, head_start.marked, faulty)
        ) as scanned:
            if self._whole.wrong:
                target.warm_up()
                target.progress.enter("Looking inside the engine")
                if lead := head_start.lead:
                    self._findings.add(lead)
                    head_start.trace_lead()
                    self._settle(lead)
            target.progress.enter("Checking each node")
            self._findings.record(scan=(marks := scanned()))
        self._suspects = marks.suspects
        if not self._whole.wrong and not marks.suspects:
            target.wind_down()
        if lead:
            self._elsewhere(lead)
        unconfirmed = self._search_inside() + self._each_suspect(marks)
        unconfirmed += self._beside_culprits() if marks.left_out else 0
        if self._whole.wrong:
            if self._found or not self._follow_suspects_together():
                self._what_is_left()
            self._find_the_explanation()
        elif not self._found and self._marking_made_it_better(marks):
            self._follow_the_excess()
        elif not self._found and _is_ruined(self._whole):
            self._look_where_noise_allows()
        self._look_behind_lost_quotients()
        if not self._found and (unconfirmed or self._followed):
            self._findings.note(
                "Some values were wrong in a subgraph or with marked outputs, but not in your "
                "model as it is, so they do not count against it."
            )

    @property
    def _found(self) -> list[Fault]:
        return [each.best for each in self._followed if counts_against_model(each.best.evidence)]

    @property
    def _blames_set_up(self) -> bool:
        """Say whether the set-up is at fault, so that any other subgraph would show the same."""
        return any(each.blame.is_set_up for each in self._found)

    def _search_inside(self) -> int:
        """Follow the suspects in functions, Ifs and Loops, whose errors their holder drowns."""
        cutter, closed = inlined(self._cutter, self._left)
        if closed:
            names = list(dict.fromkeys(node.name for node in closed))
            self._findings.incomplete(f"The nodes inside {names} were checked only together.")
        if not cutter.holders or self._blames_set_up:
            return 0
        whole = replace(self._start, oracle=self._oracle.on(cutter))
        inside = WrongValues(whole, self._findings)
        inside._left = {i for i in inside._left if cutter.graph.nodes[i].name in cutter.holders}
        if not (subgraph := inside._subgraph(inside._left)).nodes:
            return 0
        inside._suspects = (marks := scan(whole.oracle, subgraph)).suspects
        unconfirmed = inside._each_suspect(marks)
        if self._whole.wrong:
            inside._find_the_explanation()
        self._followed += inside._followed
        holders = (each.users_node for each in (*inside._found, *inside._places))
        done = {self._cutter.graph.position(node.name) for node in holders if node}
        # A node that feeds one of them a sequence would bring it back into the next subgraph.
        close = self._cutter.close
        self._left -= {index for index in close(done) if done & close([index], keep_pairs=False)}
        return unconfirmed

    def _each_suspect(self, marks: Scan) -> int:
        """Follow the nodes that marking has shown, and count those that no cut confirms."""
        if marks.unseen:
            self._findings.incomplete(
                f"{marks.unseen} inner tensors could not be marked and checked."
            )
        unconfirmed, suspects = 0, marks.suspects
        while (suspects := [x for x in suspects if x in self._left]) and not self._blames_set_up:
            if len(self._found) >= _MOST_FINDINGS or unconfirmed >= _MOST_UNCONFIRMED:
                self._findings.incomplete(_MORE_FAULTS)
                break
            some = suspects[: _MOST_UNCONFIRMED - unconfirmed]
            count, trial = self._schedule.position(some, self._wrong_around) or (len(some), None)
            unconfirmed, suspects = unconfirmed + count, suspects[count + bool(trial) :]
            if trial:
                self._follow(trial)
        return unconfirmed

    def _beside_culprits(self) -> int:
        """Follow the other suspects in each stretch that has a fault, whose error drowns theirs."""
        culprits = {x.culprit for x in self._found if x.cutter is self._cutter}
        stretches = (x for x in map(self._cutter.stretch, self._suspects) if x & culprits)
        inside = suspects_inside(self._oracle, (x for x in stretches if x & self._left))
        return self._each_suspect(Scan(suspects=[x for x in inside if x not in self._suspects]))

    def _follow_suspects_together(self) -> bool:
        """Cut the suspects out together, for a fault that shows late, and say if that found one.

        Kernels that are compiled side by side can be mixed up, however far apart they run. That
        happens by chance, which would lead a bisection of the whole model astray.
        """
        graph, suspects = self._cutter.graph, [x for x in self._suspects if x in self._left]
        if not self._oracle.session.target.fault_shows_late or not suspects:
            return False
        ops = list(dict.fromkeys(map(graph.op, suspects)))[:_MOST_UNCONFIRMED]
        cuts = [suspects, *([x for x in self._left if graph.op(x) == op] for op in ops)]
        oracle = replace(self._oracle, tries=_TRIES_IF_LATE)
        if trial := oracle.first_failing(map(self._subgraph, cuts)):
            trace(reducer := self._findings.follow(oracle, trial))
            self._settle(reducer)
        if self._found:
            self._findings.incomplete(_MORE_FAULTS)
        return bool(self._found)

    def _what_is_left(self) -> None:
        """Bisect the rest of the model, until the faults that were found explain its outputs."""
        for _ in range(_MOST_FINDINGS):
            if self._blames_set_up or not (trial := self._unexplained()):
                break
            self._follow(trial)
        else:
            self._findings.incomplete(_MORE_FAULTS)
        if not self._found:
            # The outputs are wrong, so something is, even if no subgraph behaves quite as they do.
            self._followed.append(reducer := self._findings.follow(self._oracle, self._whole))
            trace(reducer)
            self._findings.settle(reducer, "present")

    def _unexplained(self) -> Trial | None:
        """Give the trial of the rest, if that is wrong and the faults so far are not all."""
        if not self._followed:
            return self._whole
        hides = any(each.verdict == "wrong" and each.gives_nan_or_inf for each in self._found)
        with self._schedule.beside(partial(self._first_wrong, [self._left])) as rest:
            is_all = not hides and self._replay.explains([*self._found, *self._places], quick=True)
            return None if is_all else rest()

    def _find_the_explanation(self) -> None:
        """Find one fault that accounts for everything, and clear any that would have shown."""
        ours = (each for each in self._followed if each.cutter is self._cutter)
        found = [each for each in ours if counts_against_model(each.best.evidence)]
        if first := next((x for x in found if self._replay.explains([x.best], quick=True)), None):
            first.keep(first.best.knowing(effect="explains"))
            for other in found:
                if other is not first and self._replay.rules_out(first.best, other.best):
                    other.keep(other.best.knowing(effect="absent"))

    def _follow(self, trial: Trial) -> None:
        trace(reducer := self._findings.follow(self._oracle, trial))
        self._settle(reducer)
        self._elsewhere(reducer)

    def _settle(self, reducer: Reducer) -> None:
        """Record a traced fault's effect on the model, and take its nodes out of the search."""
        self._findings.settle(reducer, self._replay.effect(reducer.best))
        found = reducer.best
        self._left -= set(self._cutter.main_nodes(found.nodes))
        if counts_against_model(found.evidence) and found.blame.is_set_up:
            # What spoils one subgraph by itself may be what spoilt the earlier ones.
            for earlier in self._followed:
                earlier.keep(earlier.best.knowing(effect="absent"))
        self._followed.append(reducer)

    def _elsewhere(self, reducer: Reducer) -> None:
        """Find the other places of a fault that repeats, which then need no reproducer each."""
        found, suspects = reducer.best, self._suspects
        if not counts_against_model(found.evidence):
            return
        hides = any(each.gives_nan_or_inf for each in self._found)
        may_be_unseen = hides or found.evidence.is_flaky
        # If marking shows this place, it has shown the others too.
        among = suspects if found.culprit in suspects and not may_be_unseen else self._left
        with self._schedule.beside(partial(other_places, found, among, self._left)) as others:
            accounts = (self._replay.explains(x, quick=True) for x in ([found], self._found))
            if not may_be_unseen and self._whole.wrong and any(accounts):
                return
            places = in_model(self._start, found, others())
        if len(places) >= _FEWEST_OTHER_PLACES:
            self._findings.occurs_at(
                reducer, (x.culprit for x in (found, *places) if x.culprit is not None)
            )
            self._left.difference_update(*(self._cutter.main_nodes(x.nodes) for x in places))
            self._places += places
            if hides and _BEHIND_NAN not in self._findings.facts.notes:
                self._findings.note(_BEHIND_NAN)
        elif places and (trial := self._oracle.failing(places[0].trial.subgraph)):
            self._follow(trial)

    def _subgraph(self, nodes: Iterable[int]) -> Subgraph:
        return self._cutter.runnable(self._cutter.main_nodes(nodes))

    def _first_wrong(self, candidates: Iterable[Iterable[int]]) -> Trial | None:
        return self._oracle.first_failing(map(self._subgraph, candidates))

    def _wrong_around(self, centre: int) -> Trial | None:
        """Give the first cut that is wrong, of ever more nodes around a suspect."""
        radii = _RADII_IF_WRONG if self._whole.wrong else _RADII
        cuts = list(around(self._cutter, centre, self._left, radii))
        # The error may come from any node whose result was not marked.
        if len(stretch := self._cutter.stretch(centre) & self._left) > 1:
            cuts.insert(0, stretch)
        return self._first_wrong(cuts)

    def _marking_made_it_better(self, marks: Scan) -> bool:
        """Say whether the marked run, whose error is mere rounding, is clearly closer."""
        expected, actual = self._whole.expected, self._whole.actual
        return any(
            gap(expected[name], actual[name]) > CLEARLY * gap(expected[name], marks.seen[name])
            for name, each in (self._whole.differences or {}).items()
            if each.excess and name in marks.seen
        )

    def _follow_the_excess(self) -> None:
        """Look for a fault that marking hides and that the model's own noise drowns.

        Fewer nodes have less noise, so step into the half whose error is largest for its size.
        """
        nodes = self._cutter.main_nodes(self._left)
        while len(nodes) > 2:
            halves = _halves(nodes)
            if trial := self._first_wrong(halves):
                self._follow(trial)
                return
            nodes = max(halves, key=self._excess)
            if self._excess(nodes) < _NOTABLE_EXCESS:
                return

    def _look_where_noise_allows(self) -> None:
        """Look for a fault that marking hides, in a model so sensitive that its bound allows all.

        The halves that are ruined too are halved again, until a fault would stand out in each.
        """
        parts, room = _halves(self._cutter.main_nodes(self._left)), _MOST_PARTS
        while parts := [each for each in parts if len(each) > 1][:room]:
            if trial := self._first_wrong(parts):
                self._follow(trial)
                return
            room -= len(parts)
            ruined = (x for x in parts if _is_ruined(self._oracle.check(self._subgraph(x))[1]))
            parts = [half for each in ruined if len(each) > 2 for half in _halves(each)]

    def _look_behind_lost_quotients(self) -> None:
        """Look for a fault behind a quotient that may be anything, and so excuses any output.

        Cut out, those nodes get the reference's quotients, and have a bound of the usual width.
        """
        graph, differences = self._cutter.graph, (self._whole.differences or {}).values()
        is_far = (
            x.relative_error > _NOTABLE_ERROR or math.isinf(x.largest_error) for x in differences
        )
        if self._blames_set_up or not any(is_far):
            return
        lost = lost_quotients(self._cutter.values, graph.in_use()).keys()
        faulty = (x.nodes for x in (*self._found, *self._places) if x.verdict != "undefined")
        behind = graph.descendants(lost).intersection(graph.in_use()).difference(lost, *faulty)
        if behind and (trial := self._first_wrong([behind])):
            self._follow(trial)

    def _excess(self, nodes: Iterable[int]) -> float:
        _, trial = self._oracle.check(self._subgraph(nodes))
        return max((each.excess for each in (trial.differences or {}).values()), default=0.0)


def _halves(nodes: list[int]) -> list[list[int]]:
    """Give the first half of the nodes, the middle one and the last."""
    length = (len(nodes) + 1) // 2
    starts = dict.fromkeys((0, (len(nodes) - length) // 2, len(nodes) - length))
    return [nodes[start : start + length] for start in starts]


def _is_ruined(trial: Trial) -> bool:
    return any(each.relative_error > _RUINED for each in (trial.differences or {}).values())
