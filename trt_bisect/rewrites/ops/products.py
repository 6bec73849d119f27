"""Restate matrix products and convolutions, so that a compiler chooses other kernels."""

from math import prod

import numpy as np

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.shapes import END, by_channel, joined, lengths, reshaped
from trt_bisect.rewrites.site import FINITE, Site, Tensor, require
from trt_bisect.rewrites.terms import Term, has_floats, wide
from trt_bisect.rewrites.windows import on_images, padded, windows

# Mul and ReduceSum may hold every term in memory: so many for each result, or so many in all.
_SHORT_SUM, _FEW_TERMS = 64, 2**24


@rewrite("Gemm", words="write {} as MatMul and Add")
def gemm_as_matmul(site: Site) -> Tensor:
    alpha, beta = site.setting("alpha"), site.setting("beta")
    require(has_floats(site, site.input(0)) or alpha == beta == 1)
    # The product may overflow a narrow type before alpha scales it.
    a, b, *bias = (
        Term(site, x) if alpha == 1 else wide(site, x) for x in site.inputs if x is not None
    )
    a = a.Transpose(perm=[1, 0]) if site.setting("transA") else a
    y = a.MatMul(b.Transpose(perm=[1, 0]) if site.setting("transB") else b)
    y = y if alpha == 1 else y * alpha
    if bias and beta:
        _assume_no_overflow(y)
        y += bias[0] if beta == 1 else bias[0] * beta
    return y.like(site.input(0))


@rewrite("MatMul", words="swap and transpose the operands of {}, and transpose its result")
def matmul_transposed(site: Site) -> Tensor:
    def turned(x: Tensor) -> Tensor:
        rank = site.rank(x)
        require(rank > 1)
        return site.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2])

    return turned(site.MatMul(turned(site.input(1)), turned(site.input(0))))


@rewrite("MatMul", words="compute {} at another rank, between Reshapes")
def matmul_at_other_rank(site: Site) -> Tensor:
    a, b = site.inputs
    left, right = site.rank(a), site.rank(b)
    if left > 2 and right == 2:
        shape = joined(site, *lengths(site, a, range(left - 1)), site.length(b, 1))
        return reshaped(site, site.MatMul(site.Flatten(a, axis=left - 1), b), shape)
    # Both get one batch axis more than either has, and a vector becomes a matrix.
    rank = max(left, right, 2) + 1
    a = site.Unsqueeze(a, axes=list(range(rank - left)))
    b = site.Unsqueeze(b, axes=[*range(rank - max(right, 2)), *[rank - 1] * (right == 1)])
    added = [0, *[rank - 2] * (left == 1), *[rank - 1] * (right == 1)]
    return site.Squeeze(site.MatMul(a, b), axes=added)


@rewrite("MatMul", words="write {} as a 1x1 Conv")
def matmul_as_conv(site: Site) -> Tensor:
    a, b = site.inputs
    require(site.rank(b) == 2 and has_floats(site, b))
    kernel, rank = site.value(b).T[..., None, None], site.rank(a)
    pixels = site.Unsqueeze(a if rank == 2 else site.Flatten(a, axis=rank - 1), axes=[2, 3])
    rows = site.Squeeze(site.Conv(pixels, site.constant(kernel)), axes=[2, 3])
    if rank == 2:
        return rows
    return reshaped(site, rows, joined(site, *lengths(site, a, range(rank - 1)), len(kernel)))


@rewrite("MatMul", words="write {} as Mul and ReduceSum, in FP32 at least")
def matmul_as_sum(site: Site) -> Tensor:
    a, b = (wide(site, x) for x in site.inputs)
    left, right = site.shape(a.tensor), site.shape(b.tensor)
    depth = left[-1] or right[-min(len(right), 2)] or _FEW_TERMS
    if depth > _SHORT_SUM:
        require(prod(n or _FEW_TERMS for n in site.shape(site.output())) * depth <= _FEW_TERMS)
    if len(right) > 1:
        a = a.Unsqueeze(axes=[len(left)])
        b = b.Unsqueeze(axes=[len(right) - 2]) if len(left) > 1 else b
    terms = a * b
    axis = site.rank(terms.tensor) - min(len(right), 2)
    return terms.ReduceSum(axes=[axis], keepdims=0).like(site.input(0))


@rewrite("Conv", "ConvTranspose", words="compute {} in 2-D, between Unsqueeze and Squeeze")
def conv_in_2d(site: Site) -> Tensor:
    return on_images(site, 2)


@rewrite("Conv", words="take the padding out of {}, into a Pad before it")
def conv_after_pad(site: Site) -> Tensor:
    x = padded(Term(site, site.input(0)), windows(site, _kernel(site))).tensor
    require(x is not site.input(0))
    return site.again(x, *site.inputs[1:], pads=None, auto_pad=None)[0]


@rewrite("Conv", "ConvTranspose", words="take the bias out of {}, into an Add after it")
def conv_then_bias(site: Site) -> Tensor:
    require(site.input(2) is not None)
    return _biased(Term(site, site.again(*site.inputs[:2])[0]))


@rewrite("ConvTranspose", words="put zeros between the weights of {}, in place of its dilations")
def dilation_in_weights(site: Site) -> Tensor:
    weights, steps = site.value(site.input(1)), [1, 1, *site.setting("dilations", ())]
    require(max(steps) > 1)
    site.assume(FINITE)
    shape = [(size - 1) * step + 1 for size, step in zip(weights.shape, steps, strict=True)]
    spread = np.zeros(shape, weights.dtype)
    spread[tuple(slice(None, None, step) for step in steps)] = weights
    operands = site.input(0), spread, site.input(2)
    return site.again(*operands, dilations=None, kernel_shape=shape[2:])[0]


@rewrite("ConvTranspose", words="compute {} with no padding, and Pad and Slice its result")
def conv_transpose_then_crop(site: Site) -> Tensor:
    starts, ends = _cropping(site)
    require(any(starts) or any(ends))
    plain = dict.fromkeys(("pads", "auto_pad", "output_padding", "output_shape"))
    return _cropped(Term(site, site.again(*site.inputs[:2], **plain)[0]), starts, ends)


@rewrite("ConvTranspose", words="write {} as a Conv, with zeros between the elements of its input")
def conv_transpose_as_conv(site: Site) -> Tensor:
    x, weights, group = site.input(0), site.value(site.input(1)), site.setting("group")
    kernel = weights.shape[2:]
    strides, dilations = (
        site.setting(name, [1] * len(kernel)) for name in ("strides", "dilations")
    )
    for axis, stride in enumerate(strides, 2):
        x = _spread_out(site, x, axis, stride) if stride > 1 else x
    by_group = weights.reshape(group, -1, *weights.shape[1:]).swapaxes(1, 2)
    turned = np.flip(by_group.reshape(-1, *by_group.shape[2:]), tuple(range(2, weights.ndim)))
    reach = [(size - 1) * step for size, step in zip(kernel, dilations, strict=True)]
    full = site.Conv(x, turned.copy(), group=group, dilations=dilations, pads=reach * 2)
    return _cropped(Term(site, full), *_cropping(site))


def _spread_out(site: Site, x: Tensor, axis: int, stride: int) -> Tensor:
    """Put `stride - 1` zeros between the elements along an axis."""
    sizes, rank = lengths(site, x), site.rank(x)
    sizes[axis] = (Term(site, sizes[axis]) * stride).tensor
    pads = [stride - 1 if n == rank + axis + 2 else 0 for n in range(2 * rank + 2)]
    wide = site.Pad(site.Unsqueeze(x, axes=[axis + 1]), pads)
    return site.Slice(reshaped(site, wide, joined(site, *sizes)), [0], [1 - stride], [axis])


def _cropping(site: Site) -> tuple[list[int], list[int]]:
    """Give what a ConvTranspose cuts from the start of its full result, and adds at the end."""
    kernel, auto_pad = _kernel(site), site.setting("auto_pad")
    count, shape = len(kernel), site.setting("output_shape")
    strides, dilations = (site.setting(name, [1] * count) for name in ("strides", "dilations"))
    extra, pads = site.setting("output_padding", [0] * count), site.setting("pads", [0] * 2 * count)
    for i in range(count) if shape or auto_pad.startswith("SAME") else ():
        total = extra[i] + (kernel[i] - 1) * dilations[i] + 1 - strides[i]
        total += strides[i] * site.size(site.input(0), 2 + i) - shape[i - count] if shape else 0
        # Runtimes agree on a result that is longer than the full one only where it is by 1.
        require(total >= 0 or (total == -1 and shape and auto_pad != "SAME_UPPER"))
        pads[i] = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        pads[count + i] = total - pads[i]
    return pads[:count], [more - pad for more, pad in zip(extra, pads[count:], strict=True)]


def _cropped(y: Term, starts: list[int], ends: list[int]) -> Tensor:
    """Turn the full result of a ConvTranspose, with no bias, into the node's own."""
    count = len(starts)
    if max(ends) > 0:
        y = y.Pad([0] * (count + 4) + [max(end, 0) for end in ends])
    if any(starts) or min(ends) < 0:
        y = y.Slice(starts, [end if end < 0 else END for end in ends], [*range(2, 2 + count)])
    return _biased(y)


def _kernel(site: Site) -> list[int]:
    weights = site.input(1)
    stated: list[int] = site.setting("kernel_shape")
    return stated or [site.size(weights, axis) for axis in range(2, site.rank(weights))]


def _biased(y: Term) -> Tensor:
    site = y.site
    if site.input(2) is not None:
        _assume_no_overflow(y)
        y += by_channel(Term(site, site.input(2)))
    return y.tensor


def _assume_no_overflow(product: Term) -> None:
    if product.site.dtype(product.tensor) == np.float16:
        product.site.assume("its product fits in FP16 before the bias is added")
