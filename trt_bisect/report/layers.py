"""Each tensor's error, and both sides' values."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from trt_bisect.errors import BisectError
from trt_bisect.graph.index import Graph
from trt_bisect.graph.sources import Source, source_in, traces
from trt_bisect.judge.difference import Difference, relative_gap
from trt_bisect.loading.inputs import require_known
from trt_bisect.search.result import Result
from trt_bisect.tensors import Array, Shape

_INFINITE = float("inf")


@dataclass(frozen=True)
class Layer:
    """One tensor that both sides gave. Errors are relative L2 norms.

    Attributes:
        own_error: Against what the reference makes of the target's operands. None if the
            tensor's operands were not seen.
        allowance: The own error at which its worst element would pass beyond rounding. None if
            it has no own error to scale.
        inherited_error: The largest total error among the node's operands.
        total_error: Against the reference's own run.
        is_suspect: Whether its own error is beyond rounding. Marking can cause that.
        is_culprit: Whether the node is one of a confirmed cause.
        module, file, line: Where the node is in the PyTorch code, if the exporter left that.
    """

    node: str
    op_type: str
    tensor: str
    shape: Shape
    own_error: float | None
    allowance: float | None
    inherited_error: float | None
    total_error: float
    is_suspect: bool
    is_culprit: bool
    module: str | None = None
    file: str | None = None
    line: int | None = None


class Values(NamedTuple):
    expected: Array | None
    actual: Array | None


class TensorRecord:
    """Keeps the graph's names, and none of its weights."""

    def __init__(self, graph: Graph, result: Result, culprits: set[str]) -> None:
        self._expected, self._outputs, self._scan = result.expected, result.outputs, result.scan
        self._culprits = culprits
        self._nodes = [
            (traces(node), node.op_type, reads, writes)
            for node, reads, writes in zip(graph.nodes, graph.reads, graph.writes, strict=True)
        ]
        self._names = [*graph.inputs, *graph.producer]

    def layers(self) -> Iterator[Layer]:
        carried: dict[str, float] = {}
        for found, op_type, reads, writes in self._nodes:
            node, source = found.name, source_in(found) or Source()
            inherited = max((carried.get(name, 0.0) for name in reads), default=0.0)
            for name in writes:
                # The row must be of one run, and the own error is the marked run's.
                actual = (self._scan.seen if name in self._scan.own else self._outputs).get(name)
                if actual is None or name not in self._expected:
                    continue
                carried[name] = total = relative_gap(self._expected[name], actual)
                own = self._scan.own.get(name)
                yield Layer(
                    node,
                    op_type,
                    name,
                    actual.shape,
                    _own_error(own) if own else None,
                    _allowance(own) if own else None,
                    inherited if own else None,
                    total,
                    bool(own and own.is_wrong),
                    node in self._culprits,
                    source.module,
                    source.file,
                    source.line,
                )

    def values(self, name: str) -> Values:
        if name not in self._expected:
            writer = next((writes for node, _, _, writes in self._nodes if node.name == name), None)
            if writer and name not in self._names:
                raise BisectError(f"'{name}' is a node. Name a tensor that it writes: {writer}.")
            require_known(name, self._names, "input or computed tensor")
        found = self._expected.get(name), self._outputs.get(name, self._scan.seen.get(name))
        if found[0] is None and found[1] is None:
            raise BisectError(
                f"Neither side gave a value for '{name}'. If it was left out of a large model, "
                "tb.probe shows it. Otherwise the report says why."
            )
        return Values(*(None if each is None else each.copy() for each in found))


def _own_error(own: Difference) -> float:
    is_endless = own.actual_shape != own.expected_shape or own.largest_error == _INFINITE
    return _INFINITE if is_endless else own.relative_error


def _allowance(own: Difference) -> float | None:
    used = own.allowance_used
    return own.relative_error / used if own.relative_error and 0 < used < _INFINITE else None
