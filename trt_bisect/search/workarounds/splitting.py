"""Choose what runs where: the heavy work on the target, with the fewest hand-overs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, ValueInfoProto, helper

from trt_bisect.backends.base import STOOD_IN
from trt_bisect.backends.custom_ops import function_for
from trt_bisect.graph import cut, edit, profiles, types, walk
from trt_bisect.graph.index import RANDOM_OPS
from trt_bisect.graph.partition import Part, Share, feeds_of, partition, tied_by
from trt_bisect.graph.shaping import shaping_operands
from trt_bisect.graph.work import Work
from trt_bisect.judge.reference import Reference, plain
from trt_bisect.rewrites import Rewrite, rewritten
from trt_bisect.search.subgraph import Cutter
from trt_bisect.search.subgraph.known import known_of
from trt_bisect.search.subgraph.workload import workload
from trt_bisect.tensors import Tensors

# A part is worth its two hand-overs if it has this share of the model's multiplications, or the
# second share of all its work.
_REAL_PRODUCTS, _REAL_WORK = 0.01, 0.1


class CannotSplit(Exception):
    """Says why the model cannot be run in parts."""


class Split(NamedTuple):
    parts: list[Part]
    nodes: list[list[str]]
    """For each part, the user's nodes that run only there."""
    shares: list[float]
    """For each part, its share of the work."""

    @property
    def share(self) -> float:
        """Give the share of the work that is on the target."""
        return sum(x for part, x in zip(self.parts, self.shares, strict=True) if part.is_on_target)

    def beats(self, other: "Split") -> bool:
        gain = self.share - other.share
        is_simpler = len(self.parts) < len(other.parts)
        return gain > _REAL_PRODUCTS or (is_simpler and gain > -_REAL_PRODUCTS)


class Splitter:
    def __init__(self, cutter: Cutter) -> None:
        self._cutter, self._graph, self._known = cutter, cutter.graph, known_of(cutter)
        self._work, self._elements = workload(cutter), dict[str, int]()
        self._whole = self._work_of(self._graph.in_use())
        self.random = {
            index
            for index, node in enumerate(self._graph.nodes)
            if any(walk.op(inner) in RANDOM_OPS for inner in walk.nested_nodes([node]))
        }
        """These stay off the target, so that each of its parts can be checked."""

    def split(self, moved: Collection[str], forms: Mapping[str, Rewrite] | None = None) -> Split:
        """Take these nodes off the target, with those that cannot stay or are not worth it.

        `forms` are made in whichever part has their nodes.
        """
        cutter, graph = self._cutter, self._graph
        nodes = self.random.union(self._sized_by_data(), *map(graph.named, moved))
        inner = set[str]()
        while True:
            nodes |= tied_by(graph, inner)
            nodes.update(cutter.main_nodes(cutter.close(nodes)))  # Q/DQ pairs stay together.
            shares = partition(graph, nodes, inner)
            handed = {name for each in shares for name in cut.entering(graph, each.nodes)}
            # These have no array to hand over, as with a sequence.
            if opaque := {
                n for n in handed - inner if n in graph.producer and n not in cutter.values
            }:
                inner |= opaque
                continue
            on_target = [each for each in shares if each.is_on_target]
            stuck = set(self._reading_any_rank(on_target))
            light = {index for each in on_target if not self._is_real(each) for index in each.own}
            if not (more := stuck - nodes or light):
                break
            nodes |= more
        return Split(
            [self._part(each, forms or {}) for each in shares],
            [[graph.nodes[i].name for i in cutter.real_nodes(each.own)] for each in shares],
            [self._work_of(each.own).share_of(self._whole) for each in shares],
        )

    def _work_of(self, nodes: Collection[int]) -> Work:
        return sum((self._work[index] for index in nodes), Work())

    def _is_real(self, share: Share) -> bool:
        work, whole = self._work_of(share.own), self._whole
        has_products = work.multiplications > _REAL_PRODUCTS * whole.multiplications
        return has_products or work.total > _REAL_WORK * whole.total

    def _reading_any_rank(self, shares: Sequence[Share]) -> Iterator[int]:
        """Yield the nodes that are handed a tensor of no fixed rank, which no engine takes."""
        graph = self._graph
        for share in shares:
            for name in set(cut.entering(graph, share.nodes)).difference(graph.inputs):
                if (kind := self._known.type(name)) and kind.dims is None:
                    yield from set(graph.consumers[name]).intersection(share.nodes)

    def _sized_by_data(self) -> list[int]:
        """List the nodes that take a size from the values of the data.

        Nothing bounds such a size, so an engine could neither plan for it nor take it as an input.
        """
        graph = self._graph
        sizes = [name for name, value in graph.inputs.items() if profiles.ranged_by_value(value)]
        free = graph.data_free(shapes=True, also=sizes)
        return [i for i, x in enumerate(graph.nodes) if not free.issuperset(shaping_operands(x))]

    def _part(self, share: Share, forms: Mapping[str, Rewrite]) -> Part:
        cutter, model = self._cutter, self._model(share.nodes, share.outputs)
        model = rewritten(model, forms, self._known) if forms else model
        ranged = (x.name for x in model.graph.input if profiles.ranged_by_value(x))
        given = {}
        for name in ranged if share.is_on_target else ():
            if cutter.profiles and name in cutter.profiles[0]:
                given[name] = cutter.profiles[0][name]
            elif cutter.is_shape_tensor(name):
                given[name] = (tuple(np.ravel(cutter.values[name]).tolist()),) * 3
        return Part(model, share.is_on_target, given or None)

    def _model(self, nodes: Sequence[int], outputs: Sequence[str]) -> ModelProto:
        graph = self._graph
        inputs = [graph.inputs.get(n) or self._declare(n) for n in cut.entering(graph, nodes)]
        results = [graph.outputs.get(name) or self._declare(name) for name in outputs]
        return cut.extract(graph, nodes, cut.named_alike(inputs), results)

    def _declare(self, name: str) -> ValueInfoProto:
        kind = self._known.type(name)
        if (
            kind is None
            or (element := kind.element or self._element(name)) not in types.PORTABLE_TYPES
        ):
            raise CannotSplit(f"the tensor '{name}' cannot be passed between them.")
        return helper.make_tensor_value_info(name, element, kind.dims)

    def _element(self, name: str) -> int:
        """Give a tensor's element type, by running the reference up to it.

        ONNX Runtime knows the types behind ops of its own, which ONNX cannot infer.
        """
        if name not in self._elements:
            part = Part(cut.prune(self._graph, [name]), is_on_target=False)
            (result,) = on_reference(
                self._cutter.reference, part, [feeds_of(part, self._cutter.sample)]
            )
            self._elements[name] = helper.np_dtype_to_tensor_dtype(result[name].dtype)
        return self._elements[name]


def on_reference(reference: Reference, part: Part, feeds: Sequence[Tensors]) -> list[Tensors]:
    """Run a part on the reference.

    Its own parts are not widened, since the user will run them as they are.
    """
    own = (x for x in part.model.graph.node if function_for(reference.runner.custom_ops, x))
    if not part.is_on_target and (node := next(own, None)):
        raise CannotSplit(f"'{node.name}' needs your function, which a saved script would lack.")
    if part.is_on_target:
        outcomes = reference.run_each(edit.widen(part.model), feeds)
    else:
        outcomes = reference.runner.run_each(reference.spelled(part.model), feeds)
    for outcome in outcomes:
        if not outcome.results or (STOOD_IN in outcome.log and not part.is_on_target):
            said = outcome.failure.message if outcome.failure else outcome.log
            raise CannotSplit(f"ONNX Runtime refuses one. {plain(said.replace(STOOD_IN, ''))}")
    return [outcome.results[0] for outcome in outcomes]
