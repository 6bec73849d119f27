"""Cut out the ops that the reference lacks, such as plugins, and take their results on trust.

The target's own results for those nodes become inputs of the rest, which can then be checked.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from trt_bisect.graph import Graph, cut, edit, types
from trt_bisect.graph.profiles import spanning
from trt_bisect.judge import Obstacle, ReferenceFailed, Tolerance
from trt_bisect.loading.case import Case
from trt_bisect.loading.generate import generate
from trt_bisect.search.findings import Findings
from trt_bisect.search.oracle import Oracle
from trt_bisect.search.result import Result
from trt_bisect.search.session import Session
from trt_bisect.search.subgraph import TestCase, declared_past_gaps
from trt_bisect.tensors import Profile, Tensors, cast, shapes_of
from trt_bisect.trials.budget import BudgetSpent


@dataclass(frozen=True)
class Remainder:
    """Holds the part of a model that the reference can run, to be searched as a model itself."""

    session: Session
    _oracle: Oracle
    _gap: Result
    _in_place: Tensors
    """What the target made of its outputs, with every node in the model."""

    def in_whole(self, result: Result) -> Result:
        """Turn the result of that search into one for the whole model."""
        oracle, gap = self._oracle, self._gap
        result = _borne_out(result, oracle, self.session.case, self._in_place)
        result = result.as_part_of(oracle.cutter.graph, gap.skipped)
        if oracle.session.tolerance.is_given:
            result = result.noting("Your tolerance was not applied, for lack of expected outputs.")
        if len(oracle.session.case.samples) > 1:
            result = result.noting("Only one of the samples was checked.")
        return replace(result, sample=gap.sample, log=gap.log)


def remainder_of(findings: Findings) -> Remainder | None:
    """Cut the gaps out of a model that ran, if any node is left and the target fills them."""
    gap, oracle = findings.facts, findings.oracle
    lacking = [oracle.cutter.graph.position(node.name) for node in gap.skipped]
    if not findings.has_run_past_gaps or not (rest := _without(oracle, lacking)):
        return None
    # A workaround is proven on the whole model, which the reference cannot run.
    steps = replace(oracle.session.steps, workaround=False)
    session = replace(oracle.session, case=rest[0], tolerance=Tolerance(), steps=steps)
    return Remainder(session, oracle, gap, rest[1])


def _without(oracle: Oracle, lacking: Sequence[int]) -> tuple[Case, Tensors] | None:
    """Make a case of the model without the `lacking` nodes.

    Also gives what the target made of its outputs with every node in the model.
    """
    cutter, graph = oracle.cutter, oracle.cutter.graph
    needed = graph.in_use()
    kept = needed.difference(lacking)
    used = dict.fromkeys(cut.entering(graph, kept))
    taken = [name for name in used if name not in graph.inputs]
    operands = (name for index in lacking for name in graph.reads[index])
    wanted = [*graph.outputs, *(name for name in operands if name not in cutter.data_free)]
    checked = [name for name in dict.fromkeys(wanted) if graph.producer.get(name) in kept]
    if not checked:
        return None
    declared = declared_past_gaps(cutter, [*taken, *checked])
    marked = edit.mark(graph.model, declared.values())
    outcome = oracle.trials.attempt(TestCase(marked, cutter.sample, cutter.profiles))
    if outcome is None or outcome.first is None:
        return None
    fed = {n: cast(outcome.first[n], types.declared(declared[n]).dtype) for n in taken}
    shapes = [shapes_of(fed)]
    profile: Profile = {}
    if cutter.profiles:
        profile = dict(cutter.profiles[cutter.ranges.active])
        corners = [
            generate(graph, {name: (bounds[end],) * 3 for name, bounds in profile.items()})
            for end in range(3)
        ]
        runs = oracle.session.target.run_each(marked, corners if taken else [], cutter.profiles)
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
    outputs = [declared[name] for name in checked]
    inputs = cut.named_alike([value for value in inputs if value.name in used])
    model = cut.extract(graph, kept, inputs, outputs)
    sample = {name: x for name, x in (cutter.sample | fed).items() if name in used}
    profile = {name: bounds for name, bounds in profile.items() if name in used}
    return Case(Graph(model), [sample], [profile] if profile else [], []), outcome.first


def _borne_out(result: Result, oracle: Oracle, rest: Case, in_place: Tensors) -> Result:
    """Let the rest's result stand only where the model with every node in it bears it out."""
    whole = result.whole
    if whole is None or result.skipped:  # It could not be judged, or has been through this.
        return result
    try:
        test_case = TestCase(rest.graph.model, rest.samples[0], ())
        agrees = oracle.trials.error_bound(test_case, result.forgives_overflow).agrees(in_place)
    except (ReferenceFailed, BudgetSpent, KeyboardInterrupt):
        agrees = None
    if result.diagnoses and (whole.failure or (whole.wrong and agrees is not False)):
        return replace(result, diagnoses=(), obstacle=Obstacle.REST_WRONG_ONLY_ALONE)
    is_sound = result.verdict in ("match", "rounding")  # Nobody ships the outputs of the rest.
    if is_sound and agrees is False:
        return replace(result, agreement=None, obstacle=Obstacle.REST_RIGHT_ONLY_ALONE)
    return replace(result, obstacle=Obstacle.REST_AGREES) if is_sound else result
