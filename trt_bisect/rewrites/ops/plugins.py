"""TensorRT's standard plugins in standard ops, for a TensorRT that lacks them or gets one wrong."""

from collections.abc import Sequence

from onnx import GraphProto, ValueInfoProto, helper

from trt_bisect.graph import plugins, walk
from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.site import Site, Tensor, require


@rewrite(words="write the plugin {} in standard ops")
def plugin_in_standard_ops(site: Site) -> Sequence[Tensor | None]:
    require(site.node.op_type in plugins.STANDARD)
    element = helper.np_dtype_to_tensor_dtype(site.dtype(site.input(0)))
    prefix = f"{site.node.name}/plugin/"
    require(nodes := plugins.definition(site.model, site.node, element, prefix))
    outputs = [ValueInfoProto(name=name) for name in walk.writes(site.node)]
    results = iter(site.graft(GraphProto(node=nodes, output=outputs)))
    return [next(results) if name else None for name in site.node.output]
