"""Each mistake in the user's own code gets its hint, and right outputs get none."""

import numpy as np
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import chain, normal, parse, text
from trt_bisect.judge.error_bound.bound import ErrorBound

MEAN, STD = (np.float32(x).reshape(3, 1, 1) for x in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
PIXELS = np.random.default_rng(0).random((1, 3, 8, 6), np.float32)
IMAGE = (PIXELS - MEAN) / STD
MODEL = parse(
    """(float[1, 3, 8, 6] image)
    => (float[1, 4, 8, 6] maps, float[1, 4, 8, 6] gated, int32[1, 8, 6] label)
    { maps = Conv(image, w) gated = Tanh(maps)
      best = ArgMax<axis=1, keepdims=0>(maps) label = Cast<to=6>(best) }""",
    w=normal(4, 3, 1, 1),
)


def engine(image, target=targets.healthy):
    model = type(MODEL).FromString(MODEL.SerializeToString())
    outputs = target(model, {"image": np.ascontiguousarray(image, np.float32)}, None)
    return {name: outputs[name] for name in ("maps", "gated", "label")}


RIGHT = engine(IMAGE)


def check(outputs, **options):
    return tb.compare(MODEL, {"image": IMAGE}, outputs=outputs, **options)


@pytest.mark.parametrize(
    "outputs",
    [
        RIGHT,
        list(RIGHT.values()),
        {n: x.tobytes() for n, x in RIGHT.items()},
        engine(IMAGE, targets.tf32),
    ],
    ids=["by name", "in order", "raw", "tf32"],
)
def test_right_outputs_get_no_hint(outputs):
    report = check(outputs)
    assert (report.verdict, report.hints, report.builds) == ("match", [], 0)


def test_fp16_rounding_is_a_match_unless_ruled_out():
    model = parse("(float[64] x) => (float[64] y) { y = Exp(x) }")
    x = normal(64)
    half = np.exp(x.astype(np.float16)).astype(np.float32)
    report = tb.compare(model, x, outputs=half)
    assert (report.verdict, report.hints) == ("match", [])
    assert str(report).startswith("match: The outputs are right for an FP16 engine")
    assert tb.compare(model, x, outputs=half, precision="fp32").verdict == "wrong"
    assert tb.compare(model, x, outputs=half, rtol=1e-5).verdict == "rounding"


def padded(array):
    return np.concatenate([array.ravel(), np.zeros(50, array.dtype)])


def nhwc_memory(array):
    return array.transpose(0, 2, 3, 1).reshape(array.shape)


@pytest.mark.parametrize(
    ("outputs", "hints"),
    [
        (
            RIGHT | {"label": RIGHT["label"].view(np.float32)},
            ["holds int32 values but was read as float32"],
        ),
        (RIGHT | {"maps": RIGHT["maps"].ravel()}, ["is flat"]),
        (RIGHT | {"maps": padded(RIGHT["maps"])}, ["padded"]),
        (RIGHT | {"maps": padded(RIGHT["maps"]).tobytes()}, ["padded"]),
        (
            RIGHT | {"maps": RIGHT["gated"], "gated": RIGHT["maps"]},
            ["'gated' and 'maps' are swapped"],
        ),
        (RIGHT | {"maps": nhwc_memory(RIGHT["maps"])}, ["'maps' is laid out as NHWC"]),
        (RIGHT | {"maps": np.zeros_like(RIGHT["maps"])}, ["untouched"]),
        (RIGHT | {"maps": np.full_like(RIGHT["maps"], -1)}, ["untouched"]),
        (RIGHT | {"maps": b"\xcd" * RIGHT["maps"].nbytes}, ["untouched"]),
        (RIGHT | {"maps": np.full_like(RIGHT["maps"], 0.76)}, []),
        (RIGHT | {"maps": np.float32([7, 7])}, []),
        (RIGHT | {"gated": np.int64(RIGHT["gated"] / 2)}, []),
        (RIGHT | {"maps": RIGHT["maps"].swapaxes(2, 3)}, ["last two axes of 'maps'"]),
        (engine(nhwc_memory(IMAGE)), ["as NHWC, where the model has NCHW"]),
        (engine(IMAGE.ravel("F").reshape(IMAGE.shape)), ["non-contiguous"]),
        (engine(IMAGE[:, ::-1]), ["Swap RGB and BGR"]),
        (engine((PIXELS[:, ::-1] - MEAN) / STD), ["Swap RGB and BGR"]),
        (engine(IMAGE * 255), ["255 times too large"]),
        (engine(IMAGE / 255), ["divided by 255 once too often"]),
        (engine(PIXELS), ["not normalised with ImageNet's mean and std"]),
        (engine(PIXELS[:, ::-1] * 255), ["BGR", "255", "not normalised"]),
        (engine(IMAGE[:, ::-1], targets.fp16), ["BGR"]),
        ({n: x.ravel() for n, x in engine(IMAGE * 255).items()}, ["255", "flat", "flat", "flat"]),
        (RIGHT | {"maps": RIGHT["maps"] + 0.3}, []),
        (RIGHT | {"maps": RIGHT["maps"] + 0.3, "gated": np.zeros_like(RIGHT["maps"])}, []),
    ],
)
def test_only_hints_that_make_the_numbers_agree(outputs, hints):
    report = check(outputs)
    assert (report.verdict, report.culprit) == ("wrong", None)
    assert len(report.hints) == len(hints), report.hints
    for words, hint in zip(hints, report.hints, strict=True):
        assert words in hint


def test_outputs_that_were_saved_without_names_go_by_position(tmp_path):
    model, x = (
        parse("(float[4] x) => (float[4] b, float[4] a) { b = Neg(x) a = Abs(x) }"),
        normal(4),
    )
    np.savez(tmp_path / "outputs.npz", -x, abs(x))
    assert tb.compare(model, x, outputs=tmp_path / "outputs.npz").verdict == "match"


def test_a_raw_output_that_is_cut_off():
    report = check(RIGHT | {"maps": RIGHT["maps"].tobytes()[:-3]})
    assert "has 765 bytes, where 1x4x8x6 in float32 takes 768" in text(report)
    assert "Next: Check your output buffer's size" in text(report)


def test_swapped_inputs_and_input_dtype():
    model = parse("(float[8] a, float[8] b) => (float[8] y) { y = Sub(a, b) }")
    a, b = normal(8), normal(8, seed=1)
    (hint,) = tb.compare(model, {"a": a, "b": b}, outputs=b - a).hints
    assert "'a' and 'b' are swapped" in hint
    model = parse("(int64[8] ids) => (float[8] y) { y = Gather(table, ids) }", table=a)
    ids = np.arange(8)
    (hint,) = tb.compare(model, ids, outputs=a[ids.view(np.int32)[:8]]).hints
    assert "copied as int64 into a buffer that the engine reads as int32" in hint


def test_all_inputs_copied_as_the_wrong_type():
    model = parse(
        """(int64[8] a, int64[8] b) => (float[8] y)
        { p = Gather(table, a) q = Gather(table, b) y = Sub(p, q) }""",
        table=(table := normal(16)),
    )
    a, b = np.arange(8), np.arange(8, 16)
    outputs = table[a.view(np.int32)[:8]] - table[b.view(np.int32)[:8]]
    (hint,) = tb.compare(model, {"a": a, "b": b}, outputs=outputs).hints
    assert "Each of the inputs ['a', 'b'] was copied as int64" in hint


def test_integers_that_were_never_written():
    model = parse("(int32[2, 8] x) => (int32[2, 8] y) { y = Neg(x) }")
    x = np.arange(1, 17, dtype=np.int32).reshape(2, 8)
    (hint,) = tb.compare(model, x, outputs=-x * np.int32([[1], [0]])).hints
    assert "only the first 1 of 2" in hint
    x[1, 1:] = 0
    assert not tb.compare(model, x, outputs=-x * np.int32([[1], [0]])).hints


CLASSIFIER = parse(
    """(float[2, 3, 8, 6] image) => (float[2, 4] scores, int64[2] label) {
    maps = Conv(image, w, b) scores = ReduceMean<axes=[2, 3], keepdims=0>(maps)
    label = ArgMax<axis=1, keepdims=0>(scores) }""",
    w=normal(4, 3, 1, 1),
    b=normal(4, seed=1),
)
BATCH = normal(2, 3, 8, 6) + normal(2, 3, 1, 1, seed=2)


def classify(image):
    return targets.healthy(CLASSIFIER, {"image": image}, None)


def test_an_input_that_never_arrived_is_not_taken_for_other_mistakes():
    (hint,) = tb.compare(CLASSIFIER, BATCH, outputs=classify(BATCH * 0)).hints
    assert "'image' reached the engine as zeros" in hint


def test_mistakes_that_fit_equally_well_are_given_as_alternatives():
    model = parse(
        "(float[8] a, float[8] b) => (float[8] y) { p = Mul(a, b) y = Add(p, c) }", c=normal(8)
    )
    first, *others = tb.compare(model, {"a": normal(8), "b": normal(8)}, outputs=normal(8)).hints
    assert "as zeros" in first and not first.startswith("Or else")
    assert len(others) == 2 and all(each.startswith("Or else: ") for each in others)


@pytest.mark.parametrize("keep", [lambda x: x[:1], lambda x: x[0], lambda x: x * [[1], [0]]])
def test_only_the_first_result_of_a_batch(keep):
    outputs = classify(BATCH)
    outputs["scores"] = np.float32(keep(outputs["scores"]))
    (hint,) = tb.compare(CLASSIFIER, BATCH, outputs=outputs).hints
    assert "only the first 1 of 2 results" in hint


def test_a_dropped_mask_is_found_without_judging_every_constant_beyond_fp16(monkeypatch):
    model = parse(
        """(float[8, 8] x, int64[8] mask) => (float[8, 8] y) { keep = Cast<to=1>(mask)
        off = Sub(one, keep) bias = Mul(off, low) s = Add(x, bias) y = Softmax(s) }""",
        one=np.float32(1),
        low=np.float32(-1e9),
    )
    inputs = {"x": normal(8, 8), "mask": np.int64(np.arange(8) < 5)}
    outputs = targets.healthy(model, inputs | {"mask": np.ones(8, np.int64)}, None)
    judged, measure = set(), ErrorBound.measure
    monkeypatch.setattr(ErrorBound, "measure", lambda *a, **k: judged.add(a[0]) or measure(*a, **k))
    (hint,) = tb.compare(model, inputs, outputs=outputs).hints
    assert "'mask' reached the engine as all ones" in hint
    assert len(judged) == 3  # As TF32, as FP16, and with that mistake.


def trtexec_json(outputs):
    entries = (
        f'{{ "name" : "{name}"\n  , "dimensions" : "{"x".join(map(str, x.shape))}"\n'
        f'  , "values" : [ {", ".join(f"{value:g}" for value in x.ravel())} ]\n  }}\n'
        for name, x in outputs.items()
    )
    return f"[\n  {', '.join(entries)}]\n"


@pytest.mark.parametrize("found", [[1, 3], []])
def test_trtexec_json_of_a_shape_that_depends_on_the_data(tmp_path, found):
    model = parse("(float[4] x) => (int64[1, n] y) { y = NonZero(x) }")
    x = np.isin(range(4), found).astype(np.float32)
    line = f"Final shape is 1x{len(found)} reported by the output allocator.\n"
    printed = trtexec_json({"y": np.array([found], int)}).replace(f'"1x{len(found)}"', '"1x-1"')
    (tmp_path / "y.json").write_text(printed.replace(": [ ", f": [ {line}"), newline="\r\n")
    assert tb.compare(model, x, outputs=tmp_path / "y.json").verdict == "match"


def test_folders_that_polygraphy_saved(tmp_path):
    comparator = pytest.importorskip("polygraphy.comparator")
    from polygraphy.json import save_json

    for role in ("in", "out"):
        (tmp_path / role).mkdir()
    for number in range(3):
        x, results = normal(2, 8, seed=number), comparator.RunResults()
        results.add([{"t0": -x + (number == 2)}], runner_name="trt-runner")
        save_json({"x": x}, str(tmp_path / f"in/{number:010}.json"))
        save_json(results, str(tmp_path / f"out/{number:010}.json"))
    report = tb.compare(chain(1), tmp_path / "in", outputs=tmp_path / "out")
    assert report.verdict == "wrong" and "3 samples. The figures are for inputs[2]" in text(report)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_trtexec_json(tmp_path, encoding):
    model = parse("(float[2, 40] x) => (float[2, 40] inf_out) { inf_out = Neg(x) }")
    x = normal(2, 40)
    x[0, :3] = np.nan, np.inf, -np.inf
    path = tmp_path / "out.json"
    path.write_text(
        trtexec_json({"inf_out": -x}).replace("[ nan", "[ -nan"), encoding, newline="\r\n"
    )
    assert tb.compare(model, x, outputs=path, precision="fp32").verdict == "match"
    path.write_text(trtexec_json({"inf_out": x})[:-20], encoding)
    with pytest.raises(tb.BisectError, match="not whole JSON"):
        tb.compare(model, x, outputs=path)


def test_some_outputs_only_is_unchecked():
    report = check({"maps": RIGHT["maps"]})
    assert report.verdict == "unchecked" and "Give the missing outputs too." in text(report)
    with pytest.raises(tb.BisectError, match="Did you mean 'maps'"):
        check({"map": RIGHT["maps"]})


def test_several_samples():
    samples = [{"image": IMAGE}, {"image": -IMAGE}]
    assert tb.compare(MODEL, samples, outputs=[RIGHT, engine(-IMAGE)]).verdict == "match"
    assert "inputs[1]" in str(tb.compare(MODEL, samples, outputs=[RIGHT, RIGHT]))


def test_overflow_in_the_users_engine():
    model = parse("(float[2] x) => (float[2] y) { square = Mul(x, x) y = Sqrt(square) }")
    report = tb.compare(model, np.float32([3, 400]), outputs=np.float32([3, np.inf]))
    assert (report.verdict, report.culprit.name) == ("overflow", "SQUARE")


def test_nan_is_not_put_on_a_mistake_that_gives_nan_too():
    model = parse(
        "(float16[4, 256] x) => (float16[4, 10] y) { scores = MatMul(x, w) y = Softmax(scores) }",
        w=np.float16(normal(256, 10) / 20),
    )
    outputs = {"y": np.full((4, 10), np.nan, np.float16)}
    x = np.float16(normal(4, 256))
    x[:, ::16] = 1.0302734375  # As FP64, two of its bytes are an FP16 inf.
    report = tb.compare(model, x, outputs=outputs, precision="fp16")
    assert (report.verdict, report.hints) == ("wrong", [])
