import importlib
import re
from pathlib import Path

from tests.models import ROOT
from tests.rewrites.harness import CHECKED
from trt_bisect.rewrites import BARRIERS, GUARD, INLINING, REWRITES, Rewrite, ops

EVERY = [*REWRITES, *BARRIERS, GUARD]
NAMES = {each.name for each in EVERY}


def modules(package, folder, pattern):
    return [importlib.import_module(f"{package}.{path.stem}") for path in folder.glob(pattern)]


def test_names_are_unique():
    assert len(NAMES) == len(EVERY)


def test_every_family_is_in_the_library():
    families = modules(ops.__name__, Path(ops.__file__).parent, "[a-z]*.py")
    defined = {x for each in families for x in vars(each).values() if isinstance(x, Rewrite)}
    assert defined == set(EVERY) >= set(INLINING)


def test_every_rewrite_is_checked_against_the_reference():
    modules(__package__, Path(__file__).parent, "test_*.py")
    assert NAMES - CHECKED.keys() == set()


def test_words_fit_in_a_sentence():
    for each in EVERY:
        assert re.fullmatch(r"[a-z]+ [^{}]*\{\}([^{}]*[^{}.])?", each.words), each.name
        assert "'a' and 'b'" in each.words.format("'a' and 'b'")


def test_the_docs_list_every_rewrite_and_no_other():
    page = (ROOT / "docs/reference/rewrites.md").read_text()
    assert sorted(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)) == sorted(NAMES)
