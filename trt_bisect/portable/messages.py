"""Pick the cause of a failure out of what TensorRT says."""

import re
from typing import (
    Any,
    Dict,
    Optional,
    Sequence,
)

from trt_bisect.portable.releases import name_of

# TensorRT 10 logs these as errors, and then goes on with the next tactic.
_SURVIVED = re.compile(r"Skipping tactic", re.IGNORECASE)
# With no GPU, TensorRT-RTX logs this at the start, and the parser repeats it after its own error.
_NO_DRIVER = re.compile(r"cudaError 35\b|Cuda Runtime \(\s*In catchCudaError")


def first_cause(errors: Sequence[str]) -> Optional[str]:
    """Later errors only report that the first one happened."""
    causes = (each for each in errors if not _SURVIVED.search(each) and not _NO_DRIVER.search(each))
    return next(causes, errors[0] if errors else None)


def remedy_for_loading(errors: Sequence[str]) -> str:
    if any("HostCodeAllowed" in each for each in errors):
        return (
            "It is version-compatible, so loading it runs code from the file. If you trust the "
            "file, pass engine_host_code_allowed=True, or --engine-host-code-allowed."
        )
    return "Use the TensorRT and GPU that it was built for."


def as_data(error: Any) -> Dict[str, Any]:
    """One of the parser's errors."""
    return {
        "node": error.node(),
        "name": error.node_name() if hasattr(error, "node_name") else None,
        "function": error.func(),
        "message": _from_parser(error),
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
