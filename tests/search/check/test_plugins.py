"""A plugin is checked like any node, by our definition or by the user's function."""

import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import onnx
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import CASES, ONLY_LOCATE, bisect_case, normal, parse, text
from tests.plugins import attention_case, detector_case, efficient_nms
from trt_bisect.cli import main
from trt_bisect.graph import plugins

DETECTOR = CASES / "nms_plugin_box_coding"


@dataclass
class HasPlugins:
    """Runs the standard plugins, but takes these attributes to have other values."""

    misread: tuple = ()
    base: object = targets.healthy

    def __call__(self, model, inputs, profile):
        for each in (x for node in model.graph.node for x in node.attribute):
            if each.name in dict(self.misread):
                each.i = dict(self.misread)[each.name]
        return self.base(plugins.spelled_out(model), inputs, profile)


def on_detector(**options):
    return tb.bisect(DETECTOR / "model.onnx", DETECTOR / "inputs.npz", **options)


@pytest.mark.parametrize("base", [targets.healthy, targets.tf32])
def test_a_detector_with_a_standard_plugin_matches(base):
    report = on_detector(target=HasPlugins(base=base))
    assert report.verdict == "match" and "our definition" in text(report)


def test_a_fault_in_one_is_named_and_gets_a_workaround():
    report = on_detector(target=HasPlugins((("box_coding", 0),)))
    assert (report.verdict, report.culprit.name) == ("wrong", "nms")
    assert [node.op_type for node in report.reproducer.model.graph.node] == ["EfficientNMS_TRT"]
    assert "EfficientNMS_TRT" not in {x.op_type for x in report.workaround.model.graph.node}


def test_a_users_function_goes_before_our_definition():
    def with_corners(*inputs, **attributes):
        return efficient_nms(*inputs, **attributes | {"box_coding": 0})

    def verdict(function):
        reference = tb.OnnxRuntime(custom_ops={"EfficientNMS_TRT": function})
        report = on_detector(target=HasPlugins(), reference=reference, workaround=False)
        return report.verdict, report.culprit and report.culprit.name

    assert [verdict(efficient_nms), verdict(with_corners)] == [("match", None), ("wrong", "nms")]


def test_a_tensorrt_that_lacks_the_plugin_gets_a_fallback_that_runs(rtx, tmp_path):
    report = bisect_case("nms_plugin_box_coding")
    assert (report.stage, report.culprit.name) == ("parse", "nms")
    folder, out = report.fallback.save(tmp_path / "parts"), tmp_path / "out.npz"
    command = [folder / "run.py", DETECTOR / "inputs.npz", out, "--only-onnxruntime"]
    subprocess.run([sys.executable, *command], check=True)
    inputs = dict(np.load(DETECTOR / "inputs.npz"))
    expected = HasPlugins()(onnx.load(DETECTOR / "model.onnx"), inputs, None)
    assert all(np.allclose(np.load(out)[name], x) for name, x in expected.items())


def test_a_tensorrt_that_lacks_deformable_attention_gets_it_in_standard_ops(rtx):
    report = tb.bisect(*attention_case())
    assert report.culprit.name == "plugin" and "standard ops" in report.workaround.description


@pytest.fixture
def with_plugins(tensorrt):
    if tensorrt.startswith("TensorRT-RTX"):
        pytest.skip("TensorRT-RTX has no standard plugins")
    return {"target": tb.TensorRT(tactic_sources=["-CUDNN"]), "workers": 1}


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_the_real_efficient_nms_matches(tensorrt, with_plugins, seed):
    model, inputs, _ = detector_case(seed, may_be_agnostic=not tensorrt.startswith("TensorRT 8.5"))
    report = tb.bisect(model, inputs, **with_plugins)
    assert report.verdict == "match", report


@pytest.mark.gpu
def test_a_difference_from_the_real_efficient_nms_is_found(with_plugins):
    def with_corners(*inputs, **attributes):
        return efficient_nms(*inputs, **attributes | {"box_coding": 0})

    assert on_detector(**with_plugins).verdict == "match"
    reference = tb.OnnxRuntime(custom_ops={"EfficientNMS_TRT": with_corners})
    report = on_detector(reference=reference, **with_plugins, **ONLY_LOCATE)
    assert (report.verdict, report.culprit.name) == ("wrong", "nms")


def with_own_plugin(dtype="float"):
    model = parse(
        f"""({dtype}[n, 300] x) => ({dtype}[n, 8] y) {{
            t0 = Tanh(x)
            t1 = local.Scaled<factor = 1.5, plugin_version = "1">(t0)
            t2 = Neg(t1)
            y = MatMul(t2, w)
        }}""",
        w=normal(300, 8, dtype="f2" if dtype == "float16" else "f"),
    )
    model.graph.node[1].attribute[0].f = 1.5
    return model


def scaled(x, factor):
    x *= factor  # The function may do as it likes with its operands.
    return x.astype("f8")


@dataclass
class HasScaled:
    error: float = 1.0
    base: object = targets.healthy

    def __call__(self, model, inputs, profile):
        for node in (x for x in model.graph.node if x.op_type == "Scaled"):
            factor = onnx.numpy_helper.from_array(np.float32(node.attribute[0].f * self.error))
            factor.name = f"{node.name}/factor"
            model.graph.initializer.append(factor)
            model.graph.node.insert(
                0,
                onnx.helper.make_node(
                    "CastLike", [factor.name, node.input[0]], [f"{factor.name}/t"]
                ),
            )
            node.CopyFrom(
                onnx.helper.make_node(
                    "Mul", [node.input[0], f"{factor.name}/t"], node.output, node.name
                )
            )
        return self.base(model, inputs, profile)


OWN = {
    "inputs": [normal(2, 300), normal(3, 300, seed=1)],
    "profile": {"n": (1, 2, 5)},
    "reference": tb.OnnxRuntime(custom_ops={"Scaled": scaled}),
}


@pytest.mark.parametrize(("dtype", "base"), [("float", targets.tf32), ("float16", targets.healthy)])
def test_rounding_behind_a_custom_op_is_allowed(dtype, base):
    assert tb.bisect(with_own_plugin(dtype), target=HasScaled(base=base), **OWN).verdict == "match"


def test_a_faulty_plugin_is_named_through_its_function():
    report = tb.bisect(with_own_plugin(), target=HasScaled(1.02), **OWN)
    assert (report.verdict, report.culprit.name) == ("wrong", "T1")
    assert len(report.reproducer.model.graph.node) == 1
    assert report.fallback is None  # Its saved script would lack the function.


def test_a_model_with_a_custom_op_gets_a_workaround_and_a_tolerance():
    target = HasScaled(base=targets.fused("T2", "Y", base=targets.healthy))
    report = tb.bisect(with_own_plugin(), target=target, **OWN)
    assert report.culprit.name == "Y" and report.workaround
    strict = tb.bisect(with_own_plugin(), target=HasScaled(base=targets.tf32), atol=1e-7, **OWN)
    assert strict.verdict == "rounding"


def test_a_bad_function_is_named():
    with pytest.raises(tb.BisectError, match="dict of functions"):
        tb.OnnxRuntime(custom_ops=[scaled])
    options = OWN | {"target": HasScaled()}
    with pytest.raises(tb.BisectError, match="must return an array"):
        reference = tb.OnnxRuntime(custom_ops={"Scaled": lambda x, factor: None})
        tb.bisect(with_own_plugin(), **options | {"reference": reference})
    reference = tb.OnnxRuntime(custom_ops={"Scaled": lambda x: x})
    report = tb.bisect(with_own_plugin(), **options | {"reference": reference})
    assert report.verdict == "inconclusive" and "custom_ops['Scaled'] raised" in text(report)


def test_the_command_takes_a_function_from_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x = with_own_plugin(), normal(2, 300)
    onnx.save(model, "model.onnx")
    np.savez("in.npz", x=x)
    np.savez("out.npz", **HasScaled()(model, {"x": x}, {"x": [x.shape] * 3}))
    (tmp_path / "ops.py").write_text(
        "import numpy\ndef f(x, factor): return numpy.multiply(x, factor)"
    )
    words = ["compare", "model.onnx", "--inputs=in.npz", "--outputs=out.npz"]
    assert (main(words), main([*words, "--custom-op", "Scaled=ops.py:f"])) == (3, 0)


@pytest.mark.parametrize("seed", range(4))
def test_rounding_in_fp16_raises_no_alarm_at_a_plugin(seed):
    model, inputs, _ = detector_case(seed)
    target = tb.Custom(HasPlugins(base=targets.fp16), "fp16")
    assert tb.bisect(model, inputs, target=target).verdict == "match"


def test_workers_with_the_same_functions_are_alike():
    """Each has its own copy of a function, at another address."""
    copies = [tb.OnnxRuntime(custom_ops={"Scaled": lambda x: x}) for _ in range(2)]
    first, second = (each._start(0) for each in copies)
    assert first.is_like(second) and not first.is_like(tb.OnnxRuntime()._start(0))
