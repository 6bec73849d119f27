"""A neutral folder holds nothing of the original that it does not list."""

import base64
import io
import json
import re

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import trt_bisect as tb
from tests import targets
from tests.models import bisect_case, chain, locate, normal, parse, text
from trt_bisect.graph import stored, walk

PROFILE = {"secret_in": ((1, 6), (2, 6), (4, 6))}


def private_model():
    model = parse(
        """(float[secret_dim, 6] secret_in, bool secret_flag)
        => (float[secret_dim, 6] secret_out) {
        secret_scale = Constant
            <value_floats=[1.234567, 2.345678, 3.45678, 4.5678, 5.6789, 6.7891]>()
        secret_a = MatMul(secret_in, secret_w)
        secret_b = If(secret_flag) <
            then_branch = secret_then () => (float[secret_dim, 6] secret_t)
            <float secret_bias = {7.654321}> { [secret_add] secret_t = Add(secret_a, secret_bias) },
            else_branch = secret_else () => (float[secret_dim, 6] secret_e)
            { secret_e = Neg(secret_a) } >
        secret_c = local.secret_function(secret_b)
        secret_out = Mul(secret_c, secret_scale) }""",
        functions="""<domain: "local", opset_import: ["" : 17]>
        secret_function (secret_x) => (secret_y)
        { secret_k = Constant<value = float {9.87654}>() secret_y = Sub(secret_x, secret_k) }""",
        secret_w=normal(6, 6, seed=1),
    )
    model.producer_name = model.doc_string = model.graph.name = "secret_maker"
    model.graph.node[1].doc_string = "secret_trace"
    model.graph.node[1].metadata_props.add(key="secret_key", value="secret_value")
    model.graph.input[0].doc_string = "secret_doc"
    return model


def secret_target(when=lambda model, inputs: True):
    def secret_function_name(model, inputs, profile):
        print([node.name for node in model.graph.node])
        last = model.graph.node[-1]
        ops = [node.op_type for node in model.graph.node if node.op_type != "Constant"]
        if len(ops) == 4 and last.op_type == "Mul" and when(model, inputs):
            targets.corrupt(model, last.name, scale=2)
        return targets.healthy(model, inputs, profile)

    return secret_function_name


def contents(folder):
    """Every file's bytes, and the arrays within those that encode them."""
    data = b"".join(file.name.encode() + file.read_bytes() for file in folder.iterdir())
    for file in folder.glob("polygraphy_*.json"):
        for encoded in re.findall(r'"array": "([^"]+)"', file.read_text()):
            data += np.load(io.BytesIO(base64.b64decode(encoded))).tobytes()
    return data


def neutral_run(tmp_path, target, x):
    inputs = {"secret_in": x, "secret_flag": np.array(True)}
    options = {"shrink_nodes": False, "shrink_tensors": False, "neutral": True}
    report = tb.bisect(private_model(), inputs, profile=PROFILE, target=target, **options)
    folder = report.reproducer.save(tmp_path / "r")
    assert tb.rerun(folder, target=target).verdict == "wrong"
    return report, contents(folder)


def test_no_original_name_or_value_is_left(tmp_path):
    x = normal(3, 6)
    report, data = neutral_run(tmp_path, secret_target(), x)
    assert report.culprit.name == "SECRET_OUT"  # The user's own report still speaks of their model.
    onnx.checker.check_model(report.reproducer.model, full_check=True)
    assert len(list(walk.every_node(report.reproducer.model))) == 9
    assert b"secret" not in data.lower()
    constants = [1.234567, 2.345678, 3.45678, 4.5678, 5.6789, 6.7891, 7.654321, 9.87654]
    for value in (*x.ravel(), *normal(6, 6, seed=1).ravel(), *constants):
        assert np.float32(value).tobytes() not in data
    kept = json.loads((tmp_path / "r/reproducer.json").read_text())["kept"]
    assert kept == report.reproducer.kept
    assert all("structure" in each or "'tensor_2'" in each for each in kept), kept  # The flag.


def test_what_the_fault_needs_stays_and_is_listed(tmp_path):
    weight = normal(6, 6, seed=1)

    def when(model, inputs):
        same = any(
            np.array_equal(numpy_helper.to_array(w), weight) for w in model.graph.initializer
        )
        large = any(np.abs(x).max() > 100 for x in inputs.values() if x.ndim)
        return same and large and targets.find(model, "SECRET_A")

    x = normal(3, 6) * 1000
    report, data = neutral_run(tmp_path, secret_target(when), x)
    assert set(re.findall(rb"secret_\w+", data, re.IGNORECASE)) == {b"SECRET_A"}
    assert x[0, 0].tobytes() not in data
    kept, reproducer = report.reproducer.kept, report.reproducer
    assert "the name 'SECRET_A'" in kept
    assert f"the values of '{reproducer.model.graph.initializer[0].name}'" in kept
    assert f"the sign and rough size of the values of '{next(iter(reproducer.profile))}'" in kept
    assert "SECRET_A" in text(report)


def test_a_real_failure_survives(rtx, tmp_path):
    report = bisect_case("if_transpose_resize", neutral=True)
    folder = report.reproducer.save(tmp_path / "r")
    assert b"insert_point" in contents(folder)
    for name in (b"if_transpose_resize", b"resize_out", b"branch_out", b"then_add", b"'resize'"):
        assert name not in contents(folder)
    assert tb.rerun(folder).verdict == "fails"


@pytest.mark.parametrize("builds", [1, 8])
def test_an_original_is_never_offered_in_its_place(builds):
    report = tb.bisect(chain(), target=targets.Planted("T1"), neutral=True, max_builds=builds)
    assert (report.verdict, report.reproducer) == ("wrong", None)
    assert "no neutral one could be confirmed" in text(report)


def test_function_defaults_and_unused_domains(tmp_path):
    model = parse(
        "(float[2] x) => (float[2] y) { y = local.f(x) }",
        functions="""<domain: "local", opset_import: ["" : 17]>
        f <gain: tensor = float[2] {1.234567, 7.654321}> (a) => (b)
        { k = Constant<value: tensor = @gain>() b = Mul(a, k) }""",
    )
    model.opset_import.add(domain="com.secret", version=1)

    def target(model, inputs, profile):
        results = targets.healthy(model, inputs, profile)
        return {name: y + bool(model.functions) for name, y in results.items()}

    report = tb.bisect(model, target=target, neutral=True)
    data = contents(report.reproducer.save(tmp_path))
    assert b"secret" not in data
    assert np.float32(1.234567).tobytes() not in data
    assert "the attribute name 'gain'" in report.reproducer.kept


SECRET = normal(8, seed=3)
NUMBERS = ", ".join(f"{value:.9g}" for value in SECRET)
HIDING_PLACES = {
    "a name that an empty sibling has too": (
        f"""y = If(c) <
        then_branch = a () => (float[8] u) {{ k = Constant <value = float[8] {{{NUMBERS}}}> ()
            u = Mul(x, k) }},
        else_branch = b () => (float[8] v) {{ k = Constant <value = float[0] {{}}> ()
            v = Concat <axis = 0> (x, k) }}>""",
        "",
    ),
    "a name that a setting has too": (
        f"""y = If(c) <
        then_branch = a () => (float[8] u) <float[8] k = {{{NUMBERS}}}> {{ u = Mul(x, k) }},
        else_branch = b () => (float[8] v) <int64[1] k = {{8}}> {{ v = Reshape(x, k) }}>""",
        "",
    ),
    "an attribute of a call": (
        f"y = local.f <gains = [{NUMBERS}]> (x)",
        """<domain: "local", opset_import: ["" : 17]>
        f <gains> (a) => (b) { k = Constant <value_floats: floats = @gains> () b = Mul(a, k) }""",
    ),
    "a function whose constant has the name of an input": (
        "y = local.f(x)",
        f"""<domain: "local", opset_import: ["" : 17]>
        f (a) => (b) {{ x = Constant <value_floats = [{NUMBERS}]> () b = Mul(a, x) }}""",
    ),
}


@pytest.mark.parametrize("place", HIDING_PLACES)
@pytest.mark.parametrize("is_needed", [False, True])
def test_a_weight_is_replaced_or_listed_wherever_it_lies(tmp_path, place, is_needed):
    nodes, functions = HIDING_PLACES[place]
    model = parse(f"(float[8] x, bool c) => (float[8] y) {{ {nodes} }}", functions=functions)
    word = SECRET[:1].tobytes()
    assert word in model.SerializeToString()

    def target(model, inputs, profile):
        last = model.graph.node[-1] if model.graph.node else onnx.NodeProto()
        is_holder = last.op_type == "If" or last.domain
        if is_holder and (word in model.SerializeToString() or not is_needed):
            targets.corrupt(model, last.name)
        return targets.healthy(model, inputs, profile)

    inputs = {"x": normal(8), "c": np.array(True)}
    reproducer = locate(model, inputs, target=target, neutral=True).reproducer
    assert (word in contents(reproducer.save(tmp_path))) == is_needed
    arrays = [
        each
        for each in stored.values(reproducer.model)
        if each.read().tobytes() == SECRET.tobytes()
    ]
    assert len(arrays) == is_needed
    assert all(f"the values of '{each.name}'" in reproducer.kept for each in arrays)


def test_expected_values_that_are_the_users_are_listed():
    def target(model, inputs, profile):
        is_own = any(np.array_equal(x, SECRET) for x in inputs.values())
        return (targets.AtEach(targets.is_op("Sin")) if is_own else targets.healthy)(
            model, inputs, profile
        )

    model = parse("(float[8] x) => (float[8] y) { y = Sin(x) }")
    reproducer = locate(model, SECRET, target=target, neutral=True).reproducer
    (given,), (result,) = reproducer.inputs, reproducer.expected
    assert reproducer.kept[1:] == [f"the values of '{given}'", f"the expected values of '{result}'"]
