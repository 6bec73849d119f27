"""Identities of ONNX ops. Each replaces one node with others that compute the same."""

from trt_bisect.rewrites.facts import Known
from trt_bisect.rewrites.inside import inside, types_within
from trt_bisect.rewrites.library import BARRIERS, GUARD, INLINING, REWRITES
from trt_bisect.rewrites.rewrite import Rewrite, assumptions, rewritten
