"""Whole-model edits. Each returns a new model."""

import re
from collections.abc import Iterable, Mapping

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, inliner, numpy_helper

from trt_bisect.graph import external, walk
from trt_bisect.graph.cut import declare
from trt_bisect.graph.emitter import Emitter
from trt_bisect.tensors import Array, Tensors

NARROW_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
FLOATS = (TensorProto.FLOAT, *NARROW_FLOATS)
# The attributes through which ops choose an element type.
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision", "stash_type")


def copy(model: ModelProto) -> ModelProto:
    result = ModelProto()
    result.CopyFrom(model)
    return result


def import_standard_ops(model: ModelProto, opset: int) -> None:
    """Import ONNX's own domain, in place, if the model has only ops of others so far."""
    if not any(each.domain in walk.STANDARD_DOMAINS for each in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", opset))


def mark(model: ModelProto, tensors: Iterable[ValueInfoProto]) -> ModelProto:
    """Add tensors to the outputs."""
    result = copy(model)
    present = {value.name for value in model.graph.output}
    result.graph.output.extend(value for value in tensors if value.name not in present)
    return result


def with_shapes(model: ModelProto, tensors: Iterable[str]) -> tuple[ModelProto, dict[str, str]]:
    """Add each tensor's shape to the outputs, and give the output for each."""
    result, out = copy(model), Emitter(unused_prefix(model, "shape"))
    outputs = {name: out.emit("Shape", name) for name in tensors}
    result.graph.node.extend(out.nodes)
    result.graph.output.extend(ValueInfoProto(name=name) for name in outputs.values())
    return result, outputs


def pin(model: ModelProto, values: Mapping[str, Array]) -> tuple[ModelProto, Tensors]:
    """Make nodes read the given values in place of the computed ones, through new inputs.

    The tensors are still computed under their own names, so as outputs they show what each
    node makes of pinned inputs.
    """
    result = copy(model)
    read = {name for node in model.graph.node for name in walk.reads(node)}
    prefix = unused_prefix(model, "pinned")
    renames = {name: prefix + name for name in values if name in read}
    for node in result.graph.node:
        walk.rename_reads(node, renames)
    feeds = {new: values[old] for old, new in renames.items()}
    result.graph.input.extend(declare(name, array, array.shape) for name, array in feeds.items())
    return result, feeds


def before_pinning(name: str) -> str:
    """The tensor that one of `pin`'s inputs stands for. Any other name stays as it is."""
    return re.sub("^_*pinned/", "", name)


def override(model: ModelProto, values: Mapping[str, Array]) -> tuple[ModelProto, Tensors]:
    """As `pin`, but the outputs show the given values too."""
    result, feeds = pin(model, values)
    prefix = unused_prefix(result, "given")
    shown = {value.name for value in model.graph.output}.intersection(values)
    for node in list(result.graph.node):
        for slot, name in enumerate(node.output):
            if name in shown:
                node.output[slot] = f"{prefix}unused/{name}"
                feeds[prefix + name] = array = values[name]
                result.graph.input.append(declare(prefix + name, array, array.shape))
                result.graph.node.append(helper.make_node("Identity", [prefix + name], [name]))
    return result, feeds


def pad(model: ModelProto) -> ModelProto:
    """Put an Identity node after each input and before each output."""
    result, prefix = copy(model), unused_prefix(model, "padding")
    graph = result.graph
    renames = {value.name: prefix + value.name for value in graph.input}
    nodes = [helper.make_node("Identity", [old], [new], new) for old, new in renames.items()]
    for node in graph.node:
        walk.rename_reads(node, renames)
        nodes.append(node)
    for value in graph.output:
        source, value.name = value.name, f"{prefix}out/{value.name}"
        nodes.append(helper.make_node("Identity", [source], [value.name], value.name))
    del graph.node[:]
    graph.node.extend(nodes)
    return result


def inline_functions(model: ModelProto) -> ModelProto:
    """ONNX's inliner drops a function's default attributes, so write them into each call first."""
    result = copy(model)
    defaults = {(each.domain, each.name): each.attribute_proto for each in model.functions}
    for node in walk.every_node(result):
        given = {each.name for each in node.attribute}
        node.attribute.extend(
            each for each in defaults.get((node.domain, node.op_type), ()) if each.name not in given
        )
    return inliner.inline_local_functions(result)


def widen(model: ModelProto) -> ModelProto:
    """Turn FP16 and BF16 into FP32, so that a reference neither rounds nor overflows.

    Shape annotations go too: the reference has no use for them, and rejects stale ones.
    """
    result = copy(model)
    for graph in walk.every_graph(result):
        del graph.value_info[:]
        for value in (*graph.input, *graph.output):
            if value.type.tensor_type.elem_type in NARROW_FLOATS:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
        for weight in graph.initializer:
            if not external.is_external(weight):
                _widen_tensor(weight)
    for value in result.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    for function in result.functions:
        del function.value_info[:]
    for node in walk.every_node(result):
        widen_attributes(node)
    _cast_external_weights(result)
    return result


def widen_attributes(node: NodeProto) -> None:
    """In place."""
    for each in node.attribute:
        if each.name in _TYPE_ATTRIBUTES and each.i in NARROW_FLOATS:
            each.i = TensorProto.FLOAT
        elif each.HasField("t"):
            _widen_tensor(each.t)


def unused_prefix(model: ModelProto, word: str) -> str:
    """A prefix that no tensor name in the model has."""
    names = [name for node in walk.every_node(model) for name in (*node.input, *node.output)]
    names += walk.given_names(model.graph)
    prefix = word + "/"
    while any(name.startswith(prefix) for name in names):
        prefix = "_" + prefix
    return prefix


def _cast_external_weights(model: ModelProto) -> None:
    """Widen the weights in files as the model runs, each just before its first use.

    So only one is wide at a time. Of a table that a Gather reads, only the chosen rows are.
    """
    narrow = {x.name: x for x in external.weights(model) if x.data_type in NARROW_FLOATS}
    if not narrow:
        return
    out, waiting = Emitter(unused_prefix(model, "narrow")), dict(narrow)
    for weight in narrow.values():
        weight.name = out.fresh()

    def widen_all(names: Iterable[str]) -> None:
        for name in filter(waiting.__contains__, names):
            out.emit("Cast", waiting.pop(name).name, result=name, to=TensorProto.FLOAT)

    for node in model.graph.node:
        table = narrow.get(node.input[0]) if walk.op(node) == "Gather" else None
        if table and table.data_type == TensorProto.FLOAT16:
            result, node.input[0], node.output[0] = node.output[0], table.name, out.fresh()
            out.nodes.append(node)
            out.emit("Cast", node.output[0], result=result, to=TensorProto.FLOAT)
        else:
            widen_all(walk.reads(node))
            out.nodes.append(node)
    widen_all(value.name for value in model.graph.output)
    del model.graph.node[:]
    model.graph.node.extend(out.nodes)


def _widen_tensor(tensor: TensorProto) -> None:
    if tensor.data_type in NARROW_FLOATS:
        wide = numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
