"""ONNX's own reference evaluator: slow, but always installed and independent of ONNX Runtime."""

import numpy as np
import onnx

from trt_bisect.backends.base import Backend, Capabilities, EnterPhase, Job
from trt_bisect.tensors import Tensors


class Evaluator(Backend):
    def _start(self) -> Capabilities:
        return Capabilities(f"the reference evaluator of ONNX {onnx.__version__}")

    def _run(self, job: Job, enter: EnterPhase) -> list[Tensors]:
        from onnx.reference import ReferenceEvaluator

        enter("build")
        evaluator = ReferenceEvaluator(onnx.ModelProto.FromString(job.model))
        enter("run")
        with np.errstate(all="ignore"):
            results = [evaluator.run(None, sample) for sample in job.samples]
        return [
            {
                name: np.asarray(value)
                for name, value in zip(evaluator.output_names, values, strict=True)
                if not isinstance(value, list)
            }
            for values in results
        ]
