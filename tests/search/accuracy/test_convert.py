"""From FP32 to a narrow model that is proven."""

import itertools
import json

import numpy as np
import onnx
import onnxruntime
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import normal, parse, text
from tests.search.accuracy.test_repair import cancelling
from trt_bisect.cli import main
from trt_bisect.trials.runner import Runner

STRICT = targets.Compiled(targets.strict_fp16)
CONVERTED = "(float[4] x) => (float[4] y) { h = Cast<to = 10>(x) r = Relu(h) y = Cast<to = 1>(r) }"
OWN_OP = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 17, "my" : 1]>
    g (float[4] x) => (float[4] y) { a = my.Own<limit = 2>(x) y = Relu(a) }""")
NORM = "s = Mul({0}, {0}) m = ReduceMean<axes = [1]>(s) r = Sqrt(m) {1} = Div({0}, r)"


def normalised(body=None, functions=""):
    body = body or NORM.format("p", "n")
    graph = f"(float[4, 8] x) => (float[4, 8] y) {{ p = MatMul(x, w) {body} y = MatMul(n, w) }}"
    return parse(graph, functions=functions, w=normal(8, 8) / 3)


def conversion(report):
    return json.loads(report.to_json())["conversion"]


def error_on(report, model, x):
    ours, theirs = (
        run(onnx.ModelProto.FromString(each.SerializeToString()), {"x": x}, None)["y"]
        for run, each in ((targets.strict_fp16, report.model), (targets.healthy, model))
    )
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def test_only_what_overflows_is_kept_wide_in_a_handful_of_builds():
    model, x = normalised(), 300 * normal(4, 8)
    before = model.SerializeToString()
    report = tb.convert(model, x, "fp16", target=STRICT)
    found = conversion(report)
    assert (report.verdict, found["nodes"], found["narrow_products"]) == ("match", [*"SMR"], 2)
    assert report.builds <= 4 and found["seconds"] > 0 and found["fp32_error"] < 1e-5
    assert ("SLOWER" in text(report)) == (found["seconds"] > found["seconds_in_fp32"])
    onnx.checker.check_model(report.model, full_check=True)
    assert (report.model.graph.input, report.model.graph.output) == (
        model.graph.input,
        model.graph.output,
    )
    assert error_on(report, model, 400 * normal(4, 8, seed=5)) < 0.01
    assert model.SerializeToString() == before


def test_a_value_that_only_just_fits_leaves_room_for_the_next_sample():
    model, x = normalised(), normal(4, 8)
    x *= 240 / np.abs(x @ normal(8, 8) / 3).max()
    report = tb.convert(model, x, target=STRICT)
    assert "S" in conversion(report)["nodes"] and error_on(report, model, 1.3 * x) < 0.01


def test_a_model_that_needs_nothing_is_all_narrow():
    report = tb.convert(normalised(), normal(4, 8), target=STRICT)
    assert (report.verdict, conversion(report)["nodes"]) == ("match", [])


def test_the_users_tolerance_decides():
    model, x = cancelling(np.float32, big=100), normal(4, 8)
    nodes = [conversion(tb.convert(model, x, target=STRICT, atol=a))["nodes"] for a in (1, 0.01)]
    assert nodes == [[], ["UP", "DOWN"]]


def test_the_choice_leaves_time_for_the_proof(monkeypatch):
    seconds = itertools.chain([100], itertools.repeat(49))
    monkeypatch.setattr(Runner, "seconds_left", property(lambda _: next(seconds)))
    report = tb.convert(cancelling(np.float32, big=100), normal(4, 8), target=STRICT, atol=0.01)
    assert report.verdict == "match" and {"UP", "DOWN"} < set(conversion(report)["nodes"])
    assert "more nodes may be wide than need be" in text(report)


@pytest.mark.parametrize(
    ("body", "functions"),
    [
        (
            "n = local.Norm(p)",
            f"""<domain: "local", opset_import: ["" : 17]>
            Norm (a) => (b) {{ {NORM.format("a", "b")} }}""",
        ),
        (
            f"""c = Constant<value = bool {{1}}>()
            n = If(c) <then_branch = a () => (float[4, 8] t) {{ {NORM.format("p", "t")} }},
                       else_branch = b () => (float[4, 8] e) {{ e = Sin(p) }}>""",
            "",
        ),
        (
            """k = Constant<value = int64 {2}>() go = Constant<value = bool {1}>()
            big = Loop(k, go, p) <body = b (int64 i, bool c, float[4, 8] v)
            => (bool d, float[4, 8] u) {
                d = Identity(c) h = Constant<value = float {30.0}>() u = Mul(v, h) }>
            small = Constant<value = float {900.0}>() n = Div(big, small)""",
            "",
        ),
    ],
    ids=["function", "If", "Loop"],
)
def test_nodes_inside_count(body, functions):
    model, x = normalised(body, functions), 300 * normal(4, 8)
    report = tb.convert(model, x, target=STRICT, shapes=[])
    found = conversion(report)
    assert (report.verdict, found["narrow_products"]) == ("match", 2) and 0 < len(
        found["nodes"]
    ) <= 3
    onnx.checker.check_model(report.model, full_check=True)
    assert error_on(report, model, x) < 0.01


def test_a_branch_that_no_sample_takes_counts():
    """The target shows no overflow, so the choice alone must keep those nodes wide."""
    graph = f"""(float[4, 8] x, bool c) => (float[4, 8] y) {{
        y = If(c) <then_branch = a () => (float[4, 8] t) {{ t = Relu(x) }},
                   else_branch = b () => (float[4, 8] e) {{ {NORM.format("x", "e")} }}> }}"""
    model, x = parse(graph), 300 * normal(4, 8)
    report = tb.convert(model, {"x": x, "c": np.array(True)}, target=tb.OnnxRuntime())
    found = targets.strict_fp16(report.model, {"x": x, "c": np.array(False)}, None)["y"]
    np.testing.assert_allclose(found, x / np.sqrt((x * x).mean(1, keepdims=True)), rtol=0.01)


def loses_more(model, inputs, profile):
    """Its Tanh is coarse in FP16, which the emulation cannot know."""
    kinds = {x.name: x.type for x in onnx.shape_inference.infer_shapes(model).graph.value_info}
    for node in (x for x in list(model.graph.node) if x.op_type == "Tanh"):
        kind = kinds.get(node.output[0])
        if kind and kind.tensor_type.elem_type == onnx.TensorProto.FLOAT16:
            node.op_type = "Softsign"
    return targets.strict_fp16(model, inputs, profile)


def test_the_verdict_is_about_the_model_that_the_user_gets():
    report = tb.convert(cancelling(np.float32, big=1), normal(4, 8), target=loses_more, atol=0.02)
    assert report.verdict == "match"
    again = tb.bisect(report.model, normal(4, 8), target=loses_more)
    assert again.verdict == "match"


def test_a_recording_gives_the_samples_and_the_profile():
    session = onnxruntime.InferenceSession(cancelling(np.float32).SerializeToString())
    with tb.record() as recording:
        for rows in (2, 5):
            session.run(None, {"x": normal(rows, 8)})
    report = tb.convert(recording, target=STRICT)
    assert report.verdict == "match" and "2 samples" in text(report)
    assert "x 9x8" in text(tb.convert(recording[0], normal(9, 8), target=STRICT))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"precision": "int8"}, "Give 'fp16' or 'bf16'"),
        ({"target": tb.TensorRT(fp16=True)}, "Drop fp16"),
        ({"model": cancelling()}, "no FP32 tensor"),
        ({"model": parse(CONVERTED), "precision": "bf16"}, "no FP32 tensor"),
        ({"inputs": "bf16"}, "Write precision='bf16'"),
        ({"inputs": np.zeros((4, 8), "f4")}, "only NaN"),
        (
            {
                "model": OWN_OP,
                "reference": tb.OnnxRuntime(custom_ops={"Own": lambda x: x}),
            },
            "unexpected keyword argument 'limit'",
        ),
    ],
)
def test_a_mistake_is_named(options, said):
    with pytest.raises(tb.BisectError, match=said):
        tb.convert(**{"model": normalised(), "target": STRICT} | options)


@pytest.mark.parametrize(("flag", "dtype"), [("--fp16", 10), ("--to=bf16", 16)])
def test_the_command_saves_a_model_that_tensorrt_builds(rtx, tmp_path, capfd, flag, dtype):
    onnx.save(normalised(), model := tmp_path / "model.onnx")
    assert main(["convert", str(model), flag, "-o", str(tmp_path / "half.onnx")]) in (0, 3)
    assert onnx.load(tmp_path / "half.onnx").graph.initializer[0].data_type == dtype
    assert main([str(model), "--fp16"]) == 2 and "trt-bisect convert" in capfd.readouterr().err


def test_the_command_takes_one_type(capfd):
    assert main(["convert", "model.onnx", "--to=fp16", "--bf16"]) == 2
    assert "Choose one" in capfd.readouterr().err


def test_a_product_of_another_type_does_not_count_as_converted():
    body = "h = Cast<to = 11>(p) d = MatMul(h, v) n = Cast<to = 1>(d)"
    model = normalised(body)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(8), "v"))
    found = conversion(tb.convert(model, normal(4, 8), target=STRICT))
    assert (found["narrow_products"], found["products"]) == (2, 3)
