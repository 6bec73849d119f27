"""Say what a narrow type costs, and what a repair wins back."""

import math
import shlex
from collections.abc import Iterator
from typing import Any

from trt_bisect.judge.difference import SHIPPABLE
from trt_bisect.report import words
from trt_bisect.search.remedy import Accuracy, Figure, Fix, Repair, ScaleCheck

_MOST_NAMED = 5


def paragraphs(found: Accuracy, target: str) -> Iterator[tuple[str, str]]:
    against = "the reference" if found.conversion is None else "the original"
    over = f"Over {found.samples} samples, the" if found.samples > 1 else "The"
    yield "Accuracy", f"{over} outputs have {_how_good(found.before)}, against {against}."
    if found.conversion is None:
        return
    split = f"By itself, on the reference, the converted model is off by {found.conversion:.2g}."
    if found.added is None:
        yield "Conversion", f"{split} {words.capitalised(target)} could not run it here."
    else:
        yield (
            "Conversion",
            f"{split} {words.capitalised(target)} differs from that by {found.added:.2g}.",
        )
    is_spared = not found.before.breach and found.conversion > SHIPPABLE > found.before.error
    if is_spared:
        yield (
            "Elsewhere",
            f"That first figure is with each tensor held in its own type. Here {target} does "
            "better, most likely by computing in wider ones. Another runtime or build may not.",
        )
    if (found.before.breach or is_spared) and (steps := _steepest(found)):
        yield "Lost at", words.listed([f"'{n}' ({a:.2g} to {b:.2g})" for n, a, b in steps]) + "."


def on_scales(found: ScaleCheck) -> Iterator[tuple[str, str]]:
    poor = [
        f"'{x.tensor}' reaches {x.largest:.3g} and has a range of {x.limit:.3g}, which "
        f"{'clips it' if x.limit < x.largest else 'is too coarse'} (relative error {x.loss:.2g})"
        for x in found.poor
    ]
    if poor:
        yield (
            "Poor scales",
            f"{words.listed(poor)}. Correct the cache, or calibrate on such inputs. "
            "Until then, a defect could hide behind that error.",
        )
    if found.lacking:
        names = words.listed([f"'{name}'" for name in found.lacking])
        yield "No scale", f"{names}. The layers at these tensors cannot run in INT8."


def scales_as_data(found: ScaleCheck) -> dict[str, Any]:
    return {"poor": [each._asdict() for each in found.poor], "lacking": list(found.lacking)}


def what_was_shown(fix: Fix, repair: Repair) -> Iterator[str]:
    gain = f"{_how_good(repair.after)}, where they had {_how_good(repair.before)}"
    if fix.samples:
        shapes = words.shapes_of_each(fix.samples)
        yield f"With this change the outputs are within the tolerance, tested at {shapes}."
        yield f"They have {gain}."
    else:
        yield "With this change the whole model builds. Its values could not be checked here."
        yield f"As the reference emulates them, the outputs have {gain}."
    if repair.has_margin:
        yield "As emulated, that leaves a margin for other samples."
    if repair.is_minimal:
        yield f"No node can be dropped from that list{' and keep it' * repair.has_margin}."
    if repair.against_fp32 and repair.against_fp32 > 1:
        yield f"It is SLOWER than the model in FP32: {repair.against_fp32:.2f} times as long."
    narrow, products = repair.narrow_products
    if products and not fix.changes[-1].unquantised and not fix.changes[-1].rescaled:
        # Under a flag, TensorRT 8 may give a whole region FP32 for the sake of one layer.
        stay = "may stay" if "fp32_nodes" in fix.options else "stay"
        yield f"{narrow} of {products} matrix products and convolutions {stay} narrow."
    if names := fix.options.get("fp32_nodes"):
        pairs = shlex.quote(",".join(f"{name}:fp32" for name in names))
        shell = " in a Unix shell" if pairs.startswith("'") else ""  # Windows quotes otherwise.
        yield (
            f"For trtexec{shell}: --precisionConstraints=obey --layerPrecisions={pairs} "
            f"--layerOutputTypes={pairs}. In Python, for each such layer: "
            "layer.precision = trt.float32; layer.set_output_type(0, trt.float32); and once: "
            "config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS). The proof also set any "
            "unnamed layers that the parser makes of those nodes, so an engine from these flags is "
            "unchecked: give it as --loadEngine."
        )


def as_data(found: Accuracy) -> dict[str, Any]:
    return {
        "samples": found.samples,
        "error": found.before.error,
        "score": found.before.score,
        "conversion_error": found.conversion,
        "target_error": found.added,
        "is_emulated": found.is_emulated,
        "lost_at": [name for name, _, _ in _steepest(found)],
    }


def repair_as_data(repair: Repair) -> dict[str, Any]:
    figures = {"before": repair.before, "after": repair.after}
    return {key: {"error": x.error, "score": x.score} for key, x in figures.items()} | {
        "is_minimal": repair.is_minimal,
        "has_margin": repair.has_margin,
        "against_fp32": repair.against_fp32,
    }


def _how_good(figure: Figure) -> str:
    error = f"a relative error of up to {figure.error:.2g}"
    error = error if figure.error < math.inf else "NaN, inf or another shape"
    return error if figure.score is None else f"{error} and a score of {figure.score:.4g}"


def _steepest(found: Accuracy) -> list[tuple[str, float, float]]:
    """The nodes that take the error furthest above what their operands had, and the two errors."""
    steps = [(n, found.inherited.get(n, 0.0), error) for n, error in found.along.items()]
    steps = sorted((x for x in steps if x[2] > 1.5 * x[1]), key=lambda x: x[1] - x[2])
    return [x for x in steps[:_MOST_NAMED] if x[2] - x[1] >= min(steps[0][2] - steps[0][1], 1) / 20]
