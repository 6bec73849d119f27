"""What a search found, as facts. Putting them in words is the report's job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from onnx import ModelProto, NodeProto

from trt_bisect.backends.base import Options
from trt_bisect.graph.index import Graph
from trt_bisect.judge.causes.ties import Tie
from trt_bisect.judge.difference import Difference
from trt_bisect.search.oracle.trials import Trial
from trt_bisect.search.subgraph.cutter import Cutter, TestCase
from trt_bisect.tensors import Array, Profile, Tensors

Verdict: TypeAlias = Literal[
    "match", "rounding", "overflow", "undefined", "wrong", "fails", "unchecked", "inconclusive"
]


@dataclass(frozen=True)
class Repeats:
    failed: int
    total: int
    runs_differ: bool
    builds_differ: bool

    @property
    def is_flaky(self) -> bool:
        return self.failed < self.total


@dataclass
class Diagnosis:
    """One fault."""

    verdict: Verdict
    trial: Trial | None = None
    """The failed run of the reproducer or, with no `piece`, of the whole model."""
    test_case: TestCase | None = None
    expected: Tensors = field(default_factory=dict)
    allowance: Tensors = field(default_factory=dict)
    nodes: Sequence[NodeProto] = ()
    """The graph that the positions below refer to. With no `piece`, that is the user's."""
    culprit: int | None = None
    others: Sequence[int] = ()
    """The rest of the reproducer's nodes, Constants aside, shape and weight arithmetic last."""
    needed: Sequence[int] = ()
    """Those of the others that were each cut out, upon which the fault did not show."""
    reason: str | None = None
    """What overflows or is undefined, or why the reference is the suspect."""
    doubt: str | None = None
    """Why no node is named."""
    blames_setup: bool = False
    """Whether the target goes wrong with none of the user's nodes too."""
    in_the_model: Trial | None = None
    """If so, the untouched model's trial. What goes wrong in a piece would only mislead."""
    needs_dynamic_shape: bool = False
    hidden_by_marking: bool = False
    may_start_earlier: bool = False
    """Whether marking could not show that the error is the culprit's own."""
    behind_another: bool = False
    """Whether it showed only once an earlier failure was cut out."""
    passes_without_culprit: bool = False
    evaluator_agrees: bool | None = None
    """Whether ONNX's evaluator agrees with the reference. None if it could not say."""
    repeats: Repeats | None = None
    reach: Literal["explains", "unseen"] | None = None
    """What the reproducer's wrong values, put into the whole model, do to its outputs."""
    tries: int = 1
    """How many builds must pass before this fault counts as gone."""
    is_minimal: bool = False
    """Whether every way to remove one more node has been tried."""
    inside: NodeProto | None = None
    """The If or Loop of the user's graph whose body holds the culprit."""
    before_shrinking: "Diagnosis | None" = None
    """The fault as it showed with the user's own values and shapes."""
    neutral: "Neutral | None" = None
    is_withheld: bool = False
    """Whether a neutral reproducer was asked for and could not be made."""

    @property
    def names(self) -> list[str]:
        return [name for node in self.nodes for name in (node.name, *node.input, *node.output)]

    @property
    def as_the_user_has_it(self) -> Trial | None:
        """The trial with the user's own values and shapes."""
        return self.in_the_model or (self.before_shrinking or self).trial

    def attach(self, cutter: Cutter, trial: Trial) -> None:
        """Take a failed trial as the reproducer. Runs nothing, so it is safe after Ctrl-C."""
        self.trial, self.test_case = trial, cutter.standalone(trial.subgraph)
        self.nodes, self.allowance = cutter.graph.nodes, trial.allowance
        nodes = trial.subgraph.nodes - {self.culprit}
        self.others = list(dict.fromkeys(cutter.main_nodes(nodes) + cutter.real_nodes(nodes)))
        names = [value.name for value in self.test_case.model.graph.output]
        known: Mapping[str, Array] = cutter.values_so_far or {}
        self.expected = trial.expected or {name: known[name] for name in names if name in known}


@dataclass(frozen=True)
class Neutral:
    """The same fault, in a model that was stripped of the user's names and values."""

    diagnosis: Diagnosis
    kept: Sequence[str]
    """What is original all the same."""


@dataclass(frozen=True)
class Change:
    """Changes that may avoid a fault."""

    folded: frozenset[str] = frozenset()
    marks: frozenset[str] = frozenset()
    widened: frozenset[str] = frozenset()
    """The nodes to keep in FP32."""
    options: Options = field(default_factory=dict)
    split: tuple[Profile, ...] = ()
    is_static: bool = False

    def __or__(self, other: "Change") -> "Change":
        return Change(
            self.folded | other.folded,
            self.marks | other.marks,
            self.widened | other.widened,
            {**self.options, **other.options},
            self.split or other.split,
            self.is_static or other.is_static,
        )

    @property
    def changes_profile(self) -> bool:
        return bool(self.split) or self.is_static


@dataclass(frozen=True)
class Fix:
    """A change with which the whole model was built again, and agreed."""

    change: Change
    model: ModelProto | None
    """None if the user's model is unchanged."""
    profiles: Sequence[Profile]
    options: Options
    samples: Sequence[Tensors]
    """What it agreed on. Empty if the target could only build it."""


@dataclass
class Agreement:
    """How close the outputs are, for a model in which no fault was found."""

    differences: Sequence[Difference]
    typical: dict[str, tuple[float, float]]
    ties: Sequence[Tie] = ()
    tensors_checked: int = 0
    breach: str | None = None
    """How the user's own tolerance is exceeded."""
    contributors: Sequence[tuple[int, float]] = ()
    """Nodes, each with the relative output error that its own rounding causes."""


@dataclass
class Seen:
    """Both sides' values for the sample that the result is about."""

    expected: Tensors = field(default_factory=dict)
    outputs: Tensors = field(default_factory=dict)
    """The target's, from the untouched model."""
    marked: Tensors = field(default_factory=dict)
    own: dict[str, Difference] = field(default_factory=dict)


@dataclass
class Result:
    verdict: Verdict = "inconclusive"
    diagnoses: list[Diagnosis] = field(default_factory=list)
    agreement: Agreement | None = None
    reason: str | None = None
    """Why the verdict is what it is, when no diagnosis says and it is no plain `match`."""
    next_step: str | None = None
    """What to do about that reason, or about a fault with no culprit."""
    sample: int = 0
    notes: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    log: str = ""
    fix: Fix | None = None
    fixes_tried: list[Change] = field(default_factory=list)
    seen: Seen = field(default_factory=Seen)
    skipped: list[NodeProto] = field(default_factory=list)
    """The nodes whose ops the reference lacks."""

    def add(self, diagnosis: Diagnosis) -> None:
        """Keep the faults in graph order, and let the first set the verdict."""
        self.diagnoses.append(diagnosis)
        self.diagnoses.sort(key=_position)
        self.verdict = self.diagnoses[0].verdict

    def as_part_of(self, whole: Graph, part: Graph, skipped: Sequence[NodeProto]) -> None:
        """Make a result for the part of a model that the reference can run one for all of it."""
        order = {node.name: index for index, node in enumerate(whole.nodes)}
        self.skipped = sorted([*skipped, *self.skipped], key=lambda node: order[node.name])
        taken = {name for node in skipped for name in node.output}  # Those were the target's.
        self.seen.expected = {n: x for n, x in self.seen.expected.items() if n not in taken}
        for found in self.diagnoses:
            found.nodes = found.nodes or part.nodes
        if self.agreement:
            shares = self.agreement.contributors
            self.agreement.contributors = [(order[part.nodes[i].name], x) for i, x in shares]


def _position(diagnosis: Diagnosis) -> float:
    if diagnosis.culprit is not None:
        return diagnosis.culprit
    return max(diagnosis.others, default=float("inf"))
