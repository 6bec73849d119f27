"""Refuse the tactic at fault, where no other form of the graph helps."""

import sys
from dataclasses import dataclass, replace

import onnx
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import chain, normal, parse
from trt_bisect.backends import kernels
from trt_bisect.trials.runner import Runner


@dataclass(frozen=True)
class WithTactics(targets.Compiled):
    """Whatever node writes one of the tensors in `faulty` gets that tactic, and is wrong."""

    faulty: tuple = ()
    refused_tactics: tuple = ()

    def _start(self, worker):
        return replace(super()._start(worker), refused_tactics=self.refused_tactics)

    def _build(self, job, enter):
        model, faulty = onnx.ModelProto.FromString(job.as_given()), dict(self.faulty)
        for node in list(model.graph.node):
            tactic = faulty.get(node.output[0])
            if tactic is None or tactic in self.refused_tactics:
                tactic = "0x0000"
            kernel = kernels.Kernel(node.name, "a name", [node.name])
            print(kernels.log_line(kernel, list(node.output), tactic), file=sys.stderr)
            if tactic != "0x0000":
                targets.corrupt(model, node.name)
        return super()._build(replace(job, model=model.SerializeToString()), enter)


def test_the_tactics_of_two_faults_are_both_refused():
    target = WithTactics(targets.healthy, faulty=(("t0", "0xa1"), ("t3", "0xb2")))
    found = tb.bisect(chain(), normal(2, 8), target=target).workaround
    assert sorted(found.target.refused_tactics) == ["0xa1", "0xb2"]
    assert "IAlgorithmSelector" in found.description and found.model == chain()


@pytest.mark.parametrize("value", [7, 0, "sm80_gemm", ["0x"]])
def test_a_tactic_must_be_a_value(value):
    with pytest.raises(tb.BisectError, match="TacticValue"):
        tb.TensorRT(refused_tactics=value)


def test_tensorrt_rtx_has_no_selector(rtx):
    with pytest.raises(tb.BisectError, match="Drop refused_tactics"):
        tb.bisect(chain(), target=tb.TensorRT(refused_tactics="0x1"))


@pytest.mark.gpu
def test_tensorrt_then_chooses_another(tensorrt):
    if not tensorrt.startswith(("TensorRT 8", "TensorRT 10")):
        pytest.skip(f"needs an algorithm selector: {tensorrt}")
    graph = "(float[1, 16, 32, 32] x) => (float[1, 16, 30, 30] y) { y = Conv(x, w) }"
    model, inputs, refused = parse(graph, 13, w=normal(16, 16, 3, 3)), normal(1, 16, 32, 32), []
    with Runner(tb.TensorRT(tactic_sources=["CUBLAS"], verbose=True)) as runner:
        for _ in range(3):
            outcome = runner.run(model, [{"x": inputs}], options={"refused_tactics": refused[:]})
            (tactic,) = kernels.tactics_at("Y", outcome.log)
            assert tactic not in refused
            refused.append(tactic)
