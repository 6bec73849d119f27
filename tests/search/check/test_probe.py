import os

import numpy as np
import pytest

import trt_bisect as tb
from tests.models import CASES, chain, node_names, normal, parse, text
from tests.targets import Compiled, Planted, fused, healthy, is_dynamic, segfault
from trt_bisect import probing
from trt_bisect.cli import main


@pytest.fixture(autouse=True)
def nothing_stays_warm():
    yield
    probing.release()


def in_modules():
    model = chain(6)
    for number, node in enumerate(model.graph.node):
        node.name = f"/blocks.{number // 2}/{node.op_type}"
    return model


def test_one_build_between_two_tensors_gets_the_references_values(tmp_path):
    target, x = Compiled(Planted("T2")), normal(2, 8)
    assert tb.probe(chain(6), x, start="t2", target=target).verdict == "match"
    report = tb.probe(chain(6), x, start=["t0"], end=["t4"], mark=["t1", "t2"], target=target)
    assert (report.verdict, report.builds, report.culprit) == ("wrong", 1, None)
    assert node_names(report) == ["T1", "T2", "T3", "T4"] and not report.is_complete
    np.testing.assert_array_equal(report.reproducer.inputs["t0"], -x)
    assert [each.node for each in report.layers if each.is_suspect] == ["T2"]
    expected, actual = report.values("t2")
    np.testing.assert_allclose(actual, expected + 0.75, rtol=1e-6)
    assert "It has 4 nodes" in text(report)
    assert "Error by layer" in report._repr_html_()
    assert tb.rerun(report.reproducer.save(tmp_path / "r"), target=target).verdict == "wrong"


def test_only_what_is_asked_for_is_marked():
    options = {"start": "t0", "end": "t3", "target": fused("T1", "T2")}
    assert tb.probe(chain(6), **options).verdict == "wrong"
    assert tb.probe(chain(6), mark="t1", **options).verdict == "match"


def test_the_profile_is_carried_over():
    target = Planted("T2", lambda _, profile: is_dynamic(profile))
    report = tb.probe(chain(4, "n, 8"), start="t1", profile={"n": (1, 2, 5)}, target=target)
    assert report.reproducer.profile == {"t1": ((1, 8), (2, 8), (5, 8))}


@pytest.mark.parametrize(
    ("start", "end", "blocks"),
    [
        ("blocks.0", "blocks.2", "1122"),
        ("blocks.1", "blocks.1", "11"),
        ("/blocks.1/Asinh", (), "122"),
    ],
)
def test_a_node_or_a_module_stands_for_what_it_writes(start, end, blocks):
    report = tb.probe(in_modules(), start=start, end=end, target=Planted("/blocks.1/Neg"))
    assert "".join(name[8] for name in node_names(report)) == blocks


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ({"start": "block.1"}, "Did you mean 'blocks.1'"),
        ({"start": "t3", "end": "t1"}, "No node lies between"),
        ({"start": "t2", "mark": "t1"}, "'t1' is not computed between"),
        ({"end": 3}, "Give names"),
    ],
)
def test_names_that_do_not_fit(names, words):
    with pytest.raises(tb.BisectError, match=words):
        tb.probe(in_modules(), target=healthy, **names)


def test_a_second_probe_reuses_the_values_and_the_worker_until_something_changes(tmp_path):
    def says_who(model, inputs, profile):
        print(os.getpid())
        return healthy(model, inputs, profile)

    (file := tmp_path / "m.onnx").write_bytes(chain(4).SerializeToString())
    x = normal(2, 8)
    first, values = tb.probe(file, x, end="t1", target=says_who), probing._bench.cutter.values
    second = tb.probe(file, x, start="t1", target=says_who)
    assert probing._bench.cutter.values is values
    assert (set(first.log.split()), second.builds) == (set(second.log.split()), 1)
    x *= 2
    np.testing.assert_array_equal(tb.probe(file, x, target=says_who).values("t0").expected, -x)
    file.write_bytes(chain(5).SerializeToString())
    assert tb.probe(file, x, end="t4", target=says_who).verdict == "match"


def test_a_crash_is_a_result_and_the_next_probe_goes_on():
    target = Compiled(Planted("T1", effect=segfault))
    assert tb.probe(chain(4), end="t2", target=target).stage == "crash"
    assert tb.probe(chain(4), start="t1", target=target).verdict == "match"


def test_shape_arithmetic_comes_along():
    model = parse(
        """(float[n, 4] x) => (float[n, 4] y) {
            s = Shape(x) a = Relu(x) f = Flatten<axis = 0>(a) b = Neg(f) y = Reshape(b, s) }"""
    )
    report = tb.probe(model, start="f", profile={"n": (1, 2, 3)}, target=Planted("B"))
    assert sorted(node_names(report)) == ["B", "S", "Y"]


def test_on_real_tensorrt_from_the_command(rtx, tmp_path, capfd):
    words = ["probe", str(CASES / "resize_antialias" / "model.onnx"), "-o", str(tmp_path / "r")]
    assert main([*words, "--start", "resize", "--end", "resize"]) == 1
    assert "Antialiasing" in text(capfd.readouterr().out)
    assert (tmp_path / "r" / "reproduce.py").exists()
