"""Say whether two sets of tensors differ by more than rounding, and why."""

from trt_bisect.judge.causes import overflow, undefined
from trt_bisect.judge.causes.explain import explain
from trt_bisect.judge.difference import Difference, gap
from trt_bisect.judge.error_bound.bound import ErrorBound
from trt_bisect.judge.error_bound.own_error import OwnErrors
from trt_bisect.judge.evidence import Agreement, Doubt, Effect, Evidence, Flaw, Obstacle
from trt_bisect.judge.reference import Reference, ReferenceFailed
from trt_bisect.judge.second_opinion import SecondOpinion
from trt_bisect.judge.tolerance import Tolerance
from trt_bisect.judge.user_errors.calls import Calls
from trt_bisect.judge.user_errors.hints import Hints
from trt_bisect.judge.values import Cause, ModelValues
