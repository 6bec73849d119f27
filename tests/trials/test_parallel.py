"""More workers, or an executor, change how soon the answer comes and nothing else."""

import json
import multiprocessing
import os
import re
import signal
import time
import uuid
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import psutil
import pytest

import trt_bisect as tb
from benchmarks.attention import attention_model
from benchmarks.depth import depth
from benchmarks.scaling import residual_model
from tests import targets
from tests.fusing import Fusing
from tests.models import bisect_case, chain, locate, node_names, normal, parse
from tests.targets import Planted
from trt_bisect import machine
from trt_bisect.backends.base import Capabilities
from trt_bisect.graph import Graph
from trt_bisect.judge.error_bound.bound import ErrorBound
from trt_bisect.judge.reference import Reference
from trt_bisect.portable.cuda import devices_among
from trt_bisect.search.subgraph import Cutter
from trt_bisect.trials.counts import Counts
from trt_bisect.trials.runner import Runner
from trt_bisect.trials.workers import Workers

GB = 2**30


@dataclass
class Crowded:
    """Calls `effect` whenever another worker is in here too. The first call waits for that."""

    folder: Path
    base: object
    effect: object = None
    patience: float = 5

    def __call__(self, model, inputs, profile):
        is_first = not any(self.folder.iterdir())
        deadline = time.monotonic() + (self.patience if is_first else 0.1)
        (self.folder / "called").touch()
        (mine := self.folder / f"{os.getpid()}.busy").touch()
        try:
            while time.monotonic() < deadline:
                time.sleep(0.01)
                if any(
                    x != mine and psutil.pid_exists(int(x.stem)) for x in self.folder.glob("*.busy")
                ):
                    (self.folder / "met").touch()
                    if self.effect:
                        self.effect()
                    break
            return self.base(model, inputs, profile)
        finally:
            mine.unlink()


def answer(report):
    """Give the report without its counts and timings. A slow machine makes fewer runs."""
    data = json.loads(re.sub(r"A run takes [\d.]+ times|rests on \d+ runs", "", report.to_json()))
    del data["builds"], data["runs"]
    (data["workaround"] or {}).pop("slowdown", None)
    return data


def out_of_memory():
    raise MemoryError("out of memory")


def bisect_with_each(counts, model, *inputs, **options):
    """Check that the reports and what they save are the same, and give them."""
    first, *others = reports = [tb.bisect(model, *inputs, workers=n, **options) for n in counts]
    for other in others:
        assert answer(other) == answer(first)
        for ours, theirs in zip(other.findings, first.findings, strict=True):
            assert ours.reproducer.model == theirs.reproducer.model
            np.testing.assert_equal(ours.reproducer.inputs, theirs.reproducer.inputs)
        assert other._counts.gains == first._counts.gains
    return reports


@pytest.mark.parametrize(
    ("target", "culprits"),
    [
        (targets.fused("mul21", "add21"), ["add21"]),
        (Planted("tanh9", base=Planted("add30")), ["tanh9", "add30"]),
        (targets.fused("tanh5", "mul5", effect=targets.refuse), ["mul5"]),
        (targets.downstream("tanh1", "add5"), ["add5"]),
        (targets.tf32, []),
    ],
    ids=["hidden", "two", "failure", "far apart", "healthy"],
)
def test_the_report_is_the_same_with_1_3_and_8_workers(target, culprits):
    one, *_, eight = bisect_with_each((1, 3, 8), residual_model(160), target=target)
    assert [each.culprit.name for each in one.findings] == culprits
    assert all(each.is_minimal for each in one.findings)
    assert eight.builds > one.builds or not culprits  # So the others did build on a guess.


def test_of_a_fault_in_each_block_the_same_place_is_the_culprit_with_any_workers():
    model, inputs = attention_model(4, 8, 16, 2, np.float32)

    def plant(model, profile):
        for block in (1, 2, 3):
            targets.fused(f"b{block}/gate", f"b{block}/gated").plant(model, profile)

    one, *_ = bisect_with_each((1, 3, 8), model, inputs, target=Fusing(plant))
    assert (one.culprit.name, len(one.causes[0].nodes)) == ("b1/gated", 3)


@pytest.mark.parametrize("first", [1, 5, 9])
def test_at_most_ten_builds_wait_for_each_other(first):
    assert depth(workers=8, first=first) <= 10


def test_a_fault_is_confirmed_while_the_marked_model_still_builds(tmp_path, monkeypatch):
    confirmed, tally = tmp_path / "confirmed", tmp_path / "marked"

    def slow_when_marked(model, profile):
        if len(model.graph.output) > 64:
            deadline = time.monotonic() + 60
            while not confirmed.exists() and time.monotonic() < deadline:
                time.sleep(0.05)
            with tally.open("a") as file:
                print(confirmed.exists(), file=file)
        targets.fused("mul12", "add12").plant(model, profile)

    monkeypatch.setattr(Counts, "confirm", lambda *_: confirmed.touch())
    report = locate(residual_model(80), target=Fusing(slow_when_marked), workers=4)
    assert [each.culprit.name for each in report.findings] == ["add12"]
    assert tally.read_text().split() == ["True"]


def test_a_node_that_no_output_needs_is_not_blamed():
    model = residual_model(80)
    model.graph.output[0].name = "add14"
    target = Planted("add17", shift=50, base=targets.fused("mul3", "add3"))
    report = locate(model, target=target, workers=4)
    assert [each.culprit.name for each in report.findings] == ["add3"]


def test_nodes_built_stay_few_and_a_second_call_builds_nothing(tmp_path):
    options = {"target": targets.fused("mul66", "add66"), "workers": 4, "cache": tmp_path}
    report = tb.bisect(residual_model(400), **options)
    assert report.culprit.name == "add66"
    assert sum(report._counts.sizes) <= 9 * 400  # One whole build is for the slowdown.
    assert tb.bisect(residual_model(400), **options).builds == 0


@pytest.mark.parametrize(
    ("options", "meets"),
    [({}, False), ({"workers": 3}, True), ({"workers": 3, "max_builds": 99}, False)],
)
def test_a_function_runs_twice_at_once_only_if_asked(tmp_path, options, meets):
    target = Crowded(tmp_path, targets.fused("T1", "T2"), patience=10 if meets else 1)
    assert locate(chain(), target=target, **options).culprit.name == "T2"
    assert (tmp_path / "met").exists() == meets


@pytest.mark.parametrize("effect", [out_of_memory, targets.hang])
def test_what_only_company_causes_is_no_fault(tmp_path, effect):
    target = Crowded(tmp_path, targets.fused("T3", "T4"), effect)
    report = locate(chain(8), target=target, workers=3, timeout=6)
    assert (tmp_path / "met").exists()
    assert (report.verdict, node_names(report)) == ("wrong", ["T3", "T4"])


def test_a_fault_that_needs_an_earlier_build_is_not_called_steady():
    class Tired:
        has_built = False

        def __call__(self, model, inputs, profile):
            if self.has_built and targets.find(model, "T1"):
                targets.corrupt(model, "T1")
            self.has_built = True
            return targets.healthy(model, inputs, profile)

    (finding,) = answer(locate(chain(), target=Tired(), workers=1, shapes=[]))["findings"]
    assert 0 < finding["repeats"]["failed"] < finding["repeats"]["total"]
    for each in answer(locate(chain(), target=Tired(), workers=3, shapes=[]))["findings"]:
        assert each["repeats"]["failed"] < each["repeats"]["total"]


def test_a_failure_is_kept_when_time_runs_out_on_the_reference():
    def slow(model, inputs, profile):
        targets.hang()

    target = Planted("T1", effect=targets.refuse)
    report = tb.bisect(chain(), target=target, reference=slow, workers=2, max_seconds=5)
    assert (report.verdict, report.stage) == ("fails", "run")


def test_the_allowance_does_not_depend_on_the_number_of_workers():
    model = parse(
        "(float[2, 512] x) => (float[2, 1024] y) { s = MatMul(x, w) y = Tanh(s) }",
        w=normal(512, 1024) / 22,
    )
    allowances = []
    for count in (1, 2):
        with Runner(tb.OnnxRuntime(), workers=Workers(count)) as runner:
            allowances.append(
                ErrorBound(Reference(runner), model, {"x": normal(2, 512)}, "tf32").allowance("y")
            )
    np.testing.assert_array_equal(*allowances)


@pytest.mark.real_workers
def test_no_worker_outlives_the_call():
    before = set(psutil.Process().children(recursive=True))
    report = locate(chain(30), target=Planted("T7", effect=targets.segfault), workers=3)
    assert (report.stage, report.culprit.name) == ("crash", "T7")
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.real_workers
def test_real_tensorrt_on_several_workers(rtx):
    report = bisect_case("if_transpose_resize", workers=3, shrink_nodes=False, workaround=False)
    assert (report.stage, report.culprit.name) == ("build", "resize")


@pytest.mark.parametrize(
    ("backend", "weights", "count"),
    [
        (Capabilities("", most_workers=12), 0, 12),
        (Capabilities("", most_workers=12), GB, 4),
        (Capabilities("", most_workers=12, free_device_bytes=3 * GB), 0, 3),
        (Capabilities("", most_workers=12, free_device_bytes=0), 0, 1),
        (Capabilities("", most_workers=12), 3 * GB, 1),
        (Capabilities("", most_workers=12), 2.4 * GB, 2),
    ],
)
def test_the_number_of_workers_follows_memory(backend, weights, count, monkeypatch):
    monkeypatch.setattr(machine, "memory", lambda: 64 * GB)
    assert Workers().choose(backend, weights) == count


def test_only_gpus_of_one_kind_share_a_search():
    names = ["A10", "T4", "A10"]
    assert devices_among(names, "all") == devices_among(names, [0, 2]) == [0, 2]
    with pytest.raises(tb.BisectError, match="several kinds"):
        devices_among(names, [0, 1])


@pytest.mark.parametrize(
    "options", [{"workers": 0}, {"workers": 1.5}, {"executor": "dask"}, {"max_marked_bytes": -1}]
)
def test_bad_options(options):
    with pytest.raises(tb.BisectError, match=next(iter(options))):
        tb.bisect(chain(), target=targets.healthy, **options)


def test_a_process_pool_as_the_executor():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        report = locate(chain(), target=targets.fused("T1", "T2"), executor=pool)
    assert node_names(report) == ["T1", "T2"]


@pytest.mark.real_workers
def test_an_executor_gives_fresh_processes_and_ends_a_hung_one():
    def pid(model, inputs, profile):
        if inputs["x"].any():
            targets.hang()
        return {"t0": np.array(os.getpid())}

    with ThreadPoolExecutor(1) as pool:
        with Runner(tb.Custom(pid), workers=Workers(3, pool)) as runner:

            def run(**options):
                outcome = runner.run(chain(1), [{"x": np.zeros((2, 8), np.float32)}], **options)
                return int(outcome.first["t0"])

            runner.warm_up()
            first, second, fresh = run(), run(), run(fresh=True)
            runner.renew()
            assert first == second
            assert len({first, fresh, run()}) == 3
        report = tb.bisect(chain(1), target=pid, executor=pool, max_seconds=3)
    assert report.verdict == "inconclusive"  # Getting here means that the pool could shut down.


def test_a_closed_executor_is_an_error():
    with ThreadPoolExecutor(1) as pool:
        pass
    with pytest.raises(tb.BisectError, match="The executor failed 3 times"):
        tb.bisect(chain(), target=targets.healthy, executor=pool)


@dataclass
class LosesAMachine:
    """Kills the Dask worker that relays its third build."""

    folder: Path
    base: object

    def __call__(self, model, inputs, profile):
        (self.folder / uuid.uuid4().hex).touch()
        if len(list(self.folder.iterdir())) >= 3 and not (self.folder / "lost").exists():
            (self.folder / "lost").touch()
            os.kill(os.getppid(), signal.SIGKILL)
            targets.hang()
        return self.base(model, inputs, profile)


def test_a_dask_cluster_that_loses_a_worker(tmp_path):
    from distributed import Client, LocalCluster

    (calls := tmp_path / "calls").mkdir()
    layout = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    with (
        LocalCluster(**layout, dashboard_address=None, local_directory=tmp_path) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        wrong = locate(chain(), target=LosesAMachine(calls, Planted("T2")), executor=client)
        crash = locate(chain(), target=Planted("T1", effect=targets.segfault), executor=client)
    assert (calls / "lost").exists()
    assert (wrong.verdict, wrong.culprit.name) == ("wrong", "T2")
    assert "4 of 4 builds" in str(wrong)
    assert (crash.stage, crash.culprit.name) == ("crash", "T1")


@dataclass(frozen=True)
class HasRoomForOne(targets.Compiled):
    def _first_workers(self):
        return 2

    def _start(self, worker):
        if worker:
            raise tb.BisectError("The device is busy.")
        time.sleep(0.5)
        return super()._start(worker)


def test_a_second_worker_that_fails_before_the_first_has_started_is_done_without():
    assert tb.bisect(chain(2), target=HasRoomForOne(targets.healthy)).verdict == "match"


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_marked_model_is_the_same_before_the_reference_has_run(dtype):
    model, inputs = attention_model(2, 8, 16, 2, dtype)
    with Runner(tb.OnnxRuntime()) as runner:
        cutter = Cutter(Graph(model), inputs, [], Reference(runner))
        guess = cutter.with_zeros()
        marked = replace(cutter.whole, marks=tuple(guess.markable(cutter.whole.nodes)))
        early = guess.test_case(marked).model
        assert runner.builds == 0
        assert list(marked.marks) == cutter.markable(cutter.whole.nodes)
        assert early == cutter.test_case(marked).model


def test_a_small_model_gets_few_workers(monkeypatch):
    monkeypatch.setattr(machine, "memory", lambda: 2**40)
    can = Capabilities("", most_workers=12)
    assert [Workers().choose(can, 0, nodes) for nodes in (10, 100)] == [8, 12]
    assert Workers(9).choose(can, 0, 10) == 9
