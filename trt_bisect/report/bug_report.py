"""A Markdown bug report that answers the questions of NVIDIA's issue template."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from onnx import ModelProto

from trt_bisect.graph import walk
from trt_bisect.judge.failure_kinds import kind_of, setting_named
from trt_bisect.report import advice, words
from trt_bisect.report.layout import text_table
from trt_bisect.report.listing import Listing
from trt_bisect.report.record import Record
from trt_bisect.tensors import Profile, Tensors
from trt_bisect.trials.outcome import Failure

_ENVIRONMENT = {
    "tensorrt": "TensorRT Version",
    "gpu": "NVIDIA GPU",
    "driver": "NVIDIA Driver Version",
    "cuda": "CUDA Version",
    "os": "Operating System",
    "python": "Python Version",
}
_KINDS = {"parse": "Parse", "build": "Build", "run": "Runtime", None: "Accuracy"}
_TO_FILL_IN = "_to be filled in_"
_NOT_TENSORRT = (
    "**The fault was found with {}.** The scripts below run TensorRT with its default settings, "
    "and may not show it. To replay it as found, call `trt_bisect.rerun(folder, target=...)`."
)


def bug_report(
    record: Record,
    failure: Failure | None,
    model: ModelProto,
    inputs: Tensors,
    profiles: Sequence[Profile],
    expected: Tensors,
    command: str,
) -> str:
    """All that comes from the model or a log is in code blocks, where it stays text."""
    about = record.environment
    op = (
        re.sub(r"[^A-Za-z0-9]", "", record.culprit["op_type"])
        if record.culprit
        else f"a model of {words.count(len(model.graph.node), 'node')}"
    )
    gpu = about.get("gpu", "none")
    product = about.get("tensorrt") or _plain(record.target)
    heading, caveat = _heading(record, failure)
    title = f"{heading} of {product} when running {op}"
    facts = [f"{record.verdict}: {record.summary}", *(f"{a}: {b}" for a, b in record.details)]
    listing = Listing(model, inputs, profiles, is_neutral=record.kept is not None)
    is_tensorrt = "tensorrt" in about
    unknown = "none found" if is_tensorrt else _TO_FILL_IN
    ran = f"Yes: {_plain(record.reference)} gave `expected.npz`." if expected else "Not checked."
    parts = [
        f"# {title}{'' if gpu == 'none' else f' on GPU {gpu}'}",
        "## Description",
        *([caveat] if caveat else ()),
        _block(map(_filled, facts)),
        f"The model, at opset {walk.opset(model)}:",
        _block(map(_one_line, listing.lines())),
        *(() if caveat else _trigger(record, listing)),
        "**Expected**: "
        + (
            "It parses, builds and runs."
            if record.phase
            else "The outputs in `expected.npz`, up to rounding."
        ),
        "**Actual**: "
        + ("The failure above." if record.phase else "The outputs in `actual.npz`.")
        + (" The verbose log is `target.log`." if is_tensorrt else ""),
        "## Environment",
        *(
            f"**{label}**: {_plain(about[key]) if key in about else unknown}"
            for key, label in _ENVIRONMENT.items()
        ),
        f"**Baremetal or Container**: {_TO_FILL_IN}",
        "## Relevant Files",
        "**Model link**: `model.onnx`, in the attached folder with its inputs.",
        "## Steps To Reproduce",
        *(() if is_tensorrt else [_NOT_TENSORRT.format(_plain(record.target))]),
        "**Commands or scripts**: `python3 reproduce.py` needs only TensorRT and "
        "NumPy, and exits with an error if TensorRT has the fault. `trtexec.sh` builds the same "
        "engine, and `polygraphy.sh` is:",
        _block([command.rstrip()], "sh"),
        "On Windows, `python run_with.py trtexec` and `python run_with.py polygraphy` run those.",
        "**Have you tried the latest release?**: "
        + ("These were tried." if record.versions else _TO_FILL_IN),
        *([_block([text_table(record.versions)])] if record.versions else ()),
        f"**Can this model run on other frameworks?** {ran}",
    ]
    return "\n\n".join(parts) + "\n"


def _heading(record: Record, failure: Failure | None) -> tuple[str, str | None]:
    """Give the first words of the title and, for what is no defect, a paragraph that says so."""
    kind = failure and kind_of(failure, has_culprit=record.culprit is not None)
    if failure and kind == "setting" and (setting := setting_named(failure)):
        return "Missing setting", f"**Do not file this.** {_plain(advice.for_setting(setting))}"
    if failure and failure.is_out_of_memory:
        return "Shortage of memory", f"**This may be no defect.** {advice.FOR_MEMORY}"
    if failure and failure.lacks_driver:
        return "Missing driver", f"**Do not file this.** {advice.FOR_DRIVER}"
    if kind == "limit":
        return "Stated limit", (
            "**This is a limit that the message below states, and no defect.** "
            "File it only as a feature request."
        )
    return f"{_KINDS[record.phase]} failure", None


def _trigger(record: Record, listing: Listing) -> Iterator[str]:
    """Say what sets the culprit apart. Unlike the line "Trigger", no build has tested this."""
    if traits := list(listing.traits(record.culprit["name"])) if record.culprit else []:
        yield (
            "**Likely trigger**: this holds for the node at fault in the reduced model. "
            "Unless the description says so, no build has shown that the fault needs it."
        )
        yield _block(_filled(f"- {each}") for each in traits)


def _filled(text: str) -> str:
    return textwrap.fill(words.printable(text), 100, subsequent_indent="  ")


def _one_line(text: str) -> str:
    return words.printable(" ".join(text.splitlines()))


def _block(lines: Iterable[str], language: str = "text") -> str:
    text = "\n".join(lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _plain(text: str) -> str:
    return re.sub(r"[\\`*<>\[\]]", r"\\\g<0>", " ".join(words.printable(text).split()))
