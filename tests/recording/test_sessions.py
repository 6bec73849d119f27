import mmap
import threading

import numpy as np
import onnx
import onnxruntime
import pytest

import trt_bisect as tb
from tests.models import ONLY_LOCATE, chain, normal, parse
from tests.targets import corrupt, find, healthy
from trt_bisect.recording import keeper

NATIVE = onnxruntime.capi._pybind_state.InferenceSession
CLASSES = onnxruntime.InferenceSession, onnxruntime.IOBinding, NATIVE


def session_of(model):
    return onnxruntime.InferenceSession(model.SerializeToString())


def decoder():
    return parse(
        """(float[1, seq, 4] x, float[1, past, 4] cache, float[1, total, 1] mask)
        => (float[1, 1, 4] y, float[1, total, 4] grown) {
            grown = Concat<axis=1>(cache, x)
            kept = Mul(grown, mask)
            bent = Tanh(kept)
            y = ReduceMean<axes=[1]>(bent)
        }"""
    )


def decode(session, prompt=3, steps=30):
    x, cache = normal(1, prompt, 4), np.zeros((1, 0, 4), "f")
    for _ in range(steps):
        mask = np.ones((1, cache.shape[1] + x.shape[1], 1), "f")
        x, cache = session.run(None, {"x": x, "cache": cache, "mask": mask})
    return x


def wrong_with_a_long_cache(model, inputs, profile):
    if find(model, "BENT") and max(x.shape[1] for x in inputs.values()) > 20:
        corrupt(model, "BENT")
    return healthy(model, inputs, profile)


def firsts(recorded):
    return [sample["x"].flat[0] for sample in recorded.inputs]


def test_a_pipeline_gets_verdicts_with_nothing_written_by_hand(tmp_path):
    onnx.save(chain(2), tmp_path / "encoder.onnx")
    early = onnxruntime.InferenceSession(tmp_path / "encoder.onnx")
    unused = session_of(chain(3))
    with tb.record() as recording:
        late = session_of(decoder())
        early.run(None, {"x": normal(2, 8)})
        result = decode(late)
    assert np.array_equal(result, decode(late)) and unused
    encoder, cached = recording
    assert (encoder.model, encoder.profile, encoder.calls) == (tmp_path / "encoder.onnx", None, 1)
    assert cached.profile["cache"][::2] == ((1, 0, 4), (1, 31, 4))
    # At each end, the mask is as long as the cache and the new tokens together.
    assert cached.profile["mask"][::2] == ((1, 1, 1), (1, 34, 1))
    for each in recording:
        report = tb.bisect(each.model, each.inputs, profile=each.profile, target=healthy)
        assert report.verdict == "match"
    report = tb.bisect(
        cached.model,
        cached.inputs,
        profile=cached.profile,
        target=wrong_with_a_long_cache,
        **ONLY_LOCATE,
    )
    assert report.culprit.name == "BENT"


def test_few_calls_are_kept_with_the_first_the_last_and_the_extremes():
    session, buffer = session_of(chain(1, "a, b")), np.zeros(2000, "f")
    odd = {1234: (1, 9), 2345: (90, 9), 3456: (5, 2), 4567: (5, 70)}
    with tb.record() as recording:
        for number in range(10_000):
            buffer[:] = number
            rows, columns = odd.get(number, (4 + (number % 3 == 0), 8))
            session.run(None, {"x": buffer[: rows * columns].reshape(rows, columns)})
        buffer[:] = -1
    kept = firsts(recording[0])
    assert kept == sorted(kept) and {0, 9999, *odd} < set(kept) and len(kept) <= 12
    assert recording[0].profile == {"x": ((1, 2), (4, 8), (90, 70))}
    recording[0].inputs[0]["x"][:] = 7
    assert firsts(recording[0]) == kept


@pytest.fixture
def _no_time_for_copies(monkeypatch):
    monkeypatch.setattr(keeper, "_SHARE_FOR_COPIES", 1e-9)
    monkeypatch.setattr(keeper, "_FREE_SECONDS", 0)


@pytest.mark.usefixtures("_no_time_for_copies")
@pytest.mark.parametrize("reuses", [False, True])
def test_an_array_that_was_only_held_is_never_kept_with_other_values(reuses):
    session, x = session_of(chain(1, "600000")), np.zeros(600_000, "f")
    with tb.record() as recording:
        for number in range(1, 30):
            x = x if reuses else np.empty_like(x)
            x[:] = number
            session.run(None, {"x": x})
            if reuses:
                x[:] = -1
    kept = firsts(recording[0])
    assert kept == sorted(kept) and kept[0] == 1 and len(kept) >= 7
    assert reuses or kept[-1] == 29


@pytest.mark.usefixtures("_no_time_for_copies")
def test_a_cache_that_gets_one_token_in_place_is_kept_as_it_was():
    session, cache = session_of(chain(1, "600, 64")), np.zeros((600, 64), "f")
    with tb.record() as recording:
        for number in range(1, 300):
            cache[0, 0] = number
            session.run(None, {"x": cache})
            cache[number, 1] = 1
    kept = [each["x"] for each in recording[0].inputs]
    assert len(kept) >= 7 and all(x[:, 1].sum() == x[0, 0] - 1 for x in kept)


@pytest.mark.usefixtures("_no_time_for_copies")
def test_memory_that_the_program_unmaps_is_not_held():
    session = session_of(chain(1, "100000"))
    with tb.record() as recording:
        for number in range(50):
            with mmap.mmap(-1, 400_000) as memory:  # It cannot be closed while an array is left.
                x = np.frombuffer(memory, "f")
                x[:] = number
                session.run(None, {"x": x})
                del x
    assert len(recording[0].inputs) >= 7


@pytest.mark.usefixtures("_no_time_for_copies")
def test_a_view_of_an_ortvalue_is_not_held():
    session, value = session_of(chain(1, "100000")), onnxruntime.OrtValue.ortvalue_from_numpy
    with tb.record() as recording:
        for number in range(50):
            session.run(None, {"x": value(np.full(100_000, number, "f"))})
            latest = recording._models.found.copy().popitem()[1]._keeper._latest
            assert not latest.glimpses and not latest.originals
    assert all(np.ptp(each["x"]) == 0 for each in recording[0].inputs)


@pytest.mark.parametrize(("prefix", "steps"), [(0, 2), (2, 4)])
def test_the_corners_of_a_decoders_profile_fit_together(prefix, steps):
    model = parse(
        """(float[seq] x, float[past] cache, float[total] mask) => (float[total] y) {
            grown = Concat<axis=0>(prefix, cache, x)
            y = Mul(grown, mask)
        }""",
        prefix=normal(prefix),
    )
    session = session_of(model)
    with tb.record() as recording:
        for new, past in [(5, 0), (1, 5), (1, 6), (1, 7)][:steps]:
            mask = normal(prefix + past + new)
            session.run(None, {"x": normal(new), "cache": normal(past), "mask": mask})
    for end in range(3):
        sample = {name: normal(*bounds[end]) for name, bounds in recording[0].profile.items()}
        assert session.run(None, sample)[0].shape == sample["mask"].shape


def test_large_calls_lie_on_disk():
    session = session_of(chain(1, "1000000"))
    with tb.record() as recording:
        session.run(None, {"x": normal(1_000_000)})
    assert {type(x).__name__ for _, x in recording[0]._keeper._kept.values()} == {"Stored"}
    assert np.array_equal(recording[0].inputs[0]["x"], normal(1_000_000))


def test_nothing_stays_patched_after_an_error_or_blocks_that_overlap():
    before = [dict(vars(each)) for each in CLASSES]
    session, one, other = session_of(chain(1)), tb.record(), tb.record()
    with pytest.raises(KeyError), tb.record() as recording:
        session.run(None, {"x": normal(2, 8)})
        with pytest.raises(Exception, match="INVALID_ARGUMENT"):
            session.run(None, {"x": normal(3, 8)})
        raise KeyError
    assert recording[0].calls == 1
    one.__enter__(), other.__enter__(), one.__exit__(None)
    session.run(None, {"x": normal(2, 8)})
    other.__exit__(None)
    assert (len(one), len(other)) == (0, 1)
    assert [dict(vars(each)) for each in CLASSES] == before


def test_every_way_to_run_a_session_is_seen():
    session, value = session_of(chain(1)), onnxruntime.OrtValue.ortvalue_from_numpy
    arrays = [np.full((2, 8), number, "f") for number in range(7)]
    run, binding = session.run, session.io_binding()
    binding.bind_cpu_input("x", arrays[0])
    binding.bind_output("t0")
    with tb.record() as recording:
        session.run_with_iobinding(binding)
        run(None, {"x": arrays[1]})
        session.run(output_names=["t0"], input_feed={"x": arrays[2].tolist()})
        session.run_with_ort_values(None, {"x": value(arrays[3])})
        binding.bind_ortvalue_input("x", value(arrays[4]))
        session.run_with_iobinding(binding)
        binding.bind_input("x", "cpu", 0, np.float32, [2, 8], arrays[5].ctypes.data)
        session.run_with_iobinding(iobinding=binding)
        session.run(None, {"x": value(arrays[6])})
    assert firsts(recording[0]) == list(range(7))


def test_threads_and_sessions_of_one_model_share_an_entry():
    def work():
        decode(session_of(decoder()), steps=50)

    with tb.record() as recording:
        threads = [threading.Thread(target=work) for _ in range(4)]
        [each.start() for each in threads], [each.join() for each in threads]
    assert [each.calls for each in recording] == [200]


def test_a_model_outlasts_its_file(tmp_path):
    path = tmp_path / "model.onnx"
    with tb.record() as recording:
        for length in (1, 2):
            onnx.save(chain(length), path)
            session = onnxruntime.InferenceSession(str(path))
            path.unlink()
            session.run(None, {"x": normal(2, 8)})
    assert [onnx.load_from_string(each.model) for each in recording] == [chain(1), chain(2)]


def test_a_model_that_has_lost_its_external_weights_says_so(tmp_path):
    model = parse("(float[400] x) => (float[400] y) { y = Add(x, w) }", w=normal(400))
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=True)
    with tb.record() as recording:
        onnxruntime.InferenceSession(path).run(None, {"x": normal(400)})
    path.unlink()
    with pytest.raises(tb.BisectError, match="Keep the file and any external weights"):
        _ = recording[0].model


def test_only_a_shape_tensor_is_ranged_by_value():
    model = parse(
        """(int64[1] size, int64[1] step) => (int64[n] y) {
            y = Expand(step, size)
        }"""
    )
    session = session_of(model)
    with tb.record() as recording:
        for size in (4, 9, 4, 2):
            session.run(None, {"size": np.array([size]), "step": np.array([size * 100])})
    assert recording[0].profile == {"size": ((2,), (4,), (9,))}


def test_mistakes_are_named(caplog):
    with tb.record() as recording, pytest.raises(tb.BisectError, match="after its block"):
        list(recording)
    assert "Nothing was recorded" in caplog.text
    with pytest.raises(tb.BisectError, match="got a str"), tb.record("model.onnx"):
        pass
