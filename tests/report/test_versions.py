import json

import pytest

import trt_bisect as tb
from tests.models import CASES, SAVED, bisect_case, chain, locate, parse, text
from tests.pythons import program
from tests.targets import Compiled, Planted, healthy, refuse, segfault
from trt_bisect.backends.trt import from_settings
from trt_bisect.cli import main
from trt_bisect.judge.versions import first_change
from trt_bisect.report.record import DEFAULT_SETTINGS

GRID = CASES / "gridsample_5d"


def answers(found):
    return [each.has_fault for each in found.results]


def test_a_real_fault_is_mended_in_a_later_release(tmp_path):
    old, new = (tb.TensorRT(python=program(x)) for x in ("rtx-1.5", "rtx-1.6"))
    found = tb.versions(GRID / "model.onnx", GRID / "inputs.npz", targets=[old, "false", new])
    assert (answers(found), found.first_bad, found.first_good) == ([True, None, False], None, 2)
    assert [x.verdict for x in found.results[:2]] == ["fails", "inconclusive"]
    assert "It is gone in TensorRT-RTX 1.6" in text(found)
    assert "TensorRT-RTX 1.5" in found.results[0].target and "<table" in found._repr_html_()


def test_the_table_goes_into_the_bug_report_of_a_new_folder(tmp_path, capfd):
    old, new = program("rtx-1.5"), program("rtx-1.6")
    report = bisect_case("gridsample_5d", target=tb.TensorRT(python=old), workaround=False)
    folder, out = report.reproducer.save(tmp_path / "r"), tmp_path / "out"
    before = {x.name: x.read_bytes() for x in folder.iterdir()}
    words = ["versions", str(folder), "--python", new, "--python", old, "--json", "-o", str(out)]
    assert main(words) == 1
    data = json.loads(capfd.readouterr().out)
    assert (data["format_version"], data["first_bad"], data["first_good"]) == (1, 1, None)
    assert {x.name: x.read_bytes() for x in folder.iterdir()} == before
    again = tb.Reproducer.load(out).save(tmp_path / "again")
    rows = [x.split() for x in (again / "bug_report.md").read_text().splitlines()]
    assert [(x[1], x[-1]) for x in rows if x[:1] == ["TensorRT-RTX"]] == [
        ("1.6.1.120", "no"),
        ("1.5.0.114", "yes"),
    ]


def test_another_fault_is_not_this_one():
    at = {name: Planted(name) for name in ("T0", "T5")}
    crash = Compiled(Planted("T5", effect=segfault))
    found = tb.versions(chain(6), targets=[healthy, at["T0"], crash, at["T5"], healthy])
    assert answers(found) == [False, None, None, True, False]
    assert (found.first_bad, found.first_good) == (3, 4)


def test_a_failure_is_gone_only_where_its_phase_has_passed(tmp_path):
    refusing = Planted("T1", effect=refuse)
    parse, build, run = (Compiled(refusing, x) for x in ("parse", "build", "run"))
    folder = locate(chain(2), target=build).reproducer.save(tmp_path / "r")
    crash = Compiled(Planted("T1", effect=segfault))
    found = tb.versions(folder, targets=[parse, crash, build, run, Planted("T1")])
    assert answers(found) == [None, None, True, False, False]


def test_json_keeps_every_key_of_version_1():
    old = json.loads((SAVED / "versions-v1.json").read_text())
    new = json.loads(tb.versions(chain(1), targets=[healthy]).to_json())
    assert old.keys() <= new.keys()
    assert old["results"][0].keys() <= new["results"][0].keys()


def test_with_no_fault_there_is_no_change():
    found = tb.versions(chain(1), targets=[healthy, healthy])
    assert (found.first_bad, found.first_good, found.reproducer) == (None, None, None)
    assert text(found).startswith("match: No target showed a fault.")


@pytest.mark.parametrize(
    ("given", "bad", "good"),
    [("ny", 1, None), ("yn", None, 1), ("?y", None, None), ("n?yny", 2, 3), ("yy?", None, None)],
)
def test_first_bad_and_first_good(given, bad, good):
    known = [{"y": True, "n": False}.get(each) for each in given]
    assert (first_change(known, to=True), first_change(known, to=False)) == (bad, good)


def test_a_target_gets_the_saved_settings_that_it_leaves_open():
    saved = {**DEFAULT_SETTINGS, "fp16": True, "optimization_level": 1}
    target = from_settings(saved, tb.TensorRT(python="python3", optimization_level=4))
    assert (target.python, target.fp16, target.optimization_level) == ("python3", True, 4)


def test_bad_input_is_an_error_and_no_row():
    with pytest.raises(tb.BisectError, match="no input named"):
        tb.versions(chain(1), {"y": 1}, targets=[healthy])
    with pytest.raises(tb.BisectError, match="not a list"):
        tb.versions(chain(1), targets=[])


@pytest.mark.parametrize("gpus", [("7.5", "8.6"), ("8.6", "7.5")])
def test_a_type_that_one_gpu_lacks_calls_for_no_other_release_or_bug_report(rtx, gpus):
    model = parse(
        "(float[4] x) => (float[4] y) { h = Cast<to = 16>(x) r = Relu(h) y = Cast<to = 1>(r) }"
    )
    found = tb.versions(model, targets=[tb.TensorRT(compute_capability=each) for each in gpus])
    assert [each.has_fault for each in found.results] == [each == "7.5" for each in gpus]
    assert "Bisect on a target that has the fault" in text(found)
