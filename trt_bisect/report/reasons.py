"""Why no node is blamed, or why a model with no fault is no `match`."""

from trt_bisect.judge.evidence import Agreement, Doubt, Evidence, Flaw, Obstacle
from trt_bisect.judge.reference import plain
from trt_bisect.judge.verdict import obstacle_in
from trt_bisect.search.result import Result
from trt_bisect.tensors import first_shapes

DOUBTS = {
    Doubt.STOPPED: "The search was stopped before it had confirmed a node.",
    Doubt.BUILT_ENGINE: "A built engine cannot be cut into subgraphs.",
    Doubt.PROBE: "A probe makes one build, which confirms no node.",
    Doubt.NO_SINGLE_SAMPLE: "No sample fails by itself, so the failure is either flaky or needs "
    "several samples in a row.",
    Doubt.WHOLE_SEQUENCE: "It was seen only in the whole model, after the other calls.",
    Doubt.NO_WRITER: "The wrong output is an input or a weight, so no node writes it.",
    Doubt.INSEPARABLE: "The nodes below could not be tested separately, so any may be at fault.",
    Doubt.WENT_AWAY: (
        "It stopped failing during the search, so it cannot be traced to a node, and no "
        "workaround can be proven."
    ),
    Doubt.SLOW_BUILD: "No small subgraph is slow, so the time-out may just be too short.",
    Doubt.OUT_OF_MEMORY: "The nodes below need more memory than there is. None need be faulty.",
    Doubt.LACKS_SETTING: "The message asks for a setting of the build, so no node is at fault.",
    Doubt.TOO_MANY_NODES: "The failure needs too many nodes to test them one by one.",
    Doubt.ANY_NODES: "It still goes wrong with another node in the place of any one of these.",
    Doubt.ANY_MODEL: "Even a trivial model goes wrong on {target}: one node, with your model's "
    "opset and float type, and a dynamic shape if yours has one.",
    Doubt.TRIVIAL_NOT_TRIED: "A trivial model could not be tried on {target}, so a broken set-up "
    "cannot be told from a faulty node.",
    Doubt.CHANGES_OUTPUTS: "Your function goes wrong even on a model that only returns the right "
    "outputs as constants. It may change the inputs or outputs, or ignore the model that it gets.",
    Doubt.CHANGES_INPUTS: "Your function goes wrong even on a model that only copies its inputs.",
    Doubt.UNDOES_ITS_CHANGE: "Your function changes the inputs before the run, and undoes that "
    "change on outputs of the same shape.",
    Doubt.RESIZES_INPUTS: "Your function runs the model at other shapes than it is given. "
    "It may pad, crop or split the inputs.",
    Doubt.TAKES_NO_CONTROL: "Your function cannot run models with other inputs and outputs, "
    "so a mistake in it cannot be told from a faulty node.",
}
# What is wrong, and what to do about it if there is more to say than usual.
OBSTACLES = {
    Obstacle.STOPPED: (
        "There is no result, because the search {stopped}.",
        "Raise the limit or remove what stopped it, and run it again. Cached builds are kept.",
    ),
    Obstacle.CANNOT_RUN: (
        "The model parses and builds, but no values were compared, because {detail}.",
        "Run it on a machine whose GPU this TensorRT can use.",
    ),
    Obstacle.POOR_SCALES: (
        "The outputs are off even with every node in FP32, and a poor INT8 scale hides why.",
        "Correct the scales below, and run it again.",
    ),
    Obstacle.EXPORT_DIFFERS: (
        "The export is at fault: on the reference, the ONNX model already differs from your "
        "module{detail}.",
        "Change the module so that it exports faithfully, and try again. If you never feed that "
        "size, list those that you do in `shapes`. No engine was built.",
    ),
    Obstacle.MISFED: (
        "The outputs agree for your input, but DeepStream would not feed the model such values.",
        "Correct the config as the hint says, and try again.",
    ),
    Obstacle.OTHER_ENGINE: (
        "The outputs agree, but DeepStream builds another engine, because of {detail}.",
        "Check the engine that DeepStream has built, with --loadEngine or tb.TensorRT(engine=...).",
    ),
    Obstacle.DUMMY_SCALES: (
        "The model builds and runs, but its accuracy means nothing: INT8 has no calibration, so "
        "every tensor got a dummy range, as in trtexec.",
        "Give a calibration cache, or samples to calibrate on.",
    ),
    Obstacle.REFERENCE_FAILS: ("The reference fails on this model: {detail}", ""),
    Obstacle.INVALID_SHAPE: ("The reference cannot run the model at this shape: {detail}", ""),
    Obstacle.NOT_COMPARED: ("No fault was found, but the outputs {lacking} were not compared.", ""),
    Obstacle.BRANCH_NOT_RUN: (
        "The outputs agree, but {detail} was not checked, because no input runs it.",
        "Give a sample that runs it too, or shapes=[] to check only what your inputs do.",
    ),
    Obstacle.EMPTY_OUTPUT: (
        "The outputs agree, but {detail} is empty for every input, so its values were not checked.",
        "Give a sample for which the model selects something, or shapes=[] to check only what "
        "your inputs do.",
    ),
    Obstacle.ALL_NAN: (
        "Nothing could be checked, because even the reference gives only NaN.{nan}",
        "Fix the inputs or the model, and try again.",
    ),
    Obstacle.REFERENCES_DISAGREE: (
        "The outputs agree with the reference, but ONNX's own evaluator gives another result at "
        "{disputed}, so both may be wrong.",
        "Compare that node's result with the framework that the model came from.",
    ),
    Obstacle.REST_NOT_CHECKED: ("No values were compared, because the reference lacks an op.", ""),
    Obstacle.REST_AGREES: (
        "Some nodes were not checked, because the reference lacks their ops. All others agree.",
        "",
    ),
    Obstacle.REST_WRONG_ONLY_ALONE: (
        "The model could not be checked, because the reference lacks some ops. With those cut "
        "out, {target} goes wrong, but the cut itself may be the cause.",
        "",
    ),
    Obstacle.REST_RIGHT_ONLY_ALONE: (
        "Some values are off by more than rounding, but only while the ops that the reference "
        "lacks are in the model, so no node could be tested.",
        "",
    ),
    Obstacle.OTHER_OUTPUTS_AGREE: (
        "Only the outputs {detail} were checked, and they agree. The others need ops that the "
        "reference lacks.",
        "",
    ),
}
_ONLY_MEASURED = "Both sides ran, but the search {stopped} before it had judged their difference."
_ONLY_OUTPUTS_JUDGED = (
    "The outputs are within rounding, but the search {stopped} before it had checked each node."
)
ONLY_FP16 = "The outputs are right for an FP16 engine, but too far off for FP32 or TF32."
UNLESS_FP16 = "If the engine was built without FP16, this is no match, so bisect the model."


def of_result(result: Result, target: str) -> tuple[str, str]:
    agreement = result.agreement or Agreement()
    if result.flaw:
        return of_flaw(result.flaw)
    obstacle = result.obstacle or obstacle_in(result.agreement)
    if obstacle and result.verdict != "rounding":
        (what, step), node = OBSTACLES[obstacle], agreement.disputed
        if obstacle is Obstacle.STOPPED and result.errors_so_far:
            is_judged = result.whole and all(each.is_compared for each in result.errors_so_far)
            what = _ONLY_OUTPUTS_JUDGED if is_judged else _ONLY_MEASURED
        if obstacle is Obstacle.NOT_COMPARED and set(agreement.not_compared) - set(result.outputs):
            step = "Give the missing outputs too."
        return what.format(
            target=target,
            stopped=result.stopped,
            detail=result.detail,
            lacking=list(agreement.not_compared),
            nan=agreement.nan_source,
            disputed=node and f"'{node.name}' ({node.op_type})",
        ), step
    if agreement.needs_fp16 and not agreement.breach:
        return ONLY_FP16, UNLESS_FP16
    return "", ""


def of_flaw(flaw: Flaw) -> tuple[str, str]:
    """What is wrong with the user's model, and what to do about it."""
    at = f"'{flaw.node.name}' ({flaw.node.op_type})" if flaw.node else "its outputs"
    if flaw.kind == "original":
        return (
            f"The model computes something else than its original, first at {at}: {flaw.cause}.",
            "Check that it is the right model, and convert it again. This is not rounding.",
        )
    if flaw.kind == "shape":
        return (
            f"The model is invalid at a shape of its profile, {first_shapes(flaw.shapes)}. The "
            f"reference stops at {at}: {plain(flaw.cause)}",
            "Narrow the profile, or export the model so that it takes that shape.",
        )
    return (
        f"The reference cannot run the model: it stops at {at}. {plain(flaw.cause)}",
        "Fix the model or its inputs, and try again. This is no defect to report.",
    )


def stood_in(refusal: str) -> str:
    return (
        "ONNX Runtime refused the model or a cut of it, so it was run node by node. ONNX's own "
        "evaluator stood in for any node that was still refused, and so gives no second opinion. "
        f"ONNX Runtime said: {plain(refusal)}"
    )


def why(evidence: Evidence, target: str) -> str | None:
    evidence = evidence.confirmed
    if evidence.cause:
        return evidence.cause.reason
    if evidence.has_unknown_scales:
        return (
            "With INT8 and no Q/DQ nodes, the scales are not in the model. Some are unknown or "
            "poor, so there is no telling how much error is rounding."
        )
    if evidence.evaluator_gives == "actual":
        return f"ONNX's own evaluator agrees with {target}, so the reference may be wrong."
    if evidence.outputs_agree:
        return (
            "A subgraph gave wrong values, but the whole model's outputs are within rounding. "
            "The cause may be the cut itself, an overflow or an undefined result."
        )
    return None
