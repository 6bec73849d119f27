"""Decide whether outputs are within the rounding that the user can ship."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real

import numpy as np

from trt_bisect.errors import BisectError
from trt_bisect.judge.columns import Columns
from trt_bisect.judge.difference import SHIPPABLE, Difference, distance
from trt_bisect.judge.shipping import Shortfall, loses_a_class, shortfall
from trt_bisect.tensors import Tensors, cast, in_common, is_float, widened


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

    def breach(
        self,
        expected: Tensors,
        actual: Tensors,
        in_order: Tensors | None = None,
        differences: Iterable[Difference] = (),
        columns: Columns | None = None,
    ) -> str | None:
        """Say how the outputs fall short of the tolerance, if they do.

        `in_order` has their rows in the expected order. `differences` say which hold indices,
        and `columns` which columns have a scale of their own.
        """
        actual = in_common(expected, actual)
        in_order = actual if in_order is None else in_order
        if not self.is_given:
            return _too_far(expected, in_order, differences, columns)
        if self.atol is not None or self.rtol is not None:
            for name, array in in_order.items():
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
        """Say how `accept_all` turns the outputs down, if it does, and give any figure from it."""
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


def _too_far(
    expected: Tensors,
    actual: Tensors,
    differences: Iterable[Difference],
    columns: Columns | None,
) -> str | None:
    """Say how the worst output falls short of the default rule."""
    indices = {each.tensor: each.relative_error for each in differences if each.is_index}
    found = {name: Shortfall(error) for name, error in indices.items() if error > SHIPPABLE}
    near = (name for name, error in indices.items() if 0 < error <= SHIPPABLE)
    lost = [name for name in near if loses_a_class(expected[name], actual[name])]
    found |= dict.fromkeys(lost, Shortfall(1.0))
    for name, array in actual.items():
        is_judged = name not in indices and array.shape == expected[name].shape
        groups = partial(columns.groups, name) if columns else None
        if is_judged and (each := shortfall(expected[name], array, groups)):
            found[name] = each
    if not found:
        return None
    name = max(found, key=found.__getitem__)
    error, part = found[name]
    if np.isinf(error):
        return f"'{name}' has NaN or inf"
    if name in lost or (name not in indices and not is_float(expected[name].dtype)):
        differ = np.count_nonzero(expected[name] != actual[name])
        return f"{differ} of {expected[name].size} elements of '{name}' differ"
    what = f"what '{name}' selects" if name in indices else f"'{name}'{part}"
    return f"{what} has a relative error of {error:.2g}, and a match allows {SHIPPABLE}"
