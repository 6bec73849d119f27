"""The whole search, from the first run of the untouched model to a result."""

from collections.abc import Sequence
from dataclasses import replace

from trt_bisect.judge.causes.overflow import overflow_is_harmless
from trt_bisect.judge.error_bound.bound import ErrorBound
from trt_bisect.judge.reference import Reference, ReferenceFailed
from trt_bisect.judge.tolerance import Tolerance
from trt_bisect.judge.user_errors.hints import Hints
from trt_bisect.loading.case import Case
from trt_bisect.loading.outputs import Given
from trt_bisect.search.check.around_gaps import settle, without_gaps
from trt_bisect.search.check.given_outputs import check_outputs
from trt_bisect.search.check.unrunnable import explain_reference_failure
from trt_bisect.search.classify.outputs import conclude_without_fault, contributors
from trt_bisect.search.follow_up import FollowUp, Steps
from trt_bisect.search.locate.failures import trace_failures
from trt_bisect.search.locate.segments import segment_orders
from trt_bisect.search.locate.wrong_values import WrongValues
from trt_bisect.search.oracle.marking import first_order
from trt_bisect.search.oracle.trials import Problem, Trial
from trt_bisect.search.result import Diagnosis, Result
from trt_bisect.search.subgraph.cutter import Cutter
from trt_bisect.search.subgraph.samples import shape_samples
from trt_bisect.tensors import identical
from trt_bisect.trials.budget import BudgetSpent
from trt_bisect.trials.outcome import Outcome
from trt_bisect.trials.runner import Runner

_WORTH_ALL_WORKERS = 32


class Investigation:
    def __init__(
        self,
        case: Case,
        target: Runner,
        reference: Reference,
        evaluator: Reference | None,
        tolerance: Tolerance,
        steps: Steps,
    ) -> None:
        self._case, self._target, self._reference = case, target, reference
        self._evaluator, self._tolerance, self._steps = evaluator, tolerance, steps
        self._result = Result()
        self._problem = self._problem_for(0)
        self._whole: Trial | None = None
        self._search: WrongValues | None = None
        self._first_bound: ErrorBound | None = None

    def run(self) -> Result:
        try:
            self._run()
            self._problem.foresee([])
            if self._whole:
                follow_up = FollowUp(self._problem, self._evaluator, self._result, self._steps)
                follow_up.run(self._case, self._whole)
        except KeyboardInterrupt:
            self._keep_best_so_far("was interrupted")
        except BudgetSpent as limit:
            self._keep_best_so_far(f"reached {limit}")
        self._keep_values()
        for found in self._result.diagnoses:
            found.is_withheld = self._steps.neutral and not found.neutral
            if found.blames_setup and self._whole and (self._whole.wrong or self._whole.failure):
                found.in_the_model = self._whole
        if recalled := self._target.recalled:
            self._result.notes.append(
                f"The cache answered for {recalled} of the builds. "
                "For new ones, pass cache=None or --no-cache."
            )
        if self._problem.refusal:
            self._result.notes.append(f"Some pieces could not be tried. {self._problem.refusal}")
            if any(found.culprit is None for found in self._result.diagnoses):
                self._result.next_step = (
                    "Make your function or hook take any model, as noted below."
                )
        return self._result

    def _run(self) -> None:
        case, result, runs = self._case, self._result, self._problem.runs_per_build
        _ = self._reference.runner.capabilities  # A bad set-up should not wait for a long build.
        if case.is_generated and case.profiles and not self._target.capabilities.cannot_run:
            self._add_shapes()
        samples = [sample for sample in case.samples for _ in range(runs)]
        build = self._target.submit(case.graph.model, samples, case.profiles, quick=True)
        self._target.progress.nodes = len(case.graph.nodes)
        self._target.progress.enter("Building the model")
        self._target.ask_for(build)
        try:
            self._look_ahead()
        except (KeyboardInterrupt, BudgetSpent):
            if (early := build.so_far) and early.failure:
                self._whole = Trial(self._problem.cutter.whole, early.failure, log=early.log)
                result.log = early.log
            raise
        outcome = self._target.outcome(build)
        result.log = outcome.log
        if outcome.failure:
            self._trace_failure(outcome)
        elif not outcome.results:
            result.verdict = "unchecked"
            result.reason = (
                "The model parses and builds, but no values were compared, because "
                f"{self._target.capabilities.cannot_run}."
            )
            result.next_step = "Run it on a machine whose GPU this TensorRT can use."
        elif not self._target.capabilities.takes_any_model:
            given = [{n: Given(x) for n, x in run.items()} for run in outcome.results[::runs]]
            precision = self._target.capabilities.precision
            declared = None if precision == "tf32" else precision
            self._result = check_outputs(case, self._reference, given, self._tolerance, declared)
            self._result.hints = []  # The buffers were ours.
            self._result.log = outcome.log
            self._result.notes.append(
                "A built engine cannot be cut. To find a node, give tb.TensorRT the options that "
                "it was built with, or give a function that makes a runner for any model."
            )
        else:
            starts = range(0, len(samples), runs)
            self._judge([replace(outcome, results=outcome.results[i : i + runs]) for i in starts])

    def _look_ahead(self) -> None:
        """While the untouched model builds, do what will be needed if it runs."""
        problem, target, capabilities = self._problem, self._target, self._target.capabilities
        if target.width == 1 or capabilities.cannot_run or not capabilities.takes_any_model:
            return
        whole, is_large = problem.cutter.whole, len(problem.graph.nodes) > _WORTH_ALL_WORKERS
        target.warm_up(None if is_large else 2)
        if len(self._case.samples) == 1:
            marked = first_order(problem, whole)
            problem.foresee([marked])
            # Cutting a dynamic model runs the reference at its largest shapes, which can be slow.
            if not self._case.profiles:
                problem.foresee([marked, *segment_orders(problem)])
        self._first_bound = problem.bound(problem.cutter.test_case(whole))
        self._first_bound.prefetch(typical=True)
        if is_large:
            self._reference.runner.warm_up()

    def _add_shapes(self) -> None:
        case = self._case
        for sample in shape_samples(case.graph, case.profiles, self._reference):
            if not any(identical(sample, each) for each in case.samples):
                case.samples.append(sample)

    def _problem_for(self, sample: int) -> Problem:
        case = self._case
        cutter = Cutter(case.graph, case.samples[sample], case.profiles, self._reference)
        return Problem(cutter, self._target)

    def _choose(self, sample: int) -> Problem:
        if sample != self._result.sample:
            self._result.sample, self._problem = sample, self._problem_for(sample)
        return self._problem

    def _trace_failure(self, outcome: Outcome) -> None:
        assert outcome.failure
        problem = self._problem
        self._whole = Trial(problem.cutter.whole, outcome.failure, log=outcome.log)
        if outcome.failure.phase == "run" and len(self._case.samples) > 1:
            failed = len(outcome.before_failure) // problem.runs_per_build
            for sample in dict.fromkeys([failed, *range(len(self._case.samples))]):
                problem = self._choose(sample)
                if (trial := problem.run(problem.cutter.whole, judge=False)).failure:
                    self._whole = trial
                    break
            else:
                doubt = "Each sample runs alone, so the failure comes and goes or needs several."
                self._result.add(Diagnosis("fails", self._whole, doubt=doubt))
                return
        if not self._target.capabilities.takes_any_model:
            self._result.add(Diagnosis("fails", self._whole, doubt="A built engine cannot be cut."))
        elif all(gap.lacks_op for gap in problem.cutter.gaps):
            trace_failures(problem, self._whole, self._result)
        else:
            self._explain_reference_failure("")
            self._result.notes.append(f"The target fails too: {outcome.failure.message}")

    def _judge(self, outcomes: Sequence[Outcome]) -> None:
        """Choose the sample to go on with: the first wrong one, or else the furthest off."""
        best: tuple[tuple[bool, bool, float], int, Trial, ErrorBound] | None = None
        unjudged: tuple[int, str] | None = None
        for sample, outcome in enumerate(outcomes):
            problem = self._choose(sample)
            whole = problem.cutter.whole
            try:
                ready = self._first_bound if sample == 0 else None
                bound = ready or problem.bound(problem.cutter.test_case(whole))
                trial = problem.judged(whole, outcome, bound)
            except ReferenceFailed as error:
                unjudged = unjudged or (sample, str(error))
                continue
            breached = self._tolerance.breach(bound.expected, trial.actual) is not None
            errors = (each.relative_error for each in (trial.differences or {}).values())
            # Of generated shapes opt comes first. At max, the inner tensors may not fit in memory.
            furthest = 0.0 if self._case.is_generated else max(errors, default=0.0)
            rank = (bool(trial.wrong), breached, furthest)
            if best is None or rank > best[0]:
                best = (rank, sample, trial, bound)
            if trial.wrong:
                break
        if unjudged and not (best and best[2].wrong):
            self._choose(unjudged[0])
            self._explain_reference_failure(unjudged[1])
            if self._result.skipped:
                self._check_around_gaps()
        elif best:
            self._choose(best[1])
            self._trace_values(best[2], best[3])

    def _trace_values(self, whole: Trial, bound: ErrorBound) -> None:
        problem, result = self._problem, self._result
        self._whole = whole
        values = problem.cutter.values
        problem.forgive_overflow = not whole.wrong or overflow_is_harmless(bound, values)
        self._search = search = WrongValues(problem, whole, bound, self._evaluator)
        search.run()
        for found in search.found:
            result.add(found)
        result.notes += _side_notes(search)
        breach = self._tolerance.breach(bound.expected, whole.actual)
        if search.found:
            if search.blames_setup and self._target.capabilities.is_function and whole.wrong:
                self._target.progress.enter("Trying common mistakes")
                given = {name: Given(array) for name, array in whole.actual.items()}
                result.hints = Hints(bound, given).find(bound.precision)
            if self._tolerance.is_given and not breach:
                result.notes.append("The outputs are within your tolerance all the same.")
            return
        observed = search.scan.seen | whole.actual
        vouched = search.scan.vouches_for(whole.actual)
        conclude_without_fault(
            result, bound, whole.differences or {}, values, observed, breach, vouched
        )
        if result.agreement:
            result.agreement.tensors_checked = len(search.scan.own)
            if breach:
                result.agreement.contributors = contributors(bound, values, search.scan)

    def _explain_reference_failure(self, message: str) -> None:
        cutter = self._problem.cutter
        explained = explain_reference_failure(self._reference, cutter.graph, cutter.sample, message)
        self._result = replace(explained, sample=self._result.sample, log=self._result.log)

    def _check_around_gaps(self) -> None:
        gap, graph = self._result, self._problem.graph
        rest = without_gaps(self._problem, [graph.position(node.name) for node in gap.skipped])
        if rest is None:
            return
        # A workaround is proven on the whole model, which the reference cannot run.
        steps = replace(self._steps, workaround=False)
        inner = Investigation(
            rest.case, self._target, self._reference, self._evaluator, Tolerance(), steps
        )
        result = inner.run()
        result.as_part_of(graph, rest.case.graph, gap.skipped)
        if self._tolerance.is_given:
            result.notes.append("Your tolerance was not applied: the outputs have no reference.")
        self._result = replace(result, sample=gap.sample, log=gap.log)
        settle(self._result, rest, inner._problem, inner._whole)
        if len(self._case.samples) > 1:
            self._result.notes.append("Only that one sample was checked.")

    def _keep_values(self) -> None:
        seen, values = self._result.seen, self._problem.cutter.values_so_far
        seen.expected = seen.expected or (values.computed if values else {})
        if self._whole:
            seen.outputs = self._whole.actual
        seen.outputs = self._problem.cutter.sample | seen.outputs
        if self._search:
            seen.marked, seen.own = self._search.scan.seen, self._search.scan.own

    def _keep_best_so_far(self, stopped: str) -> None:
        result, problem, whole = self._result, self._problem, self._whole
        for found in self._search.found if self._search and not result.diagnoses else ():
            result.add(found)
        result.notes.append(f"The search {stopped}. This is the best result so far.")
        if result.diagnoses:
            return
        doubt = f"The search {stopped} before it came to one node."
        if whole and (whole.failure or whole.wrong):
            doubt += " Overflow and undefined results are not ruled out." if whole.wrong else ""
            found = Diagnosis("fails" if whole.failure else "wrong", doubt=doubt)
            trial = problem.best or whole
        elif problem.best:
            found, trial = Diagnosis("inconclusive", doubt=doubt), problem.best
            found.reason = (
                "The model's outputs are within rounding, but a piece that was cut from it gave "
                "wrong values. Cutting can cause that, and so can overflow or an undefined result."
            )
        else:
            result.verdict, result.reason = "inconclusive", f"The search {stopped}."
            result.next_step = "Run it again, and let it go on for longer."
            return
        found.attach(problem.cutter, trial)
        result.add(found)


def _side_notes(search: WrongValues) -> list[str]:
    notes = []
    if not search.found and (search.unconfirmed or search.set_aside):
        notes.append(
            "Marking or cutting the model brought out differences that the untouched model "
            "does not show. They do not count against it."
        )
    if search.scan.unseen:
        notes.append(f"{search.scan.unseen} inner tensors could not be marked and checked.")
    if not search.is_complete:
        notes.append("Not every suspect was followed up, so there may be more faults.")
    return notes
