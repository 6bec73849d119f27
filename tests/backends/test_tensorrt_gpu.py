"""Engines on real TensorRT: buffers of every kind, and options that take effect."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import chain, locate, normal, parse, text
from trt_bisect.trials.runner import Runner

pytestmark = pytest.mark.gpu


@pytest.fixture
def options(tensorrt):
    # cuDNN is often absent, and TensorRT 8 asks for it by default.
    return {"tactic_sources": ["-CUDNN"]} if tensorrt.startswith("TensorRT 8") else {}


@pytest.fixture
def run(options):
    with Runner(tb.TensorRT(**options)) as runner:

        def run(model, *samples, profiles=()):
            outcome = runner.run(model, samples, profiles)
            assert outcome.failure is None, (outcome.failure, outcome.log)
            return outcome.results if len(samples) > 1 else outcome.results[0]

        yield run


def test_scalars_bools_and_int64(run):
    model = parse(
        """(float s, bool[3] keep, int64[3] n) => (float t, int64[3] m, bool[3] flipped)
        { t = Neg(s) d = Add(n, n) m = Where(keep, d, n) flipped = Not(keep) }"""
    )
    keep = np.array([True, False, True])
    got = run(model, {"s": np.array(2, np.float32), "keep": keep, "n": np.array([1, -2, 3])})
    assert got["t"].shape == ()
    assert got["t"] == -2
    assert got["m"].tolist() == [2, -2, 6]
    assert got["flipped"].tolist() == [False, True, False]


def test_empty_tensor_and_several_profiles(run):
    profiles = [{"x": ((0, 8), (2, 8), (4, 8))}, {"x": ((5, 8), (6, 8), (9, 8))}]
    samples = [{"x": normal(rows, 8)} for rows in (0, 7, 3)]
    results = run(chain(1, "n, 8"), *samples, profiles=profiles)
    for sample, got in zip(samples, results, strict=True):
        np.testing.assert_array_equal(got["t0"], -sample["x"], strict=True)


def test_shape_tensor_input_and_output(run):
    model = parse(
        """(float[12] x, int64[2] dims) => (float[a, b] y, int64[2] seen)
        { r = Reshape(x, dims) y = Neg(r) seen = Shape(y) }"""
    )
    x = normal(12)
    got = run(model, {"x": x, "dims": np.array([3, 4])})
    np.testing.assert_array_equal(got["y"], -x.reshape(3, 4))
    assert got["seen"].tolist() == [3, 4]


def test_shape_tensor_profile(run):
    model = parse(
        "(float[1, 1] x, int64[2] dims) => (float[a, b] y) { e = Expand(x, dims) y = Neg(e) }"
    )
    inputs = {"x": np.float32([[2]]), "dims": np.array([3, 5])}
    got = run(model, inputs, profiles=[{"dims": ((1, 1), (2, 2), (8, 8))}])
    np.testing.assert_array_equal(got["y"], np.full((3, 5), -2, np.float32), strict=True)


def test_data_dependent_output_shape(tensorrt, run):
    if tensorrt.startswith("TensorRT-RTX"):
        pytest.skip("TensorRT-RTX has no NonZero")
    model = parse("(float[6] x) => (int64[1, n] y) { y = NonZero(x) }")
    some, none = run(model, {"x": np.float32([0, 1, 0, 2, 3, 0])}, {"x": np.zeros(6, np.float32)})
    assert some["y"].tolist() == [[1, 3, 4]]
    assert none["y"].shape == (1, 0)


def test_bfloat16(rtx):
    model = parse("(bfloat16[4, 8] x) => (bfloat16[4, 8] y) { s = Mul(x, x) y = Add(s, x) }")
    report = tb.bisect(model, {"x": normal(4, 8, dtype=ml_dtypes.bfloat16)})
    assert report.verdict == "match", report


def test_fp16_flag_overflow(tensorrt, options):
    if not tensorrt.startswith(("TensorRT 8", "TensorRT 10")):
        pytest.skip(f"needs the FP16 flag: {tensorrt}")

    def force_fp16(builder, network, config):
        import tensorrt as trt

        config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
        for layer in network:
            if layer.type != trt.LayerType.CONSTANT:
                layer.precision = trt.float16
                layer.set_output_type(0, trt.float16)

    model = parse(
        """(float[64, 64] x) => (float[64, 64] y)
        { a = Abs(x) big = MatMul(a, w) y = MatMul(big, v) }""",
        w=np.abs(normal(64, 64)) * 3000,
        v=normal(64, 64) / 1000,
    )
    target = tb.TensorRT(fp16=True, configure=force_fp16, **options)
    report = locate(model, {"x": normal(64, 64)}, target=target)
    assert (report.verdict, report.culprit.name) == ("overflow", "BIG"), report


def test_nodes_can_be_kept_in_fp32(tensorrt, options):
    if not tensorrt.startswith(("TensorRT 8", "TensorRT 10")):
        pytest.skip(f"needs layer precision: {tensorrt}")

    def force_the_rest_to_fp16(builder, network, config):
        import tensorrt as trt

        config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
        for layer in network:
            if layer.type == trt.LayerType.ELEMENTWISE and not layer.precision_is_set:
                layer.precision = trt.float16
                layer.set_output_type(0, trt.float16)

    model = parse("(float[64] x) => (float[64] y) { big = Mul(x, x) y = Div(big, x) }")
    target = tb.TensorRT(fp16=True, configure=force_the_rest_to_fp16, **options)
    x = np.linspace(1e3, 2e3, 64, dtype=np.float32)
    report = tb.bisect(model, x, target=target, shrink_nodes=False, shrink_tensors=False)
    if report.verdict == "match":
        pytest.skip("this TensorRT keeps the product in FP32 within one kernel")
    assert (report.verdict, report.culprit.name) == ("overflow", "BIG"), report
    assert report.workaround.target.fp32_nodes == ("BIG", "Y"), report


def test_sweep(options):
    profile = {"x": ((1, 8), (2, 8), (9, 8))}
    result = tb.sweep(chain(3, "n, 8"), profile, target=tb.TensorRT(**options))
    assert (result.verdict, result.builds, len(result.points)) == ("match", 1, 9)
    assert all(point.target_ms > 0 for point in result.points)


def test_saved_engine(tmp_path, options):
    path = tmp_path / "model.engine"

    def save(builder, network, config):
        path.write_bytes(bytes(builder.build_serialized_network(network, config)))

    inputs, profile = {"x": normal(3, 8)}, {"x": ((1, 8), (2, 8), (4, 8))}
    with Runner(tb.TensorRT(configure=save, **options)) as runner:
        assert runner.run(chain(3, "n, 8"), [inputs], [profile]).failure is None
    target = tb.TensorRT(engine=path)
    assert tb.bisect(chain(3, "n, 8"), inputs, target=target).verdict == "match"
    trusted = tb.TensorRT(engine=path, engine_host_code_allowed=True)
    assert tb.bisect(chain(3, "n, 8"), inputs, target=trusted).verdict == "match"
    other = chain(3, "n, 8")
    other.graph.node[0].op_type = "Abs"
    report = tb.bisect(other, inputs, target=target)
    assert (report.verdict, report.culprit, report.reproducer) == ("wrong", None, None)
    with pytest.raises(tb.BisectError, match="No profile of the engine"):
        tb.bisect(chain(3, "n, 8"), {"x": normal(9, 8)}, target=target)


def test_real_wrong_values(options, tmp_path):
    """TensorRT 8.5 and TensorRT-RTX 1.4 compute ReduceLogSumExp without subtracting the maximum."""
    model = parse(
        """(float[3, 8] x) => (float[3] y)
        { high = Add(x, shift) lse = ReduceLogSumExp<axes=[1], keepdims=0>(high) y = Neg(lse) }""",
        shift=np.float32(240),
    )
    report = tb.bisect(model, target=tb.TensorRT(**options))
    if report.verdict == "match":
        pytest.skip("this TensorRT does not have the fault")
    assert (report.verdict, report.culprit.name) == ("wrong", "LSE"), report
    assert len(report.reproducer.model.graph.node) == 1
    folder = report.reproducer.save(tmp_path)
    done = subprocess.run([sys.executable, folder / "reproduce.py"], capture_output=True, text=True)
    assert (done.returncode, "FAULT: 'lse' has" in done.stdout) == (1, True), done


def test_missing_device():
    with pytest.raises(tb.BisectError, match="There is no GPU 99"):
        tb.bisect(chain(), target=tb.TensorRT(device=99))


def test_every_gpu(options):
    target = tb.TensorRT(device="all", **options)
    assert tb.bisect(chain(), target=target, workers=2).verdict == "match"


@pytest.mark.parametrize("is_the_nodes", [False, True])
def test_a_function_around_tensorrt_is_told_from_a_node(options, is_the_nodes):
    """The mistake is planted in both. It shows that TensorRT builds the control models."""

    def target(model, inputs, profile):
        if is_the_nodes and targets.find(model, "T2"):
            targets.corrupt(model, "T2")
        with Runner(tb.TensorRT(**options)) as runner:
            results = runner.run(model, [inputs]).results[0]
        return {n: x * 2 if n == "t2" and not is_the_nodes else x for n, x in results.items()}

    report = locate(chain(3), target=target)
    culprit = report.culprit and report.culprit.name
    assert (report.verdict, culprit) == ("wrong", "T2" if is_the_nodes else None), report


@pytest.mark.parametrize("padding", [0, 2])
def test_a_function_that_pads_for_tensorrt_is_told_from_a_node(options, padding):
    def target(model, inputs, profile):
        if not padding and targets.find(model, "Y"):
            targets.corrupt(model, "Y")
        width = next(iter(inputs.values())).shape[1]
        fed = {name: np.pad(x, [(0, 0), (0, padding)]) for name, x in inputs.items()}
        with Runner(tb.TensorRT(**options)) as runner:
            results = runner.run(model, [fed], [profile] if profile else []).results[0]
        return {name: x[:, :width] for name, x in results.items()}

    model = parse("(float[2, n] x) => (float[2, n] y) { y = Softmax(x) }")
    report = locate(model, normal(2, 6), profile={"x": ((2, 1), (2, 6), (2, 8))}, target=target)
    assert (report.culprit and report.culprit.name) == (None if padding else "Y"), report
    assert ("other shapes" in text(report)) == bool(padding), report


def test_a_dynamic_engine_gives_the_same_results_however_late_it_is_run(rtx):
    graph = "(float[n, 64] x) => (float[n, 64] y) { p = MatMul(x, w) y = Softmax(p) }"
    model, samples = parse(graph, w=normal(64, 64, seed=1)), [{"x": normal(24, 64)}]
    profiles = [{"x": ((1, 64), (8, 64), (64, 64))}]
    with Runner(tb.TensorRT()) as runner:
        first, again = (
            runner.run(model, samples, profiles, runs=runner.many_runs).distinct for _ in range(2)
        )
        timed = runner.run(model, samples, profiles, timed=True).first
    np.testing.assert_equal(first, again)
    np.testing.assert_equal(first[-1], timed)


@pytest.mark.parametrize(
    "serving", [{"cuda_graph": True}, {"contexts": 4}, {"cuda_graph": True, "contexts": 4}], ids=str
)
def test_a_healthy_model_matches_however_it_is_served(options, serving):
    model = parse(
        "(float[n, 64] x) => (float[n, 64] y) { t = MatMul(x, w) y = Softmax(t) }", w=normal(64, 64)
    )
    target, profile = tb.TensorRT(**options, **serving), {"n": (1, 4, 16)}
    report = tb.bisect(model, normal(4, 64), profile=profile, target=target)
    assert report.verdict == "match" and "cannot be captured" not in text(report)


def test_an_engine_that_cannot_be_captured_runs_without_a_graph(tensorrt, options):
    if tensorrt.startswith("TensorRT-RTX"):
        pytest.skip("TensorRT-RTX has no shapes that depend on the data")
    model = parse("(float[4, 8] x) => (int64[2, n] y) { t = Relu(x) y = NonZero(t) }")
    report = tb.bisect(model, normal(4, 8), target=tb.TensorRT(**options, cuda_graph=True))
    assert report.verdict == "match" and "cannot be captured" in text(report)
