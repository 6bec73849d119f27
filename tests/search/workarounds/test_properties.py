"""On random graphs, whatever is offered must be right on inputs that the search never saw."""

import random

import numpy as np
import onnx
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import normal
from tests.search.locate.test_properties import SEEDS, float_nodes, graph_for, run
from tests.search.workarounds.deciding import (
    LENGTH,
    deciding_graph,
    fresh_samples,
    refusing,
    run_in_turn,
    sample,
)
from tests.search.workarounds.test_workaround import QUICK
from tests.targets import AtEach, Compiled
from trt_bisect.graph import walk

# The ops that a target may refuse in these tests. Most have another form.
REFUSED = (
    *("If", "ArgMax", "TopK", "Gather", "GatherElements", "Compress", "NonZero", "Slice", "Pad"),
    *("Softmax", "Softplus", "ReduceMean", "CumSum", "Tile"),
)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_bad_op_ends_in_a_model_that_works(seed):
    model, inputs, profile = graph_for(seed + 5000)
    bad = random.Random(seed).choice(float_nodes(model))

    def when(node, *_):
        return (node.op_type, node.attribute) == (bad.op_type, bad.attribute)

    target = AtEach(when, targets.refuse if seed % 2 else None)
    report = tb.bisect(model, inputs, profile=profile, target=Compiled(target), **QUICK)
    shape = inputs["x"].shape
    fresh = {"x": normal(4 if profile else shape[0], *shape[1:], seed=seed)}
    if found := report.workaround:
        onnx.checker.check_model(found.model, full_check=True)
        assert (found.profile, found.model.graph.input) == (profile, model.graph.input)
        assert found.model.graph.output[: len(model.graph.output)] == model.graph.output[:]
        actual = run(target, found.model, fresh, profile)
    else:
        assert report.fallback, report
        actual = report.fallback.run(fresh)
    for name, expected in run(targets.healthy, model, fresh, profile).items():
        np.testing.assert_allclose(actual[name], expected, 1e-3, 1e-4, err_msg=str(report))


def op_to_refuse(model, seed):
    """Mostly the first If, or an op in the first body, since forms go wrong most easily there."""
    rng, holders = random.Random(seed), [x for x in model.graph.node if any(walk.bodies(x))]
    if holders and holders[0].op_type == "If" and rng.random() < 0.5:
        return "If"
    nodes = holders[:1] if holders and rng.random() < 0.8 else model.graph.node
    return rng.choice(sorted({node.op_type for node in walk.nested_nodes(nodes)} & set(REFUSED)))


def test_what_is_offered_for_a_model_that_decides_is_right_however_it_decides():
    workarounds = 0
    for seed in (seeds := range(2 * len(SEEDS))):
        model = deciding_graph(seed)
        op, seen = op_to_refuse(model, seed), sample(normal(LENGTH, seed=seed), 1, True)
        report = tb.bisect(model, seen, target=refusing(op), workers=1, **QUICK)
        assert report.workaround or report.fallback, f"seed {seed}: {report}"
        workarounds += report.workaround is not None
        parts = [report.workaround] if report.workaround else report.fallback.parts
        for fresh in fresh_samples(seed):
            actual = run_in_turn([each.model for each in parts], fresh)
            expected, where = run_in_turn([model], fresh), f"seed {seed}, {fresh}: {report}"
            assert actual["best"] == expected["best"], where
            # The scores are a millionth of the boxes, and each is held to its own scale.
            for part, atol in ((slice(-LENGTH), 0.1), (slice(-LENGTH, None), 1e-7)):
                pair = actual["y"][part], expected["y"][part]
                np.testing.assert_allclose(*pair, 1e-3, atol, err_msg=where, strict=True)
    assert workarounds >= len(seeds) / 2
