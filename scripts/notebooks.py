"""Run the notebooks and store their outputs. Usage: python -m scripts.notebooks [NOTEBOOK ...]"""

import sys
from pathlib import Path

import nbclient
import nbformat

import trt_bisect as tb
from trt_bisect.graph.trivial import trivial_model

FOLDER = Path(__file__).parents[1] / "notebooks"


def execute(notebook, *, skip_gpu_cells):
    """A skipped cell keeps the output that it has."""
    skipped = {"skip_cells_with_tag": "gpu"} if skip_gpu_cells else {}
    nbclient.execute(notebook, cwd=str(FOLDER), timeout=900, record_timing=False, **skipped)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [each for each in cell.outputs if not _is_spent_progress(each)]
    return notebook


def _is_spent_progress(output):
    return output.get("data") == {"text/plain": ""}


if __name__ == "__main__":
    has_gpu = tb.bisect(trivial_model(), cache=None).verdict != "unchecked"
    for path in sys.argv[1:] or sorted(FOLDER.glob("*.ipynb")):
        notebook = nbformat.read(path, as_version=4)
        nbformat.write(execute(notebook, skip_gpu_cells=not has_gpu), path)
