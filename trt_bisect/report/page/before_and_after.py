"""Draw what a workaround or a fallback makes of the first node that it changes."""

from collections import Counter
from collections.abc import Sequence

from onnx import ModelProto, helper

from trt_bisect.graph import Graph, reachable
from trt_bisect.graph.partition import Part
from trt_bisect.loading.case import Case
from trt_bisect.report import words
from trt_bisect.report.page.drawing import Drawing, drawing
from trt_bisect.search.result import Result

_MOST_NEIGHBOURS, _MOST_DRAWN = 6, 30

BeforeAndAfter = tuple[Drawing, Drawing | str]


def before_and_after(result: Result, case: Case, target: str) -> BeforeAndAfter | None:
    """None if the graph is not changed."""
    fix, parts, graph = result.fix, result.fallback, case.graph
    changed = parts.moved if parts else fix.nodes if fix and fix.model else ()
    if not changed:
        return None
    index, sample = graph.position(changed[0]), case.every_sample[result.sample]
    others = (other for other in sorted(graph.neighbours([index])) if graph.op(other) != "Constant")
    near = [changed[0], *(graph.nodes[other].name for other in others)][: 1 + _MOST_NEIGHBOURS]
    before = drawing(graph.model, sample, changed[0], only=near)
    if parts:
        return before, drawing(_as_nodes(parts.parts, graph, target), sample, None)
    assert fix and fix.model
    after = set(_in_place_of(near, graph, Graph(fix.model)))
    if len(after) > _MOST_DRAWN:
        ops = Counter(node.op_type for node in fix.model.graph.node if node.name in after)
        counts = words.listed([f"{count} {op}" for op, count in ops.most_common()])
        return before, f"These become {len(after)} nodes, too many to draw: {counts}."
    return (before, drawing(fix.model, sample, None, only=after)) if after else None


def _in_place_of(names: Sequence[str], old: Graph, new: Graph) -> list[str]:
    """Those nodes, and the new ones that lead from what they read to what they write."""
    existing = {node.name for node in old.nodes}.difference(names)
    positions = [old.position(name) for name in names]
    read = {name for index in positions for name in old.reads[index]}

    def parents(index: int) -> list[int]:
        writers = new.producers(name for name in new.reads[index] if name not in read)
        return [each for each in writers if new.nodes[each].name not in existing]

    last = new.producers(name for index in positions for name in old.writes[index])
    last += (index for name in names for index in new.named(name))
    return [new.nodes[i].name for i in reachable(last, parents) if new.op(i) != "Constant"]


def _as_nodes(parts: Sequence[Part], whole: Graph, target: str) -> ModelProto:
    """A model with one node for each part."""
    model = ModelProto()
    model.graph.input.extend(whole.inputs.values())
    model.graph.output.extend(whole.outputs.values())
    for number, part in enumerate(parts, 1):
        graph, runtime = part.model.graph, target if part.is_on_target else "ONNX Runtime"
        inputs, outputs = ([value.name for value in side] for side in (graph.input, graph.output))
        name = f"part {number}: {len(graph.node)} of {len(whole.nodes)} nodes"
        model.graph.node.append(helper.make_node(runtime, inputs, outputs, name))
        model.graph.value_info.extend(graph.output)
    return model
