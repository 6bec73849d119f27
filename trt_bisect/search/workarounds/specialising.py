"""Keep a model on its fallback kernels, if only those that are compiled for a shape are wrong.

Such kernels can differ from one context to the next, so their fault may be slow to trace, and no
edit of the model is sure to avoid it. This remedy needs no culprit.
"""

from trt_bisect.judge import Doubt
from trt_bisect.search.fault import Fault, Whole
from trt_bisect.search.findings import Findings
from trt_bisect.search.remedy import Change
from trt_bisect.search.workarounds.applying import Changed
from trt_bisect.search.workarounds.behind import faults_of
from trt_bisect.search.workarounds.judging import Original
from trt_bisect.search.workarounds.proof import Proof
from trt_bisect.search.workarounds.trying import refusal

# A race shows late too, on any kernels, and one build might miss it.
_BUILDS = 3
_OPTIONS = {"specialize": False}


def avoid_specialising(whole: Whole | None, findings: Findings) -> None:
    """Prove that setting on the whole model, if its first run was right and a later one wrong."""
    if not whole or not whole.trial.wrong or not (session := whole.oracle.session).steps.workaround:
        return
    target = session.target
    if target.fault_shows_late and target.capabilities.specialises and session.case.profiles:
        with findings.extra_step("The search for a workaround"):
            changed = Changed(session.case.graph.model, _OPTIONS)
            Proof(whole, findings).attempt([Change(options=_OPTIONS)], changed, _BUILDS, [])


def review_specialising(whole: Whole, findings: Findings) -> None:
    """Withdraw that workaround unless it also mends each fault that has been traced since."""
    fix, session = findings.facts.fix, whole.oracle.session
    if (
        fix
        and fix.options == _OPTIONS
        and not all(_is_mended(x, whole) for x in faults_of(findings))
    ):
        session.target.counts.remedied = None
        findings.record(fix=None)


def _is_mended(fault: Fault, whole: Whole) -> bool:
    """Try the setting as often as this fault needs, or see the model go wrong without it."""
    session, test_case = whole.oracle.session, fault.test_case
    if fault.blame.doubt is not Doubt.WENT_AWAY:
        original = Original(fault.oracle, test_case.model)
        return not refusal(fault.oracle, test_case, Changed(test_case.model, _OPTIONS), original)
    # No subgraph shows it, as when it needs earlier calls at other shapes.
    case, target = session.case, session.target
    original, samples = Original(whole.oracle, case.graph.model), list(case.every_sample)

    def is_wrong(_: int) -> bool:
        outcome = target.run(case.graph.model, samples, case.profiles, runs=target.many_runs)
        return not outcome.failure and original.first_wrong(outcome, samples) is not None

    return all(session.schedule.each(range(_BUILDS), is_wrong))
