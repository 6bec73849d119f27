"""See the tensors between an engine's kernels. Unlike marking, that changes no kernel.

They come under the engine's own names, some in another layout, and some are no ONNX tensor.
"""

from typing import NamedTuple

from trt_bisect.backends import kernels
from trt_bisect.search.oracle.trials import Trial
from trt_bisect.search.subgraph import Cutter
from trt_bisect.tensors import Array, is_float


class Unfused(NamedTuple):
    kernel: kernels.Kernel
    array: Array
    candidates: list[str]
    """The tensors of its size that the kernel's nodes write, in graph order."""


def unfused_in(cutter: Cutter, trial: Trial) -> list[Unfused]:
    """List the unfused float tensors that have a candidate, in running order.

    The trial must have asked for them.
    """
    values, found = cutter.values, []
    written = {node.name: node.output for node in cutter.graph.nodes}
    for kernel, writes in kernels.in_log(trial.log):
        names = [n for node in kernel.nodes for n in written.get(node, ()) if n in values]
        for array in (trial.actual[name] for name in writes if name in trial.actual):
            alike = [n for n in names if values[n].size == array.size and is_float(values[n].dtype)]
            if alike and array.size and is_float(array.dtype):
                found.append(Unfused(kernel, array, alike))
    return found
