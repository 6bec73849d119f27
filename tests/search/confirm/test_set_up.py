"""What a function does around the model is not put on a node."""

import numpy as np
import onnxruntime
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import chain, locate, normal, parse, text
from tests.targets import Planted


def flips_its_input(model, inputs, profile):
    flipped = {name: x[::-1].copy() if name == "x" else x for name, x in inputs.items()}
    return targets.healthy(model, flipped, profile)


def rounds_to_fp16(*arguments):
    return {name: np.float32(np.float16(x)) for name, x in targets.healthy(*arguments).items()}


@pytest.mark.parametrize("target", [flips_its_input, rounds_to_fp16])
def test_what_a_function_does_around_the_model_is_no_nodes_fault(target):
    report = locate(chain(6), target=target)
    assert (report.verdict, report.culprit, len(report.findings)) == ("wrong", None, 1)
    assert "Fix your function" in text(report)
    assert ("declare its precision" in text(report)) == (target is rounds_to_fp16)
    assert "elements of 't5' differ beyond" in text(report)


def changing(name, change):
    """Runs any model, and then changes the output of that name."""

    def target(model, inputs, profile):
        results = targets.healthy(model, inputs, profile)
        return results | ({name: change(results[name])} if name in results else {})

    return target


def runs_its_own_model(model, inputs, profile):
    return flips_its_input(chain(6), {"x": inputs["x"]}, profile)


def knows_its_names(model, inputs, profile):
    return {"t5": flips_its_input(model, {"x": inputs["x"]}, profile)["t5"]}


def needs_its_output(model, inputs, profile):
    results = targets.healthy(model, inputs, profile)
    results["t5"] = results["t5"] + 1
    return results


def flips_wide_outputs(*arguments):
    results = targets.healthy(*arguments)
    return {name: x[:, ::-1] if x.shape[-1] == 8 else x for name, x in results.items()}


def needs_a_node(model, inputs, profile):
    assert model.graph.node
    return changing("t5", lambda x: x * 1.05)(model, inputs, profile)


@pytest.mark.parametrize(
    ("target", "verdict"),
    [
        (changing("t5", lambda x: x * 1.05), "wrong"),
        (changing("t5", lambda x: x.argmax(-1)), "wrong"),
        (changing("t5", lambda x: x.reshape(1, 1000)), "fails"),
        (runs_its_own_model, "wrong"),
        (knows_its_names, "wrong"),
        (needs_its_output, "wrong"),
        (flips_wide_outputs, "wrong"),
        (needs_a_node, "wrong"),
    ],
)
def test_what_a_function_does_by_name_or_shape_is_no_nodes_fault(target, verdict):
    report = tb.bisect(chain(6), target=target, shrink_tensors=False, workaround=False)
    assert (report.verdict, report.culprit, len(report.findings)) == (verdict, None, 1), report
    assert "Next: Fix your" in text(report)
    assert "'T" not in text(report) and "Confirmed" not in text(report)


def around(before, after):
    """`after` also gets the first input, as the function was given it."""

    def target(model, inputs, profile):
        fed = {name: np.ascontiguousarray(before(x)) for name, x in inputs.items()}
        session = onnxruntime.InferenceSession(model.SerializeToString())
        names, given = [x.name for x in model.graph.output], next(iter(inputs.values()))
        return {n: after(x, given) for n, x in zip(names, session.run(names, fed), strict=True)}

    return target


def pads(mode):
    return around(
        lambda x: np.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % 8)], mode),
        lambda y, x: y[..., : x.shape[2]],
    )


def swap_three(x, _=None):
    return x[:, ::-1] if x.shape[1] == 3 else x


def in_halves(model, inputs, profile):
    halves = ({n: np.array_split(x, 2, -1)[i] for n, x in inputs.items()} for i in (0, 1))
    runs = [targets.healthy(model, half, profile) for half in halves]
    return {name: np.concatenate([run[name] for run in runs], -1) for name in runs[0]}


def sequence_model():
    return parse(
        """(float[1, 3, n] x) => (float[1, 3, n] y)
        { a = Conv<pads=[1, 1]>(x, w) b = Softmax(a) y = Conv<pads=[1, 1]>(b, v) }""",
        w=normal(4, 3, 3),
        v=normal(3, 4, 3),
    )


SEQUENCE = {"inputs": normal(1, 3, 6), "profile": {"x": ((1, 3, 1), (1, 3, 6), (1, 3, 16))}}


@pytest.mark.parametrize(
    ("target", "words"),
    [
        (pads("constant"), "other shapes"),
        (pads("edge"), "other shapes"),
        (in_halves, "returns the right outputs"),
        (around(swap_three, swap_three), "undoes that change on outputs"),
        (around(lambda x: x / 4, lambda y, _: y * 4), "returns the right outputs"),
    ],
)
def test_a_change_that_the_function_undoes_is_no_nodes_fault(target, words):
    report = locate(sequence_model(), **SEQUENCE, target=target)
    assert (report.verdict, [x.culprit for x in report.findings]) == ("wrong", [None]), report
    assert words in text(report)


def test_a_fault_in_an_op_that_a_control_uses_is_still_the_nodes():
    def target(model, inputs, profile):
        for name in [node.name for node in model.graph.node if node.op_type == "Abs"]:
            targets.corrupt(model, name)
        return targets.healthy(model, inputs, profile)

    model = parse("(float[1, 3, n] x) => (float[1, 3, n] y) { a = Abs(x) y = Tanh(a) }")
    assert locate(model, **SEQUENCE, target=target).culprit.name == "A"


def test_a_function_that_is_at_fault_once_gets_no_node_named():
    def target(model, inputs, profile):
        return Planted("T1", base=changing("t5", lambda x: x * 2))(model, inputs, profile)

    assert [x.culprit for x in locate(chain(6), target=target).findings] == [None]


def test_a_functions_failure_is_told_as_the_whole_model_shows_it():
    def target(model, inputs, profile):
        raise ValueError(f"cannot take {next(iter(inputs.values())).size} values")

    assert "cannot take 16 values" in text(tb.bisect(chain(2), target=target))


def test_what_a_reference_does_by_name_is_no_nodes_fault():
    """ONNX's evaluator lacks this op, so cannot speak for the target."""
    model = parse("(float[2, 8] x) => (float[2, 8] y) { a = Neg(x) y = com.microsoft.Gelu(a) }")
    model.opset_import.add(domain="com.microsoft", version=1)
    report = locate(model, target=tb.OnnxRuntime(), reference=changing("y", lambda x: x * 2))
    assert report.culprit is None and "Next: Fix your function" in text(report), report


def test_a_functions_usual_mistake_gets_a_hint():
    def swaps_channels(model, inputs, profile):
        swapped = {n: x[:, ::-1].copy() if n == "x" else x for n, x in inputs.items()}
        return targets.healthy(model, swapped, profile)

    report = tb.bisect(chain(3, "1, 3, 8, 8"), target=swaps_channels)
    assert report.culprit is None and "BGR" in report.hints[0], report


def test_a_function_that_knows_only_its_input_still_has_its_node_named():
    def target(model, inputs, profile):
        return Planted("T2")(model, {"x": inputs["x"]}, profile)

    assert locate(chain(6), target=target).culprit.name == "T2"


def test_a_runtime_that_takes_no_empty_model_still_has_its_node_named():
    def target(model, inputs, profile):
        assert model.graph.node
        return Planted("T2")(model, inputs, profile)

    assert locate(chain(6), target=target).culprit.name == "T2"


def test_a_fault_in_whichever_node_writes_an_output_is_that_nodes():
    def target(model, inputs, profile):
        writer = next((node.name for node in model.graph.node if "t5" in node.output), None)
        return Planted(writer)(model, inputs, profile)

    assert locate(chain(6), target=target).culprit.name == "T5"


def test_a_failure_on_inputs_that_the_function_spoilt_is_no_nodes_fault():
    model = parse("(int64[3] ids) => (float[3] y) { y = Gather(table, ids) }", table=normal(5))

    def target(model, inputs, profile):
        return targets.healthy(model, {n: x + 9 * (n == "ids") for n, x in inputs.items()}, profile)

    report = locate(model, np.arange(3), target=target)
    assert (report.verdict, report.culprit) == ("fails", None), report


def test_rounding_does_not_excuse_a_nodes_failure():
    target = Planted("T2", effect=targets.refuse, base=rounds_to_fp16)
    assert locate(chain(), target=target).culprit.name == "T2"
