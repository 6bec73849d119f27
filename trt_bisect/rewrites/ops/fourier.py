"""Spell Fourier transforms of a static length as products with constant matrices."""

import numpy as np

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.shapes import joined, lengths, reshaped
from trt_bisect.rewrites.site import Site, Tensor, require
from trt_bisect.rewrites.terms import Term, wide
from trt_bisect.tensors import Array

_LARGEST_MATRIX = 2**25


@rewrite("DFT", words="write {} as a MatMul with a constant matrix, in FP32 at least")
def dft_as_matmul(site: Site) -> Tensor:
    x, rank = wide(site, site.input(0)), site.rank(site.input(0))
    axis, parts = np.asarray(site.setting("axis", -2)).item() % rank, site.size(x.tensor, -1)
    is_inverse, is_onesided = site.setting("inverse"), site.setting("onesided")
    gives_real = is_inverse and is_onesided
    require(axis < rank - 1 and (not is_onesided or parts == 1 + is_inverse))
    if (stated := site.setting("dft_length")) is not None:
        length = np.asarray(stated).item()
    else:
        length = 2 * (site.size(x.tensor, axis) - 1) if gives_real else site.size(x.tensor, axis)
    half, given = length // 2 + 1, site.shape(x.tensor)[axis]
    rows = half if gives_real else length
    if given is None:
        x = x.Pad([rows * (slot == rank + axis) for slot in range(2 * rank)])
    else:
        rows = min(rows, given)  # The zeros that pad it add nothing.
    x = x if rows == given else x.Slice([0], [rows], [axis])

    columns = half if is_onesided and not is_inverse else length
    matrix = _matrix(length, rows, parts, columns, 1 if is_inverse else -1)
    if gives_real:  # Each bin stands for its mirror image too, unless it is its own.
        counts = np.where(2 * np.arange(rows) % length, 2, 1)
        matrix = matrix[..., :1] * counts.reshape(-1, 1, 1, 1)
    matrix = (matrix / length if is_inverse else matrix).astype(site.dtype(x.tensor))

    others = [each for each in range(rank - 1) if each != axis]
    order, outer = [*others, axis, rank - 1], lengths(site, site.input(0), others)
    x = x if axis == rank - 2 else x.Transpose(perm=order)
    y = site.MatMul(site.Flatten(x.tensor, axis=rank - 2), matrix.reshape(rows * parts, -1))
    y = reshaped(site, y, joined(site, *outer, *matrix.shape[2:]))
    y = y if axis == rank - 2 else site.Transpose(y, perm=np.argsort(order).tolist())
    return site.cast(y, site.dtype(site.input(0)))


@rewrite("STFT", words="write {} as a strided Conv with the windowed waves, in FP32 at least")
def stft_as_conv(site: Site) -> Tensor:
    x, window = wide(site, site.input(0)), site.input(2)
    # PyTorch leaves out the last axis of a real signal.
    x = x.Unsqueeze(axes=[1]) if site.rank(x.tensor) == 2 else x.Transpose(perm=[0, 2, 1])
    if site.input(3) is not None and (window is None or site.is_constant(site.input(3))):
        length = site.value(site.input(3)).item()
    else:
        length = site.size(x.tensor, 2) if window is None else site.size(window, 0)
    bins, parts = length // 2 + 1 if site.setting("onesided") else length, site.size(x.tensor, 1)
    waves = _matrix(length, length, parts, bins, -1).reshape(length, parts, -1).T
    weights = Term(site, site.constant(waves, site.dtype(x.tensor)))
    weights = weights if window is None else weights * wide(site, window)
    y = x.Conv(weights, kernel_shape=[length], strides=[site.value(site.input(1)).item()])
    return y.Transpose(perm=[0, 2, 1]).Reshape([0, 0, bins, 2]).like(site.input(0))


def _matrix(length: int, rows: int, parts: int, columns: int, sign: int) -> Array:
    """By element and part of the operand, then by element and part of the result."""
    require(length > 0 and parts in (1, 2) and 0 < rows * parts * columns * 2 <= _LARGEST_MATRIX)
    angles = sign * 2 * np.pi / length * np.arange(length)
    cos, sin = np.cos(angles), np.sin(angles)
    turns = np.array([[cos, sin], [-sin, cos]])[:parts]
    return turns[:, :, np.outer(np.arange(rows), np.arange(columns)) % length].transpose(2, 0, 3, 1)
