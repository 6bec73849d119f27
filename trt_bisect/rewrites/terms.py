"""Arithmetic on values: tensors with Python's operators, and the ranges of their types."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from trt_bisect.rewrites.site import Site, Tensor
from trt_bisect.tensors import is_float, is_narrow_float

COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
EXACT_IN_FLOAT = 2**24
_FOLDS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "Ceil": np.ceil,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Div": lambda a, b: (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b,
    "Floor": np.floor,
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "Less": np.less,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Or": np.logical_or,
    "ReduceSum": lambda x, axes, keepdims: x.sum(tuple(axes), keepdims=bool(keepdims)),
    "Reshape": np.reshape,
    "Sub": np.subtract,
    "Where": np.where,
}


@dataclass(frozen=True)
class Term:
    """A tensor with Python's operators, and ops as methods: `(x / 2).Floor()`.

    What is constant is folded, so one formula gives weights for static sizes and nodes for others.
    """

    site: Site
    tensor: Tensor

    def __getattr__(self, op: str) -> Callable[..., "Term"]:
        if not op[:1].isupper():
            raise AttributeError(op)
        return lambda *others, **settings: self._apply(op, self, *others, **settings)

    def __add__(self, other: Any) -> "Term":
        return self.Add(other)

    def __sub__(self, other: Any) -> "Term":
        return self.Sub(other)

    def __rsub__(self, other: Any) -> "Term":
        return self._apply("Sub", other, self)

    def __mul__(self, other: Any) -> "Term":
        return self.Mul(other)

    def __truediv__(self, other: Any) -> "Term":
        return self.Div(other)

    def __rtruediv__(self, other: Any) -> "Term":
        return self._apply("Div", other, self)

    def __lt__(self, other: Any) -> "Term":
        return self.Less(other)

    def __gt__(self, other: Any) -> "Term":
        return self._apply("Less", other, self)

    @property
    def value(self) -> Any:
        """As Python's numbers. None if it may vary."""
        is_constant = self.site.is_constant(self.tensor)
        return self.site.value(self.tensor).tolist() if is_constant else None

    def to(self, dtype: Any) -> "Term":
        return Term(self.site, self.site.cast(self.tensor, dtype))

    def like(self, other: Tensor) -> Tensor:
        return self.site.cast(self.tensor, self.site.dtype(other))

    def length(self, axis: int) -> "Term":
        return Term(self.site, self.site.length(self.tensor, axis))

    def _apply(self, op: str, *operands: Any, **settings: Any) -> "Term":
        site = self.site
        like = next((x for x in operands[op == "Where" :] if isinstance(x, Term)), None)
        dtype = site.dtype(like.tensor) if like else np.float32
        tensors = [
            x.tensor
            if isinstance(x, Term)
            else site.constant(x, dtype if type(x) in (int, float) else None)
            for x in operands
        ]
        if op in _FOLDS and all(map(site.is_constant, tensors)):
            with np.errstate(all="ignore"):
                return Term(site, site.constant(_FOLDS[op](*map(site.value, tensors), **settings)))
        return Term(site, site.add(op, *tensors, **settings))


def has_floats(site: Site, x: Tensor) -> bool:
    """FP8 is left out, since ONNX has no arithmetic on it."""
    return is_float(site.dtype(x)) and site.dtype(x).itemsize > 1


def wide(site: Site, x: Tensor) -> Term:
    """In FP32 if its type is narrower, since steps may overflow where the whole op does not."""
    return Term(site, site.cast(x, np.float32) if is_narrow_float(site.dtype(x)) else x)


def limits(dtype: Any) -> tuple[Any, Any]:
    """The lowest and the highest finite value."""
    if dtype == np.bool_:
        return 0, 1
    if "int" in np.dtype(dtype).name:
        whole = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
        return int(whole.min), int(whole.max)
    real = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return float(real.min), float(real.max)


def wrapped(site: Site, x: Tensor, dtype: Any) -> Tensor:
    """Wider integers, brought into the range of that type as an overflow would."""
    low, high = limits(dtype)
    rest = site.Mod(site.Sub(x, low) if low else x, high - low + 1)
    return site.Add(rest, low) if low else rest


def rounded_by_floor(x: Term) -> Term:
    """Halves go to the even side. It needs no Round or Equal, which opset 10 lacks for floats."""
    low = x.Floor()
    rest, is_odd = x - low, (low * 0.5).Floor() * 2 < low
    return (rest > 0.5).Or((rest < 0.5).Not().And(is_odd)).Where(low + 1, low)
