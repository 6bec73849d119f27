"""Make a rewrite in the bodies of an If, a Loop or a Scan."""

from collections import Counter
from collections.abc import Sequence

from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from trt_bisect.graph import external, types, walk
from trt_bisect.graph.types import TensorType
from trt_bisect.rewrites.facts import Known
from trt_bisect.rewrites.rewrite import Rewrite, splice
from trt_bisect.rewrites.site import Site, Tensor, require
from trt_bisect.tensors import Array


def inside(rewrite: Rewrite, op: str) -> Rewrite:
    """It is made at every node of that op, since those in a body need not have names."""

    def form(site: Site) -> Sequence[Tensor | None]:
        holder, count = NodeProto(), 0
        holder.CopyFrom(site.node)
        known, outputs = _known_inside(site.model, site.known), walk.writes(holder)
        # The deepest first, because changing a graph copies the nodes that it keeps.
        for body in reversed(
            [x for node in walk.nested_nodes([holder]) for x in walk.bodies(node)]
        ):
            chosen = {i: rewrite for i, node in enumerate(body.node) if walk.op(node) == op}
            count += splice(site.model, body, chosen, known, is_main=False)
        require(count)
        graph = helper.make_graph([holder], "holder", [], [ValueInfoProto(name=n) for n in outputs])
        results = iter(site.graft(graph))
        return [next(results) if name else None for name in site.node.output]

    words = rewrite.words.format(f"each {op} inside {{}}")
    return Rewrite(f"{rewrite.name} at {op}", ("If", "Loop", "Scan"), words, form)


def _known_inside(model: ModelProto, outer: Known) -> Known:
    bodies = walk.nested_graphs(model.graph)[1:]
    uses = Counter(name for body in bodies for name in walk.local_names(body))
    inferred = types.infer(model, {})
    stored = {weight.name: weight for body in bodies for weight in body.initializer}
    constants = (node for body in bodies for node in body.node if walk.op(node) == "Constant")
    stored |= {x.output[0]: value for x in constants if (value := walk.attribute(x, "value"))}

    # Sibling bodies may use one name for different tensors.
    def type_of(name: str) -> TensorType | None:
        return (
            outer.type(name) if not uses[name] else inferred.get(name) if uses[name] == 1 else None
        )

    def value_of(name: str) -> Array | None:
        if not uses[name]:
            return outer.value(name)
        return external.to_array(stored[name]) if uses[name] == 1 and name in stored else None

    return Known(type_of, value_of)
