"""Large inputs are made without wide copies, or refused with the cause and the remedy."""

import tracemalloc

import numpy as np
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import chain, parse
from trt_bisect import machine
from trt_bisect.graph import Graph
from trt_bisect.loading import generate

GIB = 2**30


def test_seeded_values_are_those_of_one_draw_and_need_no_wide_copy():
    size = 8 * 2**20 + 3
    graph = Graph(parse(f"(float16[{size}] x) => (float16[{size}] y) {{ y = Neg(x) }}"))
    tracemalloc.start()
    x = generate.generate(graph, {})["x"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * x.nbytes  # In FP64 they would take four times that.
    np.testing.assert_array_equal(x, np.random.default_rng(0).standard_normal(size).astype("f2"))


def test_a_limit_on_the_address_space_counts(monkeypatch):
    resource = pytest.importorskip("resource")
    real = resource.getrlimit
    monkeypatch.setattr(
        resource, "getrlimit", lambda kind: (GIB, GIB) if kind == resource.RLIMIT_AS else real(kind)
    )
    with pytest.raises(tb.BisectError, match=r"needs 1.5 GiB.* may use 1.0 GiB. Use a smaller"):
        tb.bisect(chain(1, "16384, 12288"), target=targets.healthy)


@pytest.mark.parametrize(
    ("groups", "file"),
    [
        ("0::/", "memory.max"),
        ("0::/jobs/one", "jobs/memory.max"),
        ("4:cpu,memory:/jobs/one\n0::/", "memory/jobs/one/memory.limit_in_bytes"),
    ],
)
def test_a_limit_on_any_group_above_the_process_counts(monkeypatch, tmp_path, groups, file):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text(f"{GIB}\n")
    (tmp_path / "own").write_text(groups)
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "_installed_memory", machine._installed_memory.__wrapped__)
    assert machine.memory() == GIB


def exhausted(*_):
    raise MemoryError("Unable to allocate 3 GiB")


def test_running_out_while_drawing_names_the_remedy(monkeypatch):
    monkeypatch.setattr(generate, "_drawn", exhausted)
    with pytest.raises(tb.BisectError, match=r"out of memory \(Unable to .* Use smaller shapes"):
        tb.bisect(chain(1), target=targets.healthy)


def test_running_out_before_any_result_names_the_remedy(monkeypatch):
    monkeypatch.setattr("trt_bisect.pipeline.checked", exhausted)
    with pytest.raises(tb.BisectError, match="ran out of memory"):
        tb.bisect(chain(1), target=targets.healthy)


def test_a_search_that_runs_out_keeps_what_it_has_found(monkeypatch):
    monkeypatch.setattr("trt_bisect.pipeline.measure_accuracy", exhausted)
    report = tb.bisect(chain(3), target=targets.Planted("T1"))
    assert (report.verdict, report.culprit.name, report.is_complete) == ("wrong", "T1", False)
    assert any("The search ran out of memory" in line for line in str(report).splitlines())
