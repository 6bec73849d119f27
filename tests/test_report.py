"""What users read, and what they save."""

import json
from pathlib import Path

import numpy as np
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import chain, normal

SAVED = Path(__file__).parent / "saved"
HOSTILE = "<script>alert(1)</script>\x1b[2J"
PROFILE = {"x": ((1, 8), (2, 8), (4, 8))}


@pytest.fixture(scope="module")
def report():
    model = chain(4, "n, 8")
    model.graph.node[1].name = HOSTILE
    return tb.bisect(
        model, normal(3, 8), profile=PROFILE, target=targets.Planted(HOSTILE, shift=np.nan)
    )


def test_names_stay_text(report):
    assert "<script>" not in report._repr_html_()
    assert "&lt;script&gt;" in report._repr_html_()
    assert "\x1b" not in str(report)


def test_json_is_strict_and_versioned(report):
    data = json.loads(report.to_json(), parse_constant=pytest.fail)
    assert (data["format_version"], data["verdict"]) == (1, "wrong")
    assert data["culprit"] == {"name": HOSTILE, "op_type": "Softplus"}
    assert data["findings"][0]["differences"][0]["worst"]["actual"] == "nan"


def test_json_keeps_every_key_of_version_1(report):
    old, new = json.loads((SAVED / "v1/report.json").read_text()), json.loads(report.to_json())
    assert old.keys() <= new.keys()
    assert old["findings"][0].keys() <= new["findings"][0].keys()
