"""Read a sequence's tensors from where they were put into it, so that it needs no sequence."""

from itertools import accumulate

import numpy as np
from onnx import NodeProto

from trt_bisect.graph import walk
from trt_bisect.rewrites.facts import DoesNotApply
from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.shapes import joined, lengths, product, reshaped, scalar
from trt_bisect.rewrites.site import Site, Tensor, require


@rewrite(
    *("ConcatFromSequence", "SequenceAt", "SequenceLength"),
    words="make {} read the tensors that its sequence was made of",
)
def without_sequence(site: Site) -> Tensor:
    maker = _maker(site, site.node.input[0])
    if walk.op(maker) == "SplitToSequence" and not any(maker.input[1:]):
        return _of_slices(site, maker)
    items = _items(site, maker)
    if site.op == "SequenceLength":
        return site.constant(len(items), np.int64)
    if site.op == "SequenceAt":
        position = site.value(site.input(1)).item()
        require(-len(items) <= position < len(items))
        return items[position]
    require(items)
    axis = site.setting("axis")
    if site.setting("new_axis"):
        items = [site.Unsqueeze(each, axes=[axis]) for each in items]
    return site.Concat(*items, axis=axis)


def _maker(site: Site, sequence: str) -> NodeProto:
    """Find the node that writes a sequence, past any copies."""
    while (node := site.writer(sequence)) and walk.op(node) == "Identity":
        sequence = node.input[0]
    if not node:
        raise DoesNotApply
    return node


def _items(site: Site, maker: NodeProto) -> list[Tensor]:
    """List the tensors of a sequence whose length is the same for every input."""
    inserts = []
    while walk.op(maker) == "SequenceInsert":
        inserts.append(maker)
        maker = _maker(site, maker.input[0])
    require(walk.op(maker) in ("SequenceEmpty", "SequenceConstruct", "SplitToSequence"))
    is_split = walk.op(maker) == "SplitToSequence"
    items = _pieces(site, maker) if is_split else list(map(site.tensor, maker.input))
    for node in reversed(inserts):
        at = site.value(site.tensor(node.input[2])).item() if any(node.input[2:]) else len(items)
        items.insert(at, site.tensor(node.input[1]))
    return items


def _pieces(site: Site, split: NodeProto) -> list[Tensor]:
    require(any(split.input[1:]))
    x, sizes = site.tensor(split.input[0]), site.value(site.tensor(split.input[1]))
    axis = walk.attribute(split, "axis", 0)
    if sizes.ndim:
        ends = [0, *accumulate(sizes.tolist())]
    else:
        ends = [*range(0, site.size(x, axis), sizes.item()), site.size(x, axis)]
    return [
        site.Slice(x, ends[n : n + 1], ends[n + 1 : n + 2], [axis]) for n in range(len(ends) - 1)
    ]


def _of_slices(site: Site, split: NodeProto) -> Tensor:
    """Read a sequence of every slice along one axis, however many there are."""
    x = site.tensor(split.input[0])
    axis, keeps = (
        walk.attribute(split, "axis", 0) % site.rank(x),
        walk.attribute(split, "keepdims", 1),
    )
    if site.op == "SequenceLength":
        return scalar(site, site.length(x, axis))
    if keeps:  # An axis of 1 after it makes each slice keep that axis.
        x = site.Unsqueeze(x, axes=[axis + 1])
    if site.op == "SequenceAt":
        return site.Gather(x, scalar(site, site.input(1)), axis=axis)
    is_new, order = site.setting("new_axis"), [n for n in range(site.rank(x)) if n != axis]
    order.insert(at := site.setting("axis") % (len(order) + is_new), axis)
    x = x if order == sorted(order) else site.Transpose(x, perm=order)
    if is_new:
        return x
    sizes = lengths(site, x)
    merged = joined(site, *sizes[:at], product(site, sizes[at : at + 2]), *sizes[at + 2 :])
    return reshaped(site, x, merged)
