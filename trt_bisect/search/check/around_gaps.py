"""Cut out the ops that the reference lacks, such as plugins, and take their results on trust.

The target's own results for those nodes become inputs of the rest, which can then be checked.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from onnx import TensorProto, ValueInfoProto, helper

from trt_bisect.graph import cut, edit, types
from trt_bisect.graph.index import Graph
from trt_bisect.graph.profiles import spanning
from trt_bisect.judge.reference import ReferenceFailed
from trt_bisect.loading.case import Case
from trt_bisect.loading.generate import generate
from trt_bisect.search.oracle.trials import Problem, Trial
from trt_bisect.search.result import Result
from trt_bisect.search.subgraph.cutter import Cutter, TestCase
from trt_bisect.tensors import Profile, Tensors, cast, is_float
from trt_bisect.trials.budget import BudgetSpent


@dataclass(frozen=True)
class Rest:
    case: Case
    in_place: Tensors
    """What the target made of the rest's outputs with every node in the model."""


def without_gaps(problem: Problem, lacking: Sequence[int]) -> Rest | None:
    """None if no node is left, or the target will not give those nodes' results."""
    cutter, graph = problem.cutter, problem.graph
    needed = graph.ancestors(graph.producers(graph.outputs))
    kept = needed.difference(lacking)
    used = dict.fromkeys(cut.entering(graph, kept))
    taken = [name for name in used if name not in graph.inputs]
    operands = (name for index in lacking for name in graph.reads[index])
    checked = [
        name
        for name in dict.fromkeys([*graph.outputs, *operands])
        if graph.producer.get(name) in kept
        if name in graph.outputs or name not in cutter.data_free
    ]
    if not checked:
        return None
    declared = _declarations(cutter, [*taken, *checked])
    marked = edit.mark(graph.model, declared.values())
    outcome = problem.attempt(TestCase(marked, cutter.sample, cutter.profiles))
    if outcome is None or outcome.first is None:
        return None
    fed = {n: cast(outcome.first[n], types.declared(declared[n]).dtype) for n in taken}
    shapes = [{name: array.shape for name, array in fed.items()}]
    profile: Profile = {}
    if cutter.profiles:
        profile = dict(cutter.profiles[cutter.ranges.active])
        corners = [
            generate(graph, {name: (bounds[end],) * 3 for name, bounds in profile.items()})
            for end in range(3)
        ]
        runs = problem.target.run_each(marked, corners if taken else [], cutter.profiles)
        if not all(run.first for run in runs):
            return None
        shapes += ({name: run.results[0][name].shape for name in taken} for run in runs)
    at_opt = shapes[2 if len(shapes) > 1 else 0]  # The sample's, then any at min, opt and max.
    inputs = list(graph.inputs.values())
    for name, array in fed.items():
        low, usual, high = spanning(at_opt[name], [each[name] for each in shapes])
        dims = [least if least == most else None for least, most in zip(low, high, strict=True)]
        inputs.append(cut.declare(name, array, dims))
        profile |= {name: (low, usual, high)} if low != high else {}
    model = cut.extract(
        graph, kept, [x for x in inputs if x.name in used], [declared[name] for name in checked]
    )
    sample = {name: x for name, x in (cutter.sample | fed).items() if name in used}
    profile = {name: bounds for name, bounds in profile.items() if name in used}
    return Rest(Case(Graph(model), [sample], [profile] if profile else [], []), outcome.first)


def settle(result: Result, rest: Rest, problem: Problem, whole: Trial | None) -> None:
    """Let the rest's verdict stand only where the model with every node in it bears it out."""
    if whole is None:  # It lacks another op and has been settled, or it could not be judged.
        return
    try:
        bound = problem.bound(problem.cutter.test_case(problem.cutter.whole))
        agrees = bound.agrees(rest.in_place)
    except (ReferenceFailed, BudgetSpent, KeyboardInterrupt):
        agrees = None
    if result.diagnoses and (whole.failure or (whole.wrong and agrees is not False)):
        result.verdict, result.diagnoses = "unchecked", []
        result.reason = (
            "With the ops that the reference lacks cut out, the target goes wrong, but your "
            "model is not shown to have that fault."
        )
    elif result.verdict == "match" and agrees is False:
        result.verdict, result.agreement = "inconclusive", None
        result.reason = (
            "With the ops that the reference lacks cut out, the other nodes are right, but with "
            "them in place they are beyond rounding."
        )
    elif result.verdict == "match":
        result.verdict = "unchecked"
        result.reason = (
            "The reference lacks some ops, and given their results every other node agrees."
        )


def _declarations(cutter: Cutter, names: Sequence[str]) -> dict[str, ValueInfoProto]:
    """Past an unknown op a type may be unknown. It is taken to be the last float type before."""
    graph, values = cutter.graph, cutter.values
    floats = {n: kind.element for n, kind in values.types.items() if _is_float(kind)}
    for reads, writes in zip(graph.reads, graph.writes, strict=True):
        element = next((floats[name] for name in reads if name in floats), TensorProto.FLOAT)
        floats |= {name: element for name in writes if name not in values.types}
    return {
        name: cutter.declare_output(name)
        if name in values or name in values.types
        else helper.make_tensor_value_info(name, floats[name], None)
        for name in names
    }


def _is_float(kind: types.TensorType) -> bool:
    return bool(kind.element) and is_float(kind.dtype)
