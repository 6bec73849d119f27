"""The package works as people get it: installed elsewhere."""

import os
import subprocess
import sys

import trt_bisect as tb
from tests.models import ROOT
from tests.pythons import program
from trt_bisect.portable.library import how_to_install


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


def test_installing_leaves_numpy_1_26_and_a_search_works_there(tmp_path):
    """scripts/other-pythons has installed that NumPy, and then this project."""
    code = f"""if True:
        import numpy, trt_bisect as tb
        from tests import models, targets
        report = tb.bisect(models.chain(4), target=targets.Planted("T2"))
        report.reproducer.save({str(tmp_path / "r")!r})
        print(numpy.__version__, report.verdict, report.culprit.name)"""
    assert run(program("numpy-1.26"), "-c", code, cwd=ROOT).split() == ["1.26.4", "wrong", "T2"]
    assert "No broken" in run(program("numpy-1.26"), "-m", "pip", "check")


def test_a_jetson_is_not_told_to_use_pip():
    assert "--system-site-packages" in how_to_install("5.15.148-tegra")
    assert "pip install" not in how_to_install("5.15.148-tegra")
    assert "pip install tensorrt" in how_to_install("6.8.0-45-generic")
