"""The export is blamed only if it is at fault, and then never at an innocent submodule."""

from types import SimpleNamespace

import pytest

import trt_bisect as tb
from tests.models import ONLY_LOCATE, text
from tests.targets import AtEach, healthy, is_op

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
nn, functional = torch.nn, torch.nn.functional

X = torch.randn(2, 8, generator=torch.Generator().manual_seed(0))


class Step(nn.Module):
    def __init__(self, eager, exported=None):
        super().__init__()
        self.eager, self.exported = eager, exported or eager

    def forward(self, *tensors):
        return (self.exported if torch.onnx.is_in_onnx_export() else self.eager)(*tensors)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Tanh(), nn.Sigmoid()

    def forward(self, x):
        x = self.first(x)
        return self.second(x * 2 if x.sum() > 0 else x)


def checked(module, inputs=X):
    return tb.bisect(module.eval(), inputs, target=healthy, **ONLY_LOCATE)


@pytest.mark.parametrize(
    "faulty",
    [
        Step(lambda x: x / x.abs().max() if x.abs().max() > 4 else x),
        Step(lambda x: x, lambda x: x * 1.003),
        Branching(),
    ],
    ids=["no nodes", "slightly off", "between its children"],
)
def test_the_submodule_after_the_fault_is_not_blamed(faulty, capfd):
    torch.manual_seed(0)
    report = checked(nn.Sequential(nn.Linear(8, 8, bias=False), faulty, nn.Linear(8, 8)))
    assert report.verdict == "inconclusive" and "first at the submodule '1'." in text(report)
    assert "Exported graph" not in capfd.readouterr().out


def test_a_branch_in_the_models_own_forward():
    assert "look at its own forward" in text(checked(Branching()))


def test_equal_values_may_be_sorted_in_any_order():
    report = checked(Step(lambda x: x.round().argsort(descending=True)), X.repeat(1, 8))
    assert report.verdict == "match"


def test_values_that_the_user_never_feeds_get_only_a_note():
    report = checked(Step(torch.relu, torch.abs), X.abs())
    assert report.verdict == "match" and "only if you feed such inputs" in text(report)


def test_dropout_that_stays_on_is_undefined():
    assert checked(Step(functional.dropout), X.repeat(8, 8)).verdict == "undefined"


def test_padded_tokens_in_a_stock_transformer():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
    inputs = {"src": X[None], "src_key_padding_mask": torch.tensor([[False, True]])}
    assert "The export agrees with PyTorch" in text(checked(encoder, inputs))
    assert torch.backends.mha.get_fastpath_enabled()


def test_samples_must_share_what_is_no_tensor():
    with pytest.raises(tb.BisectError, match="differ in 'tensors_1'"):
        checked(Step(torch.mul), [(X, 2.0), (X, 3.0)])


def test_a_probe_notices_a_change_inside_a_config():
    config, target = SimpleNamespace(is_tanh=False), AtEach(is_op("Tanh"))
    module = Step(lambda x: x.tanh() if config.is_tanh else -x).eval()
    assert tb.probe(module, X, target=target).verdict == "match"
    config.is_tanh = True
    assert tb.probe(module, X, target=target).verdict == "wrong"


@pytest.mark.parametrize(
    ("eager", "exported", "words"),
    [
        (torch.tanh, lambda x: x[:, :2], "has the shape 2x2, not 2x8"),
        (lambda x: x.relu().sqrt(), torch.sqrt, "has NaN or inf on one side only"),
        (lambda x: x.long() + 10**6, lambda x: x.long() + 10**6 + 9, "a relative error of 9e-06"),
    ],
)
def test_a_difference_that_the_relative_error_hardly_shows(eager, exported, words):
    report = checked(Step(eager, exported))
    assert report.verdict == "inconclusive" and words in text(report)


def test_a_branch_on_a_size_inside_the_profile_is_a_fault_of_the_export():
    module = Step(lambda x: x * 2 if x.shape[1] % 2 else x + 1).eval()
    profile = {"tensors_0": ((2, 8), (2, 8), (2, 16))}
    report = tb.bisect(module, X, profile=profile, target=healthy, **ONLY_LOCATE)
    assert report.verdict == "inconclusive"
    assert "On inputs of the shapes tensors_0 2x9, 'output' has a relative error" in text(report)
    even = [{"tensors_0": (2, 10)}]
    assert tb.bisect(module, X, profile=profile, shapes=even, target=healthy).verdict == "match"


def on_images(function):
    profile = {"tensors_0": ((1, 1, 16, 16), (2, 1, 32, 32), (4, 1, 64, 64))}
    x = torch.randn(2, 1, 32, 32, generator=torch.Generator().manual_seed(0))
    return tb.bisect(Step(function).eval(), x, profile=profile, target=healthy, **ONLY_LOCATE)


def test_the_export_is_compared_at_every_shape_that_the_engine_gets():
    report = on_images(lambda x: (x.mT if x.shape[2] > x.shape[3] else x).relu())
    assert report.verdict == "inconclusive" and "1x1x64x16" in text(report)


@pytest.mark.parametrize(
    ("factor", "verdict", "said"), [(2, "match", "two axes equal"), (3, "inconclusive", "x32x64")]
)
def test_axes_that_the_exporter_has_tied_are_set_apart(factor, verdict, said):
    report = on_images(lambda x: x * (2 if x.shape[2] == x.shape[3] else factor))
    assert report.verdict == verdict and said in text(report)


def test_a_nearest_element_that_rounding_decides_is_no_fault_of_the_export():
    report = on_images(lambda x: functional.interpolate(x, size=(24, 24)))
    assert report.verdict == "match" and "has no one right result there" in text(report)


def test_a_mask_stays_as_long_as_the_past_and_the_new_tokens_together():
    module = Step(
        lambda past, new, mask: torch.cat([past, new], 1) * mask[:, : past.shape[1] + new.shape[1]],
        lambda past, new, mask: torch.cat([past, new], 1) * mask,
    )
    ranges = {"tensors_0": (2, 5, 9), "tensors_1": (2, 3, 6), "tensors_2": (4, 8, 15)}
    profile = {name: [(2, size) for size in sizes] for name, sizes in ranges.items()}
    inputs = X[:, :5], X[:, 5:], X.abs()
    report = tb.bisect(module.eval(), inputs, profile=profile, target=healthy, **ONLY_LOCATE)
    assert report.verdict == "match" and "The export agrees with PyTorch" in text(report)
    assert "tensors_0 2x3, tensors_1 2x3, tensors_2 2x6" in text(report)


def test_a_convolution_with_a_batch_norm_folded_in_keeps_its_own_source():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3)

        def forward(self, x):
            x = self.conv(x)
            return self.norm(x)

    module, x = nn.Sequential(Block()).eval(), X[None]
    options = {"target": AtEach(is_op("Conv")), **ONLY_LOCATE}
    source = tb.bisect(module, x, **options).culprit.source
    assert (source.module, source.line) == ("0.conv", Block.forward.__code__.co_firstlineno + 1)

    model = torch.onnx.export(module, (x,), dynamo=True, verbose=False).model_proto
    source = tb.bisect(model, **options).culprit.source
    assert (source.module, source.line) == ("0.conv", None)


def test_an_overflow_in_pytorch_itself_is_no_fault_of_the_export():
    x = X.half()
    x[0, 0] = 300
    report = checked(Step(lambda x: x * x / 100), x)
    assert "The export is at fault" not in text(report)
    assert "overflows in PyTorch itself" in text(report)
