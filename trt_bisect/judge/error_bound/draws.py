"""Run a model's noisy copy on the reference, on several of its workers if that pays."""

import contextlib
import enum
import math
from collections.abc import Iterable, Sequence
from functools import partial

from onnx import ModelProto

from trt_bisect.backends.base import Arithmetic
from trt_bisect.graph import cut, external, types, walk
from trt_bisect.graph.types import Kinds
from trt_bisect.judge.error_bound import light, noise, partial_sums, running_sum
from trt_bisect.judge.error_bound.running_sum import Summing
from trt_bisect.judge.error_bound.trend import points_of
from trt_bisect.judge.int8 import Scales
from trt_bisect.judge.reference import Reference, ReferenceFailed
from trt_bisect.tensors import Array, Shape, Tensors, total_bytes, widened
from trt_bisect.trials.strands import Lock, aside, lazy

LIGHT = 4
"""How many light draws there may be. Nearly always, the first decides."""
FIRST = 2
"""How many draws nearly every judgement needs."""
FULL = 32
"""How many have the whole loss of truncation, to either side. Later ones have a part of it."""
PARTS = (0.25, 0.5, noise.REALISTIC_TRUNCATION, 0.875)
AT_ONCE = (running_sum.USUALLY_AT_ONCE, partial_sums.AT_ONCE)
"""How many terms the kernels may add to a long sum before they round it."""
USUAL_LOSS = Summing(running_sum.USUALLY_AT_ONCE)
# The noise is about four times real rounding, so that a few draws find the ties that can flip.
STRENGTH = 2.5
# Partial sums are drawn at evenly spread places, so they need less of a margin.
STRENGTH_OF_SUMS = 2.0
# How many partial sums the runs with errors of one sign try. One may happen to cancel.
_ONE_SIDED_PLACES = 4
# Bytes of weights and inputs from which a draw costs more than a session of its own.
_WORTH_SHARING, _PER_NODE = 2**20, 2**12
# Bytes of weights and tensors from which a light draw is tried first.
_WORTH_A_LIGHT_DRAW = 2**24


class Sums(enum.Enum):
    """Says what draws have of the error of a running sum in FP16."""

    NONE = enum.auto()
    SCATTER = enum.auto()
    """Its roundings. What a long sum loses is predicted instead, and taken out of the error."""
    SCATTER_AND_LOSS = enum.auto()
    """For indices and rows, out of whose error nothing can be taken."""


def light_controls(noisy: noise.NoisyModel) -> list[Tensors]:
    """Give the controls of each light draw. Truncation has its real sign, and sums their size."""
    return [noisy.controls(draw, STRENGTH, -1, sums=1) for draw in range(LIGHT)]


class Draws:
    """Runs the noisy copies of one model, on one sample."""

    def __init__(
        self,
        reference: Reference,
        model: ModelProto,
        inputs: Tensors,
        precision: Arithmetic,
        *,
        sums: Sums = Sums.NONE,
        scales: Scales | None = None,
    ) -> None:
        self._reference, self._model, self._inputs = reference, model, inputs
        self._precision, self.sums, self._scales = precision, sums, scales
        self._lossy: dict[tuple[Summing, ...], list[Tensors]] = {}
        self._predicting = Lock()
        self.norms_of_sums: dict[int, dict[str, float]] = {}
        """For so many places, the norm of each output's error in the runs of `typical_sums`."""
        self._one_sided_points: dict[str, list[Array]] = {}
        self._is_prepared = False
        size = external.weight_bytes(model) + total_bytes(inputs)
        self._is_heavy = size >= max(_WORTH_SHARING, _PER_NODE * len(model.graph.node))

    @property
    def width(self) -> int:
        """Say how many workers are worth giving a share of the draws."""
        return self._reference.runner.workers if self._is_heavy else 1

    @lazy
    def noisy(self) -> noise.NoisyModel:
        return noise.NoisyModel(
            self._reference.spelled(self._model),
            self._inputs,
            self._precision,
            to_share=self._is_heavy,
            sums_in_fp16=self.sums is not Sums.NONE,
            scales=self._scales,
        )

    @property
    def outline(self) -> noise.NoisyModel:
        """Give the noisy copy that is cheapest to have, for what all of them say of the model."""
        return self._light or self.noisy

    def run_plain(self) -> Tensors:
        """Run the model with no noise. That shows the shapes which a light draw needs, too."""
        if self._costly_kinds is None:
            return self._reference.run(self._model, self._inputs)
        return self._measured[0]

    def prepare_loss(self) -> None:
        """Predict beside the first light draw what long sums lose, in case that cannot pass."""
        if self._light:
            self.lossy([USUAL_LOSS], self._outputs)

    def prepare(self) -> None:
        """Make the draws that nearly every judgement needs, if they take a while."""
        if self.light is None and self.width > 1 and not self.noisy.is_exact:
            self._is_prepared = True
            _ = self._first

    @lazy
    def light(self) -> Tensors | None:
        """Make the first light draw. None if full ones are cheap enough, or it cannot be made."""
        return self._light_draw(0, self._outputs)

    def light_draw(self, number: int, names: Sequence[str]) -> Tensors | None:
        """Give a light draw that has these outputs, if there is one."""
        return self._light_draw(number, names) if number else self.light

    def _light_draw(self, number: int, names: Sequence[str]) -> Tensors | None:
        if self._light and not self._light.is_exact:
            with contextlib.suppress(ReferenceFailed):  # The noise may have changed a shape.
                return self._run(self._light, names, [light_controls(self._light)[number]])[0]
        return None

    @lazy
    def _light(self) -> noise.NoisyModel | None:
        if (kinds := self._costly_kinds) is None:
            return None
        if any(kind and kind.shape is None for kind in kinds.values()):
            kinds = self._measured[1]
        shapes = {n: x.shape for n, x in kinds.items() if x and x.shape is not None}
        terms = self._reference.spelled(self._model), self._inputs, self._precision
        return noise.NoisyModel(*terms, scales=self._scales, light_at=shapes)

    @lazy
    def _measured(self) -> tuple[Tensors, Kinds]:
        return self._reference.run_measuring(self._model, self._inputs, self._costly_kinds or {})

    @lazy
    def _costly_kinds(self) -> Kinds | None:
        """Give the types of the model's tensors, if it is worth a light draw."""
        if self.sums is not Sums.NONE or walk.opset(self._model) < light.FIRST_OPSET:
            return None
        kinds = types.written(self._model, types.infer(self._model, self._inputs))
        size = external.weight_bytes(self._model) + sum(types.wide_sizes(kinds).values())
        return kinds if size >= _WORTH_A_LIGHT_DRAW else None

    def make(self, names: Sequence[str], draws: range) -> tuple[float, list[Tensors]]:
        """Give what to multiply their effect by, and each draw's outputs."""
        if self._is_prepared and draws == range(FIRST) and (first := self._first):
            self._is_prepared, self._first = False, []  # Or they would stay in memory.
            return 1.0, first
        try:
            return 1.0, self._run(self.noisy, names, self._controls(draws, 1.0))
        except ReferenceFailed:
            # The noise may have pushed an index or a size out of range. Use less, and scale.
            return 8.0, self._run(self.noisy, names, self._controls(draws, 1 / 8))

    @lazy
    def typical(self) -> list[Tensors]:
        """Run with as much noise as real rounding: if kernels round, and if they truncate."""
        noisy = self.outline if self.light else self.noisy
        settings = (0.0, -noise.REALISTIC_TRUNCATION) if noisy.truncates else (0.0,)
        controls = [noisy.controls(0, noise.REALISTIC, each) for each in settings]
        return self._run(noisy, self._outputs, controls)

    def one_sided(self, name: str, shape: Shape) -> list[Array]:
        """Give an output's points for a trend, in each run with only errors that keep their sign.

        It leaves out a run that the reference cannot make, or that changes the output's shape.
        """
        if name not in self._one_sided_points:
            runs = [self._biased, *self._with_one_sided_sums(name)]
            alike = (run[name] for run in runs if name in run and run[name].shape == shape)
            self._one_sided_points[name] = list(map(points_of, alike))
        return self._one_sided_points[name]

    @lazy
    def _biased(self) -> Tensors:
        """Run with only truncation and the bias of approximations."""
        with contextlib.suppress(ReferenceFailed):
            controls = self.noisy.controls(0, 0, -1, bias=STRENGTH)
            return self._run(self.noisy, self._outputs, [controls])[0]
        return {}

    def _with_one_sided_sums(self, name: str) -> list[Tensors]:
        """Run with every sum in FP16 rounded down, and with every one rounded towards 0."""
        if self.sums is not Sums.NONE:
            draws = (draw for order in self._draws_of_sums(_ONE_SIDED_PLACES) for draw in order)
            controls = [self.noisy.controls(n, 0, x, sums=1) for n in draws for x in (0, -1)]
            with contextlib.suppress(ReferenceFailed):
                return self._run(self.noisy, [name], controls)
        return []

    def lossy(self, ways: Sequence[Summing], names: Iterable[str]) -> list[Tensors]:
        """Run with no noise, but with long sums in FP16: once for each way to make them.

        It leaves out the outputs that have no such sum, or for which the reference cannot run so.
        """
        noisy, known = self.outline, self._lossy.setdefault(tuple(ways), [{} for _ in ways])
        with self._predicting, contextlib.suppress(ReferenceFailed):
            if new := [n for n in names if n in noisy.after_running_sums and n not in known[0]]:
                runs = self._run(noisy, new, [noisy.controls(0, 0, 0, summing=x) for x in ways])
                known[:] = (old | run for old, run in zip(known, runs, strict=True))
        return known

    @lazy
    def _first(self) -> list[Tensors]:
        """Make the first draws for every output. Empty if the reference cannot."""
        with contextlib.suppress(ReferenceFailed):
            return self._run(self.noisy, self._outputs, self._controls(range(FIRST), 1.0))
        return []

    @property
    def _outputs(self) -> list[str]:
        return [value.name for value in self._model.graph.output]

    def typical_sums(self, names: Sequence[str], places: int) -> list[list[Tensors]]:
        """Run with real sums in FP16 too: for each order of summing, a run for each place."""
        settings = noise.REALISTIC, -noise.REALISTIC_TRUNCATION, 1.0
        draws = (draw for order in self._draws_of_sums(places) for draw in order)
        controls = (self.noisy.controls(n, *settings, summing=self._summing(1)) for n in draws)
        runs = self._run(self.noisy, names, list(controls))
        return [runs[at : at + places] for at in range(0, len(runs), places)]

    def _draws_of_sums(self, places: int) -> list[range]:
        """List, for each order of summing, the draws that end the sums at so many places."""
        step = partial_sums.ORDERS
        orders = range(step if self.noisy.depends_on_order else 1)
        return [range(order, places * step, step) for order in orders]

    def _controls(self, draws: range, scale: float) -> list[Tensors]:
        strength, sums = STRENGTH * scale, STRENGTH_OF_SUMS * scale
        losses = {n: (-1) ** (n + 1) if n < FULL else -PARTS[n - FULL] for n in draws}
        return [
            self.noisy.controls(n, strength, x * scale, sums, summing=self._summing(n))
            for n, x in losses.items()
        ]

    def _summing(self, draw: int) -> Summing | None:
        return Summing(AT_ONCE[draw % 2]) if self.sums is Sums.SCATTER_AND_LOSS else None

    def _run(
        self, noisy: noise.NoisyModel, names: Sequence[str], controls: Sequence[Tensors]
    ) -> list[Tensors]:
        model = cut.prune(noisy.graph, names)
        # Widened once, so that the samples share them, in a message too.
        read = {x.name: self._inputs[x.name] for x in model.graph.input if x.name in self._inputs}
        inputs = aside(partial(widened, read), total_bytes(read))
        samples = [inputs | each for each in controls]
        share = math.ceil(len(samples) / (self.width if noisy.can_be_shared else 1))
        shares = (samples[at : at + share] for at in range(0, len(samples), share))
        runs = self._reference.runner.schedule.each(
            shares, partial(self._reference.run_wide, model)
        )
        return [run for each in runs for run in each]
