"""Pick the cause of a failure out of what TensorRT says."""

import re
import textwrap
from typing import (
    Any,
    Dict,
    List,
    NamedTuple,
    Optional,
    Sequence,
)

from trt_bisect.portable.releases import name_of

# TensorRT's words for an allocation that failed. From 10.13 the first error names only the place.
NO_GPU_MEMORY = re.compile(
    r"\bOutOfMemory\b|(?:Cuda Runtime|allocate: 2) \(out of memory|CUDA_ERROR_OUT_OF_MEMORY"
    r"|insuff?icient memory|User allocator error allocating|Cuda Runtime \(\s*In allocate at"
)
# This is a verbose message. It starts the timing of a node, so all before it is about others.
NEXT_NODE = "=============== Computing costs for"
# The builder logs this, as a warning or as an error, and goes on with the next tactic.
_SKIPPED = re.compile(r"Skipping tactic", re.IGNORECASE)
# It says only this when no tactic is left, whatever the reason.
_NO_TACTIC = re.compile(r"Could not find any implementation for node (\{ForeignNode)?")
_OTHER_THAN_ZERO = re.compile(r"tactic ?(?:0x)?0*[1-9a-f][0-9a-f]*\b")
# With no GPU, TensorRT-RTX logs this at the start, and the parser repeats it after its own error.
_NO_DRIVER = re.compile(r"cudaError 35\b|Cuda Runtime \(\s*In catchCudaError")
# A standard plugin logs this if it asks for the device as it is made, and there is no driver.
_PLUGIN_WITHOUT_DRIVER = re.compile(r"Cuda Error in \w+: 35\b")
NEEDS_DRIVER = "The plugin needs an NVIDIA driver, and none was found."
# How our logger, TensorRT's own, trtexec's and TensorRT 7's print a message, also inside the text
# of an exception. Further lines of one message are indented, or close its bracket.
_PRINTED = re.compile(
    r"^(?:\w+: )?(?:(?:\[[\d/:-]+\] )?(?:\[TRT\] )?\[([FEWIV])\] (?:\[TRT\] )?"
    r"|\[TensorRT\] (?:INTERNAL.)?([EWIV])[A-Z]+: )(.*(?:\n[ )].*)*)",
    re.MULTILINE,
)
_LONGEST_REASON = 600


class Message(NamedTuple):
    is_error: bool
    text: str


def in_log(log: str) -> List[Message]:
    """Split a printed log into its messages."""
    found = _PRINTED.findall(log)
    return [Message((new or old) in "FE", text.strip()) for new, old, text in found]


def cause_among(messages: Sequence[Message]) -> Optional[str]:
    """Give the first error that TensorRT did not survive, with the reason that it leaves out.

    Later errors only report that the first one happened.
    """
    errors = [at for at, each in enumerate(messages) if each.is_error]
    at = next((at for at in errors if not _was_survived(messages, at)), None)
    if at is None:
        return messages[errors[0]].text if errors else None
    error = messages[at].text
    no_tactic = _NO_TACTIC.search(error)
    if no_tactic:
        reason = _last_skipped(messages[:at], is_foreign=bool(no_tactic.group(1)))
        # This also runs where `prose.shortened` does not exist.
        reason = textwrap.shorten(reason or "", _LONGEST_REASON, placeholder=" ...")
        return f"{reason} {error}" if reason else error
    if NO_GPU_MEMORY.search(error):
        later = (messages[n].text for n in errors if n > at)
        return " ".join([error, *list(filter(NO_GPU_MEMORY.search, later))[:1]])
    return error


def _was_survived(messages: Sequence[Message], at: int) -> bool:
    """Say whether an error is noise, a skipped tactic, or the allocation that such a one lacked."""
    text = messages[at].text
    if _SKIPPED.search(text) or _NO_DRIVER.search(text):
        return True
    for later in messages[at + 1 :] if NO_GPU_MEMORY.search(text) else ():
        if _SKIPPED.search(later.text):
            return True
        if later.is_error and not NO_GPU_MEMORY.search(later.text):
            break
    return False


def _last_skipped(earlier: Sequence[Message], *, is_foreign: bool) -> Optional[str]:
    """Find why the last tactic of the node that failed was skipped.

    A log that is not verbose does not say which node a tactic was for. But a ForeignNode has
    only the tactic 0.
    """
    for each in reversed(earlier):
        if each.text.startswith(NEXT_NODE):
            break
        if _SKIPPED.search(each.text) and not (is_foreign and _OTHER_THAN_ZERO.search(each.text)):
            return each.text
    return None


def remedy_for_loading(messages: Sequence[Message]) -> str:
    if any("HostCodeAllowed" in each.text for each in messages):
        return (
            "It is version-compatible, so loading it runs code from the file. If you trust the "
            "file, pass engine_host_code_allowed=True, or --engine-host-code-allowed."
        )
    return "Use the TensorRT and GPU that it was built for."


def as_data(error: Any, logged: Sequence[Message]) -> Dict[str, Any]:
    """Give one of the parser's errors, with a cause that only its log has."""
    message = _from_parser(error)
    if "plugin" in message and any(_PLUGIN_WITHOUT_DRIVER.search(x.text) for x in logged):
        message += " " + NEEDS_DRIVER
    return {
        "node": error.node(),
        "name": error.node_name() if hasattr(error, "node_name") else None,
        "function": error.func(),
        "message": message,
    }


def _from_parser(error: Any) -> str:
    """For an op that it lacks, the parser's whole description is a failed `false`."""
    lines = (line for line in str(error.desc()).splitlines() if not _NO_DRIVER.search(line))
    text = "\n".join(lines).strip()
    if text not in ("", "false"):
        return text
    code = name_of(error.code())
    advice = " Replace this op, or give a plugin for it." if code == "UNSUPPORTED_NODE" else ""
    return f"{code}, from {error.func()}.{advice}"
