"""Every rewrite. Of those that apply to a node, the search tries the smallest first."""

from types import ModuleType

from trt_bisect.rewrites.ops import (
    axes,
    barriers,
    bits,
    bodies,
    contributed,
    einsum,
    elementwise,
    fourier,
    gathers,
    grid_sample,
    guards,
    layout,
    loops,
    masks,
    normalisations,
    operands,
    pads,
    plugins,
    pooling,
    products,
    quantisation,
    ranges,
    recurrent,
    reductions,
    regions,
    resize,
    scans,
    scatters,
    sequences,
    sorting,
    types,
    unpooling,
    warps,
)
from trt_bisect.rewrites.rewrite import Rewrite


def _defined_in(*modules: ModuleType) -> list[Rewrite]:
    found = (x for module in modules for x in vars(module).values() if isinstance(x, Rewrite))
    return list(dict.fromkeys(found))


REWRITES = _defined_in(
    *(operands, ranges, axes, types, quantisation, elementwise, bits, reductions, scans),
    *(normalisations, products, einsum, fourier, pooling, unpooling, resize, grid_sample, warps),
    *(
        regions,
        gathers,
        scatters,
        layout,
        pads,
        masks,
        sorting,
        recurrent,
        bodies,
        loops,
        sequences,
        contributed,
        plugins,
    ),
)
BARRIERS = _defined_in(barriers)
"""These keep the node, and put nodes after it that a compiler may not fuse through."""
GUARD = guards.zero_for_zeros
"""This avoids no fault of a target, so it is made only where the model's values call for it."""
INLINING = [bodies.inline_function, bodies.inline_decided_branch]
"""These bring nodes into the main graph, where the other rewrites can reach them."""
