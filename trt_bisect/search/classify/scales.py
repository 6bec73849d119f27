"""Find the tensors whose INT8 scale does not fit their real values."""

import numpy as np

from trt_bisect.judge import ModelValues, int8
from trt_bisect.judge.difference import relative_gap
from trt_bisect.search.remedy import PoorScale, ScaleCheck
from trt_bisect.tensors import is_float

# Entropy calibration clips a few outliers on purpose, which costs less than this.
_LARGE_LOSS = 0.15


def check_scales(values: ModelValues, scales: int8.Scales) -> ScaleCheck:
    """Find the INT8 scales that are poor or lacking.

    They are held to the reference's values, for the sample that the search is about.
    """
    graph = values.graph
    inner, data_free = int8.fused(graph), graph.data_free(shapes=True)
    names = (n for n in (*graph.inputs, *graph.producer) if n not in data_free)
    used, poor, lacking = {*graph.consumers, *graph.outputs}, [], []
    for name in (n for n in names if n in values and n in used and n not in inner):
        if not is_float((value := values[name]).dtype):
            continue
        if name not in scales:
            lacking.append(name)
            continue
        value = value[np.isfinite(value)]
        limit, largest = int8.LEVELS * scales[name], float(np.abs(value).max(initial=0))
        kept = np.clip(np.rint(value / scales[name]) * scales[name], -limit, limit)
        if (loss := relative_gap(value, kept)) > _LARGE_LOSS:
            poor.append(PoorScale(name, limit, largest, loss))
    return ScaleCheck(sorted(poor, key=lambda each: -each.loss), lacking)
