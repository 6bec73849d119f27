"""Imported by the process that the tests' workers are forked from, to do their slow start once."""

import gc

import numpy as np

from tests import targets
from trt_bisect.graph.trivial import TRIVIAL_SHAPE, trivial_model

# Each registers every op the first time that it runs. Neither starts a thread here.
for runtime in (targets.healthy, targets.strict_fp16):
    runtime(trivial_model(), {"probe_in": np.zeros(TRIVIAL_SHAPE, np.float32)}, None)
gc.freeze()  # Or each worker's collector would touch, and so copy, all that it inherits.
