"""The file of causes that a team knows of, and accepts."""

import json
import os
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any, get_args

from trt_bisect.command.gate.models import location
from trt_bisect.errors import BisectError
from trt_bisect.judge.failures import PHASES
from trt_bisect.judge.verdict import WORST_FIRST
from trt_bisect.loading.files import read_file
from trt_bisect.report.files import new_file
from trt_bisect.report.manifest import misfits
from trt_bisect.report.standing import Signature, Standing
from trt_bisect.trials.outcome import Failure, Stage

FORMAT_VERSION = 1
_CAUSE = {
    "verdict": set(WORST_FIRST),
    "op": (str, None),
    "nodes": int,
    "among": [str],
    "failure": (
        {"stage": set(get_args(Stage)), "phase": set(PHASES), "message": str, "names": [str]},
        None,
    ),
}
_FORM = {"format_version": int, "models": {str: {"causes": [_CAUSE], "graph": (str, None)}}}


class Baseline:
    """Holds the file's JSON as it was read, so that an update keeps what people have added."""

    def __init__(self, file: Path, *, may_be_new: bool) -> None:
        self._folder = file.parent
        self._data: dict[str, Any] = {"format_version": FORMAT_VERSION, "models": {}}
        self._saved = None
        if os.path.lexists(file):
            self._data = _read(file)
            self._saved = self._as_text()
        elif not may_be_new:
            raise BisectError(
                f"There is no baseline {file}. Check the path, or add --update-baseline to make it."
            )
        self._models: dict[str, Any] = self._data["models"]
        self._keys = {self._location(key): key for key in self._models}

    @property
    def has_changed(self) -> bool:
        return self._as_text() != self._saved

    def causes(self, model: Path) -> list[Signature]:
        return list(map(_from_data, self._entry(model)["causes"]))

    def accepts_open_list(self, model: Path, found: Standing) -> bool:
        """Say whether this very graph was accepted, with whatever lies behind its causes."""
        return found.graph is not None and found.graph == self._entry(model)["graph"]

    def gone(self, model: Path, found: Standing, verdict: str) -> list[int]:
        """List by position the known causes that the search would have found, and did not."""
        known = self.causes(model)
        seen = paired(known, found.causes)
        saw_build = found.has_built or found.is_complete or found.graph is not None
        saw_run = found.is_complete and verdict != "fails"
        return [
            at
            for at, cause in enumerate(known)
            if at not in seen and (saw_build if cause.stops_build else saw_run)
        ]

    def update(self, model: Path, found: Standing, verdict: str) -> None:
        """Add a model's new causes, and drop those that are gone. The others keep their words."""
        entry, gone = self._entry(model), self.gone(model, found, verdict)
        seen = paired(self.causes(model), found.causes)
        causes = [
            each | {"nodes": found.causes[seen[at]].nodes} if at in seen else each
            for at, each in enumerate(entry["causes"])
            if at not in gone
        ]
        causes += (
            _as_data(x) for index, x in enumerate(found.causes) if index not in seen.values()
        )
        key = self._keys.setdefault(location(model), self._key(model))
        if causes:
            self._models[key] = entry | {"causes": causes, "graph": found.graph}
        else:
            self._models.pop(key, None)

    def save(self, file: Path, *, overwrite: bool) -> Path:
        with new_file(os.path.realpath(file), overwrite=overwrite) as draft:
            draft.write_bytes(self._as_text().encode())
        return file

    def _as_text(self) -> str:
        models = dict(sorted(self._data["models"].items()))
        return json.dumps(self._data | {"models": models}, indent=2) + "\n"

    def _entry(self, model: Path) -> dict[str, Any]:
        key = self._keys.get(location(model), "")
        return dict(self._models.get(key, {"causes": [], "graph": None}))

    def _location(self, key: str) -> Path:
        return location(self._folder / key.replace("\\", "/"))

    def _key(self, model: Path) -> str:
        """Give the model's path from the file's folder, by the way that leaves it least."""
        real = location(model)
        pairs = (model.absolute(), self._folder.absolute()), (real, self._folder.resolve())
        # On Windows no relative path leads to another drive.
        ways = (os.path.relpath(x, y) if Path(x.anchor) == Path(y.anchor) else x for x, y in pairs)
        keys = (PurePath(way).as_posix() for way in ways)
        return min(keys, key=lambda key: (self._location(key) != real, key.count("../")))


def paired(known: Sequence[Signature], found: Sequence[Signature]) -> dict[int, int]:
    """Give, by position, the cause that each known one covers. It never covers two."""
    pairs: dict[int, int] = {}
    for index, cause in enumerate(found):
        covering = [at for at, each in enumerate(known) if at not in pairs and each.covers(cause)]
        if covering:
            pairs[min(covering, key=lambda at: known[at].nodes)] = index
    return pairs


def _read(file: Path) -> dict[str, Any]:
    remedy = "Mend it, or remove it and write it anew with --update-baseline."
    try:
        data: dict[str, Any] = json.loads(read_file(file, "baseline"))
    except (ValueError, RecursionError) as error:
        raise BisectError(f"The baseline {file} is not JSON ({error}). {remedy}") from None
    version = data.get("format_version") if isinstance(data, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise BisectError(f"{file} is from a later release. Upgrade trt-bisect.")
    if (path := next(misfits(data, _FORM, ""), None)) is not None:
        what = f"'{path[1:]}' is missing or of the wrong kind" if path else "it is no JSON object"
        raise BisectError(f"{file} is not a baseline: {what}. {remedy}")
    return data


def _as_data(cause: Signature) -> dict[str, Any]:
    failure = cause.failure
    return {
        "verdict": cause.verdict,
        "op": cause.op,
        "nodes": cause.nodes,
        "among": list(cause.among),
        "failure": failure
        and {
            "stage": failure.stage,
            "phase": failure.phase,
            "message": failure.message,
            "names": list(cause.names),
        },
    }


def _from_data(data: dict[str, Any]) -> Signature:
    said = data["failure"]
    failure = said and Failure(said["stage"], said["phase"], said["message"])
    names = said["names"] if said else []
    return Signature(data["verdict"], data["op"], data["nodes"], failure, names, data["among"])
