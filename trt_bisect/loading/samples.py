"""Turn inputs, in any form that people hold them, into samples of values by input name."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trt_bisect.errors import BisectError
from trt_bisect.loading.arrays import as_array, parse_arrays
from trt_bisect.loading.data_sets import read_sets, read_tensor
from trt_bisect.loading.files import opened, read_file
from trt_bisect.loading.json_files import read_json
from trt_bisect.tensors import Shape

_RAW_SUFFIXES = (".bin", ".dat", ".raw")
_PICKLE_SUFFIXES = (".ckpt", ".pickle", ".pkl", ".pt", ".pth")


@dataclass(frozen=True)
class Recipe:
    """One sample as trtexec makes it: at these shapes, and generated where there is no file."""

    shapes: Mapping[str, Shape]
    files: Mapping[str, str]


def named_samples(source: Any, names: Collection[str]) -> Iterator[Mapping[str, Any]]:
    """The values are not checked yet. Each is like an array, or raw bytes, or a file's path."""
    listed = source if isinstance(source, list | tuple) or _yields_samples(source) else [source]
    is_values = isinstance(listed, list | tuple) and len(listed) == len(names) > 1
    if is_values and not any(map(_holds_several, listed)):
        listed = [listed]
    for item in listed:
        each = item if isinstance(listed, list | tuple) else _without_wrapping(item, names)
        for file in _sample_files(Path(each), names) if is_path(each) else [None]:
            found = read_samples(file, "input", names) if file else [each]
            yield from (_by_name(sample, names) for sample in found)


def _yields_samples(source: Any) -> bool:
    """A generator or a data loader does. An array or a mapping is one sample."""
    is_one = isinstance(source, Mapping | Sequence) or hasattr(source, "__array__")
    return isinstance(source, Iterable) and not is_one and not hasattr(source, "shape")


def _without_wrapping(batch: Any, names: Collection[str]) -> Any:
    """A data loader gives a list of tensors, even of one."""
    if not isinstance(batch, list | tuple) or not all(hasattr(each, "shape") for each in batch):
        return batch
    if len(batch) != len(names):
        raise BisectError(
            f"Each sample has {len(batch)} tensors, and the model has the inputs {list(names)}. "
            "Leave out any labels, as in (x for x, label in loader)."
        )
    return dict(zip(names, batch, strict=True))


def _sample_files(path: Path, names: Collection[str]) -> list[Path]:
    """Those of a folder that hold a sample each, with 2 before 10. Or else the path itself."""
    suffixes = (".npz", ".npy") if len(names) == 1 else (".npz",)
    if not path.is_dir() or any(path.glob("test_data_set_*")) or any(path.glob("input_*.pb")):
        return [path]
    files = (x for x in path.iterdir() if x.suffix.lower() in suffixes and x.name[0] != ".")
    return sorted(files, key=lambda x: re.sub(r"\d+", lambda n: n[0].zfill(20), x.name)) or [path]


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def read_samples(path: Path, kind: str, names: Collection[str]) -> list[Any]:
    """What a file or folder holds for each sample: a mapping, an array or raw bytes."""
    role, suffix = f"{kind}s", path.suffix.lower()
    if path.is_dir():
        # Polygraphy saves one file for each sample, with a padded number for its name.
        files = sorted(each for each in path.glob("*.json") if each.stem.isdecimal())
        samples = [sample for each in files for sample in from_json(read_json(each, role), each)]
        return samples or read_sets(path, kind, names)
    if suffix in _PICKLE_SUFFIXES:
        raise BisectError(
            f"{path} is a pickle, which could run code and is never opened. "
            f"Save the {role} with numpy.savez(path, name=array)."
        )
    # A pipe can be opened only once.
    with opened(path, role) as file:
        if file.peek(6).startswith((b"\x93NUMPY", b"PK\x03\x04")) or suffix in (".npy", ".npz"):
            return [parse_arrays(file, str(path))]
        # Text or a picture would pass for raw numbers whenever its size happened to fit.
        is_raw = suffix in _RAW_SUFFIXES or not suffix or kind == "output"
        if is_raw and suffix not in (".json", ".pb"):
            return [file.read()]
    if suffix == ".json":
        return from_json(read_json(path, role), path)
    if suffix == ".pb":
        return [read_tensor(path, kind)[1]]
    raise BisectError(
        f"It is not clear what {path} holds. Give an .npz, .npy, .json or .pb file, "
        "or raw bytes in a .bin file."
    )


def read_value(path: Path, kind: str, name: str) -> Any:
    """One tensor from a file that was given for it by name, so any other ending means raw."""
    if path.suffix.lower() not in (".json", ".npy", ".npz", ".pb", *_PICKLE_SUFFIXES):
        return read_file(path, kind)
    found, *others = read_samples(path, kind, [name])
    if others or (isinstance(found, Mapping) and name not in found):
        raise BisectError(f"{path} does not hold one value for '{name}'. Give an .npy file.")
    return found[name] if isinstance(found, Mapping) else found


def _holds_several(value: Any) -> bool:
    if is_path(value):
        return Path(value).suffix.lower() in (".npz", ".json") or Path(value).is_dir()
    return isinstance(value, Mapping | list | tuple)


def from_json(content: Any, path: Path) -> list[Any]:
    """Its values become arrays at once, so that no string in it is taken for a path."""
    several = isinstance(content, list) and content and all(isinstance(x, dict) for x in content)
    return [
        {name: as_array(value, f"'{name}' in {path}") for name, value in each.items()}
        if isinstance(each, dict)
        else as_array(each, f"What {path} holds")
        for each in (content if several else [content])
    ]


def named(arrays: Mapping[str, Any], names: Collection[str]) -> Mapping[str, Any]:
    """Arrays from `numpy.savez(path, a, b)` have no names of their own, so they go by position."""
    unnamed = [f"arr_{number}" for number in range(len(names))]
    if set(arrays) != set(unnamed) or not set(arrays).isdisjoint(names):
        return arrays
    return {name: arrays[key] for name, key in zip(names, unnamed, strict=True)}


def _by_name(sample: Any, names: Collection[str]) -> Mapping[str, Any]:
    if isinstance(sample, Mapping):
        return named(sample, names)
    values = list(sample) if len(names) > 1 and isinstance(sample, list | tuple) else [sample]
    if len(values) != len(names):
        raise BisectError(f"The model has the inputs {list(names)}. Give a dict of arrays by name.")
    return dict(zip(names, values, strict=True))
