"""What `portable/` and the saved scripts ask of TensorRT is in the real bindings of 10 and 11."""

import contextlib
import ctypes
import functools
import importlib
import io
import re

import numpy as np
import pytest

import trt_bisect as tb
from tests.models import ROOT
from tests.portable import uses
from tests.portable.bindings import RELEASES, with_bindings
from trt_bisect.backends.trt_settings import as_options
from trt_bisect.portable import cuda, engine, network, options, setup
from trt_bisect.portable.build import Toolkit
from trt_bisect.portable.releases import is_legacy
from trt_bisect.report.scripts.engine import Session

MODULES = [f"portable.{x.stem}" for x in sorted(ROOT.glob("trt_bisect/portable/[!_]*.py"))]
MODULES.append("report.scripts.engine")
MODULES.remove("portable.job_object")  # It imports on Windows alone, and has no TensorRT.
# The others call C libraries, whose functions no class lists.
HAS_TENSORRT = re.compile(r"\b(trt|engine)[.,]|portable\.releases")
# Uses whose check lies in the user's process, each with what a release must have to get there.
CHECKED_EARLIER = {
    # `options.checked` refuses int8 without its flag.
    "BuilderFlag.INT8": [
        "Build: int8_calibrator",
        "Build: set_calibration_profile",
        "_read_cache: int8_calibrator",
        "_read_cache: set_dynamic_range",
        "feeding: IInt8EntropyCalibrator2",
    ],
    # No job asks for these unless the library has reported "shows_unfused".
    "INetworkDefinition.mark_unfused_tensors_as_debug_tensors": [
        "Build: mark_unfused_tensors_as_debug_tensors",
        "Engine: unfused_tensors_debug_state",
    ],
    # `Contexts.make` calls this back only with a runtime cache.
    "IRuntimeConfig.create_runtime_cache": ["_load: deserialize"],
    # `setup.capabilities` gives none to choose without this enum.
    "ComputeCapability.__members__": [
        "set_flags: num_compute_capabilities",
        "set_flags: set_compute_capability",
    ],
}
SLIPS = """
def chains(trt):
    flags = trt.BuilderFlag
    return flags.TF32, flags.FP16, trt.Loger
def objects(trt, builder, layer, other):
    made = builder.create_builder_config()
    made.get_flag, made.optimization_level, layer.precision, other.set_shap, other.set_shape
    layer.num_inputs = 1
def guarded(trt, config):
    if hasattr(config, "algorithm_selector") and config.algorithm_selector:
        only_then(config)
    if not is_legacy(trt):
        return
    return config.max_workspace_size
def only_then(config):
    return config.int8_calibrator
def wrong_guard(trt):
    return trt.BuilderFlag.BF16 if hasattr(trt.BuilderFlag, "DIRECT_IO") else trt.Unreached
def subclass(trt):
    class Allocator(trt.IOutputAllocator):
        def notify_shape(self): ...
        def notify_shapes(self): ...
"""


def lacking_in_portable(trt):
    """Give what is lacking with no check, and the entries of the table that were needed."""
    modules = [importlib.import_module(f"trt_bisect.{name}") for name in MODULES]
    sources = {x.__name__: (ROOT / x.__file__).read_text(encoding="utf-8") for x in modules}
    found = uses.lacking(trt, [(sources[x.__name__], vars(x)) for x in modules])
    named = {f"{x.unit}: {x.name}": x for x in found if HAS_TENSORRT.search(sources[x.module])}
    unreached = {
        use
        for needed, each in CHECKED_EARLIER.items()
        if not hasattr(getattr(trt, needed.partition(".")[0], None), needed.partition(".")[2])
        for use in each
    }
    return [x for name, x in named.items() if name not in unreached], list(named.keys() & unreached)


@functools.cache
def survey(release):
    return with_bindings(release, lacking_in_portable)


@pytest.mark.parametrize("release", RELEASES)
def test_every_name_that_can_be_reached_exists(release):
    assert survey(release)[0] == [], "Put it behind hasattr(), or add it to CHECKED_EARLIER."


def test_each_exception_is_still_needed():
    needed = {use for release in RELEASES for use in survey(release)[1]}
    assert needed == {use for each in CHECKED_EARLIER.values() for use in each}


def lacking_in_slips(trt):
    namespace = {"__name__": "slips", "is_legacy": is_legacy}
    return [each.name for each in uses.lacking(trt, [(SLIPS, namespace)])]


@pytest.mark.parametrize(
    ("release", "more"), [("10.3", ()), ("11.4", ("FP16", "BF16", "precision"))]
)
def test_a_slip_is_found_and_a_guarded_name_is_not(release, more):
    always = ("Loger", "optimization_level", "set_shap", "num_inputs", "notify_shapes")
    assert set(with_bindings(release, lacking_in_slips)) == {*always, *more}


def set_up_for_dla(trt):
    def fp16(**given):
        wanted = options.Options(**as_options(tb.TensorRT(dla_core=0, **given)))
        return options.resolved(trt, wanted, False).fp16

    flags = network.dla_flags(trt, {"fp32_nodes": []}, True)
    return [each.name for each in flags], fp16(), fp16(int8=True), fp16(strongly_typed=True)


@pytest.mark.parametrize(
    ("release", "flags", "fp16"),
    [("10.3", ["PREFER_PRECISION_CONSTRAINTS", "DIRECT_IO"], True), ("11.4", ["DIRECT_IO"], False)],
)
def test_dla_gets_only_the_flags_that_the_release_has(release, flags, fp16):
    assert with_bindings(release, set_up_for_dla) == [flags, fp16, False, False]


def start_without_cuda(trt):
    session, said = Session(trt, {"has_hook": False}, []), []
    for start in (lambda: Toolkit(trt, []), lambda: session.build(None, {}, {})):
        with pytest.raises(tb.BisectError) as caught:
            start()
        said.append(str(caught.value))
    return *said, setup.why_no_builder(trt, "", 12)


@pytest.mark.parametrize("release", ["10.3", "10.16"])  # 11's logger has another layout.
def test_a_builder_that_cannot_start_gives_the_logged_cause(release):
    in_library, in_script, with_driver = with_bindings(release, start_without_cuda)
    assert "could not start: CUDA initialization failure with error: 35." in in_library
    assert "could not start: see the log" in in_script
    assert "CUDA 12 or earlier, such as the package tensorrt-cu12" in with_driver


def listen(trt):
    """Show the real listener tensors that get their values only as the stream is awaited."""
    memory, calls = np.zeros(2, "f4"), []

    def driver(function, *arguments):
        calls.append(function)
        if function == "cuMemcpyDtoH":
            ctypes.memmove(*arguments)
        elif arguments == (7,):
            memory[:] = 1, 2

    cuda._call, listener = driver, engine._listener(trt)
    listener.seen, host, device = {}, trt.TensorLocation.HOST, trt.TensorLocation.DEVICE
    shown = (("a", host, trt.float32), ("b", device, trt.float32), ("c", host, trt.fp8))
    with contextlib.redirect_stderr(io.StringIO()) as log:
        for name, location, kind in shown:
            memory[:] = 0
            listener.process_debug_tensor(
                memory.ctypes.data, location, kind, trt.Dims([2]), name, 7
            )
    return {name: x.tolist() for name, x in listener.seen.items()}, calls, log.getvalue()


def test_the_listener_waits_reads_the_device_and_names_what_it_drops():
    seen, calls, log = with_bindings("11.4", listen)
    assert seen == {"a": [1, 2], "b": [1, 2]}
    assert calls == ["cuStreamSynchronize", "cuStreamSynchronize", "cuMemcpyDtoH"]
    assert log == f"{engine.NOTICE}The unfused tensor 'c' could not be read: NumPy has no FP8.\n"
