"""TensorRT's own INT8 calibrator, which reads a cache or is fed samples."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from trt_bisect.backends.cuda import Stream
from trt_bisect.tensors import Array, Tensors

_CLASSES = {
    "EntropyCalibration2": "IInt8EntropyCalibrator2",
    "EntropyCalibration": "IInt8EntropyCalibrator",
    "MinMaxCalibration": "IInt8MinMaxCalibrator",
}


def reading(trt: Any, header: str, cache: bytes) -> Any:
    """TensorRT takes a cache only from the kind of calibrator that wrote it."""
    return _calibrator(getattr(trt, _CLASSES[header.rpartition("-")[2]]), cache, ())


def feeding(trt: Any, network: Any, samples: Iterable[Tensors]) -> Any:
    """After the build, its `written` has the cache."""
    inputs = map(network.get_input, range(network.num_inputs))
    dtypes = {x.name: {"HALF": "f2", "FLOAT": "f4"}.get(x.dtype.name, x.dtype.name) for x in inputs}
    typed = (
        {n: np.asarray(x[n], kind.lower(), "C") for n, kind in dtypes.items()} for x in samples
    )
    return _calibrator(trt.IInt8EntropyCalibrator2, None, typed)


def _calibrator(base: Any, cache: bytes | None, samples: Iterable[dict[str, Array]]) -> Any:
    def uploaded() -> Any:
        for sample in samples:
            with Stream() as stream:
                yield {name: stream.upload(array) for name, array in sample.items()}

    batches = uploaded()

    class Calibrator(base):  # type: ignore[misc]
        written = b""

        def get_batch_size(self) -> int:
            return 1  # The batch is a dimension of the network.

        def get_batch(self, names: list[str]) -> list[int] | None:
            addresses = next(batches, None)
            return addresses and [addresses[name] for name in names]

        def read_calibration_cache(self) -> bytes | None:
            return cache

        def write_calibration_cache(self, data: memoryview) -> None:
            self.written = bytes(data)

    return Calibrator()
