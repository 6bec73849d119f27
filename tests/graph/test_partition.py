import itertools
import os

import numpy as np
import pytest

from tests.models import parse
from trt_bisect.graph import Graph, cut
from trt_bisect.graph.partition import partition


def random_graph(rng, count):
    names, lines = ["x"], []
    for number in range(count):
        first, second = rng.choice(names, 2)
        lines.append(f"t{number} = Add({first}, {second})")
        names.append(f"t{number}")
    outputs = ", ".join(f"float[2] {name}" for name in names[-3:])
    return Graph(parse(f"(float[2] x) => ({outputs}) {{ {' '.join(lines)} }}"))


def fewest_parts(graph, nodes, moved):
    """By trying every way to give the nodes to so many parts."""
    for count, first in itertools.product(range(1, len(nodes) + 1), (0, 1)):
        choices = [[n for n in range(count) if (n + first) % 2 == (i in moved)] for i in nodes]
        for each in itertools.product(*choices):
            part = dict(zip(nodes, each, strict=True))
            if all(part[parent] <= part[i] for i in nodes for parent in graph.parents(i)):
                return count
    raise AssertionError


@pytest.mark.parametrize("seed", range(10 * int(os.environ.get("TRT_BISECT_SEEDS", "3"))))
def test_the_parts_are_the_fewest_that_can_run_in_turn(seed):
    rng = np.random.default_rng(seed)
    graph, moved = random_graph(rng, 8), set(np.flatnonzero(rng.random(8) < 0.35).tolist())
    parts, at_hand = partition(graph, moved), {"x"}
    for part in parts:
        assert at_hand.issuperset(cut.entering(graph, part.nodes))
        assert all((index not in moved) == part.is_on_target for index in part.nodes)
        at_hand.update(part.outputs)
    in_use = sorted(graph.ancestors(graph.producers(graph.outputs)))
    assert at_hand.issuperset(graph.outputs)
    assert sorted(index for part in parts for index in part.nodes) == in_use
    assert len(parts) == fewest_parts(graph, in_use, moved)


def test_shape_arithmetic_is_repeated_and_not_passed_on():
    graph = """(float[n, 4] x) => (float[n, 4] y) {
        s = Shape(x) a = Reshape(x, s) b = Sin(a) y = Reshape(b, s) }"""
    parts = partition(Graph(parse(graph)), {2})
    assert [(x.nodes, x.outputs) for x in parts] == [([0, 1], ["a"]), ([2], ["b"]), ([0, 3], ["y"])]
