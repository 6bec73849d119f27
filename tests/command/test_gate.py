"""Several models in one command."""

import json
import os
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import trt_bisect as tb
from tests import targets
from tests.command.gating import BISECT, gate, plant, put, refusal, statuses
from tests.models import CASES, TESTS, chain, normal, parse
from trt_bisect import api
from trt_bisect.backends import trt_client
from trt_bisect.cli import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put("m/a.onnx", chain(2))


def test_each_model_gets_a_line_and_a_test_case(rtx, capfd):
    put("m/sub/a.onnx", "topk_4000")
    Path("m/b.onnx").write_text("junk")
    put("c.onnx", chain(3))
    assert main(["m", "--build-only", "c.onnx", "./m/a.onnx", "--junit", "r.xml"]) == 2
    *lines, total = capfd.readouterr().out.splitlines()
    assert [line.split()[:2] for line in lines] == [
        ["passed", "m/a.onnx:"],
        ["error", "m/b.onnx:"],
        ["failed", "m/sub/a.onnx:"],
        ["passed", "c.onnx:"],
    ]
    assert "K exceeds" in lines[2] and total == "4 models: 2 passed, 1 failed, 1 error."
    (suite,) = ElementTree.parse("r.xml").getroot()
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["4", "1", "1"]
    assert [case[0].tag for case in suite] == ["system-out", "error", "failure", "system-out"]


def test_the_json_keeps_its_keys(rtx, capfd):
    assert main(["m", "--build-only", "--json"]) == 0
    new, old = (
        json.loads(capfd.readouterr().out),
        json.loads((TESTS / "command/gate-v1.json").read_text()),
    )
    assert old.keys() <= new.keys() and old["models"][0].keys() <= new["models"][0].keys()


def test_one_model_keeps_its_report(rtx, capfd):
    assert main(["m/a.onnx", "--build-only", "--json"]) == 0
    data = json.loads(capfd.readouterr().out)
    assert (data["verdict"], data["gate"]["status"]) == ("unchecked", "passed")
    put("b.onnx", "resize_antialias")
    alone = main(["b.onnx", "--no-cache"]), capfd.readouterr().out
    assert (main(["b.onnx", "--no-cache", "--junit", "r.xml"]), capfd.readouterr().out) == alone
    assert main(["absent.onnx", "--junit", "r.xml"]) == 2
    assert "Cannot read" in ElementTree.parse("r.xml").find(".//error").get("message")


def test_a_machine_that_runs_nothing_passes_nothing(monkeypatch, capfd):
    plant(monkeypatch, targets.BuildsOnly())
    assert statuses(capfd, "m") == (3, ["undecided"])


def test_build_only_runs_nothing_where_there_is_a_gpu(rtx):
    facts = trt_client.Library().start
    settings = tb.TensorRT(_only_builds=True)
    with_gpu = facts(trt_client.as_options(settings), 0, chain(1).SerializeToString())
    with_gpu["cannot_run"] = None
    full, only = (trt_client._capabilities(x, with_gpu) for x in (tb.TensorRT(), settings))
    assert not full.cannot_run and "--build-only" in only.cannot_run
    assert full.identity != only.identity and full.description == only.description


def test_build_only_does_not_pass_a_build_that_was_never_made(rtx, capfd):
    assert statuses(capfd, "m --build-only --max-seconds 0.001") == (3, ["undecided"])


def test_a_crash_of_a_worker_or_of_our_own_stops_no_other_model(monkeypatch, capfd):
    def bisect(model, *arguments, **options):
        if "ours" in model:
            raise IndexError("a slip")
        target = targets.Compiled(targets.Planted("T2", effect=targets.segfault))
        return BISECT(model, *arguments, **options | {"target": target})

    put("m/0-ours.onnx", chain(1))
    put("m/1-theirs.onnx", chain(3))
    monkeypatch.setattr(api, "bisect", bisect)
    assert statuses(capfd, "m") == (2, ["error", "failed", "passed"])


@pytest.mark.parametrize("is_in_search", [False, True])
def test_ctrl_c_ends_it_and_keeps_what_there_is(is_in_search, monkeypatch, capfd):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    def bisect(model, *arguments, **options):
        if model.endswith("b.onnx"):
            monkeypatch.setattr("trt_bisect.pipeline._find", interrupt)
            _ = is_in_search or interrupt()
        return BISECT(model, *arguments, **options | {"target": targets.healthy})

    for name in "bc":
        put(f"m/{name}.onnx", chain(1))
    monkeypatch.setattr(api, "bisect", bisect)
    second = "undecided" if is_in_search else "not run"
    assert statuses(capfd, "m --junit r.xml") == (130, ["passed", second, "not run"])
    assert ElementTree.parse("r.xml").getroot().get("errors") == "2"


def test_any_name_gives_valid_xml_and_one_line(monkeypatch, capfd):
    model = chain(2)
    model.graph.node[1].name = name = 'a<&"]]>\x00\x1b[2J\n\ufffe'
    put(os.fsdecode(b"m/\xff<\x01\n.onnx"), model)
    plant(monkeypatch, targets.Planted(name))
    assert main(["m", "--junit", "r.xml"]) == 1
    out = capfd.readouterr().out
    assert len(out.splitlines()) == 3 and "\x1b" not in out
    assert 'a<&"]]>' in ElementTree.parse("r.xml").find(".//failure").text


def test_models_of_one_name_are_saved_apart_and_not_checked_again(rtx, capfd):
    for version in ("v1", "v2"):
        put(f"m/{version}/b.onnx", "axes_need_folding")
    line = "m --build-only -o m/out --html pages"
    expected = (1, ["passed", "failed", "failed"])
    status, models = gate(capfd, line)
    assert status == 1 and models["m/v1/b.onnx"]["report"]["workaround"] is None
    for version in ("v1", "v2"):
        assert tb.Reproducer.load(f"m/out/{version}/b.onnx").model.graph.node
        assert "ReduceMax" in Path(f"pages/{version}/b.onnx.html").read_text()
    assert "is in use" in refusal(capfd, line)
    assert statuses(capfd, f"{line} --overwrite --save-workaround fixed") == expected
    assert statuses(capfd, "fixed --build-only") == (0, ["passed", "passed"])


def test_links_are_followed_once_and_hidden_files_are_not(monkeypatch, capfd):
    put("elsewhere/B.ONNX", chain(1))
    Path("m/._a.onnx").write_text("a resource fork")
    for link, to in (("more", "../elsewhere"), ("loop", "."), ("z.onnx", "absent")):
        Path("m", link).symlink_to(to)
    plant(monkeypatch, targets.healthy)
    status, models = gate(capfd, "m")
    assert (status, list(models)) == (2, ["m/a.onnx", "m/more/B.ONNX", "m/z.onnx"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m empty", "no .onnx file under empty"),
        ("m --junit mine.txt", "is in use"),
        ("m --junit m/a.onnx --overwrite", "never overwritten"),
        ("m --save-workaround m --overwrite", "never overwritten"),
        ("m --junit k --baseline k --update-baseline", "a file of their own"),
        ("m --baseline absent.json", "add --update-baseline"),
        ("m --baseline mine.txt --update-baseline", "is not JSON"),
        ("m --update-baseline", "Give --baseline"),
        ("m --html page.html", "a folder for them"),
        ("m b.onnx --loadEngine e", "is for one model"),
        ("m --dimension bacth:1,2,4", "No model has a dimension named 'bacth'"),
    ],
)
def test_bad_input_is_refused_before_any_search(line, message, monkeypatch, capfd):
    Path("empty").mkdir()
    Path("mine.txt").write_text("mine")
    monkeypatch.setattr(api, "bisect", lambda *_, **__: pytest.fail("The search began."))
    assert message in refusal(capfd, line)
    assert Path("mine.txt").read_text() == "mine"


def test_a_value_that_has_lost_its_flag_is_not_taken_for_a_model(capfd):
    with pytest.raises(SystemExit, match="2"):
        main(["m/a.onnx", "--inputs", "a.npz", "b.npz"])
    assert "arguments: b.npz" in capfd.readouterr().err


def test_a_models_own_profile_shows_its_fault(rtx, capfd):
    put("m/b.onnx", "if_transpose_resize")
    assert "no profile" in gate(capfd, "m --build-only")[1]["m/b.onnx"]["reason"]
    Path("m/b.onnx.flags").write_text(
        "trtexec --onnx=b.onnx --saveEngine=b.plan --minShapes=x:4x1x8x8 \\\r\n"
        "  --optShapes=x:4x1x32x32 --maxShapes='x':4x1x64x64 # as served\r\n",
        encoding="utf-8-sig",
    )
    assert statuses(capfd, "m --build-only") == (1, ["passed", "failed"])
    assert main(["m/b.onnx", "--no-workaround"]) == 1


def test_inputs_and_dimensions_reach_the_models_that_they_are_for(monkeypatch, capfd):
    put("m/b.onnx", chain(2, "n, 8"))
    np.savez("m/b one.npz", x=normal(3, 8))
    Path("m/b.onnx.flags").write_text("--inputs 'b one.npz' --dimension n:3")
    plant(monkeypatch, targets.healthy)
    status, models = gate(capfd, "m --dimension n:1,2,5")
    report = models["m/b.onnx"]["report"]
    assert status == 0 and {"x": [5, 8]} in report["other_shapes"]
    assert "generated" in models["m/a.onnx"]["reason"] and "generated" not in report["text"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("--python 'touch ran'", "may not hold --python"),
        ("--plugins p.py", "may not hold --plugins"),
        ("--html page", "no flag --html"),
        ("--fp61", "In m/0.onnx.flags"),
        ("--inputs 'open", "each quote closed"),
    ],
)
def test_bad_flags_of_one_model_stop_no_other(text, message, monkeypatch, capfd):
    put("m/0.onnx", chain(1))
    Path("m/0.onnx.flags").write_text(text)
    plant(monkeypatch, targets.healthy)
    status, models = gate(capfd, "m")
    assert (status, models["m/a.onnx"]["status"]) == (2, "passed")
    assert message in models["m/0.onnx"]["reason"]


def test_assert_builds_on_tensorrt(rtx):
    tb.assert_builds(tb.bisect(chain(2)))
    with pytest.raises(AssertionError, match="K exceeds"):
        tb.assert_builds(tb.bisect(CASES / "topk_4000/model.onnx", workaround=False))
    invalid = parse("(float[2] x) => (float[2] y) { y = Add(x, w) }", w=normal(3))
    with pytest.raises(AssertionError, match="not built"):
        tb.assert_builds(tb.bisect(invalid))


def test_assert_builds_asks_only_for_a_build():
    tb.assert_builds(tb.bisect(chain(2), target=targets.Compiled(targets.Planted("T1"))))
    refusing = targets.Planted("T1", effect=targets.refuse)
    tb.assert_builds(tb.bisect(chain(2), target=targets.Compiled(refusing, "run")))
    x = normal(2, 8)
    for report in (
        tb.bisect(chain(2), target=targets.Compiled(refusing)),
        tb.bisect(chain(2), target=refusing),
        tb.bisect(chain(2), target=targets.healthy, max_seconds=1e-3),
        tb.compare(chain(1), x, outputs=-x),
    ):
        with pytest.raises(AssertionError, match="not built"):
            tb.assert_builds(report)
    with pytest.raises(tb.BisectError, match="takes a report"):
        tb.assert_builds("model.onnx")
