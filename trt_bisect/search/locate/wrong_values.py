"""Find each independent fault in a model that runs."""

from collections.abc import Generator, Iterable, Iterator, Set
from dataclasses import replace

from trt_bisect.judge import gap
from trt_bisect.judge.verdict import counts_against_model
from trt_bisect.search.fault import Fault, Whole
from trt_bisect.search.findings import Findings
from trt_bisect.search.locate.aim import aimed_windows, unfused_request
from trt_bisect.search.locate.places import in_model, other_places
from trt_bisect.search.locate.replay import CLEARLY, Replay
from trt_bisect.search.locate.segments import can_get_ahead, likeliest_suspect, segment_requests
from trt_bisect.search.oracle import Oracle, Request, Scan, Trial, first_request, scan
from trt_bisect.search.reduce import Reducer, small_windows
from trt_bisect.search.subgraph import Cutter, Subgraph, inlined

_MOST_FINDINGS = 10
_MOST_UNCONFIRMED = 4
# Two places may be alike by chance, so each gets a reproducer.
_FEWEST_OTHER_PLACES = 2
_RADII = (0, 1, 3)
_LARGEST_NEIGHBOURHOOD = 32
# Mere rounding gives an excess of about a quarter. Well under that, there is nothing to follow.
_NOTABLE_EXCESS = 0.05
_MORE_FAULTS = "There may be more faults: not every suspect node was tested."
_BEHIND_NAN = "Behind a NaN or inf, the further nodes of a cause were seen only in subgraphs."


def early_requests(oracle: Oracle) -> list[Request]:
    """What the search starts with if the outputs are wrong, to be built beside the model."""
    if not can_get_ahead(oracle):
        return []
    if oracle.session.target.capabilities.shows_unfused:
        return [unfused_request(oracle)]
    # Cutting a dynamic model runs the reference at its largest shapes, which can be slow.
    return [] if oracle.cutter.profiles else segment_requests(oracle)


def around(cutter: Cutter, centre: int, among: Set[int]) -> Iterator[set[int]]:
    """Ever larger neighbourhoods."""
    nodes = {centre}
    for radius in range(_RADII[-1] + 1):
        if radius in _RADII:
            yield nodes
        wider = nodes.union(cutter.main_nodes(cutter.graph.neighbours(nodes) & among))
        nodes = set(sorted(wider, key=lambda n: abs(n - centre))[:_LARGEST_NEIGHBOURHOOD])


class WrongValues:
    def __init__(self, whole: Whole, replay: Replay, findings: Findings) -> None:
        self._start = whole
        self._whole, self._oracle, self._cutter = whole.trial, whole.oracle, whole.oracle.cutter
        self._replay, self._findings, graph = replay, findings, self._cutter.graph
        self._left = graph.in_use()
        self._followed: list[Reducer] = []
        self._places: list[Fault] = []
        self._suspects: list[int] | None = None
        """None until the marked model has been judged."""

    def each(self) -> Iterator[Reducer]:
        target = self._oracle.session.target
        self._oracle.trials.hold(first_request(self._oracle, self._cutter.whole))
        if self._whole.wrong:
            target.warm_up()
            yield from self._get_ahead()
        else:
            self._oracle.prefetch([])
        target.progress.enter("Checking each node")
        marks = scan(self._oracle, self._cutter.whole)
        self._findings.record(scan=marks)
        self._suspects = marks.suspects
        if not self._whole.wrong and not marks.suspects:
            target.wind_down()
        for ahead in list(self._followed):
            yield from self._elsewhere(ahead)
        unconfirmed = yield from self._each_inside()
        unconfirmed += yield from self._each_suspect(marks)
        if self._whole.wrong:
            yield from self._what_is_left()
            self._find_the_explanation()
        elif not self._found and self._marking_made_it_better(marks):
            yield from self._follow_the_excess()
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
        """Then any other subgraph would only show the same."""
        return any(each.blame.is_set_up for each in self._found)

    def _get_ahead(self) -> Iterator[Reducer]:
        """The marked model takes longest to build. With workers to spare, find a fault sooner."""
        # The windows are for a fault that marking hides.
        windows = (x & self._left for x in small_windows(self._cutter, self._cutter.whole.nodes))
        oracle, trial = self._oracle, None
        if not can_get_ahead(oracle):
            oracle.prefetch(map(self._subgraph, windows))
            return
        if oracle.session.target.capabilities.shows_unfused:
            oracle.session.target.progress.enter("Looking inside the engine")
            trial = self._first_wrong(self._left.intersection(x) for x in aimed_windows(oracle))
        if not trial:
            oracle.session.target.progress.enter("Checking segments")
            suspect = likeliest_suspect(oracle)
            near = self._around(suspect) if suspect in self._left else ()
            trial = self._first_wrong(near) or self._first_wrong(windows)
        if trial:
            yield from self._follow(trial)

    def _each_inside(self) -> Generator[Reducer, None, int]:
        """The same for the nodes in functions, Ifs and Loops, whose errors their holder drowns."""
        cutter, closed = inlined(self._cutter, self._left)
        if closed:
            names = list(dict.fromkeys(node.name for node in closed))
            self._findings.incomplete(f"The nodes inside {names} were checked only together.")
        if not cutter.holders or self._blames_set_up:
            return 0
        whole = replace(self._start, oracle=self._oracle.on(cutter))
        inside = WrongValues(whole, Replay(whole), self._findings)
        inside._left = {i for i in inside._left if cutter.graph.nodes[i].name in cutter.holders}
        if not (subgraph := inside._subgraph(inside._left)).nodes:
            return 0
        inside._suspects = (marks := scan(whole.oracle, subgraph)).suspects
        unconfirmed = yield from inside._each_suspect(marks)
        if self._whole.wrong:
            inside._find_the_explanation()
        self._followed += inside._followed
        holders = (each.users_node for each in (*inside._found, *inside._places))
        done = {self._cutter.graph.position(node.name) for node in holders if node}
        # A node that feeds one of them a sequence would bring it back into the next subgraph.
        close = self._cutter.close
        self._left -= {index for index in close(done) if done & close([index], keep_pairs=False)}
        return unconfirmed

    def _each_suspect(self, marks: Scan) -> Generator[Reducer, None, int]:
        """Returns how many of them no cut confirmed."""
        if marks.unseen:
            self._findings.incomplete(
                f"{marks.unseen} inner tensors could not be marked and checked."
            )
        unconfirmed = 0
        for number, suspect in enumerate(marks.suspects, 1):
            if self._blames_set_up or suspect not in self._left:
                continue
            if len(self._found) >= _MOST_FINDINGS or unconfirmed >= _MOST_UNCONFIRMED:
                self._findings.incomplete(_MORE_FAULTS)
                break
            # In a model that agrees, most suspects come of marking, and the next will be tried too.
            later = (
                ()
                if self._whole.wrong
                else marks.suspects[number:][: _MOST_UNCONFIRMED - unconfirmed - 1]
            )
            then = (near for each in later if each in self._left for near in self._around(each))
            if trial := self._first_wrong(self._around(suspect), then):
                yield from self._follow(trial)
            else:
                unconfirmed += 1
        return unconfirmed

    def _what_is_left(self) -> Iterator[Reducer]:
        for _ in range(_MOST_FINDINGS):
            if self._blames_set_up:
                break
            if self._followed:
                self._oracle.prefetch([self._subgraph(self._left)])
            hides = any(each.verdict == "wrong" and each.gives_nan_or_inf for each in self._found)
            if not hides and self._replay.explains([*self._found, *self._places], quick=True):
                self._oracle.prefetch([])
                break
            if not (trial := self._first_wrong([self._left]) if self._followed else self._whole):
                break
            yield from self._follow(trial)
        else:
            self._findings.incomplete(_MORE_FAULTS)
        if not self._found:
            # The outputs are wrong, so something is, even if no subgraph behaves quite as they do.
            self._followed.append(reducer := self._findings.follow(self._oracle, self._whole))
            yield reducer
            self._findings.settle(reducer, "present")

    def _find_the_explanation(self) -> None:
        """If one fault accounts for everything, another that should have shown is not there."""
        ours = (each for each in self._followed if each.cutter is self._cutter)
        found = [each for each in ours if counts_against_model(each.best.evidence)]
        if first := next((x for x in found if self._replay.explains([x.best], quick=True)), None):
            first.keep(first.best.knowing(effect="explains"))
            for other in found:
                if other is not first and self._replay.rules_out(first.best, other.best):
                    other.keep(other.best.knowing(effect="absent"))

    def _follow(self, trial: Trial) -> Iterator[Reducer]:
        yield (reducer := self._findings.follow(self._oracle, trial))
        self._findings.settle(reducer, self._replay.effect(reducer.best))
        found = reducer.best
        self._left -= set(self._cutter.main_nodes(found.nodes))
        if counts_against_model(found.evidence) and found.blame.is_set_up:
            # What spoils one subgraph by itself may be what spoilt the earlier ones.
            for earlier in self._followed:
                earlier.keep(earlier.best.knowing(effect="absent"))
        self._followed.append(reducer)
        yield from self._elsewhere(reducer)

    def _elsewhere(self, reducer: Reducer) -> Iterator[Reducer]:
        """A fault that repeats is one cause, which needs only one reproducer."""
        found, suspects = reducer.best, self._suspects
        if suspects is None or not counts_against_model(found.evidence):
            return
        hides = any(each.gives_nan_or_inf for each in self._found)
        may_be_unseen = hides or found.evidence.is_flaky
        accounts = (self._replay.explains(x, quick=True) for x in ([found], self._found))
        if not may_be_unseen and self._whole.wrong and any(accounts):
            return
        # If marking shows this place, it has shown the others too.
        among = suspects if found.culprit in suspects and not may_be_unseen else self._left
        places = in_model(self._start, found, other_places(found, among, self._left))
        if len(places) >= _FEWEST_OTHER_PLACES:
            self._findings.occurs_at(
                reducer, (x.culprit for x in (found, *places) if x.culprit is not None)
            )
            self._left.difference_update(*(self._cutter.main_nodes(x.nodes) for x in places))
            self._places += places
            if hides and _BEHIND_NAN not in self._findings.facts.notes:
                self._findings.note(_BEHIND_NAN)
        elif places and (trial := self._oracle.failing(places[0].trial.subgraph)):
            yield from self._follow(trial)

    def _subgraph(self, nodes: Iterable[int]) -> Subgraph:
        return self._cutter.runnable(self._cutter.main_nodes(nodes))

    def _first_wrong(
        self, candidates: Iterable[Iterable[int]], then: Iterable[Iterable[int]] = ()
    ) -> Trial | None:
        now = (x for x in map(self._subgraph, candidates) if x.nodes)
        subgraphs = self._oracle.in_turn(now, list(map(self._subgraph, then)))
        return next(filter(None, map(self._oracle.failing, subgraphs)), None)

    def _around(self, centre: int) -> Iterator[set[int]]:
        return around(self._cutter, centre, self._left)

    def _marking_made_it_better(self, marks: Scan) -> bool:
        """The marked run's nodes all passed, so its output error is a sample of mere rounding."""
        expected, actual = self._whole.expected, self._whole.actual
        return any(
            gap(expected[name], actual[name]) > CLEARLY * gap(expected[name], marks.seen[name])
            for name, each in (self._whole.differences or {}).items()
            if each.excess and name in marks.seen
        )

    def _follow_the_excess(self) -> Iterator[Reducer]:
        """Look for a fault that marking hides and that the model's own noise drowns.

        Fewer nodes have less noise, so step into the half whose error is largest for its size.
        """
        nodes = self._cutter.main_nodes(self._left)
        while len(nodes) > 2:
            length = (len(nodes) + 1) // 2
            starts = dict.fromkeys((0, (len(nodes) - length) // 2, len(nodes) - length))
            halves = [nodes[start : start + length] for start in starts]
            if trial := self._first_wrong(halves):
                yield from self._follow(trial)
                return
            nodes = max(halves, key=self._excess)
            if self._excess(nodes) < _NOTABLE_EXCESS:
                return

    def _excess(self, nodes: Iterable[int]) -> float:
        _, trial = self._oracle.check(self._subgraph(nodes))
        return max((each.excess for each in (trial.differences or {}).values()), default=0.0)
