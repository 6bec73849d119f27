"""Many samples, and the user's own measure on them."""

import array
import collections
import json
import tracemalloc

import numpy as np
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import chain, normal, parse, text
from tests.search.accuracy.test_repair import cancelling
from tests.search.workarounds.test_workaround import QUICK
from tests.targets import Compiled
from trt_bisect.loading.case import load_case
from trt_bisect.loading.model import load_model


def samples(count, dtype=np.float32, shape=(2, 8)):
    return ({"x": normal(*shape, seed=seed, dtype=dtype)} for seed in range(count))


def test_top_1_agreement_before_and_after():
    def enough(expected, actual):
        assert len(expected) == len(actual) == 40
        pairs = zip(expected, actual, strict=True)
        share = np.mean([a["y"].argmax(1) == b["y"].argmax(1) for a, b in pairs])
        return share >= 0.98, share

    target = Compiled(targets.strict_fp16)
    report = tb.bisect(cancelling(), samples(40, np.float16), target=target, accept_all=enough)
    assert (report.verdict, report.workaround.nodes) == ("rounding", ["UP", "DOWN"])
    repair = json.loads(report.to_json())["workaround"]["repair"]
    assert repair["before"]["score"] < 0.98 <= repair["after"]["score"]
    assert "your accept_all function rejects the outputs" in text(report)
    assert report.builds <= 10


def test_it_replaces_the_default_rule_and_hides_no_defect():
    options = {"accept_all": lambda *_: True, "workaround": False, **QUICK}
    x = list(samples(3, np.float16))
    assert tb.bisect(cancelling(), x, target=targets.strict_fp16, **options).verdict == "match"
    assert tb.bisect(chain(), target=targets.Planted("T1"), **options).verdict == "wrong"


@pytest.mark.parametrize(
    ("accept_all", "said"),
    [
        (0.9, "must be a function"),
        (lambda *_: 0.4, "returned 0.4"),
        (lambda *_: 3, "returned 3"),
        (len, "raised TypeError"),
    ],
)
def test_a_bad_measure_is_refused(accept_all, said):
    with pytest.raises(tb.BisectError, match=said):
        tb.bisect(chain(), target=targets.healthy, accept_all=accept_all)


def test_one_bad_sample_in_a_folder_is_found(tmp_path):
    for number, sample in enumerate(samples(45)):
        np.savez(tmp_path / f"{number}.npz", x=sample["x"] + 100 * (number == 37))

    def target(model, inputs, profile):
        is_large = any(np.abs(each).max(initial=0) > 50 for each in inputs.values())
        return targets.Planted("T0", lambda *_: is_large)(model, inputs, profile)

    options = {"accept_all": lambda *_: True, "workaround": False, **QUICK}
    report = tb.bisect(chain(1), tmp_path, target=Compiled(target), **options)
    assert (report.verdict, json.loads(report.to_json())["sample"]) == ("wrong", 37)


def test_one_wrong_element_is_found_in_a_sample_that_is_not_among_the_furthest():
    inputs = [{"x": normal(2048, seed=n) * (1 if n == 20 else 0.1)} for n in range(40)]
    model = parse(
        "(float[2048] x) => (float[2048] y) { s = Add(x, k) y = Sub(s, k) }", k=np.float32(8)
    )

    def target(model, given, profile):
        results = targets.fp16(model, given, profile)
        if "y" in results and "x" in given and given["x"].std() > 0.5:
            results["y"][7] += 0.3
        return results

    options = {"accept_all": lambda *_: True, "workaround": False, **QUICK}
    report = tb.bisect(model, inputs, target=Compiled(target, precision="fp16"), **options)
    assert (report.verdict, json.loads(report.to_json())["sample"]) == ("wrong", 20)


def test_an_iterable_is_never_in_memory_at_once():
    model = parse("(float[256, 256] x) => (float[1, 1] y) { y = ReduceMax(x) }")
    tracemalloc.start()
    report = tb.bisect(
        model,
        samples(300, shape=(256, 256)),
        target=tb.OnnxRuntime(),
        cache=None,
        accept_all=lambda *_: True,
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report.verdict == "match" and report.builds <= 2
    assert peak < 300 * 256 * 256 * 4 / 3
    with pytest.raises(tb.BisectError, match="list of inputs is empty"):
        tb.bisect(model, iter([]), target=targets.healthy)


@pytest.mark.parametrize("accept_all", [None, lambda *_: True])
def test_a_noisy_output_does_not_hide_a_small_fault_in_another(accept_all):
    graph = """(float[2, 8] x) => (float[2, 8] y, float16[2, 8] noisy) {
        y = Relu(x) h = Cast <to = 10> (x) up = Add(h, big) noisy = Sub(up, big) }"""
    inputs = list(samples(34))
    inputs[20] = {"x": np.round(inputs[20]["x"]) + 5}  # FP16 holds these exactly.

    def target(model, given, profile):
        is_it = "x" in given and given["x"].min(initial=9) > 1
        fault = targets.Planted("Y", lambda *_: is_it, scale=1.02, shift=0)
        fault.plant(model, profile)
        return targets.strict_fp16(load_model(model), given, profile)

    model, options = parse(graph, big=np.float16(200)), {"workaround": False, **QUICK}
    report = tb.bisect(model, inputs, target=Compiled(target), accept_all=accept_all, **options)
    assert (report.verdict, report.culprit.name) == ("wrong", "Y")


def test_what_a_data_loader_gives_and_what_is_one_input():
    model = parse("(float[3] x) => (float[3] y) { y = Neg(x) }")
    assert len(load_case(model, ([normal(3)] for _ in range(2))).samples) == 2
    with pytest.raises(tb.BisectError, match="Leave out any labels"):
        load_case(model, iter([(normal(3), np.array(1))]))
    for one in (range(3), collections.deque([0, 1, 2]), array.array("f", [0, 1, 2])):
        assert [each["x"].tolist() for each in load_case(model, one).samples] == [[0, 1, 2]]
