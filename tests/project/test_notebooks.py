"""The notebooks run, and say what their text claims."""

import ast

import pytest

nbformat = pytest.importorskip("nbformat")
notebooks = pytest.importorskip("scripts.notebooks")

PLANTED = f"""
import sys
sys.path.append({str(notebooks.FOLDER.parent)!r})
from tests import targets
target = targets.Planted("image", lambda model, profile: targets.is_dynamic(profile))
"""


def read(name):
    return nbformat.read(notebooks.FOLDER / f"{name}.ipynb", as_version=4)


def shown(notebook):
    """The text of each cell that has output, on one line."""
    cells = (cell.outputs for cell in notebook.cells if cell.get("outputs"))
    texts = (" ".join(x.get("text") or x.data["text/plain"] for x in each) for each in cells)
    return [" ".join(text.split()) for text in texts]


def stored_and_fresh(name):
    return read(name), notebooks.execute(read(name), skip_gpu_cells=True)


def test_a_first_bisection(rtx):
    for notebook in stored_and_fresh("first_bisection"):
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        pages = [output.get("data", {}).get("text/html", "") for output in outputs]
        assert any("insert_point is not in bb" in page for page in pages)
        assert any("crashes while running" in page for page in pages)
        build, nodes, crash = shown(notebook)
        assert "insert_point is not in bb" in build
        assert "['branch', 'resize']" in nodes
        assert "crashes while running the model, at 'squash'" in crash


def test_from_pytorch(rtx):
    pytest.importorskip("onnxscript")
    for notebook in stored_and_fresh("from_pytorch"):
        backbone, head, report, source, mended = shown(notebook)
        assert not backbone.startswith("fails") and not mended.startswith("fails")
        assert "cannot parse this part" in head and "In your code, that is segmenter.py" in report
        lines = (notebooks.FOLDER / "segmenter.py").read_text().splitlines()
        module, line = ast.literal_eval(source)
        assert module == "head" and "interpolate" in lines[line - 1]


def test_fp16_or_my_own_code():
    for notebook in stored_and_fresh("fp16_or_my_own_code"):
        converted, ops, fp16, strict, buffer, colours, neither, _, *repairs = shown(notebook)
        assert converted.startswith("match") and "3 nodes, such as 'square'" in converted
        assert "'Cast', 'Mul', 'ReduceMean', 'Sqrt', 'Cast'" in ops
        assert fp16.startswith("match") and strict == "'rounding'"
        assert "Hint" in buffer and "int32" in buffer
        assert "BGR" in colours
        assert neither.startswith("wrong") and "Hint" not in neither
        overflow, repaired, converted_on_gpu, overflow_on_gpu, repaired_on_gpu = repairs
        for each in (overflow, overflow_on_gpu):
            assert each.startswith("overflow") and "at 'square'" in each
        assert repaired == repaired_on_gpu == "(['square', 'mean', 'root'], 'match')"
        assert converted_on_gpu.startswith("match") and "TensorRT-RTX 1.4" in converted_on_gpu


def test_cells_that_need_a_gpu_are_skipped_and_keep_their_output():
    stored, fresh = map(shown, stored_and_fresh("dynamic_width"))
    ops, before, report, bug, after = fresh
    assert fresh == stored and "Softmax" in ops
    assert before.startswith("wrong") and after.startswith("match")
    assert "at 'image' (Reshape)" in report
    assert all("TensorRT 8.5.1.7" in each for each in (before, report, bug, after))


def test_the_code_of_those_cells_with_a_planted_fault():
    notebook = read("dynamic_width")
    (cell,) = (each for each in notebook.cells if "target" in each.metadata.get("tags", ()))
    cell.source = PLANTED
    _, before, report, bug, after = shown(notebooks.execute(notebook, skip_gpu_cells=False))
    assert before.startswith("wrong") and after.startswith("match")
    assert "at 'image' (Reshape)" in report
    assert "reproduce.py" in bug


@pytest.mark.gpu
def test_the_dynamic_width_fault_on_tensorrt(tensorrt):
    if not tensorrt.startswith("TensorRT 8.5"):
        pytest.skip(f"needs TensorRT 8.5: {tensorrt}")
    _, before, report, *_ = shown(notebooks.execute(read("dynamic_width"), skip_gpu_cells=False))
    assert before.startswith("wrong") and "at 'image' (Reshape)" in report


def test_the_recording_of_whisper_shows_what_its_text_says():
    """Running it needs transformers and a download, so only its stored output is read."""
    transcript, _, verdicts, alone, found = shown(read("recording"))
    assert "wrong answer on the server" in transcript and "decoder.onnx" in verdicts
    node, verdict = alone.split()
    assert verdict == "match" and found.startswith(f"wrong {node} ") and "21)" in found
