"""Which builds start first, and which may run side by side."""

import itertools
import time
from dataclasses import dataclass, replace

import numpy as np
import pytest

from tests import targets
from tests.models import chain, normal, parse
from trt_bisect.errors import RuntimeFailure
from trt_bisect.trials.runner import Runner
from trt_bisect.trials.workers import Workers

SAMPLES = [{"x": normal(2, 8)}]


@dataclass(frozen=True)
class Clocked(targets.Compiled):
    """Gives the times at which its build began and ended, and whether that was warm."""

    timing_gpus: int = 0

    def _start(self, worker):
        return replace(super()._start(worker), timing_gpus=self.timing_gpus)

    def _build(self, job, enter):
        began = time.monotonic()
        time.sleep(0.4)
        facts = {"span": np.array([began, time.monotonic()]), "warm": np.array(job.warm)}
        return lambda sample, timed: facts


def overlaps(timing_gpus, jobs):
    """Run the jobs at once, and list the pairs of them whose builds overlapped."""
    with Runner(Clocked(None, timing_gpus=timing_gpus), workers=Workers(3)) as runner:
        runner.schedule.each(range(3), lambda _: runner.run(chain(1), SAMPLES))  # Starts them all.
        outcomes = runner.schedule.each(jobs, lambda job: runner.run(job[0], SAMPLES, **job[1]))
    spans = [each.first["span"] for each in outcomes]
    pairs = itertools.combinations(range(len(jobs)), 2)
    return [
        (a, b) for a, b in pairs if max(spans[a][0], spans[b][0]) < min(spans[a][1], spans[b][1])
    ]


LARGE = parse("(float[2, 8] x) => (float[2, 262144] y) { y = MatMul(x, w) }", w=normal(8, 2**18))


@pytest.mark.parametrize(
    "lone", [(chain(1), {"timed": True}), (chain(1), {"is_whole": True}), (LARGE, {})]
)
def test_where_builds_time_kernels_only_small_subgraphs_share_a_gpu(lone):
    small = chain(1), {}
    assert overlaps(1, [lone, small, small]) == [(1, 2)]


def test_where_builds_time_nothing_all_run_side_by_side():
    assert overlaps(0, [(chain(1), {"is_whole": True}), (LARGE, {})]) == [(0, 1)]


@pytest.mark.parametrize(
    ("timing_gpus", "options", "is_warm"),
    [(1, {}, False), (1, {"warm": True}, True), (0, {}, True), (0, {"fresh": True}, False)],
)
def test_a_proof_takes_no_timings_and_a_fresh_build_nothing_at_all(timing_gpus, options, is_warm):
    with Runner(Clocked(None, timing_gpus=timing_gpus)) as runner:
        assert runner.run(chain(1), SAMPLES, **options).first["warm"] == is_warm


@dataclass(frozen=True)
class TripsOverItsCache(Clocked):
    def _build(self, job, enter):
        if job.warm:
            enter("build")
            raise RuntimeFailure(
                "1: [myelinCache.h::deserializeFromBuffer::52] Error Code 1: Myelin"
            )
        return super()._build(job, enter)


def test_a_failure_that_comes_of_shared_timings_is_no_result():
    with Runner(TripsOverItsCache(None, timing_gpus=1)) as runner:
        assert runner.run(chain(1), SAMPLES, warm=True).failure is None


def test_a_build_that_needs_the_gpu_to_itself_is_not_made_on_a_guess():
    with Runner(Clocked(None, timing_gpus=1), workers=Workers(3)) as runner:
        with runner.schedule.beside(lambda: runner.run(LARGE, SAMPLES)):
            runner.run(chain(1), SAMPLES)
            runner.run(chain(1), SAMPLES)
        assert runner.builds == 2
