"""A running sum in FP16 loses small terms that follow a large one, as attention often has."""

import numpy as np
import pytest

import trt_bisect as tb
from tests.models import normal, parse
from tests.targets import summed_in_fp16
from trt_bisect.judge import ErrorBound, Reference
from trt_bisect.judge.error_bound.borrowed import BorrowedBound
from trt_bisect.judge.error_bound.draws import Draws
from trt_bisect.trials.runner import Runner


@pytest.fixture(scope="module")
def reference():
    with Runner(tb.OnnxRuntime()) as runner:
        yield Reference(runner)


def attending(queries, keys=1500):
    """Give a model and its inputs, in which the first key gets 80 to 99% of each row."""
    scores = normal(queries, keys)
    scores[:, 0] = np.log(keys) + np.linspace(2, 5, queries)
    weights = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
    inputs = {"p": np.float16(weights), "v": np.float16(normal(keys, 64, seed=1) + 2)}
    given = f"float16[{queries}, {keys}] p, float16[{keys}, 64] v"
    graph = f"({given}) => (float16[{queries}, 64] y) {{ q = Abs(p) y = MatMul(q, v) }}"
    return parse(graph), inputs


@pytest.mark.parametrize("at_once", [8, 16, 32])
def test_the_lost_terms_are_rounding(reference, at_once):
    model, inputs = attending(32)
    y = summed_in_fp16(*inputs.values(), at_once)
    (found,) = ErrorBound(reference, model, inputs, "tf32").measure({"y": y}).values()
    assert found.largest_error > 0.03 and not found.is_wrong


def in_parts(p, v, parts):
    each = zip(np.array_split(p, parts, 1), np.array_split(v, parts), strict=True)
    return np.float16(sum(np.float32(summed_in_fp16(*x, 16)) for x in each))


KERNELS = {
    "in FP32": lambda p, v: np.float16(np.float32(p) @ np.float32(v)),
    "in FP16": lambda p, v: summed_in_fp16(p, v, 16),
    "in two parts": lambda p, v: in_parts(p, v, 2),
}
FAULTS = {
    "1% more": lambda y: y * 1.01,
    "1% less": lambda y: y * 0.99,
    "an offset": lambda y: y - 0.02,
    "1% of noise": lambda y: y * (1 + 0.01 * normal(*y.shape, seed=2)),
    "3% in some rows": lambda y: y * np.where(np.arange(len(y)) % 8, 1, 0.97)[:, None],
    "one column": lambda y: y + 0.2 * (np.arange(64) == 9),
}


@pytest.mark.parametrize("queries", [32, 3000])
@pytest.mark.parametrize("kernel", KERNELS)
def test_the_loss_excuses_no_fault_of_its_size(reference, queries, kernel):
    model, inputs = attending(queries)
    bound, y = ErrorBound(reference, model, inputs, "tf32"), KERNELS[kernel](*inputs.values())
    spoilt = {name: np.float16(fault(np.float32(y))) for name, fault in FAULTS.items()}
    assert bound.agrees({"y": y})
    assert [name for name, x in spoilt.items() if bound.agrees({"y": x})] == []


@pytest.mark.parametrize("queries", [32, 3000])
def test_the_saved_allowance_holds_the_loss(reference, queries):
    model, inputs = attending(queries, keys=4096)
    bound, y = ErrorBound(reference, model, inputs, "tf32"), summed_in_fp16(*inputs.values(), 16)
    (found,), error = bound.measure({"y": y}).values(), abs(y - bound.expected["y"])
    assert found.largest_error == pytest.approx(error.max())
    assert (error <= bound.allowances(in_full=False)["y"]).all()


@pytest.mark.parametrize("second", KERNELS)
def test_two_sums_may_have_different_kernels(reference, second):
    p, v = attending(32, keys=4096)[1].values()
    given = "float16[32, 4096] p, float16[4096, 64] v, float16[4096, 64] w"
    steps = "a = MatMul(p, v) b = MatMul(p, w) y = Concat<axis = 0>(a, b)"
    model, w = parse(f"({given}) => (float16[64, 64] y) {{ {steps} }}"), v[:, ::-1].copy()
    y = np.concatenate([summed_in_fp16(p, v, 16), KERNELS[second](p, w)])
    assert ErrorBound(reference, model, {"p": p, "v": v, "w": w}, "tf32").agrees({"y": y})


@pytest.mark.parametrize("at_once", [8, 16, 32])
def test_losses_that_would_cancel_need_not(reference, at_once):
    p, v = attending(32, keys=4096)[1].values()
    given = "float16[32, 4096] p, float16[4096, 64] v, float16[4096, 64] w"
    steps = "a = MatMul(p, v) b = MatMul(p, w) y = Sub(a, b)"
    model, w = parse(f"({given}) => (float16[32, 64] y) {{ {steps} }}"), v[:, ::-1].copy()
    y = summed_in_fp16(p, v, 16) - summed_in_fp16(p, w, at_once)
    bound = ErrorBound(reference, model, {"p": p, "v": v, "w": w}, "tf32")
    assert bound.agrees({"y": y}) and not bound.agrees({"y": y * np.float16(1.2)})


@pytest.mark.parametrize("queries", [32, 3000])
def test_the_loss_is_typical_rounding_but_is_lent_to_no_other_sample(reference, queries):
    model, inputs = attending(queries, keys=4096)
    bound, y = ErrorBound(reference, model, inputs, "tf32"), summed_in_fp16(*inputs.values(), 16)
    found = bound.measure({"y": y})
    assert 0.9 < bound.typical_error()["y"][1] / found["y"].relative_error < 2
    assert not BorrowedBound(bound, found).passes(bound.expected, {"y": y})


def test_unrelated_sums_share_the_runs_that_predict_their_loss(reference, monkeypatch):
    p, v = attending(32, keys=4096)[1].values()
    values = {"a": v, "b": v[:, ::-1].copy(), "c": v[:, np.roll(np.arange(64), 1)]}
    given = ", ".join(f"float16[4096, 64] {name}" for name in values)
    outputs = ", ".join(f"float16[32, 64] y{name}" for name in values)
    steps = " ".join(f"y{name} = MatMul(p, {name})" for name in values)
    model = parse(f"(float16[32, 4096] p, {given}) => ({outputs}) {{ {steps} }}")
    runs, lossy = [], Draws.lossy
    monkeypatch.setattr(Draws, "lossy", lambda *x: runs.extend(x[1]) or lossy(*x))
    actual = {f"y{name}": summed_in_fp16(p, x, 8) for name, x in values.items()}
    assert ErrorBound(reference, model, {"p": p, **values}, "tf32").agrees(actual)
    assert len(runs) == 2


def test_an_integer_that_the_loss_decides_is_rounding(reference):
    _, inputs = attending(32, keys=4096)
    steps = "s = MatMul(p, v) t = Mul(s, hundred) y = Cast<to = 6>(t)"
    graph = f"(float16[32, 4096] p, float16[4096, 64] v) => (int32[32, 64] y) {{ {steps} }}"
    bound = ErrorBound(reference, parse(graph, hundred=np.float16(100)), inputs, "tf32")
    y = np.int32(summed_in_fp16(*inputs.values(), 16) * np.float16(100))
    assert bound.agrees({"y": y}) and not bound.agrees({"y": y + 50})


def test_an_index_that_the_loss_decides_is_rounding(reference):
    _, inputs = attending(256, keys=4096)
    inputs["v"][0] = 2 + np.linspace(-0.01, 0.01, 64)
    steps = "s = MatMul(p, v) y = ArgMax<axis = 1, keepdims = 0>(s)"
    model = parse(f"(float16[256, 4096] p, float16[4096, 64] v) => (int64[256] y) {{ {steps} }}")
    bound, y = ErrorBound(reference, model, inputs, "tf32"), summed_in_fp16(*inputs.values(), 16)
    assert (y.argmax(1) != bound.expected["y"]).any() and bound.agrees({"y": y.argmax(1)})


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [512, 4096])
def test_a_real_engine_loses_no_more_than_is_predicted(tensorrt, keys):
    model, inputs = attending(256, keys)
    target = tb.TensorRT(fp16=True, tactic_sources="CUBLAS,CUBLAS_LT")
    report = tb.bisect(model, inputs, target=None if "RTX" in tensorrt else target, cache=None)
    assert report.verdict == "match"


def test_a_large_one_takes_no_full_draw(reference, monkeypatch):
    model, inputs = attending(3000)
    monkeypatch.delattr(Draws, "make")
    y = summed_in_fp16(*inputs.values(), 16)
    assert ErrorBound(reference, model, inputs, "tf32").agrees({"y": y})


def test_a_sum_that_overflows_on_the_way_is_not_excused(reference):
    model, inputs = attending(3000)
    inputs["p"][:, :2], inputs["v"][:2] = 200, 300
    inputs["p"][:, -2:], inputs["v"][-2:] = 200, -300
    y = summed_in_fp16(*inputs.values(), 16)
    assert not ErrorBound(reference, model, inputs, "tf32").agrees({"y": y})


@pytest.mark.parametrize("form", ["sliced", "constant values", "constant weights"])
def test_other_forms_of_it_are_rounding_too(reference, form):
    _, inputs = attending(32)
    y, given = summed_in_fp16(*inputs.values(), 16), "float16[32, 1500] p, float16[1500, 64] v"
    if form == "sliced":
        inputs["n"] = np.array([1500])
        steps = "q = Slice(p, zero, n, one) w = Slice(v, zero, n, zero) y = MatMul(q, w)"
        graph = f"({given}, int64[1] n) => (float16[32, 64] y) {{ {steps} }}"
        model = parse(graph, zero=[0], one=[1])
    else:
        fixed, fed = ("v", "p") if form == "constant values" else ("p", "v")
        graph = f"(float16{list(inputs[fed].shape)} {fed}) => (float16[32, 64] y)"
        model = parse(graph + "{ y = MatMul(p, v) }", **{fixed: inputs.pop(fixed)})
    bound = ErrorBound(reference, model, inputs, "tf32")
    assert bound.agrees({"y": y}) and not bound.agrees({"y": y * np.float16(1.02)})


@pytest.mark.parametrize("has_fixed_weights", [False, True])
@pytest.mark.parametrize(
    ("step", "left", "right"),
    [
        ("Gemm(p, v, b)", np.asarray, np.asarray),
        ("Gemm<transA = 1, transB = 1>(p, v, b)", np.transpose, np.transpose),
        ("Conv(p, v, b)", lambda p: p[..., None], lambda v: v.T[..., None]),
    ],
)
def test_a_gemm_and_a_conv_lose_terms_too(reference, step, left, right, has_fixed_weights):
    (p, v), bias = attending(32)[1].values(), np.float16(normal(64))
    inputs = {"p": np.ascontiguousarray(left(p)), "v": np.ascontiguousarray(right(v))}
    fixed = {"v": inputs.pop("v")} if has_fixed_weights else {}
    y = (summed_in_fp16(p, v, 16) + bias).reshape((32, 64, 1)[: inputs["p"].ndim])
    given = ", ".join(f"float16{list(x.shape)} {name}" for name, x in inputs.items())
    model = parse(f"({given}) => (float16{list(y.shape)} y) {{ y = {step} }}", b=bias, **fixed)
    bound = ErrorBound(reference, model, inputs, "tf32")
    assert bound.agrees({"y": y}) and not bound.agrees({"y": y * np.float16(1.02)})


@pytest.mark.parametrize("instead", [0, np.nan, -np.inf])
def test_an_inf_among_the_terms_excuses_nothing(reference, instead):
    model, inputs = attending(3000)
    inputs["v"][0, 5] = np.inf
    y, bound = summed_in_fp16(*inputs.values(), 16), ErrorBound(reference, model, inputs, "tf32")
    assert bound.agrees({"y": y})
    y[:, 5] = instead
    assert not bound.agrees({"y": y})


IN_A_BRANCH = """s = MatMul(q, k) t = Transpose<perm = [0, 1, 3, 2]>(k)
    most = ReduceMax<keepdims = 0>(q) c = Cast<to = 9>(most)
    y = If(c) <then_branch = yes () => (float16[1, 1, 16, 64] a) {{ {} }},
               else_branch = no () => (float16[1, 1, 16, 64] b) {{ b = MatMul(s, v) }}>"""


@pytest.mark.parametrize(
    ("opset", "steps"),
    [
        (10, "s = MatMul(q, k) p = Softmax<axis = 3>(s) y = MatMul(p, v)"),
        (17, 's = MatMul(q, k) p = Softmax(s) y = Einsum<equation = "bhqk,bhkd->bhqd">(p, v)'),
        (23, "t = Transpose<perm = [0, 1, 3, 2]>(k) y = Attention<scale = 1.0>(q, t, v)"),
        (17, IN_A_BRANCH.format('p = Softmax(s) a = Einsum<equation = "bhqk,bhkd->bhqd">(p, v)')),
        (23, IN_A_BRANCH.format("a = Attention<scale = 1.0>(q, t, v)")),
    ],
)
def test_so_are_the_ops_that_hold_such_a_sum(reference, opset, steps):
    _, given = attending(16)
    scores = np.float16(np.log(np.float32(given["p"]).clip(1e-7)))
    powers = np.exp(np.float32(scores))
    y = summed_in_fp16(np.float16(powers / powers.sum(1, keepdims=True)), given["v"], 16)[
        None, None
    ]
    inputs = {"q": np.eye(16, dtype="f2"), "k": scores, "v": given["v"]}
    inputs = {name: x[None, None] for name, x in inputs.items()}
    declared = ", ".join(f"float16{list(x.shape)} {name}" for name, x in inputs.items())
    model = parse(f"({declared}) => (float16[1, 1, 16, 64] y) {{ {steps} }}", opset=opset)
    bound = ErrorBound(reference, model, inputs, "tf32")
    assert bound.agrees({"y": y}) and not bound.agrees({"y": y * np.float16(1.02)})
