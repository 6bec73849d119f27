"""Work out how many turns a Loop makes, where only counters decide that."""

from typing import NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto, ValueInfoProto, helper

from trt_bisect.graph import rewire, walk
from trt_bisect.graph.index import RANDOM_OPS
from trt_bisect.rewrites.facts import DoesNotApply
from trt_bisect.rewrites.shapes import END, scalar
from trt_bisect.rewrites.site import Site, require
from trt_bisect.rewrites.terms import Term

# For each comparison, the operand that is the counter, and whether it may reach the limit.
_COMPARISONS = {"Less": (0, 0), "LessOrEqual": (0, 1), "Greater": (1, 0), "GreaterOrEqual": (1, 1)}
_COUNTING_TYPES = (np.int32, np.int64)


class _Counter(NamedTuple):
    """Stands for a value that is `start + step * turn`."""

    start: Term
    step: int


def count_turns(site: Site) -> Term:
    """Give the number of turns of the site's Loop, as an INT64 scalar.

    It does not apply if the data can end the Loop, or if nothing does.
    """
    limits = _Body(site).limits()
    # With no condition among the operands, runtimes differ on whether the body's counts.
    require(not limits or site.input(1) is not None)
    if site.input(0) is not None:
        limits.append(_whole(Term(site, site.input(0))).Max(0))
    require(limits)
    turns = limits[0]
    for each in limits[1:]:
        turns = turns.Min(each)
    if site.input(1) is None:
        return turns
    starts = Term(site, scalar(site, site.input(1)))
    return turns if starts.value is True else starts.Where(turns, 0)


class _Body:
    """Reads the condition of a Loop's body as comparisons of counters with fixed limits."""

    def __init__(self, site: Site) -> None:
        self._site, self._body = site, (body := site.setting("body"))
        self._writers: dict[str, NodeProto] = {
            name: node for node in body.node for name in node.output
        }
        states = zip(body.input[2:], body.output[1:], site.inputs[2:], strict=False)
        self._states = {formal.name: (after.name, start) for formal, after, start in states}
        self._unchanged = [n for n, (after, _) in self._states.items() if self._source(after) == n]
        self._varying = {value.name for value in body.input}.difference(self._unchanged)
        for node in body.node:
            is_random = any(walk.op(each) in RANDOM_OPS for each in walk.nested_nodes([node]))
            if is_random or not self._varying.isdisjoint(walk.reads(node)):
                self._varying.update(node.output)

    def limits(self, condition: str = "") -> list[Term]:
        """Give the turns that each part of the condition allows."""
        name = self._source(condition or self._body.output[0].name)
        if name == self._body.input[1].name:
            return []
        if name not in self._varying:
            require(np.all(self._outside(name).value))
            return []
        node = self._writer(name, "And", *_COMPARISONS)
        if node.op_type == "And":
            return [limit for each in node.input for limit in self.limits(each)]
        slot, is_inclusive = _COMPARISONS[node.op_type]
        start, step = self._counter(node.input[slot])
        limit = _whole(self._outside(node.input[1 - slot])).Min(END) + is_inclusive
        # The turn in which the comparison first fails is the last.
        return [((limit - start).Max(0) + (step - 1)) / step + 1]

    def _counter(self, name: str) -> _Counter:
        name = self._source(name)
        if name == self._body.input[0].name:
            return _Counter(Term(self._site, self._site.constant(0, np.int64)), 1)
        if name in self._states:
            after, start = self._states[name]
            source, added = self._sum(after)
            require(source == name and added.value and added.value > 0)
            return _Counter(_whole(Term(self._site, start)), added.value)
        if (node := self._writers.get(name)) and node.op_type == "Cast":
            require(helper.tensor_dtype_to_np_dtype(walk.attribute(node, "to")) in _COUNTING_TYPES)
            return self._counter(node.input[0])
        source, added = self._sum(name)
        start, step = self._counter(source)
        return _Counter(start + added, step)

    def _sum(self, name: str) -> tuple[str, Term]:
        """Split a sum into its term that varies and its fixed one."""
        node = self._writer(self._source(name), "Add")
        fixed, varying = sorted(node.input, key=self._varying.__contains__)
        return self._source(varying), _whole(self._outside(fixed))

    def _outside(self, name: str) -> Term:
        """Compute, before the Loop, a tensor that is the same in every turn."""
        require(name not in self._varying)
        part = GraphProto(node=self._body.node, initializer=self._body.initializer)
        part.input.extend(ValueInfoProto(name=each) for each in self._unchanged)
        part.output.append(ValueInfoProto(name=self._source(name)))
        rewire.drop_unused(part)
        starts = [self._states[each][1] for each in self._unchanged]
        return Term(self._site, self._site.graft(part, starts)[0])

    def _source(self, name: str) -> str:
        while (node := self._writers.get(name)) and walk.op(node) == "Identity":
            name = node.input[0]
        return name

    def _writer(self, name: str, *ops: str) -> NodeProto:
        if not (node := self._writers.get(name)) or walk.op(node) not in ops:
            raise DoesNotApply
        return node


def _whole(term: Term) -> Term:
    """Turn an integer of one element into an INT64 scalar."""
    site = term.site
    require(site.dtype(term.tensor) in _COUNTING_TYPES and site.shape(term.tensor) in ((), (1,)))
    return Term(site, scalar(site, term.tensor)).to(np.int64)
