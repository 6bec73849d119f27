"""Targets made of ONNX Runtime and a planted fault. They test the search, not TensorRT."""

import ctypes
import time
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from trt_bisect.backends.base import Backend, Capabilities
from trt_bisect.graph import walk
from trt_bisect.graph.index import Graph


def healthy(model, inputs, profile):
    """Holds every test case to what TensorRT asks: a valid model, and inputs within the profile."""
    for value in model.graph.input:
        dims, shape = value.type.tensor_type.shape.dim, inputs[value.name].shape
        if not all(dim.HasField("dim_value") for dim in dims):
            low, usual, high = map(np.array, profile[value.name])
            assert all(low <= shape) and all(shape <= high), "outside the profile"
            assert all(low <= usual) and all(usual <= high), "profile out of order"
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(
        zip((each.name for each in session.get_outputs()), session.run(None, inputs), strict=True)
    )


def find(model, name):
    return next((node for node in model.graph.node if node.name == name), None)


def outputs(model):
    return {value.name for value in model.graph.output}


def is_dynamic(profile):
    return any(low != high for low, _, high in (profile or {}).values())


def is_fused(model, first, second):
    """Whether both nodes are there, with no output between them."""
    node = find(model, first)
    return bool(node and find(model, second) and outputs(model).isdisjoint(node.output))


def corrupt(model, name, scale=1.0, shift=0.75):
    """Make a node's first output `result * scale + shift`."""
    node = find(model, name)
    result, node.output[0] = node.output[0], f"{name}/true"
    for suffix, value in (("scale", scale), ("shift", shift)):
        model.graph.initializer.append(
            numpy_helper.from_array(np.float32(value), f"{name}/{suffix}")
        )
    model.graph.node.append(
        helper.make_node("Mul", [f"{name}/true", f"{name}/scale"], [f"{name}/scaled"])
    )
    model.graph.node.append(helper.make_node("Add", [f"{name}/scaled", f"{name}/shift"], [result]))


def segfault():
    ctypes.string_at(0)


def hang():
    time.sleep(600)


class Planting:
    """Plants its fault in the model, and lets its `base` run that."""

    def __call__(self, model, inputs, profile):
        self.plant(model, profile)
        return self.base(model, inputs, profile)


@dataclass
class Planted(Planting):
    """Goes wrong at `node`, or calls `effect` instead, whenever `when(model, profile)` holds."""

    node: str
    when: object = None
    effect: object = None
    scale: float = 1.0
    shift: float = 0.75
    base: object = healthy

    def plant(self, model, profile):
        if find(model, self.node) and (self.when is None or self.when(model, profile)):
            if self.effect:
                self.effect()
            corrupt(model, self.node, self.scale, self.shift)


@dataclass(frozen=True)
class BuiltEngine(Backend):
    """A function on the path that a built engine takes: it gets the whole model, and no other."""

    function: object

    def _start(self, worker):
        return Capabilities("a built engine", takes_any_model=False)

    def _build(self, job, enter):
        model, profile = job.as_given(), job.profiles[0] if job.profiles else None
        return lambda inputs, timed: timed(
            lambda: self.function(onnx.ModelProto.FromString(model), inputs, profile)
        )


@dataclass(frozen=True)
class Compiled(Backend):
    """A planted fault, on the path that TensorRT takes through the search.

    It parses, builds and runs in separate phases, runs one build many times, asks for several
    workers, and gets none of a function's controls. The fault strikes in `phase`.
    """

    fault: object
    phase: str = "build"
    precision: str = "fp32"

    def _start(self, worker):
        return Capabilities("a planted compiler", self.precision, most_workers=3)

    def _build(self, job, enter):
        profile, rest = job.profiles[0] if job.profiles else None, self.fault
        model = onnx.ModelProto.FromString(job.as_given())
        for phase in ("parse", "build"):
            enter(phase)
            while phase == self.phase and isinstance(rest, Planting):
                rest.plant(model, profile)
                rest = rest.base
        engine = model.SerializeToString()
        return lambda sample, timed: timed(
            lambda: rest(onnx.ModelProto.FromString(engine), sample, profile)
        )


@dataclass(frozen=True)
class FoldsNans(Backend):
    """Takes x - x for 0, unless its flag is set."""

    strict_nans: bool = False

    def _start(self, worker):
        return Capabilities("a folding compiler", alternatives=[{"strict_nans": True}])

    def _build(self, job, enter):
        model = onnx.ModelProto.FromString(job.as_given())
        for node in model.graph.node:
            if node.op_type == "Sub" and len(set(node.input)) == 1 and not self.strict_nans:
                zeros = helper.make_node("RandomUniformLike", node.input[:1], node.output, high=0.0)
                node.CopyFrom(zeros)
        return lambda sample, timed: healthy(model, sample, None)


def fused(first, second, **options):
    return Planted(second, lambda model, _: is_fused(model, first, second), **options)


def tf32(model, inputs, profile):
    """Cuts the operands of each product to TF32's 10 bits, as tensor cores do."""
    for name, value in (("two", 2), ("ten", 10), ("ln2", np.log(2)), ("tiny", 1e-30)):
        model.graph.initializer.append(numpy_helper.from_array(np.float32(value), f"tf32/{name}"))
    extra = []

    def emit(op, *operands):
        extra.append(helper.make_node(op, operands, [f"tf32/{len(extra)}"]))
        return extra[-1].output[0]

    for node in model.graph.node:
        if node.op_type in ("Conv", "Gemm", "MatMul"):
            for slot in (0, 1):
                size = emit("Abs", node.input[slot])
                power = emit(
                    "Floor", emit("Div", emit("Log", emit("Max", size, "tf32/tiny")), "tf32/ln2")
                )
                step = emit("Pow", "tf32/two", emit("Sub", power, "tf32/ten"))
                cut = emit("Mul", emit("Floor", emit("Div", size, step)), step)
                node.input[slot] = emit("Mul", cut, emit("Sign", node.input[slot]))
    model.graph.node.extend(extra)
    return healthy(model, inputs, profile)


def fp16(model, inputs, profile, spared=()):
    """Holds every FP32 tensor in FP16, as the FP16 builder flag may."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    floats = {each.name for each in graph.initializer if each.data_type == TensorProto.FLOAT}
    values = (*graph.input, *graph.value_info, *graph.output)
    floats |= {each.name for each in values if each.type.tensor_type.elem_type == TensorProto.FLOAT}
    extra = []

    def round_trip(source, result):
        half = f"fp16/{len(extra)}"
        extra.append(helper.make_node("Cast", [source], [half], to=TensorProto.FLOAT16))
        extra.append(helper.make_node("Cast", [half], [result], to=TensorProto.FLOAT))
        # As an output, ONNX Runtime cannot fold the pair away.
        model.graph.output.append(helper.make_tensor_value_info(half, TensorProto.FLOAT16, None))

    for node in model.graph.node:
        if node.name in spared or (spared and node.op_type == "Constant"):
            continue
        for names, is_input in ((node.input, True), (node.output, False)):
            for slot, name in enumerate(names):
                if name in floats:
                    names[slot] = f"fp16/{len(extra)}/wide"
                    round_trip(*((name, names[slot]) if is_input else (names[slot], name)))
    model.graph.node.extend(extra)
    return healthy(model, inputs, profile)


def fp16_with_clamped_weights(model, inputs, profile):
    constants = (node.attribute[0].t for node in model.graph.node if node.op_type == "Constant")
    for weight in (*model.graph.initializer, *constants):
        if weight.data_type == TensorProto.FLOAT:
            clamped = np.asarray(numpy_helper.to_array(weight).clip(-65504, 65504))
            weight.CopyFrom(numpy_helper.from_array(clamped, weight.name))
    return fp16(model, inputs, profile)


def strict_fp16(model, inputs, profile):
    """Holds each tensor in its own type, where ONNX Runtime would keep FP16 in FP32."""
    from onnx.reference import ReferenceEvaluator  # Slow to import, in every worker.

    evaluator = ReferenceEvaluator(model)
    with np.errstate(all="ignore"):
        return dict(zip(evaluator.output_names, evaluator.run(None, inputs), strict=True))


def summed_in_fp16(left, right, at_once):
    total = np.float16(0)
    with np.errstate(all="ignore"):
        for start in range(0, left.shape[-1], at_once):
            part = slice(start, start + at_once)
            total = (total + left[..., part].astype("f") @ right[part].astype("f")).astype(
                np.float16
            )
    return total


def feeds(model, first, second):
    """Whether the second node depends on the first, by any path."""
    source, sink = find(model, first), find(model, second)
    if not source or not sink:
        return False
    graph = Graph(model)
    return graph.position(first) in graph.ancestors([graph.position(second)])


def downstream(first, second, **options):
    return Planted(second, lambda model, _: feeds(model, first, second), **options)


def refuse():
    raise RuntimeError("internal error")


@dataclass
class AtEach(Planting):
    """Goes wrong, or calls `effect`, at each node for which `when(node, model, profile)` holds.

    It knows no names, so like a compiler it is right on a graph that says the same in other ops.
    """

    when: object
    effect: object = None
    shift: float = 0.75
    base: object = healthy

    def plant(self, model, profile):
        for name in [node.name for node in model.graph.node if self.when(node, model, profile)]:
            if self.effect:
                self.effect()
            corrupt(model, name, shift=self.shift)


@dataclass
class PastLength:
    """Goes wrong at `node` whenever the last axis of what it reads is longer than `length`."""

    node: str
    length: int

    def __call__(self, model, inputs, profile):
        if node := find(model, self.node):
            shape, size, is_long, share = (f"{self.node}/{x}" for x in range(4))
            result, node.output[0] = node.output[0], f"{self.node}/true"
            values = {
                "last": -1,
                "length": self.length,
                "wrong": np.float32(0.5),
                "right": np.float32(1),
            }
            model.graph.initializer.extend(
                numpy_helper.from_array(np.asarray(x), f"planted/{n}") for n, x in values.items()
            )
            model.graph.node.extend(
                helper.make_node(op, operands, [name])
                for op, operands, name in (
                    ("Shape", node.input[:1], shape),
                    ("Gather", [shape, "planted/last"], size),
                    ("Greater", [size, "planted/length"], is_long),
                    ("Where", [is_long, "planted/wrong", "planted/right"], share),
                    ("Mul", [node.output[0], share], result),
                )
            )
        return healthy(model, inputs, profile)


def scaling(op, factor=1.5):
    """Multiplies the result of each such op, in bodies too."""

    def target(model, inputs, profile):
        for graph in walk.nested_graphs(model.graph)[::-1]:
            for position, node in reversed(list(enumerate(graph.node))):
                if node.op_type == op:
                    result, node.output[0] = node.output[0], f"{node.output[0]}/true"
                    value = numpy_helper.from_array(np.float32(factor))
                    for each in (
                        helper.make_node("Mul", [node.output[0], f"{result}/k"], [result]),
                        helper.make_node("Constant", [], [f"{result}/k"], value=value),
                    ):
                        graph.node.insert(position + 1, each)
        return healthy(model, inputs, profile)

    return target


def is_op(*ops):
    return lambda node, *_: node.op_type in ops


@dataclass(frozen=True)
class WithFp16Flag(Backend):
    """Holds what each node reads and writes in FP16, but for the nodes that are named."""

    fp32_nodes: tuple = ()

    def _start(self, worker):
        names = tuple(self.fp32_nodes)
        return Capabilities("a flag", "fp16", has_layer_precision=True, fp32_nodes=names)

    def _build(self, job, enter):
        model, profile = job.as_given(), job.profiles[0] if job.profiles else None
        return lambda sample, timed: timed(
            lambda: fp16(onnx.ModelProto.FromString(model), sample, profile, self.fp32_nodes)
        )


@dataclass(frozen=True)
class BuildsOnly(Backend):
    def _start(self, worker):
        return Capabilities("a builder", cannot_run="it has no device")

    def _build(self, job, enter):
        return None


@dataclass(frozen=True)
class WithScales(Backend):
    """Rounds what each product reads to its INT8 scale, but for the nodes that are named."""

    scales: tuple = ()
    fp32_nodes: tuple = ()
    base: object = healthy

    def _start(self, worker):
        return Capabilities(
            "a calibrated compiler",
            has_layer_precision=True,
            fp32_nodes=tuple(self.fp32_nodes),
            scales=dict(self.scales),
            has_dummy_scales=not self.scales,
        )

    def _with_scales(self, scales):
        return {"scales": tuple((dict(self.scales) | scales).items())}

    def _build(self, job, enter):
        model, scales = onnx.ModelProto.FromString(job.as_given()), dict(self.scales)
        for node in list(model.graph.node):
            source = node.input[0]
            if node.op_type == "MatMul" and source in scales and node.name not in self.fp32_nodes:
                scale, zero, whole = (f"{node.name}/{word}" for word in ("step", "zero", "int8"))
                values = {scale: np.float32(scales[source]), zero: np.int8(0)}
                model.graph.initializer.extend(
                    map(numpy_helper.from_array, values.values(), values)
                )
                node.input[0] = f"{whole}/wide"
                # ONNX Runtime fuses nothing here, so the product stays in floats.
                model.graph.node.append(
                    helper.make_node("QuantizeLinear", [source, scale, zero], [whole])
                )
                model.graph.node.append(
                    helper.make_node("DequantizeLinear", [whole, scale, zero], node.input[:1])
                )
        engine = model.SerializeToString()
        return lambda sample, timed: timed(
            lambda: self.base(onnx.ModelProto.FromString(engine), sample, None)
        )
