"""A function runs with the state that its caller gave the user's modules."""

import importlib
import sys
import threading
from functools import partial

import pytest

import trt_bisect as tb
from tests import targets
from tests.models import chain, locate, normal
from trt_bisect.backends import identity
from trt_bisect.trials.runner import Runner

SETTINGS = """
GAIN = 1.0
TABLE = {"gain": 1.0}

class Base:
    gain = 1.0

def gain():
    return GAIN
"""
RUNTIME = """
import argparse, enum, functools, logging, threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
import numpy as np
import onnxruntime
from tests import targets
from tests.models import parse
from . import settings
from .settings import TABLE, Base, gain as imported_gain

def session(gain):
    model = parse("() => (float y) { y = Identity(w) }", w=np.float32(gain))
    return onnxruntime.InferenceSession(model.SerializeToString())

class Mode(enum.Enum):
    ONE, TWO = 1, 2

@dataclass
class Guarded:
    gain: float = 1.0
    lock: object = field(default_factory=threading.Lock)

GAIN, MODE, UNSET = 1.0, Mode.ONE, object()
LOG, LOCK, POOL = logging.getLogger("mine"), threading.Lock(), ThreadPoolExecutor(1)
GUARDED, MIXED = Guarded(), {"lock": LOCK, "less": 0.0}
SESSION, OPTIONS, LAZY, GIVEN, SESSIONS = session(1), onnxruntime.SessionOptions(), None, None, {}
UNREAD, LOCAL, ARGS = None, threading.local(), argparse.Namespace(gain=1.0, lock=LOCK)

def give(gain):
    return {"t0": np.float32(gain)}

def locked(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        with LOCK:
            return function(*arguments)
    return wrapper

def helper(unset=UNSET):
    return GAIN if unset is UNSET else 0.0

def plain(*_): return give(GAIN)
def by_helper(*_): return give(helper())
def by_module(*_): return give(settings.GAIN)
def by_other_helper(*_): return give(imported_gain())
def by_name(*_): return give(getattr(settings, "gain".upper()))
def by_table(*_): return give(TABLE["gain"])
def by_default(m, x, p, table=TABLE): return give(table["gain"])
def by_local(*_): return give(getattr(LOCAL, "gain", 1.0))
def by_args(*_): return give(ARGS.gain)
def by_enum(*_): return give(MODE.value)
def by_guarded(*_): return give(GUARDED.gain)
def by_mixed(*_): return give(MIXED.get("gain", 1.0) if "less" in MIXED else 2.0)
def by_session(*_): return give(SESSION.run(None, {})[0])
def by_options(*_): return give(OPTIONS.intra_op_num_threads or 1)
def by_given(*_): return give(GIVEN.run(None, {})[0] if GIVEN else 1)

def by_import(*_):
    from . import settings as late
    return give(late.GAIN)

@locked
def decorated(*_):
    LOG.debug("called")
    return give(POOL.submit(lambda: GAIN).result())

def lazy(*_):
    global LAZY
    LAZY = LAZY or session(1)
    return give(LAZY.run(None, {})[0] * GAIN)

def caching(model, *_):
    key = str(model)
    SESSIONS[key] = SESSIONS.get(key) or session(1)
    return give(SESSIONS[key].run(None, {})[0] * GAIN)

class Target(Base):
    @property
    def scale(self): return self.gain * GAIN
    def __call__(self, *_): return give(self.scale)
    def method(self, *_): return self()
    @classmethod
    def of_class(cls, *_): return give(cls.gain)

def scaled(model, inputs, profile):
    return {n: x * np.float32(GAIN) for n, x in targets.healthy(model, inputs, profile).items()}

def hook(builder, network, config): print("the hook has", GAIN, PLUGIN_HAD, flush=True)

def plugin():
    global PLUGIN_HAD
    PLUGIN_HAD = settings.GAIN
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    (package := tmp_path / "my_package").mkdir()
    for name, source in (("__init__", ""), ("settings", SETTINGS), ("runtime", RUNTIME)):
        (package / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("my_package.runtime")
    yield module
    module.POOL.shutdown()
    for name in [each for each in sys.modules if each.startswith("my_package")]:
        del sys.modules[name]


def in_worker(function):
    with Runner(tb.Custom(function)) as runner:
        outcome = runner.run(chain(1), [{"x": normal(2, 8)}])
    assert outcome.failure is None, outcome.log
    return outcome.first["t0"]


@pytest.mark.parametrize(
    ("function", "change"),
    [
        ("plain", "GAIN = 2.0"),
        ("by_helper", "GAIN = 2.0"),
        ("by_helper", "helper = lambda: 2.0"),
        ("by_module", "settings.GAIN = 2.0"),
        ("by_other_helper", "settings.GAIN = 2.0"),
        ("by_name", "settings.GAIN = 2.0"),
        ("by_import", "settings.GAIN = 2.0"),
        ("by_table", "TABLE['gain'] = 2.0"),
        ("by_default", "TABLE['gain'] = 2.0"),
        ("by_local", "LOCAL.gain = 2.0"),
        ("by_args", "ARGS.gain = 2.0"),
        ("by_enum", "MODE = Mode.TWO"),
        ("by_guarded", "GUARDED.gain = 2.0"),
        ("by_mixed", "MIXED['gain'] = 2.0"),
        ("by_mixed", "del MIXED['less']"),
        ("decorated", "GAIN = 2.0"),
        ("lazy", "GAIN = 2.0"),
        ("caching", "GAIN = 2.0"),
        ("Target()", "Base.gain = 2.0"),
        ("Target()", "Target.gain = 2.0"),
        ("Target().method", "GAIN = 2.0"),
        ("Target.of_class", "Base.gain = 2.0"),
        ("functools.partial(plain, 0)", "GAIN = 2.0"),
    ],
)
def test_the_worker_gives_what_the_caller_gets(mine, function, change):
    target = eval(function, vars(mine))
    assert target(None, None, None)["t0"] == 1  # This fills its caches, and starts its pool.
    before = identity.of_function(target)
    mine.UNREAD = threading.Lock()
    assert identity.of_function(target) == before
    exec(change, vars(mine))
    assert in_worker(target) == target(None, None, None)["t0"] == 2
    assert identity.of_function(target) not in (before, None)


def test_a_function_of_the_script_reaches_the_modules_too(mine):
    mine.settings.GAIN, helper = 2.0, mine.by_module
    assert in_worker(lambda *_: helper()) == 2


def test_what_each_import_makes_is_kept(mine):
    assert in_worker(mine.by_session) == in_worker(mine.by_options) == 1


@pytest.mark.parametrize(
    ("function", "name", "change"),
    [
        ("by_session", "SESSION", "SESSION = session(2)"),
        ("by_given", "GIVEN", "GIVEN = session(2)"),
        ("lazy", "LAZY", "LAZY = session(2)"),
        ("by_options", "OPTIONS", "OPTIONS.intra_op_num_threads = 2"),
        ("by_helper", "helper", "helper = lambda: LOCK and 2.0"),
    ],
)
def test_what_cannot_be_sent_is_named(mine, function, name, change):
    exec(change, vars(mine))
    with pytest.raises(tb.BisectError, match=rf"my_package\.runtime\.{name} is not what importing"):
        in_worker(getattr(mine, function))


def test_neither_side_is_a_match_and_the_cache_follows(mine, tmp_path):
    run = partial(locate, chain(1), cache=tmp_path / "cache")
    assert run(target=mine.scaled).verdict == "match"
    assert run(target=mine.scaled).builds == 0
    mine.GAIN = 2.0
    assert run(target=mine.scaled).verdict == "wrong"
    assert run(target=targets.healthy, reference=mine.scaled).verdict != "match"


def test_a_hook_and_a_plugin_get_it_too(rtx, mine):
    mine.GAIN, mine.settings.GAIN = 2.0, 3.0
    target = tb.TensorRT(configure=mine.hook, plugins=[mine.plugin])
    assert "the hook has 2.0 3.0" in tb.bisect(chain(1), target=target).log
