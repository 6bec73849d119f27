"""Turn an FP32 model into an FP16 or BF16 one. `edit.widen` goes the other way."""

import contextlib
from collections.abc import Container, Iterator, Mapping

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, defs, helper, numpy_helper, version_converter

from trt_bisect.graph import edit, external, patch, types, walk
from trt_bisect.graph.index import PRODUCT_OPS, Graph
from trt_bisect.graph.types import TensorType
from trt_bisect.tensors import FP16_MAX, Array, cast

ELEMENTS = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
# The first in which Conv, pooling and most other ops take BF16.
_BF16_OPSET = 22
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
_DECIDING_OPS = ("Cast", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_LEAST_FP16 = 2.0**-24


def flattened(model: ModelProto) -> ModelProto:
    """Give the model with its functions inlined, and a name of its own for each node in a body."""
    if not model.functions and len(walk.nested_graphs(model.graph)) == 1:
        return model
    return _named_apart(edit.inline_functions(model))


def ready_for(model: ModelProto, element: int) -> ModelProto:
    """Give an FP32 model as `converted` needs it: flat, and at an opset that has the type."""
    model = flattened(model)
    if element == TensorProto.BFLOAT16 and walk.opset(model) < _BF16_OPSET:
        # If that fails, the ops that lack the type stay in FP32.
        with contextlib.suppress(RuntimeError, ValueError, version_converter.ConvertError):
            return _at_opset(model, _BF16_OPSET)
    return model


def converted(
    model: ModelProto, element: int, known: Mapping[str, TensorType]
) -> tuple[ModelProto, list[str]]:
    """Convert a flat model, with Casts at its ends. Also names the nodes that must stay in FP32."""
    floats = {name for name, kind in known.items() if kind.element == TensorProto.FLOAT}
    staying, opset = list(_staying(Graph(model), element, floats)), walk.opset(model)
    nodes = list(walk.nested_nodes(model.graph.node))
    exact = {name for node in nodes if node.name in staying for name in node.input}
    exact.update(node.input[slot] for node in nodes for slot in patch.fp32_slots(node, opset))
    # A Constant that only such nodes need is never rounded.
    constants = [x for x in nodes if x.op_type == "Constant" and exact.intersection(x.output)]
    kept = {*staying, *(node.name for node in constants)}
    result = _retyped(model, element, kept)
    renames, entries = _keep_ends(result, model, element)
    edit.import_standard_ops(result, opset)
    kept.update(node.name for node in entries if node.input[0] in exact)
    narrow = {**known, **{renames.get(name, name): TensorType(element, None) for name in floats}}
    narrow |= {name: known[name] for name in renames}
    stored = (x for each in walk.nested_graphs(model.graph) for x in each.initializer)
    weights = {x.name: external.to_array(x) for x in stored if x.name in exact}
    return patch.in_fp32(result, kept, narrow, weights), staying


def in_fp16(model: ModelProto) -> ModelProto | None:
    """Copy a model into FP16, its ends too. None if it has nothing in FP32, or would be invalid."""
    if any(map(external.is_external, model.graph.initializer)):
        return None
    nodes, opset = list(walk.every_node(model)), walk.opset(model)
    exact = {node.input[slot] for node in nodes for slot in patch.fp32_slots(node, opset)}
    writers = {node.name for node in nodes if exact.intersection(node.output)}
    result = _retyped(model, TensorProto.FLOAT16, writers, exact)
    return result if result != model and types.passes_checker(result) else None


def narrowed(array: Array, element: int) -> Array:
    """Give the values in that type. Those that are too large, as in a mask, stay finite."""
    dtype = helper.tensor_dtype_to_np_dtype(element)
    most = FP16_MAX if element == TensorProto.FLOAT16 else 2.0**127
    result = cast(np.where(np.isinf(array), array, array.clip(-most, most)), dtype)
    if array.size == 1 and array.item() and not result.item():  # An epsilon must not vanish.
        return cast(np.copysign(_LEAST_FP16, array), dtype)
    return result


def _staying(graph: Graph, element: int, floats: Container[str]) -> Iterator[str]:
    """Name the nodes that cannot take the type, and those that compute sizes or indices.

    FP16 holds whole numbers only up to 2048, and BF16 up to 256, which no sample need show.
    """
    free, opset = graph.data_free(shapes=True), walk.opset(graph.model)
    settings = (x.input[n] for x in graph.nodes for n in patch.fp32_slots(x, opset))
    before = graph.ancestors(graph.producers(name for name in settings if name in free))
    exact = {name for index in before for name in graph.writes[index] if name in free}
    exact |= _counted(graph, free - graph.data_free(shapes=False), floats)
    exact |= _indexing(graph, floats)
    for node in walk.nested_nodes(graph.model.graph.node):
        # Sequences stay in FP32, since they cannot hold BF16, and have one type throughout.
        is_sequence = node.op_type.startswith(("Sequence", "Optional")) or "ToSeq" in node.op_type
        has_floats = any(name in floats for name in (*node.input, *node.output))
        is_exact = node.op_type != "Constant" and not exact.isdisjoint(node.output)
        is_barred = is_exact or not _takes(node, element, floats, opset)
        if is_sequence or node.op_type == "ConcatFromSequence" or (has_floats and is_barred):
            yield node.name


def _counted(graph: Graph, sizes: Container[str], floats: Container[str]) -> set[str]:
    """Find the results of arithmetic on floats that were made from a size or a position."""
    found: set[str] = set()
    for node, reads, writes in zip(graph.nodes, graph.reads, graph.writes, strict=True):
        begins = node.op_type == "Range" or (node.op_type == "Cast" and reads[0] not in floats)
        goes_on = any(name in found and name in floats for name in reads)
        if (begins or goes_on) and all(name in sizes for name in writes):
            found.update(writes)
    return found


def _indexing(graph: Graph, floats: Container[str]) -> set[str]:
    """Find the results on the way to an integer or a comparison, where no product comes before.

    Behind a product the values are rounded anyway, and only the tolerance can judge them.
    """
    rounded: set[str] = set()
    for node, reads, writes in zip(graph.nodes, graph.reads, graph.writes, strict=True):
        has_product = any(walk.op(each) in PRODUCT_OPS for each in walk.nested_nodes([node]))
        if has_product or not rounded.isdisjoint(reads):
            rounded.update(name for name in writes if name in floats)
    found: set[str] = set()
    for index in reversed(range(len(graph.nodes))):
        reads, writes = graph.reads[index], graph.writes[index]
        decides = graph.op(index) in _DECIDING_OPS and writes[0] not in floats
        if (decides and rounded.isdisjoint(reads)) or any(x in found for x in writes):
            found.update(name for name in reads if name in floats)
            found.update(writes if decides else ())
    return found


def _takes(node: NodeProto, element: int, floats: Container[str], opset: int) -> bool:
    """Say whether a node's op has the type wherever it has FP32 now, its settings aside."""
    if node.domain not in walk.STANDARD_DOMAINS or not defs.has(node.op_type, opset):
        return False
    if node.op_type.lower().endswith("quantizelinear") or node.op_type == "BitCast":
        return False
    schema, settings = defs.get_schema(node.op_type, opset), patch.fp32_slots(node, opset)
    wanted = f"tensor({TensorProto.DataType.Name(element).lower()})"
    operands = [x if slot not in settings else "" for slot, x in enumerate(node.input)]
    return 0 not in settings and all(
        wanted in formals[min(slot, len(formals) - 1)].types
        for names, formals in ((operands, schema.inputs), (node.output, schema.outputs))
        for slot, name in enumerate(names)
        if name in floats
    )


def _retyped(
    model: ModelProto, element: int, nodes: Container[str], tensors: Container[str] = ()
) -> ModelProto:
    """Put the type in the place of FP32, but for those nodes' attributes and those tensors."""
    result = edit.copy(model)
    for graph in walk.every_graph(result):
        for value in (
            x for x in (*graph.input, *graph.output, *graph.value_info) if x.name not in tensors
        ):
            if value.type.tensor_type.elem_type == TensorProto.FLOAT:
                value.type.tensor_type.elem_type = element
        for weight in (each for each in graph.initializer if each.name not in tensors):
            _narrow_tensor(weight, element)
    # A Cast that is kept wide gives the narrow value too.
    for node in (x for x in walk.every_node(result) if x.name not in nodes or x.op_type == "Cast"):
        if node.op_type == "ConstantOfShape" and not node.attribute:  # FP32 by default.
            node.attribute.append(
                helper.make_attribute("value", numpy_helper.from_array(np.zeros(1, "f4")))
            )
        if node.op_type in ("RandomNormal", "RandomUniform") and not walk.attribute(node, "dtype"):
            node.attribute.append(helper.make_attribute("dtype", TensorProto.FLOAT))
        for each in node.attribute:
            if each.name in ("value_float", "value_floats") and not each.ref_attr_name:
                array = np.array(helper.get_attribute_value(each), np.float32)
                each.CopyFrom(helper.make_attribute("value", numpy_helper.from_array(array)))
            if each.HasField("t"):
                _narrow_tensor(each.t, element)
            elif each.name in _TYPE_ATTRIBUTES and each.i == TensorProto.FLOAT:
                each.i = element
    return result


def _narrow_tensor(tensor: TensorProto, element: int) -> None:
    if tensor.data_type == TensorProto.FLOAT:
        value = narrowed(external.to_array(tensor), element)
        tensor.CopyFrom(numpy_helper.from_array(value, tensor.name))


def _keep_ends(
    result: ModelProto, model: ModelProto, element: int
) -> tuple[dict[str, str], list[NodeProto]]:
    """Give a retyped model its FP32 inputs and outputs back.

    Gives the narrow tensor that stands for each, and the Casts of the inputs.
    """
    graph, prefix = result.graph, edit.unused_prefix(model, "narrow")
    ends = (*model.graph.input, *model.graph.output)
    renames = {
        x.name: prefix + x.name for x in ends if types.declared(x).element == TensorProto.FLOAT
    }
    given = {value.name for value in graph.input}
    for node in graph.node:
        walk.rename_reads(node, renames)
        node.output[:] = [renames.get(name, name) for name in node.output]
    for each in (*graph.initializer, *graph.value_info):
        each.name = renames.get(each.name, each.name)
    entries, exits = [], []
    for name, inner in renames.items():
        if name in given:
            entries.append(helper.make_node("Cast", [name], [inner], f"{inner}/Cast", to=element))
        else:
            exits.append(
                helper.make_node("Cast", [inner], [name], f"{inner}/Cast", to=TensorProto.FLOAT)
            )
    nodes = [*entries, *graph.node, *exits]
    del graph.node[:], graph.input[:], graph.output[:]
    graph.node.extend(nodes)
    graph.input.extend(model.graph.input)
    graph.output.extend(model.graph.output)
    return renames, entries


def _at_opset(model: ModelProto, opset: int) -> ModelProto:
    """Convert a model to an opset. The converter drops the nodes' metadata, which is put back."""
    result = version_converter.convert_version(model, opset)
    before = {node.name: node for node in walk.nested_nodes(model.graph.node)}
    for node in (x for x in walk.nested_nodes(result.graph.node) if x.name in before):
        del node.metadata_props[:]
        node.metadata_props.extend(before[node.name].metadata_props)
    result.ir_version = max(
        result.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    )
    return _named_apart(result)


def _named_apart(model: ModelProto) -> ModelProto:
    """Give each node a name of its own, in place. Those of the main graph keep theirs."""
    nodes = [node for graph in walk.nested_graphs(model.graph) for node in graph.node]
    taken, seen = {node.name for node in nodes}, {""}
    for number, node in enumerate(nodes):
        if node.name in seen:
            node.name = f"{node.name or node.op_type}_{number}"
            while node.name in taken:
                node.name += "_"
            taken.add(node.name)
        seen.add(node.name)
    return model
