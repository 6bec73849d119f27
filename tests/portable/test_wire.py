import io
import json
import pickle
import struct

import numpy as np
import pytest

from tests.models import normal
from trt_bisect.portable import wire


def read(data):
    stream = io.BytesIO(data)
    return wire.decode(lambda size: wire.exactly(stream, size))


def test_plain_data_arrives_as_it_was():
    plain = {"dict": ("é\n", None, [1.5, True, float("inf")], b"\0"), "array": ()}
    assert read(b"".join(wire.encode(plain))) == plain
    assert read(b"".join(wire.encode([np.int64(3), wire.Pieces([b"a", b"b"])]))) == [3, b"ab"]


@pytest.mark.parametrize(
    "array",
    [normal(3, 4).T, normal(0, 2), np.array(7), np.array([True]), normal(5, dtype="f2")[::2]],
)
def test_arrays_arrive_as_they_were(array):
    np.testing.assert_array_equal(read(b"".join(wire.encode(array))), array, strict=True)


@pytest.mark.parametrize(
    "text", [pickle.dumps(print), json.dumps({"array": ["O", [1], 8]}).encode()]
)
def test_no_object_is_made_of_what_comes_back(text):
    with pytest.raises(ValueError):
        read(struct.pack("<I", len(text)) + text + bytes(8))


def test_a_byte_from_elsewhere_is_noticed_wherever_it_falls():
    wire.write_frame(stream := io.BytesIO(), frame := wire.Frame(wire.DATA, 2, -9, b"values"))
    whole = stream.getvalue()
    assert wire.read_frame(io.BytesIO(whole)) == frame
    for at in range(len(whole)):
        with pytest.raises(EOFError):
            wire.read_frame(io.BytesIO(whole[:at] + b"!" + whole[at:]))
