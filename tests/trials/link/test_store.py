import io
import random

import pytest

from tests.models import normal, parse
from trt_bisect.portable import supervisor, wire
from trt_bisect.trials.link.store import Store, cut_at_weights


@pytest.mark.parametrize("seed", range(20))
def test_what_is_recalled_is_what_was_meant_and_the_file_stays_within_its_size(seed):
    draw = random.Random(seed)
    size = draw.choice([0, 5_000, 40_000, 700_000])
    store, file = Store(size), io.BytesIO()
    known = [draw.randbytes(draw.choice([10, 1_500, 9_000, 300_000])) for _ in range(12)]
    for _ in range(60):
        buffers = draw.choices(known, k=3)
        frames = store.frames(1, buffers)
        arrived = [supervisor._through(file, x.kind, x.number, bytes(x.data)) for x in frames]
        assert b"".join(arrived) == b"".join(buffers)
    assert len(file.getvalue()) <= size


def test_a_weight_is_one_piece_wherever_it_lies():
    weights = {"v": normal(40, 40), "w": normal(40, 40, seed=1)}
    model = parse(
        "(float[40, 40] x) => (float[40, 40] y) { a = Add(x, v) y = Mul(a, w) }", **weights
    )
    pieces = cut_at_weights(data := model.SerializeToString())
    assert b"".join(pieces) == data and isinstance(pieces, wire.Pieces)
    assert {x.tobytes() for x in weights.values()} <= set(map(bytes, pieces))
