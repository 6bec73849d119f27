"""The package works as people get it: installed elsewhere."""

import os
import subprocess
import sys

import trt_bisect as tb
from tests.models import ROOT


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
    assert (site / "trt_bisect/report/page/templates/report.html").exists()
    assert "--minShapes" in run(site / "bin/trt-bisect", "--help", **options)
    metadata = next(site.glob("*.dist-info/METADATA")).read_text().splitlines()
    always = [line for line in metadata if line.startswith("Requires-Dist") and "extra" not in line]
    assert not any("tensorrt" in line or "onnxruntime" in line for line in always)

    output = run(sys.executable, ROOT / "examples/first_bisection.py", **options)
    in_readme = (ROOT / "README.md").read_text().partition("```text\n")[2]
    assert output.splitlines()[:2] == in_readme.splitlines()[:2]
    assert len(tb.Reproducer.load(tmp_path / "reproducer").model.graph.node) == 2
