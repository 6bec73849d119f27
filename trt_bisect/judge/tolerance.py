"""How much rounding the user can ship."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np

from trt_bisect.errors import BisectError
from trt_bisect.judge.difference import distance, relative
from trt_bisect.tensors import Tensors, cast, is_float, widened

# With no tolerance given, the largest relative L2 error of an output that is still a match.
SHIPPABLE = 0.1
# An output that should be 0 holds only noise on both sides, so its relative error means nothing.
_NEGLIGIBLE = 1e-5


@dataclass(frozen=True)
class Tolerance:
    atol: float | None = None
    rtol: float | None = None
    accept: Callable[[Tensors, Tensors], object] | None = None
    accept_all: Callable[[list[Tensors], list[Tensors]], object] | None = None

    def __post_init__(self) -> None:
        for name in ("atol", "rtol"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Real) and float(value) >= 0):
                raise BisectError(f"{name} is {value!r}. Give a number that is 0 or more.")
        if self.accept is not None and not callable(self.accept):
            raise BisectError("accept must be a function (expected, actual) -> bool.")
        if self.accept_all is not None and not callable(self.accept_all):
            raise BisectError("accept_all must be a function of two lists, expected and actual.")

    @property
    def is_given(self) -> bool:
        return self != Tolerance()

    def breach(self, expected: Tensors, actual: Tensors) -> str | None:
        """How the outputs fall short of the tolerance, if they do."""
        actual = widened({name: actual[name] for name in expected if name in actual})
        if not self.is_given:
            return _too_far(expected, actual)
        if self.atol is not None or self.rtol is not None:
            for name, array in actual.items():
                if array.shape != expected[name].shape:
                    return f"'{name}' has another shape"
                if array.dtype.kind in "OSU":
                    continue
                size = np.nan_to_num(np.abs(cast(expected[name], np.float64)), posinf=0.0)
                beyond = (
                    distance(expected[name], array) > (self.atol or 0) + (self.rtol or 0) * size
                )
                if beyond.any():
                    return (
                        f"{beyond.sum()} of {beyond.size} elements of '{name}' are beyond "
                        f"atol={self.atol or 0:g}, rtol={self.rtol or 0:g}"
                    )
        copies = ({name: x.copy() for name, x in side.items()} for side in (expected, actual))
        try:
            accepted = self.accept is None or np.all(np.asarray(self.accept(*copies)))
        except Exception as error:
            raise BisectError(
                f"accept raised {error!r}. It is given two dicts of outputs, expected and actual."
            ) from error
        return None if accepted else "your accept function rejects the outputs"

    def on_all(
        self, expected: Sequence[Tensors], actual: Sequence[Tensors]
    ) -> tuple[str | None, float | None]:
        """How `accept_all` turns the outputs down, if it does, and any figure that it gives."""
        if self.accept_all is None:
            return None, None
        own = [
            widened({n: got[n] for n in want}) for want, got in zip(expected, actual, strict=True)
        ]
        copies = (
            [{n: x.copy() for n, x in each.items()} for each in side] for side in (expected, own)
        )
        try:
            answer, score = self.accept_all(*copies), None
            if isinstance(answer, tuple):
                answer, score = answer[0], float(answer[1])
        except Exception as error:
            raise BisectError(
                f"accept_all raised {error!r}. It is given two lists, expected and actual, "
                "with a dict of outputs for each sample."
            ) from error
        if (verdict := np.asarray(answer)).dtype.kind != "b":  # A score would pass for a yes.
            raise BisectError(
                f"accept_all returned {answer!r:.80}. Return a bool, or (bool, figure)."
            )
        breach = None if verdict.all() else "your accept_all function rejects the outputs"
        return breach, score


def _too_far(expected: Tensors, actual: Tensors) -> str | None:
    """Indices have no relative error: one that flips on a near tie may land anywhere."""
    errors = {}
    for name, array in actual.items():
        if is_float(expected[name].dtype) and array.shape == expected[name].shape:
            error = distance(expected[name], array)
            if error.max(initial=0) > _NEGLIGIBLE:
                errors[name] = relative(error, expected[name])
    if max(errors.values(), default=0) <= SHIPPABLE:
        return None
    name = max(errors, key=errors.__getitem__)
    return f"'{name}' has a relative error of {errors[name]:.2g}, and a match allows {SHIPPABLE}"
