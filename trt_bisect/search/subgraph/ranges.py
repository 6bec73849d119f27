"""Derive each inner tensor's min, opt and max by running the reference at the profile's corners."""

from collections.abc import Collection, Sequence

import numpy as np
from onnx import ValueInfoProto

from trt_bisect.graph import cut, edit, profiles
from trt_bisect.graph.dimensions import Dimensions
from trt_bisect.judge import ModelValues
from trt_bisect.tensors import Array, Profile, Shape, Tensors, is_float

_MOST_SOLO_PROBES = 8


class Ranges:
    """Finds how each tensor's shape varies over the profiles, by probing the reference.

    Each probe is one run at one set of input shapes; the first is at the user's inputs.

    Dimensions that agree in every probe get one name, so that they stay equal in a cut.
    """

    def __init__(self, values: ModelValues, given: Sequence[Profile], watched: list[str]) -> None:
        """Run the probes. `watched` are the shape tensors, whose values are kept."""
        self._values, self._profiles = values, given
        graph = values.graph
        self.active = profiles.first_admitting(given, graph.inputs, values.inputs) or 0
        actual = {n: profiles.extent(graph.inputs[n], x) for n, x in values.inputs.items()}
        corners = [
            {name: bounds[corner] for name, bounds in profile.items()}
            for profile in given
            for corner in range(3)
        ]
        probes = [actual, *corners, *self._solo_probes(actual)]
        self._shapes: list[dict[str, Shape]] = []
        self._contents: dict[str, list[Array]] = {name: [] for name in watched}
        self._probe(probes, watched)
        self._symbols: dict[Shape, str] = {}
        for name, value in graph.inputs.items():
            for dim, sizes in zip(value.type.tensor_type.shape.dim, self.sizes(name), strict=False):
                if dim.dim_param:
                    self._symbols.setdefault(sizes, dim.dim_param)

    def varies(self, shape_tensor: str) -> bool:
        first, *others = self.contents(shape_tensor)
        return not all(np.array_equal(first, each) for each in others)

    def contents(self, shape_tensor: str) -> list[Array]:
        """List a shape tensor's value in every probe that ran, in the order of `sizes`."""
        return [self._values[shape_tensor], *self._contents[shape_tensor]]

    @property
    def corners_run(self) -> bool:
        """Say whether the model is valid at min, opt and max of each profile."""
        return all(self._shapes[1 : 1 + 3 * len(self._profiles)])

    def dims(self, name: str) -> list[int | str]:
        return [self._symbol(each) if len(set(each)) > 1 else each[0] for each in self.sizes(name)]

    def bounds(self, name: str, profile: int) -> tuple[Shape, Shape, Shape]:
        actual = self._values.outline(name).shape
        corners = [self._shape(name, 1 + 3 * profile + corner) for corner in range(3)]
        seen = [shape for shape in corners if shape is not None]
        if profile == self.active or not seen:
            seen.append(actual)
        return profiles.spanning(corners[1] or seen[-1], seen)

    def sizes(self, name: str) -> list[Shape]:
        """List, for each dimension of a tensor, its size in every probe that ran."""
        shapes = (self._shape(name, probe) for probe in range(len(self._shapes)))
        seen = [shape for shape in shapes if shape is not None]
        return list(zip(self._values.outline(name).shape, *seen, strict=True))

    def _shape(self, name: str, probe: int) -> Shape | None:
        shape = self._shapes[probe].get(name)
        return (
            shape if shape is not None and len(shape) == self._values.outline(name).ndim else None
        )

    def _symbol(self, sizes: Shape) -> str:
        if sizes not in self._symbols:
            taken = {*self._symbols.values(), *Dimensions(self._values.graph).names}
            self._symbols[sizes] = next(cut.dimension_names(taken))
        return self._symbols[sizes]

    def _solo_probes(self, actual: dict[str, Shape]) -> list[dict[str, Shape]]:
        """Move each dynamic dimension alone, to tell apart those that share a range."""
        profile, probes = self._profiles[self.active], []
        groups = profiles.dynamic_groups(profile, self._values.graph.inputs)
        dimensions = Dimensions(self._values.graph)
        for group in groups[:_MOST_SOLO_PROBES]:
            name, axis = group[0]
            now = actual[name][axis]
            # A dimension that the profile holds fixed is still dynamic to the parser.
            other = next((s[axis] for s in profile[name] if s[axis] not in (now, 0, 1)), now * 2)
            probe = dict(actual)
            for name, axis in group:
                probe[name] = profiles.with_size(probe[name], axis, other)
            probes.append(dimensions.consistent(probe))
        return probes

    def _probe(self, probes: Sequence[dict[str, Shape]], watched: Collection[str]) -> None:
        values, graph = self._values, self._values.graph
        measured = [name for name in values if name not in graph.weights]
        model = edit.widen(cut.prune(graph, measured))
        del model.graph.output[:]
        model.graph.output.extend(ValueInfoProto(name=name) for name in watched)
        model, outputs = edit.with_shapes(model, measured)
        samples = [self._inputs_at(probe) for probe in probes]
        for result in (outcome.first for outcome in values.reference.run_each(model, samples)):
            shapes = {n: tuple(result[x].tolist()) for n, x in outputs.items()} if result else {}
            self._shapes.append(shapes)
            if result:
                for name in watched:
                    self._contents[name].append(result[name])

    def _inputs_at(self, probe: dict[str, Shape]) -> Tensors:
        inputs = dict(self._values.inputs)
        for name, numbers in probe.items():
            array = inputs[name]
            if profiles.ranged_by_value(self._values.graph.inputs[name]):
                inputs[name] = np.array(numbers, array.dtype).reshape(array.shape)
            elif numbers != array.shape:
                # Real indices may be out of range at another size; 0 is valid at any.
                filler = array if is_float(array.dtype) or array.dtype == bool else array * 0
                inputs[name] = np.resize(filler, numbers)
        return inputs
