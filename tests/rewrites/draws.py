"""Random nodes, and their operands."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class Weight:
    """An operand that is an initializer."""

    value: object


@dataclass
class Fed:
    """An operand that is an input. Its `dynamic` axes may have any size."""

    value: object
    dynamic: tuple = ()


@dataclass
class Drawn:
    """One node. An operand is a Weight, a Fed, an array that is fed, or None."""

    op: str
    operands: list
    attributes: dict = field(default_factory=dict)
    opset: int = 17
    outputs: int = 1
    domain: str = ""
    functions: tuple = ()
    by_evaluator: bool = False
    """Whether ONNX's evaluator gives the expected values, as ONNX Runtime lacks them or errs."""
    atol: float = 0.0


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_shape(rng, least_rank=1, most_rank=4, may_be_empty=True):
    shape = rng.integers(1, 6, rng.integers(least_rank, most_rank + 1)).tolist()
    if shape and may_be_empty and rng.random() < 0.15:
        shape[rng.integers(len(shape))] = 0
    return tuple(shape)


def any_axis(rng, shape):
    return int(rng.integers(-len(shape), len(shape)))


def floats(rng, shape, dtype=None):
    return np.asarray(rng.standard_normal(shape)).astype(dtype or pick(rng, "f4", "f4", "f2"))


def integers(rng, shape, dtype):
    if dtype == "?":
        return np.asarray(rng.random(shape) < 0.5)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def data(rng, shape, dtype=None):
    return (9 * floats(rng, shape, "f4")).astype(dtype or pick(rng, "f4", "f2", "i4"))


def fed(rng, array, may_vary=None):
    """Each of the axes that may vary, which is all by default, is dynamic by chance."""
    axes = range(np.ndim(array)) if may_vary is None else may_vary
    return Fed(array, tuple(axis for axis in axes if rng.random() < 0.35))


def either(rng, array, may_vary=None):
    return pick(rng, Weight(array), fed(rng, array, may_vary))


def opset_for(rng, *shapes):
    """Before opset 14, no Reshape can be told to make an empty axis."""
    return pick(rng, 11, 13, 18, 23) if all(map(all, shapes)) else pick(rng, 14, 23)
