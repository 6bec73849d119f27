"""Code in a script or a notebook has one cache key in every process, until it changes."""

import json
import os
import subprocess
import sys

import pytest

from tests.models import ROOT

CELL = """
import abc, enum, typing
from dataclasses import dataclass
import mine
from trt_bisect.backends.base import Backend

T = typing.TypeVar("T")

def helper(): return 1

class Plain:
    gain = 1
    def __call__(self): return self.gain + 0

@dataclass
class Data:
    size: int = 1
    base: object = helper
    ops: frozenset = frozenset({"Abs", "Cos", "Exp", "Log"})
    def __call__(self): return self.size

class Mode(enum.Enum):
    A, B, C, D = 1, 2, 3, 4
    def is_usual(self): return self in USUAL

USUAL = {Mode.A, Mode.B, Mode.C}
PAIRS = {frozenset("ab"), frozenset("cd"), frozenset("ef"), ("g", frozenset("hi"))}

class Outer(typing.Generic[T]):
    class Inner:
        def value(self): return "inner"
    def __call__(self): return self.Inner().value()

class Abstract(abc.ABC):
    @abc.abstractmethod
    def first(self): ...
    @abc.abstractmethod
    def second(self): ...

class Mine(Backend):
    def _start(self, worker): return "started"
    def _build(self, job, enter): return Abstract

def local():
    class Local:
        def __call__(self): return "local"
    return Local()

mine.HELD = Plain()
TARGETS = {
    "class": Plain(),
    "method": Plain().__call__,
    "dataclass": Data(2),
    "enum": lambda: Mode.A,
    "nested": Outer(),
    "backend": Mine(),
    "local": local(),
    "user of a class": lambda: Plain(),
    "constant set": lambda op: op in {"Add", "Sub", "Mul", "Div"},
    "set of sets": lambda: PAIRS,
    "module": mine.run,
}
"""
KERNEL = """
import json, os, sys
from trt_bisect.backends import identity

def keys(cell):
    exec(compile(cell, f"/ipykernel_{os.getpid()}/cell.py", "exec"), globals())
    found = {name: identity.of_function(each) for name, each in TARGETS.items()}
    assert found == {name: identity.of_function(each) for name, each in TARGETS.items()}
    return found

print(json.dumps(list(map(keys, json.load(sys.stdin)))))
"""
USERS_OF_PLAIN = {"class", "method", "user of a class", "module"}
CHANGES = {
    ("gain = 1", "gain = 2"): USERS_OF_PLAIN,
    ("gain + 0", "gain - 0"): USERS_OF_PLAIN,
    ("Data(2)", "Data(3)"): {"dataclass"},
    ("return 1", "return 2"): {"dataclass"},
    ('"Log"', '"Sin"'): {"dataclass"},
    ("3, 4", "3, 5"): {"enum"},
    ("Mode.C}", "Mode.D}"): {"enum"},
    ('"inner"', '"other"'): {"nested"},
    ('"started"', '"stopped"'): {"backend"},
    ('return "local"', 'return "other"'): {"local"},
    ('"Div"', '"Pow"'): {"constant set"},
    ('"hi"', '"hj"'): {"set of sets"},
}


@pytest.fixture(scope="module")
def keys_in_a_process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("script")
    (folder / "mine.py").write_text("OPS = set('abcdef')\ndef run(): return OPS, HELD")

    def keys(cells, seed):
        path = os.pathsep.join(map(str, [folder, ROOT]))
        environment = os.environ | {"PYTHONHASHSEED": str(seed), "PYTHONPATH": path}
        command, given = [sys.executable, "-c", KERNEL], json.dumps(cells)
        return json.loads(subprocess.check_output(command, input=given, env=environment, text=True))

    return keys


def test_the_same_code_has_the_same_key_in_every_process(keys_in_a_process):
    (first,), (second, run_again) = keys_in_a_process([CELL], 1), keys_in_a_process([CELL] * 2, 2)
    assert all(first.values())
    assert first == second == run_again


def test_a_change_gives_another_key_to_all_that_it_reaches(keys_in_a_process):
    before, *after = keys_in_a_process([CELL, *(CELL.replace(*each) for each in CHANGES)], 1)
    changed = [{name for name in before if keys[name] != before[name]} for keys in after]
    assert dict(zip(CHANGES, changed, strict=True)) == CHANGES
