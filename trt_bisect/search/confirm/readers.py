"""Put other readers in the suspect's place, to see whether wrong values need that very node.

A node may go wrong only while its result is read, and not when that is an output. Its reader then
writes the first wrong tensor, and the rest passes without the reader, though any would do as well.
"""

from collections.abc import Mapping, Sequence

from onnx import ModelProto, helper

from trt_bisect.graph import cut, edit, rewire
from trt_bisect.judge import ReferenceFailed
from trt_bisect.judge.evidence import StandIns
from trt_bisect.search.fault import Fault
from trt_bisect.search.subgraph import TestCase
from trt_bisect.tensors import Array, is_float

# With the suspect that makes three kinds of reader. None is an Identity, which would be folded.
_KINDS = 2
_MOST_READERS = 4


def try_other_readers(fault: Fault, suspect: int | None) -> StandIns | None:
    """Move the blame back past each node that others can replace. None if the culprit stays."""
    cutter, graph = fault.cutter, fault.cutter.graph
    if not fault.trial.wrong:
        return None
    inner, readers = set(cutter.markable(fault.nodes)), list[int]()
    lengths: dict[str, int] = {}  # How many stand-ins read each tensor, one after another.
    while suspect is not None and len(readers) < _MOST_READERS:
        operands = [name for name in graph.reads[suspect] if name in inner]
        if readers and not operands:  # If it can be replaced too, the fault needs none of them.
            operands = [name for name in graph.reads[suspect] if name in fault.test_case.inputs]
        lengths = {name: x for name, x in lengths.items() if name not in graph.writes[suspect]}
        lengths |= dict.fromkeys(operands, len(readers) + 1)
        wrong = _wrong_for_any_reader(fault, [*readers, suspect], lengths, operands)
        if not wrong:
            break
        readers.append(suspect)
        suspect = min(graph.producers(inner.intersection(wrong)), default=None)
    names = [graph.nodes[index].name for index in reversed(readers)]
    return (
        StandIns(None if suspect is None else graph.nodes[suspect].name, names) if names else None
    )


def _wrong_for_any_reader(
    fault: Fault, replaced: Sequence[int], lengths: Mapping[str, int], operands: Sequence[str]
) -> set[str]:
    """Name the operands of the last replaced node that each kind of stand-in gets wrong."""
    values, own = fault.cutter.values, fault.cutter.graph.op(replaced[-1])
    kinds = {name: [op for op in _readers_of(values[name]) if op != own] for name in lengths}
    wrong = {name for name in operands if len(kinds[name]) >= _KINDS}
    for kind in range(_KINDS):
        if not wrong:
            break
        chains = {
            name: [ops[(kind + step) % len(ops)] for step in range(lengths[name])]
            for name, ops in kinds.items()
            if ops
        }
        control, ends = _with_stand_ins(fault, replaced, chains)
        seen = _wrong_outputs(fault, control)
        wrong = {name for name in wrong if ends[name] in seen}
    return wrong


def _readers_of(array: Array) -> list[str]:
    """List ops that keep the type. One that only moves data ends most fusions, so it is first."""
    is_signed = is_float(array.dtype) or array.dtype.kind == "i"
    pointwise = ["Neg", "Abs"] if is_signed else ["Not"] * (array.dtype.kind == "b")
    return ["Concat"] * (array.ndim > 0) + pointwise


def _with_stand_ins(
    fault: Fault, replaced: Sequence[int], chains: Mapping[str, Sequence[str]]
) -> tuple[TestCase, dict[str, str]]:
    """Give the test case with these ops in place of the nodes, and each chain's last output."""
    old, graph = fault.test_case, fault.cutter.graph
    model, prefix, ends = edit.copy(old.model), edit.unused_prefix(old.model, "reader"), {}
    for name in (name for index in graph.descendants(replaced) for name in graph.writes[index]):
        rewire.drop_output(name, model)
    for name, ops in chains.items():
        ends[name] = name
        for step, op in enumerate(ops):
            ends[name] = _add_reader(model, op, ends[name], f"{prefix}{step}/{name}")
        array = fault.cutter.values.typed(name)
        model.graph.output.append(cut.declare(ends[name], array, [None] * array.ndim))
    return old.with_model(rewire.tidy(model)), ends


def _add_reader(model: ModelProto, op: str, operand: str, result: str) -> str:
    if op == "Concat":
        model.graph.node.append(helper.make_node(op, [operand] * 2, [result], result, axis=0))
    else:
        model.graph.node.append(helper.make_node(op, [operand], [result], result))
    return result


def _wrong_outputs(fault: Fault, control: TestCase) -> set[str]:
    """Name the outputs that a control gets wrong, in as many builds as a subgraph would get."""
    bound, runs = fault.oracle.error_bound(control), fault.oracle.session.target.few_runs
    for _ in range(fault.oracle.tries):
        if not (outcome := fault.oracle.trials.attempt(control, runs=runs)) or not outcome.results:
            break
        try:
            differences = [x for run in outcome.distinct for x in bound.measure(run).values()]
        except ReferenceFailed:
            break
        if wrong := {each.tensor for each in differences if each.is_wrong}:
            return wrong
    return set()
