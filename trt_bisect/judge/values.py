"""Give the reference's value for every tensor of a model, and make what-if runs on them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Literal

import numpy as np
from onnx import ModelProto, ValueInfoProto

from trt_bisect.graph import cut, edit, external, types
from trt_bisect.graph.emitter import Emitter
from trt_bisect.graph.index import Graph
from trt_bisect.graph.thinning import thinned
from trt_bisect.graph.types import Kinds
from trt_bisect.judge.memory import MemoryLimit
from trt_bisect.judge.reference import Reference, ReferenceFailed
from trt_bisect.tensors import Array, DType, Tensors, cast, is_float, is_narrow_float, widened
from trt_bisect.trials.strands import aside, lazy

# Shapes and the like have fewer elements than this.
_ALWAYS_KEPT = 2**10
# The tensors whose shapes are not known, such as attention scores, may be far the largest.
_UNDERSTATED = 16
_REMEMBERED = 4


@dataclass(frozen=True)
class Cause:
    """Holds a reason for a difference that is no defect of the target."""

    verdict: Literal["overflow", "undefined"]
    node: str
    reason: str
    is_folded_nan: bool = False
    may_divide_zeros: bool = False
    """Whether the node is a Div that rounding may turn into 0/0."""


class Outline(np.ndarray[Any, Any]):
    """Stands for a tensor whose values were not kept. It has its shape and type, and no memory."""


def inner_values(reference: Reference, model: ModelProto, inputs: Tensors) -> Tensors:
    """Run the reference for every tensor, with an Outline for each that is left out."""
    kinds = types.written(model, types.infer(model, inputs))
    is_open = any(kind and kind.shape is None for kind in kinds.values())
    most = reference.memory.in_all(len(kinds))
    if is_open and _UNDERSTATED * sum(types.wide_sizes(kinds).values()) > most:
        _, kinds = reference.run_measuring(model, inputs, kinds)
    spared = left_out(Graph(model), kinds, reference.memory)
    kept = {name: kind for name, kind in kinds.items() if name not in spared}
    return reference.values_of(model, inputs, kept) | spared


def left_out(graph: Graph, kinds: Kinds, memory: MemoryLimit) -> Tensors:
    """Choose the inner tensors to do without, if there are too many to look at."""
    large = {n: x for n, x in kinds.items() if x and (x.size or 0) > _ALWAYS_KEPT}
    sizes = {n: x.wide_bytes or 0 for n, x in large.items() if n not in graph.outputs}
    if sum(sizes.values()) <= (most := memory.in_all(len(sizes))):
        return {}
    free = graph.data_free(shapes=True)  # Those are never marked, and are quick to work out again.
    kept = thinned(graph, {n: size for n, size in sizes.items() if n not in free}, most)
    return {name: zeros(large[name]).view(Outline) for name in sizes if name not in kept}


def zeros(kind: types.TensorType) -> Array:
    """Make zeros that take no memory, in the type that the reference would give."""
    dtype = np.float32 if is_narrow_float(kind.dtype) else kind.dtype
    return np.broadcast_to(np.zeros((), dtype), kind.shape or ())


class ModelValues(Mapping[str, Array]):
    """Gives widened values by tensor name, weights included.

    In a large model, a tensor that was left out takes a run of the nodes just before it.
    """

    def __init__(
        self, reference: Reference, graph: Graph, inputs: Tensors, found: Tensors | None = None
    ) -> None:
        """Run the reference for the inner tensors.

        `found` is what `inner_values` gives, and saves that call.
        """
        self.reference, self.graph, self.inputs = reference, graph, inputs
        self.types = types.infer(graph.model, inputs)
        self.found = inner_values(reference, graph.model, inputs) if found is None else found
        self.left_out = {name for name, x in self.found.items() if isinstance(x, Outline)}
        self.computed = {name: x for name, x in self.found.items() if name not in self.left_out}
        """The values that were kept. No weights, whose files may go when the call ends."""
        self._names = dict.fromkeys([*self.found, *graph.weights])
        self._again = lru_cache(_REMEMBERED)(partial(_again, reference, graph, self.computed))

    def __getitem__(self, name: str) -> Array:
        if name in self.found:
            return self._again(name) if name in self.left_out else self.found[name]
        return widened({name: external.to_array(self.graph.weights[name])})[name]

    def outline(self, name: str) -> Array:
        """Give an array of the tensor's shape and widened type, without reading or running."""
        if name in self.found:
            return self.found[name]
        weight = self.graph.weights[name]
        return zeros(types.TensorType(weight.data_type, tuple(weight.dims)))

    @lazy
    def peaks(self) -> dict[str, float]:
        """Give the largest magnitude in each float tensor that was left out, from one run."""
        floats = {name for name in self.left_out if is_float(self.found[name].dtype)}
        if not floats:
            return {}
        model = cut.prune(self.graph, sorted(floats))
        out, nodes, ends = Emitter(edit.unused_prefix(model, "peak")), model.graph.node, {}
        for node in nodes:  # Each is reduced at once, or all would be held until the end.
            out.nodes.append(node)
            for name in floats.intersection(node.output):
                ends[name] = [out.emit(op, name) for op in ("ReduceMax", "ReduceMin")]
        del nodes[:], model.graph.output[:]
        nodes.extend(out.nodes)
        model.graph.output.extend(ValueInfoProto(name=x) for each in ends.values() for x in each)
        results = self.reference.run(model, self.inputs)
        return {name: max(abs(results[x].item()) for x in each) for name, each in ends.items()}

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def typed(self, name: str, array: Array | None = None) -> Array:
        """Give the tensor's value, or `array` in its place, in the model's type for it."""
        array = self[name] if array is None else array
        return aside(partial(cast, array, self.dtype(name)), array.nbytes)

    def dtype(self, name: str) -> DType:
        wide = self.outline(name).dtype
        return self.types[name].dtype if name in self.types and is_float(wide) else wide

    def with_values(self, replaced: Mapping[str, Array]) -> tuple[ModelProto, Tensors]:
        """Make the model and inputs in which some tensors have other values."""
        typed = {name: self.typed(name, array) for name, array in replaced.items()}
        model, feeds = edit.override(self.graph.model, typed)
        return model, self.inputs | feeds

    def run_with(self, replaced: Mapping[str, Array]) -> Tensors | None:
        """Give the outputs if some tensors had other values. None if the model cannot run so."""
        try:
            return self.reference.run(*self.with_values(replaced))
        except ReferenceFailed:
            return None


def _again(reference: Reference, graph: Graph, kept: Tensors, name: str) -> Array:
    return reference.run(cut.continuing(graph, [name], kept), kept)[name]
