import numpy as np
import pytest

from tests.rewrites.draws import Drawn, fed, floats, pick
from tests.rewrites.harness import checks, ops_of
from trt_bisect.rewrites.ops import einsum


@checks(einsum.einsum_by_mat_mul, einsum.einsum_by_sums)
def test_any_equation(rng):
    sizes = dict(zip("abcD", rng.integers(1, 4, 4).tolist(), strict=True))
    opset, dtype = pick(rng, 12, 14, 23), pick(rng, "f4", "f4", "f2", "i8")
    if opset > 12 and rng.random() < 0.15:
        sizes["a"] = 0
    batch, terms, operands = pick(rng, (), (), (2,), (3, 2)), [], []
    for _ in range(pick(rng, 1, 2, 2, 3, 4)):
        letters = "".join(rng.choice(list(sizes), rng.integers(1, 4)))
        shape, cut = [sizes[each] for each in letters], rng.integers(len(letters) + 1)
        shape[cut:cut] = [pick(rng, 1, size, size) for size in batch]
        terms.append(letters[:cut] + "..." * bool(batch) + letters[cut:])
        operands.append(fed(rng, (2 * floats(rng, shape, "f4")).astype(dtype)))
    used = sorted(set("".join(terms)) - {"."})
    output = "".join(rng.permutation(used)[: rng.integers(len(used) + 1)]) + "..." * bool(batch)
    equation = ", ".join(terms) + pick(rng, "", f" -> {output}", f"->{output}")
    return Drawn("Einsum", operands, {"equation": equation}, opset, by_evaluator=True, atol=1e-3)


@checks(einsum.einsum_by_mat_mul, einsum.einsum_by_sums)
def test_attention(rng):
    equation = pick(rng, "bhqd,bhkd->bhqk", "bqhd,hdk->bqk", "bhqd,qkd->bhqk", "bq,qd,dk->bk")
    sizes = dict(zip("bhqkd", rng.integers(1, 5, 5), strict=True))
    terms = equation.partition("->")[0].split(",")
    operands = [fed(rng, floats(rng, [sizes[each] for each in term], "f4")) for term in terms]
    return Drawn("Einsum", operands, {"equation": equation}, pick(rng, 12, 18))


@pytest.mark.parametrize(
    ("form", "equation", "step"),
    [
        (einsum.einsum_by_sums, "ab,bc", ("Mul", "float32")),
        (einsum.einsum_by_mat_mul, "ab,bc,cd", ("MatMul", "float32")),
        (einsum.einsum_by_mat_mul, "ab,bc->c", ("ReduceSum", "float32")),
        (einsum.einsum_by_mat_mul, "ab,bc", ("MatMul", "float16")),
    ],
)
def test_only_the_whole_sum_is_held_in_fp16(form, equation, step):
    operands = [np.ones((2, 2), "f2")] * (equation.count(",") + 1)
    assert step in ops_of(form, Drawn("Einsum", operands, {"equation": equation}))
