"""Seeded graphs whose data decides something: index ops, guards, and Loops whose state grows.

Each block turns one float vector into another. A Loop declares the size that its state starts with.
"""

import random

import numpy as np

from tests import targets
from tests.models import normal, parse
from trt_bisect.graph import walk

LENGTH = 6
WEIGHTS = {
    "limit": np.float32(0.25),
    "large": np.float32(1000),
    "small": np.float32(0.001),
    "unit": np.ones(1, "f4"),
    "table": normal(LENGTH, seed=7),
    "zero": np.int64(0),
    "front": [0],
    "one": [1],
    "two": [2],
    "yes": True,
}
# Each takes a vector of any length but 0. Their rewrites use that length where it is known.
STEPS = [
    "{y} = Softmax <axis = 0> ({x})",
    "{y}m = ReduceMean({x}) {y} = Sub({x}, {y}m)",
    "{y} = CumSum({x}, zero)",
    "{y} = Tile({x}, two)",
    "{y}s = Slice({x}, one, two) {y} = Concat <axis = 0> ({x}, {y}s, unit)",
    "{y}i = ArgMax({x}) {y}g = Gather({x}, {y}i) {y} = Sub({x}, {y}g)",
    "{y}v, {y}i = TopK({x}, one) {y}g = GatherElements({x}, {y}i) {y} = Add({x}, {y}g)",
    "{y}p = Concat <axis = 0> (one, one) {y} = Pad({x}, {y}p)",
    "{y} = Softplus({x})",
]
SELECTIONS = [
    "{y}k = Greater({x}, limit) {y} = Compress <axis = 0> ({x}, {y}k)",
    """{y}k = Greater({x}, limit) {y}n = NonZero({y}k) {y}i = Squeeze({y}n, front)
       {y} = Gather({x}, {y}i)""",
]
# Each gives one number, and all but the last two fail on an empty vector.
SUMMARIES = [
    "{y}i = ArgMax({x}) {y} = Cast <to = 1> ({y}i)",
    "{y}, {y}i = TopK({x}, one)",
    "{y} = Gather({x}, front)",
    "{y} = ReduceMean({x})",
    "{y} = ReduceSum({x})",
]


def deciding_graph(seed):
    """A model with the inputs `x`, `n` and `flag`. Its output mixes large and small values."""
    rng, lines, x = random.Random(seed), [], "x"
    kinds = (_loop, _guard, _selection, _loop, _branches, _guard, _scan)
    for number, block in enumerate([kinds[seed % len(kinds)], _step, rng.choice(kinds)]):
        lines.append(block(rng, x, x := f"t{number}"))
    graph = f"""(float[{LENGTH}] x, int64 n, bool flag) => (float[?] y, int64[1] best) {{
        {" ".join(lines)} boxes = Mul({x}, large) scores = Mul(x, small) best = ArgMax(scores)
        y = Concat <axis = 0> (boxes, scores) }}"""
    return parse(graph, **{name: x for name, x in WEIGHTS.items() if name in graph})


def refusing(*ops):
    """A target that refuses these ops, in bodies too."""

    def target(model, inputs, profile):
        if any(node.op_type in ops for node in walk.every_node(model)):
            targets.refuse()
        return targets.healthy(model, inputs, profile)

    return targets.Compiled(target)


def run_in_turn(models, inputs):
    values = dict(inputs)
    for model in models:
        feeds = {value.name: values[value.name] for value in model.graph.input}
        values |= targets.healthy(model, feeds, {n: (x.shape,) * 3 for n, x in feeds.items()})
    return values


def sample(x, n, flag):
    return {"x": x, "n": np.array(n), "flag": np.array(flag)}


def fresh_samples(seed):
    """They select nothing, all and some, with other trip counts and either branch."""
    x = normal(LENGTH, seed=seed + 1)
    vectors = (x, -1 - np.abs(x), 1 + np.abs(x), -3 * x)
    return [
        sample(each, n, flag) for each in vectors for n, flag in ((0, True), (3, False), (2, True))
    ]


def _step(rng, x, y):
    return rng.choice(STEPS).format(x=x, y=y)


def _selection(rng, x, y):
    chosen = rng.choice(SELECTIONS).format(x=x, y=f"{y}c")
    return f"{chosen} {y}m = ReduceMean({y}c) {y} = Concat <axis = 0> ({y}c, {y}m)"


def _if(flag, y, first, second, size):
    """Both branches use the same names."""
    return f"""{y} = If({flag}) <then_branch = a () => (float[{size}] {y}r) {{ {first} }},
        else_branch = b () => (float[{size}] {y}r) {{ {second} }}>"""


def _guard(rng, x, y):
    chosen = rng.choice(SELECTIONS).format(x=x, y=f"{y}c")
    summary = rng.choice(SUMMARIES).format(x=f"{y}c", y=f"{y}ur")
    guarded = _if(f"{y}any", f"{y}u", summary, f"{y}ur = Neg(unit)", 1)
    return f"""{chosen} {y}size = Size({y}c) {y}any = Greater({y}size, zero) {guarded}
        {y} = Add({x}, {y}u)"""


def _branches(rng, x, y):
    return _if("flag", y, _step(rng, x, f"{y}r"), _step(rng, x, f"{y}r"), "?")


def _loop(rng, x, y):
    step = rng.choice([each for each in STEPS if "Tile" not in each]).format(x=f"{y}a", y=f"{y}b")
    grown = rng.choice((f"Concat <axis = 0> ({y}b, unit)", f"Sin({y}b)"))
    traced = LENGTH if x == "x" else "?"
    return f"""{y} = Loop(n, yes, {x}) <body = turn (int64 {y}i, bool {y}go, float[{traced}] {y}a)
        => (bool {y}on, float[?] {y}z) {{ {y}on = Identity({y}go) {step} {y}z = {grown} }}>"""


def _scan(rng, x, y):
    step = _step(rng, f"{y}a", f"{y}b")
    return f"""{y}last, {y} = Scan(table, {x}) <num_scan_inputs = 1, body = turn
        (float[{LENGTH}] {y}s, float {y}e) => (float[{LENGTH}] {y}a, float {y}o) {{
            {y}a = Add({y}s, {y}e) {step} {y}o = ReduceMax <keepdims = 0> ({y}b) }}>"""
