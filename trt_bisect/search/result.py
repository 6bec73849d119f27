"""What a search found, as facts. Putting them in words is the report's job."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from trt_bisect.judge.difference import Difference
from trt_bisect.judge.ties import Tie
from trt_bisect.search.problem import Trial
from trt_bisect.search.subject import Piece, Subject
from trt_bisect.tensors import Tensors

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
    piece: Piece | None = None
    expected: Tensors = field(default_factory=dict)
    culprit: int | None = None
    others: Sequence[int] = ()
    """The rest of the reproducer's nodes, Constants aside, shape and weight arithmetic last."""
    needed: Sequence[int] = ()
    """Those of the others that were each cut out, upon which the fault did not show."""
    reason: str | None = None
    """What overflows or is undefined, or why the reference is the suspect."""
    doubt: str | None = None
    """Why no node is named."""
    needs_dynamic_shape: bool = False
    hidden_by_marking: bool = False
    behind_another: bool = False
    """Whether it showed only once an earlier failure was cut out."""
    passes_without_culprit: bool = False
    evaluator_agrees: bool | None = None
    """Whether ONNX's evaluator agrees with the reference. None if it could not say."""
    repeats: Repeats | None = None
    reach: Literal["explains", "unseen"] | None = None
    """What the reproducer's wrong values, put into the whole model, do to its outputs."""

    def attach(self, subject: Subject, trial: Trial) -> None:
        """Take a failed trial as the reproducer. Runs nothing, so it is safe after Ctrl-C."""
        self.trial, self.piece = trial, subject.piece(trial.selection)
        nodes = trial.selection.nodes - {self.culprit}
        self.others = list(dict.fromkeys(subject.main_nodes(nodes) + subject.real_nodes(nodes)))
        names = [value.name for value in self.piece.model.graph.output]
        known = subject.values_so_far
        self.expected = trial.expected or {name: known[name] for name in names if name in known}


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
class Result:
    verdict: Verdict = "inconclusive"
    diagnoses: list[Diagnosis] = field(default_factory=list)
    agreement: Agreement | None = None
    reason: str | None = None
    """Why the verdict is `unchecked` or `inconclusive`, when no diagnosis says."""
    sample: int = 0
    notes: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    log: str = ""

    def add(self, diagnosis: Diagnosis) -> None:
        """Keep the faults in graph order, and let the first set the verdict."""
        self.diagnoses.append(diagnosis)
        self.diagnoses.sort(key=_position)
        self.verdict = self.diagnoses[0].verdict


def _position(diagnosis: Diagnosis) -> float:
    if diagnosis.culprit is not None:
        return diagnosis.culprit
    return max(diagnosis.others, default=float("inf"))
