"""The package works as people get it: installed elsewhere, and from a notebook."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import trt_bisect as tb

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_built_wheel_runs_the_example_outside_the_checkout(rtx, tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = run(sys.executable, "-c", "import trt_bisect; print(trt_bisect.__file__)", **options)
    assert where.startswith(str(site))
    assert (site / "trt_bisect/py.typed").exists()
    assert "--minShapes" in run(site / "bin/trt-bisect", "--help", **options)
    metadata = next(site.glob("*.dist-info/METADATA")).read_text().splitlines()
    always = [line for line in metadata if line.startswith("Requires-Dist") and "extra" not in line]
    assert not any("tensorrt" in line or "onnxruntime" in line for line in always)

    output = run(sys.executable, ROOT / "examples/first_bisection.py", **options)
    assert "cannot build the model, at 'resize'" in output
    assert len(tb.Reproducer.load(tmp_path / "reproducer").model.graph.node) == 2


def test_the_notebook_runs(rtx, tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(ROOT / "notebooks/first_bisection.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    pages = [output.get("data", {}).get("text/html", "") for output in outputs]
    assert any("insert_point is not in bb" in page for page in pages)
    assert any("crashes while running" in page for page in pages)
