"""TensorRT's own INT8 calibrator, which reads a cache or is fed samples."""

from typing import Any, Dict, Iterable, List, Optional

import numpy as np

from trt_bisect.portable.cuda import Stream
from trt_bisect.portable.releases import name_of

_CLASSES = {
    "EntropyCalibration2": "IInt8EntropyCalibrator2",
    "EntropyCalibration": "IInt8EntropyCalibrator",
    "MinMaxCalibration": "IInt8MinMaxCalibrator",
}


def reading(trt: Any, header: str, cache: bytes) -> Any:
    """TensorRT takes a cache only from the kind of calibrator that wrote it."""
    return _calibrator(getattr(trt, _CLASSES[header.rpartition("-")[2]]), cache, ())


def feeding(trt: Any, network: Any, samples: Iterable[Dict[str, Any]]) -> Any:
    """After the build, its `written` has the cache."""
    inputs = map(network.get_input, range(network.num_inputs))
    kinds = {x.name: name_of(x.dtype) for x in inputs}
    dtypes = {name: {"HALF": "f2", "FLOAT": "f4"}.get(kind, kind) for name, kind in kinds.items()}
    typed = (
        {n: np.asarray(x[n], kind.lower(), "C") for n, kind in dtypes.items()} for x in samples
    )
    return _calibrator(trt.IInt8EntropyCalibrator2, None, typed)


def _calibrator(base: Any, cache: Optional[bytes], samples: Iterable[Dict[str, Any]]) -> Any:
    def uploaded() -> Any:
        for sample in samples:
            with Stream() as stream:
                yield {name: stream.upload(array) for name, array in sample.items()}

    batches = uploaded()

    class Calibrator(base):  # type: ignore[misc]
        written = b""

        def get_batch_size(self) -> int:
            return 1  # The batch is a dimension of the network.

        def get_batch(self, names: List[str]) -> Optional[List[int]]:
            addresses = next(batches, None)
            return addresses and [addresses[name] for name in names]

        def read_calibration_cache(self) -> Optional[bytes]:
            return cache

        def write_calibration_cache(self, data: memoryview) -> None:
            self.written = bytes(data)

    return Calibrator()
