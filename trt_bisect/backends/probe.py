"""Ask the driver for its GPUs, with no runtime installed."""

from dataclasses import dataclass

from trt_bisect.backends.base import Backend, Capabilities, EnterPhase, Job
from trt_bisect.errors import BisectError
from trt_bisect.portable import cuda


@dataclass(frozen=True)
class GpuProbe(Backend):
    def _start(self, worker: int) -> Capabilities:
        try:
            names = cuda.device_names()
        except cuda.NoGpu as reason:
            raise BisectError(
                f"No values can be checked on TensorRT here, because {reason}. "
                "Use a machine with an NVIDIA GPU and driver, or start the container with --gpus."
            ) from None
        versions = (f"{part} {version}" for part, version in cuda.versions().items())
        return Capabilities("; ".join([", ".join(names), *versions]))

    def _build(self, job: Job, enter: EnterPhase) -> None:
        return None
