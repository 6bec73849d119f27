"""Where builds run, and how many at once."""

import math
from dataclasses import dataclass
from numbers import Integral

from trt_bisect import machine
from trt_bisect.backends.base import Capabilities
from trt_bisect.errors import BisectError
from trt_bisect.trials.executor import Executor

_BEHIND_AN_EXECUTOR = 4
# Such builds are so short that more workers would cost more to start and end than they save.
FEW_NODES, _FOR_FEW_NODES = 32, 8
# What one worker may take: its libraries and context, and several copies of the weights.
_BASE_BYTES, _HOST_COPIES, _DEVICE_COPIES = 2**30, 6, 3
# The reference maps its weights from a file, and widens one at a time.
_COPIES_IN_REFERENCE = 2


@dataclass(frozen=True)
class Workers:
    count: int | None = None
    executor: Executor | None = None
    host_copies: int = _HOST_COPIES

    def __post_init__(self) -> None:
        count = self.count
        if count is not None and not (isinstance(count, Integral) and int(count) > 0):
            raise BisectError(f"workers is {count!r}. Give a positive whole number, or None.")
        if self.executor is not None and not callable(getattr(self.executor, "submit", None)):
            raise BisectError(
                f"The executor is a {type(self.executor).__name__}, which has no `submit`. "
                "Give a Dask client or a concurrent.futures executor."
            )

    def for_reference(self) -> "Workers":
        """Give the reference's workers: on this machine, and one only if the target has one."""
        return Workers(1 if self.count == 1 else None, host_copies=_COPIES_IN_REFERENCE)

    def choose(self, backend: Capabilities, weight_bytes: int, nodes: float = math.inf) -> int:
        if self.count:
            return self.count
        if self.executor is not None:
            return _BEHIND_AN_EXECUTOR
        memory = min(machine.memory(), backend.memory_bytes or machine.memory())
        limits = [
            backend.most_workers,
            memory // 2 // (_BASE_BYTES + self.host_copies * weight_bytes),
        ]
        if nodes <= FEW_NODES:
            limits.append(_FOR_FEW_NODES)
        if backend.free_device_bytes is not None:
            limits.append(
                backend.free_device_bytes // (_BASE_BYTES + _DEVICE_COPIES * weight_bytes)
            )
        return max(1, min(limits))
