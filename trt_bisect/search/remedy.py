"""What mends a model, and what was measured of that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from onnx import ModelProto

from trt_bisect.backends.base import Options
from trt_bisect.graph.partition import Part
from trt_bisect.graph.settled import Settling
from trt_bisect.rewrites import Rewrite
from trt_bisect.tensors import Array, Profile, Tensors


@dataclass(frozen=True)
class Change:
    """Describes edits and settings that may avoid a fault."""

    folded: frozenset[str] = frozenset()
    rewritten: Mapping[str, Rewrite] = field(default_factory=dict)
    """By the name of the node."""
    marks: frozenset[str] = frozenset()
    widened: frozenset[str] = frozenset()
    """The nodes to keep in FP32."""
    unquantised: frozenset[str] = frozenset()
    """The DequantizeLinear nodes of the Q/DQ pairs to remove."""
    rescaled: Mapping[str, Array] = field(default_factory=dict)
    """New scales, by QuantizeLinear node or, with `options` that set them, by tensor."""
    options: Options = field(default_factory=dict)
    split: tuple[Profile, ...] = ()
    is_static: bool = False
    settling: Settling | None = None
    """What the profile fixes, to be declared and folded once the rest is done."""

    def __or__(self, other: "Change") -> "Change":
        options, key = {**self.options, **other.options}, "refused_tactics"
        if key in self.options and key in other.options:
            options[key] = tuple(dict.fromkeys((*self.options[key], *other.options[key])))
        return Change(
            self.folded | other.folded,
            {**other.rewritten, **self.rewritten},
            self.marks | other.marks,
            self.widened | other.widened,
            self.unquantised | other.unquantised,
            {**self.rescaled, **other.rescaled},
            options,
            self.split or other.split,
            self.is_static or other.is_static,
            self.settling or other.settling,
        )

    def without(self, other: "Change") -> "Change":
        """Take out what another change does at single nodes and tensors."""
        return replace(
            self,
            folded=self.folded - other.folded,
            rewritten={n: x for n, x in self.rewritten.items() if n not in other.rewritten},
            marks=self.marks - other.marks,
            widened=self.widened - other.widened,
        )

    @property
    def changes_nodes(self) -> bool:
        """Say whether the reference could compute something else with it."""
        return bool(self.rewritten or self.folded or self.settling)

    @property
    def changes_profile(self) -> bool:
        return bool(self.split) or self.is_static


class Figure(NamedTuple):
    """Says how good the outputs are, over all samples."""

    error: float
    """The largest relative error."""
    score: float | None
    """The user's own, from `accept_all`."""
    breach: str | None


@dataclass(frozen=True)
class Accuracy:
    """Holds a model's measured errors, against the original if the user gave one."""

    samples: int
    before: Figure
    is_emulated: bool = False
    """Whether the reference stood in for a target that cannot run."""
    conversion: float | None = None
    """The error of the converted model on the reference, in its own types."""
    added: float | None = None
    """How far the target is from that."""
    along: Mapping[str, float] = field(default_factory=dict)
    """The error after each node, by emulation."""
    inherited: Mapping[str, float] = field(default_factory=dict)
    """The largest of those that reaches each node."""


class PoorScale(NamedTuple):
    tensor: str
    limit: float
    """The range that its scale gives."""
    largest: float
    loss: float
    """The relative error that quantising gives it."""


class ScaleCheck(NamedTuple):
    poor: Sequence[PoorScale]
    """The worst first."""
    lacking: Sequence[str]


@dataclass(frozen=True)
class Repair:
    before: Figure
    after: Figure
    narrow_products: tuple[int, int]
    """How many stay narrow, of how many."""
    is_minimal: bool = False
    along: Mapping[str, tuple[float, float | None]] = field(default_factory=dict)
    """The error after each node, before and after, by emulation."""
    has_margin: bool = False
    """Whether it still passes, as emulated, with larger errors and values."""
    against_fp32: float | None = None
    """Its latency over that of the model in FP32."""


@dataclass(frozen=True)
class Conversion:
    """Holds what `convert` has made of an FP32 model."""

    precision: str
    wide: Sequence[str]
    """The nodes that are kept in FP32 for the tolerance."""
    unconverted: Sequence[str]
    """Those that ONNX lacks the type for, or that compute with sizes."""
    narrow_products: tuple[int, int]
    """How many are narrow, of how many."""
    plain_error: float | None
    """The largest relative error with no node kept wide, by emulation."""
    fp32_error: float | None = None
    """That of the FP32 model's own engine."""
    latencies: tuple[float, float] | None = None
    """The seconds of one run in FP32, and converted."""


@dataclass(frozen=True)
class Fix:
    """Holds changes with which the whole model was built again, and agreed."""

    changes: Sequence[Change]
    """Each is made to the model that the one before it gives."""
    model: ModelProto | None
    """None if the user's model is unchanged."""
    nodes: Sequence[str]
    """The user's nodes that it changes, marks or keeps in FP32."""
    profiles: Sequence[Profile]
    options: Options
    samples: Sequence[Tensors]
    """What it agreed on. Empty if the target could only build it."""
    slowdown: float | None = None
    leaves_out: Sequence[str] = ()
    """The culprits of faults that hardly show in the outputs, and that it does not avoid."""
    in_subgraphs: bool = False
    """Whether it mends such a fault, which only the fault's subgraphs could show."""
    breach: str | None = None
    """How the outputs still fall short of the user's tolerance, on the first sample."""
    repair: Repair | None = None
    """If it is held to the tolerance, and not to the error bound."""
    uncompared: Sequence[Tensors] = ()
    """The samples on which a near tie can change the shape of an output."""
    further: int = 0
    """On how many inputs with other branches, counts and selections the reference checked it."""


@dataclass(frozen=True)
class Parts:
    """Holds the model in parts, which were run one after another, and agreed."""

    parts: Sequence[Part]
    nodes: Sequence[Sequence[str]]
    """For each part, the user's nodes that run only there."""
    shares: Sequence[float]
    """For each part, its share of the model's multiplications."""
    moved: Sequence[str]
    """The user's nodes that run on ONNX Runtime because of a fault."""
    changes: Sequence[Change]
    """Those made in the target's parts, for the faults that have a workaround."""
    samples: Sequence[Tensors]
    """What they agreed on. Empty if the target could only build them."""
    is_by_part: bool = False
    """Whether each was judged by itself, since the model's outputs could not be compared."""
    uncompared: Sequence[Tensors] = ()
    """The samples on which those of a part could not be compared either."""
    latencies: tuple[float, float] | None = None
    """The seconds of one run of all parts, and of the whole model on ONNX Runtime."""

    @property
    def share(self) -> float:
        """Give the share of the model's multiplications that runs on the target."""
        pairs = zip(self.parts, self.shares, strict=True)
        return min(1.0, sum(share for part, share in pairs if part.is_on_target))
