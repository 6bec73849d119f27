"""Keep a model on its fallback kernels, if only those that are compiled for a shape are wrong.

Such kernels can differ from one context to the next, so their fault may be slow to trace, and no
edit of the model is sure to avoid it. This remedy needs no culprit.
"""

from trt_bisect.search.fault import Whole
from trt_bisect.search.findings import Findings
from trt_bisect.search.remedy import Change
from trt_bisect.search.workarounds.applying import Changed
from trt_bisect.search.workarounds.proof import Proof

# A race shows late too, on any kernels, and one build might miss it.
_BUILDS = 3


def avoid_specialising(whole: Whole | None, findings: Findings) -> None:
    """Prove that setting on the whole model, if its first run was right and a later one wrong."""
    if not whole or not whole.trial.wrong or not (session := whole.oracle.session).steps.workaround:
        return
    target, options = session.target, {"specialize": False}
    if target.fault_shows_late and target.capabilities.specialises and session.case.profiles:
        with findings.extra_step("The search for a workaround"):
            changed = Changed(session.case.graph.model, options)
            Proof(whole, findings).attempt([Change(options=options)], changed, _BUILDS, [])
