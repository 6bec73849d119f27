"""Give a number where an op would give NaN. Every other result stays as it is."""

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.site import Site, Tensor, require
from trt_bisect.rewrites.terms import Term, has_floats


@rewrite("Div", words="let {} give 0 for 0/0, which rounding can bring about there")
def zero_for_zeros(site: Site) -> Tensor:
    top, bottom = (Term(site, x) for x in site.inputs)
    require(has_floats(site, top.tensor))
    return (top / (top.Abs() + bottom.Abs()).Equal(0).Where(1, bottom)).tensor
