"""A baseline accepts known causes, and never lets one hide a new one."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests import targets
from tests.command.gating import NAMINGS, gate, plant, put, refusal, renamed, statuses
from tests.models import CASES, TESTS, chain, normal, parse

JUDGE = "m --build-only --baseline known.json"
UPDATE = f"{JUDGE} --update-baseline"
RESIZE = 'Resize<antialias=1, mode="linear">'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model_of(*lines):
    steps = " ".join(f"t{n + 1} = {line.format(f't{n}')}" for n, line in enumerate(lines))
    graph = f"(float[1, 1, 8, 8] t0) => (float[1, 1, 8, 8] t{len(lines)}) {{ {steps} }}"
    weights = {"s": np.ones(4, np.float32), "i": np.array([[0]]), "u": normal(1, 1, 8, 8)}
    return parse(graph, opset=18, **weights)


BLURS, ADDS = RESIZE + '({}, "", s)', 'ScatterND<reduction="add">({}, i, u)'


def known():
    return json.loads(Path("known.json").read_text())["models"]


@pytest.mark.parametrize("naming", NAMINGS)
def test_causes_survive_renaming_and_another_directory(naming, rtx, capfd, monkeypatch):
    names = ("topk_4000", "uint8_transpose_before_cast", "loop_growing_tokens", "int4_qmoe")
    for name in names:
        put(f"a/m/{name}.onnx", name)
    assert statuses(capfd, "a/m --baseline a/known.json --update-baseline") == (0, ["known"] * 4)
    Path("a").rename("b")
    for name in names:
        put(f"b/m/{name}.onnx", renamed(onnx.load(CASES / name / "model.onnx"), *NAMINGS[naming]))
    monkeypatch.chdir("b/m")
    before = Path("../known.json").read_bytes()
    assert statuses(capfd, ". --baseline ../known.json") == (0, ["known"] * 4)
    assert statuses(capfd, ". --baseline ../known.json --update-baseline")[0] == 0
    assert Path("../known.json").read_bytes() == before


def test_a_new_cause_fails_behind_a_known_one_and_in_another_model(rtx, capfd):
    put("m/a.onnx", model_of(BLURS))
    assert statuses(capfd, UPDATE) == (0, ["known"])
    put("m/a.onnx", model_of(BLURS, BLURS))
    assert statuses(capfd, JUDGE) == (0, ["known"])
    put("m/a.onnx", model_of(BLURS, ADDS))
    put("m/sub/a.onnx", model_of(BLURS))
    status, models = gate(capfd, JUDGE)
    assert (status, [each["new_causes"] for each in models.values()]) == (1, [[1], [0]])
    assert "1 new cause: ScatterND" in models["m/a.onnx"]["reason"]


def test_a_search_that_is_cut_short_neither_passes_nor_updates(rtx, capfd):
    put("m/a.onnx", model_of(BLURS))
    gate(capfd, UPDATE)
    before = known()
    put("m/a.onnx", model_of(BLURS, ADDS))
    seen = set()
    for builds in range(1, 7):
        status, (found,) = statuses(capfd, f"{JUDGE} --no-cache --max-builds {builds}")
        assert status in (1, 3)
        seen.add(found)
    assert "undecided" in seen
    assert statuses(capfd, f"{UPDATE} --no-cache --max-builds 2")[0] and known() == before


def test_an_open_list_is_accepted_only_for_the_same_graph_and_flags(rtx, capfd):
    put("m/a.onnx", "int4_qmoe")
    status, models = gate(capfd, UPDATE)
    assert status == 0 and not models["m/a.onnx"]["report"]["is_complete"]
    assert statuses(capfd, f"{JUDGE} --noTF32") == (3, ["undecided"])
    model = onnx.load("m/a.onnx")
    last, output = model.graph.node[-1], model.graph.output[0].name
    last.output[0] = "inner"
    model.graph.node.append(onnx.helper.make_node("Neg", ["inner"], [output]))
    put("m/a.onnx", model)
    assert statuses(capfd, JUDGE) == (3, ["undecided"])


def test_an_update_drops_what_is_mended_and_keeps_the_rest(rtx, capfd):
    for name in "abc":
        put(f"m/{name}.onnx", model_of(BLURS, ADDS))
    gate(capfd, UPDATE)
    data = json.loads(Path("known.json").read_text())
    data["models"]["m/a.onnx"]["causes"][0]["ticket"] = "ML-12"
    Path("known.json").write_text(json.dumps(data), encoding="utf-16")
    put("m/a.onnx", model_of(BLURS))
    put("m/b.onnx", chain(1))
    Path("m/c.onnx").write_text("junk")
    assert "No longer seen: 2 known causes" in gate(capfd, JUDGE)[1]["m/b.onnx"]["reason"]
    assert statuses(capfd, UPDATE) == (2, ["known", "passed", "error"])
    assert [each["ticket"] for each in known()["m/a.onnx"]["causes"]] == ["ML-12"]
    assert "m/b.onnx" not in known() and known()["m/c.onnx"] == data["models"]["m/c.onnx"]


def test_known_wrong_values_hide_none_at_another_node(monkeypatch, capfd):
    line = "m --baseline known.json"
    put("m/a.onnx", chain(5))
    plant(monkeypatch, targets.Planted("T1"))
    assert statuses(capfd, f"{line} --update-baseline") == (0, ["known"])
    for other in ("T2", "T4"):  # Of another op, and of the same.
        plant(monkeypatch, targets.Planted("T1", base=targets.Planted(other)))
        assert statuses(capfd, line) == (1, ["failed"])
    before = known()
    plant(monkeypatch, targets.BuildsOnly())
    assert statuses(capfd, f"{line} --update-baseline") == (3, ["undecided"])
    assert known() == before


def test_saving_reproducers_changes_no_cause(monkeypatch, capfd):
    put("m/a.onnx", chain(5))
    plant(monkeypatch, targets.downstream("T0", "T3"))
    (first,) = gate(capfd, "m --baseline known.json --update-baseline")[1].values()
    (second,) = gate(capfd, "m --baseline known.json -o out")[1].values()
    assert first["report"]["findings"] == second["report"]["findings"]
    assert second["status"] == "known" and Path("out/a.onnx/model.onnx").exists()


def test_rounding_cannot_be_accepted(monkeypatch, capfd):
    put(
        "m/a.onnx",
        parse("(float[8, 64] x) => (float[8, 64] y) { y = MatMul(x, w) }", w=normal(64, 64)),
    )
    plant(monkeypatch, targets.WithFp16Flag())
    status, models = gate(capfd, "m --atol 1e-9 --rtol 0 --baseline known.json --update-baseline")
    assert (status, models["m/a.onnx"]["report"]["verdict"], known()) == (1, "rounding", {})


def test_a_saved_baseline_still_serves(rtx, capfd):
    shutil.copy(TESTS / "command/baseline-v1.json", "known.json")
    put("m/a.onnx", "many_blockers")
    assert statuses(capfd, JUDGE) == (0, ["known"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<<<<<<< HEAD", "is not JSON"),
        ("[]", "no JSON object"),
        ('{"format_version": 2}', "a later release"),
        ('{"format_version": 1, "models": {"a": {"causes": [{}]}}}', "a.causes[0].verdict"),
    ],
)
def test_a_bad_baseline_is_refused_and_kept(text, message, capfd):
    put("m/a.onnx", chain(1))
    Path("known.json").write_text(text)
    assert message in refusal(capfd, UPDATE)
    assert Path("known.json").read_text() == text
