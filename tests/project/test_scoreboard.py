"""The scoreboard's measuring and judging, on planted faults."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

from benchmarks.measuring import Cost, Measurement, measure
from benchmarks.scoreboard import COLUMNS, Aim, Row, cells
from tests import targets
from tests.models import ROOT, chain, normal
from trt_bisect.errors import RuntimeFailure

FOUND = Measurement(
    "wrong",
    "T1",
    "Mark 't0' as an output",
    {"reproducer": Cost(3.0, 5, 9), "remedy": Cost(6.0, 8, 20), "whole call": Cost(9.0, 12, 30)},
    (chain(2), {}, None),
    None,
    floor=2.0,
    peak_bytes=3 * 10**9,
    peak_bytes_in_all=7 * 10**9,
)


def refuse():
    raise RuntimeFailure("No kernel for this.")


def test_a_line_has_seconds_floors_and_builds():
    line = cells(Row("chain", "wrong", (Aim("remedy", 3, "floors"),)), FOUND)
    assert len(line) == len(COLUMNS) - 1
    assert line == (
        *("wrong at `T1`", "2.0", "3.0 / 1.5 / 5", "6.0 / 3.0 / 8", "9.0 / 4.5 / 12"),
        *("3.0 / 7.0", 2, "Mark 't0' as an output", "remedy in 3 floors", "yes"),
    )


@pytest.mark.parametrize(
    ("aim", "found", "met"),
    [
        (Aim("whole call", 9, "s"), FOUND, "yes"),
        (Aim("whole call", 4, "floors"), FOUND, "no: whole call"),
        (Aim("whole call", 3, "GB"), FOUND, "yes"),
        (Aim("whole call", 2, "GB"), FOUND, "no: memory"),
        (Aim("remedy", 7, "builds"), FOUND, "no: remedy"),
        (Aim("culprit", 100, "s"), FOUND, "no: culprit"),
        (Aim("remedy", 100, "floors"), replace(FOUND, floor=None), "no: remedy"),
        (Aim("whole call", 100, "s"), replace(FOUND, verdict="match"), "no: not wrong"),
    ],
)
def test_an_aim_needs_its_point_and_the_true_verdict(aim, found, met):
    assert cells(Row("chain", "wrong", (aim,)), found)[-1] == met


def test_a_model_that_does_not_build_has_the_floor_of_the_mended_one(tmp_path):
    onnx.save(chain(3), tmp_path / "model.onnx")
    np.savez(tmp_path / "inputs.npz", x=normal(2, 8))
    target = targets.Compiled(targets.Planted("T1", is_fused, refuse))
    found = measure(tmp_path, target, tmp_path / "log", workers=1, shrink_tensors=False)
    assert (found.verdict, found.is_floor_of_mended) == ("fails", True)
    assert 0 < found.floor < found.costs["whole call"].seconds
    assert found.costs["reproducer"] < found.costs["whole call"]
    assert found.remedy.split()[0] in (tmp_path / "log").read_text()


def is_fused(model, _):
    return targets.is_fused(model, "T0", "T1")


def test_it_needs_no_pytorch_for_models_that_are_there(tmp_path):
    (tmp_path / "t5_fp32").mkdir()
    (tmp_path / "t5_fp32" / "model.onnx").touch()
    script = (
        "import sys; sys.modules['torch'] = None; from benchmarks.scoreboard import main; main()"
    )
    command = [sys.executable, "-c", script, tmp_path, "--export-only", "generated_487"]
    assert subprocess.run([*command, "t5"], cwd=ROOT).returncode == 0
    lacking = subprocess.run([*command, "coat"], cwd=ROOT, capture_output=True, text=True)
    assert lacking.returncode == 1
    assert "coat could not be exported" in lacking.stderr
