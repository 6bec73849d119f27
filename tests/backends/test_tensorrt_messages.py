"""A failure is reported by its cause, not by the noise around it."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import trt_bisect as tb
from tests import targets
from tests.models import ONLY_LOCATE, bisect_case, chain, locate, text
from trt_bisect.judge.failures import same_failure
from trt_bisect.portable.cuda import why_no_driver
from trt_bisect.portable.messages import cause_among, in_log
from trt_bisect.trials.outcome import Failure, Outcome

# In the words of TensorRT 8.2 to 10.13, with names and sizes of our own.
NEXT_NODE = "[V] =============== Computing costs for {ForeignNode[c...d]}"
SHORT = (
    "[W] UNSUPPORTED_STATE: Skipping tactic 0 due to insufficient memory on requested size of "
    "1073741824 detected for tactic 0x0000000000000000."
)
SHORT_IN_8_2 = (
    "[01/02/2022-10:00:00] [W] [TRT] Skipping tactic 0 due to insuficient memory on requested "
    "size of 4096 detected for tactic 0."
)
HARMLESS = SHORT.replace("tactic 0 ", "tactic 33 ").replace("0x00000", "0xa5a46")
ALLOCATOR = "[E] [defaultAllocator.cpp::allocate::31] Error Code 1: Cuda Runtime (out of memory)"
ALLOCATOR_IN_10_13 = ALLOCATOR.replace("out of memory", "In allocate at defaultAllocator.cpp:57")
REQUESTED = "[W] Requested amount of GPU memory (4096 bytes) could not be allocated."
OUT_OF_MEMORY = (
    "[E] [executionContext.cpp] Error Code 2: OutOfMemory (Requested size was 4096 bytes.)"
)
ASSERTION = "[E] Error Code 2: Internal Error (Assertion count > 0 failed.)"


def skipped(reason):
    return f"[E] Error Code: 9: Skipping tactic 0x0000000000000000 due to exception {reason}"


def no_tactic(node="{ForeignNode[a...b]}"):
    return (
        "[TRT] [E] IBuilder::buildSerializedNetwork: Error Code 10: Internal Error "
        f"(Could not find any implementation for node {node}.)"
    )


NO_BUFFER = skipped("[tunable_graph.cpp] autotuning: User allocator error allocating 9-byte buffer")
BAD_TYPE, BAD_VOLUME = skipped("Unexpected type in reset"), skipped("Assertion vol == 1 failed.")


def failure(*lines):
    return Failure("build", "build", cause_among(in_log("\n".join(lines))))


@pytest.mark.parametrize(
    ("lines", "words", "is_out_of_memory"),
    [
        ([SHORT, no_tactic(), ASSERTION], "size of 1073741824", True),
        ([SHORT_IN_8_2, no_tactic()], "size of 4096", True),
        ([HARMLESS, no_tactic("conv")], "tactic 33", True),
        ([ALLOCATOR, REQUESTED, NO_BUFFER, no_tactic()], "9-byte buffer", True),
        ([ALLOCATOR_IN_10_13, REQUESTED, OUT_OF_MEMORY], "OutOfMemory", True),
        (["[TensorRT] ERROR: Cuda Error in allocate: 2 (out of memory)"], "allocate", True),
        ([BAD_TYPE, no_tactic()], "Unexpected type", False),
        ([BAD_TYPE], "Unexpected type", False),
        ([SHORT, BAD_TYPE, no_tactic()], "Unexpected type", False),
        ([SHORT, ASSERTION], "count > 0", False),
        ([ALLOCATOR, REQUESTED, NO_BUFFER, ASSERTION], "count > 0", False),
        ([ALLOCATOR, NO_BUFFER, BAD_VOLUME, no_tactic()], "vol == 1", False),
        ([HARMLESS, no_tactic()], "any implementation", False),
        ([SHORT, NEXT_NODE, no_tactic()], "any implementation", False),
    ],
)
def test_the_cause_is_read_from_the_whole_log(lines, words, is_out_of_memory):
    found = failure(*lines)
    assert words in found.message
    assert found.is_out_of_memory == found.lacks_gpu_memory == is_out_of_memory


def test_a_log_with_no_error_has_no_cause():
    assert cause_among(in_log(f"chatter\n{SHORT}")) is None


def test_a_fault_is_known_by_its_cause_however_the_graph_is_cut():
    def cannot(operation):
        return skipped(f"Autotuner: no tactics to implement operation:\n {operation}")

    faults = [
        [failure(BAD_TYPE, no_tactic()), failure(HARMLESS, BAD_TYPE, no_tactic("PWN(PWN(a), b)"))],
        [failure(BAD_VOLUME, no_tactic()), failure(BAD_TYPE, BAD_VOLUME, no_tactic("a + b"))],
        [
            failure(cannot("1379: corrltn: s_4/y'_before_bias.1-(bf16[1,8]) | x'.1"), no_tactic()),
            failure(cannot("12: corrltn: y-(bf16[1,2][]so[]) | __mye7_in, w"), no_tactic()),
        ],
        [failure(cannot("12: fc: y-(bf16[1,2])"), no_tactic())] * 2,
        [
            failure(skipped(f"Dimensions are [1] and [{size},1]"), no_tactic())
            for size in ("cut_dim_0", "(# 1 (SHAPE state))")
        ],
        [failure(SHORT, no_tactic()), failure(ALLOCATOR_IN_10_13, OUT_OF_MEMORY)],
    ]
    for first in faults:
        for second in faults:
            assert same_failure(first[0], second[1], ["a", "b"]) == (first is second)


@dataclass
class Printing:
    """Fails as a function around TensorRT does, with the cause only in what it prints."""

    lines: list

    def __call__(self):
        print(*self.lines, sep="\n", file=sys.stderr)
        raise RuntimeError("no engine")


def test_two_compiler_faults_behind_one_error_are_two_causes():
    last = targets.Planted("T3", effect=Printing([BAD_TYPE, no_tactic()]))
    both = targets.Planted("T0", effect=Printing([BAD_VOLUME, no_tactic()]), base=last)
    report = locate(chain(), target=both)  # T0 and T3 have the same op.
    assert sorted(each.nodes for each in report.causes) == [["T0"], ["T3"]]
    assert "Unexpected type" in text(report) and "vol == 1" in text(report)


def test_an_error_that_holds_a_whole_log_is_reduced_to_its_cause():
    raised = Failure("run", "run", f"RuntimeError: {HARMLESS}\n{ASSERTION}\nchatter")
    assert Outcome(failure=raised).with_logged_cause().failure.message == ASSERTION[4:]


@dataclass
class Logging:
    """A hook that logs these lines and spoils the real build, while a file exists."""

    lines: list
    switch: Path

    def __call__(self, builder, network, config):
        import tensorrt_rtx as trt

        if self.switch.exists() and "T1" in [layer.name for layer in network]:
            levels = {"E": trt.Logger.ERROR, "W": trt.Logger.WARNING, "V": trt.Logger.VERBOSE}
            for line in (each.removeprefix("[TRT] ") for each in self.lines):
                builder.logger.log(levels[line[1]], line[4:])
            network.unmark_output(network.get_output(0))


@pytest.mark.parametrize(("between", "is_memory"), [([], True), ([NEXT_NODE], False)])
def test_a_shortage_of_memory_is_no_defect_and_is_not_cached(rtx, tmp_path, between, is_memory):
    (switch := tmp_path / "switch").touch()
    hook = Logging([SHORT, *between, no_tactic()], switch)
    options = {"target": tb.TensorRT(configure=hook), "cache": tmp_path / "cache"}
    data = json.loads(locate(chain(2), **options).to_json())
    assert (data["verdict"], data["culprit"] is None) == ("fails", is_memory)
    assert data["next_step"].startswith("Memory ran out" if is_memory else "Save the reproducer")
    switch.unlink()
    assert (locate(chain(2), **options).verdict == "fails") != is_memory


def test_a_parse_error_says_nothing_of_a_missing_gpu(rtx):
    report = bisect_case("uint8_transpose_before_cast", **ONLY_LOCATE)
    assert (report.stage, report.culprit.name) == ("parse", "to_nchw")
    assert "has type UInt8" in text(report) and "cudaError" not in text(report)


def test_an_old_driver_is_not_called_a_missing_one():
    assert why_no_driver(None, "13.0.1") == "no NVIDIA driver was found"
    assert "pip install 'cuda-bindings==12.*'" in why_no_driver(12, "13.0.1")
    assert "too old" not in why_no_driver(13, "12.9.0")


def test_a_message_that_tensorrt_cut_short_is_the_same_failure():
    def failure(number, end="Resize shape dims should be non-negative, but one is"):
        said = f"Myelin (Error during shape inference of {'scale, ' * 65} __mye{number}: {end}"
        return Failure("build", "build", said[:542] + ")")

    assert failure(1).message[-9:] != failure(75911).message[-9:]
    assert same_failure(failure(1), failure(75911), [])
    assert not same_failure(failure(1), failure(1, "Resize needs scales that are constant"), [])
