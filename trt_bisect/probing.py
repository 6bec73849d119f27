"""Keep the last probe's model, values and workers, so that the next one only builds."""

import atexit
import contextlib
import hashlib
import os
import threading
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnx import ModelProto

from trt_bisect import pytorch
from trt_bisect.backends import identity
from trt_bisect.backends.base import Backend
from trt_bisect.errors import BisectError
from trt_bisect.graph import Graph
from trt_bisect.loading.case import Case, load_case
from trt_bisect.loading.places import Span
from trt_bisect.report.live import live_progress
from trt_bisect.report.report import Report
from trt_bisect.report.story import Sides
from trt_bisect.search.check import probe_subgraph
from trt_bisect.search.session import Session
from trt_bisect.search.subgraph import Cutter
from trt_bisect.tensors import identical
from trt_bisect.trials.counts import Counts
from trt_bisect.trials.progress import Progress
from trt_bisect.trials.runner import Runner
from trt_bisect.wiring import (
    Plan,
    export_for,
    fit_to_model,
    knowing_plugins,
    lightened,
    needing_a_sound_machine,
    references,
    settled,
)

# A worker holds GPU memory, which a notebook's other cells may want.
_IDLE_SECONDS = 600


class _Bench:
    """One model, with both sides' workers."""

    def __init__(self, key: Hashable, given: object) -> None:
        self.key, self._given = key, given  # Held, so that no other object gets its id.
        self.stack, self.pid = contextlib.ExitStack(), os.getpid()
        self.cutter: Cutter | None = None

    def open(self, case: Case, target: Backend, reference: Backend, plan: Plan) -> None:
        self.backend = fit_to_model(target, lambda: case, plan)
        self.target = self.stack.enter_context(Runner(self.backend, plan.timeout))
        self.target.start()
        sides = references(reference, Progress(), plan)
        self.reference, self.evaluator = self.stack.enter_context(sides)
        self.reference.runner.start()
        self.backend._check_model(case.graph.model, lambda: self.target.capabilities)
        self.case = knowing_plugins(lightened(case, self.stack), self.reference)

    def use(self, case: Case) -> Cutter:
        """The reference runs again only if the inputs or the profile have changed."""
        if len(case.samples) > 1 and not case.is_generated:
            raise BisectError(f"A probe takes one sample, and got {len(case.samples)}. Choose one.")
        sample, old = case.samples[0], self.cutter
        if not (old and identical(old.sample, sample) and old.profiles == case.profiles):
            kept = {name: array.copy() for name, array in sample.items()}  # The user may change it.
            old = self.cutter = Cutter(case.graph, kept, case.profiles, self.reference)
        return old


_lock = threading.RLock()
_bench: _Bench | None = None
_timer: threading.Timer | None = None


def run_probe(
    model: Any,
    inputs: Any,
    profile: Any,
    target: Backend,
    reference: Backend,
    plan: Plan,
    choose: Callable[[Graph], Span],
) -> Report:
    global _bench, _timer
    model, profile, target, _ = settled(model, profile, target)
    is_module = pytorch.is_module(model)
    own = pytorch.fingerprint(model, inputs, profile) if is_module else _fingerprint(model)
    key = (own, *map(_backend_key, (target, reference)))
    with _lock, needing_a_sound_machine(), live_progress(plan.progress) as live:
        if _timer:
            _timer.cancel()
        try:
            if not (_bench and (_bench.key, _bench.pid) == (key, os.getpid())):
                release()
                bench = _bench = _Bench(key, model)
                try:
                    bench.open(_load(target, plan, model, inputs, profile), target, reference, plan)
                except BisectError:
                    release()
                    raise
                case = bench.case
            elif is_module:  # Its key has the inputs.
                case = _bench.case
            else:
                case = load_case(_bench.case.graph, inputs, profile)
            return _probe(_bench, case, choose(case.graph), plan, live)
        except BisectError:
            raise
        except BaseException:
            release()  # A worker may still be busy.
            raise
        finally:
            _timer = threading.Timer(_IDLE_SECONDS, release)
            _timer.daemon = True
            _timer.start()


@atexit.register
def release() -> None:
    global _bench
    with _lock:
        bench, _bench = _bench, None
        if bench and bench.pid == os.getpid():
            bench.stack.close()


def _probe(bench: _Bench, case: Case, span: Span, plan: Plan, live: Progress) -> Report:
    target, before = bench.target, bench.target.builds
    target.timeout, target.progress, bench.reference.runner.progress = plan.timeout, live, live
    if not target.capabilities.takes_any_model:
        raise BisectError("A built engine cannot be cut. Give the options that it was built with.")
    live.enter("Running the reference")
    cutter = bench.use(case)
    case = replace(case, samples=case.samples[:1], notes=list(case.notes))
    session = Session(case, target, bench.reference, bench.evaluator, plan.tolerance, plan.steps)
    result = probe_subgraph(session, cutter, span)
    counts, started = Counts(target.counts.sizes[before:]), bench.reference.runner.as_started
    sides = Sides(target.as_started, started, counts, bench.backend, plan.timeout, is_probe=True)
    return Report(result, case, sides)


def _load(target: Backend, plan: Plan, model: Any, inputs: Any, profile: Any) -> Case:
    if not pytorch.is_module(model):
        return load_case(model, inputs, profile)
    exported = export_for(target, plan, model, inputs, profile)
    case = load_case(exported.model, exported.samples, exported.profile)
    case.notes.extend(exported.notes)
    return case


def _fingerprint(model: Any) -> Hashable:
    if isinstance(model, ModelProto):
        model = model.SerializeToString()
    if isinstance(model, bytes | bytearray | memoryview):
        return hashlib.sha256(model).digest()
    with contextlib.suppress(OSError, TypeError):  # Loading it will say what is wrong.
        status = Path(model).stat()
        return Path(model).resolve(), status.st_size, status.st_mtime_ns
    return object()


def _backend_key(backend: Backend) -> Hashable:
    """With the files that define its functions, which a notebook may have reloaded."""
    return tuple(identity.of_function(x) or object() for x in (backend, *backend._functions()))
