"""Decide whether two failures are the same one."""

import re
from collections.abc import Iterable

from trt_bisect.trials.outcome import Failure

PHASES = ("parse", "build", "run")
_NUMBER = re.compile(r"0x[0-9a-fA-F]+|[-+]?\d+(?:\.\d+)?(?:e[-+]?\d+)?")
# Lists of names or sizes grow and shrink with the cut.
_LIST = re.compile(r"#(?:[\s,+x_.'\"()\[\]-]*#)+")
# So do the names that TensorRT makes up for what it fuses.
_FUSED_LAYER = re.compile(
    r"(?<=implementation for node ).*?(?= due to |\.\)|\.$)"
    r"|\{ForeignNode\[.*?\]\}|\(Unnamed Layer\*[^)]*\) \[\w+\]\w*|__mye\w+"
)
# A dynamic size is printed by the name that a cut gave it or, with none, by the input that has it.
_DIMENSION = re.compile(r"cut_dim_\d+|\(# \d+ \(SHAPE [^)]*\)\)")
# The compiler prints an operation with all its operands. Only its kind, such as "deconv", stays.
_OPERANDS = re.compile(r"(operation:)\s*\d+: (\w+):.*", re.DOTALL)
# TensorRT cuts a message of about this length short, and closes its bracket. How much is left of
# it then depends on the lengths of the names and numbers.
_MAY_BE_CUT = 500


def same_failure(first: Failure, second: Failure, names: Iterable[str]) -> bool:
    """Say whether two failures have the same stage and message.

    The model's names, numbers and addresses are masked first.
    """
    if (first.stage, first.phase) != (second.stage, second.phase):
        return False
    if first.lacks_gpu_memory and second.lacks_gpu_memory:  # Any allocation may be the one to fail.
        return True
    present = {name for name in names if name and (name in first.message or name in second.message)}
    ours, theirs = (_masked(each.message, present) for each in (first, second))
    if min(len(first.message), len(second.message)) < _MAY_BE_CUT:
        return ours == theirs
    shorter, longer = sorted((ours, theirs), key=len)
    return longer.startswith(shorter.removesuffix(")"))


def got_further(failure: Failure, than: Failure) -> bool:
    """Say whether `failure` came only after the phase of the other had passed."""
    return PHASES.index(failure.phase) > PHASES.index(than.phase)


def _masked(message: str, names: set[str]) -> str:
    message = _FUSED_LAYER.sub("#", _OPERANDS.sub(r"\1 \2", _DIMENSION.sub("#", message)))
    if names:
        longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        message = re.sub(rf"(?<![A-Za-z0-9])(?:{longest_first})(?![A-Za-z0-9])", "#", message)
    return _LIST.sub("#", _NUMBER.sub("#", message))
