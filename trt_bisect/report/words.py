"""Put a search's facts in plain words."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from onnx import AttributeProto, NodeProto, TensorProto, helper

from trt_bisect.backends.earlier import Earlier
from trt_bisect.backends.kernels import Kernel
from trt_bisect.graph import external, walk
from trt_bisect.graph.sources import source_of
from trt_bisect.judge.difference import Difference
from trt_bisect.judge.evidence import Agreement, Doubt, Effect, Evidence, Repeats
from trt_bisect.judge.verdict import passes_without_culprit
from trt_bisect.portable.engine import NOTICE
from trt_bisect.prose import shortened
from trt_bisect.report import differences, reasons, sources
from trt_bisect.search.oracle import Trial
from trt_bisect.search.result import Diagnosis, Result
from trt_bisect.tensors import Shape, Tensors, first_shapes, format_shape, shapes_of
from trt_bisect.trials.outcome import Failure

_MOST_LISTED, _MOST_KERNELS = 8, 3
_LONGEST_MESSAGE = 1000
_LONGEST_VALUE = 60
# Three or more names as `listed` joins them. A list in brackets is code, to be copied whole.
_NAMES = re.compile(r"(?<![\w\[])(?<!', )('[^']*')((?:, '[^']*'){2,})(?: and (\d+) more)?")
GERUNDS = {"parse": "parsing", "build": "building", "run": "running"}
_IMPACT = {
    "explains": "This fault alone accounts for the model's wrong outputs.",
    "untaken": "Your inputs do not run that branch. Others will show this fault.",
    "behind": "This failure shows only once the first is out of the way.",
}
_SERVING = {
    "cuda_graph": "It needs a CUDA graph, and goes away with cuda_graph=False.",
    "contexts": "It needs several contexts at once, and goes away with contexts=1.",
}
_STEPS = {"values": "with other values", "profile": "in another profile"}
_SECOND_OPINION = {
    "expected": "ONNX's own evaluator agrees with the reference.",
    "neither": "ONNX's own evaluator gives a third result, so check the expected values too.",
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
    return [f"{each.name}={_value(each)}" for each in plain]


def _value(attribute: AttributeProto) -> str:
    if attribute.ref_attr_name:  # In a function, it stands for an attribute of the call.
        return f"@{attribute.ref_attr_name}"
    return _brief(helper.get_attribute_value(attribute))


def _brief(value: object) -> str:
    if isinstance(value, TensorProto):
        is_small = math.prod(value.dims) <= _MOST_LISTED and not external.is_external(value)
        return _brief(external.to_array(value).tolist()) if is_small else format_shape(value.dims)
    if isinstance(value, list):
        return f"[{listed(list(map(_brief, value)))}]"
    if isinstance(value, bytes):
        return shortened(value.decode(errors="replace"), _LONGEST_VALUE)
    return f"{value:.7g}" if isinstance(value, float) else shortened(str(value), _LONGEST_VALUE)


def listed(items: Sequence[str], most: int = _MOST_LISTED, between: str = ", ") -> str:
    extra = len(items) - most
    return between.join(items[:most]) + (f" and {extra} more" if extra > 0 else "")


def counted(text: str) -> str:
    """Cut each list of quoted names in a text to its first, and a count of the others."""

    def first_and_count(found: re.Match[str]) -> str:
        others = found[2].count("'") // 2 + int(found[3] or 0)
        return f"{found[1]} and {others} more"

    return _NAMES.sub(first_and_count, text)


def shapes(sample: Tensors) -> str:
    return listed([f"{name} {format_shape(array.shape)}" for name, array in sample.items()])


def varied_inputs(samples: Sequence[Mapping[str, Shape]]) -> list[list[str]]:
    """Those whose shapes vary, or else all. Inputs that always have one shape form a group."""
    alike: dict[tuple[Shape, ...], list[str]] = {}
    for name in samples[0] if samples else ():
        alike.setdefault(tuple(each[name] for each in samples), []).append(name)
    return [names for sizes, names in alike.items() if len(set(sizes)) > 1] or list(alike.values())


def shapes_of_each(samples: Sequence[Tensors]) -> str:
    """A decoder has dozens of inputs, so each group is given by its first."""
    sizes = list(map(shapes_of, samples))
    shown = [names[0] for names in varied_inputs(sizes)]
    texts = (listed([f"{name} {format_shape(each[name])}" for name in shown]) for each in sizes)
    return listed([f"({text})" for text in dict.fromkeys(texts)])


def notices(log: str) -> list[str]:
    lines = (line.removeprefix(NOTICE) for line in log.splitlines() if line.startswith(NOTICE))
    return list(dict.fromkeys(lines))


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def headline(found: Diagnosis, target: str) -> str:
    at = "" if found.culprit is None else f" at {node_name(found.culprit)}"
    at += f", inside {node_name(found.inside)}" if found.inside else ""
    if failure := found.trial.failure if found.trial else found.evidence.failure:
        return f"{capitalised(target)} {_what_failed(failure)}{at and ','}{at}."
    if found.verdict == "overflow":
        return f"A value does not fit in its type{at}."
    if found.verdict == "undefined":
        return f"The model's result is undefined{at}, so runtimes may differ."
    if found.verdict == "inconclusive":
        return f"The results differ, but it is not clear that {target} is at fault."
    if found.test_case is None and found.evidence.earlier:
        return "The engine's outputs depend on its earlier calls."
    if found.test_case is None:
        return "The outputs differ from the reference's by more than rounding."
    return f"{capitalised(target)} computes wrong values{at}."


def details(
    found: Diagnosis,
    result: Result,
    target: str,
    *,
    of_reproducer: bool = False,
    is_rerun: bool = False,
) -> Iterator[tuple[str, str]]:
    """Labelled paragraphs. The figures are for the user's own values, unless `of_reproducer`."""
    measured = found.trial if of_reproducer else result.as_the_user_has_it(found)
    trial = measured if measured is result.whole else found.trial
    reason = reasons.why((found if of_reproducer else found.measured or found).evidence, target)
    if places := " ".join(_sources(found)):
        yield "Source", places
    if doubt := found.blame.doubt:
        text = reasons.DOUBTS[doubt].format(target=target)
        if doubt is Doubt.STOPPED and found.verdict == "wrong":
            text += " Overflow and undefined results are not ruled out."
        yield "No culprit", text
    if reason:
        yield "Why", reason
    if trial and trial.failure:
        yield "Message", shortened(trial.failure.message, _LONGEST_MESSAGE)
    if measured and measured.wrong:
        shown = measured.wrong[: 1 if found.test_case else _MOST_LISTED]
        yield "Error", " ".join(map(differences.how_far, shown))
    if trial and (seen := notices(trial.log)):
        yield "Also seen", " ".join(seen[:_MOST_LISTED])
    if found.test_case and not found.blame.is_set_up:
        effect = found.evidence.effect
        if effect in (*_IMPACT, "unseen") and (
            found.evidence.failure or not found.inside or effect == "untaken"
        ):
            hides = effect == "explains" and len(result.diagnoses) > 1
            yield "Impact", _impact(effect, result.whole) + " It may hide the others." * hides
        if trigger := " ".join(_trigger(found)):
            yield "Trigger", trigger
        if onset := found.evidence.onset:
            said = f"The culprit only passes the error on: '{onset.tensor}' is wrong already."
            yield "Begins at", f"{said} The kernel {_kernel(onset.kernel)}"
        if kernels := " ".join(_kernels(found)):
            yield "Kernel", kernels
        if not found.is_withheld:
            yield "Reproducer", " ".join(_reproducer(found, is_rerun))
        if repeats := found.evidence.repeats:
            yield "Confirmed", " ".join(_proof(found.evidence, repeats))
    elif earlier := found.evidence.earlier:
        yield "Trigger", _earlier_calls(earlier)
    if found.neutral:
        kept = "; ".join(reversed(found.neutral[1]))
        yield "Neutral", f"Still original in the reproducer: {kept}. All else was replaced."
    elif found.is_withheld and found.test_case:
        yield "Neutral", "There is no reproducer, because no neutral one could be confirmed."


def agreement(found: Agreement) -> Iterator[tuple[str, str]]:
    largest = sorted(found.differences, key=lambda each: -each.relative_error)
    for each in largest[:_MOST_LISTED]:
        yield "Difference", differences.how_close(each, found.typical.get(each.tensor))
    for tie in (each for each in found.ties if each.exact):
        yield (
            "Exact tie",
            f"In {tie.exact} of {tie.total} results, {node_name(tie.node)} chose another of the "
            "values that are equal in the reference. ONNX takes the lowest index. Rounding may "
            "have made them unequal, so do not rely on that order.",
        )
    for tie in (each for each in found.ties if each.exact < each.flipped):
        yield (
            "Near tie",
            f"{tie.flipped} of {tie.total} results of {node_name(tie.node)} flipped, as rounding "
            f"allows. Their values were at most {tie.margin:.2g} from a tie, and rounding can move "
            f"them by {tie.allowed:.2g}.",
        )
    if found.contributors:
        shares = ", ".join(f"{node_name(x)} adds {error:.2g}" for x, error in found.contributors)
        yield "Mostly from", f"By its own rounding, {shares} to the outputs' relative error."
    if found.runs:
        yield "Runs", f"This rests on {count(found.runs, 'run')} of the model."
    if found.tensors_left_out:
        every = found.tensors_checked + found.tensors_left_out
        yield (
            "Node by node",
            f"Each node was also checked, by itself or with its neighbours. Of {every} tensors, "
            f"{found.tensors_checked} were looked at, since all of them would take too long.",
        )
    elif found.tensors_checked:
        checked = count(found.tensors_checked, "tensor")
        yield "Node by node", f"Each node was also checked by itself: {checked} in all."


def errors_so_far(errors: Sequence[Difference]) -> list[tuple[str, str]]:
    """Give a paragraph for each of the worst outputs, of a search that stopped early."""
    return [("Difference", text) for text in differences.so_far(errors)][:_MOST_LISTED]


def skipped(nodes: Sequence[NodeProto]) -> str:
    ops = dict.fromkeys(".".join(filter(None, (node.domain, node.op_type))) for node in nodes)
    return f"{_names(nodes)}, because the reference lacks {listed(list(ops))}."


def _what_failed(failure: Failure) -> str:
    doing = GERUNDS[failure.phase]
    if failure.stage == "crash":
        return f"crashes while {doing} the model"
    if failure.stage == "timeout":
        return f"times out while {doing} the model"
    return f"cannot {failure.stage} the model"


def _impact(effect: Effect | None, whole: Trial | None) -> str:
    if effect in _IMPACT:
        return _IMPACT[effect]
    outputs = (whole and whole.differences) or {}
    if not outputs or (whole and whole.wrong):
        return "With these inputs it does not reach the wrong outputs. Other inputs may expose it."
    worst = max(outputs.values(), key=lambda x: (math.isinf(x.largest_error), x.relative_error))
    error = f"a relative error of {worst.relative_error:.2g}"
    return (
        f"With these inputs the output '{worst.tensor}' has "
        f"{'NaN or inf' if math.isinf(worst.largest_error) else error}, "
        "which rounding could also cause. "
        "Other inputs may make it larger."
    )


def _kernels(found: Diagnosis) -> Iterator[str]:
    """The culprit's. One that only moves data may have none, and those around it then matter."""
    own = [each for each in found.kernels if found.blame.node in each.nodes]
    if found.kernels and found.culprit is not None and not own:
        yield "TensorRT lists the culprit in no kernel of the reproducer's engine."
    yield from map(_kernel, (own or found.kernels)[:_MOST_KERNELS])


def _kernel(kernel: Kernel) -> str:
    tactic = f", with the tactic {kernel.tactic}" if kernel.tactic else ""
    return f"'{kernel.name}' computes {listed(list(map(_quoted, kernel.nodes)))}{tactic}."


def _quoted(name: str) -> str:
    return f"'{name}'"


def _needed(found: Diagnosis) -> list[NodeProto]:
    return [x for x in found.others if found.is_minimal or x.name in found.evidence.needed]


def _sources(found: Diagnosis) -> Iterator[str]:
    """A faulty fusion spans several lines, and the culprit's is only the last."""
    if found.culprit is None:
        return
    if own := source_of(found.culprit):
        yield f"It comes from {sources.in_words(own)}."
    others = [x for x in sources.distinct(_needed(found)) if x != own]
    if places := list(map(sources.in_words, others, [own, *others])):
        yield f"The other nodes that the fault needs come from {listed(places, between='; ')}."


def _trigger(found: Diagnosis) -> Iterator[str]:
    """What the fault takes, besides its culprit."""
    evidence, needed = found.evidence, _needed(found)
    untested = [node for node in found.others if node not in needed]
    if found.culprit is None and found.others:
        how = "The part has" if found.blame.doubt is Doubt.PROBE else "It was narrowed down to"
        yield f"{how} {_names(found.others)}."
    readers = [node for node in found.others if node.name in evidence.readers]
    needed, untested = ([x for x in each if x not in readers] for each in (needed, untested))
    if found.culprit is not None and needed:
        yield f"The fault shows only together with {_names(needed)}."
    if found.culprit is not None and readers:
        yield f"It shows only if the culprit's result is read, by {_names(readers)} or other ops."
    # An overflow that was told from the whole model has had no node taken away.
    if found.culprit is not None and untested and (evidence.repeats or not evidence.cause):
        yield f"It may also need {_names(untested)}."
    if evidence.earlier:
        yield _earlier_calls(evidence.earlier)
    if evidence.has_equal_rows:
        yield "Equal rows of a batch give different results, and the first row's is taken as right."
    for option in (name for each in evidence.needs_serving for name in each):
        yield _SERVING[option]
    if evidence.needs_dynamic_shape:
        yield "It needs a dynamic shape, and goes away with fixed shapes."
    if evidence.needs_shared_operand:
        yield "It needs one tensor as several of the culprit's operands, and goes away with copies."
    if evidence.passes_in:
        yield f"It depends on the float type, and goes away in {evidence.passes_in}."
    if evidence.marking.hides_fault:
        yield "It goes away when the inner tensors are marked as outputs, as a faulty fusion would."
    may_start_earlier = evidence.confirmed.marking.may_start_earlier and not evidence.onset
    if may_start_earlier and found.verdict == "wrong" and found.culprit:
        if evidence.readers:
            yield "The error may begin in a node before the culprit."
        else:
            yield (
                "The culprit writes the wrong tensor, but the error may begin in a node before it."
            )


def _earlier_calls(earlier: Earlier) -> str:
    calls = [_STEPS.get(step, f"at the profile's {step}") for step in earlier.steps]
    calls += (f"with other inputs ({first_shapes(shapes_of(x))})" for x in earlier.given)
    which = f"{'a call' if len(calls) == 1 else 'calls'} {listed(calls)}"
    return f"The result depends on what ran before: it goes wrong only after {which}."


def _names(nodes: Sequence[NodeProto]) -> str:
    return listed(list(map(node_name, nodes)))


def _reproducer(found: Diagnosis, is_rerun: bool) -> Iterator[str]:
    nodes = len(found.others) + (found.culprit is not None)
    bodies = (x for node in (found.culprit, *found.others) if node for x in walk.bodies(node))
    inner = [x for body in bodies for x in walk.nested_nodes(body.node) if x.op_type != "Constant"]
    text = f"It has {count(nodes + len(inner), 'node')}"
    if inner:
        text += f", {len(inner)} of them in bodies"
    if found.measured and not found.neutral and found.test_case and found.test_case.inputs:
        inputs = [f"'{n}' ({format_shape(x.shape)})" for n, x in found.test_case.inputs.items()]
        text += f", and takes the input{'s' if len(inputs) > 1 else ''} {listed(inputs)}"
    yield f"{text}."
    if not found.evidence.repeats:
        yield "It failed once, and was not built again."
    if not is_rerun and (nodes > 1 or not found.is_minimal):
        yield "No single node can be removed." if found.is_minimal else "It may not be minimal."
    if found.is_minimal and any(node.op_type == "QuantizeLinear" for node in found.graph.nodes):
        yield "Q/DQ pairs were kept together."


def _proof(evidence: Evidence, repeats: Repeats) -> Iterator[str]:
    flaky = ", so the fault is flaky" if repeats.is_flaky else ""
    yield f"It failed in {repeats.failed} of {repeats.total} builds{flaky}."
    if (repeats.runs_differ or repeats.builds_differ) and not evidence.earlier:
        between = "runs of one build" if repeats.runs_differ else "builds"
        yield f"Its results change between {between}."
    if passes_without_culprit(evidence):
        yield "Without the culprit it passes."
    if evidence.has_invalid_shapes:
        yield "The reproducer is valid at its own inputs, but not at every shape of its profile."
    if evidence.evaluator_gives in _SECOND_OPINION:
        yield _SECOND_OPINION[evidence.evaluator_gives]
