"""What a graph's digest depends on."""

import numpy as np

from tests.command.gating import NAMINGS, renamed
from tests.models import normal, parse
from trt_bisect.graph.digest import digest


def model(op="Softmax<axis=0>", operands="a, x", scale=2, seed=0, dims="n, 8"):
    nodes = f"a = MatMul(x, w) b = Sub({operands}) c = Mul(b, s) y = {op}(c)"
    graph = f"(float[{dims}] x) => (float[{dims}] y) {{ {nodes} }}"
    return parse(graph, w=normal(8, 8, seed=seed), s=np.float32(scale))


def test_names_and_trained_weights_do_not_count():
    same = [model(), model(seed=1), model(dims="batch, 8")]
    same += (renamed(model(), *each) for each in NAMINGS.values())
    assert len({digest(each, []) for each in same}) == 1


def test_all_that_a_builder_sees_counts():
    changes = [{}, {"op": "Softmax<axis=1>"}, {"op": "Neg"}, {"operands": "x, a"}, {"scale": 3}]
    digests = {digest(model(**each), []) for each in (*changes, {"dims": "2, 8"})}
    digests.add(digest(model(), [{"x": ((1, 8),) * 3}]))
    assert len(digests) == 7
