"""What to do next."""

from trt_bisect.judge.evidence import Doubt
from trt_bisect.judge.failure_kinds import Setting
from trt_bisect.judge.verdict import Verdict
from trt_bisect.report import reasons
from trt_bisect.report.data import culprit_as_data, kind_of_failure, lacking_setting
from trt_bisect.report.record import Record
from trt_bisect.search.result import Diagnosis, Result

# A narrower type could explain a relative error below this.
_NEAR = 0.1
FOR_MEMORY = (
    "Memory ran out. Free some or make the profile smaller, raise any limit on the workspace, "
    "and run it again."
)
FOR_DRIVER = "Check the model on a machine with a GPU, where this node may well build."
_FOR_A_SWEEP: dict[Verdict, str] = {
    "match": "To check real inputs, and each node, bisect the model.",
    "unchecked": "Fix the cause below, and sweep again.",
    "inconclusive": "Fix the cause below, or pass `shapes` that the model takes, and sweep again.",
}


def for_fault(
    found: Diagnosis, result: Result, target: str, *, can_search: bool, is_function: bool
) -> str:
    """`can_search` is false for outputs or an engine that were made elsewhere."""
    if found.verdict == "overflow":
        how = ", as the workaround below does" if result.fix else ", such as FP32"
        return f"Keep that node in a wider type{how}."
    if (cause := found.evidence.cause) and cause.is_folded_nan:
        return "Keep the NaN out of the model or, if you need it, build with strict_nans=True."
    if cause and cause.may_divide_zeros:
        if result.fix:
            return "Use the workaround below. This is no defect to report."
        # Only a build with the guard tells this NaN from one that the target makes later.
        return "Make that node give 0 for 0/0, and check again. Report any NaN that remains."
    if found.verdict == "undefined":
        return "Fix the model or its inputs. This is no defect to report."
    if setting := lacking_setting(found):
        return for_setting(setting)
    if found.evidence.failure and found.evidence.failure.is_out_of_memory:
        return _with_remedy(result, FOR_MEMORY)
    if found.evidence.failure and found.evidence.failure.lacks_driver:
        remedy = remedy_of(result)
        return FOR_DRIVER + (f" To build it with none, use the {remedy} below." if remedy else "")
    if found.blame.doubt is Doubt.STOPPED:
        return "Run the search again and let it finish. Nothing here is confirmed yet."
    if found.verdict == "inconclusive":
        return "Do not report this as a defect before you have ruled out the cause below."
    if found.blame.doubt is Doubt.PROBE:
        return "Probe a smaller part, or bisect the model, which confirms the node."
    if result.hints:
        step = f"Fix your {'function' if is_function else 'own code'}, as the hint below says."
        # An engine that mislays whole items gives the same outputs as code that does.
        return step if can_search else f"{step} If it makes no such mistake, bisect the model."
    wrong = trial.wrong if (trial := result.as_the_user_has_it(found)) else ()
    is_misshapen = any(each.actual_shape != each.expected_shape for each in wrong)
    if not can_search and is_misshapen:
        return "Check your output buffer's size and shape. If they are right, bisect the model."
    if not can_search:
        return "Bisect the model on these inputs, to see whether a new engine does the same."
    if found.blame.is_set_up and found.evidence.hangs:
        return "Raise the time-out, since even one node exceeds it. No node is to blame."
    if found.blame.is_set_up and is_function:
        is_near = wrong and not is_misshapen and all(x.relative_error < _NEAR for x in wrong)
        rounds = ", or declare its precision with tb.Custom" if is_near else ""
        return f"Fix your function{rounds}. No node is to blame."
    if found.blame.is_set_up:
        return f"Check how {target} is set up. No node is to blame."
    if found.culprit is None and result.refusal:
        return "Make your function or hook accept subgraphs of the model. See the note below."
    if kind_of_failure(found) == "limit" and found.blame.doubt is not Doubt.WENT_AWAY:
        return _for_limit(found, result, target)
    if found.test_case is None or found.is_withheld:
        return "There is no reproducer to report, for the reason given below."
    if found.blame.doubt is Doubt.WENT_AWAY:
        return "Do not rely on this engine yet. Search again with cache=None, to see if it recurs."
    return _with_remedy(result, "Save the reproducer, and file the bug report that comes with it.")


def for_setting(setting: Setting) -> str:
    return (
        f"The build lacks a setting, which is no defect. Give tb.TensorRT({setting.option}), or "
        f"{setting.flag} to the command and to trtexec, and run it again."
    )


def _for_limit(found: Diagnosis, result: Result, target: str) -> str:
    step, failure = "Change the model to avoid what the message names.", found.evidence.failure
    if found.culprit and failure and "Plugin not found" in failure.message:
        op = "::".join(filter(None, (found.culprit.domain, found.culprit.op_type)))
        step = f"Replace the op {op}, which {target} lacks, or load a plugin for it."
    if remedy := remedy_of(result):
        step = f"Use the {remedy} below."
    return f"{step} This is a limit that {target} states, and no defect."


def remedy_of(result: Result) -> str | None:
    return "workaround" if result.fix else "fallback" if result.fallback else None


def _with_remedy(result: Result, step: str) -> str:
    return f"Use the {remedy} below. {step}" if (remedy := remedy_of(result)) else step


def without_fault(result: Result, target: str, *, is_own_code: bool, has_other_shapes: bool) -> str:
    if step := reasons.of_result(result, target)[1]:
        return step
    if result.verdict == "rounding" and result.fix:
        return "Use the workaround below, or give a tolerance that accepts this error."
    if result.verdict == "rounding":
        part = (
            "nodes named below" if result.agreement and result.agreement.contributors else "model"
        )
        return f"Keep the {part} in a wider type, or give a tolerance that accepts this error."
    if result.skipped:
        return "To check those ops too, give a reference function that has them."
    if result.verdict != "match":
        return "Check the model, its inputs and the reference, and try again."
    if is_own_code:
        return (
            "If results still look wrong, check the export and what you do with the outputs. "
            "To check each node too, bisect the model."
        )
    if has_other_shapes:
        return "Other shapes may be wrong, so give samples of them, or `sweep` the ONNX model."
    return "If your application still goes wrong, give its own outputs to `compare`."


def for_opset(known: int | None, result: Result) -> str:
    """For a culprit whose op is newer than the target. That is no defect to report."""
    remedy = remedy_of(result)
    step = f"This op is newer than the parser. Export with opset_version={known}, and try again."
    return f"{step} Or use the {remedy} below." if remedy else step


def for_probe(result: Result, usual: str) -> str:
    is_right = result.verdict == "match"
    return "Probe another part, or a larger one: a fault may need a fusion." if is_right else usual


def for_rerun(result: Result, saved: Record, usual: str) -> str:
    if result.verdict == "match":
        return "The saved fault is gone. Bisect the whole model to see whether that is right too."
    if not result.diagnoses or result.verdict == "inconclusive":
        return usual
    found = result.diagnoses[0]
    failure = found.trial.failure if found.trial else None
    # A search that was stopped early saved no culprit.
    now = (found.verdict, failure and failure.phase, saved.culprit and culprit_as_data(found))
    if now == (saved.verdict, saved.phase, saved.culprit):
        return "The saved fault is still there."
    return f"This is not the fault that was saved. {usual}"


def for_sweep(verdict: Verdict) -> str:
    return _FOR_A_SWEEP.get(verdict, "Bisect the model with the same profile to find the node.")
