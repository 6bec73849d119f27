"""Declare tensors that lie behind an op which the reference lacks."""

from collections.abc import Sequence

from onnx import TensorProto, ValueInfoProto, helper

from trt_bisect.search.subgraph.cutter import Cutter
from trt_bisect.tensors import is_float


def declared_past_gaps(cutter: Cutter, names: Sequence[str]) -> dict[str, ValueInfoProto]:
    """Declare these tensors as outputs.

    Past an unknown op a type may be unknown. It is taken to be the last float type before.
    """
    graph, values = cutter.graph, cutter.values
    floats = {n: x.element for n, x in values.types.items() if x.element and is_float(x.dtype)}
    for reads, writes in zip(graph.reads, graph.writes, strict=True):
        element = next((floats[name] for name in reads if name in floats), TensorProto.FLOAT)
        floats |= {name: element for name in writes if name not in values.types}
    guessed = {n: floats[n] for n in names if n not in values and n not in values.types}
    declared = {name: cutter.declare_output(name) for name in names}
    return declared | {n: helper.make_tensor_value_info(n, x, None) for n, x in guessed.items()}
