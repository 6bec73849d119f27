"""Put a search's facts in plain words."""

import math
from collections.abc import Iterator, Sequence

from onnx import NodeProto, TensorProto, helper

from trt_bisect.backends.base import NOTICE
from trt_bisect.graph import external
from trt_bisect.judge.difference import Difference
from trt_bisect.judge.evidence import Agreement, Doubt, Repeats
from trt_bisect.judge.verdict import passes_without_culprit
from trt_bisect.report import reasons
from trt_bisect.search.result import Diagnosis, Result
from trt_bisect.tensors import Tensors, format_shape
from trt_bisect.trials.outcome import Failure

_MOST_LISTED = 8
_LONGEST_MESSAGE = 1000
_LONGEST_VALUE = 60
_SWAMPED = 0.3
_UNUSUAL = 2.0
_GERUNDS = {"parse": "parsing", "build": "building", "run": "running"}
_REACH = {
    "explains": "Fed the real values, the fault accounts for the whole model's wrong outputs.",
    "unseen": "On these inputs it barely shows in the model's outputs. Others may expose it.",
}


def node_name(node: NodeProto) -> str:
    return f"'{node.name}' ({node.op_type})"


def printable(text: str) -> str:
    """Names come from the model, and must not drive the terminal."""
    return "".join(c if c.isprintable() or c in " \n\t" else ascii(c)[1:-1] for c in text)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def attributes(node: NodeProto) -> list[str]:
    plain = (each for each in node.attribute if each.type not in (each.GRAPH, each.GRAPHS))
    return [f"{each.name}={_brief(helper.get_attribute_value(each))}" for each in plain]


def _brief(value: object) -> str:
    if isinstance(value, TensorProto):
        is_small = math.prod(value.dims) <= _MOST_LISTED and not external.is_external(value)
        return _brief(external.to_array(value).tolist()) if is_small else format_shape(value.dims)
    if isinstance(value, list):
        return f"[{listed(list(map(_brief, value)))}]"
    if isinstance(value, bytes):
        return value[:_LONGEST_VALUE].decode(errors="replace")
    return f"{value:.7g}" if isinstance(value, float) else str(value)[:_LONGEST_VALUE]


def listed(items: Sequence[str]) -> str:
    extra = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f" and {extra} more" if extra > 0 else "")


def shapes(sample: Tensors) -> str:
    return listed([f"{name} {format_shape(array.shape)}" for name, array in sample.items()])


def notices(log: str) -> list[str]:
    lines = (line.removeprefix(NOTICE) for line in log.splitlines() if line.startswith(NOTICE))
    return list(dict.fromkeys(lines))


def headline(found: Diagnosis) -> str:
    at = "" if found.culprit is None else f" at {node_name(found.culprit)}"
    at += f", inside {node_name(found.inside)}" if found.inside else ""
    failure = found.trial.failure if found.trial else None
    if failure:
        return f"{_what_failed(failure)}{at and ',' + at}."
    if found.verdict == "overflow":
        return f"A value leaves the range of its type{at}."
    if found.verdict == "undefined":
        return f"ONNX defines no result{at}, so this is no defect."
    if found.verdict == "inconclusive":
        return "The two sides differ, but it is not clear that the target is the one at fault."
    if found.test_case is None:
        return "The outputs differ from the reference's by more than rounding."
    return f"The target computes wrong values{at}."


def details(
    found: Diagnosis, result: Result, *, of_reproducer: bool = False, is_rerun: bool = False
) -> Iterator[tuple[str, str]]:
    """Labelled paragraphs. The figures are for the user's own values, unless `of_reproducer`."""
    measured = found.trial if of_reproducer else result.as_the_user_has_it(found)
    trial = measured if measured is result.whole else found.trial
    reason = reasons.why((found if of_reproducer else found.measured or found).evidence)
    if doubt := found.blame.doubt:
        text = reasons.DOUBTS[doubt].format(stopped=result.stopped)
        if doubt is Doubt.STOPPED and found.verdict == "wrong":
            text += " Overflow and undefined results are not ruled out."
        yield "No culprit", text
    if reason:
        yield "Why", reason
    if trial and trial.failure:
        yield "Message", trial.failure.message[:_LONGEST_MESSAGE]
    if measured and measured.wrong:
        shown = measured.wrong[: 1 if found.test_case else _MOST_LISTED]
        yield "How far off", " ".join(map(_how_far, shown))
    if trial and (seen := notices(trial.log)):
        yield "Also seen", " ".join(seen[:_MOST_LISTED])
    if found.test_case and not found.blame.is_set_up:
        if needs := " ".join(_needs(found)):
            yield "Also needs" if found.culprit is not None else "Narrowed to", needs
        yield "Confirmed", " ".join(_proof(found, is_rerun))
    if found.neutral:
        kept = "; ".join(found.neutral[1])
        yield "Neutral", f"The reproducer has neutral names and values. Still original: {kept}."
    elif found.is_withheld and found.test_case:
        yield "Neutral", "No neutral reproducer could be confirmed, so none is offered."


def agreement(found: Agreement) -> Iterator[tuple[str, str]]:
    largest = sorted(found.differences, key=lambda each: -each.relative_error)
    for each in largest[:_MOST_LISTED]:
        yield "Difference", _how_close(each, found.typical.get(each.tensor))
    for tie in found.ties:
        yield (
            "Near tie",
            f"{tie.flipped} of {tie.total} results of {node_name(tie.node)} flipped. The widest "
            f"margin was {tie.margin:.2g}, and rounding can move it by {tie.allowed:.2g}.",
        )
    if found.contributors:
        shares = [f"{node_name(node)} {error:.2g}" for node, error in found.contributors]
        yield "Mostly from", f"{', '.join(shares)}: the relative output error from each alone."
    if found.tensors_checked:
        yield "Node by node", f"{count(found.tensors_checked, 'tensor')} marked and checked."


def skipped(nodes: Sequence[NodeProto]) -> str:
    ops = dict.fromkeys(".".join(filter(None, (node.domain, node.op_type))) for node in nodes)
    return f"{listed(list(map(node_name, nodes)))}. The reference lacks {listed(list(ops))}."


def _what_failed(failure: Failure) -> str:
    doing = _GERUNDS[failure.phase]
    if failure.stage == "crash":
        return f"The target crashes while {doing} the model"
    if failure.stage == "timeout":
        return f"The target times out while {doing} the model"
    return f"The target cannot {failure.stage} the model"


def _how_far(found: Difference) -> str:
    name = f"'{found.tensor}'"
    if found.actual_shape != found.expected_shape:
        actual, expected = map(format_shape, (found.actual_shape, found.expected_shape))
        return f"{name} has the shape {actual}, not {expected}."
    text = f"{found.wrong_elements} of {found.size} elements of {name} are beyond rounding"
    if found.relative_error and math.isfinite(found.largest_error):
        text += f" (relative error {found.relative_error:.2g})"
    if worst := found.worst:
        text += (
            f". At {list(worst.index)} it is {worst.actual:.7g}, not {worst.expected:.7g}; "
            f"rounding allows {worst.allowed:.2g}"
        )
    return text + "."


def _how_close(found: Difference, typical: tuple[float, float] | None) -> str:
    name = f"'{found.tensor}'"
    if not found.is_compared:
        return f"A near tie can change the shape of {name}, so its elements cannot be paired."
    if not found.unequal_elements:
        text = f"{name} is identical"
    elif found.is_discrete:
        return (
            f"{name} differs in {found.unequal_elements} of {found.size} elements, each a near tie."
        )
    else:
        text = f"{name} has a relative error of {found.relative_error:.2g}"
        text += f" (at most {found.largest_error:.2g} in one element)"
    if typical and typical[1] and not found.is_discrete:
        span = " to ".join(dict.fromkeys(f"{error:.2g}" for error in typical))
        text += f"; rounding alone can give about {span}"
        if typical[1] >= _SWAMPED:
            text += ", so comparing it proves little"
        elif found.relative_error > _UNUSUAL * typical[1]:
            text += ". That is more than usual, but no element is beyond what rounding could do"
    return text + "."


def _needs(found: Diagnosis) -> Iterator[str]:
    evidence = found.evidence
    is_plain = found.culprit is None or found.is_minimal
    needed = [] if is_plain else [node for node in found.others if node.name in evidence.needed]
    rest = [node for node in found.others if node not in needed]
    if needed:
        which = "that node" if len(needed) == 1 else "any one of these"
        yield f"{listed(list(map(node_name, needed)))}: without {which} it is gone."
    if rest:
        names = listed(list(map(node_name, rest)))
        yield f"{names}." if is_plain else f"Perhaps {names}: not tested one by one."
    if evidence.needs_dynamic_shape:
        yield "A dynamic shape: with fixed shapes it is gone."
    if evidence.marking.hides_fault:
        yield "Inner tensors that are not marked: with them as outputs it is gone."
    if (
        evidence.confirmed.marking.may_start_earlier
        and found.verdict == "wrong"
        and found.culprit is not None
    ):
        yield "The culprit's result is wrong, but the error may begin in any of these nodes."


def _proof(found: Diagnosis, is_rerun: bool) -> Iterator[str]:
    size = count(len(found.others) + (found.culprit is not None), "node")
    if found.measured and found.test_case and not found.neutral and found.test_case.inputs:
        size += f" (fed {shapes(found.test_case.inputs)})"
    yield f"A reproducer of {size} {_how_often(found.evidence.repeats)}"
    if not is_rerun:
        yield "No single node can be removed." if found.is_minimal else "It may not be minimal."
    if found.is_minimal and any(node.op_type == "QuantizeLinear" for node in found.graph.nodes):
        yield "Q/DQ pairs were not cut apart."
    if found.evidence.effect == "behind":
        yield "It showed only once the failure above was cut out."
    if passes_without_culprit(found.evidence):
        yield "Without the culprit it passes."
    if found.evidence.evaluator_gives == "expected":
        yield "ONNX's own evaluator agrees with the reference."
    elif found.evidence.evaluator_gives == "neither":
        yield "ONNX's own evaluator gives a third result, so check the expected values too."
    if found.evidence.effect in _REACH and not found.inside:
        yield _REACH[found.evidence.effect]


def _how_often(repeats: Repeats | None) -> str:
    if repeats is None:
        return "was run and failed."
    text = f"failed in {repeats.failed} of {repeats.total} builds"
    text += ", so the fault is flaky." if repeats.is_flaky else "."
    if repeats.runs_differ:
        return f"{text} Its results change between runs of one build."
    if repeats.builds_differ:
        return f"{text} Its results change between builds."
    return text
