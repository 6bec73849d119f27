import copy
import inspect
import json
import subprocess
import sys

import pytest

import trt_bisect as tb
from tests.models import ONLY_LOCATE, text
from tests.targets import AtEach, healthy, is_op
from trt_bisect import pytorch

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
nn = torch.nn


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(4, 4)

    def forward(self, x):
        scores = self.query(x) @ x.transpose(1, 2)
        return (scores.softmax(-1) @ x).transpose(1, 2).reshape(x.shape[0], 2, -1)


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Tanh(), nn.Sigmoid()

    def forward(self, x):
        return self.up(x) if x.sum() > 0 else self.down(x)


class Net(nn.Module):
    def __init__(self, *blocks):
        super().__init__()
        self.blocks = nn.Sequential(*blocks)

    def forward(self, x):
        return self.blocks(x)


class Nested(nn.Module):
    def forward(self, pair, *, scale=1.0, extra=None):
        pair[0].add_(1)
        total = (pair[0] + pair[1]) * scale + extra["bias"]
        return {"total": total, "parts": (pair[0].relu(), None, pair[1].tanh())}


def line_of(function, words):
    lines, first = inspect.getsourcelines(function)
    return first + next(n for n, line in enumerate(lines) if words in line)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_a_fault_ends_at_a_line_and_a_model_that_works(tmp_path):
    net = Net(nn.Linear(4, 4), Attention()).eval()
    target, profile = AtEach(is_op("Softmax")), {"batch": (1, 2, 4)}
    report = tb.bisect(net, randn(1, 3, 4), profile=profile, target=target)
    source, line = report.culprit.source, line_of(Attention.forward, "softmax")
    assert (source.file, source.line, source.module) == (__file__, line, "blocks.1")
    assert f"test_modules.py:{line}" in text(report).partition("In your code, that is")[2]
    assert report.workaround.model.graph.input[0].type.tensor_type.shape.dim[0].dim_param
    assert json.loads(report.to_json())["workaround"]["sources"][0]["line"] == line
    assert "trt_bisect_model" not in report.to_json() + report._repr_html_()
    assert "The export agrees with PyTorch" in text(report)


def test_a_branch_that_tracing_fixes_is_the_fault_of_the_export():
    net = Net(nn.Conv1d(2, 2, 1, bias=False), nn.BatchNorm1d(2), Gate(), nn.Linear(5, 3)).eval()
    report = tb.bisect(net, randn(1, 2, 5), target=AtEach(is_op("Conv")))
    assert (report.verdict, report.culprit, report.builds) == ("inconclusive", None, 0)
    assert "The export is at fault" in text(report) and "submodule 'blocks.2'" in text(report)
    assert f"{line_of(Gate.forward, 'x.sum()')}" in text(report).partition("for a constant")[2]


def test_nested_arguments_and_outputs_and_nothing_is_changed():
    pair = (randn(2, 3), randn(2, 3))
    before = copy.deepcopy(pair)
    inputs = ((pair,), {"scale": 2.0, "extra": {"bias": randn(3).numpy()}})
    report = tb.bisect(Nested().eval(), inputs, target=healthy)
    assert report.verdict == "match" and "pair_0 2x3, pair_1 2x3, extra_bias 3" in text(report)
    assert {"total", "parts_0", "parts_2"} <= {layer.tensor for layer in report.layers}
    assert all(map(torch.equal, pair, before))


def test_training_mode_gets_a_warning_and_stays(caplog):
    net = Net(nn.BatchNorm1d(4), nn.Dropout())
    state, random = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    assert tb.bisect(net, randn(3, 4), target=healthy, **ONLY_LOCATE).verdict == "match"
    assert "training mode" in caplog.text and all(x.training for x in net.modules())
    assert all(torch.equal(x, state[name]) for name, x in net.state_dict().items())
    assert torch.equal(random, torch.get_rng_state())


def test_a_probe_follows_changes_to_the_module():
    net, x = Net(nn.Linear(4, 4), nn.Tanh()).eval(), randn(2, 4)
    first = tb.probe(net, x, start="blocks.0", target=healthy)
    net.blocks[0].weight.data *= 2
    second = tb.probe(net, x, start="blocks.0", target=healthy)
    assert (first.verdict, [each.module for each in first.layers]) == ("match", ["blocks.1"])
    assert second.values("output").actual == pytest.approx(net(x).detach().numpy(), abs=1e-5)


class Unexportable(nn.Module):
    def forward(self, x):
        return torch.linalg.eigvalsh(x @ x.T)


@pytest.mark.parametrize(
    ("module", "inputs", "words"),
    [
        (Unexportable(), (3, 3), "cannot be exported.*eig.*Replace that op"),
        (nn.Linear(4, 4), (2, 5), "fails on the example inputs"),
        (nn.Linear(4, 4), None, "needs example inputs"),
        (Nested(), {}, r"do not fit forward\(pair, scale, extra\)"),
    ],
)
def test_what_cannot_be_exported_says_why(module, inputs, words):
    with pytest.raises(tb.BisectError, match=words):
        tb.bisect(module.eval(), randn(*inputs) if inputs else inputs, target=healthy)


def test_nothing_of_ours_imports_pytorch():
    code = "import sys, trt_bisect.cli, trt_bisect.trials.worker; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("opset", [11, 13, 16])
def test_an_old_parser_gets_an_opset_that_it_knows(opset):
    module = Net(nn.Linear(4, 4), nn.LayerNorm(4)).eval()
    exported = pytorch.export(module, torch.ones(2, 4), None, opset)
    assert exported.model.opset_import[0].version == opset
    assert "LayerNormalization" not in {node.op_type for node in exported.model.graph.node}
    assert exported.notes == [
        f"The module was traced with opset {opset}, which this TensorRT knows."
    ]


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4)

    def forward(self, x, mask):
        return (self.mix(x) * mask[..., None]).sum(1)


def axes_of(model):
    dims = (value.type.tensor_type.shape.dim for value in model.graph.input)
    return [[each.dim_param or each.dim_value for each in shape] for shape in dims]


@pytest.mark.parametrize(
    ("length", "naming"),
    [(6, {}), (4, {"x": ("batch", "seq", None), "mask": ("batch", "seq")})],
    ids=["by its size", "by the user"],
)
def test_a_profile_names_its_own_dimensions_and_the_export_can_be_shipped(length, naming):
    module, inputs = Masked().eval(), (torch.randn(2, length, 4), torch.ones(2, length))
    profile = {"batch": (1, 2, 3), "seq": (2, length, 9)} | naming
    report = tb.bisect(module, inputs, profile=profile, target=healthy)
    assert report.verdict == "match"
    assert axes_of(report.model) == [["batch", "seq", 4], ["batch", "seq"]]
    x, mask = torch.randn(3, 9, 4), torch.ones(3, 9)
    feed, ranges = {"x": x.numpy(), "mask": mask.numpy()}, {"x": [x.shape] * 3}
    (result,) = healthy(report.model, feed, ranges | {"mask": [mask.shape] * 3}).values()
    assert torch.allclose(torch.from_numpy(result), module(x, mask), atol=1e-5)


def test_a_dimension_that_two_axes_could_be_is_not_guessed():
    inputs = torch.randn(1, 4, 4), torch.ones(1, 4)
    with pytest.raises(tb.BisectError, match=r"Name the axes .* \(None, None, 'seq'\)"):
        tb.bisect(Masked().eval(), inputs, profile={"seq": (2, 4, 9)}, target=healthy)


def test_a_module_is_swept():
    inputs = torch.randn(2, 6, 4), torch.ones(2, 6)
    swept = tb.sweep(Masked().eval(), {"seq": (2, 6, 9)}, inputs=inputs, target=healthy)
    assert swept.verdict == "match" and len(swept.points) > 3
    profile = {"input": ((1, 4), (2, 4), (5, 4))}
    assert tb.sweep(nn.Linear(4, 2).eval(), profile, target=healthy).verdict == "match"
    with pytest.raises(tb.BisectError, match="example inputs"):
        tb.sweep(Masked().eval(), {"seq": (2, 6, 9)}, target=healthy)


def test_axes_that_are_equal_in_every_sample_get_one_name():
    class Two(nn.Module):
        def forward(self, keys, values, other):
            return keys.sum(0) + values.sum(0) + other.sum(0)

    samples = [(torch.randn(n, 2), torch.randn(n, 2), torch.randn(9 - n, 2)) for n in (3, 5)]
    keys, values, other = axes_of(tb.bisect(Two().eval(), samples, target=healthy).model)
    assert keys == values != other
