"""The error that users catch, and a runtime's own. This runs on Python 3.6: see `portable`."""

from typing import NamedTuple, Optional, Sequence


class BisectError(Exception):
    """Something that the user can fix. The message names the cause and the remedy."""


class Refusal(NamedTuple):
    """One error that names a node."""

    node: int
    """Its position."""
    message: str
    is_static: bool = False
    """Whether the op and its attributes decide it, whatever the operands are."""


class RuntimeFailure(Exception):
    """The runtime refused or failed, in the phase that was last entered."""

    def __init__(
        self, message: str, node: Optional[int] = None, refusals: Sequence[Refusal] = ()
    ) -> None:
        super().__init__(message)
        self.node, self.refusals = node, tuple(refusals)
