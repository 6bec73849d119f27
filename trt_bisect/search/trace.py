"""Take a test case that has gone wrong to a confirmed and classified fault."""

from trt_bisect.search.classify import classify
from trt_bisect.search.confirm import CutAgain, confirm
from trt_bisect.search.cut import Reducer, reduce_by_cuts


def trace(reducer: Reducer) -> None:
    """Cut the test case down, and confirm what is left."""
    reduce_by_cuts(reducer)
    establish(reducer)


def establish(reducer: Reducer) -> None:
    """Confirm and classify the test case. It is cut again whenever that shows that it can be."""
    start = reducer.nodes
    while isinstance(found := confirm(reducer.best, is_cut=reducer.nodes != start), CutAgain):
        reducer.keep(found.fault)
        reduce_by_cuts(reducer)
    reducer.keep(classify(found))
