import copy
import inspect
import pickle

import pytest

import trt_bisect as tb
from tests.targets import healthy

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
nn = torch.nn


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4)

    def forward(self, x, past=None, *, scale=1.0):
        x = x.mul_(scale) if past is None else torch.cat([past["keys"], x], 1)
        return self.mix(x).tanh()


def generate(step):
    keys = step(torch.ones(1, 3, 4), scale=2.0)
    for _ in range(20):
        keys = step.forward(keys[:, -1:], past={"keys": keys})
    return keys


def test_each_kind_of_call_to_a_module_gets_a_verdict():
    step, other = Step().eval(), Step()
    before = dict(vars(Step))
    with torch.inference_mode():
        with tb.record(step) as recording:
            result = generate(step)
            generate(other), generate(copy.deepcopy(step)), pickle.dumps(step)
            assert list(inspect.signature(step.forward).parameters) == ["x", "past", "scale"]
        assert torch.equal(result, generate(step))
    assert dict(vars(Step)) == before
    prompt, cached = recording
    (x,), keywords = prompt.inputs[0]
    assert (x == 1).all() and keywords == {"scale": 2.0} and prompt.profile is None
    assert cached.calls == 20 and cached.profile["past_keys"][::2] == ((1, 3, 4), (1, 22, 4))
    for each in recording:
        report = tb.bisect(each.model, each.inputs, profile=each.profile, target=healthy)
        assert each.model is step and report.verdict == "match"


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_transformer_stays_on_its_fast_path():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 5, 8)
    with torch.no_grad():
        with tb.record(encoder.layers[0], encoder) as recording:
            result = encoder(x)
        assert torch.equal(result, encoder(x))
    assert [each.name for each in recording] == ["TransformerEncoder", "TransformerEncoderLayer"]


def test_an_argument_that_always_changes_does_not_fill_the_memory(caplog):
    step = Step()
    with tb.record(step) as recording:
        for number in range(100):
            step(torch.ones(1, 1, 4), scale=float(number))
    assert len(recording) == 8 and caplog.text.count("make it a tensor") == 1
