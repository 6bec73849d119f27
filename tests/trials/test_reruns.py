"""A fault that comes and goes is caught by running again, and a match says on how many runs."""

import itertools
import json

import numpy as np
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import chain, locate, normal, text
from trt_bisect.trials import reruns

X = normal(2, 8)


def three_in_ten(seed):
    """Right on the first five calls of each process."""
    calls = itertools.count()
    chance = np.random.default_rng(seed).permutation(10)

    def target(model, inputs, profile):
        is_wrong = (call := next(calls)) > 4 and chance[call % 10] < 3
        return (targets.Planted("T2") if is_wrong else targets.healthy)(model, inputs, profile)

    return target


class Runner:
    """As one of Polygraphy's, which holds one engine."""

    is_active = True

    def __init__(self, target):
        self.target = target

    def activate(self): ...
    def deactivate(self): ...
    def get_input_metadata(self, use_numpy_dtypes):
        return {}

    def infer(self, feed_dict):
        return self.target(chain(), {"x": X}, None)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("backend", [tb.Custom, targets.Compiled])
def test_a_fault_in_3_runs_of_10_is_no_match(backend, seed):
    report = locate(chain(), X, target=backend(three_in_ten(seed)))
    assert report.verdict == "wrong", report
    assert report.culprit is None or report.culprit.name == "T2"
    assert "['t3'] changed by more than rounding between" in text(report)


def test_a_sweep_and_a_ready_made_engine_are_run_again_too():
    assert tb.sweep(chain(), target=targets.Compiled(three_in_ten(0))).verdict == "wrong"
    report = tb.bisect(chain(), X, target=Runner(three_in_ten(0)))
    assert report.verdict == "wrong" and "some were right and some were not" in text(report)


@pytest.mark.parametrize("backend", [tb.Custom, targets.Compiled])
def test_a_match_says_how_many_runs_it_rests_on(backend):
    report = tb.bisect(chain(), X, shapes=[], target=backend(targets.healthy))
    assert (report.verdict, report.builds, json.loads(report.to_json())["runs"]) == ("match", 2, 20)
    assert "Runs: This rests on 20 runs of the model." in text(report)


def test_max_builds_keeps_a_function_from_being_called_again():
    assert "rests on 1 run of" in text(tb.bisect(chain(), X, target=targets.healthy, max_builds=2))


def test_runs_that_differ_by_rounding_are_a_match():
    calls = itertools.count()

    def target(model, inputs, profile):
        factor = np.float32(1 + 2e-7 * (next(calls) % 2))
        return {name: x * factor for name, x in targets.healthy(model, inputs, profile).items()}

    report = tb.bisect(chain(), X, target=targets.Compiled(target))
    assert report.verdict == "match" and "changed" not in text(report)


def test_a_large_harmless_change_in_one_output_hides_none_in_another():
    runs = iter([{"index": 90, "y": 1.0}, {"index": 0, "y": 1.5}])
    first = {"index": np.array(0), "y": np.array(1.0)}
    found = reruns.rerun(
        lambda: {n: np.array(x) for n, x in next(runs).items()}, first, range(3, 4), 0
    )
    assert found.furthest == {"index": 90, "y": 1.5}


def test_a_tolerance_is_held_against_the_worst_run():
    calls = itertools.count()

    def target(model, inputs, profile):
        factor = np.float32(1 if next(calls) == 7 else 1.0002)
        return {name: x * factor for name, x in targets.healthy(model, inputs, profile).items()}

    coarse = targets.Compiled(target, precision="fp16")
    assert tb.bisect(chain(), X, target=coarse, rtol=1e-5).verdict == "rounding"


def test_the_cache_keeps_the_run_that_differed(tmp_path):
    options = {"target": Runner(three_in_ten(0)), "cache": tmp_path}
    assert [tb.bisect(chain(), X, **options).verdict for _ in range(2)] == ["wrong"] * 2


def test_the_furthest_run_is_kept_and_a_slow_model_gets_the_fewest():
    results = ({"y": np.float32([1, x])} for x in (2, 2.001, np.nan, 5, 2))
    found = reruns.rerun(lambda: next(results), {"y": np.float32([1, 2])}, range(3, 7), 60)
    assert found.runs == 6 and np.isnan(found.furthest["y"][1])
    assert reruns.rerun(dict, {}, range(3, 21), 0) == (3, None)


class WrongWhenWarm(targets.Compiled):
    """Each engine changes to a faulty kernel after its first runs."""

    def _build(self, job, enter):
        cold, runs = targets.Compiled(targets.healthy)._build(job, enter), itertools.count()
        warm = super()._build(job, enter)
        return lambda sample, timed: (warm if next(runs) > 4 else cold)(sample, timed)


def test_subgraphs_are_run_as_often_as_the_model_had_to_be():
    report = locate(chain(), X, target=WrongWhenWarm(targets.Planted("T2")))
    assert (report.verdict, report.culprit.name) == ("wrong", "T2"), report
    assert len(report.reproducer.model.graph.node) == 1
