"""Try each feature of a TensorRT on a small model, for `doctor`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from onnx import ModelProto, numpy_helper, parser
from onnx.reference import ReferenceEvaluator

from trt_bisect.backends import kernels
from trt_bisect.backends.base import Capabilities, Options, Phase
from trt_bisect.errors import BisectError
from trt_bisect.graph import types
from trt_bisect.graph.trivial import trivial_model
from trt_bisect.judge.failure_kinds import kind_of
from trt_bisect.prose import shortened
from trt_bisect.report.words import notices
from trt_bisect.tensors import Array, Profile, Tensors, format_shape
from trt_bisect.trials.budget import MachineFault
from trt_bisect.trials.outcome import Outcome
from trt_bisect.trials.runner import Runner

Status = Literal["works", "fails", "not run", "lacking"]

# All values are small whole numbers, which every precision holds. So a right result is exact, but
# for the order of a mean's sum, and a wrong one is off by far more than this.
_TOLERANCE = 0.01
# Enough for both of TensorRT-RTX's sets of kernels, and for each context to give a result.
_RUNS = range(4, 6)
_PLUGIN = "ROIAlign_TRT"
_PLANTED = "PlantedByDoctor"


@dataclass(frozen=True)
class Tried:
    name: str
    status: Status
    detail: str = ""


@dataclass(frozen=True)
class Feature:
    name: str
    graph: str
    """In ONNX's text syntax. It may read `w`, a square matrix."""
    options: Options = field(default_factory=dict)
    until: Phase = "run"
    samples: Sequence[Tensors] = ()
    """By default, two are made for an input `x` of a fixed shape."""
    profiles: Sequence[Profile] = ()
    unfused: bool = False
    is_offered: Callable[[Capabilities], bool] = lambda _: True
    may_be_refused: bool = False
    """Whether some releases are known to lack it."""
    builds_without_gpu: bool = True


def _numbers(*shape: int, seed: int = 0) -> Array:
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float32)


def _layer(kind: str = "float", more_outputs: str = "") -> str:
    return f"""({kind}[4, 16] x) => ({kind}[4, 16] y{more_outputs})
        {{ a = MatMul(x, w) b = Relu(a) y = Sub(b, x) }}"""


FEATURES = (
    Feature("build", _layer(), until="build"),
    Feature(
        "refusals",
        f"(float[4, 16] x) => (float[4, 16] y) {{ a = Neg(x) b = {_PLANTED}(a) y = Abs(b) }}",
        until="parse",
    ),
    Feature("run", _layer()),
    Feature("marking", _layer(more_outputs=", float[4, 16] a, float[4, 16] b")),
    Feature(
        "profiles",
        "(float[n, 16] x) => (float[n, 16] y) { a = Relu(x) y = Add(a, x) }",
        samples=[{"x": _numbers(rows, 16)} for rows in (1, 4, 8, 5)],
        profiles=[{"x": ((n, 16), (n + 1, 16), (n + 3, 16))} for n in (1, 5)],
    ),
    Feature(
        "shape inputs",
        "(float[4, 16] x, int64[2] s) => (float[h, w] y) { a = Neg(x) y = Reshape(a, s) }",
        samples=[{"x": _numbers(4, 16), "s": np.array(s, np.int64)} for s in ((8, 8), (4, 16))],
        profiles=[{"s": ((4, 4), (8, 8), (16, 16))}],
    ),
    Feature(
        "data-dependent shapes",
        "(float[4, 16] x) => (int64[2, n] y) { y = NonZero(x) }",
        may_be_refused=True,
    ),
    Feature("FP16 models", _layer("float16")),
    Feature("fp16=", _layer(), {"fp16": True}),
    Feature("bf16=", _layer(), {"bf16": True}),
    Feature(
        "unfused tensors",
        """(float[16, 16] x) => (float[16, 16] y)
        { a = MatMul(x, w) b = Sign(a) c = MatMul(w, b) d = Sign(c) y = MatMul(d, w) }""",
        unfused=True,
        is_offered=lambda can: can.shows_unfused,
    ),
    Feature("cuda_graph=", _layer(), {"cuda_graph": True}),
    Feature("contexts=", _layer(), {"contexts": 2}),
    # The parser gives this op to a plugin. On flat channels, all ways to sample a box agree.
    Feature(
        "plugins",
        """(float[1, 4, 8, 8] x) => (float[1, 4, 2, 2] y) {
            boxes = Constant<value = float[1, 4] {1, 1, 5, 5}>()
            pictures = Constant<value = int64[1] {0}>()
            y = RoiAlign<output_height = 2, output_width = 2>(x, boxes, pictures) }""",
        samples=[{"x": np.arange(1, 5, dtype=np.float32).repeat(64).reshape(1, 4, 8, 8)}],
        is_offered=lambda can: _PLUGIN in can.plugins,
        builds_without_gpu=False,  # The plugin asks for the device as it is made.
    ),
)


def try_each(runner: Runner, features: Sequence[Feature] = FEATURES) -> Iterator[Tried]:
    """Try the features in turn. The runner replaces a worker that has crashed or hung."""
    for feature in features:
        try:
            status, detail = _try(runner, feature)
        except BisectError as error:
            status, detail = "fails", str(error)
        except MachineFault as fault:
            status, detail = "not run", f"The check {fault}."
        yield Tried(feature.name, status, shortened(" ".join(detail.split())))


def _try(runner: Runner, feature: Feature) -> tuple[Status, str]:
    if not feature.is_offered(runner.capabilities):
        return "lacking", "This release does not offer it."
    if runner.capabilities.cannot_run and not feature.builds_without_gpu:
        return "not run", "It needs a GPU even to build."
    if feature.options:
        try:  # An option that the release lacks is refused before any parsing.
            runner.run(trivial_model(), [], [], feature.options, until="parse")
        except BisectError as error:
            return "lacking", str(error).partition(". ")[0] + "."
    model, samples = _case(feature)
    outcome = runner.run(
        model,
        samples,
        feature.profiles,
        feature.options,
        runs=_RUNS,
        unfused=feature.unfused,
        until=feature.until,
    )
    failure = outcome.failure
    if _PLANTED in feature.graph and (not failure or failure.stage == "parse"):
        return _judge_refusal(model, outcome)
    if failure and feature.may_be_refused and kind_of(failure, has_culprit=True) == "limit":
        return "lacking", "This release refuses it."
    if failure:
        return "fails", f"In the {failure.phase} step: {failure.message}"
    if feature.until != "run":
        return "works", ""
    if runner.capabilities.cannot_run:
        return "not run", "It builds, and no engine can run here."
    if fault := next(_faults(model, samples, outcome), None):
        return "fails", fault
    if feature.unfused and not _shows_inner_tensors(model, outcome):
        return "not run", "The outputs are right, and this engine showed no other tensor."
    return "works", ""


def _case(feature: Feature) -> tuple[ModelProto, Sequence[Tensors]]:
    model = parser.parse_model(f'<ir_version: 7, opset_import: ["" : 13]> doctor {feature.graph}')
    x = types.declared(model.graph.input[0])
    for node in model.graph.node:
        node.name = f"{node.op_type}_{node.output[0]}"
    if any("w" in node.input for node in model.graph.node):
        model.graph.initializer.append(
            numpy_helper.from_array(_numbers(16, 16, seed=9).astype(x.dtype), "w")
        )
    shape = [size or 1 for size in x.dims or ()]
    made = [{"x": _numbers(*shape, seed=seed).astype(x.dtype)} for seed in range(2)]
    return model, feature.samples or made


def _judge_refusal(model: ModelProto, outcome: Outcome) -> tuple[Status, str]:
    """Judge a model with an op that nothing has. To refuse that node is the right result."""
    planted = [node.op_type for node in model.graph.node].index(_PLANTED)
    if not outcome.failure:
        return "fails", "An op that does not exist was parsed."
    if outcome.failure.node is None:
        return "lacking", "The parser does not say which node it refuses, so a search takes longer."
    if outcome.failure.node != planted:
        return "fails", "The refusal of a made-up op was put down to another node."
    return "works", ""


def _faults(model: ModelProto, samples: Sequence[Tensors], outcome: Outcome) -> Iterator[str]:
    """Yield a sentence for each thing that is wrong with the runs."""
    yield from notices(outcome.log)
    evaluator = ReferenceEvaluator(model)
    for sample, first, again in zip(samples, outcome.results, outcome.reruns, strict=True):
        expected = map(np.asarray, evaluator.run(None, sample))
        for name, want in zip(evaluator.output_names, expected, strict=True):
            for got in (each.get(name) for each in (first, again.furthest) if each is not None):
                if got is None or got.shape != want.shape:
                    yield f"The output '{name}' is missing, or is not {format_shape(want.shape)}."
                elif wrong := (~np.isclose(got, want, rtol=0, atol=_TOLERANCE)).sum():
                    yield f"The output '{name}' has {wrong} of {want.size} values wrong."


def _shows_inner_tensors(model: ModelProto, outcome: Outcome) -> bool:
    """Say whether a run gave a tensor that a kernel writes, and that is no output."""
    written = {name for _, writes in kernels.in_log(outcome.log) for name in writes}
    return bool(written & outcome.results[0].keys() - {x.name for x in model.graph.output})
