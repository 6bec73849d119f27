"""On random graphs, whatever is offered must be right on inputs that the search never saw."""

import random

import numpy as np
import onnx
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import normal
from tests.search.locate.test_properties import SEEDS, float_nodes, graph_for, run
from tests.search.workarounds.test_workaround import QUICK
from tests.targets import AtEach, Compiled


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
