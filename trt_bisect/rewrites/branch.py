"""Tell whether a branch of an If can be computed on inputs that would not have taken it."""

from itertools import zip_longest
from typing import TypeAlias

import onnx_graphsurgeon as gs
from onnx import GraphProto

from trt_bisect.rewrites.site import Site, Tensor, require
from trt_bisect.rewrites.terms import COMPARISONS, has_floats

# What was broadcast together along one axis: fixed sizes other than 1, and axes of named tensors.
_Size: TypeAlias = frozenset[int | tuple[str, int]]

# Their results have the shape that their operands broadcast to.
_ELEMENTWISE = (
    *("Identity", "Cast", "Neg", "Abs", "Sign", "Floor", "Ceil", "Round", "Reciprocal", "Clip"),
    *("Relu", "LeakyRelu", "Elu", "Selu", "Gelu", "Mish", "Softplus", "Softsign", "Sigmoid"),
    *("HardSigmoid", "HardSwish", "Tanh", "Erf", "Exp", "Log", "Sqrt", "Sin", "Cos", "Tan"),
    *("Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "IsNaN", "IsInf"),
    *("Softmax", "LogSoftmax", "Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min", "Sum"),
    *("Mean", "Where", "Not", "And", "Or", "Xor", *COMPARISONS),
)
# They take a first operand of any sizes, even an empty one.
_AT_ANY_SIZE = ("Shape", "Size", "Transpose", "Unsqueeze", "ReduceSum", "ReduceMean", "ReduceL1")
# They take no indices, though their later operands may be integers.
_JOINING = ("Concat", "MatMul")


class Branch:
    """Adds a branch's nodes to the site. Raises DoesNotApply if the data can make one fail."""

    def __init__(self, site: Site, body: GraphProto) -> None:
        self._site, start = site, len(site.graph.nodes)
        self._sizes: dict[str, list[_Size]] = {}
        self._needs: set[_Size] = set()
        """The sizes that must broadcast together for it to run."""
        self.results = site.graft(body)
        for node in site.graph.nodes[start:]:
            operands = [each for each in node.inputs if each.name]
            require(all(site.dtype(each).kind not in "OSU" for each in operands))
            if node.op in _ELEMENTWISE:
                self._broadcast(node, operands)
            else:
                self._check(node, operands)

    def runs_where(self, other: "Branch") -> bool:
        """Whether its sizes are sure to broadcast, if those of the other do."""
        return all(any(need <= met for met in other._needs) for need in self._needs)

    def sizes(self, x: Tensor) -> list[_Size]:
        """The shape, from the last axis. Where two are equal, they are so at every input."""
        if x.name in self._sizes:
            return self._sizes[x.name]
        shape = enumerate(self._site.shape(x)[::-1])
        return [frozenset([(x.name, axis) if n is None else n]) - {1} for axis, n in shape]

    def _broadcast(self, node: gs.Node, operands: list[Tensor]) -> None:
        if node.op in ("Div", "Mod") and not has_floats(self._site, operands[1]):
            require(self._site.value(operands[1]).all())
        axes = zip_longest(*map(self.sizes, operands), fillvalue=_Size())
        sizes = [_Size().union(*each) for each in axes]
        self._needs.update(each for each in sizes if len(each) > 1)
        # Whatever broadcasts with a fixed size has that size then.
        fixed = (_Size(n for n in each if isinstance(n, int)) or each for each in sizes)
        self._sizes[node.outputs[0].name] = list(fixed)

    def _check(self, node: gs.Node, operands: list[Tensor]) -> None:
        """Require fixed shapes and indices. A node then fails always or never, and a run tells."""
        site, first = self._site, node.op in _AT_ANY_SIZE
        shaped = operands[1:] if first else [*operands, *(x for x in node.outputs if x.name)]
        require(all(None not in site.shape(each) for each in shaped))
        for each in () if node.op in _JOINING else operands[1:]:
            require(has_floats(site, each) or site.is_constant(each))
