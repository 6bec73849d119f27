"""Pass a node's result through nodes that change no value, and that a compiler may not fuse.

Unlike a marked output, they leave the model's outputs as they are.
"""

from collections.abc import Callable, Sequence

import numpy as np
from onnx import ValueInfoProto, helper

from trt_bisect.graph import walk
from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.site import Site, Tensor, require
from trt_bisect.tensors import is_float


@rewrite(words="pass the result of {} through an AveragePool with a kernel of 1")
def pool_after(site: Site) -> Sequence[Tensor]:
    """TensorRT 8 leaves pooling out of the regions that it hands to its compiler, Myelin."""

    def through(x: Tensor, like: Tensor) -> Tensor:
        require(site.dtype(like) in (np.float16, np.float32) and 3 <= site.rank(like) <= 5)
        require(0 not in site.shape(like))
        return site.AveragePool(x, kernel_shape=[1] * (site.rank(like) - 2))

    return _after(site, through)


@rewrite(words="pass the result of {} through a CumSum over a new axis of length 1")
def cumulative_sum_after(site: Site) -> Sequence[Tensor]:
    def through(x: Tensor, like: Tensor) -> Tensor:
        require(is_float(site.dtype(like)))
        return site.Squeeze(site.CumSum(site.Unsqueeze(x, axes=[0]), np.array(0)), axes=[0])

    return _after(site, through)


@rewrite(words="pass the result of {} through a Gather of its last axis, in order")
def gather_after(site: Site) -> Sequence[Tensor]:
    def through(x: Tensor, like: Tensor) -> Tensor:
        require((last := site.rank(like) - 1) >= 0)
        count = site.Gather(site.Shape(x), np.array(last))
        return site.Gather(x, site.Range(0, count, 1), axis=last)

    return _after(site, through)


@rewrite(words="pass the result of {} through an If on its own values, whose branches both copy it")
def branch_after(site: Site) -> Sequence[Tensor]:
    def through(x: Tensor, like: Tensor) -> Tensor:
        element, branches = helper.np_dtype_to_tensor_dtype(site.dtype(like)), {}
        for branch in ("then_branch", "else_branch"):
            name = f"{x.name}/{branch}"
            result = helper.make_tensor_value_info(name, element, site.shape(like))
            copy = helper.make_node("Identity", ["x"], [name], name)
            branches[branch] = helper.make_graph([copy], branch, [], [result])
        choice = helper.make_node("If", ["flag"], ["y"], **branches)
        *inputs, output = (ValueInfoProto(name=name) for name in ("flag", "x", "y"))
        # With the zero, an empty tensor has a first element too.
        padded = site.Concat(site.cast(site.Reshape(x, [-1]), "f4"), np.zeros(1, "f4"), axis=0)
        flag = site.Greater(site.Gather(padded, np.array(0)), 0)
        return site.graft(helper.make_graph([choice], "choice", inputs, [output]), [flag, x])[0]

    return _after(site, through)


def _after(site: Site, through: Callable[[Tensor, Tensor], Tensor]) -> Sequence[Tensor]:
    """`through` also gets the user's own tensor, of which more may be known."""
    require(not any(walk.bodies(site.node)))
    results = enumerate(site.again(*site.inputs))
    return [through(x, site.output(slot)) if site.has_output(slot) else x for slot, x in results]
