"""Turn jobs into calls on `portable.library`, in this process or another Python.

All that needs the ONNX model's graph is done on this side.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto

from trt_bisect.backends import kernels, trt_parser
from trt_bisect.backends.base import Capabilities, EnterPhase, Job, Run
from trt_bisect.backends.trt_settings import Settings, arithmetic, as_options
from trt_bisect.errors import BisectError
from trt_bisect.graph import Graph
from trt_bisect.graph.profiles import admitting, spanning
from trt_bisect.graph.trivial import trivial_model
from trt_bisect.loading.calibration import Calibration, tensor_names
from trt_bisect.portable.build import Build
from trt_bisect.portable.engine import BF16_BITS
from trt_bisect.portable.library import Library
from trt_bisect.portable.stopwatch import Stopwatch
from trt_bisect.tensors import BFLOAT16, Array, Profile, Tensors, cast, widened

_PLAIN_SERVING = {"cuda_graph": False, "contexts": 1}


class Client:
    def __init__(
        self, library: Library, settings: Settings, worker: int, log: Callable[[str], object]
    ) -> None:
        self._library, self._log = library, log
        facts = library.start(as_options(settings), worker, trivial_model().SerializeToString())
        self.capabilities = _capabilities(settings, facts)

    def build(self, settings: Settings, job: Job, enter: EnterPhase) -> Run | None:
        build = self._library.begin(as_options(settings), job.kernels, job.warm)
        model = ModelProto.FromString(job.model)
        if settings.engine is not None:
            enter("run")
            ends = build.load(unfused=False)
            _check_ends(ends, model.graph, str(settings.engine))
            return _runner(build, replace(job, specialised=False), ends["inputs"], lambda x: None)
        enter("parse")
        folder = None if job.is_spilled else job.folder
        if job.survey:
            trt_parser.survey(job.as_given(), lambda part: build.parse(part, folder))
            return None
        if errors := build.parse(job.as_given(), folder):
            raise trt_parser.failure(errors, model.graph.node)
        if job.until == "parse":
            return None
        enter("build")
        if cache := _build(build, settings, job, model):
            return lambda sample, timed: {"cache": np.frombuffer(cache, "u1")}
        if self.capabilities.cannot_run or job.until == "build":
            return None
        enter("run")
        ends = build.load(unfused=job.unfused, keeps_plan=job.specialised)
        if settings.verbose or job.unfused:
            for line in kernels.log_lines(build.inspect(), Graph(model)):
                self._log(line)
        declared = {each.name: each for each in model.graph.input}
        return _runner(
            build, job, ends["inputs"], lambda x: admitting(job.profiles, declared, x) or [0]
        )


def _build(build: Build, settings: Settings, job: Job, model: ModelProto) -> bytes | None:
    ranged = build.ranged_inputs()
    return build.build(
        [_complete(profile, ranged, job) for profile in job.profiles or [{}]],
        fp32_tensors(model, settings.fp32_nodes),
        unfused=job.unfused,
        cache=_cache_for(model, settings),
        samples=map(widened, job.samples) if settings._scales == "wanted" else None,
    )


def fp32_tensors(model: ModelProto, fp32_nodes: Sequence[str]) -> dict[str, list[str]]:
    """Name the tensors by which `portable.network.keep_in_fp32` finds the layers of those nodes."""
    wide = [node for node in model.graph.node if node.name in fp32_nodes]
    return {
        "written": [name for node in wide for name in node.output],
        "operands": [name for node in wide for name in node.input],
    }


def _complete(profile: Profile, ranged: Mapping[str, bool], job: Job) -> Profile:
    """What the profile leaves out is taken from the samples."""
    result = {}
    for name, by_value in ranged.items():
        if name in profile:
            result[name] = profile[name]
        elif by_value:
            given = [tuple(sample[name].ravel().tolist()) for sample in job.samples]
            result[name] = spanning(given[0], given)
        else:
            result[name] = (job.samples[0][name].shape,) * 3
    return result


def _cache_for(model: ModelProto, settings: Settings) -> bytes | None:
    """Only the whole model reads the cache. A subgraph gets its tensors' ranges by name."""
    found = settings._scales
    if not isinstance(found, Calibration) or not found.cache:
        return None
    names = tensor_names(Graph(model))
    is_whole = found.scales.keys() <= names and found.tensor_count == len(names)
    return found.cache if is_whole else None


def _runner(
    build: Build,
    job: Job,
    kinds: Mapping[str, str],
    profiles_for: Callable[[Tensors], list[int] | None],
) -> Run:
    """Make the function that runs a sample.

    Many runs of one take turns on both sets of kernels, and in each profile that admits it. A
    latency is that of the specialised kernels.
    """
    last: Tensors | None = None
    specialised, turn = False, 0

    def run(sample: Tensors, timed: Stopwatch) -> Tensors:
        nonlocal last, specialised, turn
        takes_turn = sample is last and len(job.runs) > 1
        last, turn = sample, turn + 1 if takes_turn else 0
        specialised = not specialised if takes_turn else bool(job.timed or job.specialised)
        anew = takes_turn and specialised and job.specialised
        fed = {name: _plain(sample[name], kind) for name, kind in kinds.items()}
        outputs, timed.seconds = build.run(
            fed, profiles_for(sample), timed.enabled, specialised, anew, turn
        )
        return {n: x.view(BFLOAT16) if x.dtype == BF16_BITS else x for n, x in outputs.items()}

    return run


def _plain(array: Array, kind: str) -> Array:
    """In one of NumPy's own types."""
    if kind == "BF16":
        return cast(array, BFLOAT16).view(BF16_BITS)
    return array if array.dtype.type.__module__ == "numpy" else cast(array, np.float32)


def _check_ends(ends: Mapping[str, Mapping[str, str]], graph: GraphProto, path: str) -> None:
    unknown = ends["inputs"].keys() - {value.name for value in graph.input}
    lacking = {value.name for value in graph.output} - ends["outputs"].keys()
    if differing := unknown | lacking:
        raise BisectError(
            f"{path} and the model differ in {sorted(differing)}. "
            "Give the model that the engine was built from."
        )


def _capabilities(settings: Settings, facts: Mapping[str, Any]) -> Capabilities:
    # These may depend on the release, and are now decided.
    settings = replace(settings, **{name: facts["settings"][name] for name in ("fp16", "bf16")})
    found = settings._scales if isinstance(settings._scales, Calibration) else None
    is_here = settings.python is None
    if settings._only_builds and not facts["cannot_run"]:
        facts = {**facts, "cannot_run": "--build-only was given"}
    environment = facts["environment"] | ({} if is_here else facts["system"])
    # The command is left out of reports, since it names the user's machines.
    details = ", ".join([facts["gpu"] or "no GPU", *replace(settings, python=None)._settings()])
    decisive = (
        "environment",
        "settings",
        "plugin_digests",
        "timings_digest",
        "switches",
        "cannot_run",
    )
    identity = (
        *(facts[key] for key in decisive),
        found and found.cache,
        settings.python,
    )
    return Capabilities(
        f"{environment['tensorrt']} ({details})",
        arithmetic(settings),
        facts["cannot_run"],
        name="TensorRT",
        takes_any_model=settings.engine is None,
        shows_unfused=facts["shows_unfused"],
        specialises=facts["specialises"] and settings.specialize,
        may_calibrate=settings.int8,
        scales=found.scales if found else {},
        has_inner_scales=bool(found and found.has_inner_scales),
        has_dummy_scales=settings._scales == "dummy" and not settings.configure,
        timing="one enqueue and synchronise, with the buffers already on the GPU",
        verbose={"verbose": True},
        alternatives=facts["alternatives"],
        plainer=[{name: x} for name, x in _PLAIN_SERVING.items() if getattr(settings, name) != x],
        has_layer_precision=bool(settings.fp16 or settings.bf16 or found),
        fp32_nodes=settings.fp32_nodes,
        refused_tactics=settings.refused_tactics if facts["refuses_tactics"] else None,
        environment=environment,
        settings=facts["settings"],
        plugins=frozenset(facts["plugins"]),
        identity=repr(identity) if all(facts["plugin_digests"]) and not settings.engine else None,
        leaks=environment["tensorrt"].startswith("TensorRT 7."),
        newest_opset=facts["newest_opset"],
        most_workers=facts["most_workers"],
        timing_gpus=facts["timing_gpus"],
        free_device_bytes=facts["free_device_bytes"],
        memory_bytes=None if is_here else facts["memory_bytes"],
    )
