import io

import numpy as np
import pytest

from tests.models import normal
from trt_bisect.tensors import BFLOAT16
from trt_bisect.trials import messages


def sent(*contents):
    pipe = io.BytesIO()
    for content in contents:
        messages.send(pipe, content)
    return pipe.getvalue()


def test_arrays_of_any_size_and_layout_arrive_whole_and_writable():
    large = normal(300, 200)
    arrays = [large, large.T, large[::2], large.astype(BFLOAT16), normal(2), normal(0, 3)]
    pipe = io.BytesIO(sent(arrays, "next"))
    for ours, theirs in zip(arrays, messages.receive(pipe), strict=True):
        np.testing.assert_array_equal(theirs, ours, strict=True)
        assert theirs.flags.writeable
    assert messages.receive(pipe) == "next"


def test_a_sender_that_dies_in_an_array_leaves_no_half_result():
    with pytest.raises(EOFError):
        messages.receive(io.BytesIO(sent(normal(300, 200))[:-1]))
