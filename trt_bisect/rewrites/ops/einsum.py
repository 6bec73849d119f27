"""Einsum in other ops, two operands at a time."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.shapes import joined, lengths, positions, product, reshaped
from trt_bisect.rewrites.site import Site, Tensor, require
from trt_bisect.rewrites.terms import wide

# For the axes under an ellipsis, which line up from the right. They sort before the letters.
_UNNAMED = "0123456789"


class _Factor(NamedTuple):
    tensor: Tensor
    labels: str


# Joins two factors, and keeps at least the given labels.
_Join: TypeAlias = Callable[[Site, _Factor, _Factor, str], _Factor]


@rewrite("Einsum", words="write {} as Transposes and MatMuls")
def einsum_by_mat_mul(site: Site) -> Tensor:
    result = _evaluated(site, _contracted)
    require(any(node.op == "MatMul" for node in site.graph.nodes))
    return result


@rewrite(
    "Einsum", words="write {} as Transposes, Muls that broadcast, and ReduceSums, in FP32 at least"
)
def einsum_by_sums(site: Site) -> Tensor:
    return _evaluated(site, _multiplied)


def _evaluated(site: Site, join: _Join) -> Tensor:
    factors, output = _parsed(site)
    # A product or a partial sum may overflow a narrow type where the whole sum does not.
    if join is not _contracted or not _is_one_mat_mul(factors, output):
        factors = [_Factor(wide(site, x).tensor, labels) for x, labels in factors]
    result, *others = (_diagonal(site, each) for each in factors)
    while others:
        other = others.pop(0)
        kept = output + "".join(each.labels for each in others)
        a, b = (
            _summed(site, result, kept + other.labels),
            _summed(site, other, kept + result.labels),
        )
        result = join(site, a, b, kept)
    y = _arranged(site, _summed(site, result, output), output)
    return site.cast(y, site.dtype(site.input(0)))


def _is_one_mat_mul(factors: list[_Factor], output: str) -> bool:
    return len(factors) == 2 and set(factors[0].labels) ^ set(factors[1].labels) <= set(output)


def _parsed(site: Site) -> tuple[list[_Factor], str]:
    left, arrow, output = site.setting("equation").replace(" ", "").partition("->")
    require(left.count(",") + 1 == len(site.inputs))
    factors, unnamed = [], ""
    for x, labels in zip(site.inputs, left.split(","), strict=True):
        hidden = _UNNAMED[len(_UNNAMED) - site.rank(x) + len(labels.replace("...", "")) :]
        factors.append(_Factor(x, labels.replace("...", hidden)))
        require(len(factors[-1].labels) == site.rank(x))
        unnamed = max(unnamed, hidden, key=len)
    if not arrow:
        output = "..." + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    return factors, output.replace("...", unnamed)


def _diagonal(site: Site, factor: _Factor) -> _Factor:
    """The factor with no label twice."""
    x, labels = factor
    twice = next((each for each in labels if labels.count(each) > 1), None)
    if twice is None:
        return factor
    pair = [labels.index(twice), labels.rindex(twice)]
    others = [axis for axis in range(len(labels)) if axis not in pair]
    x = site.Transpose(x, perm=others + pair)
    *sizes, _, size = lengths(site, x)
    x = reshaped(site, x, joined(site, *sizes, product(site, [size, size])))
    x = site.Gather(x, site.Mul(positions(site, size), site.Add(size, 1)), axis=len(others))
    return _diagonal(site, _Factor(x, "".join(labels[axis] for axis in others) + twice))


def _summed(site: Site, factor: _Factor, kept: str) -> _Factor:
    axes = [axis for axis, label in enumerate(factor.labels) if label not in kept]
    if not axes:
        return factor
    return _Factor(
        site.ReduceSum(factor.tensor, axes=axes, keepdims=0), _among(factor.labels, kept)
    )


def _arranged(site: Site, factor: _Factor, labels: str) -> Tensor:
    """With its axes in this order, and one of size 1 for each label that it lacks."""
    order = [factor.labels.index(each) for each in _among(labels, factor.labels)]
    x = factor.tensor if order == sorted(order) else site.Transpose(factor.tensor, perm=order)
    lacking = [axis for axis, label in enumerate(labels) if label not in factor.labels]
    return site.Unsqueeze(x, axes=lacking) if lacking else x


def _multiplied(site: Site, a: _Factor, b: _Factor, kept: str) -> _Factor:
    labels = "".join(dict.fromkeys(a.labels + b.labels))
    return _Factor(site.Mul(_arranged(site, a, labels), _arranged(site, b, labels)), labels)


def _contracted(site: Site, a: _Factor, b: _Factor, kept: str) -> _Factor:
    shared = _among(a.labels, b.labels)
    batch, inner = _among(shared, kept), _without(shared, kept)
    rows, columns = _without(a.labels, shared), _without(b.labels, shared)
    # MatMul does not broadcast its inner axis, and TensorRT's takes no integers.
    ones = [[site.shape(x)[labels.index(each)] == 1 for each in inner] for x, labels in (a, b)]
    may_broadcast = ones[0] != ones[1] or _among(inner, _UNNAMED)
    if not inner or may_broadcast or site.dtype(a.tensor).kind in "iu":
        return _multiplied(site, a, b, kept)

    def sizes(factor: _Factor, labels: str) -> list[Tensor]:
        return [site.length(factor.tensor, factor.labels.index(each)) for each in labels]

    def matrices(factor: _Factor, *groups: str) -> Tensor:
        x = _arranged(site, factor, batch + "".join(groups))
        if all(len(each) == 1 for each in groups):
            return x
        merged = (product(site, sizes(factor, each)) for each in groups)
        return reshaped(site, x, joined(site, *sizes(factor, batch), *merged))

    result = site.MatMul(matrices(a, rows, inner), matrices(b, inner, columns))
    if len(rows) != 1 or len(columns) != 1:
        shape = [*lengths(site, result)[:-2], *sizes(a, rows), *sizes(b, columns)]
        result = reshaped(site, result, joined(site, *shape))
    return _Factor(result, batch + rows + columns)


def _among(labels: str, others: str) -> str:
    return "".join(each for each in labels if each in others)


def _without(labels: str, others: str) -> str:
    return "".join(each for each in labels if each not in others)
