"""Passes that cut a test case down to a subgraph. They mark nothing, and change no value."""

from collections.abc import Callable, Iterable, Sequence, Set

from trt_bisect.search.cut.reducer import Reducer
from trt_bisect.search.oracle import Answer
from trt_bisect.search.subgraph import Cutter

# Thinning costs about two builds for each node that has to stay. So it gives up after this many
# subgraphs in a row have passed, which is enough to finish on one of ten nodes or so.
_PATIENCE, _SHORT_PATIENCE = 20, 8
_LARGE = 64
# More nodes than this are first tried in windows of a sixth, which overlap by half.
_MEDIUM, _WINDOWS_APART = 24, 6
# If more windows than this cannot tell, the cause is one that their halves would have too.
_MOST_UNCLEAR = 3
_DEPTHS, _RADII = (1, 4, 8, 32), (0, 1, 2, 4)
# With so few nodes, runs of every length are tried in one round.
_FEW = 12


def reduce_by_cuts(reducer: Reducer) -> None:
    reducer.best.oracle.session.target.progress.enter("Bisecting")
    for each in CUT_PASSES:
        reducer.run(each)


def follow_the_error(reducer: Reducer) -> None:
    """Keep the node that the target's error names, or what the first wrong tensor depends on."""
    best, graph = reducer.best, reducer.cutter.graph
    if best.named_node is not None:
        reducer.first([reducer.cutter.with_support([best.named_node])])
    elif best.trial.wrong:
        reducer.first([graph.ancestors(graph.producers([best.trial.wrong[0].tensor]))])


def grow_from_named_node(reducer: Reducer) -> None:
    """Try the named node with ever more of what came before, as a parser has seen only that."""
    cutter, named = reducer.cutter, reducer.best.named_node
    if named is None:
        return
    nodes, candidates = {named}, [{named}]
    for depth in range(1, _DEPTHS[-1] + 1):
        nodes = nodes.union(cutter.main_nodes(p for n in nodes for p in cutter.graph.parents(n)))
        if depth in _DEPTHS:
            candidates.append(cutter.with_support(nodes))
    reducer.first([*candidates, cutter.graph.ancestors([named])])


def grow_from_mentioned_nodes(reducer: Reducer) -> None:
    """Try the nodes that a builder's message mentions, with ever more of their neighbours."""
    cutter, nodes, candidates = reducer.cutter, set(reducer.best.mentioned_nodes), []
    for radius in range(_RADII[-1] + 1 if nodes and reducer.best.named_node is None else 0):
        if radius in _RADII:
            candidates.append(cutter.with_support(nodes))
        nodes |= cutter.graph.neighbours(cutter.real_nodes(nodes)) & reducer.nodes
    reducer.first(candidates)


def step_into_windows(reducer: Reducer) -> None:
    """Keep whichever of some overlapping windows fails, while the subgraph is large.

    Finding one end at a time builds most of it log2(n) times. The small windows add up to under
    twice its size, can be built all at once, and find a fault that spans under a twelfth of it.
    The two large ones find any that spans under a quarter.
    """
    while reducer.first(_small_windows(reducer)) or reducer.first(_unclear_halves(reducer)):
        follow_the_error(reducer)
    while reducer.first(_large_windows(reducer.cutter, reducer.nodes)):
        follow_the_error(reducer)


def bisect_both_ends(reducer: Reducer) -> None:
    """Find the shortest failing start of the subgraph, then the shortest failing end of that."""
    for step in (1, -1):
        order = reducer.cutter.main_nodes(reducer.nodes)[::step]
        reducer.shortest(len(order), lambda n: reducer.cutter.with_support(order[:n]))  # noqa: B023
        follow_the_error(reducer)


def thin_main_nodes(reducer: Reducer) -> None:
    is_done = _thin(reducer, reducer.cutter.main_nodes, reducer.cutter.with_support)
    reducer.keep(reducer.best.knowing(is_fully_cut=is_done))


def thin_all_nodes(reducer: Reducer) -> None:
    """Cut out weight and shape arithmetic too, where that may hold the culprit or be all."""
    has_main = bool(reducer.cutter.main_nodes(reducer.nodes))
    if reducer.best.trial.wrong and reducer.best.oracle.session.steps.shrink_nodes and has_main:
        return  # The edits do that in fewer builds, and the remedy need not wait for them.
    is_done = _thin(reducer, reducer.cutter.real_nodes, set, reducer.best.evidence.is_fully_cut)
    reducer.keep(reducer.best.knowing(is_fully_cut=is_done))


def split_off_arithmetic(reducer: Reducer) -> None:
    """Try without any weight and shape arithmetic, and then with only that."""
    main = reducer.cutter.main_nodes(reducer.nodes)
    if reducer.cut_to(main).nodes != reducer.nodes:
        reducer.first([main, reducer.cutter.real_nodes(reducer.nodes.difference(main))])


def keep_only_constants(reducer: Reducer) -> None:
    """Try only the Constant nodes, which have attributes to trip over too."""
    constants = reducer.nodes.difference(reducer.cutter.real_nodes(reducer.nodes))
    if reducer.best.trial.failure and (constants == reducer.nodes or reducer.first([constants])):
        _thin(reducer, sorted, set)


CUT_PASSES = (
    grow_from_named_node,
    grow_from_mentioned_nodes,
    follow_the_error,
    step_into_windows,
    bisect_both_ends,
    thin_main_nodes,
    split_off_arithmetic,
    thin_all_nodes,
    keep_only_constants,
)


def _thin(
    reducer: Reducer,
    removable: Callable[[Iterable[int]], Sequence[int]],
    complete: Callable[[Iterable[int]], set[int]],
    is_patient: bool = True,
) -> bool:
    """Cut out ever shorter runs of nodes, until none can go. False if it gave up."""
    is_patient &= not reducer.best.evidence.hangs
    left = patience = _PATIENCE if is_patient else _SHORT_PATIENCE
    length, before = len(removable(reducer.nodes)), None
    while length > 1 or reducer.nodes != before:
        order, before = removable(reducer.nodes)[::-1], reducer.nodes
        runs: list[Set[int]] = []
        while not runs or (length > 1 and len(order) <= _FEW):
            length = max(1, min(length, len(order)) // 2)
            runs += (frozenset(order[n : n + length]) for n in range(0, len(order) or 1, length))
        runs = list(dict.fromkeys(runs))
        while runs := _open(reducer, runs):
            if left <= 0:
                return False
            nodes, now, later = reducer.nodes, runs[:left], runs[left:]
            again, refused = reducer.drop(now, lambda run: complete(removable(nodes - run)))  # noqa: B023
            runs, left = [*again, *later], left - refused
            if reducer.nodes != nodes:
                follow_the_error(reducer)
                left = patience
    return True


def _open(reducer: Reducer, runs: Iterable[Set[int]]) -> list[Set[int]]:
    """List the runs that are yet to be cut out. The suspect alone is left to its control."""
    suspect, rest = reducer.best.suspect_and_rest()
    return [run for run in runs if run & reducer.nodes and (run != {suspect} or suspect in rest)]


def _small_windows(reducer: Reducer) -> list[set[int]]:
    order = reducer.cutter.main_nodes(reducer.nodes)
    return _windows(reducer.cutter, order, _WINDOWS_APART) if len(order) > _MEDIUM else []


def _windows(cutter: Cutter, order: Sequence[int], apart: int) -> list[set[int]]:
    """Give `apart` windows side by side, and one across each seam."""
    ends = [len(order) * half // (2 * apart) for half in range(2 * apart + 1)]
    return [cutter.with_support(order[a:b]) for a, b in zip(ends, ends[2:], strict=False)]


def _unclear_halves(reducer: Reducer) -> list[set[int]]:
    """Halve the windows that trip over another fault, since they may still hold this one."""
    cutter = reducer.cutter
    unclear = [
        cutter.main_nodes(window)
        for window in _small_windows(reducer)
        if Answer.UNKNOWN in reducer.best.oracle.answers(reducer.cut_to(window))
    ]
    if len(unclear) > _MOST_UNCLEAR:
        return []
    return [half for order in unclear for half in _windows(cutter, order, 2)]


def _large_windows(cutter: Cutter, nodes: Iterable[int]) -> list[set[int]]:
    order = cutter.main_nodes(nodes)
    length = len(order) * 5 // 8
    ends = (order[:length], order[-length:]) if len(order) > _LARGE else ()
    return list(map(cutter.with_support, ends))
