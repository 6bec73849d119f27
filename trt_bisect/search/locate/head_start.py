"""The first steps of a search for wrong values, which need no result of the untouched model."""

import contextlib
from dataclasses import replace

from trt_bisect.judge import overflow
from trt_bisect.search.cut import Reducer
from trt_bisect.search.fault import Fault, Whole
from trt_bisect.search.locate.aim import aimed_windows, can_aim
from trt_bisect.search.oracle import Oracle, Trial, first_request
from trt_bisect.search.trace import trace
from trt_bisect.trials.strands import Once, lazy
from trt_bisect.trials.workers import FEW_NODES

# Starting more would slow the model's own build, so the rest wait for a fault.
_EARLY_WORKERS = 5


class HeadStart:
    """Takes each step when it is asked for or, inside a `with` block, on idle workers."""

    def __init__(self, oracle: Oracle) -> None:
        self._oracle, self._is_large = oracle, len(oracle.cutter.graph.nodes) > FEW_NODES
        self._marking, self._aiming = contextlib.ExitStack(), contextlib.ExitStack()
        self._shows_late = oracle.session.target.fault_shows_late
        self.trace_lead = Once(lambda: trace(self.lead) if self.lead else None)
        self.seam: Trial | None = None
        """A wrong cut that has spared the model's outputs their full draws."""

    def __enter__(self) -> "HeadStart":
        session, case = self._oracle.session, self._oracle.session.case
        # Generated samples are yet to be spread over the profile, so the first is no likelier.
        if not session.has_values_to_judge or (case.is_generated and case.profiles):
            return self
        is_only_sample, beside = len(case.samples) == 1, session.schedule.beside
        # If another sample is chosen, its marked build at least finds the kernels compiled.
        if is_only_sample or session.target.capabilities.specialises:
            self._marking.enter_context(beside(lambda: self.marked))
        if is_only_sample:
            self._aiming.enter_context(beside(self.trace_lead))
        return self

    def __exit__(self, *_: object) -> None:
        with self._marking:
            self._aiming.close()

    def continued(self, whole: Whole | None) -> "HeadStart":
        """Stop the steps that the model's own result has made useless, and give what is left."""
        has_run = whole and not whole.trial.failure and whole.oracle.cutter is self._oracle.cutter
        if not has_run or self._shows_late != self._oracle.session.target.fault_shows_late:
            self.__exit__()
            return HeadStart(whole.oracle) if whole else self
        if whole and not whole.trial.wrong:
            self._aiming.close()
        return self

    @lazy
    def marked(self) -> Trial:
        """Build and run the model with its inner tensors marked, as far as they fit in memory."""
        cutter = self._oracle.cutter
        self._oracle.session.target.warm_up(_EARLY_WORKERS if self._is_large else 2)
        if self._is_large and not cutter.values_so_far:  # The real values take a while.
            cutter = cutter.with_zeros() or cutter
        oracle = self._oracle.on(cutter)
        return oracle.trials.run(first_request(oracle, cutter.whole))

    @lazy
    def lead(self) -> Reducer | None:
        """Find a wrong cut around where the tensors between the engine's kernels go astray."""
        oracle, cutter = self._oracle, self._oracle.cutter
        if not can_aim(oracle) or not (windows := aimed_windows(oracle)):
            return None
        oracle.session.target.warm_up()
        oracle, in_use = for_wrong_outputs(oracle), cutter.graph.in_use()
        trial = oracle.first_failing(cutter.runnable(in_use.intersection(x)) for x in windows)
        return Reducer(Fault.of(oracle, trial)) if trial else None


def for_wrong_outputs(oracle: Oracle) -> Oracle:
    """Give the oracle that the search will have if the model's outputs turn out to be wrong."""
    bound = oracle.error_bound(oracle.cutter.test_case(oracle.cutter.whole))
    is_harmless = overflow.overflow_is_harmless(bound, oracle.cutter.values)
    return replace(oracle, forgives_overflow=is_harmless)
