import ml_dtypes
import numpy as np
import pytest

from tests import targets
from tests.models import parse
from trt_bisect.graph import types
from trt_bisect.judge.emulation import emulated


@pytest.mark.parametrize(("form", "dtype"), [("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_it_rounds_as_the_type_does(form, dtype):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(20000) * 2.0 ** rng.integers(-30, 20, 20000)
    edges = [0, 65504, 65519.9, 65520, -1e9, np.inf, -np.inf, np.nan, 2.0**-24, 2049, 2051, 257]
    x = np.concatenate([x, edges]).astype(np.float32)
    model = parse(f"(float[{x.size}] x) => (float[{x.size}] y) {{ y = Identity(x) }}")
    known = types.infer(model, {})
    with np.errstate(over="ignore"):
        expected = x.astype(dtype).astype(np.float32)
    actual = targets.healthy(emulated(model, known, form, ()), {"x": x}, None)["y"]
    np.testing.assert_array_equal(actual, expected)
    spared = targets.healthy(emulated(model, known, form, ["Y"]), {"x": x}, None)["y"]
    np.testing.assert_array_equal(spared, x)
