"""Read the config of DeepStream's nvinfer: the model, how it is built, and how it is fed."""

import configparser
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from trt_bisect.errors import BisectError
from trt_bisect.graph import Graph, types
from trt_bisect.loading.files import read_file
from trt_bisect.loading.model import load_model
from trt_bisect.prose import shortened
from trt_bisect.tensors import Profile, format_shape

_Value = TypeVar("_Value")

COLOURS = ("RGB", "BGR", "grey")
_INI, _YAML = (".txt", ".ini", ".cfg", ".conf"), (".yml", ".yaml")
_FP32, _INT8, _FP16, _BEST = range(4)
# With one of these, nvinfer builds another engine than we do.
_CHANGE_THE_ENGINE = ("engine-create-func-name", "layer-device-precision", "output-io-formats")
_NOT_APPLIED = (*_CHANGE_THE_ENGINE, "model-engine-file", "custom-lib-path")
# Older names of infer-dims, which only the INI reader knows. Their fourth number is for UFF.
_OLDER_DIMS = ("input-dims", "uff-input-dims")


@dataclass(frozen=True)
class Preprocessing:
    """nvinfer feeds `scale * (pixel - offset)`."""

    input: str
    channel_axis: int
    scale: float
    offsets: tuple[float, ...]
    colour: str
    separator: str
    """Between a key and its value, in this file."""


@dataclass(frozen=True)
class Config:
    model: Path
    settings: dict[str, Any]
    """For `TensorRT`."""
    profile: Profile
    preprocessing: Preprocessing | None
    notes: list[str]
    unapplied: list[str]
    """The keys that would change the engine."""


def is_config(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in _INI + _YAML


def load_config(source: Any) -> Config:
    """It may come from anyone, so no library or engine that it names is loaded."""
    keys = _Keys(Path(source))
    if not keys.has("onnx-file"):
        raise BisectError(
            f"{source} has no onnx-file under [property]. Give nvinfer's own config for an ONNX "
            "model, which an application's config names as config-file."
        )
    graph, notes = Graph(load_model(model := keys.path("onnx-file"))), list[str]()
    if unused := [key for key in _NOT_APPLIED if keys.has(key)]:
        notes.append(f"The config's {', '.join(unused)} had no effect here.")
    is_last = keys.choice("network-input-order", 2) == 1
    profile = dict(_profile(keys, graph, notes, is_last=is_last))
    preprocessing = None
    if keys.has("mean-file") or keys.choice("input-tensor-from-meta", 2):
        notes.append("The preprocessing is unchecked, since the config does not hold all of it.")
    elif graph.inputs:
        preprocessing = Preprocessing(
            next(iter(graph.inputs)),
            -1 if is_last else -3,
            keys.get("net-scale-factor", _positive, 1.0, "a positive number"),
            keys.get("offsets", _numbers, (), "numbers between semicolons"),
            COLOURS[keys.choice("model-color-format", len(COLOURS))],
            ": " if keys.is_yaml else "=",
        )
    unapplied = list(filter(keys.has, _CHANGE_THE_ENGINE))
    return Config(model, _settings(keys, notes), profile, preprocessing, notes, unapplied)


class _Keys:
    """Those under "property"."""

    def __init__(self, file: Path) -> None:
        self._file, self.is_yaml = file, file.suffix.lower() in _YAML
        text = read_file(file, "config").decode("utf-8-sig", "replace")
        try:
            self._values = (_from_yaml if self.is_yaml else _from_ini)(text)["property"]
        except (KeyError, TypeError):
            self._values = {}
        except (ValueError, configparser.Error) as error:
            raise BisectError(
                f"{file} is not an nvinfer config: {shortened(' '.join(str(error).split()))}. "
                "Correct it and save it as UTF-8, or give the ONNX file."
            ) from None

    def has(self, key: str) -> bool:
        return isinstance(self._values, Mapping) and bool(self._values.get(key))

    def last_of(self, names: Sequence[str]) -> str | None:
        """Name the one of those keys that comes last in the file."""
        return next((x for x in reversed(list(self._values)) if x in names and self.has(x)), None)

    def get(self, key: str, read: Callable[[str], _Value], default: _Value, kind: str) -> _Value:
        try:
            return read(self._values[key]) if self.has(key) else default
        except (ValueError, TypeError, AttributeError):
            raise BisectError(
                f"In {self._file}, {key} is {self._values[key]!r}. Make it {kind}."
            ) from None

    def choice(self, key: str, count: int) -> int:
        return self.get(key, lambda text: range(count).index(int(text)), 0, f"0 to {count - 1}")

    def count(self, key: str) -> int | None:
        return self.get(key, lambda x: range(2**31).index(int(x)), None, "a whole number")

    def path(self, key: str) -> Path:
        return self._file.parent / self.get(key, Path, Path(), "a path")


def _from_ini(text: str) -> Any:
    parser = configparser.ConfigParser(
        delimiters="=", inline_comment_prefixes="#", strict=False, interpolation=None
    )
    parser.read_file(map(str.strip, text.splitlines()), "the file")  # GLib ignores indents.
    return parser


def _from_yaml(text: str) -> Any:
    import yaml

    try:
        return yaml.load(text, yaml.BaseLoader)  # It makes only text, lists and dicts.
    except yaml.YAMLError as error:
        raise ValueError(error) from None


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError
    return float(text)


def _numbers(text: str) -> tuple[float, ...]:
    numbers = tuple(map(float, text.rstrip("; ").split(";")))
    if not all(map(math.isfinite, numbers)):
        raise ValueError
    return numbers


def _settings(keys: _Keys, notes: list[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {"device": keys.count("gpu-id") or 0}
    if size := keys.count("workspace-size"):
        notes.append(
            f"Today's nvinfer ignores workspace-size, so it was not applied. If yours heeds it, "
            f"give a workspace of {size}."
        )
    if keys.choice("enable-dla", 2):
        settings |= {"dla_core": keys.count("use-dla-core") or 0, "gpu_fallback": True}
    if keys.choice("strongly-typed", 2):
        return settings | {"strongly_typed": True}
    mode, has_cache = keys.choice("network-mode", _BEST + 1), keys.has("int8-calib-file")
    int8 = mode in (_INT8, _BEST) and has_cache  # Q/DQ nodes make no difference to nvinfer.
    if mode == _INT8 and not int8:
        notes.append("The config asks for INT8 and has no int8-calib-file, so FP16 was used.")
    settings |= {"int8": int8, "fp16": mode in (_FP16, _BEST) or (mode == _INT8 and not int8)}
    if int8:
        settings["calibration_cache"] = keys.path("int8-calib-file")
    return settings


def _picture(keys: _Keys) -> tuple[str, list[int]]:
    """Give the key that holds a picture's sizes, and those."""
    if keys.has("infer-dims") or keys.is_yaml or not (key := keys.last_of(_OLDER_DIMS)):
        return "infer-dims", keys.get("infer-dims", _sizes, [], "sizes such as 3;64;64")
    return key, keys.get(key, _sizes_before_order, [], "sizes and an order, such as 3;64;64;0")


def _sizes(text: str) -> list[int]:
    sizes = _numbers(text)
    if not all(size >= 1 and size.is_integer() for size in sizes):
        raise ValueError
    return list(map(int, sizes))


def _sizes_before_order(text: str) -> list[int]:
    channels, height, width, _ = text.rstrip("; ").split(";")
    return _sizes(f"{channels};{height};{width}")


def _profile(
    keys: _Keys, graph: Graph, notes: list[str], *, is_last: bool
) -> Iterator[tuple[str, Any]]:
    """Yield each dynamic input's range: from one picture to a full batch, or on DLA only that."""
    batch = keys.count("batch-size") or 1
    fewest = batch if keys.choice("enable-dla", 2) else 1
    key, picture = _picture(keys)
    for number, (name, value) in enumerate(graph.inputs.items()):
        first, *rest = types.declared(value).dims or (1,)
        if number == 0 and len(picture) == len(rest):
            given = [*picture[1:], picture[0]] if is_last and picture[0] <= 4 else picture
            rest = [size or other for size, other in zip(rest, given, strict=True)]
            if rest != given:
                notes.append(f"The config's {key} do not fit the model's {format_shape(rest)}.")
        elif number == 0 and None in rest:
            notes.append(f"The config has no infer-dims that give the open sizes of '{name}'.")
        if number == 0 and first not in (None, batch):
            notes.append(f"The config has a batch-size of {batch}, and the model only {first}.")
        if None not in rest and types.declared(value).size is None:
            yield name, tuple((first or size, *rest) for size in (fewest, batch, batch))
