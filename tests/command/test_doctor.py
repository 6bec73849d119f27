"""`doctor` tries each feature, and tells what works from what fails or could not be tried."""

import json
from dataclasses import replace

import pytest

import trt_bisect as tb
from tests import targets
from tests.conftest import tensorrt_found
from tests.pythons import upset
from trt_bisect.cli import main
from trt_bisect.command import doctor
from trt_bisect.command.features import FEATURES, try_each
from trt_bisect.trials.runner import Runner


def tried(backend, *names, seconds=60):
    chosen = [replace(x, is_offered=lambda _: True) for x in FEATURES if x.name in names]
    with Runner(backend, seconds) as runner:
        return {x.name: (x.status, x.detail) for x in try_each(runner, chosen)}


def test_with_no_gpu_it_builds_and_says_what_was_not_run(rtx, capfd):
    if tensorrt_found()[1]:
        pytest.skip("needs a machine with no usable GPU")
    assert main(["doctor", "--json"]) == 1
    printed = capfd.readouterr()
    data = json.loads(printed.out)
    statuses = {each["name"]: each["status"] for each in data["features"]}
    assert [name for name, x in statuses.items() if x == "works"] == ["build", "refusals"]
    assert {statuses[x] for x in ("run", "profiles", "contexts=", "plugins")} == {"not run"}
    assert statuses["fp16="] == "lacking" and "fails" not in statuses.values()
    assert len(data["problems"]) == 1 and "Planted" not in printed.out + printed.err


@pytest.mark.gpu
def test_with_a_gpu_every_feature_works_or_is_lacking():
    found = {each.name: each for each in doctor.examine().features}
    assert [each for each in found.values() if each.status == "fails"] == []
    assert found["run"].status == found["profiles"].status == "works"


def test_a_sound_runtime_passes_every_case():
    names = [x.name for x in FEATURES if not x.options and x.name != "refusals"]
    found = {name: status for name, (status, _) in tried(tb.OnnxRuntime(), *names).items()}
    assert found == dict.fromkeys(names, "works") | {"unfused tensors": "not run"}


def test_wrong_values_fail_only_the_feature_that_has_them():
    only_marked = targets.Planted("Relu_b", lambda model, _: "b" in targets.outputs(model))
    assert tried(targets.Compiled(only_marked), "run", "marking", "FP16 models") == {
        "run": ("works", ""),
        "marking": ("fails", "The output 'y' has 64 of 64 values wrong."),
        "FP16 models": ("works", ""),
    }


def test_a_parser_that_takes_the_made_up_op_fails():
    assert tried(targets.Compiled(targets.healthy), "refusals")["refusals"][0] == "fails"


def test_a_hang_does_not_stop_the_others():
    hangs = targets.Compiled(targets.Planted("NonZero_y", effect=targets.hang))
    found = tried(hangs, "data-dependent shapes", "FP16 models", seconds=3)
    assert list(found.values()) == [
        ("fails", "In the build step: no result within 3 s"),
        ("works", ""),
    ]


def test_a_crash_in_another_python_is_a_problem_and_does_not_stop_the_others(rtx, tmp_path):
    problems = []
    found = doctor._features(upset(tmp_path, "count == 1 and ctypes.string_at(0)"), problems)
    assert [each.name for each in found] == [each.name for each in FEATURES]
    assert [each.name for each in found if each.status == "fails"] == ["build"]
    assert "SIGSEGV" in found[0].detail and "features fail here: build." in problems[0]
    assert "build:  " in str(doctor.Checkup({}, {}, problems, found))


def no_runners():
    raise RuntimeError("NonZero_y has no runners that implement it")


@pytest.mark.parametrize(("effect", "status"), [(no_runners, "lacking"), (targets.refuse, "fails")])
def test_only_a_stated_limit_of_the_builder_is_a_lack(effect, status):
    target = targets.Compiled(targets.Planted("NonZero_y", effect=effect))
    assert tried(target, "data-dependent shapes")["data-dependent shapes"][0] == status
