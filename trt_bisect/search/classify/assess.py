"""The one path from an outcome on the target to a result. Every entry point takes it."""

from collections.abc import Container
from dataclasses import dataclass, replace

import numpy as np

from trt_bisect.backends.base import Capabilities
from trt_bisect.graph import Graph
from trt_bisect.judge import (
    Agreement,
    ErrorBound,
    Evidence,
    ModelValues,
    Obstacle,
    ReferenceFailed,
    SecondOpinion,
    Tolerance,
    explain,
)
from trt_bisect.judge.causes.divisors import explain_by_quotient
from trt_bisect.judge.causes.undefined import random_source
from trt_bisect.judge.difference import distance
from trt_bisect.loading.calibration import tensor_names
from trt_bisect.search.classify.scales import check_scales
from trt_bisect.search.oracle import Trial, judged
from trt_bisect.search.result import Diagnosis, Result
from trt_bisect.search.session import Session
from trt_bisect.search.subgraph import Subgraph
from trt_bisect.tensors import is_float
from trt_bisect.trials.outcome import Outcome

_NO_SUBGRAPH = Subgraph(frozenset())


@dataclass(frozen=True)
class Assessor:
    """Says what the runs of a model, or of a subgraph of it, come to."""

    graph: Graph
    target: Capabilities
    tolerance: Tolerance
    evaluator: SecondOpinion | None

    @classmethod
    def of(cls, session: Session, graph: Graph) -> "Assessor":
        return cls(graph, session.target.capabilities, session.tolerance, session.evaluator)

    def without_values(self, outcome: Outcome, subgraph: Subgraph = _NO_SUBGRAPH) -> Result | None:
        """Give the result for an outcome that has no values to judge, and None for any other."""
        if outcome.failure:
            trial = Trial(subgraph, outcome.failure, log=outcome.log)
            return Result([Diagnosis(Evidence(outcome.failure), self.graph, trial)])
        if not outcome.results:
            return Result(obstacle=Obstacle.CANNOT_RUN, detail=self.target.cannot_run)
        return Result(obstacle=Obstacle.DUMMY_SCALES) if self.target.has_dummy_scales else None

    def outcome(
        self, outcome: Outcome, bound: ErrorBound, subgraph: Subgraph = _NO_SUBGRAPH
    ) -> Result:
        """Give the result for the runs on one sample. If they were judged, `whole` is its trial."""
        if result := self.without_values(outcome, subgraph):
            return result
        try:
            return self.trial(judged(self.graph, subgraph, outcome, bound), bound)
        except ReferenceFailed as error:
            return Result(obstacle=Obstacle.REFERENCE_FAILS, detail=str(error))

    def trial(
        self,
        trial: Trial,
        bound: ErrorBound,
        values: ModelValues | None = None,
        vouched: Container[str] = (),
    ) -> Result:
        """Give the result for a trial that `bound` has judged.

        `values` save a run of the reference. `vouched` outputs were checked node by node.
        """
        if trial.wrong:
            found = Diagnosis(self.wrong_values(trial, bound, values), self.graph, trial)
            return Result([found], whole=trial)
        graph = self.graph if bound.model is self.graph.model else Graph(bound.model)
        differences = trial.differences or {}
        cause = random_source(graph, [n for n, x in differences.items() if x.unequal_elements])
        if values and not cause:  # Near a pole the bound allows even NaN, which needs a cause.
            spoilt = (name for name, each in differences.items() if each.largest_error == np.inf)
            masks = {n: np.isinf(distance(bound.expected[n], trial.actual[n])) for n in spoilt}
            cause = explain_by_quotient(values, bound.expected, trial.actual, masks)
        if cause:
            return Result([Diagnosis(Evidence(cause=cause), graph)], whole=trial)
        breach = bound.breach(self.tolerance, trial.actual, differences.values())
        compared = {n for n, each in differences.items() if each.is_compared or n in vouched}
        lacking = [name for name in graph.outputs if name not in compared]
        floats = [
            np.isnan(x).all() for x in bound.expected.values() if is_float(x.dtype) and x.size
        ]
        agreement = Agreement(
            list(differences.values()), breach, lacking, any(floats) and all(floats)
        )
        if self.evaluator and Result(agreement=agreement).verdict == "match":
            agreement = replace(agreement, disputed=self.evaluator.disputed(bound, values))
        return Result(agreement=agreement, whole=trial)

    def wrong_values(
        self,
        trial: Trial,
        bound: ErrorBound,
        values: ModelValues | None = None,
        *,
        is_cut_down: bool = False,
    ) -> Evidence:
        """Look for a cause that is no defect, before the target is blamed for wrong values.

        `values` are those of the whole graph. ONNX's evaluator is slow, so unless the model is
        cut down, it gets all of it only if it disputes a node.
        """
        if cause := explain(bound, trial.actual):
            return Evidence(cause=cause)
        if self._has_unknown_scales(bound, values):
            return Evidence(has_unknown_scales=True)
        if not self.evaluator or not (is_cut_down or self.evaluator.disputed(bound)):
            return Evidence()
        wrong = [each.tensor for each in trial.wrong]
        return Evidence(evaluator_gives=self.evaluator.on_wrong(bound, trial.actual, wrong))

    def _has_unknown_scales(self, bound: ErrorBound, values: ModelValues | None) -> bool:
        """Say whether INT8 rounds by scales that are not known, or too poor to judge by.

        The error of a poor scale may hide a fault at one node, and let it show at the next.
        """
        target = self.target
        if not target.may_calibrate and not target.scales:
            return False
        held = tensor_names(tested := Graph(bound.model))
        if target.may_calibrate and not self.graph.quantising():
            is_whole = target.scales.keys() <= held
            if not target.scales or (target.has_inner_scales and is_whole):
                return True
        if not target.scales:
            return False
        values = values or ModelValues(bound.reference, tested, bound.inputs)
        return any(each.tensor in held for each in check_scales(values, target.scales).poor)
