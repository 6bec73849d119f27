"""Find the tensors whose values FP16 has no room for."""

from collections.abc import Sequence

import numpy as np
from onnx import ModelProto, ValueInfoProto

from trt_bisect.graph import edit, types
from trt_bisect.graph.emitter import Emitter
from trt_bisect.graph.pairing import stored_weight
from trt_bisect.judge import ReferenceFailed
from trt_bisect.judge.emulation import ROOMY, narrow_format
from trt_bisect.search.accuracy.goal import MASK, Goal
from trt_bisect.tensors import FP16_MAX, FP16_SMALLEST_NORMAL, Tensors


def out_of_range(goal: Goal, model: ModelProto, samples: Sequence[Tensors]) -> set[str]:
    """Name the main graph's FP16 tensors that come too near an end of the range on any sample."""
    known, can = types.infer(model, samples[0]), goal.session.target.capabilities
    written = (
        name for node in model.graph.node if node.op_type != "Constant" for name in node.output
    )
    names = [name for name in written if narrow_format(known.get(name), can.precision) == "fp16"]
    try:
        runs = goal.on_reference(_with_peaks(edit.widen(model), names), samples) if names else []
    except ReferenceFailed:
        return set()
    peaks = zip(names, zip(*(run.values() for run in runs), strict=True), strict=False)
    # A mask of a model that is FP16 already lies at the very end of the range.
    is_mask = np.vectorize(lambda peak: FP16_MAX * 0.99 < peak < FP16_MAX * 1.01)
    found = {
        name
        for name, each in peaks
        if (max(each) >= ROOMY and not is_mask(each).all()) or 0 < max(each) < FP16_SMALLEST_NORMAL
    }
    for ours, theirs in goal.pairing.weights.items() if goal.source is not goal.graph else ():
        if narrow_format(known.get(ours), "fp32") == "fp16":
            old = stored_weight(goal.source, theirs)
            if old is not None and FP16_MAX < np.abs(old).max(initial=0) < MASK:
                found.add(ours)
    return found


def _with_peaks(model: ModelProto, names: Sequence[str]) -> ModelProto:
    """Make each tensor's largest size, its masks aside, the only outputs."""
    out, wanted = Emitter(edit.unused_prefix(model, "peak")), set(names)
    mask, zero = (out.emit_constant(x, np.float32) for x in (MASK, 0))
    peaks = {}
    for node in model.graph.node:
        out.nodes.append(node)
        for name in wanted.intersection(node.output):  # At once, so that it need not be held.
            size = out.emit("Abs", name)
            modest = out.emit("Where", out.emit("Less", size, mask), size, zero)
            peaks[name] = out.emit("ReduceMax", modest, keepdims=0)
    del model.graph.node[:], model.graph.output[:]
    model.graph.node.extend(out.nodes)
    model.graph.output.extend(ValueInfoProto(name=peaks[name]) for name in names)
    return model
