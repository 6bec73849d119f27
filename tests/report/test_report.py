"""What users read, and what they save."""

import json

import numpy as np
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import SAVED, chain, locate, normal, parse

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


@pytest.fixture(scope="module")
def shifted():
    return locate(chain(4), normal(2, 8), target=targets.Planted("T1"), cache=None)


def test_the_layer_table_tells_own_from_inherited_error(shifted):
    table = shifted.to_pandas().set_index("node")
    assert list(table.index) == ["T0", "T1", "T2", "T3"]
    assert list(table.is_culprit) == list(table.is_suspect) == [False, True, False, False]
    assert list(table.own_error > table.allowance) == [False, True, False, False]
    assert list(table.inherited_error) == [0, *table.total_error[:-1]]
    assert table.own_error["T2"] == 0 < table.total_error["T2"]


def test_both_sides_values_of_any_tensor(shifted):
    expected, actual = shifted.values("t1")
    np.testing.assert_allclose(expected, np.logaddexp(0, -normal(2, 8)), 1e-6)
    np.testing.assert_allclose(actual - expected, 0.75, 1e-6)
    actual[:] = 0
    assert shifted.values("t1").actual.all()
    for name, message in (("t11", "Did you mean 't1'"), ("T1", "is a node")):
        with pytest.raises(tb.BisectError, match=message):
            shifted.values(name)


def test_the_assertion_helper_passes_only_a_match(shifted):
    x = normal(2, 8)
    tb.assert_match(tb.compare(chain(1), x, outputs=-x))
    with pytest.raises(AssertionError, match="wrong values at 'T1'"):
        tb.assert_match(shifted)
    with pytest.raises(AssertionError, match="inconclusive"):
        tb.assert_match(tb.bisect(chain(1), target=targets.healthy, max_seconds=1e-3))


def test_a_reports_model_outlasts_the_file_of_its_weights():
    weights = {"a": normal(1024, 1025), "b": normal(1025, 1024, seed=1)}
    model = parse(
        "(float[1, 1024] x) => (float[1, 1024] y) { t = MatMul(x, a) y = MatMul(t, b) }", **weights
    )
    report = tb.bisect(model, target=targets.healthy)
    assert report.model == model and report.model is not model
