"""Faults that need earlier calls, a CUDA graph or several contexts."""

import json
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
import pytest

import trt_bisect as tb
from tests.models import chain, locate, normal, parse, text
from tests.targets import corrupt, find, healthy
from trt_bisect.backends.base import Backend, Capabilities
from trt_bisect.backends.earlier import other_sample
from trt_bisect.graph import Graph
from trt_bisect.graph.profiles import first_admitting
from trt_bisect.portable.values import other_values

PROFILE = {"x": ((1, 8), (2, 8), (6, 8))}


def size(call):
    return sum(array.size for array in call.values())


def other_values_came_first(calls, now):
    same = [x for x in calls if size(x) == size(now)]
    return bool(same) and any(not np.array_equal(same[0][n], now[n]) for n in now)


def the_last_differs(calls, now):
    return other_values_came_first(calls[-1:], now)


def a_larger_came_before(calls, now):
    return any(size(x) > size(now) for x in calls)


def the_last_was_smaller(calls, now):
    return bool(calls) and size(calls[-1]) < size(now)


def the_last_had_a_marker(calls, now):
    marks = [any((x == 1234).any() for x in call.values()) for call in (*calls[-1:], now)]
    return marks == [True, False]


def never(calls, now):
    return False


def without_plugins(model):
    for node in (x for x in model.graph.node if x.domain == "local"):
        node.domain, node.op_type = "", "Tanh"
    return model


@dataclass(frozen=True)
class Stateful(Backend):
    """Goes wrong at a node whenever `when(earlier calls, this call)` holds for one engine."""

    when: object
    node: str = "T1"
    fails: bool = False
    is_built: bool = False

    def _start(self, worker):
        return Capabilities("a planted engine", takes_any_model=not self.is_built)

    def _build(self, job, enter):
        calls = []

        def run(sample, timed):
            model = without_plugins(onnx.ModelProto.FromString(job.as_given()))
            if find(model, self.node) and self.when(calls, sample):
                if self.fails:
                    raise RuntimeError("an illegal memory access")
                corrupt(model, self.node)
            calls.append(sample)
            active = first_admitting(job.profiles, {x.name: x for x in model.graph.input}, sample)
            return healthy(model, sample, job.profiles and job.profiles[active])

        return run


def replays(reproducer, target):
    """Whether the saved calls go wrong on one engine, and the last alone does not."""

    def is_right(calls):
        job = type("Job", (), {"as_given": reproducer.model.SerializeToString})
        job.profiles = [reproducer.profile] if reproducer.profile else []
        run = target._build(job, None)
        last = [run(call, None) for call in calls][-1]
        return all(np.allclose(last[n], x, atol=1e-4) for n, x in reproducer.expected.items())

    return is_right([reproducer.inputs]) and not is_right(
        [*reproducer.earlier_inputs, reproducer.inputs]
    )


@pytest.mark.parametrize(
    ("when", "dims", "words"),
    [
        (other_values_came_first, "2, 8", "a call with other values"),
        (the_last_differs, "n, 8", "a call with other values"),
        (a_larger_came_before, "n, 8", "a call at the profile's max"),
        (the_last_was_smaller, "n, 8", "a call at the profile's min"),
    ],
)
def test_a_fault_of_state_gets_its_node_and_its_sequence(when, dims, words, tmp_path):
    target, profile = Stateful(when), PROFILE if "n" in dims else None
    report = tb.bisect(chain(4, dims), normal(2, 8), profile=profile, target=target)
    assert (report.verdict, report.culprit.name) == ("wrong", "T1")
    assert words in text(report) and "flaky" not in text(report)
    assert json.loads(report.to_json())["findings"][0]["needs_earlier_calls"]
    saved = tb.Reproducer.load(folder := report.reproducer.save(tmp_path / "saved"))
    assert len(saved.model.graph.node) == 1 and replays(saved, target)
    assert tb.rerun(folder, target=target).culprit.name == "T1"
    assert tb.rerun(folder, target=Stateful(never)).verdict == "match"


def test_a_fault_that_needs_one_of_the_users_samples_keeps_that(tmp_path):
    target, marked = Stateful(the_last_had_a_marker), normal(2, 8, seed=1)
    marked[0, 0] = 1234
    report = tb.bisect(chain(3), [normal(2, 8), marked, normal(2, 8, seed=2)], target=target)
    assert (report.verdict, report.culprit) == ("wrong", None)
    assert [x["x"][0, 0] for x in report.reproducer.earlier_inputs] == [1234]
    assert replays(report.reproducer, target)
    assert tb.rerun(report.reproducer.save(tmp_path / "saved"), target=target).verdict == "wrong"


def test_a_failure_after_another_call_gets_its_node():
    target = Stateful(a_larger_came_before, fails=True)
    report = tb.bisect(chain(4, "n, 8"), normal(2, 8), profile=PROFILE, target=target)
    assert (report.stage, report.culprit.name) == ("run", "T1") and report.reproducer.earlier_inputs


def test_a_built_engine_is_told_to_depend_on_its_calls():
    report = tb.bisect(chain(3), normal(2, 8), target=Stateful(the_last_differs, is_built=True))
    assert report.verdict == "wrong" and "a call with other values" in text(report)


def test_only_the_inputs_given_are_run_if_asked():
    target = Stateful(the_last_differs)
    assert tb.bisect(chain(3), normal(2, 8), shapes=[], target=target).verdict == "match"


LAST_CALL = {}


def keeps_the_last_input(model, inputs, profile):
    key = model.SerializeToString()
    if find(model, "T1") and the_last_differs(LAST_CALL.get(key, []), inputs):
        corrupt(model, "T1")
    LAST_CALL[key] = [inputs]
    return healthy(model, inputs, profile)


def test_a_function_with_state_is_found_too():
    report = tb.bisect(chain(4), normal(2, 8), target=keeps_the_last_input)
    assert report.culprit.name == "T1" and report.reproducer.earlier_inputs


def with_plugin(dims="2, 8", first="Neg(x)"):
    return parse(
        f"""(float[{dims}] x) => (float[{dims}] y) <int64 axis = {{0}}> {{
            t0 = {first}
            t1 = local.Plugin(t0)
            y = Softplus(t1)
        }}"""
    )


@pytest.mark.parametrize("when", [other_values_came_first, the_last_differs, a_larger_came_before])
def test_a_plugin_is_named_with_no_reference_values(when, tmp_path):
    target, samples = Stateful(when), [normal(2, 8), normal(4, 8)]
    report = tb.bisect(with_plugin("n, 8"), samples, profile=PROFILE, target=target)
    assert (report.verdict, report.culprit.name) == ("wrong", "T1")
    assert replays(report.reproducer, target)
    assert tb.rerun(report.reproducer.save(tmp_path / "saved"), target=target).verdict == "wrong"


def test_a_plugin_gets_a_call_at_the_profiles_max():
    target = Stateful(a_larger_came_before)
    report = locate(with_plugin("n, 8"), normal(2, 8), profile=PROFILE, target=target)
    assert report.culprit.name == "T1" and "at the profile's max" in text(report)


def after_five_calls(calls, now):
    return len(calls) >= 5


def test_a_plugin_whose_results_drift_gets_a_note():
    words = "between runs on the same inputs"
    assert words in text(locate(with_plugin(), normal(2, 8), target=Stateful(after_five_calls)))
    assert words not in text(locate(with_plugin(), normal(2, 8), target=Stateful(never)))


def plugin_with_a_wrong_stride(model, inputs, profile):
    if node := find(without_plugins(model), "T1"):
        node.op_type = "CumSum"
        node.input.append("zero")
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.int64(0), "zero"))
    return healthy(model, inputs, profile)


def test_equal_rows_must_give_equal_results_where_the_model_keeps_them_apart():
    options = {"inputs": normal(1, 8), "profile": PROFILE}
    report = tb.bisect(with_plugin("batch, 8"), target=plugin_with_a_wrong_stride, **options)
    assert report.culprit.name == "T1" and "Equal rows" in text(report)
    for model, target in [
        (with_plugin("batch, 8"), Stateful(never)),
        (with_plugin("batch, 8", "CumSum(x, axis)"), Stateful(never)),
        (with_plugin("time, 8"), plugin_with_a_wrong_stride),
    ]:
        assert tb.bisect(model, target=target, **options).verdict == "unchecked"


def test_rows_are_checked_too_if_the_user_gave_a_second_sample():
    samples, target = [normal(1, 8), normal(1, 8, seed=1)], plugin_with_a_wrong_stride
    report = locate(with_plugin("batch, 8"), samples, profile=PROFILE, target=target)
    assert report.culprit.name == "T1"


def test_n_with_few_axes_may_count_boxes_that_interact():
    target = plugin_with_a_wrong_stride
    assert locate(with_plugin("N, 8"), normal(2, 8), target=target).verdict == "unchecked"
    assert locate(with_plugin("N, 2, 2, 8"), normal(2, 2, 2, 8), target=target).verdict == "wrong"


def test_a_state_whose_second_axis_is_the_batch_gets_equal_rows_too():
    model = parse(
        """(float[batch, 8] x, float[2, batch, 8] h) => (float[batch, 8] y) {
            mean = ReduceMean<axes=[0], keepdims=0>(h)
            both = Concat<axis=1>(x, mean)
            t0 = MatMul(both, w)
            t1 = local.Plugin(t0)
            y = Neg(t1)
        }""",
        w=normal(16, 8),
    )
    options = {"inputs": {"x": normal(1, 8), "h": normal(2, 1, 8)}, "profile": {"batch": (1, 1, 4)}}
    assert locate(model, target=Stateful(never), **options).verdict == "unchecked"
    assert locate(model, target=plugin_with_a_wrong_stride, **options).culprit.name == "T1"


def test_rows_are_not_compared_if_a_state_has_the_batch_under_another_name():
    model = parse(
        """(float[batch, 8] x, float[1, unnamed, 8] h) => (float[batch, 8] y) {
            t0 = Add(x, h)
            t1 = local.Plugin(t0)
            y = ReduceMean<axes=[0], keepdims=0>(t1)
        }"""
    )
    inputs, profile = {"x": normal(2, 8), "h": normal(1, 2, 8)}, {"batch": (1, 2, 4)}
    report = locate(model, inputs, profile=profile | {"unnamed": (1, 2, 4)}, target=Stateful(never))
    assert report.verdict == "unchecked" and "may be invalid" not in text(report)


def runs_plugins(model, inputs, profile):
    return healthy(without_plugins(model), inputs, profile)


@pytest.mark.parametrize("target", [Stateful(never), runs_plugins])
def test_a_plugin_model_may_refuse_values_that_we_made_up(target):
    model = parse(
        """(float[2, 8] x, int64[6] sizes) => (float[6, 8] y) {
            t0 = local.Plugin(x)
            limited = Mul(sizes, first)
            y = Gather(t0, limited)
        }""",
        first=np.array([1, 0, 0, 0, 0, 0]),
    )
    report = locate(
        model, {"x": normal(2, 8), "sizes": np.array([1, 9, 7, 8, 9, 7])}, target=target
    )
    assert report.verdict == "unchecked" and "may be invalid" in text(report)


def test_a_plugin_that_fails_only_after_other_values_is_still_reported():
    report = locate(with_plugin(), normal(2, 8), target=Stateful(the_last_differs, fails=True))
    assert report.verdict == "fails" and report.reproducer.earlier_inputs


@dataclass(frozen=True)
class OneSession(Backend):
    """Keeps its session, so a generator goes on from call to call."""

    def _start(self, worker):
        return Capabilities("one session")

    def _build(self, job, enter):
        model = without_plugins(onnx.ModelProto.FromString(job.as_given()))
        session = onnxruntime.InferenceSession(model.SerializeToString())
        names = [each.name for each in session.get_outputs()]
        return lambda sample, timed: dict(zip(names, session.run(None, sample), strict=True))


def test_random_numbers_beside_a_plugin_are_no_fault_of_state():
    model = with_plugin(first="RandomNormalLike<seed=1.0>(x)")
    assert locate(model, normal(2, 8), target=OneSession()).verdict == "undefined"


@pytest.mark.parametrize("x", [normal(4), np.ones((2, 8), "f")], ids=["short", "ones"])
def test_plain_inputs_get_other_values_too(x):
    model = chain(3, ", ".join(map(str, x.shape)))
    assert locate(model, x, target=Stateful(the_last_differs)).culprit.name == "T1"


def test_no_earlier_call_changes_values_that_are_sizes():
    model = parse(
        """(float[1, 2, 4, 4] x, int64[8] pads, float[4] scales) => (float[a, b, c, d] y) {
            t0 = Pad(x, pads)
            y = Resize(t0, , scales)
        }"""
    )
    sizes = {"pads": np.array([0, 0, 1, 1, 0, 0, 1, 1]), "scales": np.float32([1, 1, 2.5, 2.5])}
    other = other_sample(Graph(model), {"x": normal(1, 2, 4, 4)} | sizes)
    assert all(other[name] is array for name, array in sizes.items())
    assert not np.array_equal(other["x"], normal(1, 2, 4, 4))


@dataclass(frozen=True)
class Served(Backend):
    cuda_graph: bool = True
    contexts: int = 4

    def _start(self, worker):
        return Capabilities("a server", plainer=[{"cuda_graph": False}, {"contexts": 1}])

    def _build(self, job, enter):
        return Stateful(other_values_came_first if self.cuda_graph else never)._build(job, enter)


def test_the_report_says_which_way_of_serving_a_fault_needs():
    report = tb.bisect(chain(4), normal(2, 8), target=Served())
    assert report.culprit.name == "T1" and "needs a CUDA graph" in text(report)
    assert json.loads(report.to_json())["findings"][0]["needs_serving"] == ["cuda_graph"]
    assert report.workaround.target == Served(cuda_graph=False)


@pytest.mark.parametrize(
    "kept",
    [
        np.array([[1, 1, 1, 1, 1, 0, 0]]),
        np.arange(9),
        np.array([[1, 46, 34]]),
        np.float32([640, 480, 2]),
    ],
    ids=["mask", "offsets", "coordinates", "sizes"],
)
def test_other_values_leave_alone_what_a_model_may_rely_on(kept):
    assert np.array_equal(other_values(np.asarray(kept)), kept)


def test_other_indices_are_the_same_ones_in_another_order():
    indices = np.array([[5, 0, 9, 9, 2, 7]])
    assert sorted(*other_values(indices)) == sorted(*indices)
    assert not np.array_equal(other_values(indices), indices)
