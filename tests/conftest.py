import functools
import importlib.util
import json
import sys

import pytest

import trt_bisect as tb
from tests.models import chain
from trt_bisect import probing
from trt_bisect.trials import process

LAUNCH = process._launch
# Elsewhere, tests/project/test_wine.py runs these.
collect_ignore = [] if sys.platform == "win32" else ["windows"]


@functools.cache
def tensorrt_found():
    """The installed TensorRT's description, and whether it can run engines here."""
    if not any(map(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx"))):
        return "TensorRT is not installed", False
    try:
        report = tb.bisect(chain(1), cache=None, max_builds=1)
    except tb.BisectError as error:
        return str(error), False
    return json.loads(report.to_json())["target"], report.verdict != "unchecked"


@pytest.fixture(scope="session", autouse=True)
def forked_workers():
    with pytest.MonkeyPatch.context() as patch:
        if sys.platform == "linux":
            from tests.forked import Forked

            patch.setattr(process, "_launch", Forked)
        yield
    probing.release()  # Or multiprocessing would wait for a probe's forked workers at exit.


@pytest.fixture(autouse=True)
def real_workers(request, monkeypatch):
    if any(map(request.node.get_closest_marker, ("real_workers", "gpu"))):
        monkeypatch.setattr(process, "_launch", LAUNCH)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not tensorrt_found()[1]:
        pytest.skip(f"needs a GPU on which TensorRT runs engines: {tensorrt_found()[0]}")


@pytest.fixture
def tensorrt():
    """The description of the installed TensorRT, such as "TensorRT-RTX 1.4.0.76 (...)"."""
    return tensorrt_found()[0]


@pytest.fixture
def rtx(tensorrt):
    if not tensorrt.startswith("TensorRT-RTX"):
        pytest.skip(f"needs TensorRT-RTX: {tensorrt}")
    return tensorrt


@pytest.fixture(autouse=True)
def no_step_stops_early(caplog):
    """The later steps turn their own errors into notes, which would hide a bug from the tests."""
    yield
    records = caplog.get_records("call")
    assert not [each.exc_info for each in records if each.exc_info and "trt_bisect" in each.name]


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder / "trt_bisect"
