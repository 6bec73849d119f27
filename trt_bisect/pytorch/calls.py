"""A module's calls as flat lists of named tensors, whatever is nested in its arguments."""

import contextlib
import copy
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trt_bisect.errors import BisectError
from trt_bisect.tensors import BFLOAT16, Array, widened


def torch() -> Any:
    """Whoever has a module has imported it."""
    return sys.modules["torch"]


class Call:
    def __init__(self, bound: inspect.BoundArguments) -> None:
        self._bound = bound
        self.tensors: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            is_rest = bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            self.tensors.update(leaves(value, "" if is_rest else name))

    def constants(self) -> dict[str, Any]:
        complete = inspect.BoundArguments(self._bound.signature, dict(self._bound.arguments))
        complete.apply_defaults()
        return constants(complete.arguments)

    @property
    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional arguments, and the keywords."""
        return self._bound.args, self._bound.kwargs

    def with_tensors(self, tensors: Iterable[Any]) -> "Call":
        """Make the same call with these in the place of its own tensors."""
        given = iter(tensors)
        arguments = {k: _mapped(x, lambda _: next(given)) for k, x in self._bound.arguments.items()}
        return Call(inspect.BoundArguments(self._bound.signature, arguments))

    def on(self, module: Any, tensors: Sequence[Any]) -> Any:
        """Call a module with these tensors. A cache in its result is opened only if it got one."""
        arguments, keywords = self.with_tensors(tensors).arguments
        result = module(*arguments, **keywords)
        return result if _has_cache(self._bound.arguments) else _without_caches(result)


def calls_of(module: Any, inputs: Any) -> list[Call]:
    """A tuple is the arguments and a dict the keywords. A list is several such samples."""
    if inputs is None:
        raise BisectError("A PyTorch module needs example inputs. Give a tensor, tuple or dict.")
    if isinstance(module, torch().jit.ScriptModule):
        raise BisectError(
            "The module is TorchScript. Give the nn.Module that it was made from, or export it "
            "with torch.onnx.export(..., dynamo=False) and give that file."
        )
    signature = inspect.signature(module.forward)
    inputs = list(inputs) if isinstance(inputs, Iterator) else inputs
    try:
        try:
            bound = [_bound(signature, x) for x in (inputs if type(inputs) is list else [inputs])]
        except TypeError:
            if type(inputs) is not list:
                raise
            bound = [signature.bind(*inputs)]
    except TypeError as error:
        raise BisectError(
            f"The inputs do not fit forward({', '.join(signature.parameters)}): {error}. "
            "Give a tuple of arguments, a dict of keywords, or a pair of both."
        ) from None
    calls = list(map(Call, bound))
    if not calls or not calls[0].tensors:
        raise BisectError("The example inputs hold no tensor. Give PyTorch tensors or arrays.")
    if any(list(each.tensors) != list(calls[0].tensors) for each in calls):
        raise BisectError("The samples differ in their arguments. Give each the same tensors.")
    for first, other in ((calls[0].constants(), each.constants()) for each in calls):
        if names := sorted(n for n in first | other if first.get(n) != other.get(n)):
            raise BisectError(
                f"The samples differ in '{names[0]}', which is no tensor, so the export would fix "
                "it. Make one call for each value."
            )
    return calls


def _bound(signature: inspect.Signature, sample: Any) -> inspect.BoundArguments:
    if isinstance(sample, Mapping):
        is_keywords = sample.keys() & signature.parameters.keys() or len(signature.parameters) != 1
        return signature.bind(**sample) if is_keywords else signature.bind(sample)
    if type(sample) is not tuple:
        return signature.bind(sample)
    is_pair = len(sample) == 2 and type(sample[0]) is tuple and isinstance(sample[1], Mapping)
    return signature.bind(*sample[0], **sample[1]) if is_pair else signature.bind(*sample)


def leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each tensor, named by its path."""
    if isinstance(value, np.ndarray):
        yield name, torch().tensor(value)
    elif torch().is_tensor(value):
        yield name, value
    else:
        for key, each in _items(value):
            yield from leaves(each, f"{name}_{key}" if name else str(key))


def constants(value: Any, name: str = "") -> dict[str, Any]:
    """Each number, flag and text, named by its path."""
    if isinstance(value, int | float | str):
        return {name: repr(value)}
    inner = (constants(x, f"{name}_{key}" if name else str(key)) for key, x in _items(value))
    return {path: x for each in inner for path, x in each.items()}


def others(value: Any) -> Iterator[str]:
    """The types of the objects in it that may hide tensors."""
    is_open = isinstance(value, Mapping | list | tuple) or dataclasses.is_dataclass(value)
    if isinstance(value, _LeftOut):
        yield value.kind
    elif not (is_open or _is_cache(value) or torch().is_tensor(value)) and hasattr(
        value, "__dict__"
    ):
        yield type(value).__name__
    for _, each in _items(value):
        yield from others(each)


class _LeftOut:
    """Stands for a cache that is no output of the export."""

    def __init__(self, cache: Any) -> None:
        self.kind = type(cache).__name__


def _is_cache(value: Any) -> bool:
    """Say whether it is one of the objects in which `transformers` holds a decoder's tensors."""
    return any(each.__module__ == "transformers.cache_utils" for each in type(value).__mro__)


def _has_cache(value: Any) -> bool:
    return _is_cache(value) or any(_has_cache(each) for _, each in _items(value))


def _without_caches(value: Any) -> Any:
    if not _has_cache(value):
        return value
    return (
        _LeftOut(value) if _is_cache(value) else {k: _without_caches(x) for k, x in _items(value)}
    )


def _items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value):
        return [(each.name, getattr(value, each.name)) for each in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return list(vars(value).items()) if _is_cache(value) else []


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Copy the containers, which a call may fill, and change each tensor in them."""
    if isinstance(value, np.ndarray) or torch().is_tensor(value):
        return change(value)
    if not (items := [(key, _mapped(each, change)) for key, each in _items(value)]):
        return copy.copy(value) if isinstance(value, list | dict) else value
    if _is_cache(value):
        value = copy.copy(value)
        vars(value).update(items)
        return value
    if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
        return type(value)(**dict(items))
    return dict(items) if isinstance(value, Mapping) else type(value)(x for _, x in items)


@contextlib.contextmanager
def for_inference() -> Iterator[None]:
    """Without nn.Transformer's fast path, which exporters skip too. It zeroes padded tokens."""
    attention = torch().backends.mha
    was_fast = attention.get_fastpath_enabled()
    attention.set_fastpath_enabled(False)
    try:
        with torch().no_grad(), torch().random.fork_rng(devices=[]):
            yield
    finally:
        attention.set_fastpath_enabled(was_fast)


def run(flat: Any, tensors: Mapping[str, Any]) -> list[Array]:
    with for_inference():
        outputs = flat(*(each.clone() for each in tensors.values()))
    return [widened({"": as_numpy(each)})[""] for each in outputs]


def tiled(tensor: Any, shape: Sequence[int]) -> Any:
    if not tensor.numel():
        return tensor.new_zeros(shape)
    times = [-(-size // own) for size, own in zip(shape, tensor.shape, strict=True)]
    return tensor.repeat(times)[tuple(map(slice, shape))]


def as_numpy(tensor: Any) -> Array:
    """A copy."""
    tensor = tensor.detach().cpu()
    is_bf16 = tensor.dtype == torch().bfloat16
    return np.array(tensor.float().numpy(), BFLOAT16) if is_bf16 else np.array(tensor.numpy())
