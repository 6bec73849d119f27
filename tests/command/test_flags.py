"""Lines from people's shell history mean what they meant there."""

import shlex

import pytest

import trt_bisect as tb
from trt_bisect.command import building, foreign, parsers
from trt_bisect.loading.samples import Recipe


def read(line):
    return parsers.run_parser().read(shlex.split(line))


@pytest.mark.parametrize(
    ("line", "options"),
    [
        (
            "--onnx=model.onnx --saveEngine=model.trt --explicitBatch --workspace=4096 --fp16 "
            "--verbose",
            {"workspace": "4096", "fp16": True, "verbose": True},
        ),
        (
            "--saveEngine m.trt model.onnx --memPoolSize=workspace:1.5G --noTF32 --warmUp=9 "
            "--tacticSources=-CUDNN,+CUBLAS",
            {"workspace": "1.5G", "tf32": False, "tactic_sources": ["-CUDNN", "+CUBLAS"]},
        ),
        (
            "model.onnx --trt --onnxrt --workspace 1e9 --trt-outputs mark all --tactic-sources",
            {"workspace": "1000000000B", "tf32": False, "tactic_sources": []},
        ),
        (
            "model.onnx --trt --tf32 --pool-limit workspace:2K --builder-optimization-level 1 "
            "--strongly-typed",
            {"workspace": "2048B", "optimization_level": 1, "strongly_typed": True},
        ),
        (
            "--onnx=model.onnx --pi --enablePluginOverride --noCompilationCache --tempdir=/t",
            {"parser_flags": ["-NATIVE_INSTANCENORM", "ENABLE_PLUGIN_OVERRIDE"]},
        ),
        (
            "model.onnx --plugin-instancenorm --onnx-flags adjust_for_dla",
            {"parser_flags": "-native_instancenorm,+ADJUST_FOR_DLA"},
        ),
        ("model.onnx --useDLACore=0", {"dla_core": 0}),
        ("--onnx=model.onnx --noCudaGraph --noSpinWait --includeDataTransfers", {}),
        (
            "--plugins a.so lib/b.so.1 c.dll model.onnx",
            {"plugins": ("a.so", "lib/b.so.1", "c.dll")},
        ),
    ],
)
def test_the_engine(line, options):
    args = read(line)
    assert (args.model or args.onnx) == "model.onnx"
    assert building.target(args) == tb.TensorRT(**options)


@pytest.mark.parametrize(
    "line",
    [
        "--minShapes=a:0:1x3,s: --optShapes=\"'a:0':2x3,s:scalar\" --maxShapes=a:0:4x3,s:",
        "--minShapes=a:0:1x3,s: --shapes=a:0:2x3,s: --maxShapes=a:0:4x3,s:",
        "--trt-min-shapes a:0:[1,3] s:[] --trt-opt-shapes 'a:0:[2, 3]' --trt-max-shapes a:0:4x3",
    ],
)
def test_the_profile(line):
    assert building.profiles(read(f"m {line}")) == [
        {"a:0": ((1, 3), (2, 3), (4, 3)), "s": ((), (), ())}
    ]


def test_polygraphys_repeated_flags_are_several_profiles():
    line = "m --trt-min-shapes x:[1] --trt-max-shapes x:[4] --trt-min-shapes x:[5]"
    assert building.profiles(read(line)) == [{"x": ((1,), (1,), (4,))}, {"x": ((5,),) * 3}]


def test_the_inputs():
    args = read(r"""m --optShapes=a:0:2 --shapes=a:0:3 --loadInputs="'a:0':C:\a.bin,b/c:0:b" """)
    files = {"a:0": r"C:\a.bin", "b/c:0": "b"}
    assert building.inputs(args, has_opt=True) == Recipe({"a:0": (3,)}, files)
    assert building.inputs(read("m --load-inputs a b"), has_opt=False) == ["a", "b"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "MODEL --onnx is required"),
        ("m --minshapes=x:1", "but there is --minShapes"),
        ("m --batch=4", "Give the batch size in --shapes"),
        ("--load-tactics c m", "It can change the engine"),
        ("m --vc", "It can change the engine"),
        ("m --layerPrecisions=a", "as NAME:TYPE"),
        ("m --sparsity=force", "overwrites weights"),
        ("debug reduce m --check true", "only `run` is understood"),
        ("m --atol y:1e-3", "one number for all outputs"),
        ("m --memPoolSize=workspace:1,dlaSRAM:1", "only workspace"),
        ("m --shapes=1x3", "write '1x3' as NAME:"),
        ("m --loadInputs=x.bin", "as NAME:FILE"),
    ],
)
def test_a_bad_flag_gets_one_line(line, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        read(line)
    (said,) = capsys.readouterr().err.splitlines()
    assert message in said


@pytest.mark.parametrize(("size", "warns"), [("4096MiB", True), ("4GB", True), ("4096M", False)])
def test_a_pool_size_that_trtexec_reads_as_bytes_gets_a_warning(size, warns, caplog):
    assert building.target(read(f"m.onnx --memPoolSize=workspace:{size}")).workspace == size
    assert (f"trtexec reads {size} as {size.rstrip('MGiB')} bytes" in caplog.text) == warns


def test_the_flags_of_a_repair_can_be_pasted_back():
    layers = "a:fp32,'b:0':fp32"
    words = ["m", "--fp16", "--precisionConstraints=obey"]
    words += [f"--layerPrecisions={layers}", f"--layerOutputTypes={layers}"]
    assert building.target(parsers.run_parser().read(words)).fp32_nodes == ("a", "b:0")


def test_each_flag_of_trtexec_10_3_and_10_16_is_taken_or_refused_with_a_remedy():
    names = """
        allocationStrategy allowGPUFallback allowWeightStreaming avgRuns avgTiming best bf16
        buildDLAStandalone builderOptimizationLevel calib calibProfile consistency device directIO
        dumpLayerInfo dumpOptimizationProfile dumpOutput dumpProfile dumpRawBindingsToFile dumpRefit
        duration dynamicPlugins errorOnTimingCacheMiss excludeLeanRuntime exportLayerInfo
        exportOutput exportProfile exportTimes exposeDMA fp16 fp8 getPlanVersionOnly
        hardwareCompatibilityLevel help idleTime ignoreParsedPluginLibs infStreams inputIOFormats
        int4 int8 iterations layerDeviceTypes layerOutputTypes layerPrecisions leanDLLPath
        loadEngine loadInputs markDebug maxAuxStreams maxShapes maxShapesCalib memPoolSize minShapes
        minShapesCalib noBuilderCache noCompilationCache noDataTransfers noTF32 onnx optShapes
        optShapesCalib outputIOFormats percentile persistentCacheRatio pi pluginInstanceNorm plugins
        precisionConstraints preview profile profilingVerbosity refit restricted runtimePlatform
        safe saveDebugTensors saveEngine separateProfileRun serialized setPluginsToSerialize shapes
        skipInference sleepTime sparsity staticPlugins std streams stripAllWeights stripWeights
        stronglyTyped tacticSources tempdir tempfileControls threads timeDeserialize timeRefit
        timingCacheFile useCudaGraph useDLACore useManagedMemory useProfile useRuntime useSpinWait
        vc verbose versionCompatible warmUp weightStreamingBudget weightless adjustForDLA
        asyncFileReader cpuOnly decomposableAttentions distributiveIndependence dumpKernelText
        enablePluginOverride l2LimitForTiling markUnfusedTensorsAsDebugTensors maxTactics
        monitorMemory refitFromOnnx remoteAutoTuningConfig reportCapabilityDLA safetyPlugins
        saveAllDebugTensors tilingOptimizationLevel uint8AsymmetricQuantizationDLA
    """
    unknown = {f"--{x}" for x in names.split()} - parsers.run_parser()._option_string_actions.keys()
    assert [flag for flag in unknown if not foreign.refusal("", [flag])] == []
