import time

import numpy as np
import pytest

import trt_bisect as tb
from tests.models import chain, normal, parse, text
from tests.targets import Compiled, healthy
from trt_bisect.cli import main
from trt_bisect.graph import Graph
from trt_bisect.graph.dimensions import Dimensions, _value
from trt_bisect.judge import ErrorBound
from trt_bisect.loading.case import load_case
from trt_bisect.report.words import shapes_of_each
from trt_bisect.search.check import sweep
from trt_bisect.trials.runner import Runner

NAMED = {"batch": (1, 2, 4), "seq": (1, 3, 8), "past": (0, 5, 16)}


def decoder(total="past + seq"):
    model = parse(
        """(int64[batch, seq] ids, int64[batch, seq] position_ids, float[batch, past, 4] past_0,
            float[batch, total] attention_mask)
        => (float[batch, seq, total] y, float[batch, total, 4] new) {
            a = Gather(words, ids) b = Gather(places, position_ids) x = Add(a, b)
            new = Concat<axis = 1>(past_0, x) keys = Transpose<perm = [0, 2, 1]>(new)
            scores = MatMul(x, keys)
            rows = Unsqueeze(attention_mask, one) y = Mul(scores, rows) }""",
        words=normal(50, 4),
        places=normal(32, 4),
        one=np.array([1]),
    )
    for value, axis in zip((model.graph.input[3], *model.graph.output), (1, 2, 1), strict=True):
        value.type.tensor_type.shape.dim[axis].dim_param = total
    return model


@pytest.mark.parametrize("total", ["past + seq", "total_length", "past + 1"])
def test_a_decoder_gets_a_verdict_and_a_full_sweep_from_three_names(total):
    case = load_case(decoder(total), None, NAMED)
    assert case.profiles[0]["attention_mask"] == ((1, 1), (2, 8), (4, 24))
    sample = case.samples[0]
    assert sample["position_ids"].tolist() == [[5, 6, 7]] * 2 and sample["attention_mask"].all()
    assert 0 <= sample["ids"].min() < sample["ids"].max() < 50
    swept = tb.sweep(decoder(total), NAMED, target=Compiled(healthy))
    assert {point.verdict for point in swept.points} == {"match"} and len(swept.points) > 40
    assert any(point.shapes["past_0"][1] == 0 for point in swept.points)
    assert "ids, position_ids past_0 attention_mask Verdict" in text(swept)


def with_mask(name, length):
    model = decoder("made_up_by_the_exporter")
    mask = model.graph.input[3]
    mask.type.tensor_type.shape.dim[1].dim_param = length
    mask.name = model.graph.node[-2].input[0] = name
    return model


@pytest.mark.parametrize("length", ["mask_length", "past + 1"])
def test_a_mask_spans_the_cache_whatever_its_length_is_called(length):
    model = with_mask("attention_mask", length)
    case = load_case(model, None, NAMED)
    assert case.profiles[0]["attention_mask"] == ((1, 1), (2, 8), (4, 24))
    given = load_case(model, None, NAMED | {length: (2, 8, 20)})
    assert given.profiles[0]["attention_mask"] == ((1, 2), (2, 8), (4, 20))


@pytest.mark.parametrize(("name", "length"), [("encoder_mask", "frames"), ("mask", "seq")])
def test_a_mask_of_another_sequence_does_not(name, length):
    assert Dimensions(Graph(with_mask(name, length))).formulas == {}


@pytest.mark.parametrize(("tokens", "expected"), [("seq", "past + seq"), (2, "past + 2")])
def test_the_length_of_an_encoder_is_not_appended(tokens, expected):
    model = parse(
        f"""(int64[batch, {tokens}] ids, float[batch, past, 4] cache,
            int64[batch, all] sequence_mask, int64[batch, frames] attention_mask,
            float[batch, frames, 4] encoder_states) => (float[batch, grown, 4] new) {{
            x = Gather(words, ids) copy = Concat<axis = 1>(cache) new = Concat<axis = 1>(copy, x)
        }}""",
        words=normal(50, 4),
    )
    assert Dimensions(Graph(model)).formulas == {"all": expected}


def test_a_name_goes_before_a_wildcard():
    wide, narrow = ((1, 1), (2, 3), (4, 8)), ((1, 1), (2, 3), (4, 6))
    (profile,) = load_case(decoder(), None, {"ids": narrow, "*ids": wide, "past": 5}).profiles
    assert (profile["ids"], profile["position_ids"]) == (narrow, wide)
    assert profile["past_0"] == ((1, 5, 4), (2, 5, 4), (4, 5, 4))


def test_dimensions_that_are_left_out_follow_the_inputs():
    case = load_case(chain(1, "n, w, ?"), normal(2, 7, 3), {"n": (1, 2, 4)})
    assert case.profiles == [{"x": ((1, 7, 3), (2, 7, 3), (4, 7, 3))}]
    assert case.notes == [
        "The profile leaves out the dimensions ['w', 'x[2]'], so they are as in the inputs."
    ]


def test_a_name_of_both_is_the_inputs():
    bounds = ((1, 8), (2, 8), (3, 8))
    assert load_case(chain(1, "x, 8"), None, {"x": bounds}).profiles == [{"x": bounds}]


@pytest.mark.parametrize(
    ("profile", "words"),
    [
        ({"bach": (1, 2, 3)}, "Its dimensions are.*batch"),
        ({"batch": (4, 2, 1)}, "in order"),
        ({"batch": (1, 2.5, 3)}, "in order"),
        ({"cache*": ((1,), (1,), (1,))}, "No input's name fits"),
        ({"batch": (1, 1, 2**33)}, "the limit is"),
    ],
)
def test_bad_profiles(profile, words):
    with pytest.raises(tb.BisectError, match=words):
        load_case(decoder(), None, profile)


def test_a_formula_is_only_arithmetic():
    formulas = ("2*a + 1", "a//2", "a//0", "9**9**9", "exit()", "a b")
    assert [_value(each, {"a": 5}) for each in formulas] == [11, 2, None, None, None, None]


def test_the_command_takes_dimensions(rtx, tmp_path, capfd):
    (file := tmp_path / "m.onnx").write_bytes(chain(1, "n, w").SerializeToString())
    main([str(file), "--dimension", "n:1,3,4", "--dimension", "w:7"])
    assert "x 3x7" in text(capfd.readouterr().out)


def test_a_sweep_that_is_interrupted_keeps_the_shapes_that_it_has_judged(monkeypatch):
    bounds = []

    def interrupted(*arguments, **options):
        if len(bounds) == 2:
            raise KeyboardInterrupt
        bounds.append(ErrorBound(*arguments, **options))
        return bounds[-1]

    monkeypatch.setattr(sweep, "ErrorBound", interrupted)
    swept = tb.sweep(chain(2, "n, 8"), {"n": (1, 2, 4)}, target=Compiled(healthy))
    assert [x.verdict for x in swept.points] == ["match"] * 2 + ["inconclusive"] * 2
    assert swept.verdict == "inconclusive" and "was interrupted" in text(swept)


def test_a_sweep_stops_at_max_seconds():
    swept = tb.sweep(chain(2, "n, 8"), {"n": 2}, target=lambda *_: time.sleep(600), max_seconds=1.5)
    assert swept.verdict == "inconclusive" and "max_seconds" in text(swept)


def test_a_stopped_sweep_of_a_function_keeps_its_first_shapes(monkeypatch):
    run = Runner.run

    def interrupted(runner, model, samples, *arguments, **options):
        if runner.capabilities.is_function and len(samples[0]["x"]) == 4:
            raise KeyboardInterrupt
        return run(runner, model, samples, *arguments, **options)

    monkeypatch.setattr(Runner, "run", interrupted)
    swept = tb.sweep(chain(2, "n, 8"), {"n": (1, 2, 4)}, target=healthy)
    assert [x.verdict for x in swept.points[:2]] == ["match"] * 2
    assert swept.points[-1].verdict == "inconclusive"
    assert "The sweep was interrupted before it had judged every shape." in text(swept)


def test_a_wildcard_sets_the_dimensions_that_other_inputs_share():
    case = load_case(decoder(), None, {"past_*": ((1, 0, 4), (2, 5, 4), (4, 16, 4))})
    assert case.profiles[0]["ids"] == ((1, 1), (2, 1), (4, 1))
    assert case.samples[0]["attention_mask"].shape == (2, 6)
    assert "leaves out the dimensions ['seq'], so they are 1. If one follows" in str(case.notes)


def test_an_integer_mask_is_all_ones_though_only_arithmetic_reads_it():
    model = parse("(int64[2, 8] mask) => (int64[2, 8] y) { y = Sub(one, mask) }", one=np.array(1))
    assert (load_case(model).samples[0]["mask"] == 1).all()


def test_of_inputs_with_one_shape_the_shapes_tried_give_one():
    samples = [dict.fromkeys("ab", normal(n, 2)) | {"c": normal(3)} for n in (1, 4, 4)]
    assert shapes_of_each(samples) == "(a 1x2), (a 4x2)"


@pytest.mark.parametrize(
    ("name", "node", "expected"),
    [
        ("x_lengths", "Cast<to = 1>(x_lengths)", {7}),
        ("seq_len", "Cast<to = 1>(seq_len)", {7}),
        ("stolen", "Cast<to = 1>(stolen)", {1}),
        ("length", "Gather(table, length)", {0}),
    ],
)
def test_lengths_span_their_sequences(name, node, expected):
    graph = f"(float[n, 80, t] x, int64[n] {name}) => (float[n] y) {{ y = {node} }}"
    case = load_case(parse(graph, table=normal(1)), None, {"n": 3, "t": 7})
    assert set(case.samples[0][name].tolist()) == expected
