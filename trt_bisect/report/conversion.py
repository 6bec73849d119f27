"""Say what `convert` has made of a model."""

from collections.abc import Iterator, Sequence
from typing import Any

from trt_bisect.backends.base import Capabilities
from trt_bisect.graph import Graph
from trt_bisect.report import sources, words
from trt_bisect.search.remedy import Conversion
from trt_bisect.search.result import Result

_NEXT = "Save report.model with onnx.save, or give -o FILE, and build that with no precision flag."


def next_step(result: Result, usual: str) -> str:
    found = result.conversion
    if not found or result.verdict != "match":
        return usual
    return "Keep the FP32 model, which is faster here." if _is_slower(found) else _NEXT


def paragraphs(found: Conversion, graph: Graph, target: Capabilities) -> Iterator[tuple[str, str]]:
    name, (narrow, products) = found.precision.upper(), found.narrow_products
    said = [f"The model for {name} has the same inputs and outputs."]
    if products:
        said.append(f"{narrow} of {products} matrix products and convolutions are in {name}.")
    yield "Converted", " ".join(said)
    if found.wide:
        error = found.plain_error or 0
        how = f"a relative error of {error:.2g}" if error < float("inf") else "NaN or inf"
        why = "They need it for the tolerance, or for room in the type's range."
        without = f"With none, the emulation gives {how}."
        yield "Kept wide", f"{_nodes(found.wide, graph)}. {why} {without}"
    if found.unconverted:
        why = f"they have no standard form in {name}, or compute sizes or indices"
        yield "Left in FP32", f"{_nodes(found.unconverted, graph)}, because {why}."
    if found.latencies:
        then, now = (f"{1e3 * seconds:.3g} ms" for seconds in found.latencies)
        text = f"A run takes {now}, and {then} in FP32"
        text += ", so the converted model is SLOWER." if _is_slower(found) else "."
        yield "Latency", f"{text} The FP32 engine has a relative error of {found.fp32_error:.2g}."
    else:
        yield "Latency", "It was not measured, so the model may be no faster than in FP32."
    settings = target.settings or {}
    if settings.get("product") == "tensorrt" and not settings["strongly_typed"]:
        yield "Types", "This TensorRT chose its own types. From 10, give strongly_typed=True."


def as_data(found: Conversion, graph: Graph) -> dict[str, Any]:
    then, now = found.latencies or (None, None)
    return {
        "precision": found.precision,
        "nodes": list(found.wide),
        "sources": sources.as_data(graph, found.wide),
        "unconverted": list(found.unconverted),
        "narrow_products": found.narrow_products[0],
        "products": found.narrow_products[1],
        "plain_error": found.plain_error,
        "fp32_error": found.fp32_error,
        "seconds": now,
        "seconds_in_fp32": then,
    }


def _is_slower(found: Conversion) -> bool:
    return bool(found.latencies and found.latencies[1] > found.latencies[0])


def _nodes(names: Sequence[str], graph: Graph) -> str:
    """Give the count, one example, and the lines of the user's code if the export has them."""
    lines = sources.briefly(x for x in sources.of_nodes(graph, names) if x.file)
    where = f" (from {words.listed(lines)})" if lines else ""
    count = f"{len(names)} nodes, such as " if len(names) > 1 else ""
    return f"{count}'{names[0]}'{where}"
