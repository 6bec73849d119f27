"""Export a copy of the user's module, with the dynamic dimensions that the profile asks for."""

import contextlib
import copy
import hashlib
import itertools
import logging
import re
import sys
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnx import ModelProto

from trt_bisect.errors import BisectError
from trt_bisect.graph import labels, walk
from trt_bisect.pytorch.calls import (
    Call,
    as_numpy,
    calls_of,
    for_inference,
    leaves,
    others,
    run,
    tiled,
    torch,
)
from trt_bisect.pytorch.exporters import Task, by_either_exporter
from trt_bisect.pytorch.profiles import by_input, name_dimensions, tied_axes
from trt_bisect.tensors import Tensors, as_bytes

logger = logging.getLogger(__name__)

# The attribute by which our wrapper holds the module. Exporters put it into every name.
_INNER = "trt_bisect_model"


@dataclass(frozen=True)
class Exported:
    model: ModelProto
    samples: list[Tensors]
    profile: Any
    notes: list[str]
    flat: Any
    """The module that was exported, which takes and gives plain tuples of tensors."""
    tensors: list[dict[str, Any]]
    """Its inputs, for each sample."""
    has_fixed_values: bool
    """Whether tracing took a tensor's value for a constant."""

    @property
    def module(self) -> Any:
        return getattr(self.flat, _INNER)


def is_module(model: object) -> bool:
    return bool(sys.modules.get("torch")) and isinstance(model, torch().nn.Module)


def fingerprint(module: Any, inputs: Any, profile: Any) -> Hashable:
    """It changes with the inputs, the weights, the settings of a submodule, and the results."""
    digest = hashlib.sha256(repr(profile).encode())
    for call in (calls := calls_of(module, inputs)):
        digest.update(repr(call._bound).encode())
        for tensor in call.tensors.values():
            digest.update(repr(tensor.shape).encode() + as_bytes(as_numpy(tensor)).tobytes())
    for name, each in module.named_modules():
        own = {key: x for key, x in vars(each).items() if not key.startswith("_")}
        digest.update(repr((name, id(each), id(type(each).forward), own)).encode())
    for tensor in (*module.parameters(), *module.buffers()):  # `.data` changes leave no other sign.
        digest.update(repr((tensor.data_ptr(), float(tensor.detach().sum()))).encode())
    # Only the results show a new hook, or a change inside a config. The export reports errors.
    with contextlib.suppress(Exception):
        for output in run(_flat(_copy(module).eval(), calls[0]), calls[0].tensors):
            digest.update(as_bytes(output).tobytes())
    return digest.digest()


def export(
    module: Any, inputs: Any, profile: Any, newest_opset: int | None, shapes: Any = None
) -> Exported:
    """Export a module. An axis is dynamic if it varies in the inputs, the profile or `shapes`."""
    calls, notes = calls_of(module, inputs), []
    if any(each.training for each in module.modules()):
        notes.append("The module is in training mode, so a copy was checked in eval mode.")
        logger.warning("%s Call eval() before you export it.", notes[-1])
    flat = _flat(_copy(module).eval(), calls[0])
    seen = [{name: tuple(x.shape) for name, x in call.tensors.items()} for call in calls]
    ranges = by_input(profile, seen)
    profile = ranges.profiles
    notes += dict.fromkeys(ranges.notes)
    listed = (x for x in shapes if isinstance(x, Mapping)) if isinstance(shapes, Sequence) else ()
    points = [{n: (x,) * 3 for n, x in each.items() if n in seen[0]} for each in listed]
    axes = _dynamic_axes(calls, profile + points)
    with for_inference():
        outputs = _output_names(flat, calls[0], notes)
        task = Task(flat, _example(calls, profile + points, axes), outputs, axes, newest_opset)
        model, has_fixed_values = by_either_exporter(task, notes)
    name_dimensions(model, tied_axes(seen, profile + points) | ranges.names)
    used = [value.name for value in model.graph.input]
    samples = [{name: as_numpy(call.tensors[name]) for name in used} for call in calls]
    profile = [{name: x for name, x in each.items() if name in used} for each in profile]
    tensors = [call.tensors for call in calls]
    return Exported(_unwrapped(model), samples, profile, notes, flat, tensors, has_fixed_values)


def example_for(module: Any, profile: Any) -> dict[str, Any]:
    """Make floats for a module's arguments, at the opt shapes that a profile gives for them."""
    first = profile[0] if isinstance(profile, list | tuple) and profile else profile
    floats = (x for x in module.parameters() if x.is_floating_point())
    like, random = next(floats, torch().empty(0)), torch().Generator().manual_seed(0)
    try:
        shapes = {name: tuple(usual) for name, (_, usual, _) in first.items()}
        return {name: torch().randn(x, generator=random).to(like) for name, x in shapes.items()}
    except (AttributeError, TypeError, ValueError):
        raise BisectError(
            "A module needs example inputs to be exported. Give them as inputs=, or give "
            "(min_shape, opt_shape, max_shape) for each argument, if all are floats."
        ) from None


def _copy(module: Any) -> Any:
    """With its own buffers and attributes, which a call may change. It shares the weights."""
    shared = [*module.parameters()]
    attributes = (x for each in module.modules() for x in vars(each).values())
    shared += (x for x in attributes if torch().is_tensor(x) and not x.is_leaf)  # As weight_norm's.
    try:
        return copy.deepcopy(module, {id(each): each for each in shared})
    except Exception as error:
        raise BisectError(
            f"The module cannot be copied ({error}), and yours is never changed. "
            "Export it with torch.onnx.export, and give that file."
        ) from None


def _flat(module: Any, call: Call) -> Any:
    class Flat(torch().nn.Module):  # type: ignore[misc]
        def forward(self, *tensors: Any) -> tuple[Any, ...]:
            return tuple(x for _, x in leaves(call.on(getattr(self, _INNER), tensors), ""))

    flat = Flat()
    flat.add_module(_INNER, module)
    return flat.eval()


def _output_names(flat: Any, call: Call, notes: list[str]) -> list[str]:
    try:
        result = call.on(getattr(flat, _INNER), [x.clone() for x in call.tensors.values()])
    except Exception as error:
        raise BisectError(
            f"The module fails on the example inputs: {error!r}. Give inputs that fit "
            f"forward({', '.join(call._bound.signature.parameters)})."
        ) from error
    if hidden := sorted(set(others(result))):
        notes.append(f"Outputs of the types {hidden} were left out, since they are not tensors.")
    names = [name or "output" for name, _ in leaves(result, "")]
    if not names:
        raise BisectError("The module returns no tensor. Make it return one, or a tuple or dict.")
    return [f"output_{x}" if x[0].isdecimal() or x in call.tensors else x for x in names]


def _dynamic_axes(calls: Sequence[Call], profile: Sequence[Any]) -> dict[str, list[int]]:
    axes = {}
    for name in calls[0].tensors:
        shapes = [tuple(call.tensors[name].shape) for call in calls]
        try:
            shapes += (tuple(shape) for each in profile for shape in each.get(name, ()))
            sizes = list(zip(*shapes, strict=True))
        except (TypeError, ValueError):
            raise BisectError(
                f"The profile and the samples of '{name}' are not shapes of one rank. "
                "Give (min_shape, opt_shape, max_shape)."
            ) from None
        axes[name] = [axis for axis, each in enumerate(sizes) if len(set(each)) > 1]
    return axes


def _example(
    calls: Sequence[Call], profile: Sequence[Any], axes: Mapping[str, list[int]]
) -> dict[str, Any]:
    """The exporter takes a size of 0 or 1 for a fixed one, whatever it is told."""
    first = calls[0].tensors
    resized = (
        first | {name: tiled(first[name], tuple(bounds[end])) for name, bounds in each.items()}
        for each in profile
        for end in (1, 2)
    )
    for tensors in itertools.chain((call.tensors for call in calls), resized):
        if all(tensors[name].shape[axis] > 1 for name in axes for axis in axes[name]):
            return tensors
    return first


def _unwrapped(model: ModelProto) -> ModelProto:
    """With the names that the user's own export would have."""
    ours = re.compile(rf"(?<=/){_INNER}/|{_INNER}\.")
    for node in walk.every_node(model):
        for entry in node.metadata_props:
            entry.value = ours.sub("", entry.value.replace(f"'{_INNER}', ", ""))
    names = labels.neutral_names(model).keys()
    changed = {x: new for x in names if (new := ours.sub("", x)) != x and new not in names}
    return labels.renamed(model, changed)
