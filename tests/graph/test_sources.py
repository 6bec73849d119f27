import json

import pytest
from onnx import helper

import trt_bisect as tb
from tests import targets
from tests.models import chain, locate, text
from tests.targets import AtEach, Planted, fused, is_op
from trt_bisect.graph.sources import Source, source_of
from trt_bisect.report.layers import Layer
from trt_bisect.report.page.modules import module_tree
from trt_bisect.report.report import Node

FILE = "/home/ada/secret project/<b>net.py"
TORCH = "/env/lib/python3.11/site-packages/torch/nn/modules/linear.py"


def exported(node, line, module):
    frames = ((FILE, 3), (FILE, line), (TORCH, 125))
    stack = "".join(f'File "{file}", line {n}, in forward\n    y = f(x)\n' for file, n in frames)
    node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=stack)
    node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(["", module, "linear"]))


@pytest.fixture
def model():
    result = chain(6)
    for number, node in enumerate(result.graph.node):
        exported(node, 10 + number % 3, f"blocks.{number // 3}.hidden")
    return result


@pytest.mark.parametrize(
    ("name", "doc_string", "source"),
    [
        ("/blocks.3/attn/Reshape_3", "", Source(module="blocks.3.attn")),
        ("/layer1/layer1.0/down/down.0/Conv", "", Source(module="layer1.0.down.0")),
        (
            "/Add",
            f"{TORCH}(9): forward\nC:\\m.py(7): forward\nC:\\a.py(2): <module>\n",
            Source("C:\\m.py", 7, ""),
        ),
        ("block/Conv2D", "free text", None),
    ],
)
def test_the_torchscript_exporter(name, doc_string, source):
    assert source_of(helper.make_node("Add", [], [], name, doc_string)) == source


SITE = "/env/lib/python3.11/site-packages"
OWN, EXPORT = ("/project/net.py", "forward"), ("/project/export.py", "forward")
BERT = (f"{SITE}/transformers/bert.py", "forward")


@pytest.mark.parametrize(
    ("frames", "chosen"),
    [
        ([EXPORT, OWN, (f"{SITE}/einops/einops.py", "rearrange")], OWN),
        ([EXPORT, OWN, (f"{SITE}/torchvision/ops/misc.py", "forward")], OWN),
        ([OWN, ("/project/timing.py", "wrapper"), (TORCH, "forward")], OWN),
        ([OWN, ("/project/boxes.py", "decode")], ("/project/boxes.py",)),
        ([EXPORT, BERT, (f"{SITE}/transformers/utils.py", "wrapped_func")], BERT),
    ],
)
def test_the_line_is_in_the_models_own_package_and_in_no_wrapper(frames, chosen):
    dynamo = helper.make_node("Add", [], [])
    stack = "".join(f'File "{file}", line 7, in {name}\n    f(x)\n' for file, name in frames)
    dynamo.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=stack)
    doc_string = "".join(f"{file}(7): {name}\n" for file, name in reversed(frames))
    traced = helper.make_node("Add", [], [], doc_string=doc_string)
    assert source_of(dynamo) == source_of(traced) == Source(chosen[0], 7)


def test_the_innermost_line_of_the_users_code_is_shown_everywhere(model, tmp_path):
    report = tb.bisect(model, target=AtEach(is_op("Softplus")))
    assert report.culprit == Node("T1", "Softplus")
    assert report.culprit.source == Source(FILE, 11, "blocks.0.hidden")
    assert f"{FILE}:11, in the module 'blocks.0.hidden'" in text(report)
    data, page = json.loads(report.to_json()), report._repr_html_()
    assert data["culprit"]["source"]["line"] == 11
    assert [x["module"] for x in data["causes"][0]["sources"]] == [
        "blocks.0.hidden",
        "blocks.1.hidden",
    ]
    assert "Error by module" in page and "&lt;b&gt;net.py" in page and "<b>" not in page
    row = report.to_pandas().set_index("node").loc["T5"]
    assert (row["module"], row["file"], row["line"]) == ("blocks.1.hidden", FILE, 12)
    folder = report.reproducer.save(tmp_path / "r")
    assert "net.py:11" in (folder / "bug_report.md").read_text()
    assert not [x.name for x in folder.iterdir() if b"secret" in x.read_bytes()]
    assert "still there" in text(tb.rerun(folder, target=AtEach(is_op("Softplus"))))


@pytest.mark.parametrize(
    ("file", "words"), [(FILE, "line 12"), ("/far/secret/attention.py", "attention.py:12")]
)
def test_a_faulty_fusion_gives_each_of_its_lines(model, tmp_path, file, words):
    stack = model.graph.node[2].metadata_props[0]
    stack.value = stack.value.replace(FILE, file)
    report = locate(model, target=fused("T2", "T3"))
    assert report.culprit.source == Source(FILE, 10, "blocks.1.hidden")
    assert f"{words}, in the module 'blocks.0.hidden'." in text(report)
    (source,) = json.loads(report.to_json())["findings"][0]["needed_sources"]
    assert source == {"file": file, "line": 12, "module": "blocks.0.hidden"}
    folder = report.reproducer.save(tmp_path / "r")
    assert not [x.name for x in folder.iterdir() if b"secret" in x.read_bytes()]


def test_a_neutral_reproducer_holds_none_of_it(model, tmp_path):
    target = AtEach(lambda node, model, _: node.op_type == "Softplus" and len(model.graph.node) > 1)
    report = tb.bisect(model, target=target, neutral=True, workaround=False)
    assert report.findings[0].needs
    content = b"".join(x.read_bytes() for x in report.reproducer.save(tmp_path / "r").iterdir())
    assert b"net.py" not in content and b"blocks.0" not in content
    assert report.culprit.source.line == 11


def test_a_model_from_elsewhere_has_no_source():
    report = locate(chain(2), target=Planted("T1"))
    assert report.culprit.source is None and "Error by module" not in report._repr_html_()


def test_the_tree_of_a_large_model_is_small_and_opens_at_the_fault():
    def layer(n):
        module, is_bad = f"blocks.{n // 20}.part{n % 4}", n == 15_001
        return Layer(f"n{n}", "Add", "t", (1,), 1e-7 + is_bad, 1e-6, 0, 0, is_bad, is_bad, module)

    def rows(module):
        return 1 + len(module.layers) + sum(map(rows, module.children.values()))

    root = module_tree(list(map(layer, range(20_000))))
    part = root.children["blocks"].children["750"].children["part1"]
    assert part.is_open and "n15001" in [x.node for x in part.layers] and rows(root) < 500
    assert (root.count, root.error) == (20_000, pytest.approx(1))


def test_the_page_gives_a_path_from_the_working_folder_as_the_text_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = chain(1)
    stack = f'File "{tmp_path / "net.py"}", line 7, in forward\n    y = f(x)\n'
    model.graph.node[0].metadata_props.add(key="pkg.torch.onnx.stack_trace", value=stack)
    model.graph.node[0].metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'a', 'b']")
    page = locate(model, target=targets.healthy)._repr_html_()
    assert "<td>net.py:7</td>" in page and "1 tensor, in running order" in page
