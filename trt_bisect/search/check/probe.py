"""Build one subgraph that the user has chosen, and judge it. Nothing is confirmed."""

from dataclasses import replace

from trt_bisect.graph import cut
from trt_bisect.judge import Doubt, Obstacle, ReferenceFailed
from trt_bisect.loading.places import Span
from trt_bisect.search.classify import Assessor
from trt_bisect.search.oracle import Oracle, Scan, Trials, own_errors, suspects_in
from trt_bisect.search.result import Diagnosis, Result
from trt_bisect.search.session import Session
from trt_bisect.search.subgraph import Cutter, Subgraph


def probe_subgraph(session: Session, cutter: Cutter, span: Span) -> Result:
    graph, values = cutter.graph, cutter.values
    nodes = cutter.runnable(span.nodes).nodes
    ends = set(cut.leaving(graph, nodes))
    subgraph = Subgraph(nodes, tuple(name for name in span.shown if name not in ends))
    try:
        result = _build_and_judge(Oracle(Trials(session, cutter)), subgraph)
    except ReferenceFailed as error:
        result = Result(obstacle=Obstacle.REFERENCE_FAILS, detail=str(error))
    notes = [
        f"This probe built {len(nodes)} of the model's {len(graph.nodes)} nodes, and fed them the "
        "reference's values. A cut or a marked output can both hide a fault and cause one."
    ]
    if extra := cutter.main_nodes(nodes - span.nodes):
        notes.append(
            f"It could not be cut closer, so it has {len(extra)} more nodes than asked for."
        )
    outputs = cutter.sample | result.outputs
    expected = values.computed | {name: values[name] for name in values.left_out & outputs.keys()}
    return replace(result, expected=expected, outputs=outputs, is_partial=True).noting(*notes)


def _build_and_judge(oracle: Oracle, subgraph: Subgraph) -> Result:
    session, cutter, graph = oracle.session, oracle.cutter, oracle.cutter.graph
    target, test_case = session.target, cutter.test_case(subgraph)
    can = target.capabilities
    target.progress.enter("Building the subgraph")
    model, samples, bound = test_case.model, [test_case.inputs], oracle.error_bound(test_case)
    with session.beside_build(bound):
        outcome = target.run(model, samples, test_case.profiles, can.verbose, runs=target.many_runs)
        result = Assessor.of(session, graph).outcome(outcome, bound, subgraph)
    diagnoses = [_with_test_case(each, cutter) if each.trial else each for each in result.diagnoses]
    result = replace(result, diagnoses=diagnoses, log=outcome.log)
    if not (trial := result.whole):
        return result
    # With nothing marked, an output's own error is its whole error.
    own = own_errors(oracle, trial) if subgraph.marks else trial.differences or {}
    scan = Scan(own, trial.actual, suspects_in(graph, own))
    return replace(result, scan=scan, outputs=trial.actual, whole=None)


def _with_test_case(found: Diagnosis, cutter: Cutter) -> Diagnosis:
    trial = found.trial
    assert trial
    test_case = cutter.standalone(trial.subgraph)
    outputs = (value.name for value in test_case.model.graph.output if value.name in cutter.values)
    return Diagnosis(
        replace(found.evidence, untraced=Doubt.PROBE),
        cutter.graph,
        trial,
        test_case,
        [cutter.graph.nodes[index] for index in cutter.real_nodes(trial.subgraph.nodes)],
        expected=trial.expected or {name: cutter.values[name] for name in outputs},
        allowance=trial.allowance,
    )
