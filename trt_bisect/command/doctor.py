"""Find out what is installed, and what is wrong with it."""

import json
import sys
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass
from importlib import metadata

from trt_bisect.backends.base import Backend, Capabilities
from trt_bisect.backends.onnx_runtime import OnnxRuntime
from trt_bisect.backends.probe import GpuProbe
from trt_bisect.backends.trt import TensorRT
from trt_bisect.command.features import Tried, try_each
from trt_bisect.errors import BisectError
from trt_bisect.graph.trivial import trivial_model
from trt_bisect.report.layout import text_table
from trt_bisect.report.record import this_system
from trt_bisect.trials.budget import MachineFault
from trt_bisect.trials.runner import Runner

FORMAT_VERSION = 1
_SECONDS = 120
_SECONDS_FOR_A_FEATURE = 60
_SHOWN = ("trt-bisect", "tensorrt", "onnx", "numpy", "cuda-", "nvidia-tensorrt")
# The members of each family write the same files.
_FAMILIES = (
    ("onnxruntime", "onnxruntime-gpu", "onnxruntime-openvino", "onnxruntime-directml"),
    tuple(f"tensorrt-cu{major}" for major in (11, 12, 13)),
    tuple(f"tensorrt-rtx-cu{major}" for major in (12, 13)),
)


@dataclass(frozen=True)
class Checkup:
    found: dict[str, str | None]
    packages: dict[str, str]
    problems: list[str]
    features: list[Tried]
    """Empty if TensorRT does not start."""

    def __str__(self) -> str:
        rows = [[f"{label}:", text or "none"] for label, text in self.found.items()]
        label = "packages here:" if "other_python" in self.found else "packages:"
        rows.append([label, ", ".join(f"{n} {v}" for n, v in self.packages.items())])
        findings = [f"Problem: {each}" for each in self.problems] or ["No problem was found."]
        tried = [[f"{each.name}:", each.status, each.detail] for each in self.features]
        features = text_table(tried) if tried else "No feature of TensorRT could be tried."
        return "\n".join([text_table(rows), "", features, "", *findings])

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2)


def examine(python: str | None = None) -> Checkup:
    """With `python`, TensorRT and the GPU are that one's."""
    named = ((_plain(each.metadata["Name"] or ""), each) for each in metadata.distributions())
    packages = dict(sorted((n, each.version) for n, each in named if n.startswith(_SHOWN)))
    problems = list(_clashes(packages))
    gpu = _try(GpuProbe(), problems) if python is None else None
    target, reference = (_try(x, problems) for x in (TensorRT(python=python), OnnxRuntime()))
    if (gpu or python) and target and target.cannot_run:
        problems.append(f"TensorRT can only parse and build, because {target.cannot_run}.")
    features = _features(TensorRT(python=python), problems) if target else []
    system = this_system()
    found = {
        "tensorrt": target.environment["tensorrt"] if target else None,
        "onnxruntime": reference.description if reference else None,
        "gpu": gpu.description if gpu else None,
    }
    if python and target:
        about = target.environment
        found["gpu"] = "; ".join(about[key] for key in ("gpu", "cuda", "driver") if key in about)
        found["other_python"] = f"{about['python']} on {about['os']}"
    if "onnxruntime-gpu" in packages and gpu and reference:
        cuda = _try(OnnxRuntime("cuda"), problems)
        found["cuda_provider"] = cuda.description if cuda else None
    found |= {"python": f"{system['python']} at {sys.executable}", "os": system["os"]}
    return Checkup(found, packages, list(dict.fromkeys(problems)), features)


def _features(backend: Backend, problems: list[str]) -> list[Tried]:
    with Runner(backend, _SECONDS_FOR_A_FEATURE) as runner:
        features = list(try_each(runner))
    if failing := [each.name for each in features if each.status == "fails"]:
        problems.append(
            f"These features fail here: {', '.join(failing)}. A search that uses one may mislead, "
            "so please paste this output into an issue for trt-bisect."
        )
    return features


def _plain(name: str) -> str:
    return name.lower().replace("_", "-")


def _clashes(packages: Collection[str]) -> Iterator[str]:
    for family in _FAMILIES:
        if len(present := [name for name in family if name in packages]) > 1:
            yield (
                f"{' and '.join(present)} are installed together, and overwrite each other's "
                f"files. Run `pip uninstall {' '.join(present)}`, then install one."
            )
    if {"tensorrt", "tensorrt-rtx"} <= set(packages):
        yield (
            "tensorrt and tensorrt-rtx are both installed, and only tensorrt is used. "
            "Give tensorrt-rtx an environment of its own."
        )


def _try(backend: Backend, problems: list[str]) -> Capabilities | None:
    """In a worker, since a broken library may crash on import."""
    try:
        with Runner(backend, _SECONDS) as runner:
            capabilities = runner.capabilities
            if failure := runner.run(trivial_model(), [], []).failure:
                problems.append(
                    f"{capabilities.description} fails on a model of one node, so reinstall it. "
                    f"It said: {failure.message}"
                )
            return capabilities
    except BisectError as error:
        problems.append(str(error))
    except MachineFault as fault:
        problems.append(f"The check of {type(backend).__name__} {fault}.")
    return None
