"""Hold the target's results against each other, for a plugin or a built engine.

The same inputs must give the same outputs after other calls, and equal rows of a batch must give
equal rows. That needs no expected values, and no cut.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from onnx import ValueInfoProto

from trt_bisect.backends.earlier import NO_CALLS, Earlier
from trt_bisect.graph import Graph, cut, edit
from trt_bisect.graph.dimensions import names_of
from trt_bisect.judge.causes.undefined import random_source
from trt_bisect.judge.difference import Difference, describe, distance
from trt_bisect.judge.evidence import Evidence, Removal, Repeats
from trt_bisect.search.check import earlier_calls
from trt_bisect.search.check.earlier_calls import needed_calls, run_after
from trt_bisect.search.check.twin import batch_axes, batch_name
from trt_bisect.search.findings import Findings
from trt_bisect.search.oracle import Trial
from trt_bisect.search.result import Diagnosis
from trt_bisect.search.session import Session
from trt_bisect.search.subgraph import Cutter, Subgraph, TestCase, declared_past_gaps
from trt_bisect.tensors import Array, Tensors, in_common, is_float, shapes_of, widened
from trt_bisect.trials.outcome import Outcome

# Of a tensor's largest value. Two builds, or two rows, may differ by rounding, which is far less.
_ALLOWED = 0.02


def check_by_itself(outcome: Outcome, findings: Findings) -> None:
    """Record a fault of state or of rows, if the runs of the untouched model point to one."""
    session = findings.oracle.session
    for find in (_after_other_calls, _in_equal_rows):
        if found := find(session, outcome, findings):
            findings.record(diagnoses=[found], agreement=None, is_partial=True)
            findings.has_run_past_gaps = False
            return
    first, *later = outcome.of_sample(_suspect(outcome, session.case.every_sample)).distinct
    first = _not_random(session.case.graph, first)
    if moved := sorted({each.tensor for other in later for each in _far(first, other)}):
        session.case.notes.append(
            f"The outputs {moved} changed by over {_ALLOWED:.0%} between runs on the same inputs, "
            "and no short sequence of calls explains it. Unless a plugin is meant to be random, "
            "look for a race, or for state that builds up."
        )


def _after_other_calls(session: Session, outcome: Outcome, findings: Findings) -> Diagnosis | None:
    case, sample = session.case, _suspect(outcome, session.case.every_sample)
    whole = TestCase(case.graph.model, case.every_sample[sample], case.profiles)
    if len(outcome.results) == 1 and not session.target.earlier:
        return None

    def on_new_engine(test_case: TestCase) -> Tensors:
        return _not_random(case.graph, run_after(session, test_case, NO_CALLS).first or {})

    alone = on_new_engine(whole)
    if not any(_far(alone, each) for each in outcome.of_sample(sample).distinct):
        return None
    candidates = earlier_calls.sequences_before(session, sample)
    found = needed_calls(
        session, whole, lambda x: bool(x.first and _far(alone, x.first)), candidates
    )
    if not found:
        return None
    earlier, trial = found[0], _trial(case.graph, alone, found[1])
    findings.record(sample=sample, whole=trial)

    def sides(test_case: TestCase) -> tuple[Tensors, Outcome]:
        return on_new_engine(test_case), run_after(session, test_case, earlier)

    at_node = _at_gap(findings, whole, sides, earlier)
    return at_node or earlier_calls.of_whole_model(session, whole, trial, earlier)


def _not_random(graph: Graph, tensors: Tensors) -> Tensors:
    """Leave out what is meant to change: a generator starts from its seed with each engine."""
    return {name: x for name, x in tensors.items() if not random_source(graph, [name])}


def _suspect(outcome: Outcome, samples: Sequence[Tensors]) -> int:
    """Choose a sample whose runs are far apart, or else the last whose shapes had run before."""
    runs = enumerate(zip(outcome.results, outcome.reruns, strict=False))
    unsteady = (n for n, (first, again) in runs if again.furthest and _far(first, again.furthest))
    last = len(outcome.results) - 1
    shapes = [shapes_of(samples[number]) for number in range(last + 1)]
    repeated = (n for n in range(last, 0, -1) if shapes[n] in shapes[:n])
    return next(itertools.chain(unsteady, repeated), last)


def _in_equal_rows(session: Session, outcome: Outcome, findings: Findings) -> Diagnosis | None:
    case, batch = session.case, batch_name(session.case.graph)
    batched = [n for n, x in case.graph.outputs.items() if names_of(x)[:1] == [batch]]
    for number, made in enumerate(case.made_up[: len(outcome.results)], len(case.samples)):
        inputs = [np.moveaxis(made.sample[n], axis, 0) for n, axis in batch_axes(case.graph)]
        if not inputs or len(inputs[0]) <= 1 or any((x != x[:1]).any() for x in inputs):
            continue
        ran, rows = outcome.of_sample(number), len(inputs[0])
        outputs = {name: ran.results[0][name] for name in batched}
        is_steady = not _far(ran.distinct[0], ran.distinct[-1])
        if not is_steady or not _far(_first_rows(outputs, rows), outputs):
            continue

        def sides(test_case: TestCase, rows: int = rows) -> tuple[Tensors, Outcome]:
            ran = run_after(session, test_case, NO_CALLS)
            return _first_rows(ran.first or {}, rows), ran

        # Only a node that the reference lacks is blamed. Any other is meant to tell rows apart.
        whole = TestCase(case.graph.model, made.sample, case.profiles)
        if found := _at_gap(findings, whole, sides, None):
            findings.record(sample=number)
            return found
    return None


def _first_rows(tensors: Tensors, rows: int) -> Tensors:
    """Give the floats with each row like the first, but for elements that count the rows."""
    found = {}
    for name, array in widened(tensors).items():
        if is_float(array.dtype) and array.shape[:1] == (rows,):
            counts_rows = (np.diff(array, axis=0) == 1).all(axis=0)
            found[name] = np.where(counts_rows, array, array[:1])
    return found


def _at_gap(
    findings: Findings,
    whole: TestCase,
    sides: Callable[[TestCase], tuple[Tensors, Outcome]],
    earlier: Earlier | None,
) -> Diagnosis | None:
    """Blame the first node that the reference lacks, and that goes wrong on inputs that are right.

    `sides` runs a test case, and gives what it should have computed, and what it did.
    """
    session, graph = findings.oracle.session, findings.oracle.cutter.graph
    if not session.target.capabilities.takes_any_model:
        return None
    cutter, gaps = findings.oracle.cutter, [graph.position(x.name) for x in findings.facts.skipped]
    ends = (name for index in gaps for name in (*graph.reads[index], *graph.writes[index]))
    inner = [n for n in dict.fromkeys(ends) if n in graph.producer and n not in cutter.constant]
    declared = declared_past_gaps(cutter, inner)
    right, ran = sides(whole.with_model(edit.mark(graph.model, declared.values())))
    wrong = {each.tensor for each in _far(right, ran.first or {})}
    index = next((n for n in gaps if not wrong.isdisjoint(graph.writes[n])), None)
    if index is None or not wrong.isdisjoint(graph.reads[index]):
        return None
    outputs = [declared[name] for name in graph.writes[index]]
    for test_case in _cuts(cutter, whole, index, whole.inputs | right, outputs):
        tries = [_trial(graph, *sides(test_case)) for _ in range(2)]
        if all(each.wrong for each in tries):
            part, name = Graph(test_case.model), graph.nodes[index].name
            evidence = Evidence(
                repeats=Repeats(2, 2),
                removal=Removal(name, "alone"),
                earlier=earlier,
                has_equal_rows=earlier is None,
            )
            others = [x for x in part.nodes if x.name != name and x.op_type != "Constant"]
            found = Diagnosis(evidence, part, tries[0], test_case, others, is_minimal=not others)
            return replace(
                found,
                expected=tries[0].expected,
                allowance=tries[0].allowance,
                is_withheld=session.steps.neutral,
            )
    return None


def _cuts(
    cutter: Cutter, whole: TestCase, index: int, values: Tensors, outputs: list[ValueInfoProto]
) -> Iterator[TestCase]:
    """Yield the node alone at fixed shapes, and then with all that comes before it."""
    graph = cutter.graph
    constants = graph.producers(name for name in graph.reads[index] if name in cutter.constant)
    alone = {index, *graph.ancestors(constants), *constants}
    entering = list(cut.entering(graph, alone))
    if all(name in values for name in entering):
        inputs = [cut.declare(name, values[name], values[name].shape) for name in entering]
        model = cut.extract(graph, alone, inputs, outputs)
        yield TestCase(model, {name: values[name] for name in entering}, [])
    before = {index, *graph.ancestors([index])}
    inputs = [graph.inputs[name] for name in cut.entering(graph, before)]
    yield whole.with_model(cut.extract(graph, before, inputs, outputs))


def _trial(graph: Graph, right: Tensors, ran: Outcome) -> Trial:
    right, actual = widened(right), ran.first or {}
    wrong, allowance = _far(right, actual), {name: _allowance(x) for name, x in right.items()}
    subgraph = Subgraph(frozenset(range(len(graph.nodes))))
    trial = Trial(subgraph, None, {each.tensor: each for each in wrong}, wrong, actual, log=ran.log)
    return replace(trial, expected=right, allowance=allowance)


def _far(right: Tensors, actual: Mapping[str, Array]) -> list[Difference]:
    """List the tensors that differ by far more than rounding."""
    found = []
    for name, got in in_common(right, actual).items():
        want = widened({name: right[name]})[name]
        if want.shape != got.shape:
            found.append(Difference(name, want.shape, got.shape, is_wrong=True))
        elif ((error := distance(want, got)) > (allowed := _allowance(want))).any():
            found.append(describe(name, want, got, error, allowed, 0.0))
    return found


def _allowance(array: Array) -> Array:
    largest = np.abs(array[np.isfinite(array)]).max(initial=0) if is_float(array.dtype) else 0
    return np.full(array.shape, _ALLOWED * largest, np.float32)
