"""Hold a changed model to the one that it was made from, since that is what the user wants."""

from collections.abc import Iterable, Sequence

from onnx import ModelProto

from trt_bisect.backends.base import Arithmetic
from trt_bisect.errors import BisectError
from trt_bisect.graph import edit, profiles
from trt_bisect.judge import ErrorBound, ReferenceFailed
from trt_bisect.search.oracle import Oracle
from trt_bisect.search.subgraph import TestCase, shape_samples
from trt_bisect.tensors import FEW_SAMPLES, Profile, Tensors
from trt_bisect.trials.outcome import Outcome


class Original:
    def __init__(
        self,
        oracle: Oracle,
        model: ModelProto,
        precision: Arithmetic | None = None,
        earlier: ErrorBound | None = None,
    ) -> None:
        """Set up the model that results are held to.

        `precision` is for a model whose narrow twin the target runs. `earlier` may save some runs.
        """
        self._oracle, self._model, self._precision = oracle, model, precision
        self._earlier = earlier
        self._schedule = oracle.session.reference.runner.schedule
        self._bounds: dict[int, tuple[Tensors, ErrorBound]] = {}

    def admits(self, sample: Tensors, results: Iterable[Tensors], *, quick: bool = False) -> bool:
        try:
            return all(self._bound(sample).agrees(each, quick=quick) for each in results)
        except ReferenceFailed:
            return False

    def compares(self, sample: Tensors, results: Iterable[Tensors]) -> bool:
        """Say whether the admission of these results rests on their values.

        They must be results that it admits.
        """
        return all(map(self._bound(sample).compares, results))

    def first_wrong(self, outcome: Outcome, samples: Sequence[Tensors]) -> int | None:
        """Give the first sample on which an outcome that is no failure goes wrong."""
        if self._oracle.session.target.capabilities.has_dummy_scales:
            return None

        def if_wrong(n: int) -> int | None:
            return None if self.admits(samples[n], outcome.of_sample(n).distinct) else n

        return self._schedule.first(range(len(samples)), if_wrong)

    def equals(self, changed: ModelProto, samples: Sequence[Tensors]) -> bool:
        """Say whether the reference gives the same for both models, within rounding."""
        try:
            results = self._oracle.session.reference.run_wide(edit.widen(changed), samples)
        except (BisectError, ReferenceFailed):
            return False
        pairs = zip(samples, results, strict=True)
        return all(self.admits(x, [result]) and self.compares(x, [result]) for x, result in pairs)

    def breach(self, sample: Tensors, actual: Tensors) -> str | None:
        """Say how the outputs fall short of the tolerance, which is for the user's own samples."""
        bound, session = self._bound(sample), self._oracle.session
        if session.tolerance.is_given and any(
            sample is each for each in session.case.made_up_samples
        ):
            return None
        return bound.breach(session.tolerance, actual, bound.measure(actual).values())

    def prepare(self, samples: Sequence[Tensors]) -> None:
        """Make the reference's runs that judging these samples will need."""
        self._schedule.each(samples, lambda sample: self._bound(sample).prepare())

    def _bound(self, sample: Tensors) -> ErrorBound:
        if id(sample) not in self._bounds:  # The sample is kept, so its id stays its own.
            bound = self._oracle.error_bound(TestCase(self._model, sample, ()), self._precision)
            if self._earlier:
                bound.share_runs_of(self._earlier)
            self._bounds[id(sample)] = sample, bound
        return self._bounds[id(sample)][1]


def samples_to_prove_on(oracle: Oracle, *, only_new: bool = False) -> list[Tensors]:
    """List the samples on which a remedy must be right.

    First comes the one that went wrong, then the user's others, and then made-up ones all over the
    profile. With `only_new`, just the made-up ones, and last the one that went wrong if it is among
    them.
    """
    case, first = oracle.session.case, oracle.cutter.sample
    is_spread = case.is_generated and not oracle.session.target.capabilities.cannot_run
    own = case.samples if is_spread else case.samples[:FEW_SAMPLES]
    more = case.made_up_samples
    if case.profiles and not is_spread:
        seen = [_extents(oracle, each) for each in (first, *own, *more)]
        made = shape_samples(case.graph, case.profiles, oracle.session.reference, like=first)
        more += (each for each in made if _extents(oracle, each) not in seen)
    if only_new:
        return sorted(more, key=lambda each: each is first)
    return [first, *(each for each in (*own, *more) if each is not first)]


def _extents(oracle: Oracle, sample: Tensors) -> Profile:
    return profiles.exact(oracle.cutter.graph.inputs, oracle.cutter.profiles[0], sample)
