"""Turn evidence into a verdict and blame.

Nothing here runs a model, and every entry point calls it.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias, get_args

from trt_bisect.judge.evidence import Agreement, Doubt, Evidence, Obstacle

Verdict: TypeAlias = Literal[
    "fails", "wrong", "overflow", "undefined", "rounding", "inconclusive", "unchecked", "match"
]
WORST_FIRST: tuple[Verdict, ...] = get_args(Verdict)

_INCONCLUSIVE = (
    Obstacle.STOPPED,
    Obstacle.POOR_SCALES,
    Obstacle.MISFED,
    Obstacle.EXPORT_DIFFERS,
    Obstacle.REFERENCE_FAILS,
    Obstacle.REFERENCES_DISAGREE,
    Obstacle.FLAWED_MODEL,
    Obstacle.INVALID_SHAPE,
    Obstacle.REST_RIGHT_ONLY_ALONE,
)
# A time-out that needs more nodes than this is more likely a slow build than a hang.
_LARGEST_HANG = 4


class Blame(NamedTuple):
    """Names the node to blame, or says why there is none."""

    node: str | None = None
    doubt: Doubt | None = None
    is_set_up: bool = False
    """Whether the target goes wrong with none of the user's nodes too."""


def verdict(
    faults: Sequence[Evidence], agreement: Agreement | None = None, obstacle: Obstacle | None = None
) -> Verdict:
    """Give the verdict on a model, or one sample of it. Of several faults, the first decides."""
    if not faults:
        if obstacle is Obstacle.BRANCH_NOT_RUN and agreement and agreement.breach:
            obstacle = None
        if obstacle := obstacle or obstacle_in(agreement):
            return "inconclusive" if obstacle in _INCONCLUSIVE else "unchecked"
        return "rounding" if agreement and agreement.breach else "match"
    first = faults[0].confirmed
    if first.failure:
        return "fails"
    if first.cause:
        return first.cause.verdict
    if first.outputs_agree or first.has_unknown_scales or first.evaluator_gives == "actual":
        return "inconclusive"
    return "wrong"


def worst(samples: Sequence[tuple[Verdict, Obstacle | None]]) -> Verdict:
    """Give the worst verdict of several samples.

    Shapes that the model itself cannot take count only if most are such.
    """
    valid = [each for each, obstacle in samples if obstacle is not Obstacle.INVALID_SHAPE]
    verdicts = valid if 2 * len(valid) >= len(samples) else [each for each, _ in samples]
    return min(verdicts, key=WORST_FIRST.index, default="inconclusive")


def obstacle_in(agreement: Agreement | None) -> Obstacle | None:
    """Say why outputs that agree prove nothing, if that is so."""
    if agreement is None:
        return Obstacle.NOT_COMPARED
    if agreement.breach:
        return None
    if agreement.disputed is not None:
        return Obstacle.REFERENCES_DISAGREE
    if agreement.not_compared:
        return Obstacle.NOT_COMPARED
    return Obstacle.ALL_NAN if agreement.is_all_nan else None


def counts_against_model(evidence: Evidence) -> bool:
    """Say whether a fault matters to the user's own model.

    Overflow or an undefined value that changes no output is nothing to fix.
    """
    if evidence.effect == "unseen":
        return verdict([evidence]) == "wrong"
    return evidence.effect not in (None, "absent")


def blame(evidence: Evidence) -> Blame:
    evidence = evidence.confirmed
    if evidence.cause:
        return Blame(evidence.cause.node)
    # A smaller model may pass the control that the larger one failed.
    if evidence.reduced_from and (earlier := blame(evidence.reduced_from)).is_set_up:
        return earlier
    if doubt := evidence.untraced or too_weak(evidence):
        return Blame(doubt=doubt)
    if evidence.set_up:  # If the evaluator takes the target's side, the reference is the suspect.
        return Blame(None, None if evidence.evaluator_gives == "actual" else evidence.set_up, True)
    found = _from_experiments(evidence)
    return Blame(doubt=found.doubt) if verdict([evidence]) == "inconclusive" else found


def too_weak(evidence: Evidence) -> Doubt | None:
    """Say why the test case cannot single out a node, whatever the controls would show."""
    failure, repeats = evidence.failure, evidence.repeats
    if repeats and repeats.was_only_once:
        return Doubt.WENT_AWAY
    if not failure or (evidence.removal and evidence.removal.outcome == "named"):
        return None
    if evidence.hangs and evidence.size > _LARGEST_HANG:
        return Doubt.SLOW_BUILD
    if failure.is_out_of_memory:  # Any node can lack memory, since other processes take it too.
        return Doubt.OUT_OF_MEMORY
    return None if evidence.is_fully_cut else Doubt.TOO_MANY_NODES


def _from_experiments(evidence: Evidence) -> Blame:
    removal, marking = evidence.removal, evidence.marking
    if evidence.stand_ins:
        needed = evidence.stand_ins.needed
        return Blame(needed, None if needed else Doubt.ANY_NODES)
    if marking.inner or not removal:
        return Blame(marking.inner)
    if removal.suspect and removal.outcome != "unknown":
        return Blame(removal.suspect)
    if marking.writer:
        return Blame(marking.writer)
    return Blame(doubt=Doubt.INSEPARABLE if removal.suspect else Doubt.NO_WRITER)


def passes_without_culprit(evidence: Evidence) -> bool:
    removal, culprit = evidence.removal, blame(evidence).node
    return removal is not None and (removal.suspect, removal.outcome) == (culprit, "passes")
