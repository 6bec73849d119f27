"""A small model that has been run and has failed, and its saved folder."""

import json
import os
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path

from onnx import ModelProto

from trt_bisect.errors import BisectError
from trt_bisect.graph.types import declared
from trt_bisect.loading.arrays import read_arrays, write_arrays
from trt_bisect.loading.model import load_model, read_file
from trt_bisect.tensors import Profile, Tensors, cast

FORMAT_VERSION = 1
_MANIFEST = "reproducer.json"


@dataclass(frozen=True, eq=False, repr=False)
class Reproducer:
    """Attributes:

    model: The nodes that show the fault, under their own names.
    inputs: What it was fed.
    profile: Its profile, in the form that `bisect` takes. None if it is static.
    expected: The reference's outputs, with FP16 and BF16 as FP32.
    actual: The target's outputs. Empty if the target failed.
    log: What the target printed.
    """

    model: ModelProto
    inputs: Tensors
    profile: Profile | list[Profile] | None
    expected: Tensors
    actual: Tensors
    log: str

    def __repr__(self) -> str:
        return f"<Reproducer of {len(self.model.graph.node)} nodes>"

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write a new folder, whole or not at all. It must be absent or empty."""
        target = require_free(folder)
        draft = target.resolve().with_name(f".trt-bisect-{uuid.uuid4().hex}")
        try:
            draft.mkdir(parents=True)
            self._write(draft)
            if target.is_dir():  # Kept, since it may be a mount point or a shell's directory.
                for file in sorted(draft.iterdir(), key=lambda each: each.name == _MANIFEST):
                    shutil.move(file, target / file.name)
            else:
                draft.rename(target)
        except OSError as error:
            raise BisectError(
                f"Cannot write {target}: {error.strerror}. Choose another folder, or free space."
            ) from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return target

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Reproducer":
        """Open a folder that this or any earlier release saved."""
        source = Path(folder)
        try:
            manifest = json.loads(read_file(source / _MANIFEST, "reproducer"))
            if manifest["format_version"] > FORMAT_VERSION:
                raise BisectError(f"{source} was saved by a newer trt_bisect. Upgrade to open it.")
            profiles: list[Profile] = [
                {n: (tuple(b["min"]), tuple(b["opt"]), tuple(b["max"])) for n, b in each.items()}
                for each in manifest["profiles"]
            ]
        except (ValueError, KeyError, TypeError, AttributeError):
            raise BisectError(f"{source / _MANIFEST} is damaged. Save the folder again.") from None
        model = load_model(source / "model.onnx")
        inputs, expected, actual = (
            dict(read_arrays(source / f"{role}.npz", role))
            for role in ("inputs", "expected", "actual")
        )
        for value in model.graph.input:  # BF16 and strings are stored in other types.
            inputs[value.name] = cast(inputs[value.name], declared(value).dtype)
        log = read_file(source / "target.log", "log").decode()
        return cls(model, inputs, as_given(profiles), expected, actual, log)

    def _write(self, folder: Path) -> None:
        (folder / "model.onnx").write_bytes(self.model.SerializeToString())
        for role in ("inputs", "expected", "actual"):
            write_arrays(folder / f"{role}.npz", getattr(self, role))
        (folder / "target.log").write_bytes(self.log.encode())
        manifest = {"format_version": FORMAT_VERSION, "profiles": profiles_as_data(self.profile)}
        (folder / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def require_free(folder: str | os.PathLike[str]) -> Path:
    path = Path(folder)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise BisectError(f"{path} is in use and will not be overwritten. Choose a new folder.")
    return path


def as_given(profiles: list[Profile]) -> Profile | list[Profile] | None:
    return profiles[0] if len(profiles) == 1 else profiles or None


def profiles_as_data(profile: Profile | list[Profile] | None) -> list[dict[str, object]]:
    profiles = [profile] if isinstance(profile, dict) else profile or []
    return [
        {
            name: dict(zip(("min", "opt", "max"), bounds, strict=True))
            for name, bounds in each.items()
        }
        for each in profiles
    ]
