"""The names of a model's dynamic dimensions, and which follow from others, as "past + seq" does."""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

from onnx import ValueInfoProto

from trt_bisect.graph import walk
from trt_bisect.graph.index import Graph
from trt_bisect.graph.types import declared
from trt_bisect.tensors import Shape

_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_LONGEST_FORMULA = 200
_OF_THE_ENCODER = re.compile(r"encoder|(?<![a-z])enc(?![a-z])|cross|memory|source|src", re.I)


def names_of(value: ValueInfoProto) -> list[str]:
    """For each axis. Empty where it has no name."""
    return [dim.dim_param for dim in value.type.tensor_type.shape.dim]


class Dimensions:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.names = list(dict.fromkeys(n for x in graph.inputs.values() for n in names_of(x) if n))

    @cached_property
    def formulas(self) -> dict[str, str]:
        """For each name that follows from the others."""
        found = {name: name for name in self.names if not name.isidentifier()}
        masks = self._mask_lengths()
        for past, total, others in self._growing():
            totals = {total, *masks}.intersection(self.names) - {past}
            if len(new := self._appended(set(others) - totals)) == 1:
                found |= dict.fromkeys(sorted(totals), f"{past} + {new.pop()}")
        free = dict.fromkeys(set(self.names) - found.keys(), 1)
        return {name: text for name, text in found.items() if _value(text, free) is not None}

    @property
    def past(self) -> str | None:
        """The name of the length of a decoder's cache."""
        return next((past for past, _, _ in self._growing()), None)

    def derived(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """The sizes that follow from these."""
        found = {name: _value(text, sizes) for name, text in self.formulas.items()}
        return {name: size for name, size in found.items() if size is not None}

    def sizes_in(self, shapes: Mapping[str, Shape]) -> dict[str, int]:
        return {
            name: size
            for key, shape in shapes.items()
            for name, size in zip(names_of(self._graph.inputs[key]), shape, strict=False)
            if name and declared(self._graph.inputs[key]).size is None
        }

    def consistent(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        """The shapes of these inputs, with each dimension that follows from others set so."""
        derived, result = self.derived(self.sizes_in(shapes)), dict(shapes)
        for key, shape in shapes.items():
            if derived.keys() & (names := names_of(self._graph.inputs[key])):
                result[key] = tuple(derived.get(n, x) for n, x in zip(names, shape, strict=True))
        return result

    def _appended(self, names: set[str]) -> set[str]:
        """Which may be the number of new tokens. Some decoders take a fixed number."""
        inputs = self._graph.inputs
        encoders = set(filter(_OF_THE_ENCODER.search, inputs))
        own = names.difference(*(names_of(inputs[key]) for key in encoders))
        kinds = (declared(x) for key, x in inputs.items() if key not in encoders)
        tokens = (x.dims[1] for x in kinds if x.dims and len(x.dims) == 2 and x.dtype.kind == "i")
        return own or {str(count) for count in tokens if count} or names

    def _mask_lengths(self) -> set[str]:
        """The names that only a mask's last axis has. A decoder's own mask spans its cache too."""
        lengths, others = set[str](), set[str]()
        for key, value in self._graph.inputs.items():
            names = names_of(value)
            if "mask" in key.lower() and not _OF_THE_ENCODER.search(key):
                lengths.update(names[-1:])
                names = names[:-1]
            others.update(names)
        return lengths - others

    def _growing(self) -> Iterator[tuple[str, str, list[str]]]:
        """For each input that comes out again with more appended: the name of its length, the
        name of the new length, and the names that the appended length may have.

        Exporters call the new one "total_length", or even "past_length + 1".
        """
        inputs = dict(self._graph.inputs)
        for graph in walk.nested_graphs(self._graph.model.graph):
            outputs = {value.name: names_of(value) for value in graph.output}
            for node in graph.node:
                is_copy = node.op_type in ("Concat", "Identity") and len(node.input) == 1
                if is_copy and node.input[0] in inputs:  # As tracing leaves of a cache object.
                    inputs[node.output[0]] = inputs[node.input[0]]
                if node.op_type == "Concat" and node.input[0] in inputs and len(node.input) == 2:
                    before, after = names_of(inputs[node.input[0]]), outputs.get(node.output[0], ())
                    axis = walk.attribute(node, "axis", 0)
                    if len(before) == len(after) > max(axis, -axis - 1) and before[axis]:
                        others = [n for n in self.names if n not in (*before, after[axis])]
                        if node.input[1] in inputs:
                            others = [n for n in others if n in names_of(inputs[node.input[1]])]
                        yield before[axis], after[axis], others


def _value(formula: str, sizes: Mapping[str, int]) -> int | None:
    """The text is the model's, so it is only parsed, and never run."""

    def of(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](of(node.left), of(node.right))
        if isinstance(node, ast.Constant) and isinstance(node.value, int):
            return node.value
        return sizes[ast.unparse(node)]

    try:
        return of(ast.parse(formula, mode="eval").body) if len(formula) < _LONGEST_FORMULA else None
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
        return None
