"""Every rewrite. Of those that apply to a node, the search tries the smallest first."""

from types import ModuleType

from trt_bisect.rewrites.ops import (
    axes,
    barriers,
    bodies,
    einsum,
    elementwise,
    gathers,
    grid_sample,
    layout,
    masks,
    normalisations,
    operands,
    pads,
    pooling,
    products,
    quantisation,
    ranges,
    recurrent,
    reductions,
    resize,
    scatters,
    sorting,
    types,
)
from trt_bisect.rewrites.rewrite import Rewrite


def _defined_in(*modules: ModuleType) -> list[Rewrite]:
    return [x for module in modules for x in vars(module).values() if isinstance(x, Rewrite)]


REWRITES = _defined_in(
    *(operands, ranges, axes, types, quantisation, elementwise, reductions, normalisations),
    *(products, einsum, pooling, resize, grid_sample, gathers, scatters, layout, pads, masks),
    *(sorting, recurrent, bodies),
)
BARRIERS = _defined_in(barriers)
"""These keep the node, and put nodes after it that a compiler may not fuse through."""
INLINING = [bodies.inline_function, bodies.inline_decided_branch]
"""These bring nodes into the main graph, where the other rewrites can reach them."""
