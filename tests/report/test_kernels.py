"""The report names the culprit's kernel, and the one in which the error begins."""

import json

import numpy as np
import pytest
from onnx import helper

import trt_bisect as tb
from tests import targets
from tests.fusing import Fusing
from tests.models import locate, normal, parse, text

GRAPH = """(float[4, 4] x) => (float[4, 4] secret_y) {
    secret_a = Neg(x) secret_b = Softplus(secret_a) secret_y = Mul(secret_b, x) }"""
A, B, Y = "SECRET_A", "SECRET_B", "SECRET_Y"
INPUTS = {"x": normal(4, 4)}


def by_op(model, *ops):
    """The nodes, if these ops are all there with no inner tensor marked."""
    nodes = [next((x for x in model.graph.node if x.op_type == op), None) for op in ops]
    return nodes if all(nodes) and len(model.graph.output) == 1 else None


def spoils_the_first_two(model, profile):
    if nodes := by_op(model, "Neg", "Softplus", "Mul"):
        targets.corrupt(model, nodes[1].name)


def spoils_the_last(model, profile):
    if nodes := by_op(model, "Neg", "Softplus", "Mul"):
        targets.corrupt(model, nodes[2].name)


def misreads_a_layout(model, profile):
    if nodes := by_op(model, "Neg", "Softplus", "Mul"):
        written, nodes[1].output[0] = nodes[1].output[0], "plain"
        model.graph.node.append(helper.make_node("Transpose", ["plain"], [written]))


def search(fault, **options):
    options = {"shrink_tensors": False, "workaround": False, **options}
    return tb.bisect(parse(GRAPH), INPUTS, target=Fusing(fault, fused=(A,)), **options)


@pytest.fixture(scope="module")
def report():
    return search(spoils_the_first_two, cache=None)


def test_the_culprits_kernel_comes_first(report):
    assert report.culprit.name == Y
    assert [(x.name, x.tactic, x.nodes) for x in report.kernels] == [
        ("Mul_kernel", "0x1", [Y]),
        ("Softplus_kernel", "0x1", [A, B]),
    ]
    assert json.loads(report.to_json())["kernels"] == list(map(vars, report.kernels))
    assert f"Kernel: 'Mul_kernel' computes '{Y}', with the tactic 0x1." in text(report)


def test_they_are_on_the_pages_graph_and_in_the_bug_report(report, tmp_path):
    page = report._repr_html_()
    assert (page.count(">in kernel 1<"), page.count(">in kernel 2<")) == (1, 2)
    assert "Kernel 2: <code>Softplus_kernel</code>" in page
    report.reproducer.save(tmp_path / "saved")
    said = (tmp_path / "saved" / "bug_report.md").read_text()
    assert "Kernel: 'Mul_kernel'" in said
    assert "Begins at: " in said


def test_a_culprit_that_passes_an_error_on_is_told_from_its_source(report):
    assert "only passes the error on: 'secret_b' is wrong already" in text(report)
    assert "may begin" not in text(report)
    onset = json.loads(report.to_json())["findings"][0]["begins_at"]
    assert (onset["tensor"], onset["kernel"]["nodes"]) == ("secret_b", [A, B])


@pytest.mark.parametrize("fault", [spoils_the_last, misreads_a_layout])
def test_a_kernel_that_writes_the_right_values_is_not_blamed(fault):
    report = search(fault)
    assert report.culprit.name == Y
    assert "Begins at" not in text(report)
    assert "may begin in a node before it" in text(report)


def test_a_neutral_reproducer_leaks_no_name_through_them(tmp_path):
    report = search(spoils_the_first_two, neutral=True)
    assert report.kernels[0].nodes == [Y]
    report.reproducer.save(tmp_path / "saved")
    files = {path.name: path.read_bytes().lower() for path in (tmp_path / "saved").iterdir()}
    assert b"mul_kernel" in files["bug_report.md"]
    assert b"begins at" in files["bug_report.md"]
    assert [name for name, content in files.items() if b"secret" in content] == []


def test_a_second_call_has_them_from_the_cache(report, tmp_path):
    class Known(Fusing):
        def _start(self, worker):
            return tb.backends.base.Capabilities(**vars(super()._start(worker)) | {"identity": "1"})

    target = Known(spoils_the_first_two, fused=(A,))
    options = {"shrink_tensors": False, "workaround": False, "cache": tmp_path}
    _, again = (tb.bisect(parse(GRAPH), INPUTS, target=target, **options) for _ in range(2))
    assert (again.builds, again.kernels) == (0, report.kernels)
    assert "Begins at" in text(again)


def test_none_without_an_inspector():
    report = tb.bisect(parse(GRAPH), INPUTS, target=targets.Planted(B))
    assert (report.culprit.name, report.kernels) == (B, [])
    assert "Kernel" not in text(report)
    outputs = {"secret_y": np.zeros((4, 4), np.float32)}
    assert tb.compare(parse(GRAPH), INPUTS, outputs=outputs).kernels == []


def spoils_an_activation(model, profile):
    if nodes := by_op(model, "Sin", "Relu", "Mul"):
        targets.corrupt(model, nodes[1].name)


def repeats_an_activation(model, profile):
    if nodes := by_op(model, "Sin", "Sigmoid", "Mul"):
        nodes[2].input[0] = "again"
        model.graph.node.append(helper.make_node("Sigmoid", nodes[1].output, ["again"]))


@pytest.mark.parametrize(
    ("op", "fault", "tensor"),
    [("Relu", spoils_an_activation, "b"), ("Sigmoid", repeats_an_activation, None)],
)
def test_an_unfused_tensor_is_not_taken_for_one_inside_its_kernel(op, fault, tensor):
    model = parse(f"(float[4, 4] x) => (float[4, 4] y) {{ a = Sin(x) b = {op}(a) y = Mul(b, x) }}")
    report = locate(model, INPUTS, target=Fusing(fault, fused=("A",)))
    onset = json.loads(report.to_json())["findings"][0]["begins_at"]
    assert (report.culprit.name, onset and onset["tensor"]) == ("Y", tensor)
