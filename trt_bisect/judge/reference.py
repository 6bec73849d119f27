"""Ask the reference for values. It always gets a widened model."""

from collections.abc import Mapping, Sequence

from onnx import ModelProto, ValueInfoProto

from trt_bisect.graph import edit, types, walk
from trt_bisect.tensors import Array, Profile, Tensors, widened
from trt_bisect.trials.runner import Runner


class ReferenceFailed(Exception):
    """The message is the reference's own."""


class Reference:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    def run(self, model: ModelProto, inputs: Mapping[str, Array]) -> Tensors:
        return self.run_wide(edit.widen(model), [inputs])[0]

    def run_wide(self, model: ModelProto, samples: Sequence[Mapping[str, Array]]) -> list[Tensors]:
        """Run a model that is already widened. Values that it does not take are left out."""
        feeds = [widened({v.name: each[v.name] for v in model.graph.input}) for each in samples]
        outcome = self.runner.run(model, feeds, _exact_profiles(model, feeds))
        if outcome.failure:
            raise ReferenceFailed(outcome.failure.message)
        if not outcome.results:
            raise ReferenceFailed(self.runner.capabilities.cannot_run)
        return outcome.results

    def run_each(self, model: ModelProto, samples: Sequence[Tensors]) -> Sequence[Tensors | None]:
        """As `run_wide`, with None for each sample that the model cannot take."""
        try:
            return self.run_wide(model, samples)
        except ReferenceFailed:
            if len(samples) == 1:
                return [None]
            return [result for sample in samples for result in self.run_each(model, [sample])]

    def every_value(self, model: ModelProto, inputs: Mapping[str, Array]) -> Tensors:
        """The inputs and every tensor that a node writes, if NumPy can hold it."""
        known = types.infer(model, inputs)
        wanted = [
            ValueInfoProto(name=name)
            for node in model.graph.node
            for name in walk.writes(node)
            if name not in known or known[name].element in types.PORTABLE_TYPES
        ]
        return widened(inputs) | self.run(edit.mark(model, wanted), inputs)


def _exact_profiles(model: ModelProto, feeds: Sequence[Tensors]) -> list[Profile]:
    """A reference gets no ranges, since a fault may depend on them."""
    dynamic = [value.name for value in model.graph.input if types.declared(value).size is None]
    distinct = dict.fromkeys(tuple(each[name].shape for name in dynamic) for each in feeds)
    return [
        {name: (shape, shape, shape) for name, shape in zip(dynamic, shapes, strict=True)}
        for shapes in distinct
        if dynamic
    ]
