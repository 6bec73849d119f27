"""Write the ONNX nodes that perturb one tensor."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, numpy_helper

from trt_bisect.graph.cut import declare
from trt_bisect.graph.emitter import Emitter
from trt_bisect.graph.types import TensorType
from trt_bisect.judge.error_bound.masks import HUGE
from trt_bisect.judge.error_bound.partial_sums import SUBNORMAL_STEP, PartialSum
from trt_bisect.judge.error_bound.rounding import Slack
from trt_bisect.judge.error_bound.running_sum import FEWEST_TERMS, Summing, running_sum, summed_axes
from trt_bisect.judge.error_bound.weights import Channels
from trt_bisect.judge.int8 import LEVELS
from trt_bisect.tensors import Array, Tensors

# ONNX Runtime has no RandomUniformLike from this opset on.
_FIRST_OPSET_WITHOUT_RANDOM = 22
_LARGEST_ANGLE = 1e3
_PRIME = 2**31 - 1
_FP32_HALF_ULP, _FAR_BELOW_FP16, _FAR_BELOW_NOISE = 2.0**-24, 1e-30, 1e-20
# Making random numbers takes most of a draw's time, so large tensors copy theirs from a table.
# Its size is prime, so that it falls in step with no dimension.
TABLE_SIZE, _LARGE = 65521, 2**14
_FIRST_OPSET_WITHOUT_BIAS = 11
_FIRST_OPSET_WITH_SLICE, _FIRST_OPSET_WITH_ALLOWZERO = 10, 14


@functools.lru_cache(maxsize=32)  # Every test case of a search asks for the same draws.
def _random_table(draw: int) -> Array:
    return np.sin(np.random.default_rng(draw).uniform(0, 2 * np.pi, TABLE_SIZE)).astype(np.float32)


# The error of a bin of a spectrum, as a share of the largest in its frame.
_WAVE_ERROR = 2.0**-19


class Perturber(Emitter):
    """Writes the nodes that add noise, and appends them to `nodes`.

    It uses only ops that every opset from 7 on has in some form.
    """

    def __init__(self, prefix: str, opset: int, *, prefers_table: bool) -> None:
        super().__init__(prefix)
        self.is_in_body = False
        self.has_state = False
        """Whether a draw depends on how many its session has made before."""
        self._prefers_table = prefers_table
        self.truncates = False
        self._opset = opset
        self._constants: dict[tuple[float, str, int], str] = {}
        self._has_table = False
        self.sums: list[PartialSum] = []
        self._arrays: dict[str, Array] = {}
        self.long_sums: list[str] = []
        """For each long sum, the extra input that says how many terms to add at once."""
        self._quantises = False

    def controls(
        self,
        draw: int,
        strength: float,
        truncation: float,
        sums: float = 0,
        bias: float = 0,
        summing: Summing | None = None,
    ) -> Tensors:
        """Give the extra inputs for one run. Each draw has other noise, even in a new session.

        `bias` is the strength of an error of one sign in the ops that a kernel approximates.
        """
        values: dict[str, Any] = {
            "phase": 1 + draw * 0.618,
            "strength": strength,
            "truncation": truncation,
            "bias": bias,
        }
        for number, each in enumerate(self.sums):
            values[f"sum{number}"] = each.shares(draw, sums)
        if self.sums or self.long_sums:
            values["sums"] = sums
        for number in range(len(self.long_sums)):
            values[f"at_once{number}"] = [summing.of(number) if summing else 0]
        if self._quantises:
            values["headroom"] = 0 if truncation < 0 else np.inf
        if self._has_table:
            values["table"] = _random_table(draw)
        return {self._prefix + name: np.array(x, np.float32) for name, x in values.items()}

    def finish(self, graph: GraphProto) -> None:
        """Give the outermost graph the constants and inputs that the new nodes read."""
        for (value, dtype, rank), name in self._constants.items():
            graph.initializer.append(
                numpy_helper.from_array(np.array(value, dtype, ndmin=rank), name)
            )
        graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in self._arrays.items())
        graph.input.extend(declare(name, x, x.shape) for name, x in self.controls(0, 0, 0).items())

    def perturb(
        self, source: str, slack: Slack, kind: TensorType, may_be_huge: bool = False
    ) -> str:
        """Add noise to a tensor.

        The last new node writes `source * (1 + relative * noise) + absolute * other noise`.
        """
        emit, double = self.emit, kind.element == TensorProto.DOUBLE

        def typed(name: str) -> str:
            return emit("Cast", name, to=TensorProto.DOUBLE) if double else name

        noises = self._noises(source, kind.size)
        noise = next(noises)
        spread = self._scaled(slack.relative)
        if slack.subnormal and not double:
            # Near step / |x|, but below 1, and falling away where x would become 0: that is a
            # loss of range, to be reported, and not rounding.
            step, size = self._scaled(slack.subnormal), emit("Abs", source)
            damped = emit("Add", size, emit("Div", self._constant(2 * slack.subnormal**2), size))
            spread = emit("Add", spread, emit("Div", step, damped))
        factor = emit("Add", emit("Mul", noise, spread), self._centre(slack))
        if may_be_huge and not double:
            is_modest = emit("Less", emit("Abs", source), self._constant(HUGE))
            weight = emit("Cast", is_modest, to=TensorProto.FLOAT)
            one = self._constant(1)
            factor = emit("Add", emit("Mul", emit("Sub", factor, one), weight), one)
        moved = emit("Mul", source, typed(factor))
        if not slack.absolute:
            return moved
        other = next(noises)  # The same noise would cancel at -1.
        shift = emit("Mul", other, self._scaled(slack.absolute))
        return emit("Add", moved, typed(emit("Add", shift, self._scaled(slack.absolute, "bias"))))

    def weight_error(
        self, product: NodeProto, relative: float, channels: Channels, element: int
    ) -> str | None:
        """Compute what noise on a product's weight would add to its result, without that noise.

        Each weight's noise is a sign for its row, times a number for its column. So columns move
        apart, even where their weights are alike. Gives None if it has changed the product instead.
        """
        rows, columns = (
            next(self._noises(self._array(np.ones(shape, np.float32)), math.prod(shape)))
            for shape in channels
        )
        signs, sizes = self._signs(rows), self.emit("Mul", columns, self._scaled(relative))
        if element == TensorProto.DOUBLE:
            signs, sizes = (self.emit("Cast", x, to=TensorProto.DOUBLE) for x in (signs, sizes))
        operands = [self.emit("Mul", product.input[0], signs), product.input[1]]
        return self.emit("Mul", self._again(product, operands), sizes)

    def smear(self, spectrum: str, kind: TensorType, result: str) -> None:
        """Move each bin of a spectrum by a share of the largest in its frame.

        The waves of a Fourier transform are rounded, so a bin that should be 0 may have any sign.
        """
        emit, axes = self.emit, [-2, -1]
        sizes = emit("Cast", emit("Abs", spectrum), to=TensorProto.FLOAT)
        if self._opset < 18:
            largest = emit("ReduceMax", sizes, axes=axes)
        else:
            largest = emit("ReduceMax", sizes, self._array(np.array(axes, np.int64)))
        noise = emit("Mul", next(self._noises(spectrum, kind.size)), self._scaled(_WAVE_ERROR))
        moves = emit("CastLike", emit("Mul", noise, largest), spectrum)
        emit("Add", spectrum, moves, result=result)

    def quantise(self, source: str, scale: Array, kind: TensorType) -> str:
        """Add the noise of INT8 to a tensor.

        It moves by half a step, but never across zero. A fused kernel does not clip its inner
        tensors, so only the draws that truncate do.
        """
        emit, zero, self.truncates = self.emit, self._constant(0), True
        step, self._quantises = self._array(scale), True
        noise = emit("Mul", next(self._noises(source, kind.size)), self._scaled(0.5))
        limit = emit("Add", emit("Mul", step, self._constant(LEVELS)), self._prefix + "headroom")
        size = emit("Min", emit("Abs", source), limit)
        size = emit("Relu", emit("Add", size, emit("Mul", noise, step)))
        up, down = (
            emit("Cast", emit(op, source, zero), to=TensorProto.FLOAT) for op in ("Greater", "Less")
        )
        return emit("Mul", size, emit("Sub", up, down))

    def sum_in_fp16(self, product: NodeProto, partial: PartialSum, kind: TensorType) -> None:
        """Follow the product with the error of a running sum in FP16.

        Each element is rounded by itself, and later nodes may magnify such errors far more than
        ones of a single sign. In a run with no noise, all are rounded down, or towards 0 if it
        truncates.
        """
        self.sums.append(partial)
        result, product.output[0] = product.output[0], self.fresh()
        operands, share = product.input[:2], f"{self._prefix}sum{len(self.sums) - 1}"
        operands[partial.slot] = self.emit("Mul", operands[partial.slot], share)
        error = self.emit("Abs", self._again(product, operands))
        unsigned = self._again(product, [self.emit("Abs", each) for each in operands])
        error = self.emit("Add", error, self._among_subnormals(error, unsigned, partial))
        noise = self.emit("Mul", next(self._noises(error, kind.size)), self._prefix + "strength")
        inwards = self.emit("Mul", product.output[0], self._scaled(_FAR_BELOW_NOISE, "truncation"))
        signs = self._signs(self.emit("Add", noise, inwards))
        self.emit("Add", product.output[0], self.emit("Mul", error, signs), result=result)

    def long_sum_error(self, product: NodeProto, kind: TensorType) -> str:
        """Compute the error that a product gets when its sum is really kept in FP16.

        Its result must have been written by now. The error is 0 where that is not finite, for a
        sum that turns out to be short, and in a run that does not ask for it.
        """
        emit, zero = self.emit, self._constant(0)
        terms, at_once = self._terms(product), f"{self._prefix}at_once{len(self.long_sums)}"
        self.long_sums.append(at_once)
        is_long = emit("Greater", terms, self._constant(FEWEST_TERMS - 1))
        is_asked = emit("And", is_long, emit("Greater", at_once, zero))
        turns = emit("Where", is_asked, emit("Div", terms, at_once), zero)
        size, turns = (
            emit("Cast", x, to=TensorProto.INT64) for x in (at_once, emit("Ceil", turns))
        )
        again = functools.partial(self._again, product)
        exact = again(product.input[:2]) if any(product.input[2:]) else product.output[0]
        error = emit("Sub", running_sum(self, product, again, size, turns), exact)
        return emit("Where", emit("And", is_asked, self._is_finite(error)), error, zero)

    def _terms(self, product: NodeProto) -> str:
        """Count the terms of a product's sums, or a Conv's channels, as a float."""
        emit, (axis, _) = self.emit, summed_axes(product)
        terms = emit("Gather", emit("Shape", product.input[0]), self._constant(axis, "int64"))
        return emit("Cast", terms, to=TensorProto.FLOAT)

    def _is_finite(self, name: str) -> str:
        return self.emit("Less", self.emit("Abs", name), self._constant(math.inf))

    def accumulate(self, exact: str, start: str, step: str) -> None:
        """Add the error of a Range that adds its step again and again.

        Whole steps add up exactly.
        """
        emit = self.emit
        is_fraction = emit("Ceil", emit("Sub", step, emit("Floor", step)))
        steps = emit("Mul", emit("Div", emit("Sub", exact, start), step), is_fraction)
        largest = emit("Max", emit("Abs", exact), emit("Abs", start))
        noise = emit("Mul", next(self._noises(exact, None)), self._scaled(_FP32_HALF_ULP))
        emit("Add", exact, emit("Mul", emit("Mul", noise, steps), largest))

    def nearly_equal(self, left: str, right: str, slack: Slack, kind: TensorType) -> str:
        """Mark the elements that are close enough for rounding to make them equal.

        Noise alone never would.
        """
        emit = self.emit
        reach = emit("Abs", emit("Sub", self.perturb(left, slack, kind), left))
        return emit("Less", emit("Abs", emit("Sub", left, right)), emit("Add", reach, reach))

    def _noises(self, like: str, size: int | None) -> Iterator[str]:
        """Yield two tensors in the shape of `like`, each with the sines of random angles."""
        emit = self.emit
        is_small = size is not None and size < _LARGE
        first_opset = _FIRST_OPSET_WITH_SLICE if size else _FIRST_OPSET_WITH_ALLOWZERO
        # The table would give each turn of a Loop the same noise, which would add up too fast.
        if self.is_in_body or self._opset < first_opset or (is_small and not self._prefers_table):
            angle = emit("Mul", self._angles(like), self._prefix + "phase")
            yield emit("Sin", angle)
            yield emit("Sin", emit("Add", angle, angle))
            return
        shape, count = emit("Shape", like), emit("Size", like)
        table = self._table()
        if not is_small:
            period, two = (self._constant(value, "int64", rank=1) for value in (TABLE_SIZE, 2))
            table = emit("Tile", table, emit("Add", emit("Div", count, period), two))
        zeros: dict[str, Any] = (
            {"allowzero": 1} if self._opset >= _FIRST_OPSET_WITH_ALLOWZERO else {}
        )
        for _ in range(2):
            start = self._constant(self._start(TABLE_SIZE - 2 * _LARGE), "int64", rank=1)
            part = emit("Slice", table, start, emit("Add", start, count))
            yield emit("Reshape", part, shape, **zeros)

    def _signs(self, noise: str) -> str:
        is_up = self.emit("Greater", noise, self._constant(0))
        ones = self.emit("Cast", is_up, to=TensorProto.FLOAT)
        return self.emit("Sub", self.emit("Add", ones, ones), self._constant(1))

    def _table(self) -> str:
        """Name the input that holds a draw's random numbers."""
        self._has_table = True
        return self._prefix + "table"

    def _start(self, limit: int) -> int:
        """Choose a place in the table below `limit`, and another one after each new node."""
        return self.count * 2654435761 % TABLE_SIZE % limit

    def _centre(self, slack: Slack) -> str:
        """Give the factor around which the noise lies: 1, but for the loss from truncation."""
        if not slack.truncation:
            return self._constant(1)
        self.truncates = True
        return self.emit("Add", self._constant(1), self._scaled(slack.truncation, "truncation"))

    def _angles(self, like: str) -> str:
        """Make a repeatable random number for each element."""
        emit = self.emit
        if self._opset < _FIRST_OPSET_WITHOUT_RANDOM:
            self.has_state = True
            seed, dtype = float(self.count), TensorProto.FLOAT
            return emit("RandomUniformLike", like, high=_LARGEST_ANGLE, seed=seed, dtype=dtype)
        zero, one, step, start, prime = (
            self._constant(value, "int64")
            for value in (0, 1, 1103515245, self.count * 2654435761 % _PRIME, _PRIME)
        )
        places = emit("Range", zero, emit("Size", like), one)
        mixed = emit("Mod", emit("Add", emit("Mul", places, step), start), prime)
        hashed = emit("Cast", emit("Mod", emit("Mul", mixed, mixed), prime), to=TensorProto.FLOAT)
        angles = emit("Mul", hashed, self._constant(_LARGEST_ANGLE / _PRIME))
        return emit("Reshape", angles, emit("Shape", like), allowzero=1)

    def _again(self, product: NodeProto, operands: list[str]) -> str:
        """Write the same product of other operands, without its bias."""
        needs_bias = product.op_type == "Gemm" and self._opset < _FIRST_OPSET_WITHOUT_BIAS
        result = self.emit(product.op_type, *operands, *([self._constant(0)] if needs_bias else []))
        self.nodes[-1].attribute.extend(product.attribute)
        return result

    def _among_subnormals(self, error: str, unsigned: str, partial: PartialSum) -> str:
        """Compute what a tiny sum loses by rounding in whole steps: at most all its terms.

        `error` is the relative part of its error, and `unsigned` the same if no terms cancelled.
        """
        emit, one = self.emit, self._constant(1)
        size = emit("Mul", error, self._constant(1 / partial.relative_error))
        usual = self._scaled(partial.tiny_error, "sums")
        most = emit("Mul", unsigned, self._constant(1 / partial.relative_error))
        by_chance = emit("Mul", usual, emit("Div", most, self._nonzero(emit("Add", most, usual))))
        # Terms of one sign that add less than a step at a time are all rounded the same way.
        alike = emit("Div", error, self._nonzero(unsigned))
        steps = emit("Mul", size, self._constant(1 / (partial.roundings * SUBNORMAL_STEP)))
        share = emit("Div", emit("Mul", alike, alike), emit("Add", one, emit("Mul", steps, steps)))
        return emit("Add", by_chance, emit("Mul", size, share))

    def _nonzero(self, divisor: str) -> str:
        return self.emit("Add", divisor, self._constant(_FAR_BELOW_FP16))

    def _scaled(self, value: float, control: str = "strength") -> str:
        return self.emit("Mul", self._constant(value), self._prefix + control)

    def _array(self, value: Array) -> str:
        self._arrays[name := self.fresh()] = value
        return name

    def _constant(self, value: float, dtype: str = "float32", rank: int = 0) -> str:
        name = f"{self._prefix}{dtype}/{rank}/{value!r}"
        return self._constants.setdefault((value, dtype, rank), name)
