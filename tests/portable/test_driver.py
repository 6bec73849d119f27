import numpy as np
import pytest

from trt_bisect.portable import cuda, driver


@pytest.mark.gpu
def test_the_driver_works_without_its_bindings(monkeypatch):
    names = cuda.device_names()
    for module in (cuda, driver):
        monkeypatch.setattr(module, "driver_bindings", lambda: None)
    assert cuda.select_device(0) == names[0] and cuda.compute_major() >= 5
    array = np.arange(12.0)
    with cuda.Stream() as stream:
        back = stream.download(stream.upload(array), array.shape, array.dtype)
        assert back.tolist() == stream.share(array).tolist() == array.tolist()
