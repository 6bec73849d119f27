"""Edits inside If, Loop and Scan bodies, in the manner of `rewire`."""

from collections.abc import Iterator

from onnx import (
    ModelProto,
    helper,
)

from trt_bisect.graph import rewire, walk


def inner_operands(model: ModelProto) -> Iterator[tuple[str, str]]:
    """Each tensor that a node in a body writes, with each operand of that node, last first."""
    for body in walk.nested_graphs(model.graph)[1:]:
        for node in reversed(body.node):
            yield from ((node.output[0], operand) for operand in walk.reads(node))


def bypass_inner(result: str, operand: str, model: ModelProto) -> None:
    """In any body with a node that makes `result` of `operand`, use the operand as it is."""
    for body in walk.nested_graphs(model.graph)[1:]:
        node = rewire.writer(body, result)
        if node is None or operand not in walk.reads(node):
            continue
        outputs = {value.name for value in body.output}
        if result in outputs and (operand in outputs or not rewire.writer(body, operand)):
            # Each output of a body must be written by a node of that body.
            node.CopyFrom(helper.make_node("Identity", [operand], [result], f"{result}/Identity"))
        else:
            rewire.replace_uses(body, result, operand)
        rewire.drop_unused(body)
        forget_sizes(model)
        return


def forget_sizes(model: ModelProto) -> None:
    """Keep only the ranks that bodies declare, since an edit may change their sizes."""
    for body in walk.nested_graphs(model.graph)[1:]:
        del body.value_info[:]
        for value in (*body.input, *body.output):
            for dim in value.type.tensor_type.shape.dim:
                if dim.dim_value != 1:  # A condition may be declared as one element.
                    dim.Clear()
