"""Restate a Loop so that a compiler can plan for it: counted, unrolled, or with no sequence."""

from collections.abc import Sequence

import numpy as np
from onnx import GraphProto, NodeProto, ValueInfoProto, helper

from trt_bisect.graph import rewire, walk
from trt_bisect.rewrites.ops.sequences import without_sequence
from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.site import Site, Tensor, require
from trt_bisect.rewrites.turns import count_turns

_MOST_NODES = 4096


@rewrite("Loop", words="give {} the number of its turns, in place of its condition")
def counted_loop(site: Site) -> Sequence[Tensor]:
    turns, body = count_turns(site), _body(site)
    writer = rewire.writer(body, body.output[0].name)
    passes_on = writer and walk.op(writer) == "Identity" and writer.input[0] == body.input[1].name
    require(not passes_on or (site.input(1) is not None and not site.is_constant(site.input(1))))
    body.output[0].name = f"{body.input[1].name}/{site.node.output[0]}/again"
    body.node.append(helper.make_node("Identity", [body.input[1].name], [body.output[0].name]))
    rewire.drop_unused(body)
    return _loop(site, body, [turns.tensor, site.constant(True), *site.inputs[2:]])


@rewrite("Loop", words="unroll {} into a copy of its body for each turn", then=without_sequence)
def unrolled_loop(site: Site) -> Sequence[Tensor]:
    turns, body, states = count_turns(site).value, site.setting("body"), site.inputs[2:]
    require(turns and turns * len(body.node) <= _MOST_NODES)
    ranks = [len(value.type.tensor_type.shape.dim) for value in body.input[:2]]
    goes_on, slices = site.constant(np.array(True, ndmin=ranks[1])), []
    for turn in range(turns):
        number = site.constant(np.array(turn, np.int64, ndmin=ranks[0]))
        results = site.graft(body, [number, goes_on, *states])[1:]
        states, scanned = results[: len(states)], results[len(states) :]
        slices.append([site.Unsqueeze(each, axes=[0]) for each in scanned])
    return [*states, *(site.Concat(*each, axis=0) for each in zip(*slices, strict=True))]


@rewrite("Loop", words="make {} give a scan output in place of a sequence", then=without_sequence)
def sequence_as_scan_output(site: Site) -> Sequence[Tensor]:
    body, starts = _body(site), site.inputs[2:]
    items = {slot: x for slot in range(len(starts)) if (x := _appended(site, body, slot))}
    require(items)
    stacked = [site.node.output[slot] for slot in items if site.has_output(slot)]
    readers = (x for x in site.model.graph.node if not set(stacked).isdisjoint(walk.reads(x)))
    if not all(walk.attribute(each, "new_axis") for each in readers):
        site.assume("each turn adds a tensor of the same shape")
    slots = [slot for slot in range(len(body.output) - 1) if slot not in items]
    for slot in reversed(items):
        del body.input[2 + slot], body.output[1 + slot], starts[slot]
    for number, item in enumerate(items.values()):
        # A body's output must be a tensor of its own.
        body.output.append(ValueInfoProto(name=f"{item}/{site.node.output[0]}/scanned_{number}"))
        body.node.append(helper.make_node("Identity", [item], [body.output[-1].name]))
    rewire.drop_unused(body)
    given = _loop(site, body, [*site.inputs[:2], *starts])
    results = dict(zip([*slots, *items], given, strict=True))
    for slot in items:
        results[slot] = site.untyped("SplitToSequence", [results[slot]], axis=0, keepdims=0)[0]
    return [results[slot] for slot in sorted(results)]


def _appended(site: Site, body: GraphProto, slot: int) -> str | None:
    """Name the tensor that each turn appends to a state, if that is an empty sequence at first."""
    start, formal = site.writer(site.node.input[2 + slot]), body.input[2 + slot].name
    readers: list[NodeProto] = [node for node in body.node if formal in walk.reads(node)]
    if not start or walk.op(start) != "SequenceEmpty" or len(readers) != 1:
        return None
    (insert,), name = readers, body.output[1 + slot].name
    is_only_passed_on = not any(insert.output[0] in walk.reads(node) for node in body.node)
    appends = walk.op(insert) == "SequenceInsert" and not any(insert.input[2:])
    return insert.input[1] if appends and insert.output[0] == name and is_only_passed_on else None


def _body(site: Site) -> GraphProto:
    """Give a copy of the Loop's body."""
    body = GraphProto()
    body.CopyFrom(site.setting("body"))
    return body


def _loop(site: Site, body: GraphProto, operands: Sequence[Tensor | None]) -> list[Tensor]:
    return site.untyped("Loop", operands, len(body.output) - 1, body=body)
