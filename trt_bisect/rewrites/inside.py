"""Make a rewrite in the bodies of an If, a Loop or a Scan."""

from collections.abc import Mapping, Sequence

from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from trt_bisect.graph import external, proved, walk
from trt_bisect.graph.types import TensorType
from trt_bisect.rewrites.facts import LARGEST_READ, Known
from trt_bisect.rewrites.rewrite import Rewrite, splice
from trt_bisect.rewrites.site import Site, Tensor, require
from trt_bisect.tensors import Array


def inside(rewrite: Rewrite, op: str) -> Rewrite:
    """It is made at every node of that op, since those in a body need not have names."""

    def form(site: Site) -> Sequence[Tensor | None]:
        holder = NodeProto()
        holder.CopyFrom(site.node)
        inferred = types_within(site.model, holder, site.known)

        def rewrite_in(node: NodeProto, position: int, outer: str, known: Known) -> int:
            count = 0
            for number, body in enumerate(walk.bodies(node)):
                scope = proved.scope(outer, position, number)
                local = _known_in(body, scope, inferred, known)
                # The deepest first, because changing a graph copies the nodes that it keeps.
                count += sum(rewrite_in(x, i, scope, local) for i, x in enumerate(body.node))
                chosen = {i: rewrite for i, x in enumerate(body.node) if walk.op(x) == op}
                count += splice(site.model, body, chosen, local, is_main=False)
            return count

        require(rewrite_in(holder, 0, "", site.known))
        outputs = [ValueInfoProto(name=name) for name in walk.writes(holder)]
        results = iter(site.graft(helper.make_graph([holder], "holder", [], outputs)))
        return [next(results) if name else None for name in site.node.output]

    words = rewrite.words.format(f"each {op} inside {{}}")
    return Rewrite(f"{rewrite.name} at {op}", ("If", "Loop", "Scan"), words, form)


def types_within(model: ModelProto, node: NodeProto, known: Known) -> dict[str, TensorType]:
    """Infer the types in one node's bodies, and of its results, from what is known of its operands.

    The names are those of `proved.infer`, with the node at position 0.
    """
    alone = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    alone.functions.extend(model.functions)
    alone.graph.node.append(node)
    for name in walk.reads(node):
        if not (kind := known.type(name)) or not kind.element:
            continue
        is_small = kind.size is not None and kind.size <= LARGEST_READ
        if is_small and (value := known.value(name)) is not None:
            alone.graph.initializer.append(numpy_helper.from_array(value, name))
        else:
            alone.graph.input.append(helper.make_tensor_value_info(name, kind.element, kind.dims))
    return proved.infer(alone)


def _known_in(
    body: GraphProto, scope: str, inferred: Mapping[str, TensorType], outer: Known
) -> Known:
    """What holds in a body. Its own names hide those of the graphs around it."""
    own, fed = walk.local_names(body), {value.name for value in body.input}
    stored = {weight.name: weight for weight in body.initializer if weight.name not in fed}
    constants = (node for node in body.node if walk.op(node) == "Constant")
    stored |= {x.output[0]: value for x in constants if (value := walk.attribute(x, "value"))}

    def type_of(name: str) -> TensorType | None:
        return inferred.get(scope + name) if name in own else outer.type(name)

    def value_of(name: str) -> Array | None:
        if name not in own:
            return outer.value(name)
        return external.to_array(stored[name]) if name in stored else None

    return Known(type_of, value_of, outer.inner | own)
