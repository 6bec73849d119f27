"""No planted fault that ruins a part of an output is a `match`, and no sound target is `wrong`.

The graphs have index ops, outputs of mixed scale and control flow. The faults need a fusion, so
marking hides them, and only the outputs of the untouched model can show them.
"""

import os
import random

import numpy as np
import pytest

import trt_bisect as tb
from tests import targets
from tests.detectors import ENDINGS, detector
from tests.models import normal, parse

SEEDS = range(int(os.environ.get("TRT_BISECT_SEEDS", 16)))
ROWS = 96
_PRODUCTS = "b = MatMul(x, wb) unit = Sigmoid(b) boxes = Mul(unit, scale) l = MatMul(x, ws)"
SCORES = [
    "s = Sigmoid(l)",
    "s = Softmax(l)",
    # Rounding alone can then swamp the scores, so that the error bound allows anything.
    "a = Add(l, offset) c = Sub(a, offset) s = Sigmoid(c)",
    """s = Loop(twice, yes, l) <body = turn (int64 i, bool go, float[n, 4] h)
    => (bool on, float[n, 4] g) { on = Identity(go) g = Softsign(h) }>""",
    """s = Scan<num_scan_inputs=1, body = row (float[4] r) => (float[4] o) { o = Tanh(r) }>(l)""",
    """total = ReduceSum<keepdims=0>(x) up = Greater(total, zero) s = If(up) <
    then_branch = t () => (float[n, 4] u) { u = Sigmoid(l) },
    else_branch = e () => (float[n, 4] v) { v = Tanh(l) }>""",
]
ENDS = [
    ("float[n, 8] y", "y = Concat<axis=1>(boxes, s)"),
    ("float[8, n] y", "all = Concat<axis=1>(s, boxes) y = Transpose(all)"),
    ("int64[n] y, float[n, 4] z", "y = ArgMax<axis=1, keepdims=0>(s) z = Identity(boxes)"),
    (
        "float[n, 8] y",
        """best = ReduceMax<axes=[1], keepdims=0>(s) v, at = TopK(best, k)
        all = Concat<axis=1>(boxes, s) y = Gather(all, at)""",
    ),
    ("int64[n, 4] y", "v, y = TopK<axis=0>(s, k)"),
]


def graph_for(rng):
    if rng.random() < 0.3:
        ending = rng.choice(list(ENDINGS))
        return detector(ending, seed=rng.randrange(99), anchors=300, k=32, batch=rng.choice([1, 2]))
    outputs, end = rng.choice(ENDS)
    weights = {name: normal(32, 4, seed=rng.randrange(99)) / 4 for name in ("wb", "ws")}
    weights |= {"scale": np.float32(rng.choice([50, 640, 2e4])), "offset": np.float32(2000)}
    weights |= {"twice": np.array(2), "yes": True, "zero": np.float32(0), "k": [32]}
    graph = f"(float[{ROWS}, 32] x) => ({outputs}) {{ {_PRODUCTS} {rng.choice(SCORES)} {end} }}"
    used = {name: value for name, value in weights.items() if name in graph}
    return parse(graph, **used), normal(ROWS, 32, seed=rng.randrange(99))


def ruined(array, seed):
    """With a quarter of one axis zeroed, negated, or replaced by the slice that differs most."""
    rng, result = random.Random(seed), array.copy()
    slices = np.moveaxis(
        result, rng.choice([n for n, x in enumerate(array.shape) if x > 3] or [0]), 0
    )
    start = rng.randrange(len(slices) - len(slices) // 4 + 1)
    part = slices[start : start + max(1, len(slices) // 4)]
    part[:] = rng.choice([0 * part, -part - (array.dtype.kind == "i"), part.min() + 0 * part])
    return result


def ruining(model, seed):
    """Spoils the first output, but only while the model has every node and no more outputs."""
    whole, name = (len(model.graph.node), len(model.graph.output)), model.graph.output[0].name

    def target(given, inputs, profile):
        is_whole = (len(given.graph.node), len(given.graph.output)) == whole
        results = targets.fp16(given, inputs, profile)
        return (
            results | {name: ruined(results[name], seed)}
            if is_whole and name in results
            else results
        )

    return tb.Custom(target, "fp16")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_ruined_part_is_no_match(seed):
    model, x = graph_for(random.Random(seed))
    options = {"workaround": False, "max_builds": 12}
    sound = tb.bisect(model, x, target=tb.Custom(targets.fp16, "fp16"), workaround=False)
    assert sound.verdict in (
        ("rounding", "match") if "offset" in str(model.graph.node) else ("match",)
    ), sound
    report = tb.bisect(model, x, target=ruining(model, seed), **options)
    assert report.verdict in ("wrong", "rounding"), report
