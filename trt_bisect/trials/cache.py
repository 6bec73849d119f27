"""Keep the outcomes of builds on disk, by content, so that no call repeats an earlier one's.

An entry is one .npz file, renamed into place when whole. So processes need no lock, and the
format's checksums turn any damage into a miss.

A repeat must be another build. So a job has a row of entries, of which a call takes each only once,
and to which it adds those that it builds.
"""

import contextlib
import hashlib
import json
import logging
import os
import re
import uuid
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np

from trt_bisect.backends.base import Job, Refusal
from trt_bisect.errors import BisectError
from trt_bisect.loading.stored import joined
from trt_bisect.tensors import Tensors, as_bytes
from trt_bisect.trials.outcome import Failure, Outcome
from trt_bisect.trials.reruns import Reruns

logger = logging.getLogger(__name__)

CacheChoice: TypeAlias = str | os.PathLike[str] | Literal[True] | None

# Raise it whenever an entry's layout, or the way a backend builds or runs, changes.
_VERSION = 8
_LARGEST = 4 * 2**30
# The folder may be the user's own, so nothing else in it is ever removed.
_OURS = re.compile(r"(trial|kernels)-[0-9a-f]{32}\.(npz|bin|part)")


class Cache:
    def __init__(self, folder: Path, *, is_chosen: bool) -> None:
        self.folder = folder
        self.is_chosen = is_chosen
        """Whether the user named the folder."""
        self._used: Counter[str] = Counter()
        self._room: int | None = None

    @classmethod
    def open(cls, choice: CacheChoice) -> "Cache | None":
        if not choice:
            return None
        if choice is not True and not isinstance(choice, str | os.PathLike):
            raise BisectError(f"cache is {choice!r}. Give a folder, or None for no cache.")
        try:
            folder = _default_folder() if choice is True else Path(choice).expanduser()
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except (OSError, RuntimeError) as error:
            if choice is True:  # A read-only home is no reason to stop.
                return None
            raise BisectError(
                f"Cannot use {choice} as the cache: {error}. Choose another folder."
            ) from None
        return cls(folder, is_chosen=choice is not True)

    def key(self, identity: str, job: Job) -> str:
        """Digest all that decides a job's outcome."""
        every = joined(job.samples, [call for calls in job.earlier for call in calls])
        samples = len(job.samples), [_layout(each) for each in every]
        asked: tuple[object, ...] = (
            job.profiles,
            job.options,
            job.runs,
            job.survey,
            job.unfused,
            job.timed,
        )
        asked += (job.warm, job.specialised, job.until, job.revisits)
        digest = hashlib.sha256(repr((_VERSION, identity, samples, *asked)).encode())
        digest.update(job.model)
        for array in (array for sample in every for array in sample.values()):
            digest.update(
                repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
            )
        return digest.hexdigest()

    def take(self, key: str) -> Outcome | None:
        """Give an outcome for that key which this call has not had yet, if there is one."""
        outcome = self._read(self._next_entry(key))
        self._used[key] += outcome is not None
        return outcome

    def add(self, key: str, outcome: Outcome) -> None:
        self._write(self._next_entry(key), outcome)
        self._used[key] += 1

    def _next_entry(self, key: str) -> str:
        return hashlib.sha256(f"{key} {self._used[key]}".encode()).hexdigest()[:32]

    def _read(self, key: str) -> Outcome | None:
        path = self.folder / f"trial-{key}.npz"
        try:
            with np.load(path, allow_pickle=False) as entry:
                facts = json.loads(entry["facts"].tobytes())
                if facts["key"] != key:
                    return None
                runs = [
                    {
                        n: entry[f"{run}.{i}"].view(dtype).reshape(shape)
                        for i, (n, dtype, shape) in enumerate(each)
                    }
                    for run, each in enumerate(facts["runs"])
                ]
            failure = facts["failure"] and Failure(**facts["failure"])
            if failure:
                failure = replace(failure, refusals=tuple(Refusal(*x) for x in failure.refusals))
            count = len(runs) - sum(differs for _, differs in facts["reruns"])
            runs, others = runs[:count], iter(runs[count:])
            outcome = Outcome(
                [] if failure else runs,
                failure,
                facts["log"],
                facts["latencies"],
                runs if failure else [],
                [Reruns(n, next(others) if differs else None) for n, differs in facts["reruns"]],
            )
        except FileNotFoundError:
            return None
        except Exception as error:  # Damage can surface as almost any error.
            logger.debug("No cached result: %r", error)
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return outcome

    def _write(self, key: str, outcome: Outcome) -> None:
        others = [each.furthest for each in outcome.reruns if each.furthest is not None]
        runs = [*(outcome.results or outcome.before_failure), *others]
        arrays = {f"{n}.{i}": x for n, run in enumerate(runs) for i, x in enumerate(run.values())}
        size = sum(array.nbytes for array in arrays.values())
        if size > _LARGEST // 2 or any(array.dtype.kind in "OSU" for array in arrays.values()):
            return
        facts = {
            "key": key,
            "failure": outcome.failure and asdict(outcome.failure),
            "log": outcome.log,
            "latencies": outcome.latencies,
            "runs": [_layout(run) for run in runs],
            "reruns": [(each.runs, each.furthest is not None) for each in outcome.reruns],
        }
        arrays["facts"] = np.frombuffer(json.dumps(facts).encode(), np.uint8)
        draft = self.folder / f"trial-{uuid.uuid4().hex}.part"
        try:
            with draft.open("wb") as file:
                # NumPy's format has no BF16, but bytes hold any type.
                np.savez(file, **{name: as_bytes(x) for name, x in arrays.items()})  # type: ignore[arg-type]
            written = draft.stat().st_size
            draft.replace(self.folder / f"trial-{key}.npz")
            self._make_room(written)
        except OSError as error:
            logger.info("The result was not cached: %s", error)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()

    def _make_room(self, written: int) -> None:
        """Remove the least recently used entries. The folder is listed only when it may be full."""
        if self._room is not None and written <= self._room:
            self._room -= written
            return
        entries = []
        for path in self.folder.iterdir():
            with contextlib.suppress(OSError):  # Another process removed it.
                if _OURS.fullmatch(path.name):
                    status = path.stat()
                    entries.append((status.st_mtime_ns, status.st_size, path))
        room = _LARGEST - sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if room >= 0:
                break
            with contextlib.suppress(PermissionError):  # On Windows, another process is reading it.
                path.unlink(missing_ok=True)
                room += size
        # Other processes write here too, so look again before all of the room is used.
        self._room = min(room, _LARGEST // 16)


def _default_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    return (Path(base) if base else Path.home() / ".cache") / "trt_bisect"


def _layout(run: Tensors) -> list[tuple[str, str, tuple[int, ...]]]:
    return [(name, array.dtype.name, array.shape) for name, array in run.items()]
