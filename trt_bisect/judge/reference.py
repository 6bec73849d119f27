"""Ask the reference for values. It always gets a widened model."""

import contextlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace

from onnx import ModelProto, TensorProto, ValueInfoProto

from trt_bisect.backends.base import STOOD_IN, Through
from trt_bisect.graph import cut, edit, plugins, types
from trt_bisect.graph.index import Graph
from trt_bisect.graph.types import Kinds
from trt_bisect.judge.memory import MemoryLimit, on_disk
from trt_bisect.prose import shortened
from trt_bisect.tensors import FEW_SAMPLES, Array, Profile, Tensors, cast, total_bytes, widened
from trt_bisect.trials.outcome import Outcome
from trt_bisect.trials.runner import Runner
from trt_bisect.trials.strands import aside

# The worker holds all of one run's outputs at once, and memory that it has not used before is slow.
_PART_BYTES = 2**27
_WIDEST = (TensorProto.INT64, TensorProto.DOUBLE)
_SOURCE = re.compile(
    r"\S+\.(?:cc|h):\d+ |\[ONNXRuntimeError\] : \d+ : |Non-zero status code .*?Status Message: "
)
_LONGEST_REFUSAL = 500
_is_steered = ContextVar("is_steered", default=False)


class ReferenceFailed(Exception):
    """Says that the reference cannot run a model. The message is the reference's own."""


def plain(refusal: str) -> str:
    """Give the reference's message without its status codes and the places in its source code."""
    return shortened(" ".join(_SOURCE.sub("", refusal).split()), _LONGEST_REFUSAL)


class Reference:
    def __init__(
        self,
        runner: Runner,
        memory: MemoryLimit | None = None,
        spells: Collection[str] = plugins.STANDARD,
    ) -> None:
        self.runner, self.memory = runner, memory or MemoryLimit()
        self.spells = spells
        """The standard plugins for which it gets our definitions, since it has none of its own."""
        self.stand_in_reason: str | None = None
        """What the runtime refused, if ONNX's evaluator has stood in for it."""

    @contextlib.contextmanager
    def steered(self) -> Iterator[None]:
        """Keep the refusal of a model that we have steered out of the report."""
        token = _is_steered.set(True)
        try:
            yield
        finally:
            _is_steered.reset(token)

    def spelled(self, model: ModelProto) -> ModelProto:
        """Give the model as the reference gets it, with standard plugins in ONNX ops."""
        return plugins.spelled_out(model, self.spells)

    def run(self, model: ModelProto, inputs: Mapping[str, Array]) -> Tensors:
        return self.run_wide(edit.widen(model), [inputs])[0]

    def run_wide(self, model: ModelProto, samples: Sequence[Mapping[str, Array]]) -> list[Tensors]:
        """Run a model that is already widened. Values that it does not take are left out."""
        return self._results(
            self.runner.run(self.spelled(model), *_feeds_and_profiles(model, samples))
        )

    def run_through(self, model: ModelProto, inputs: Tensors, through: Through) -> Tensors:
        """Let `through` run a widened model in the worker. It must widen the inputs itself."""
        feeds = [{value.name: inputs[value.name] for value in model.graph.input}]
        outcome = self.runner.run(
            self.spelled(model), feeds, _profiles(model, feeds), through=through
        )
        return self._results(outcome)[0]

    def run_many(self, model: ModelProto, samples: Sequence[Tensors]) -> list[Tensors]:
        """Run a widened model on many samples, with only a few in memory at once."""
        some = (samples[n : n + FEW_SAMPLES] for n in range(0, len(samples), FEW_SAMPLES))
        return [result for each in some for result in self.run_wide(model, each)]

    def run_each(
        self, model: ModelProto, samples: Sequence[Tensors], *, timed: bool = False
    ) -> list[Outcome]:
        """Run as `run_wide` does, but go on past the samples that the model cannot take."""
        outcomes = self.runner.run_each(
            self.spelled(model), *_feeds_and_profiles(model, samples), timed=timed
        )
        for outcome in (each for each in outcomes if each.results):
            self._look_for_stand_in(outcome)
        return outcomes

    def run_measuring(
        self, model: ModelProto, inputs: Mapping[str, Array], kinds: Kinds
    ) -> tuple[Tensors, Kinds]:
        """Give a model's outputs, and these types with the shapes that inference has left open."""
        unknown = {name: kind for name, kind in kinds.items() if kind and kind.shape is None}
        model, outputs = edit.with_shapes(model, unknown)
        results = self.run(model, inputs)
        shapes = {name: tuple(results.pop(x).tolist()) for name, x in outputs.items()}
        return results, kinds | {n: replace(unknown[n], dims=x) for n, x in shapes.items()}

    def every_value(
        self, model: ModelProto, inputs: Mapping[str, Array], only: Iterable[str] | None = None
    ) -> Tensors:
        """Give the inputs and every tensor that a node writes, if NumPy can hold it."""
        kinds = types.written(model, types.infer(model, inputs))
        wanted = kinds.keys() if only is None else set(only)
        return self.values_of(model, inputs, {n: x for n, x in kinds.items() if n in wanted})

    def values_of(self, model: ModelProto, inputs: Mapping[str, Array], kinds: Kinds) -> Tensors:
        """Give the inputs and these tensors, which are in running order."""
        sizes = types.wide_sizes(kinds)
        fits = len(self.memory.batches(sizes)) <= 1
        if len(parts := self.memory.batches(sizes, _PART_BYTES)) <= 1:
            marks = (ValueInfoProto(name=name) for name in kinds)
            return widened(inputs) | self.run(edit.mark(model, marks), inputs)
        graph, values = Graph(model), widened(inputs)
        with self.runner.progress.counting("tensors", len(sizes)) as count:
            for part in parts:
                results = self.run(cut.continuing(graph, part, values), values)
                values |= results if fits else on_disk(results)
                count.done += len(part)
        return values

    def _results(self, outcome: Outcome) -> list[Tensors]:
        if outcome.failure:
            raise ReferenceFailed(outcome.failure.message)
        if not outcome.results:
            raise ReferenceFailed(self.runner.capabilities.cannot_run)
        self._look_for_stand_in(outcome)
        return outcome.results

    def _look_for_stand_in(self, outcome: Outcome) -> None:
        said = outcome.log.partition(STOOD_IN)[2]
        if said and not self.stand_in_reason and not _is_steered.get():
            self.stand_in_reason = said.splitlines()[0]


def _feeds_and_profiles(
    model: ModelProto, samples: Sequence[Mapping[str, Array]]
) -> tuple[list[Tensors], list[Profile]]:
    read = [{v.name: each[v.name] for v in model.graph.input} for each in samples]
    feeds = aside(lambda: list(map(widened, read)), sum(map(total_bytes, read)))
    # The original of a converted model may take a wider type.
    wide = {
        v.name: x.dtype for v in model.graph.input if (x := types.declared(v)).element in _WIDEST
    }
    feeds = [each | {name: cast(each[name], x) for name, x in wide.items()} for each in feeds]
    return feeds, _profiles(model, feeds)


def _profiles(model: ModelProto, feeds: Sequence[Tensors]) -> list[Profile]:
    """Give a profile for each shape. A reference gets no ranges, since a fault may need them."""
    dynamic = [value.name for value in model.graph.input if types.declared(value).size is None]
    distinct = dict.fromkeys(tuple(each[name].shape for name in dynamic) for each in feeds)
    return [
        {name: (shape, shape, shape) for name, shape in zip(dynamic, shapes, strict=True)}
        for shapes in distinct
        if dynamic
    ]
