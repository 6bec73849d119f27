"""Tell from a failure's words whether it is a defect, a stated limit or a missing setting."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from trt_bisect.trials.outcome import Failure

Kind: TypeAlias = Literal["defect", "limit", "setting"]


class Setting(NamedTuple):
    """Holds what a failure asks the user to set."""

    options: Mapping[str, Any]
    """As `tb.TensorRT` takes it."""
    flag: str
    """As the command and trtexec take it."""

    @property
    def option(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())


_SETTINGS = {
    **{
        rf"{kind} (is not configured in the builder|mode needs to be enabled)": Setting(
            {kind: True}, f"--{kind}"
        )
        for kind in ("int8", "fp16", "bf16")
    },
    r"insufficient workspace|within workspace limit|requires workspace|exceeded mem budget": (
        Setting({"workspace": "16G"}, "--memPoolSize=workspace:16384")
    ),
    r"could not initialize cudnn|SymbolAddress for cudnn": Setting(
        {"tactic_sources": ["-CUDNN"]}, "--tacticSources=-CUDNN"
    ),
    r"falling back to GPU is not enabled": Setting({"gpu_fallback": True}, "--allowGPUFallback"),
    r"kOBEY_PRECISION_CONSTRAINTS was set": Setting(
        {"precision_constraints": "prefer"}, "--precisionConstraints=prefer"
    ),
    r"\b(only|requires?)\b[^.]*strongly.typed": Setting(
        {"strongly_typed": True}, "--stronglyTyped"
    ),
}
# The edges keep a name such as "/unsupported/Conv" from counting.
_STATES_A_LIMIT = re.compile(
    r"(?<![\w/])(API Usage Error|unsupported|has no runners that implement it"
    r"|not[ _](yet |currently )?(supported|implemented|allowed)"
    r"|(does not|doesn't|cannot|only) supports?|only supported|HW-specific datatypes"
    r"|exceeds?( \w+){0,3} (maximum|limit))(?![\w/])",
    re.IGNORECASE,
)
# TensorRT documents the codes 3, 4 and 9 as breaches of its API's contract. Before 10 it labels
# nearly every error "Internal Error", so there the number says more than the label.
_BREAKS_THE_CONTRACT = re.compile(r"Error Code [349]:")
# The reference has run the model at these shapes, so it is TensorRT that has them wrong.
_CONTRADICTS_THE_MODEL = re.compile(r"violate shape constraints|changes? volume|Assertion|Skipping")
# The parser's own checks state what it takes. These come from beneath them.
_INSIDE_THE_PARSER = re.compile(r"internal.error|Error Code [12]:|std::|::at\b|_M_", re.IGNORECASE)


def setting_named(failure: Failure) -> Setting | None:
    """Give the setting that the message asks for, if any."""
    named = (x for words, x in _SETTINGS.items() if re.search(words, failure.message, re.I))
    return next(named, None)


def kind_of(failure: Failure, *, has_culprit: bool) -> Kind:
    """Classify a failure. What TensorRT does not own up to as a limit counts as a defect."""
    message = failure.message
    if setting_named(failure):
        # The search looks for a culprit only after it has tried the setting in vain.
        return "limit" if has_culprit else "setting"
    if failure.is_out_of_memory:
        return "limit"
    if failure.stage in ("crash", "timeout"):
        return "defect"
    is_limit = (
        _STATES_A_LIMIT.search(message)
        or (_BREAKS_THE_CONTRACT.search(message) and not _CONTRADICTS_THE_MODEL.search(message))
        or (failure.stage == "parse" and not _INSIDE_THE_PARSER.search(message))
    )
    return "limit" if is_limit else "defect"
