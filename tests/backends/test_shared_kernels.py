"""Workers pass what they have compiled or timed through one file."""

import gc
from dataclasses import replace

import numpy as np
import pytest

import trt_bisect as tb
from benchmarks.measuring import in_fresh_process
from tests.models import chain, normal
from trt_bisect import cli
from trt_bisect.backends.base import Job
from trt_bisect.portable import shared_kernels
from trt_bisect.portable.engine import Engine
from trt_bisect.portable.shared_kernels import SharedKernels
from trt_bisect.portable.stopwatch import Stopwatch


class Letters(set):
    """Merges as TensorRT's caches do, with a letter for each entry."""

    def deserialize(self, content):
        self.update(content if content.isalpha() else ())
        return content.isalpha()

    def serialize(self):
        return bytes(sorted(self))


def build(worker, path, adds, *, warm=True):
    """Give what the build found in its cache."""
    cache = Letters()
    with worker.using(cache, cache.deserialize, path and str(path), warm=warm):
        found = cache.serialize()
        cache.update(adds)
    return found


@pytest.fixture(autouse=True)
def every_addition_is_worth_it(monkeypatch):
    monkeypatch.setattr(shared_kernels, "_WORTH_ADDING", -1)


def test_a_cold_build_reads_nothing_and_still_adds_to_what_others_have(tmp_path):
    path = tmp_path / "kernels.bin"
    assert build(SharedKernels(), path, b"a") == b""
    assert build(SharedKernels(), path, b"b", warm=False) == b""
    assert build(SharedKernels(), path, b"") == b"ab"
    assert list(tmp_path.iterdir()) == [path]


def test_a_damaged_file_is_replaced(tmp_path):
    (path := tmp_path / "kernels.bin").write_bytes(b"?" * 99)
    assert build(SharedKernels(), path, b"a") == b""
    assert path.read_bytes() == b"a"


def test_with_no_file_a_worker_keeps_its_own_and_with_no_folder_it_goes_on(tmp_path):
    worker = SharedKernels()
    assert [build(worker, None, each) for each in (b"a", b"b", b"")] == [b"", b"a", b"ab"]
    assert build(worker, tmp_path / "gone" / "kernels.bin", b"a") == b""


def test_a_timing_cache_that_is_not_there_is_named(rtx, tmp_path):
    with pytest.raises(tb.BisectError, match=r"Cannot read the timing cache .*none\.cache"):
        tb.bisect(chain(1), target=tb.TensorRT(timing_cache=tmp_path / "none.cache"))


def test_the_verbose_flag_does_not_defeat_the_cache(rtx, tmp_path):
    builds = [
        tb.bisect(chain(1), target=tb.TensorRT(verbose=each), cache=tmp_path).builds
        for each in (False, True)
    ]
    assert builds[0] and not builds[1]


@pytest.mark.parametrize(
    "option", [{"specialize": "none"}, {"timing_cache": True}, {"timing_cache": ""}]
)
def test_bad_values_are_named(option):
    with pytest.raises(tb.BisectError, match=f"{next(iter(option))} is"):
        tb.TensorRT(**option)


@pytest.mark.parametrize("exists", [True, False])
def test_trtexecs_flag_may_name_a_file_that_it_has_yet_to_write(rtx, tmp_path, capsys, exists):
    (model := tmp_path / "m.onnx").write_bytes(chain(1).SerializeToString())
    if exists:
        (tmp_path / "t.cache").write_bytes(b"")
    assert cli.main([str(model), f"--timingCacheFile={tmp_path / 't.cache'}"]) in (0, 3)
    assert ("timing_cache=" in capsys.readouterr().out) == exists


@pytest.fixture
def target(tensorrt):
    """cuDNN is often absent, and TensorRT 8 asks for it by default."""
    return tb.TensorRT(tactic_sources=["-CUDNN"] if tensorrt.startswith("TensorRT 8") else None)


@pytest.mark.gpu
def test_a_later_call_finds_the_kernels_of_an_earlier_one(target, tmp_path):
    model = chain(4)
    first = tb.bisect(model, normal(2, 8), target=target, cache=tmp_path)
    (shared,) = tmp_path.glob("kernels-*")
    second = tb.bisect(model, np.abs(normal(2, 8)), target=target, cache=tmp_path)
    assert (first.verdict, second.verdict) == ("match", "match") and second.builds
    assert list(tmp_path.glob("kernels-*")) == [shared] and shared.stat().st_size


@pytest.mark.gpu
def test_the_users_timing_cache_is_read_and_never_written(tensorrt, target, tmp_path):
    if tensorrt.startswith("TensorRT-RTX"):
        pytest.skip("TensorRT-RTX times no kernels")
    tb.bisect(chain(2), target=target, cache=tmp_path)
    (shared,) = tmp_path.glob("kernels-*")
    (users := tmp_path / "users.cache").write_bytes(before := shared.read_bytes())
    target = replace(target, timing_cache=users)
    assert tb.bisect(chain(5), target=target).verdict == "match"
    assert users.read_bytes() == before
    users.write_bytes(b"not a timing cache" * 99)
    with pytest.raises(tb.BisectError, match="timing cache is damaged"):
        tb.bisect(chain(5), target=target)


@pytest.mark.gpu
def test_an_engine_ends_with_its_job_and_waits_for_no_collection(target):
    """One that stayed would hold GPU memory, which also hides a stray access in the next."""
    model = chain(2).SerializeToString()
    assert in_fresh_process(engines_left, target, model) == 0


def engines_left(target, model):
    gc.disable()
    target._start(0)
    sample = {"x": normal(2, 8)}
    target._build(Job(model, [sample], []), lambda _: None)(sample, Stopwatch(False))
    return sum(isinstance(each, Engine) for each in gc.get_objects())
