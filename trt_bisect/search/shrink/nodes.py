"""Passes that remove nodes. Each goes from the last node to the first."""

from collections.abc import Hashable, Iterator
from functools import partial

from trt_bisect.graph import bodies, rewire, walk
from trt_bisect.search.shrink.shrinker import Shrinker, in_runs
from trt_bisect.search.subject import Selection, Subject

_BODIES = {"If": ("then_branch", "else_branch"), "Loop": ("body",)}


def drop_outputs(shrinker: Shrinker) -> None:
    names = list(shrinker.subject.graph.outputs)[::-1]
    in_runs([partial(rewire.drop_output, name) for name in names], shrinker.offer_edits)


def cut_out(shrinker: Shrinker) -> None:
    graph = shrinker.subject.graph
    names = [graph.nodes[index].name for index in _removable(shrinker)]
    in_runs(names, lambda run: shrinker.offer(shrinker.without(run)))


def turn_into_inputs(shrinker: Shrinker) -> None:
    """Unlike a cut, this drops all that only the node needed, and so adds no output."""
    for name in _removable_results(shrinker):
        subject = shrinker.subject
        readers = subject.graph.consumers.get(name)
        if readers and name in subject.graph.producer and name not in subject.graph.outputs:
            like = subject.piece(Selection(subject.close(readers)))
            feeds = [
                partial(rewire.feed, each) for each in like.model.graph.input if each.name == name
            ]
            shrinker.offer(shrinker.edited(feeds, like))


def turn_into_weights(shrinker: Shrinker) -> None:
    for name in _removable_results(shrinker):
        values = shrinker.subject.values
        if name in values:
            shrinker.offer_edits([partial(rewire.freeze, name, values.typed(name))])


def skip_blocks(shrinker: Shrinker) -> None:
    """Read an earlier tensor of the same type and shape: the first there is, or else the nearest.

    That skips nodes which cannot go singly, such as a Reshape and its inverse, or a Q/DQ pair.
    """
    subject = shrinker.subject
    alike: dict[Hashable, list[str]] = {}
    for name in (*subject.graph.inputs, *subject.graph.producer):
        if name in subject.values and name not in subject.data_free:
            alike.setdefault(_kind(subject, name), []).append(name)
    for name in _removable_results(shrinker):
        if name in subject.values and name not in subject.data_free:
            group = alike[_kind(subject, name)]
            earlier = group[: group.index(name)]
            for source in dict.fromkeys(earlier[:1] + earlier[-1:]):
                shrinker.offer_edits([partial(rewire.redirect, name, source)])


def bypass_alike(shrinker: Shrinker) -> None:
    """Read a node's operand in place of its result, where they have one shape. Most such work."""
    subject, edits = shrinker.subject, []
    for name, operands in _operands(shrinker):
        known = (
            each for each in operands if each not in subject.data_free and name in subject.values
        )
        if alike := next((n for n in known if _kind(subject, n) == _kind(subject, name)), None):
            edits.append(partial(rewire.redirect, name, alike))
    in_runs(edits, shrinker.offer_edits)


def bypass(shrinker: Shrinker) -> None:
    """The same with any operand of that type. The reference refuses what does not fit."""
    pairs = [(name, each) for name, operands in _operands(shrinker) for each in operands]
    in_runs([partial(rewire.redirect, *pair) for pair in pairs], shrinker.offer_edits)


def inline_bodies(shrinker: Shrinker) -> None:
    """If the fault survives without the If or Loop that was blamed, it lies in the body."""
    failure = shrinker.fault.failure
    is_compiled_only = failure is not None and failure.phase != "run"
    for node in reversed(shrinker.subject.graph.nodes):
        for body in _BODIES.get(walk.op(node), ()):
            # A body that never ran may have a fault of its own, but not the user's.
            if body != shrinker.bodies_run[node.name] and not is_compiled_only:
                continue
            inline: rewire.Edit = partial(bodies.inline_branch, node.name, body)
            if body == "body":
                inline = partial(bodies.inline_first_turn, node.name)
            piece, suspects = shrinker.edited([inline]), shrinker.best.suspects
            if node.name in suspects:
                old = {outer.name for outer in shrinker.subject.graph.nodes}
                suspects |= {inner.name for inner in piece.model.graph.node} - old
            shrinker.offer(piece, suspects)


def thin_bodies(shrinker: Shrinker) -> None:
    pairs = bodies.inner_operands(shrinker.best.piece.model)
    in_runs([partial(bodies.bypass_inner, *pair) for pair in pairs], shrinker.offer_edits)


def _removable(shrinker: Shrinker) -> Iterator[int]:
    subject, suspects = shrinker.subject, shrinker.best.suspects
    for index in reversed(subject.real_nodes(subject.whole.nodes)):
        if {subject.graph.nodes[index].name} != suspects:
            yield index


def _removable_results(shrinker: Shrinker) -> list[str]:
    return [name for index in _removable(shrinker) for name in shrinker.subject.graph.writes[index]]


def _operands(shrinker: Shrinker) -> Iterator[tuple[str, list[str]]]:
    """Each result, with those operands of its node that may have its type."""
    graph, values = shrinker.subject.graph, shrinker.subject.values
    for name in _removable_results(shrinker):
        reads = graph.reads[graph.producer[name]]
        if name in values:
            dtype = values.typed(name).dtype
            reads = [each for each in reads if each in values and values.typed(each).dtype == dtype]
        yield name, reads


def _kind(subject: Subject, name: str) -> Hashable:
    array = subject.values.typed(name)
    return array.dtype, tuple(subject.ranges.sizes(name)) if subject.profiles else array.shape
