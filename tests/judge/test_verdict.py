"""The verdict and the blame are functions of the evidence alone, so nothing is built here."""

from dataclasses import replace

import pytest

from trt_bisect.judge.evidence import (
    Agreement,
    Doubt,
    Evidence,
    Marking,
    Obstacle,
    Removal,
    Repeats,
    StandIns,
)
from trt_bisect.judge.values import Cause
from trt_bisect.judge.verdict import (
    Blame,
    blame,
    counts_against_model,
    passes_without_culprit,
    verdict,
    worst,
)
from trt_bisect.report import reasons
from trt_bisect.trials.outcome import Failure

# Two nodes, "a" and then "b", that go wrong every time, and pass without "b".
WRONG = Evidence(is_fully_cut=True, size=2, repeats=Repeats(4, 4), removal=Removal("b", "passes"))
FAILS = replace(WRONG, failure=Failure("build", "build", "internal error"))
HANGS = replace(WRONG, failure=Failure("timeout", "build", "no result within 5 s"))
NO_MEMORY = replace(WRONG, failure=Failure("build", "build", "out of memory"))
OVERFLOW, UNDEFINED = Cause("overflow", "a", ""), Cause("undefined", "a", "")
UNKNOWN, NAMED = Removal("b", "unknown"), Removal("a", "named")


@pytest.mark.parametrize(
    ("start", "facts", "expected", "blamed"),
    [
        (WRONG, {}, "wrong", "b"),
        (WRONG, {"removal": Removal("b", "alone"), "size": 1}, "wrong", "b"),
        (WRONG, {"repeats": Repeats(2, 12)}, "wrong", "b"),
        (WRONG, {"repeats": Repeats(1, 12)}, "wrong", Doubt.WENT_AWAY),
        (WRONG, {"is_fully_cut": False, "size": 40}, "wrong", "b"),
        (WRONG, {"removal": UNKNOWN}, "wrong", Doubt.INSEPARABLE),
        (WRONG, {"removal": UNKNOWN, "marking": Marking(writer="b")}, "wrong", "b"),
        (WRONG, {"removal": Removal(None, "alone")}, "wrong", Doubt.NO_WRITER),
        (WRONG, {"marking": Marking(inner="a")}, "wrong", "a"),
        (WRONG, {"untraced": Doubt.STOPPED}, "wrong", Doubt.STOPPED),
        (WRONG, {"untraced": Doubt.STOPPED, "outputs_agree": True}, "inconclusive", Doubt.STOPPED),
        (WRONG, {"cause": OVERFLOW}, "overflow", "a"),
        (WRONG, {"cause": UNDEFINED}, "undefined", "a"),
        (WRONG, {"has_unknown_scales": True}, "inconclusive", None),
        (WRONG, {"evaluator_gives": "actual"}, "inconclusive", None),
        (WRONG, {"evaluator_gives": "expected"}, "wrong", "b"),
        (WRONG, {"evaluator_gives": "neither"}, "wrong", "b"),
        (FAILS, {}, "fails", "b"),
        (FAILS, {"is_fully_cut": False}, "fails", Doubt.TOO_MANY_NODES),
        (FAILS, {"is_fully_cut": False, "removal": NAMED}, "fails", "a"),
        (FAILS, {"repeats": Repeats(1, 12), "removal": NAMED}, "fails", Doubt.WENT_AWAY),
        (FAILS, {"stand_ins": StandIns("a")}, "fails", "a"),
        (FAILS, {"stand_ins": StandIns(None)}, "fails", Doubt.ANY_NODES),
        (HANGS, {"size": 4}, "fails", "b"),
        (HANGS, {"size": 5}, "fails", Doubt.SLOW_BUILD),
        (NO_MEMORY, {}, "fails", Doubt.OUT_OF_MEMORY),
        (NO_MEMORY, {"size": 1}, "fails", Doubt.OUT_OF_MEMORY),
        # Outputs that were computed elsewhere allow no experiment.
        (Evidence(), {}, "wrong", None),
    ],
)
def test_one_fault(start, facts, expected, blamed):
    evidence = replace(start, **facts)
    assert verdict([evidence]) == expected
    assert blame(evidence) == (Blame(doubt=blamed) if isinstance(blamed, Doubt) else Blame(blamed))


@pytest.mark.parametrize("start", [WRONG, FAILS, replace(WRONG, marking=Marking(inner="a"))])
def test_a_failed_control_clears_every_node(start):
    assert blame(replace(start, set_up=Doubt.ANY_MODEL)) == Blame(None, Doubt.ANY_MODEL, True)


def test_a_smaller_test_case_cannot_undo_a_failed_control():
    larger = replace(WRONG, set_up=Doubt.RESIZES_INPUTS)
    assert blame(replace(WRONG, reduced_from=larger)) == Blame(None, Doubt.RESIZES_INPUTS, True)


def test_an_edit_rests_on_the_earlier_evidence_until_it_has_its_own():
    earlier = replace(WRONG, cause=OVERFLOW)
    unconfirmed, confirmed = Evidence(reduced_from=earlier), replace(WRONG, reduced_from=earlier)
    assert (verdict([unconfirmed]), blame(unconfirmed).node) == ("overflow", "a")
    assert (verdict([confirmed]), blame(confirmed).node) == ("wrong", "b")


def test_the_first_fault_decides():
    assert verdict([replace(WRONG, cause=OVERFLOW), WRONG]) == "overflow"
    assert verdict([FAILS], obstacle=Obstacle.STOPPED) == "fails"


@pytest.mark.parametrize(
    ("agreement", "obstacle", "expected"),
    [
        (Agreement(), None, "match"),
        (Agreement(needs_fp16=True), None, "match"),
        (Agreement(breach="too far"), None, "rounding"),
        (Agreement(breach="too far", not_compared=["y"]), None, "rounding"),
        (Agreement(not_compared=["y"]), None, "unchecked"),
        (Agreement(is_all_nan=True), None, "unchecked"),
        (None, None, "unchecked"),
        (None, Obstacle.CANNOT_RUN, "unchecked"),
        (Agreement(), Obstacle.REST_AGREES, "unchecked"),
        (Agreement(), Obstacle.STOPPED, "inconclusive"),
        (None, Obstacle.FLAWED_MODEL, "inconclusive"),
        (None, Obstacle.REFERENCE_FAILS, "inconclusive"),
    ],
)
def test_no_fault(agreement, obstacle, expected):
    assert verdict([], agreement, obstacle) == expected


@pytest.mark.parametrize("obstacle", Obstacle)
def test_no_obstacle_is_a_match_and_each_has_its_words(obstacle):
    assert verdict([], Agreement(), obstacle) in ("unchecked", "inconclusive")
    assert obstacle in reasons.OBSTACLES or obstacle is Obstacle.FLAWED_MODEL  # See `of_flaw`.


def test_each_doubt_has_its_words():
    assert set(reasons.DOUBTS) == set(Doubt)


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ([("match", None), ("wrong", None), ("overflow", None)], "wrong"),
        ([("wrong", None), ("fails", None)], "fails"),
        ([("match", None), ("unchecked", None)], "unchecked"),
        ([("match", None), ("inconclusive", Obstacle.REFERENCE_FAILS)], "inconclusive"),
        ([("match", None), ("inconclusive", Obstacle.INVALID_SHAPE)], "match"),
        ([("inconclusive", Obstacle.INVALID_SHAPE)], "inconclusive"),
        ([("match", None), *[("inconclusive", Obstacle.INVALID_SHAPE)] * 2], "inconclusive"),
        ([("wrong", None), *[("inconclusive", Obstacle.INVALID_SHAPE)] * 2], "wrong"),
    ],
)
def test_several_samples(samples, expected):
    assert worst(samples) == expected


@pytest.mark.parametrize(
    ("effect", "cause", "counts"),
    [
        (None, None, False),
        ("absent", None, False),
        ("unseen", None, True),
        ("unseen", OVERFLOW, False),
        ("present", OVERFLOW, True),
        ("explains", None, True),
        ("behind", None, True),
    ],
)
def test_what_counts_against_the_model(effect, cause, counts):
    assert counts_against_model(replace(WRONG, effect=effect, cause=cause)) == counts


@pytest.mark.parametrize(
    ("evidence", "is_shown"),
    [
        (WRONG, True),
        (replace(WRONG, removal=UNKNOWN, marking=Marking(writer="b")), False),
        (replace(WRONG, cause=OVERFLOW), False),
        (replace(WRONG, repeats=Repeats(1, 12)), False),
        (replace(FAILS, stand_ins=StandIns("a")), False),
    ],
)
def test_passing_without_the_culprit_is_claimed_only_of_the_node_removed(evidence, is_shown):
    assert passes_without_culprit(evidence) == is_shown
