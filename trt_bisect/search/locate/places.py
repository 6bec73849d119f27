"""Find the other places at which a confirmed fault occurs, several in each build.

The same ops only make a candidate. It must be wrong at the culprit's counterpart for the same
reason, right without that node, and wrong among its neighbours too. So it is for a failure.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

from trt_bisect.graph import cut
from trt_bisect.graph.match import counterparts
from trt_bisect.judge.evidence import StandIns
from trt_bisect.judge.verdict import counts_against_model
from trt_bisect.search.classify import classify
from trt_bisect.search.confirm import PASSES_WITHOUT_CULPRIT
from trt_bisect.search.fault import Fault, Whole
from trt_bisect.search.locate.replay import Replay
from trt_bisect.search.oracle import Answer, Oracle, Trial
from trt_bisect.search.subgraph import Cutter, Subgraph

_MOST_CANDIDATES, _MOST_IN_A_BUILD = 256, 32
_RADIUS = 2
# Judging more bytes than this takes longer than a build, and one trial is judged on one worker.
_BYTES_IN_A_BUILD = 2**27


def other_places(fault: Fault, suspects: Iterable[int], left: Collection[int]) -> list[Fault]:
    """Find the other places at which a fault gives wrong values.

    Each has its culprit among `suspects`, and all its main nodes among `left`.
    """
    removal, cutter = fault.evidence.removal, fault.cutter
    if not removal or removal.outcome == "unknown" or fault.trial.subgraph.marks:
        return []
    fault = replace(fault, oracle=(oracle := replace(fault.oracle, is_proof=False)))
    candidates = dict(islice(_candidates(fault, cutter, suspects, left), _MOST_CANDIDATES))
    shown = _together(oracle, candidates)
    found = oracle.session.schedule.each(shown, lambda key: _as_fault(fault, key, shown[key]))
    places = {key: place for key, place in zip(shown, found, strict=True) if place}
    rests = {key: rest for key, x in places.items() if (rest := x.suspect_and_rest()[1])}
    wider = _wider(cutter, {key: x.nodes for key, x in places.items()}, left)
    with oracle.session.schedule.beside(partial(_together, oracle, wider)) as in_context:
        without = _together(oracle, rests, PASSES_WITHOUT_CULPRIT)
        dropped = rests.keys() - {key for key, trial in without.items() if not trial.wrong}
        trials = {} if dropped else in_context()
    if dropped:  # Their nodes are healthy, and so may be among the neighbours of the others.
        kept = {key: x.nodes for key, x in places.items() if key not in dropped}
        trials = _together(oracle, _wider(cutter, kept, left))
    return [places[key] for key in sorted(trials) if trials[key].wrong]


def other_failing_places(fault: Fault, oracle: Oracle, left: Collection[int]) -> list[int]:
    """Find the culprit's counterparts among `left` that fail as it does, by halving them.

    `oracle` is for the model without the nodes that are known to fail.
    """
    cutter, schedule = oracle.cutter, oracle.session.schedule
    places = dict(islice(_candidates(fault, cutter, left, left), _MOST_CANDIDATES))
    wider = _wider(cutter, places, left)

    def answer(nodes: frozenset[int]) -> Answer:
        return oracle.check(Subgraph(nodes))[0] if nodes else Answer.CLEAR

    def failing(keys: Sequence[int]) -> list[int]:
        if (found := answer(frozenset().union(*map(places.__getitem__, keys)))) is Answer.CLEAR:
            return []
        if len(keys) > 1:
            halves = keys[: len(keys) // 2], keys[len(keys) // 2 :]
            return [key for half in schedule.each(halves, failing) for key in half]
        if found is not Answer.SAME:
            return []
        rest = cutter.all_but(keys[0], places[keys[0]]) if fault.evidence.size > 1 else frozenset()
        without, in_context = schedule.each([rest, wider[keys[0]]], answer)
        # Its neighbours may have a failure of their own, which says nothing against this one.
        return list(keys) if without is Answer.CLEAR and in_context is not Answer.CLEAR else []

    return failing(list(places))


def first_failing_place(op: str, oracle: Oracle, left: Collection[int]) -> int | None:
    """Find the first node of an op with which the nodes up to there fail, and without it pass.

    That takes a few builds, however the nodes that the failure needs are wired, or how far apart.
    """
    cutter, found = oracle.cutter, list[int]()
    order = cutter.main_nodes(left)
    ends = [count for count, index in enumerate(order) if cutter.graph.op(index) == op]

    def answer(count: int) -> Answer:
        return oracle.check(cutter.runnable(order[:count]))[0] if count else Answer.CLEAR

    def if_failing(number: int) -> int | None:
        return None if answer(ends[number] + 1) is Answer.CLEAR else ends[number]

    oracle.session.schedule.least(range(len(ends)), if_failing, found.append)
    answers = [answer(found[-1] + 1), answer(found[-1])] if found else []
    return order[found[-1]] if answers == [Answer.SAME, Answer.CLEAR] else None


def in_model(whole: Whole, first: Fault, places: Iterable[Fault]) -> list[Fault]:
    """Keep the places that the outputs of the user's own engine do not speak against."""

    def weighed(place: Fault) -> tuple[Fault, bool] | None:
        replay = Replay(whole)  # Not kept, since it holds a copy of the model.
        if not counts_against_model(place.knowing(effect=replay.effect(place)).evidence):
            return None
        return place, replay.may_explain(place) and replay.explains([place], quick=True)

    found = list(filter(None, whole.oracle.session.reference.runner.schedule.each(places, weighed)))
    kept, explaining = [x for x, _ in found], next((x for x, explains in found if explains), None)
    if not explaining:
        return kept
    if Replay(whole).rules_out(explaining, first):
        return [explaining]
    return [x for x in kept if x is explaining or not Replay(whole).rules_out(explaining, x)]


def _wider(
    cutter: Cutter, places: Mapping[int, frozenset[int]], left: Collection[int]
) -> dict[int, frozenset[int]]:
    """Add its healthy neighbours to each place.

    Cutting a place off from them may be what makes it go wrong.
    """
    healthy = set(left).difference(*places.values())
    return {
        key: cutter.runnable(cutter.around(cutter.main_nodes(x), _RADIUS, healthy)).nodes
        for key, x in places.items()
    }


def _candidates(
    fault: Fault, cutter: Cutter, suspects: Iterable[int], left: Collection[int]
) -> Iterator[tuple[int, frozenset[int]]]:
    """Yield each counterpart of the culprit, with the nodes of its place."""
    graph, culprit = cutter.graph, fault.culprit
    main, readers = set(cutter.main_nodes(fault.nodes)), fault.evidence.readers
    if culprit is None or culprit not in main:
        return
    needs_support = cutter.close(main) != fault.nodes
    main.difference_update(map(graph.position, readers))  # Elsewhere those may be any ops.
    for other in sorted(index for index in suspects if graph.op(index) == graph.op(culprit)):
        found = counterparts(graph, culprit, other, main)
        if found.keys() == main and all(index in left for index in found.values()):
            nodes = [*found.values(), *islice(_readers(cutter, other, left), len(readers))]
            yield other, cutter.close(cutter.with_support(nodes) if needs_support else nodes)


def _readers(cutter: Cutter, node: int, left: Collection[int]) -> Iterator[int]:
    """Yield the first reader of the node's result, then the first of that one's, and so on."""
    while later := [x for x in cutter.main_nodes(cutter.graph.children(node)) if x in left]:
        yield (node := later[0])


def _as_fault(fault: Fault, suspect: int, trial: Trial) -> Fault | None:
    """Give the fault as the trial of another place shows it.

    Gives None if that is right, or goes wrong at another node or for another reason.
    """
    found, nodes = replace(fault, trial=trial), fault.cutter.graph.nodes
    writer, rest = found.suspect_and_rest() if trial.wrong else (None, ())
    if writer is None or writer in rest:
        return None
    assert fault.evidence.removal
    removal = replace(fault.evidence.removal, suspect=nodes[writer].name)
    if fault.evidence.readers and writer in fault.cutter.graph.descendants([suspect]) - {suspect}:
        found = found.knowing(stand_ins=StandIns(nodes[suspect].name, [nodes[writer].name]))
    found = classify(found.knowing(removal=removal, cause=None, effect=None))
    return found if (found.verdict, found.culprit) == (fault.verdict, suspect) else None


def _together(
    oracle: Oracle, parts: Mapping[int, frozenset[int]], tries: int = 1
) -> dict[int, Trial]:
    """Build several parts at once, and give each its share: the first that is wrong, or the last.

    A part is left out if a trial could not tell.
    """
    cutter, schedule, tries = oracle.cutter, oracle.session.schedule, max(tries, oracle.tries)

    def shares(group: list[int]) -> dict[int, Trial | None]:
        nodes = frozenset().union(*(parts[key] for key in group))
        trial = oracle.trials.run(oracle.request(Subgraph(nodes)))
        return {key: _share(cutter, trial, parts[key]) for key in group}

    found: dict[int, Trial | None] = {}
    for built in schedule.each(_apart(cutter, parts) * tries, shares):
        for key, share in built.items():
            if key not in found or ((earlier := found[key]) and not earlier.wrong):
                found[key] = share
    return {key: trial for key, trial in found.items() if trial}


def _share(cutter: Cutter, trial: Trial, nodes: frozenset[int]) -> Trial | None:
    leaving = set(cut.leaving(cutter.graph, nodes))
    # Parts may share their shape arithmetic, and then read what would have left it.
    outputs = leaving - cutter.data_free or leaving
    if not outputs.issubset(trial.differences or ()):
        return None
    wrong = [each for each in trial.wrong if each.tensor in outputs]
    actual = {name: array for name, array in trial.actual.items() if name in outputs}
    return Trial(Subgraph(nodes), wrong=wrong, actual=actual)


def _apart(cutter: Cutter, parts: Mapping[int, frozenset[int]]) -> list[list[int]]:
    """Split the parts into groups that can share a build.

    Each group fits in memory, and no part in it reads another's results, and so its error.
    """
    graph, sizes = cutter.graph, {}
    groups: list[tuple[list[int], set[int]]] = []
    for key, nodes in parts.items():
        main = cutter.main_nodes(nodes)
        free = (x for x in groups if len(x[0]) < _MOST_IN_A_BUILD and x[1].isdisjoint(main))
        if not (group := next(free, None)):
            groups.append(group := ([], set()))
        group[0].append(key)
        group[1].update(main, graph.neighbours(main))
        ends = (*cut.entering(graph, nodes), *cut.leaving(graph, nodes))
        sizes[key] = sum(
            cutter.values.outline(name).nbytes for name in ends if name in cutter.values
        )
    batches = partial(cutter.reference.memory.batches, most=_BYTES_IN_A_BUILD)
    return [batch for keys, _ in groups for batch in batches({key: sizes[key] for key in keys})]
