"""The reference's value for every tensor of a model, and what-if runs on them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from onnx import ModelProto

from trt_bisect.graph import edit, external, types
from trt_bisect.graph.index import Graph
from trt_bisect.judge.reference import Reference, ReferenceFailed
from trt_bisect.tensors import Array, DType, Tensors, cast, is_float, widened


@dataclass(frozen=True)
class Cause:
    """A reason for a difference that is no defect of the target."""

    verdict: Literal["overflow", "undefined"]
    node: str
    reason: str
    is_folded_nan: bool = False


class ModelValues(Mapping[str, Array]):
    """Widened values by tensor name, weights included."""

    def __init__(
        self, reference: Reference, graph: Graph, inputs: Tensors, computed: Tensors | None = None
    ) -> None:
        self.reference, self.graph, self.inputs = reference, graph, inputs
        self.types = types.infer(graph.model, inputs)
        self._computed = (
            reference.every_value(graph.model, inputs) if computed is None else computed
        )
        self._names = dict.fromkeys([*self._computed, *graph.weights])

    def __getitem__(self, name: str) -> Array:
        if name in self._computed:
            return self._computed[name]
        return widened({name: external.to_array(self.graph.weights[name])})[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    @property
    def computed(self) -> Tensors:
        """Without the weights, whose files may go when the call ends."""
        return self._computed

    def typed(self, name: str, array: Array | None = None) -> Array:
        """The tensor's value, or `array` in its place, in the type that the model gives it."""
        return cast(self[name] if array is None else array, self.dtype(name))

    def dtype(self, name: str) -> DType:
        wide = self[name].dtype
        return self.types[name].dtype if name in self.types and is_float(wide) else wide

    def with_values(self, replaced: Mapping[str, Array]) -> tuple[ModelProto, Tensors]:
        """The model and inputs in which some tensors have other values."""
        typed = {name: self.typed(name, array) for name, array in replaced.items()}
        model, feeds = edit.override(self.graph.model, typed)
        return model, self.inputs | feeds

    def run_with(self, replaced: Mapping[str, Array]) -> Tensors | None:
        """The outputs if some tensors had other values. None if the model cannot run so."""
        try:
            return self.reference.run(*self.with_values(replaced))
        except ReferenceFailed:
            return None
