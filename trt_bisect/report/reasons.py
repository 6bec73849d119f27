"""Why no node is blamed, or why a model with no fault is no `match`."""

from trt_bisect.judge.evidence import Agreement, Doubt, Evidence, Obstacle
from trt_bisect.judge.verdict import obstacle_in
from trt_bisect.search.result import Result

DOUBTS = {
    Doubt.STOPPED: "The search {stopped} before it came to one node.",
    Doubt.BUILT_ENGINE: "A built engine cannot be cut.",
    Doubt.NO_SINGLE_SAMPLE: "Each sample runs alone, so the failure comes and goes "
    "or needs several.",
    Doubt.NO_WRITER: "The wrong output is an input or a weight, so no node writes it.",
    Doubt.INSEPARABLE: "These nodes could not be tested apart, so any of them may be at fault.",
    Doubt.ONLY_ONCE: "It failed once and never again, which is too seldom to trace to a node.",
    Doubt.SLOW_BUILD: "No small part of it is slow. The time-out may just be too short.",
    Doubt.OUT_OF_MEMORY: "It runs out of memory, which no one node does alone.",
    Doubt.TOO_MANY_NODES: "The failure needs more nodes than could be tested one by one.",
    Doubt.ANY_NODES: "Other nodes in their place fail too, so it is not about any one of them.",
    Doubt.ANY_MODEL: "The target also goes wrong on a trivial model of this opset, "
    "type and kind of shape.",
    Doubt.CHANGES_OUTPUTS: "The function also goes wrong on a model that only "
    "holds the right outputs. "
    "It may change inputs or outputs, or not run the model that it is given.",
    Doubt.CHANGES_INPUTS: "The function also goes wrong on a model that only copies these inputs.",
    Doubt.UNDOES_ITS_CHANGE: "The function changes these inputs, and changes "
    "an output of the same shape back.",
    Doubt.RESIZES_INPUTS: "The function runs the model at other shapes than it is given. "
    "It may pad, crop or split the inputs.",
    Doubt.TAKES_NO_CONTROL: "The function cannot run models with other inputs and outputs, "
    "so its own part in the result cannot be told from a node's.",
}
# What is wrong, and what to do about it if there is more to say than usual.
OBSTACLES = {
    Obstacle.STOPPED: ("The search {stopped}.", "Run it again, and let it go on for longer."),
    Obstacle.CANNOT_RUN: (
        "The model parses and builds, but no values were compared, because {detail}.",
        "Run it on a machine whose GPU this TensorRT can use.",
    ),
    Obstacle.REFERENCE_FAILS: ("The reference cannot judge this model: {detail}", ""),
    Obstacle.INVALID_MODEL: ("The reference cannot run the model; it stops at {detail}.", ""),
    Obstacle.INVALID_SHAPE: ("The reference cannot run it: {detail}", ""),
    Obstacle.NOT_COMPARED: ("No fault was found, but the outputs {lacking} were not compared.", ""),
    Obstacle.ALL_NAN: (
        "The reference gives only NaN too, so a fault could not show.{nan}",
        "Mend the inputs or the model, and try again.",
    ),
    Obstacle.REST_NOT_CHECKED: ("The reference lacks some ops, and no values were compared.", ""),
    Obstacle.REST_AGREES: (
        "The reference lacks some ops, and given their results every other node agrees.",
        "",
    ),
    Obstacle.REST_WRONG_ONLY_ALONE: (
        "With the ops that the reference lacks cut out, the target goes wrong, but your "
        "model is not shown to have that fault.",
        "",
    ),
    Obstacle.REST_RIGHT_ONLY_ALONE: (
        "With the ops that the reference lacks cut out, the other nodes are right, but with "
        "them in place they are beyond rounding.",
        "",
    ),
    Obstacle.OTHER_OUTPUTS_AGREE: (
        "The outputs {detail} agree, and the rest need ops that the reference lacks.",
        "",
    ),
}
ONLY_FP16 = "The difference is what FP16 explains, and more than FP32 or TF32 does."
UNLESS_FP16 = "If the engine was built without FP16, this is no match, so bisect the model."


def of_result(result: Result) -> tuple[str, str]:
    agreement = result.agreement or Agreement()
    if obstacle := result.obstacle or obstacle_in(result.agreement):
        what, step = OBSTACLES[obstacle]
        if obstacle is Obstacle.NOT_COMPARED and set(agreement.not_compared) - set(result.outputs):
            step = "Give the other outputs too."
        return what.format(
            stopped=result.stopped,
            detail=result.detail,
            lacking=list(agreement.not_compared),
            nan=agreement.nan_source,
        ), step
    if agreement.needs_fp16 and not agreement.breach:
        return ONLY_FP16, UNLESS_FP16
    return "", ""


def why(evidence: Evidence) -> str | None:
    evidence = evidence.confirmed
    if evidence.cause:
        return evidence.cause.reason
    if evidence.has_unknown_scales:
        return "INT8 without Q/DQ nodes rounds by scales that are not in the model."
    if evidence.evaluator_gives == "actual":
        return "ONNX's own evaluator gives the target's result, so the reference is the suspect."
    if evidence.outputs_agree:
        return (
            "The model's outputs are within rounding, but a piece that was cut from it gave "
            "wrong values. Cutting can cause that, and so can overflow or an undefined result."
        )
    return None
