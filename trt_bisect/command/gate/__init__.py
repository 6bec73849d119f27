"""A gate for CI: check several models, and say of each whether it passes."""

from trt_bisect.command.gate.own_flags import with_own_flags
from trt_bisect.command.gate.running import is_wanted, run

__all__ = ["is_wanted", "run", "with_own_flags"]
