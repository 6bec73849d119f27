"""Describe the user's calls of the engine, of which one has gone wrong."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trt_bisect.loading.outputs import Given
from trt_bisect.tensors import Tensors

_NEAREST = 4


@dataclass(frozen=True)
class Calls:
    """Holds the right inputs of each call, and the outputs that the user's code gave for it."""

    inputs: Sequence[Tensors]
    outputs: Sequence[Mapping[str, Given]]
    index: int = 0
    """The call to explain. Those before it had no fault."""

    @property
    def others(self) -> list[int]:
        """List the calls that this one could be mixed up with, the likeliest first."""
        count, steps = len(self.inputs), range(1, _NEAREST + 1)
        near = (self.index + sign * step for step in steps for sign in (-1, 1))
        likely = dict.fromkeys((self.index - 1, 0, count - 1, *near))
        return [each for each in likely if 0 <= each < count and each != self.index]

    def output(self, name: str, later: int) -> Given | None:
        """Give an output of the call that is so many later, if there is one."""
        number = self.index + later
        return self.outputs[number].get(name) if 0 <= number < len(self.outputs) else None


def batch_size(inputs: Tensors, outputs: Tensors) -> int:
    """Give the size of the first axis that most tensors share, or 1 if there is no batch."""
    tensors = (*inputs.values(), *outputs.values())
    sizes = {len(x) for x in inputs.values() if x.ndim} & {len(x) for x in tensors if x.ndim > 1}
    counts = Counter(len(x) for x in tensors if x.ndim and len(x) in sizes)
    return max(counts, key=counts.__getitem__, default=1) or 1
