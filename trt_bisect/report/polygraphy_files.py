"""Write arrays as Polygraphy's JSON.

Its own writer imports PyTorch, prints to standard output, and fails when two threads first use
it at once. The tests check these files against the real tool.
"""

import base64
import io
from pathlib import Path

import numpy as np

from trt_bisect.loading.arrays import storable
from trt_bisect.report.files import write_json
from trt_bisect.tensors import Array, Tensors


def write_inputs(path: Path, inputs: Tensors) -> None:
    write_json(path, [{name: _encoded(array) for name, array in inputs.items()}])


def write_outputs(path: Path, outputs: Tensors) -> None:
    arrays = {name: _object("LazyArray", values=_encoded(x)) for name, x in outputs.items()}
    run = _object("IterationResult", outputs=arrays, runtime=None, runner_name="expected")
    write_json(path, _object("RunResults", lst=[["expected", [run]]]))


def _encoded(array: Array) -> dict[str, object]:
    file = io.BytesIO()
    np.save(file, storable(array), allow_pickle=False)
    return _object("ndarray", array=base64.b64encode(file.getvalue()).decode())


def _object(kind: str, **fields: object) -> dict[str, object]:
    return {**fields, "polygraphy_class": kind}
