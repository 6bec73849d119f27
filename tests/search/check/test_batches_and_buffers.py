"""Mistakes with batches, offsets and buffers get their hint, and faults of the engine get none."""

import json

import numpy as np
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import normal, parse, text
from trt_bisect.judge.extent import right_parts
from trt_bisect.judge.reference import Reference


def model_for(batch, last="Tanh(sum)"):
    return parse(
        f"""(float[{batch}, 3, 6, 6] image, float[{batch}, 5] extra)
        => (float[{batch}, 4, 3, 3] maps, float[{batch}, 12] scores) {{
        conv = Conv<strides=[2, 2]>(image, w, b) maps = Softplus(conv) flat = Flatten(maps)
        seen = MatMul(flat, u) told = MatMul(extra, v) sum = Add(seen, told) scores = {last} }}""",
        w=normal(4, 3, 2, 2) / 3,
        b=normal(4, seed=1),
        u=normal(36, 12, seed=2) / 12,
        v=normal(5, 12, seed=3) / 3,
    )


def sample(batch, seed=0):
    return {"image": normal(batch, 3, 6, 6, seed=seed), "extra": normal(batch, 5, seed=seed + 50)}


def run(model, inputs, target=targets.healthy):
    inputs = {name: np.ascontiguousarray(x, np.float32) for name, x in inputs.items()}
    results = target(type(model).FromString(model.SerializeToString()), inputs, None)
    return {value.name: results[value.name] for value in model.graph.output}


def first(count, array, rest=0):
    """The array if only so many of its elements were copied."""
    is_copied = np.arange(array.size).reshape(array.shape) < count
    return np.where(is_copied, array, rest).astype(array.dtype)


def as_bytes(array):
    data = array.tobytes()[: array.size].ljust(array.nbytes, b"\0")
    return np.frombuffer(data, array.dtype).reshape(array.shape)


def stepping(pitch, array):
    memory = np.append(array, np.zeros(pitch * len(array), array.dtype))
    return np.stack([memory[n * pitch :][: array[0].size] for n in range(len(array))]).reshape(
        array.shape
    )


def padded_rows(array, width):
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, width - array.shape[-1])]).ravel()


def softmax(array, axis=1):
    return np.exp(array) / np.exp(array).sum(axis, keepdims=True)


def on(change, *names):
    return lambda arrays: arrays | {name: change(arrays[name]) for name in names or arrays}


def feeding(change, *names):
    return on(change, *names), dict


def reading(change, *names):
    return dict, on(change, *names)


MISTAKES = {
    "Each of the inputs 'image' and 'extra' got only the first 1 of": feeding(
        lambda x: first(x[0].size, x)
    ),
    "'extra' got only the first 2 of": feeding(lambda x: first(2 * x[0].size, x), "extra"),
    "'extra' got only as many bytes as it has elements": feeding(as_bytes, "extra"),
    "'image' got only 2 bytes for each": feeding(lambda x: first(x.size // 2, x), "image"),
    "as if axis 1 had the size 1": feeding(lambda x: first(36, x), "image"),
    "'extra' got item 0 in every slot": feeding(lambda x: x[[0] * len(x)], "extra"),
    "'extra' got the items of the batch in reverse": feeding(lambda x: x[::-1], "extra"),
    "every item in slot 0": feeding(lambda x: first(x[0].size, x[::-1])),
    "offset in the source counted in elements": feeding(lambda x: stepping(27, x), "image"),
    "rows that are 32 bytes apart": feeding(
        lambda x: padded_rows(x, 8)[: x.size].reshape(x.shape), "image"
    ),
    "Every slot of 'maps' and 'scores' holds the result for item 0": feeding(
        lambda x: x[[0] * len(x)]
    ),
    "it is reversed": reading(lambda y: y[::-1]),
    "for the items 1, 2,": reading(lambda y: np.roll(y, -1, 0), "scores"),
    "one slot late": reading(lambda y: np.concatenate([y[:1] * 0, y[:-1]])),
    "steps 3 elements, where the engine steps 12": reading(lambda y: stepping(3, y), "scores"),
    "steps 16 elements, where the engine steps 12": reading(lambda y: stepping(16, y), "scores"),
    "first 12 of every 16": reading(lambda y: padded_rows(y, 16), "scores"),
    "'maps' holds only as many bytes as it has elements": reading(as_bytes, "maps"),
    "'scores' holds only as many bytes": reading(lambda y: y.ravel()[: y.size // 4], "scores"),
    "holds float32 values but was read as float16": reading(
        lambda y: y.view(np.float16).ravel()[: y.size].reshape(y.shape), "scores"
    ),
    "stored in the order [3, 2, 1, 0]": reading(lambda y: y.ravel("F").reshape(y.shape), "maps"),
    "softmax over axis 1 was applied to 'maps' and 'scores'": reading(softmax),
    "log-softmax over axis 3": reading(lambda y: np.log(softmax(y, 3)), "maps"),
    "sigmoid": reading(lambda y: 1 / (1 + np.exp(-y)), "scores"),
    "L2 normalisation": reading(lambda y: y / np.linalg.norm(y, axis=1)[:, None], "scores"),
    "argmax over axis 1": reading(lambda y: y.argmax(1), "maps"),
    "'scores' is the buffer of 'maps'": (
        dict,
        lambda y: y | {"scores": np.resize(y["maps"], y["scores"].shape)},
    ),
    "'maps' is the buffer of 'image'": (
        dict,
        lambda y: y | {"maps": np.resize(sample(len(y["maps"]))["image"], y["maps"].shape)},
    ),
    "'image' got only as many bytes": (on(as_bytes, "image"), on(as_bytes, "maps")),
}


@pytest.mark.parametrize(("batch", "engine"), [(3, targets.healthy), (5, targets.fp16)])
@pytest.mark.parametrize("words", MISTAKES)
def test_each_mistake_gets_its_hint(words, batch, engine):
    (feed, read), model, inputs = MISTAKES[words], model_for(batch), sample(batch)
    outputs = read(run(model, feed(inputs), engine))
    kept = {name: array.copy() for name, array in (inputs | outputs).items()}
    report = tb.compare(model, inputs, outputs=outputs)
    assert report.verdict == "wrong" and words in " ".join(report.hints[:1]), report
    assert all(x.tobytes() == kept[name].tobytes() for name, x in (inputs | outputs).items())


def test_a_model_that_mixes_the_items_of_its_batch():
    model, inputs = model_for(4, "Softmax<axis=0>(sum)"), sample(4)
    outputs = run(model, on(lambda x: first(x[0].size, x), "image")(inputs))
    (hint,) = tb.compare(model, inputs, outputs=outputs).hints
    assert "'image' got only the first 1 of 4" in hint and "count of elements" in hint


MODEL = model_for(2)
FRAMES = [sample(2, seed) for seed in range(4)]
RESULTS = [run(MODEL, each) for each in FRAMES]


@pytest.mark.parametrize(
    ("outputs", "words"),
    [
        ([RESULTS[n] for n in (0, 0, 1, 2)], "call before is still in 'maps' and 'scores'"),
        ([on(np.zeros_like)(RESULTS[0]), *RESULTS[:3]], "one call late"),
        ([RESULTS[3]] * 4, "for inputs[0] are those of inputs[3]"),
        ([RESULTS[n] for n in (0, 2, 1, 3)], "for inputs[1] are those of inputs[2]"),
        ([x | {"maps": RESULTS[0]["maps"]} for x in RESULTS], "still in 'maps'."),
        (
            [run(MODEL, x | {"extra": FRAMES[0]["extra"]}) for x in FRAMES],
            "'extra' still holds that of inputs[0]",
        ),
        (
            [x | {"maps": first(36, x["maps"], RESULTS[0]["maps"])} for x in RESULTS],
            "keeps values from the call before, and holds only the first 1 of 2",
        ),
        (
            [run(MODEL, x | {"extra": first(5, x["extra"], FRAMES[0]["extra"])}) for x in FRAMES],
            "'extra' kept values from the call before",
        ),
    ],
)
def test_buffers_of_other_calls(outputs, words):
    (hint,) = tb.compare(MODEL, FRAMES, outputs=outputs).hints
    assert words in hint


def test_three_buffers_bound_in_another_order():
    model = parse(
        """(float[2, 6] q, float[2, 6] k, float[2, 6] a) => (float[2, 6] x, float[2, 6] y,
        float[2, 6] z) { x = Sub(q, k) y = Mul(x, a) z = Sin(k) }"""
    )
    q, k, a = (normal(2, 6, seed=seed) for seed in range(3))
    inputs = {"q": q, "k": k, "a": a}
    (hint,) = tb.compare(model, inputs, outputs=run(model, {"q": k, "k": a, "a": q})).hints
    assert "got the buffers of 'k', 'a' and 'q'" in hint
    (hint,) = tb.compare(model, inputs, outputs=run(model, inputs | {"k": a})).hints
    assert "'k' is bound to the buffer of 'a'" in hint
    x, y, z = run(model, inputs).values()
    assert "'x' is in the buffer of 'z'" in tb.compare(model, inputs, outputs=[y, z, x]).hints[0]


def normalised(pixels, means, deviations):
    return (pixels - np.reshape(means, (-1, 1, 1))) / np.reshape(deviations, (-1, 1, 1))


PREPARED = {
    "ImageNet's": lambda x: normalised(x / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "a mean and std of 0.5": lambda x: x / 127.5 - 1,
    "CLIP's": lambda x: normalised(
        x / 255, (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
    ),
    "Caffe's": lambda x: normalised(x[:, ::-1], (103.939, 116.779, 123.68), 1),
}


@pytest.mark.parametrize("is_whole", [True, False])
@pytest.mark.parametrize(("right", "used"), [(a, b) for a in PREPARED for b in PREPARED if a != b])
def test_one_usual_normalisation_in_place_of_another(right, used, is_whole):
    pixels = np.random.default_rng(0).uniform(0, 255, (2, 3, 6, 6))
    pixels = pixels.round() if is_whole else pixels
    inputs = FRAMES[0] | {"image": np.float32(PREPARED[right](pixels))}
    outputs = run(MODEL, inputs | {"image": PREPARED[used](pixels)})
    hints = " ".join(tb.compare(MODEL, inputs, outputs=outputs).hints)
    assert f"normalised with {used}" in hints and f"in place of {right}" in hints
    assert ("Swap RGB and BGR" in hints) == ("Caffe's" in (right, used))


def test_one_run_tries_as_many_mistakes_as_the_batch_has_items(monkeypatch):
    runs, run_each = [], Reference.run_each
    monkeypatch.setattr(
        Reference, "run_each", lambda *a: runs.__setitem__(-1, runs[-1] + len(a[2])) or run_each(*a)
    )
    for batch in (1, 8):
        runs.append(0)
        outputs = run(model_for(batch), sample(batch), targets.Planted("CONV"))
        assert not tb.compare(model_for(batch), sample(batch), outputs=outputs).hints
    assert runs[1] < runs[0] / 4


def planted(seed):
    """A fault at a random node: in all of its result, in some items, or in one stretch."""
    random = np.random.default_rng(seed)
    batch, node = int(random.integers(1, 7)), random.choice(["CONV", "MAPS", "SEEN", "SUM"])
    hit = np.zeros((batch, *((4, 3, 3) if node in ("CONV", "MAPS") else (12,))), bool)
    part = [
        np.s_[:],
        np.s_[random.integers(batch)],
        np.s_[batch // 2 :],
        np.s_[:, random.integers(4) :],
    ][seed % 4]
    hit[part] = True
    scale, shift = [(1, 0.75), (1.05, 0), (-1, 0), (0, 0.3), (1, np.nan), (40, 0)][seed // 4 % 6]
    base = targets.fp16 if seed % 5 == 0 else targets.healthy
    return batch, targets.Planted(
        node, scale=np.where(hit, scale, 1), shift=np.where(hit, shift, 0), base=base
    )


@pytest.mark.parametrize("seed", range(24))
def test_a_fault_of_the_engine_gets_no_hint(seed):
    batch, fault = planted(seed)
    model, frames = model_for(batch), [sample(batch, seed), sample(batch, seed + 1)]
    outputs = [run(model, frames[0]), run(model, frames[1], fault)]
    report = tb.compare(model, frames, outputs=outputs)
    assert report.verdict != "match" and report.hints == []


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(
    ("kind", "last"),
    [("int64[2]", "ArgMax<axis=1, keepdims=0>(s)"), ("float", "ReduceMean<keepdims=0>(s)")],
)
def test_a_few_wrong_values_are_not_put_on_a_mistake_that_gives_them_by_chance(seed, kind, last):
    model = parse(
        f"""(float[2, 3, 4, 4] x) => ({kind} y)
        {{ f = Flatten(x) m = MatMul(f, w) s = Tanh(m) y = {last} }}""",
        w=normal(48, 3) / 7,
    )
    inputs = {"x": normal(2, 3, 4, 4, seed=seed)}
    outputs = run(model, inputs, targets.Planted("M", scale=-1, shift=normal(3, seed=seed)))
    assert tb.compare(model, inputs, outputs=outputs).hints == []


def test_an_engine_that_drops_a_node_is_not_taken_for_a_wrong_binding():
    model, x = (
        parse("(float[2, 8] x) => (float[2, 8] y) { a = Sin(x) y = Add(x, a) }"),
        normal(2, 8),
    )
    outputs = run(model, {"x": x}, targets.Planted("A", scale=0, shift=0))
    assert tb.compare(model, x, outputs=outputs).hints == []


@pytest.mark.parametrize(
    ("part", "words"),
    [
        (np.s_[2:], "It is right at indices 0 to 1 of axis 0."),
        (np.s_[1::2], "It is right at indices 0, 2, 4 of axis 0."),
        (np.s_[:, 3], "It is right at indices 0 to 2 of axis 1."),
        (np.s_[1:, :, 0], "It is right at index 0 of axis 0, and at indices 1 to 2 of axis 2"),
        (np.arange(180).reshape(5, 4, 3, 3) >= 50, "in the first 50 elements of its buffer."),
    ],
)
def test_without_a_hint_the_report_says_what_is_right(part, words, tmp_path):
    model, inputs = model_for(5), sample(5)
    outputs = run(model, inputs)
    outputs["maps"][part] += 0.5
    report = tb.compare(model, inputs, outputs=outputs)
    report.save_html(tmp_path / "page.html")
    assert report.hints == [] and words in text(report)
    assert words in (tmp_path / "page.html").read_text()


def test_what_is_right_is_in_the_json():
    outputs = [RESULTS[0], on(lambda y: first(36, y, y + 1), "maps")(RESULTS[1]), *RESULTS[2:]]
    report = tb.compare(MODEL, FRAMES, outputs=outputs)
    assert "right for indices 0, 2 to 3, and wrong for index 1 of the samples" in text(report)
    data = json.loads(report.to_json())
    assert data["is_sample_right"] == [True, False, True, True]
    assert data["findings"][0]["differences"][0]["right"] == {
        "axes": [{"axis": 0, "count": 1, "ranges": [[0, 0]]}],
        "first_elements": 36,
        "last_elements": 0,
    }


@pytest.mark.parametrize("share", [0.02, 0.3, 1])
def test_errors_all_over_leave_no_part_right(share):
    assert right_parts(np.random.default_rng(0).random((8, 1000)) < share) is None


def test_zeros_from_an_overflow_are_not_put_on_an_input_that_never_arrived():
    model = parse(
        """(float[2, 8] x) => (float[2, 8] y) { square = Mul(x, x) size = Sqrt(square)
        floored = Add(size, one) sign = Div(x, floored) y = Add(sign, b) }""",
        one=np.float32(1),
        b=(b := normal(8)),
    )
    report = tb.compare(model, 400 + abs(normal(2, 8)), outputs=np.stack([b, b]))
    assert (report.verdict, report.hints) == ("overflow", [])


def classifier(last, classes):
    return parse(
        f"""(float[1, 3, 4, 4] x) => (float[1, {classes}] y)
        {{ f = Flatten(x) m = MatMul(f, w) s = Add(m, b) y = {last}(s) }}""",
        w=normal(48, classes) / 30,
        b=normal(classes),
    )


@pytest.mark.parametrize("classes", [10, 1000])
def test_a_mistake_that_saturates_a_softmax_still_gets_its_hint(classes):
    model, x = classifier("Softmax", classes), np.float32(abs(normal(1, 3, 4, 4)) / 3)
    hints = tb.compare(model, x, outputs=run(model, {"x": x * 255})).hints
    assert "255 times too large" in hints[0]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("last", ["Softmax", "Tanh"])
def test_a_fault_that_saturates_a_few_outputs_gets_none(last, seed):
    model, x = classifier(last, 5), normal(1, 3, 4, 4, seed=seed)
    outputs = run(model, {"x": x}, targets.Planted("M", shift=1e4 * normal(5, seed=seed)))
    assert tb.compare(model, x, outputs=outputs).hints == []


LABELLING = parse(
    """(float[20, 6] x) => (float[20, 3] scores, int64[20] label)
    { scores = Gemm(x, w, b) label = ArgMax<axis=1, keepdims=0>(scores) }""",
    w=normal(6, 3),
    b=normal(3, seed=1),
)
ORDER = np.random.default_rng(0).permutation(20)


@pytest.mark.parametrize(
    ("words", "mistake"),
    [
        ("another order in 'scores' and 'label'", reading(lambda y: y[ORDER])),
        (
            "'scores' and 'label' holds only the first 17 of",
            reading(lambda y: first(17 * y[0].size, y)),
        ),
        ("'x' got only the first 13 of 20", feeding(lambda x: first(13 * 6, x))),
    ],
)
def test_labels_that_tell_little_share_the_hint_of_the_scores(words, mistake):
    (feed, read), inputs = mistake, {"x": normal(20, 6)}
    hints = tb.compare(LABELLING, inputs, outputs=read(run(LABELLING, feed(inputs)))).hints
    assert len(hints) == 1 and words in hints[0], hints


def test_inputs_of_several_types_that_one_loop_cuts_short():
    model = parse(
        """(int64[4, 3] ids, float[4, 3] x) => (float[4, 3] y)
        { g = Gather(table, ids) y = Add(g, x) }""",
        table=normal(12),
    )
    inputs = {"ids": np.arange(12).reshape(4, 3), "x": normal(4, 3)}
    outputs = targets.healthy(model, on(lambda x: first(3, x))(inputs), None)
    (hint,) = tb.compare(model, inputs, outputs=outputs).hints
    assert "Each of the inputs 'ids' and 'x' got only the first 1 of 4" in hint
