"""Flags of trtexec and Polygraphy that have no counterpart here.

One that leaves the engine as it is is passed over with a note. Any other is refused,
since the engine that is checked must be the one that the user gets.
"""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# By argparse's `nargs`.
_HARMLESS: dict[int | str, str] = {
    0: "--explicitBatch --buildOnly --skipInference --dumpOutput --dumpProfile --dumpLayerInfo "
    "--separateProfileRun --noDataTransfers --useSpinWait "
    "--noCudaGraph --noSpinWait --includeDataTransfers "
    "--dumpOptimizationProfile --dumpRawBindingsToFile --dumpRefit --dumpKernelText --exposeDMA "
    "--useManagedMemory --timeDeserialize --timeRefit --monitorMemory --asyncFileReader "
    "--noCompilationCache --errorOnTimingCacheMiss --explicitPrecision "
    "--noBuilderCache --validate --fail-fast --use-subprocess",
    1: "--saveEngine --exportOutput --exportProfile --exportTimes --exportLayerInfo --iterations "
    "--warmUp --duration --avgRuns --percentile --idleTime --sleepTime "
    "--profilingVerbosity --nvtxMode --save-engine --save-inputs --save-outputs --save-results "
    "--tempdir --tempfileControls --persistentCacheRatio --allocationStrategy "
    "--saveDebugTensors --saveAllDebugTensors "
    "--save-timing-cache --warm-up --model-type "
    # These sway the choice of kernels, but so does the noise in any build's timings.
    "--avgTiming --minTiming",
    "+": "--trt-outputs --onnx-outputs",
}
_REFUSED = {
    "--batch --maxBatch": "Give the batch size in --shapes.",
    "--loadRefOutputs --load-outputs --load-results": "Use `trt-bisect compare`.",
    "--data-loader-script --val-range --seed": "Save the inputs in a file, and give --load-inputs.",
    "--providers --execution-providers": "Give --reference cpu or --reference cuda.",
    "--dynamicPlugins --setPluginsToSerialize": "Give the library as --plugins.",
    "--profile --useProfile": "For several profiles, repeat --trt-min-shapes and its kin.",
    "--minShapesCalib --optShapesCalib --maxShapesCalib --calibProfile": (
        "Give samples of that shape as --calibration-data, or your cache as --calib."
    ),
    "--markDebug": "To see inner tensors, use `trt-bisect probe --mark`.",
    "--markUnfusedTensorsAsDebugTensors": "Drop it: the search reads those where it needs them.",
    "--getPlanVersionOnly": "That needs no model, so run trtexec itself.",
    "--cpuOnly": "To build and run nothing, give --build-only.",
    "--useRuntime --leanDLLPath --weightStreamingBudget --refitFromOnnx": (
        "Engines are run as built, on the full runtime. Check the outputs of your own run with "
        "`trt-bisect compare`."
    ),
    "--safe --consistency --restricted --std --serialized --safetyPlugins --buildDLAStandalone "
    "--runtimePlatform --remoteAutoTuningConfig --stripWeights --stripAllWeights --weightless": (
        "Such an engine cannot be run here. Drop it to check an ordinary one, or check the "
        "outputs of yours with `trt-bisect compare`."
    ),
    "--reportCapabilityDLA": "Drop it, and give no --allowGPUFallback, to find what DLA refuses.",
    "--check-error-stat": "Drop it: each element is judged against what rounding can do to it.",
    "--fp8 --int4 --directIO --direct-io --preview --layerDeviceTypes "
    "--refit --versionCompatible --hardwareCompatibilityLevel --maxAuxStreams "
    "--vc --excludeLeanRuntime --ignoreParsedPluginLibs --allowWeightStreaming --heuristic "
    "--maxTactics --tilingOptimizationLevel --l2LimitForTiling --distributiveIndependence "
    "--decomposableAttentions --setBuildRoute "
    "--preview-features --refittable --version-compatible --hardware-compatibility-level "
    "--max-aux-streams --load-tactics --trt-config-script": (
        "It can change the engine, so check your built one with --loadEngine, or set it in Python "
        "with tb.TensorRT(configure=...)."
    ),
}
_LIBRARY = re.compile(r"[^-].*\.(so(\.\d+)*|dll)", re.IGNORECASE)
_PROGRAMS = ("trtexec", "polygraphy")
_OTHER_TOOLS = ("check", "convert", "data", "debug", "inspect", "plugin", "surgeon", "template")


class _PassOver(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        namespace.passed_over = [*namespace.passed_over, flag]


def without_program(words: list[str]) -> list[str]:
    """A pasted line may begin with its program's name."""
    is_program = len(words) > 1 and Path(words[0]).name.removesuffix(".exe") in _PROGRAMS
    return words[1:] if is_program else words


def one_plugin_each(words: list[str]) -> list[str]:
    """Polygraphy takes several libraries after one `--plugins`. The model may follow them too."""
    result: list[str] = []
    for word in words:
        is_further = result[-2:-1] == ["--plugins"] and _LIBRARY.fullmatch(word)
        result += ["--plugins", word] if is_further else [word]
    return result


def add_harmless(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--onnxrt", action="store_true", help=argparse.SUPPRESS)  # Always so.
    for nargs, flags in _HARMLESS.items():
        parser.add_argument(
            *flags.split(),
            action=_PassOver,
            nargs=nargs,
            dest="passed_over",
            default=[],
            help=argparse.SUPPRESS,
        )


def refusal(first_word: str, flags: Sequence[str]) -> str | None:
    if first_word in _OTHER_TOOLS and not Path(first_word).is_file():
        return (
            f"Of Polygraphy's tools only `run` is understood, not `{first_word}`. "
            "Run `trt-bisect MODEL`, which compares, reduces and looks for a workaround."
        )
    remedies = {flag: remedy for flags, remedy in _REFUSED.items() for flag in flags.split()}
    return next((f"{x} is not supported. {remedies[x]}" for x in flags if x in remedies), None)
