"""Tell whether a model computes something else than its original, and where that begins.

With every node wide, and the original's weights wherever rounding has made ours of them, a faithful
conversion gives the original's results.
"""

from collections.abc import Iterator

import numpy as np
from onnx import AttributeProto, NodeProto, TensorProto, defs, helper

from trt_bisect.graph import types, walk
from trt_bisect.judge import Difference, ErrorBound, Flaw, ReferenceFailed
from trt_bisect.search.accuracy.goal import Goal
from trt_bisect.search.accuracy.widening import Widening
from trt_bisect.tensors import Tensors

# A node's result is off if its relative error is this large, with nothing left that rounds.
_OFF = 2e-3
# The error bound leaves room for the worst element. A whole output is never this far off by chance.
_TIMES_TYPICAL = 8
_OF_A_CONVERSION = ("Cast", "Constant", "DequantizeLinear", "Identity", "QuantizeLinear")
_NOT_SETTINGS = (AttributeProto.GRAPH, AttributeProto.TENSOR)


def other_than_original(goal: Goal, sample: int, *, falls_short: bool) -> Flaw | None:
    """Find the first node at which the model computes something else, if it does.

    `falls_short` says that the outputs on that sample are beyond the tolerance.
    """
    graph, session = goal.graph, goal.session
    is_quantised = bool(graph.quantising()) or any("MatMulN" in x.op_type for x in graph.nodes)
    # A model may have been trained further, or pruned. A tolerance of the user's decides that.
    if not falls_short and (is_quantised or session.tolerance.is_given):
        return None
    widening = Widening(goal)
    wide = widening.changed(widening.change(widening.nodes)).model
    kinds = types.infer(graph.model, goal.samples[sample]).values()
    has_bf16 = any(each.element == TensorProto.BFLOAT16 for each in kinds)
    bound = ErrorBound(
        session.reference,
        goal.source.model,
        goal.given(sample),
        "bf16" if has_bf16 else "fp16",
        expected=goal.expected[sample],
    )
    try:
        actual = session.reference.run(wide, goal.samples[sample] | goal.given(sample))
        # A converter also clamps tiny weights, which is no other model while the bound holds.
        off = _first_off(bound, actual, by_norm=not goal.pairing.unlike)
    except ReferenceFailed:
        return None
    if not off:
        return None
    errors = goal.along(wide, sample, by_flags=False)
    for index, node in enumerate(graph.nodes):
        error = errors.get(node.name)
        if node.op_type in _OF_A_CONVERSION or (error is not None and error < _OFF):
            continue
        if cause := "; ".join(_differences(goal, index)):
            return Flaw("original", node, cause)
        # What is left of quantisation, or a constant in a body, may be all that differs.
        if error is not None and not is_quantised and not walk.holds_nodes(graph.model, node):
            return Flaw("original", node, f"its result has a relative error of {error:.2g}")
    if is_quantised or any(walk.holds_nodes(graph.model, node) for node in graph.nodes):
        return None
    # The node that differs has no counterpart to be measured against.
    return Flaw(
        "original", None, f"'{off.tensor}' has a relative error of {off.relative_error:.2g}"
    )


def _first_off(bound: ErrorBound, actual: Tensors, *, by_norm: bool) -> Difference | None:
    """Find an output that is beyond the bound or, `by_norm`, far beyond what rounding gives."""
    found = bound.measure(actual).values()
    if wrong := next((each for each in found if each.is_wrong), None):
        return wrong
    far = [x for x in found if by_norm and not x.is_discrete and x.relative_error >= _OFF]
    typical = bound.typical_error() if far else {}
    known = (each for each in far if each.tensor in typical)
    return next(
        (x for x in known if x.relative_error > _TIMES_TYPICAL * typical[x.tensor][1]), None
    )


def _differences(goal: Goal, index: int) -> Iterator[str]:
    """Say how a node differs from its counterpart in the original."""
    node, other = goal.graph.nodes[index], goal.pairing.counterpart(index)
    for name in (each for each in node.input if each in goal.pairing.unlike):
        yield f"its weight '{name}' differs by more than rounding"
    if other is None:
        writers = (goal.source.nodes[i] for i in goal.source.producers(node.output))
        if (writer := next(writers, None)) and not goal.graph.quantising():
            yield f"the original has {writer.op_type} there"
        return
    ours, theirs = _settings(node), _settings(other)
    for name in (each for each in ours | theirs if ours.get(each) != theirs.get(each)):
        new, old = (each.get(name, "not set") for each in (ours, theirs))
        yield f"{name} is {new} here, and {old} in the original"
    if _inner_nodes(node) != _inner_nodes(other):
        yield "its body has other nodes"


def _settings(node: NodeProto) -> dict[str, str]:
    """Give a node's attributes as text, with the defaults of those that it does not set."""
    known = defs.get_schema(node.op_type).attributes if defs.has(walk.op(node)) else {}
    defaults = (each.default_value for each in known.values() if each.default_value.name)
    plain = (each for each in (*defaults, *node.attribute) if each.type not in _NOT_SETTINGS)
    values = {each.name: helper.get_attribute_value(each) for each in plain}
    return {
        name: str(np.float32(x)) if isinstance(x, float) else repr(x).removeprefix("b")
        for name, x in values.items()
    }


def _inner_nodes(node: NodeProto) -> list[tuple[str, dict[str, str]]]:
    inner = (x for body in walk.bodies(node) for x in walk.nested_nodes(body.node))
    return [(x.op_type, _settings(x)) for x in inner if x.op_type not in _OF_A_CONVERSION]
