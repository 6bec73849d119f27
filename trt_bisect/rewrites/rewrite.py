"""What a rewrite is, and how its nodes take the place of the user's."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np
import onnx_graphsurgeon as gs
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper

from trt_bisect.graph import edit, patch, proved, rewire, walk
from trt_bisect.rewrites.facts import DoesNotApply, Known
from trt_bisect.rewrites.site import Site, Tensor, require
from trt_bisect.tensors import is_float

logger = logging.getLogger(__name__)

# Gives a tensor for each of the node's outputs. None will do for one that it leaves out.
Form: TypeAlias = Callable[[Site], Tensor | Sequence[Tensor | None]]

_LOSSLESS = "This Cast changes no value."
_ASSUMES = "This rewrite assumes that "


@dataclass(frozen=True)
class Rewrite:
    name: str
    ops: tuple[str, ...] = field(compare=False)
    """Empty if it may apply to any."""
    words: str = field(compare=False)
    """What to do, with {} for the nodes."""
    form: Form = field(compare=False)
    then: "Rewrite | None" = field(default=None, compare=False)
    """One that is then made at the readers of the node's results, where it applies."""

    def replacement(self, model: ModelProto, node: NodeProto, known: Known) -> GraphProto | None:
        """The nodes and weights to put in the node's place. None if it does not apply."""
        return self._replacement(model, node, known, f"{node.name}/")

    def _replacement(
        self, model: ModelProto, node: NodeProto, known: Known, prefix: str
    ) -> GraphProto | None:
        if self.ops and walk.op(node) not in self.ops:
            return None
        site = Site(model, node, known, prefix)
        try:
            results = self.form(site)
            return _exported(site, [results] if isinstance(results, gs.Tensor) else results)
        except DoesNotApply:
            return None
        except Exception:  # A bug in one form must not cost the user the others.
            logger.warning("The rewrite %s failed on %r.", self.name, node.name, exc_info=True)
            return None


def rewrite(*ops: str, words: str, then: Rewrite | None = None) -> Callable[[Form], Rewrite]:
    return lambda form: Rewrite(form.__name__, ops, words, form, then)


def rewritten(model: ModelProto, chosen: Mapping[str, Rewrite], known: Known) -> ModelProto:
    """A copy with each rewrite made at the node of that name, if that is there and it applies."""
    result = edit.copy(model)
    places = {i: chosen[x.name] for i, x in enumerate(model.graph.node) if x.name in chosen}
    splice(model, result.graph, places, known, is_main=True)
    nodes = model.graph.node
    if later := {name: x.then for i, x in places.items() if x.then for name in nodes[i].output}:
        _rewrite_readers(result, later, known)
    _import_domains(result)
    patch.drop_unused(result)
    return result


def _rewrite_readers(model: ModelProto, by_tensor: Mapping[str, Rewrite], known: Known) -> None:
    """Make a rewrite, in place, at each node of its op that reads one of these tensors."""
    chosen = {
        index: by_tensor[name]
        for index, node in enumerate(model.graph.node)
        for name in node.input
        if name in by_tensor and walk.op(node) in by_tensor[name].ops
    }
    if chosen:
        before, inferred = edit.copy(model), proved.infer(model)
        with_new = replace(known, type=lambda name: known.type(name) or inferred.get(name))
        splice(before, model.graph, chosen, with_new, is_main=True)


def splice(
    model: ModelProto,
    graph: GraphProto,
    chosen: Mapping[int, Rewrite],
    known: Known,
    *,
    is_main: bool,
) -> int:
    """Rewrite these nodes, by position, in a copy of one of the model's graphs. Gives a count."""
    taken = [x for node in walk.every_node(model) for x in (node.name, *node.output)]
    taken += walk.given_names(model.graph)
    nodes, count = list[NodeProto](), 0
    for position, node in enumerate(graph.node):
        new = None
        if position in chosen:
            # In a body, only a result's name is sure to be there, and to be the node's alone.
            prefix = f"{node.name if is_main else node.output[0]}/rewritten/"
            while any(name.startswith(prefix) for name in taken):
                prefix += "again/"
            new = chosen[position]._replacement(model, node, known, prefix)
        nodes += new.node if new else [node]
        graph.initializer.extend(new.initializer if new else ())
        count += new is not None
    del graph.node[:]
    graph.node.extend(nodes)
    _skip_lossless_casts(graph.node)
    _forget_unproved_sizes(
        [*graph.value_info, *(() if is_main else (*graph.input, *graph.output))], known
    )
    return count


def assumptions(model: ModelProto) -> dict[str, list[str]]:
    """What the rewrites in a patched model assume, each with the main graph's nodes that do."""
    found: dict[str, list[str]] = {}
    for node in model.graph.node:
        for each in dict.fromkeys(_assumed_by(node)):
            found.setdefault(each, []).append(node.name)
    return found


def _assumed_by(node: NodeProto) -> list[str]:
    """Read a node's assumptions from doc strings, which outlast rewrites and stay in the file."""
    lines = (line for each in walk.nested_nodes([node]) for line in each.doc_string.splitlines())
    return [line.removeprefix(_ASSUMES) for line in lines if line.startswith(_ASSUMES)]


def _forget_unproved_sizes(values: Iterable[ValueInfoProto], known: Known) -> None:
    """Clear the sizes that are only declared, since a runtime may fold a new Shape from them."""
    for value in values:
        dims, kind = value.type.tensor_type.shape.dim, known.type(value.name)
        sizes = kind.dims if kind and kind.dims and len(kind.dims) == len(dims) else None
        for axis, dim in enumerate(dims):
            if dim.HasField("dim_value") and (not sizes or sizes[axis] != dim.dim_value):
                dim.Clear()


def _exported(site: Site, results: Sequence[Tensor | None]) -> GraphProto:
    node, graph = site.node, site.graph
    # A body holds the names of the tensors that it reads, so those cannot be renamed.
    has_bodies = any(isinstance(x, GraphProto) for new in graph.nodes for x in new.attrs.values())
    for slot, name in enumerate(node.output):
        if not name:
            continue
        require(slot < len(results) and results[slot] is not None)
        tensor = results[slot]
        assert tensor is not None
        if has_bodies or not tensor.inputs or tensor.name in node.output:
            copy = gs.Node("Identity", f"{tensor.name}/{node.name}/{slot}", {}, [tensor], [])
            copy.outputs.append(tensor := gs.Variable(name))
            graph.nodes.append(copy)
        tensor.name = name
    try:
        exported: GraphProto = gs.export_onnx(graph, do_type_check=False).graph
    except ValueError:  # An empty list, as an attribute, has lost its type.
        raise DoesNotApply from None
    exported.output.extend(ValueInfoProto(name=name) for name in walk.writes(node))
    rewire.drop_unused(exported)
    lossless = {tensor.name for tensor in site.lossless}
    for new in exported.node:
        if new.op_type == "Cast" and new.output[0] in lossless:
            new.doc_string = _LOSSLESS
    # Settings such as fp32_nodes, and the user's own search, know the node by its name.
    lasting = [new for new in exported.node if new.doc_string != _LOSSLESS] or exported.node
    heir = next((new for new in lasting if new.op_type == node.op_type), lasting[-1])
    heir.name = node.name
    heir.metadata_props.extend(node.metadata_props)
    if assumed := dict.fromkeys([*_assumed_by(node), *site.assumptions]):
        heir.doc_string = "\n".join(_ASSUMES + each for each in assumed)
    return exported


def _skip_lossless_casts(nodes: Iterable[NodeProto]) -> None:
    lossless: dict[str, NodeProto] = {}
    for node in (each for each in nodes if walk.op(each) == "Cast"):
        if first := lossless.get(node.input[0]):
            middle, last = (
                helper.tensor_dtype_to_np_dtype(walk.attribute(x, "to")) for x in (first, node)
            )
            # An integer that is out of range wraps, but for a float that is undefined.
            fits = "int" in last.name and np.can_cast(middle, last)
            if fits or is_float(last) or last == np.bool_:
                node.input[0] = first.input[0]
        if node.doc_string == _LOSSLESS:
            lossless[node.output[0]] = node


def _import_domains(model: ModelProto) -> None:
    """The body of a function may use a domain that the model does not name."""
    wanted = {node.domain for node in walk.nested_nodes(model.graph.node)}
    wanted.difference_update(each.domain for each in model.opset_import)
    offered = {x.domain: x for function in model.functions for x in function.opset_import}
    model.opset_import.extend(each for domain, each in offered.items() if domain in wanted)
