"""A small model that has been run and has failed, and its saved folder."""

import itertools
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from onnx import ModelProto

from trt_bisect.errors import BisectError
from trt_bisect.graph import labels, walk
from trt_bisect.graph.types import declared
from trt_bisect.loading.arrays import read_arrays, write_arrays
from trt_bisect.loading.calibration import as_cache
from trt_bisect.loading.files import read_file
from trt_bisect.loading.model import load_model
from trt_bisect.report import commands, sources
from trt_bisect.report.bug_report import bug_report
from trt_bisect.report.data import profiles_as_data
from trt_bisect.report.files import new_folder, write_json, write_manifest
from trt_bisect.report.manifest import first_bad_key
from trt_bisect.report.model_file import write_model
from trt_bisect.report.privacy import Scrubber
from trt_bisect.report.record import Record
from trt_bisect.report.scripts import script
from trt_bisect.report.settings import CACHE_FILE, for_script
from trt_bisect.tensors import Profile, Tensors, cast
from trt_bisect.trials.outcome import Failure

FORMAT_VERSION = 1
MANIFEST = "reproducer.json"
_ARRAYS = ("inputs", "expected", "actual", "allowance")
_ONLY_IF_ANY = ("versions", "earlier_calls", "earlier_steps")


@dataclass(frozen=True, eq=False, repr=False)
class Reproducer:
    """Get one from a report, or from `load`.

    Attributes:
        model: The nodes that show the fault.
        inputs: What it was fed.
        profile: Its profile, in the form that `bisect` takes. None if it is static.
        expected: The reference's outputs, with FP16 and BF16 as FP32.
        actual: The target's outputs. Empty if the target failed.
        allowance: How far rounding may take each element from `expected`.
        log: What the target printed.
        earlier_inputs: The calls that the engine must get first, for a fault that needs them.
    """

    model: ModelProto
    inputs: Tensors
    profile: Profile | list[Profile] | None
    expected: Tensors
    actual: Tensors
    allowance: Tensors
    log: str
    earlier_inputs: Sequence[Tensors] = ()
    _record: Record = field(kw_only=True)
    _report: dict[str, Any] = field(kw_only=True)
    _given: frozenset[Path] = field(default=frozenset(), kw_only=True)
    """The user's own files, which no save replaces."""

    def __repr__(self) -> str:
        return f"<Reproducer of {len(list(walk.nested_nodes(self.model.graph.node)))} nodes>"

    @property
    def kept(self) -> list[str] | None:
        """What a neutral reproducer still holds of the original. None if it is not neutral."""
        return None if self._record.kept is None else list(self._record.kept)

    @property
    def _failure(self) -> Failure | None:
        """Find its failure in the report, which is that of the whole search."""
        findings: Any = self._report.get("findings", ())
        culprit = (self._record.culprit or {}).get("name")
        own: Any = next(
            (x for x in findings if (x.get("culprit") or {}).get("name") == culprit), {}
        )
        phase: Any = self._record.phase
        return (
            Failure(own.get("stage") or phase, phase, own.get("message") or "") if phase else None
        )

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write a folder, whole or not at all.

        It must be absent or empty. With `overwrite`, an earlier save in it is replaced, and any
        other files stay.
        """
        with new_folder(folder, MANIFEST, overwrite=overwrite, given=self._given) as draft:
            self._write(draft)
        return Path(folder)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Reproducer":
        """Open a folder that this or any earlier release saved."""
        source = Path(folder)
        try:
            manifest = json.loads(read_file(source / MANIFEST, "reproducer"))
            if manifest["format_version"] > FORMAT_VERSION:
                raise BisectError(f"{source} was saved by a newer trt_bisect. Upgrade to open it.")
            model = load_model(source / "model.onnx")
            if key := first_bad_key(manifest, {value.name for value in model.graph.input}):
                raise BisectError(
                    f"{source / MANIFEST} is damaged: '{key}' is missing or of the wrong kind. "
                    "Correct it, or save the folder again."
                )
            profiles: list[Profile] = [
                {n: (tuple(b["min"]), tuple(b["opt"]), tuple(b["max"])) for n, b in each.items()}
                for each in manifest["profiles"]
            ]
            record = Record(
                **{x.name: manifest[x.name] for x in fields(Record) if x.name in manifest}
            )
            report = json.loads(read_file(source / "report.json", "report"))
            inputs, expected, actual, allowance = (
                dict(read_arrays(source / f"{role}.npz", role)) for role in _ARRAYS
            )
            files = (source / f"earlier_{n}.npz" for n in range(record.earlier_calls))
            earlier = [dict(read_arrays(file, "inputs")) for file in files]
            for call, value in itertools.product([*earlier, inputs], model.graph.input):
                # BF16 and strings are stored in other types.
                call[value.name] = cast(call[value.name], declared(value).dtype)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise BisectError(f"{source} is damaged. Save or copy the folder again.") from None
        log = read_file(source / "target.log", "log").decode(errors="replace")
        profile = as_given(profiles)
        return cls(
            model,
            inputs,
            profile,
            expected,
            actual,
            allowance,
            log,
            earlier,
            _record=record,
            _report=report,
        )

    def _write(self, folder: Path) -> None:
        model, profiles = labels.without_metadata(self.model), as_list(self.profile)
        scrubber = Scrubber(labels.neutral_names(model), sources.files_in(self._report))
        told = ("summary", "details", "target", "reference")
        record = replace(
            self._record, **{key: scrubber.data(getattr(self._record, key)) for key in told}
        )
        write_model(model, folder / "model.onnx")
        for role in _ARRAYS:
            write_arrays(folder / f"{role}.npz", getattr(self, role))
        for number, call in enumerate(self.earlier_inputs):
            write_arrays(folder / f"earlier_{number}.npz", call)
        (folder / "target.log").write_bytes(scrubber.text(self.log).encode())
        write_json(folder / "report.json", scrubber.data(self._report))
        (folder / "reproduce.py").write_bytes(script("reproduce"))
        tolerance = commands.Tolerance(self.expected, self.actual, self.allowance)
        checked = {name: self.expected[name] for name in self.allowance}
        given = folder, record, model, profiles, self.inputs
        polygraphy = commands.polygraphy_command(*given, checked, tolerance)
        trtexec = commands.trtexec_command(*given)
        commands.write_commands(folder, polygraphy=polygraphy, trtexec=trtexec)
        if scales := record.settings.get("scales"):
            (folder / CACHE_FILE).write_bytes(as_cache(record.settings["calibrator"], scales))
        command = polygraphy.as_shell_script()
        text = bug_report(
            record, self._failure, model, self.inputs, profiles, self.expected, command
        )
        (folder / "bug_report.md").write_bytes(text.encode())
        manifest = {"format_version": FORMAT_VERSION, "profiles": profiles_as_data(profiles)}
        saved = {key: x for key, x in asdict(record).items() if x or key not in _ONLY_IF_ANY}
        write_manifest(folder / MANIFEST, manifest | saved | for_script(model, record.settings))


def as_given(profiles: list[Profile]) -> Profile | list[Profile] | None:
    return profiles[0] if len(profiles) == 1 else profiles or None


def as_list(profile: Profile | list[Profile] | None) -> list[Profile]:
    return [profile] if isinstance(profile, dict) else profile or []
