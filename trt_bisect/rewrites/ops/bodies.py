"""Put the nodes of a function or a branch in the place of the node that runs them."""

from collections.abc import Sequence

from onnx import FunctionProto, ModelProto, NodeProto, ValueInfoProto, helper

from trt_bisect.graph import edit, walk
from trt_bisect.graph.index import RANDOM_OPS
from trt_bisect.rewrites.branch import Branch
from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.site import Site, Tensor, require

# ONNX's bodies for these overflow or cancel on values that the op itself takes.
_UNSTABLE = (
    *("Softplus", "ReduceL2", "ReduceLogSumExp"),
    *("LayerNormalization", "GroupNormalization", "MeanVarianceNormalization"),
)


@rewrite(words="inline the function that {} calls")
def inline_function(site: Site) -> Sequence[Tensor | None]:
    require(walk.called(site.model, site.node))
    return _inlined(site, site.node, site.model.functions)


@rewrite(words="spell {} out in the ops by which ONNX defines it")
def standard_body(site: Site) -> Sequence[Tensor | None]:
    require(site.op not in _UNSTABLE)
    schema, call = site.schema, NodeProto()
    call.CopyFrom(site.node)
    defaults = (x.default_value for n, x in schema.attributes.items() if n not in site.attributes)
    call.attribute.extend(each for each in defaults if each.type)
    plain = [x for x in schema.function_opset_versions if x <= site.opset]  # type: ignore[attr-defined]
    typed = [x for x in schema.context_dependent_function_opset_versions if x <= site.opset]  # type: ignore[attr-defined]
    require(plain or typed)
    if plain:
        body = schema.get_function_with_opset_version(max(plain))  # type: ignore[attr-defined]
    else:
        kinds = [b"" if x is None else _type_of(site, x) for x in site.inputs]
        body = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            max(typed), call.SerializeToString(), kinds
        )
    function = FunctionProto.FromString(body)
    require(function.node)
    function.domain = call.domain = "standard"
    function.name = call.op_type
    del function.opset_import[:]
    function.opset_import.extend(site.model.opset_import)
    return _inlined(site, call, [function])


@rewrite("If", words="replace {} with the branch that it always takes")
def inline_decided_branch(site: Site) -> Sequence[Tensor]:
    return site.graft(site.setting("then_branch" if site.value(site.input(0)) else "else_branch"))


@rewrite("If", words="compute both branches of {}, and choose between them with Where")
def both_branches(site: Site) -> Sequence[Tensor]:
    branches = [site.setting("then_branch"), site.setting("else_branch")]
    for node in (node for branch in branches for node in branch.node):
        require(not any(walk.bodies(node)) and walk.op(node) not in RANDOM_OPS)
    first, second = (Branch(site, each) for each in branches)
    # An If often guards its branches, so each must run wherever the other does.
    require(first.runs_where(second) and second.runs_where(first))
    flag, results = site.Reshape(site.input(0), []), []
    for a, b in zip(first.results, second.results, strict=True):
        require(first.sizes(a) == second.sizes(b))  # Or Where would broadcast one to the other.
        results.append(site.Where(flag, a, b))
    return results


def _type_of(site: Site, x: Tensor) -> bytes:
    element = helper.np_dtype_to_tensor_dtype(site.dtype(x))
    return bytes(helper.make_tensor_type_proto(element, site.shape(x)).SerializeToString())


def _inlined(
    site: Site, call: NodeProto, functions: Sequence[FunctionProto]
) -> Sequence[Tensor | None]:
    model = ModelProto(ir_version=site.model.ir_version)
    model.opset_import.extend(site.model.opset_import)
    if call.domain not in (each.domain for each in model.opset_import):
        model.opset_import.append(helper.make_opsetid(call.domain, 1))
    model.functions.extend(functions)
    model.graph.node.append(call)
    model.graph.input.extend(ValueInfoProto(name=name) for name in walk.reads(call))
    model.graph.output.extend(ValueInfoProto(name=name) for name in walk.writes(call))
    body = edit.inline_functions(model).graph
    del body.input[:]  # They are the model's own tensors.
    results = iter(site.graft(body))
    return [next(results) if name else None for name in call.output]
