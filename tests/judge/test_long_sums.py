"""A running sum in FP16 loses small terms that follow a large one, as attention often has."""

import numpy as np
import pytest

import trt_bisect as tb
from tests.models import normal, parse
from tests.targets import summed_in_fp16
from trt_bisect.judge import ErrorBound, Reference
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


@pytest.mark.parametrize("queries", [32, 3000])
@pytest.mark.parametrize("spoil", [lambda y: y * 1.15, lambda y: y + (np.arange(64) == 9)])
def test_a_fault_there_is_still_wrong(reference, queries, spoil):
    model, inputs = attending(queries)
    y = np.float16(spoil(summed_in_fp16(*inputs.values(), 16)))
    assert not ErrorBound(reference, model, inputs, "tf32").agrees({"y": y})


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
