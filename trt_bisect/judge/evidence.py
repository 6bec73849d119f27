"""Hold what the experiments showed, as frozen facts. Nodes go by name."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from onnx import NodeProto

from trt_bisect.backends.base import Options
from trt_bisect.backends.earlier import Earlier
from trt_bisect.backends.kernels import Kernel
from trt_bisect.judge.causes.ties import Tie
from trt_bisect.judge.difference import Difference
from trt_bisect.judge.values import Cause
from trt_bisect.tensors import Shape
from trt_bisect.trials.outcome import Failure

# What a fault does to the user's own model. It is "absent" if cutting caused it, "behind" if an
# earlier failure hides it, "unseen" if it barely moves the outputs, and "untaken" if it lies in a
# branch that no sample takes.
Effect: TypeAlias = Literal["explains", "present", "behind", "unseen", "untaken", "absent"]
FloatType: TypeAlias = Literal["FP16", "FP32"]


class Doubt(enum.Enum):
    """Says why no node is blamed."""

    STOPPED = enum.auto()
    BUILT_ENGINE = enum.auto()
    PROBE = enum.auto()
    NO_SINGLE_SAMPLE = enum.auto()
    WHOLE_SEQUENCE = enum.auto()
    NO_WRITER = enum.auto()
    INSEPARABLE = enum.auto()
    WENT_AWAY = enum.auto()
    SLOW_BUILD = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    LACKS_SETTING = enum.auto()
    TOO_MANY_NODES = enum.auto()
    ANY_NODES = enum.auto()
    # The rest come from controls that hold none of the user's nodes.
    ANY_MODEL = enum.auto()
    TRIVIAL_NOT_TRIED = enum.auto()
    CHANGES_OUTPUTS = enum.auto()
    CHANGES_INPUTS = enum.auto()
    UNDOES_ITS_CHANGE = enum.auto()
    RESIZES_INPUTS = enum.auto()
    TAKES_NO_CONTROL = enum.auto()


@dataclass(frozen=True)
class Repeats:
    """Holds what happened when the test case was built again."""

    failed: int
    total: int
    runs_differ: bool = False
    builds_differ: bool = False

    @property
    def is_flaky(self) -> bool:
        return self.failed < self.total

    @property
    def was_only_once(self) -> bool:
        """Say whether just one of several builds failed. Then a build that passes says nothing."""
        return self.failed == 1 < self.total


@dataclass(frozen=True)
class Removal:
    """Holds how the test case did without its suspect.

    The suspect is None if no node writes the wrong tensor.
    """

    suspect: str | None
    outcome: Literal["passes", "unknown", "alone", "named"]
    """Nothing is built if the suspect is the only node, or the target's error names it."""


@dataclass(frozen=True)
class Marking:
    """Holds what the test case showed with its inner tensors as marked outputs."""

    writer: str | None = None
    """The writer of the wrong output, if it is the first node with an error of its own."""
    inner: str | None = None
    """An earlier node with an error of its own, which the writer passes on."""
    hides_fault: bool = False
    may_start_earlier: bool = False


@dataclass(frozen=True)
class Onset:
    """Names a tensor that is wrong before the culprit runs, and accounts for its wrong result."""

    tensor: str
    kernel: Kernel


@dataclass(frozen=True)
class StandIns:
    """Holds how the test case did with other nodes in place of each of its own, from the last."""

    needed: str | None
    """The node that none can replace. None if all can be."""
    readers: Sequence[str] = ()
    """For wrong values, the nodes after it that show the fault as any other reader would."""


@dataclass(frozen=True)
class Evidence:
    """Holds what is known about one fault.

    An experiment that has not been run leaves its default.
    """

    failure: Failure | None = None
    """None for wrong values."""
    untraced: Doubt | None = None
    """Why the experiments could not be run."""
    outputs_agree: bool = False
    """Whether only a subgraph was seen to go wrong before the search stopped."""
    is_fully_cut: bool = False
    """Whether each node has been cut out, to no gain."""
    size: int = 0
    """How many nodes the test case has, without its weight and shape arithmetic."""
    needed: Sequence[str] = ()
    """The other nodes without which it passed."""
    needs_dynamic_shape: bool = False
    needs_shared_operand: bool = False
    """Whether it passes once no two operands of the culprit are one tensor."""
    earlier: Earlier | None = None
    """The calls that the engine must get first. Without them, the model passed."""
    has_equal_rows: bool = False
    """Whether it is only known that equal rows of a batch give different results."""
    needs_serving: Sequence[Options] = ()
    """The plainer ways to run the engine with each of which it passes."""
    passes_in: FloatType | None = None
    """The other float type in which the test case passes."""
    has_invalid_shapes: bool = False
    """Whether the reference refuses the test case at some shapes of its profile."""
    repeats: Repeats | None = None
    removal: Removal | None = None
    marking: Marking = Marking()
    onset: Onset | None = None
    set_up: Doubt | None = None
    stand_ins: StandIns | None = None
    cause: Cause | None = None
    has_unknown_scales: bool = False
    evaluator_gives: Literal["expected", "actual", "neither"] | None = None
    effect: Effect | None = None
    reduced_from: "Evidence | None" = None
    """For an edited test case, the evidence on the one that it was made from."""

    @property
    def confirmed(self) -> "Evidence":
        """Give the evidence on which the verdict rests.

        An edited test case rests on the earlier evidence until it has been through its own.
        """
        return self.reduced_from.confirmed if self.reduced_from and not self.repeats else self

    @property
    def readers(self) -> Sequence[str]:
        return self.stand_ins.readers if self.stand_ins else ()

    @property
    def is_flaky(self) -> bool:
        return self.repeats is not None and self.repeats.is_flaky

    @property
    def is_steady(self) -> bool:
        return self.repeats is not None and not self.repeats.is_flaky

    @property
    def hangs(self) -> bool:
        return self.failure is not None and self.failure.stage == "timeout"


@dataclass(frozen=True)
class Agreement:
    """Says how close the outputs are, where none is beyond its error bound."""

    differences: Sequence[Difference] = ()
    breach: str | None = None
    """How the user's own tolerance is exceeded."""
    not_compared: Sequence[str] = ()
    is_all_nan: bool = False
    disputed: NodeProto | None = None
    """A node on which the reference and ONNX's evaluator disagree."""
    # The rest is for the report alone.
    nan_source: str = ""
    needs_fp16: bool = False
    """Whether no precision was declared, and only FP16 explains the differences."""
    typical: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    ties: Sequence[Tie] = ()
    tensors_checked: int = 0
    tensors_left_out: int = 0
    runs: int = 0
    """How often the target ran the model, over all samples."""
    contributors: Sequence[tuple[NodeProto, float]] = ()
    """Each with the relative output error that its own rounding causes."""


@dataclass(frozen=True)
class Flaw:
    """Describes a fault of the user's model, which is never the target's."""

    kind: Literal["invalid", "shape", "original"]
    """The reference refuses the model, or a shape of its profile; or its original is another."""
    node: NodeProto | None
    cause: str
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    """Those of the inputs that it refuses."""


class Obstacle(enum.Enum):
    """Says what keeps a model with no fault from being a `match`."""

    STOPPED = enum.auto()
    CANNOT_RUN = enum.auto()
    DUMMY_SCALES = enum.auto()
    POOR_SCALES = enum.auto()
    MISFED = enum.auto()
    OTHER_ENGINE = enum.auto()
    EXPORT_DIFFERS = enum.auto()
    REFERENCE_FAILS = enum.auto()
    FLAWED_MODEL = enum.auto()
    INVALID_SHAPE = enum.auto()
    NOT_COMPARED = enum.auto()
    BRANCH_NOT_RUN = enum.auto()
    EMPTY_OUTPUT = enum.auto()
    ALL_NAN = enum.auto()
    REFERENCES_DISAGREE = enum.auto()
    # The reference lacks some ops, and the rest of the model...
    REST_NOT_CHECKED = enum.auto()
    REST_AGREES = enum.auto()
    REST_WRONG_ONLY_ALONE = enum.auto()
    REST_RIGHT_ONLY_ALONE = enum.auto()
    OTHER_OUTPUTS_AGREE = enum.auto()
