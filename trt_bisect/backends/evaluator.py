"""ONNX's own reference evaluator: slow, but always installed and independent of ONNX Runtime."""

import numpy as np
import onnx

from trt_bisect.backends.base import Backend, Capabilities, EnterPhase, Job, Run
from trt_bisect.portable.stopwatch import Stopwatch
from trt_bisect.tensors import Tensors


class Evaluator(Backend):
    def _start(self, worker: int) -> Capabilities:
        return Capabilities(
            f"the reference evaluator of ONNX {onnx.__version__}", survives_errors=True
        )

    def _build(self, job: Job, enter: EnterPhase) -> Run:
        from onnx.reference import ReferenceEvaluator

        enter("build")
        evaluator = ReferenceEvaluator(onnx.ModelProto.FromString(job.as_given()))

        def run(sample: Tensors, timed: Stopwatch) -> Tensors:
            with np.errstate(all="ignore"):
                values = timed(lambda: evaluator.run(None, sample))
            return {
                name: np.asarray(value)
                for name, value in zip(evaluator.output_names, values, strict=True)
                if not isinstance(value, list)
            }

        return run
