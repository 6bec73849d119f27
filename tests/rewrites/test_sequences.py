import numpy as np

from tests.models import normal, parse
from tests.rewrites.draws import pick
from tests.rewrites.harness import InModel, checks
from trt_bisect.rewrites.ops import sequences


@checks(sequences.without_sequence)
def test_sequences_of_known_tensors(rng):
    axis, keeps, is_new = pick(rng, 0, 1, -1), pick(rng, 0, 1), pick(rng, 0, 1)
    maker, joined = pick(
        rng,
        (f"s = SplitToSequence<axis={axis}, keepdims={keeps}>(x)", pick(rng, 0, 1, -1)),
        ("s = SplitToSequence<axis=1>(x, two)", 1),
        ("s = SplitToSequence<axis=1>(x, sizes)", 1),
        ("z = Neg(x) s = SequenceConstruct(x, z)", axis),
        ("z = Neg(x) e = SequenceEmpty() f = SequenceInsert(e, x) s = SequenceInsert(f, z, at)", 0),
    )
    is_new = is_new and "(x, two)" not in maker and "sizes" not in maker
    result, reader = pick(
        rng,
        *[("float[]", f"ConcatFromSequence<axis={joined}, new_axis={int(is_new)}>(s)")] * 2,
        ("float[]", "SequenceAt(s, at)"),
        ("int64", "SequenceLength(s)"),
    )
    constants = {"two": np.int64(2), "sizes": [1, 4], "at": np.int64(pick(rng, 0, -1))}
    model = parse(f"(float[n, 5, 3] x) => ({result} y) {{ {maker} y = {reader} }}", **constants)
    return InModel(model, "Y", [{"x": normal(n, 5, 3)} for n in (1, 4)])
