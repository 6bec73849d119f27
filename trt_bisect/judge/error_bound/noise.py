"""Rewrite a model so that it perturbs each operand and result as rounding might.

Running it several times shows how far each element can move. That follows cancellation,
long sums and near ties through the real computation, which no fixed tolerance can.
"""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, version_converter

from trt_bisect.backends.base import Arithmetic
from trt_bisect.graph import edit, types, walk
from trt_bisect.graph.index import FOURIER_OPS, SHAPE_OPS, Graph, reachable
from trt_bisect.judge import int8
from trt_bisect.judge.error_bound import rounding, running_sum
from trt_bisect.judge.error_bound.light import LightPerturber
from trt_bisect.judge.error_bound.masks import Masks, huge_tensors
from trt_bisect.judge.error_bound.partial_sums import PartialSum, partial_sum
from trt_bisect.judge.error_bound.perturb import Perturber
from trt_bisect.judge.error_bound.rounding import Slack
from trt_bisect.judge.error_bound.weights import LargeWeights
from trt_bisect.tensors import Array, Shape

# The strength at which the noise has the same spread as rounding to nearest.
REALISTIC = 0.6
# The mean loss from truncation, as a part of Slack.truncation.
REALISTIC_TRUNCATION = 0.72
# From this operand on, a float decides a shape, an index or a mask. If it comes from shapes and
# constants alone it is meant to be exact, and noise on it would break the model.
_SHAPING = {"Ceil": 0, "Equal": 0, "Floor": 0, "OneHot": 0, "Range": 0, "Resize": 1, "Upsample": 1}
# But a table of more elements than a shape has, such as T5's position buckets, rounds at these.
_MOST_DIMENSIONS = 8
_APPROXIMATE = ("Cos", "Exp", "Log", "Pow", "Sin", "Sqrt")
_ROUNDED_IF_NARROW = ("Div", "Mul", "Reciprocal")
_TRUE_IF_EQUAL = ("Equal", "GreaterOrEqual", "LessOrEqual")
_OLDEST_OPSET = 7  # The first with Sin, and with broadcasting.


class NoisyModel:
    def __init__(
        self,
        model: ModelProto,
        inputs: Mapping[str, Array],
        precision: Arithmetic,
        *,
        to_share: bool = False,
        sums_in_fp16: bool = False,
        scales: int8.Scales | None = None,
        light_at: Mapping[str, Shape] | None = None,
    ) -> None:
        """Make the noisy copy.

        `to_share` asks for draws that are the same in any session, if that can be had. `light_at`
        asks for a light draw, and gives the shapes of the tensors.
        """
        model = _in_plain_ops(model, inputs, sums_in_fp16=sums_in_fp16)
        self._known = types.infer(model, inputs)
        self._precision, self._sums_in_fp16 = precision, sums_in_fp16
        source = Graph(model)
        self._scales = _int8_scales(source, scales, self._known) if scales else {}
        self._computed = {name for node in walk.every_node(model) for name in node.output}
        self._steady = _steady_tensors(source, self._known)
        nodes, fixed = list(walk.every_node(model)), source.data_free(shapes=True)
        self.has_poles = any(rounding.has_pole(node, fixed) for node in nodes)
        unsteady = (node for node in nodes if self._steady.isdisjoint(node.output))
        self.is_smooth = not any(rounding.can_jump(node, self._known) for node in unsteady)
        self._large, self._shapes = LargeWeights(source, self._known, precision), light_at or {}
        self._owed: dict[str, Slack | None] = {}
        """The noise that large weights were spared on their way, and that their readers get."""
        # A weight seldom matters here, so only the draws with sums in FP16 read them.
        losing = self._losing_terms(model, fixed, source.weights if sums_in_fp16 else {})
        self.running_sums = losing if sums_in_fp16 or light_at is not None else set()
        """The results of the products that are also summed in FP16."""
        self.after_running_sums = _after(source, lambda x: self.running_sums & {*x.output})
        self.after_fp16_sums = _after(source, lambda x: self._may_sum_in_fp16(x, losing))
        """The tensors that a sum in FP16 could move."""
        terms = edit.unused_prefix(model, "noise"), walk.opset(model)
        self._perturber = (
            LightPerturber(*terms)
            if light_at is not None
            else Perturber(*terms, prefers_table=to_share)
        )
        self.controls = self._perturber.controls
        noisy = edit.widen(model)
        self._huge = huge_tensors(noisy)
        self._rewrite(noisy.graph, Masks(inputs, self._known))
        self.depends_on_order = any(each.depends_on_order for each in self._perturber.sums)
        self.can_be_shared = not self._perturber.has_state
        self.is_exact, self.truncates = not self._perturber.count, self._perturber.truncates
        edit.import_standard_ops(noisy, walk.opset(model))
        self._perturber.finish(noisy.graph)
        self.graph = Graph(noisy)

    def long_sums_behind(self, name: str) -> list[int]:
        """Give the numbers of the long sums that a tensor depends on, as `Summing` counts them."""
        graph = self.graph
        read = {x for index in graph.ancestors(graph.producers([name])) for x in graph.reads[index]}
        return [number for number, each in enumerate(self._perturber.long_sums) if each in read]

    def _rewrite(self, graph: GraphProto, outer: Masks, *, is_body: bool = False) -> None:
        masks = outer.inside(graph, is_body=is_body)
        nodes: list[NodeProto] = []
        carried: dict[str, Slack] = {}
        stored: dict[str, str] = {}
        for node in graph.node:
            for body in walk.bodies(node):
                self._rewrite(body, masks, is_body=True)
            self._perturber.nodes, self._perturber.is_in_body = nodes, is_body
            if not masks.is_exact(node) and self._steady.isdisjoint(node.output):
                outputs = list(node.output)
                self._rewrite_node(node, carried, stored)
                self._quantise_results(outputs)
            else:
                nodes.append(node)
        del graph.node[:]
        graph.node.extend(nodes)

    def _rewrite_node(
        self, node: NodeProto, carried: dict[str, Slack], stored: dict[str, str]
    ) -> None:
        """Add a node to the noisy copy, with noise on its operands and results.

        `carried` is the noise that tensors already have. `stored` names the one noisy copy of a
        tensor that all exact ops read, so that what is exactly equal stays so.
        """
        known, out, exact = self._known, self._perturber, rounding.is_exact(node)
        inputs, outputs = list(node.input), list(node.output)
        operands = [
            rounding.operand_slack(node, slot, known, self._precision)
            for slot in range(len(inputs))
        ]
        partial = self._fp16_sum(node) if self._sums_in_fp16 else None
        results = [rounding.result_slack(node, name, known, self._precision) for name in outputs]
        # INT8 scales need each weight's own value.
        error = None if self._scales else self._spare_large_weights(node, operands, results)
        for slot, (name, slack) in enumerate(zip(inputs, operands, strict=True)):
            if not slack:
                continue
            if exact and name in stored:
                node.input[slot] = stored[name]
            elif not _covers(carried.get(name), slack):
                node.input[slot] = self._perturb(node.input[slot], name, slack)
            if exact:
                stored[name] = node.input[slot]
                carried |= dict.fromkeys(outputs, slack)
        for slot, name in enumerate(inputs):
            if name in self._scales and name not in self._computed:
                node.input[slot] = out.quantise(node.input[slot], self._scales[name], known[name])
        out.nodes.append(node)
        product = node  # From here on, `node` is whichever writes the result.
        if partial and outputs[0] in known:
            out.sum_in_fp16(product, partial, known[outputs[0]])
            node = out.nodes[-1]
        if error or self.running_sums.intersection(outputs):
            node.output[0] = out.fresh()
            error = error or out.long_sum_error(product, self._kind(outputs[0]))
            out.emit("Add", node.output[0], error, result=outputs[0])
            node = out.nodes[-1]
        if walk.op(product) in FOURIER_OPS and results[0]:
            node.output[0] = out.fresh()
            out.smear(node.output[0], known[outputs[0]], outputs[0])
            node = out.nodes[-1]
        if walk.op(node) == "Range" and self._element(outputs[0]) == TensorProto.FLOAT:
            node.output[0] = out.fresh()
            out.accumulate(node.output[0], inputs[0], inputs[2])
            out.nodes[-1].output[0] = outputs[0]
        for slot, (name, slack) in enumerate(zip(outputs, results, strict=True)):
            if slack:
                node.output[slot] = out.fresh()
                self._perturb(node.output[slot], name, slack)
                out.nodes[-1].output[0], carried[name] = name, slack
        if walk.op(node) in _TRUE_IF_EQUAL and inputs[0] in known:
            kind = known[inputs[0]]
            if slack := rounding.storage_slack(kind.element, self._precision):
                node.output[0] = out.fresh()
                close = out.nearly_equal(node.input[0], node.input[1], slack, kind)
                out.nodes.append(helper.make_node("Or", [node.output[0], close], outputs))

    def _spare_large_weights(
        self, node: NodeProto, operands: list[Slack | None], results: list[Slack | None]
    ) -> str | None:
        """Move a large weight's slack to what the node makes of it, changing all three in place.

        For a product, it may give a tensor to add to the result.
        """
        large, op = self._large, walk.op(node)
        if op not in SHAPE_OPS:
            operands[:] = map(rounding.coarser, operands, map(self._owed.get, node.input))
        if any(name in large for name in node.output):
            self._owed[node.output[0]] = rounding.coarser(operands[0], results[0])
            operands[0] = results[0] = None
        elif op == "Gather" and node.input[0] in large:
            operands[0], results[0] = None, operands[0]
        elif (channels := large.channels(node)) and (first := operands[0]) and operands[1]:
            weight, element = operands[1], self._element(node.input[1])
            operands[:2] = replace(first, truncation=first.truncation + weight.truncation), None
            return self._perturber.weight_error(node, weight.relative, channels, element)
        return None

    def _perturb(self, source: str, name: str, slack: Slack) -> str:
        """Add noise to `source`, which holds the model's tensor `name`."""
        return self._perturber.perturb(source, slack, self._kind(name), name in self._huge)

    def _kind(self, name: str) -> types.TensorType:
        kind = self._known[name]
        return replace(kind, dims=self._shapes[name]) if name in self._shapes else kind

    def _quantise_results(self, names: list[str]) -> None:
        out = self._perturber
        for name in (each for each in names if each in self._scales):
            writer = next(node for node in reversed(out.nodes) if name in node.output)
            writer.output[list(writer.output).index(name)] = exact = out.fresh()
            out.quantise(exact, self._scales[name], self._known[name])
            out.nodes[-1].output[0] = name

    def _fp16_sum(self, node: NodeProto) -> PartialSum | None:
        return fp16_sum(node, self._known, self._precision)

    def _losing_terms(
        self, model: ModelProto, fixed: set[str], weights: Mapping[str, TensorProto]
    ) -> set[str]:
        """Name the results of the products whose sum in FP16 may lose its small terms."""
        nodes = walk.every_node(model) if walk.opset(model) >= running_sum.FIRST_OPSET else ()
        known = self._known | {name: self._kind(name) for name in self._shapes.keys() & self._known}
        return {
            node.output[0]
            for node in nodes
            if _reads_fp16(node, self._known, self._precision)
            and node.output[0] in self._known
            and running_sum.may_lose_terms(node, known, fixed, weights)
        }

    def _may_sum_in_fp16(self, node: NodeProto, losing: set[str]) -> bool:
        if walk.op(node) in running_sum.HOLDERS:
            return _reads_fp16(node, self._known, self._precision)
        return bool(self._fp16_sum(node) or losing.intersection(node.output))

    def _element(self, name: str) -> int:
        return self._known[name].element if name in self._known else TensorProto.UNDEFINED


def _after(graph: Graph, holds: Callable[[NodeProto], object]) -> set[str]:
    """Name the tensors that depend on a node for which that holds, even on one in a body."""
    first = (i for i, x in enumerate(graph.nodes) if any(map(holds, walk.nested_nodes([x]))))
    return {name for index in graph.descendants(first) for name in graph.writes[index]}


def _in_plain_ops(
    model: ModelProto, inputs: Mapping[str, Array], *, sums_in_fp16: bool
) -> ModelProto:
    """Bring out the nodes that need noise, and raise the opset to one that can write it."""
    model = edit.inline_functions(model) if model.functions else model
    model = running_sum.with_mat_muls(model, inputs) if sums_in_fp16 else model
    oldest = running_sum.FIRST_OPSET if sums_in_fp16 else _OLDEST_OPSET
    if walk.opset(model) < oldest:
        with contextlib.suppress(RuntimeError, version_converter.ConvertError):
            return version_converter.convert_version(model, oldest)
    return model


def fp16_sum(
    node: NodeProto, known: Mapping[str, types.TensorType], precision: Arithmetic
) -> PartialSum | None:
    found = partial_sum(node, known)
    return found if found and _reads_fp16(node, known, precision, found.slot) else None


def _reads_fp16(
    node: NodeProto, known: Mapping[str, types.TensorType], precision: Arithmetic, slot: int = 0
) -> bool:
    kind = known.get(node.input[slot]) if node.input else None
    element = kind.element if kind else TensorProto.UNDEFINED
    return element != TensorProto.DOUBLE and rounding.may_be_fp16(element, precision)


def spared(
    graph: Graph, inputs: Mapping[str, Array], known: Mapping[str, types.TensorType]
) -> set[str]:
    """Find the tensors of the main graph whose nodes get no noise."""
    masks = Masks(inputs, known).inside(graph.model.graph, is_body=False)
    exact = (name for node in graph.nodes if masks.is_exact(node) for name in node.output)
    return _steady_tensors(graph, known).union(exact)


def _int8_scales(
    graph: Graph, scales: int8.Scales, known: Mapping[str, types.TensorType]
) -> dict[str, Array]:
    names = {name for node in walk.every_node(graph.model) for name in (*node.input, *node.output)}
    own = {name: x for name in names if (x := scales.get(edit.before_pinning(name)))}
    for node in reversed(graph.nodes):  # Each part of a Concat may be written in the whole's scale.
        if node.op_type == "Concat" and node.output[0] in own:
            own |= {name: max(own.get(name, 0), own[node.output[0]]) for name in node.input}
    found = int8.weight_scales(graph, own) | {n: np.array(x, np.float32) for n, x in own.items()}
    return {n: x for n, x in found.items() if n in known and known[n].element in edit.FLOATS}


def _covers(carried: Slack | None, wanted: Slack) -> bool:
    """Say whether the noise that the producer added stands for the consumer's too."""
    return carried is not None and carried.relative >= wanted.relative and not wanted.truncation


def _rounds_a_table(node: NodeProto, known: Mapping[str, types.TensorType]) -> bool:
    result = known.get(node.output[0]) if node.output else None
    if not result or (result.size or 0) <= _MOST_DIMENSIONS:
        return False
    is_narrow = result.element in edit.NARROW_FLOATS
    return walk.op(node) in _APPROXIMATE or (is_narrow and walk.op(node) in _ROUNDED_IF_NARROW)


def _steady_tensors(graph: Graph, known: Mapping[str, types.TensorType]) -> set[str]:
    """Find the tensors in arithmetic on shapes and constants that ends in a size, index or mask."""
    tables = {i for i, node in enumerate(graph.nodes) if _rounds_a_table(node, known)}
    free = graph.data_free(shapes=True, without=tables)
    ends = []
    for index, node in enumerate(graph.nodes):
        first = _SHAPING.get(graph.op(index))
        result = known.get(node.output[0]) if node.output else None
        if graph.op(index) == "Cast" and result and result.dtype.kind in "iub":
            first = 0
        if first is not None:
            results = () if graph.op(index) == "Range" else node.output
            ends += [name for name in (*node.input[first:], *results) if name in free]
    nodes = reachable(
        graph.producers(ends), lambda i: graph.producers(free.intersection(graph.reads[i]))
    )
    return {name for index in nodes for name in graph.writes[index]}
