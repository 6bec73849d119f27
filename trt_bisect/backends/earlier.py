"""The calls that an engine gets before the one that is judged, for a fault that needs them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from onnx import ModelProto

from trt_bisect.graph import Graph
from trt_bisect.graph import profiles as ranges
from trt_bisect.graph.shaping import sizing_inputs
from trt_bisect.portable.values import FACTOR, other_values
from trt_bisect.tensors import Profile, Tensors, cast, identical, is_float

# Other values at the same shapes, at a corner of the profile in use, or in another profile.
Step: TypeAlias = Literal["values", "min", "opt", "max", "profile"]
_CORNERS = {"min": 0, "opt": 1, "max": 2}


@dataclass(frozen=True)
class Earlier:
    """Says how to make those calls from a test case's own inputs, so it fits any subgraph."""

    steps: Sequence[Step] = ()
    given: Sequence[Tensors] = ()
    """The calls themselves, where no steps show the fault. They fit only the whole model."""

    def calls(
        self, model: ModelProto, sample: Tensors, profiles: Sequence[Profile]
    ) -> list[Tensors]:
        declared = {value.name: value for value in model.graph.input}
        active = ranges.first_admitting(profiles, declared, sample)
        calls = list(self.given)
        for step in self.steps:
            call = other_sample(Graph(model), sample)
            for name, numbers in _sizes(step, profiles, active).items():
                is_by_value, array = ranges.ranged_by_value(declared[name]), call[name]
                if is_by_value:
                    call[name] = np.reshape(numbers, array.shape).astype(array.dtype)
                else:
                    call[name] = np.resize(array, numbers)
            calls.append(call)
        return calls


NO_CALLS = Earlier()


def other_sample(graph: Graph, sample: Tensors) -> Tensors:
    """Give other values at the same shapes. Inputs whose values are sizes stay."""
    sizing = sizing_inputs(graph)
    data = {name: x for name, x in sample.items() if name not in sizing or x.ndim > 1}
    other = {name: other_values(x) for name, x in data.items()}
    if identical(other, data):  # Then floats that look like masks, such as all ones, are the data.
        floats = {name: x for name, x in data.items() if is_float(x.dtype)}
        other = {
            name: cast(np.asarray(cast(x, np.float64) * FACTOR + (1 - FACTOR) / 2), x.dtype)
            for name, x in floats.items()
        }
    return sample | other


def _sizes(step: Step, profiles: Sequence[Profile], active: int | None) -> dict[str, Sequence[int]]:
    if active is None or step == "values":
        return {}
    if step == "profile":
        return {name: x[1] for name, x in profiles[active - 1].items()} if len(profiles) > 1 else {}
    return {name: bounds[_CORNERS[step]] for name, bounds in profiles[active].items()}


def worth_trying(profiles: Sequence[Profile]) -> list[Earlier]:
    """List the sequences that may bring out a fault, the simplest first."""
    steps: list[tuple[Step, ...]] = [("values",)]
    if any(low != high for each in profiles for low, _, high in each.values()):
        steps += [("max",), ("min",), ("opt",), ("min", "opt", "max")]
    if len(profiles) > 1:
        steps.append(("profile",))
    return list(map(Earlier, steps))
