import numpy as np
import pytest

from tests.models import normal
from tests.rewrites.draws import Drawn, Fed, Weight, fed, floats, pick
from tests.rewrites.harness import assert_holds, checks, known_of, model_of, run
from trt_bisect.rewrites import rewritten
from trt_bisect.rewrites.ops import recurrent

FORMS = recurrent.explicit_states, recurrent.forward_only, recurrent.unrolled


def layer(rng):
    op, gates, count = pick(rng, ("LSTM", 4, 3), ("GRU", 3, 2), ("RNN", 1, 1))
    direction = pick(rng, None, "reverse", "bidirectional")
    sides, dtype = 1 + (direction == "bidirectional"), pick(rng, "f4", "f4", "f2")
    steps, batch, width, hidden = rng.integers(1, 4, 4).tolist()

    def weight(*shape):
        return pick(rng, Weight, Weight, Fed)(floats(rng, (sides, *shape), dtype) / 2)

    def state():
        return fed(rng, floats(rng, (sides, batch, hidden), dtype), [1])

    optional = [weight(2 * gates * hidden), rng.integers(1, steps + 1, batch, "i4"), state()]
    optional += [state(), weight(3 * hidden)] if op == "LSTM" else []
    x = fed(rng, floats(rng, (steps, batch, width), dtype), [0, 1])
    operands = [x, weight(gates * hidden, width), weight(gates * hidden, hidden)]
    operands += [pick(rng, None, each) for each in optional]
    activations = [pick(rng, "Sigmoid", "Tanh", "Relu") for _ in range(sides * count)]
    settings = {"hidden_size": hidden, "direction": direction}
    settings["activations"] = pick(rng, None, activations)
    settings["linear_before_reset"] = pick(rng, 0, 1) if op == "GRU" else None
    outputs = pick(rng, 1, 2 + (op == "LSTM"))
    return Drawn(op, operands, settings, pick(rng, 11, 14, 22), outputs)


test_time_first_layers = checks(*FORMS)(layer)


@checks(recurrent.time_first)
def test_layout(rng):
    """ONNX Runtime refuses layout=1, and ONNX's evaluator knows only the plainest layers."""
    op, gates = pick(rng, ("LSTM", 4), ("GRU", 3), ("RNN", 1))
    x = fed(rng, floats(rng, (*rng.integers(1, 4, 2), 2), "f4"), [0, 1])
    weights = [Weight(floats(rng, (1, 3 * gates, width), "f4")) for width in (2, 3)]
    return Drawn(op, [x, *weights], {"hidden_size": 3, "layout": 1}, 14, by_evaluator=True)


@pytest.mark.parametrize("form", [recurrent.time_first, *FORMS], ids=lambda form: form.name)
def test_batch_first_layers_equal_their_transposed_twins(form):
    for seed in range(12):
        drawn = layer(np.random.default_rng(seed))
        y, *states = run(*model_of(drawn))
        for slot in (0, 5, 6):
            if slot < len(drawn.operands) and (each := drawn.operands[slot]):
                drawn.operands[slot] = each.value.swapaxes(0, 1).copy()
        drawn.opset, drawn.attributes["layout"] = 14, 1
        model, feeds = model_of(drawn)
        if form.replacement(model, model.graph.node[0], known_of(model)):
            actual = run(rewritten(model, {"node": form}, known_of(model)), feeds)
            expected = [y.transpose(2, 0, 1, 3), *(each.swapaxes(0, 1) for each in states)]
            for got, want in zip(actual, expected, strict=True):
                np.testing.assert_allclose(got, want, 1e-4, 1e-5)
        else:
            assert form is not recurrent.time_first


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.name)
@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_a_sequence_may_be_empty(form, op, gates):
    weights = [Weight(normal(1, 2 * gates, 2, seed=seed)) for seed in (1, 2)]
    operands = [normal(3, 2, 2), *weights, None, np.int32([0, 2]), normal(1, 2, 2)]
    settings = {"hidden_size": 2, "direction": "reverse"}
    assert_holds(form, Drawn(op, operands, settings, outputs=2 + (op == "LSTM")))
