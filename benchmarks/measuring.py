"""Measure one call of trt_bisect and the floor of its model, each in a fresh process."""

import logging
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

import trt_bisect as tb
from benchmarks.cases import profile_of, remedy
from trt_bisect.backends.base import Job
from trt_bisect.errors import RuntimeFailure
from trt_bisect.portable.stopwatch import Stopwatch
from trt_bisect.report.reproducer import as_list

logger = logging.getLogger("trt_bisect")


class Cost(NamedTuple):
    """What a call had spent when it reached some point."""

    seconds: float
    builds: int
    nodes_built: int


@dataclass(frozen=True)
class Measurement:
    verdict: str
    culprit: str | None
    remedy: str
    costs: dict[str, Cost]
    """For each that was reached, of "reproducer", "culprit", "remedy" and "whole call"."""
    reproducer: tuple | None
    """Its model, inputs and profile."""
    mended: tuple | None
    """The workaround's serialised model, profile and target."""
    floor: float | None = None
    is_floor_of_mended: bool = False


def measure(case, target, log=None, **options):
    """Bisect the case in a folder, and find its floor. `log` is a file for the call's DEBUG log.

    A model that does not build has the floor of its workaround, or else none.
    """
    inputs = dict(np.load(case / "inputs.npz"))
    least = floor(inputs, (case / "model.onnx").read_bytes(), profile_of(case), target)
    found = in_fresh_process(_call, case, target, log, options)
    if least is None and found.mended:
        return replace(found, floor=floor(inputs, *found.mended), is_floor_of_mended=True)
    return replace(found, floor=least)


def floor(inputs, model, profile, target):
    """Time one build and run, in a process that is ready and holds the model. None if it fails."""
    try:
        return in_fresh_process(_build_and_run, Job(model, [inputs], as_list(profile)), target)
    except BrokenProcessPool:
        return None


def in_fresh_process(function, *arguments):
    """Call a function in a new process, whose default cache folder is empty."""
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(_with_cache_in, cache, function, *arguments).result()


def _with_cache_in(folder, function, *arguments):
    os.environ["XDG_CACHE_HOME"] = folder
    return function(*arguments)


def _build_and_run(job, target):
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # The builder's log.
    cannot_run = target._start(0).cannot_run
    if cannot_run:
        raise tb.BisectError(f"This benchmark needs a GPU, and {cannot_run}.")
    started = time.perf_counter()
    try:
        target._build(job, lambda phase: None)(job.samples[0], Stopwatch(False))
    except RuntimeFailure:
        return None
    return time.perf_counter() - started


def _call(case, target, log, options):
    if log:
        _log_to(log)
    options = {"profile": profile_of(case), "target": target, "progress": False, **options}
    started = time.perf_counter()
    report = tb.bisect(case / "model.onnx", case / "inputs.npz", **options)
    returned, counts = time.perf_counter(), report._counts
    logger.debug("Returned.\n%s\n%s", report, counts)

    def cost(clock, builds):
        return Cost(clock - started, builds, sum(counts.sizes[:builds]))

    costs = {"whole call": cost(returned, report.builds)}
    if counts.confirmed:
        costs["reproducer"] = cost(counts.confirmed[0].clock, counts.confirmed[0].builds)
        if report.culprit:
            costs["culprit"] = costs["reproducer"]
    if counts.remedied and remedy(report):
        costs["remedy"] = cost(counts.remedied.clock, counts.remedied.builds)
    small, mended = report.reproducer, report.workaround
    return Measurement(
        report.verdict,
        report.culprit and report.culprit.name,
        remedy(report),
        costs,
        small and (small.model, small.inputs, small.profile),
        mended and (mended.model.SerializeToString(), mended.profile, mended.target),
    )


def _log_to(file):
    """Write the library's log to a file, with the milliseconds since now."""
    started = time.time()

    def stamp(record):
        record.milliseconds = 1000 * (record.created - started)
        return True

    handler = logging.FileHandler(file, "w", encoding="utf-8")
    handler.addFilter(stamp)
    handler.setFormatter(logging.Formatter("%(milliseconds)d %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
