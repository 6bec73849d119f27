"""Measure one call of trt_bisect and the floor of its model, each in a fresh process."""

import contextlib
import logging
import multiprocessing
import os
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import psutil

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
    peak_bytes: int | None = None
    """Of the calling process."""
    peak_bytes_in_all: int | None = None
    """Of that and its workers. A mapped file counts in each that has touched it."""


def measure(case, target, log=None, **options):
    """Bisect the case in a folder, and find its floor. `log` is a file for the call's DEBUG log.

    A model that does not build has the floor of its workaround, or else none.
    """
    inputs = dict(np.load(case / "inputs.npz"))
    least = floor(inputs, (case / "model.onnx").read_bytes(), profile_of(case), target, case)
    found = in_fresh_process(_call, case, target, log, options)
    if least is None and found.mended:
        return replace(found, floor=floor(inputs, *found.mended, case), is_floor_of_mended=True)
    return replace(found, floor=least)


def floor(inputs, model, profile, target, folder):
    """Time one build and run, in a process that is ready and holds the model. None if it fails."""
    job = Job(model, [inputs], as_list(profile), folder=str(folder.resolve()))
    try:
        return in_fresh_process(_build_and_run, job, target)
    except BrokenProcessPool:
        return None


def resident_bytes():
    """List the resident memory of this process, and then of each of its workers."""
    sizes, us = [], psutil.Process()
    for process in (us, *us.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            sizes.append(process.memory_info().rss)
    return sizes


@contextlib.contextmanager
def watching(measure):
    """Give a list that gets a measurement every 0.1 s, while the block runs."""
    readings, done = [measure()], threading.Event()

    def watch():
        while not done.wait(0.1):
            readings.append(measure())

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield readings
    finally:
        done.set()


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
    os.chdir(job.folder)  # Where any external weights are.
    started = time.perf_counter()
    try:
        target._build(job, lambda phase: None)(job.samples[0], Stopwatch(False))
    except RuntimeFailure as failure:
        print(f"There is no floor: {failure}", flush=True)
        return None
    return time.perf_counter() - started


def _call(case, target, log, options):
    if log:
        _log_to(log)
    options = {"profile": profile_of(case), "target": target, "progress": False, **options}
    started = time.perf_counter()
    with watching(resident_bytes) as memory:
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
        peak_bytes=max(each[0] for each in memory),
        peak_bytes_in_all=max(map(sum, memory)),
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
