"""Find the other places at which a confirmed fault occurs, several in each build.

The same ops only make a candidate. It must be wrong at the culprit's counterpart for the same
reason, right without that node, and wrong among its neighbours too. So it is for a failure.
"""

import operator
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from trt_bisect.graph import cut
from trt_bisect.graph.match import counterparts
from trt_bisect.judge.evidence import StandIns
from trt_bisect.judge.verdict import counts_against_model
from trt_bisect.search.classify import classify
from trt_bisect.search.confirm import PASSES_WITHOUT_CULPRIT
from trt_bisect.search.fault import Fault, Whole
from trt_bisect.search.locate.replay import Replay
from trt_bisect.search.oracle import Answer, Oracle, Request, Trial
from trt_bisect.search.subgraph import Cutter, Subgraph

_MOST_CANDIDATES, _MOST_IN_A_BUILD = 256, 32
_RADIUS = 2


def other_places(fault: Fault, suspects: Iterable[int], left: Collection[int]) -> list[Fault]:
    """Those with their culprit among `suspects`, and all their main nodes among `left`."""
    removal, cutter = fault.evidence.removal, fault.cutter
    if not removal or removal.outcome == "unknown" or fault.trial.subgraph.marks:
        return []
    fault = replace(fault, oracle=(oracle := replace(fault.oracle, is_proof=False)))
    candidates = dict(islice(_candidates(fault, suspects, left), _MOST_CANDIDATES))
    found = ((key, _as_fault(fault, key, trial)) for key, trial in _together(oracle, candidates))
    places = {key: place for key, place in found if place}
    rests = {key: rest for key, x in places.items() if (rest := x.suspect_and_rest()[1])}
    wider = _wider(cutter, {key: x.nodes for key, x in places.items()}, left)
    then = [request for request, _ in _groups(oracle, wider)]
    without = _together(oracle, rests, PASSES_WITHOUT_CULPRIT, then)
    passed = {key for key, trial in without if not trial.wrong}
    if dropped := rests.keys() - passed:
        places = {key: x for key, x in places.items() if key not in dropped}
        wider = _wider(cutter, {key: x.nodes for key, x in places.items()}, left)
    return [
        places[key] for key in sorted(k for k, trial in _together(oracle, wider) if trial.wrong)
    ]


def other_failing_places(fault: Fault, left: Collection[int]) -> Iterator[int]:
    """The culprit's counterparts, for a failure that needs several nodes. No two share a build."""
    cutter, oracle = fault.cutter, replace(fault.oracle, is_proof=False)
    places = dict(islice(_candidates(fault, left, left), _MOST_CANDIDATES))
    wider = _wider(cutter, places, left)
    cuts = {key: (x, cutter.all_but(key, x), wider[key]) for key, x in places.items()}
    for key in places:
        oracle.prefetch(Subgraph(nodes) for each in cuts.values() for nodes in each)
        answers = (oracle.check(Subgraph(x))[0] if x else Answer.CLEAR for x in cuts.pop(key))
        if all(map(operator.is_, answers, (Answer.SAME, Answer.CLEAR, Answer.SAME))):
            yield key


def in_model(whole: Whole, first: Fault, places: Iterable[Fault]) -> list[Fault]:
    """Those that the outputs of the user's own engine do not speak against."""
    kept, explaining = [], None
    for place in places:
        replay = Replay(whole)  # Not kept, since it holds a copy of the model.
        if counts_against_model(place.knowing(effect=replay.effect(place)).evidence):
            kept.append(place)
            if (
                not explaining
                and replay.may_explain(place)
                and replay.explains([place], quick=True)
            ):
                explaining = place
    if not explaining:
        return kept
    if Replay(whole).rules_out(explaining, first):
        return [explaining]
    return [x for x in kept if x is explaining or not Replay(whole).rules_out(explaining, x)]


def _wider(
    cutter: Cutter, places: Mapping[int, frozenset[int]], left: Collection[int]
) -> dict[int, frozenset[int]]:
    """Cutting a place off from its neighbours may be what makes it go wrong."""
    healthy = set(left).difference(*places.values())
    return {
        key: cutter.runnable(cutter.around(cutter.main_nodes(x), _RADIUS, healthy)).nodes
        for key, x in places.items()
    }


def _candidates(
    fault: Fault, suspects: Iterable[int], left: Collection[int]
) -> Iterator[tuple[int, frozenset[int]]]:
    """Each counterpart of the culprit, with the nodes of its place."""
    cutter, graph, culprit = fault.cutter, fault.cutter.graph, fault.culprit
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
    """The first reader of the node's result, then the first of that one's, and so on."""
    while later := [x for x in cutter.main_nodes(cutter.graph.children(node)) if x in left]:
        yield (node := later[0])


def _as_fault(fault: Fault, suspect: int, trial: Trial) -> Fault | None:
    """None if it is right, or goes wrong at another node or for another reason."""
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
    oracle: Oracle,
    parts: Mapping[int, frozenset[int]],
    tries: int = 1,
    then: Sequence[Request] = (),
) -> Iterator[tuple[int, Trial]]:
    """Each part's share of a trial of several: the first that is wrong, or else the last.

    A part is left out if a trial could not tell. Idle workers go on to `then`.
    """
    cutter, tries, groups = oracle.cutter, max(tries, oracle.tries), _groups(oracle, parts)
    while groups:
        request, group = groups.pop(0)
        later = [each for each, _ in groups for _ in range(tries)]
        for left in range(tries, 0, -1):
            oracle.trials.prefetch([*[request] * left, *later, *then])
            trial = oracle.trials.run(request)
            for key in list(group):
                share = _share(cutter, trial, parts[key])
                if share and not share.wrong and left > 1:
                    continue
                group.remove(key)
                if share:
                    yield key, share
            if not group:
                break
    oracle.trials.prefetch(then)


def _groups(oracle: Oracle, parts: Mapping[int, frozenset[int]]) -> list[tuple[Request, list[int]]]:
    return [
        (oracle.request(Subgraph(frozenset().union(*(parts[key] for key in group)))), group)
        for group in _apart(oracle.cutter, parts)
    ]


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
    """Groups that fit in memory, and in which no part reads another's results, and so its error."""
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
        sizes[key] = sum(cutter.values[name].nbytes for name in ends if name in cutter.values)
    batches = cutter.reference.memory.batches
    return [batch for keys, _ in groups for batch in batches({key: sizes[key] for key in keys})]
