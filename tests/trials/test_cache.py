"""No call repeats an earlier one's builds, and no change goes unnoticed."""

import os
import signal
import subprocess
import sys
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import ROOT, bisect_case, chain, locate, normal, text
from trt_bisect.backends import identity
from trt_bisect.backends.base import Job
from trt_bisect.trials import cache as cache_module
from trt_bisect.trials.cache import Cache
from trt_bisect.trials.outcome import Failure, Outcome

SCRIPT = """
import logging, os, signal, sys
import trt_bisect as tb
from benchmarks.random_graphs import random_graph
from tests import targets
from tests.search.locate.test_properties import float_nodes

class Killer(logging.Handler):
    left = int(sys.argv[2])
    def emit(self, record):
        self.left -= 1
        if not self.left:
            os.kill(os.getpid(), signal.SIGKILL)

log = logging.getLogger("trt_bisect.search.oracle.oracle")
log.setLevel(logging.INFO)
log.addHandler(Killer())
model, inputs, profile = random_graph(7, dynamic=True, structures=True)
target = targets.Planted(float_nodes(model)[3].name)
steps = {"neutral": True, "workaround": False}  # Then each build has a file of its own.
report = tb.bisect(model, inputs, profile=profile, target=target, cache=sys.argv[1], **steps)
print(report.verdict, report.builds)
"""


def start(folder, killed_after=0, hash_seed=0):
    return subprocess.Popen(
        [sys.executable, "-c", SCRIPT, folder, str(killed_after)],
        cwd=ROOT,
        env=os.environ | {"PYTHONHASHSEED": str(hash_seed)},
        stdout=subprocess.PIPE,
        text=True,
    )


def builds(process):
    verdict, count = process.communicate()[0].split()
    assert verdict == "wrong"
    return int(count)


def test_real_tensorrt_is_cached_by_default_and_by_its_options(rtx, own_cache):
    first, second = (bisect_case("axes_need_folding") for _ in range(2))
    assert (first.builds > 0, second.builds) == (True, 0)
    assert second.reproducer.model == first.reproducer.model
    assert (second.log, second.workaround.description) == (first.log, first.workaround.description)
    assert f"{first.builds} of the builds came from the cache" in text(second)
    assert any(own_cache.iterdir())
    for change in ({"target": tb.TensorRT(workspace=64)}, {"cache": None}):
        assert bisect_case("axes_need_folding", max_builds=1, **change).builds == 1


def test_a_killed_search_goes_on_and_two_can_share_a_folder(tmp_path):
    both = [start(tmp_path / "shared"), start(tmp_path / "shared")]
    most = max(map(builds, both))
    assert builds(start(tmp_path / "shared", hash_seed=1)) == 0
    killed = start(tmp_path / "killed", killed_after=3)
    assert (killed.communicate()[0], killed.returncode) == ("", -signal.SIGKILL)
    done = len(list((tmp_path / "killed").iterdir()))
    assert 3 <= done < most
    assert builds(start(tmp_path / "killed")) + done == len(list((tmp_path / "shared").iterdir()))


def test_a_timed_build_keeps_its_latencies_and_has_its_own_entry(tmp_path):
    cache, job = Cache.open(tmp_path), Job(b"model", [{}], [])
    key = cache.key("target", replace(job, timed=True))
    cache.add(key, Outcome([{"y": np.ones(2)}], latencies=[0.25]))
    assert Cache.open(tmp_path).take(key).latencies == [0.25]
    assert Cache.open(tmp_path).take(cache.key("target", job)) is None


def test_a_function_is_cached_only_in_a_folder_that_was_named(tmp_path, own_cache):
    target = targets.Planted("T1")
    assert (
        locate(chain(), target=target).builds
        == locate(chain(), target=target, cache=tmp_path).builds
    )
    assert list(own_cache.iterdir()) == []
    assert locate(chain(), target=target, cache=tmp_path).builds == 0
    assert locate(chain(), target=targets.Planted("T2"), cache=tmp_path).culprit.name == "T2"


def test_a_function_is_known_by_its_source_file(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "mine.py").write_text("def run(model, inputs, profile): return 1")
    function = __import__("mine").run
    before = identity.of_function(function)
    (tmp_path / "mine.py").write_text("def run(model, inputs, profile): return 2")
    assert identity.of_function(function) not in (before, None)
    assert identity.of_function(max) is None


def test_every_part_of_a_job_is_in_its_key(tmp_path):
    x = normal(2, 2)
    jobs = [
        Job(b"a", [{"x": x}], []),
        Job(b"b", [{"x": x}], []),
        Job(b"a", [{"x": x.T}], []),
        Job(b"a", [{"x": x.reshape(4)}], []),
        Job(b"a", [{"x": x.view(np.int32)}], []),
        Job(b"a", [{"x": x}] * 2, []),
        Job(b"a", [{"x": x}], [{"x": ((1, 2), (2, 2), (3, 2))}]),
        Job(b"a", [{"x": x}], [], {"tf32": False}),
        Job(b"a", [{"x": x}], [], warm=True),
        Job(b"a", [{"x": x}], [], specialised=True),
        Job(b"a", [{"x": x}], [], until="build"),
    ]
    keys = [Cache.open(tmp_path).key(gpu, job) for job in jobs for gpu in "ab"]
    assert len(set(keys)) == len(keys)


def test_a_call_takes_each_build_of_a_job_only_once(tmp_path):
    first, second = Cache.open(tmp_path), Cache.open(tmp_path)
    for log in "ab":
        assert first.take("job") is None
        first.add("job", Outcome(log=log))
    assert [each and each.log for each in map(second.take, ["job"] * 3)] == ["a", "b", None]


def test_outcomes_come_back_whole(tmp_path):
    cache = Cache.open(tmp_path)
    run = {
        "a/b": normal(2, 3, dtype=ml_dtypes.bfloat16),
        "s": np.array(True),
        "e": np.zeros((0, 2)),
    }
    cache._write("0" * 32, Outcome([], Failure("crash", "run", "é", 3), "log", [None], [run]))
    found = cache._read("0" * 32)
    assert (found.results, found.failure, found.log) == ([], Failure("crash", "run", "é", 3), "log")
    for name, array in run.items():
        np.testing.assert_array_equal(found.before_failure[0][name], array, strict=True)


@pytest.mark.parametrize("part", ["values", "facts", "end"])
def test_a_damaged_entry_is_a_miss_and_can_be_written_again(tmp_path, part):
    cache, outcome = Cache.open(tmp_path), Outcome([{"y": normal(99)}], log="the log")
    cache._write("0" * 32, outcome)
    (entry,) = tmp_path.iterdir()
    data = bytearray(entry.read_bytes())
    if part == "end":
        del data[-30:]
    else:  # What is left is still a valid number, or valid JSON.
        data[data.index(normal(99).tobytes() if part == "values" else b"the log")] ^= 1
    entry.write_bytes(data)
    assert cache._read("0" * 32) is None
    cache._write("0" * 32, outcome)
    np.testing.assert_array_equal(cache._read("0" * 32).first["y"], normal(99))


def test_it_is_bounded_and_removes_only_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, "_LARGEST", 50_000)
    (tmp_path / "mine.npz").write_bytes(b"x" * 99_999)
    cache = Cache.open(tmp_path)
    for number in range(40):
        cache._write(f"{number:032}", Outcome([{"y": normal(1000)}]))
        os.utime(tmp_path / f"trial-{number:032}.npz", (number, number))
        assert cache._read(f"{0:032}")  # In use, so it stays.
    assert sum(file.stat().st_size for file in tmp_path.glob("trial-*")) <= 50_000
    assert cache._read(f"{39:032}")
    assert not cache._read(f"{1:032}")
    assert (tmp_path / "mine.npz").exists()


def test_a_folder_that_cannot_be_used(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(tb.BisectError, match=r"Cannot use .* as the cache"):
        tb.bisect(chain(), target=targets.healthy, cache=tmp_path / "file")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert tb.bisect(chain(), target=tb.OnnxRuntime()).verdict == "match"
