"""What a search found, as facts. Putting them in words is the report's job."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from onnx import NodeProto

from trt_bisect.backends import kernels
from trt_bisect.graph import Graph, walk
from trt_bisect.judge import Agreement, Difference, Evidence, Flaw, Obstacle
from trt_bisect.judge.failures import same_failure
from trt_bisect.judge.verdict import Blame, Verdict, blame, verdict
from trt_bisect.judge.versions import Symptom
from trt_bisect.search.oracle import Scan, Trial
from trt_bisect.search.remedy import Accuracy, Change, Conversion, Fix, Parts, ScaleCheck
from trt_bisect.search.subgraph import TestCase
from trt_bisect.tensors import Tensors

INTERRUPTED = "was interrupted"


class UntilMended(str):
    """Marks a note that the search could not see past the listed faults. A remedy replaces it."""


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """Describes one fault, in a form that outlasts the workers."""

    evidence: Evidence
    graph: Graph
    trial: Trial | None = None
    """The failed run of the test case or, with none, of the whole model."""
    test_case: TestCase | None = None
    others: Sequence[NodeProto] = ()
    """The rest of its nodes, Constants aside, shape and weight arithmetic last."""
    expected: Tensors = field(default_factory=dict)
    allowance: Tensors = field(default_factory=dict)
    is_minimal: bool = False
    inside: NodeProto | None = None
    """The If or Loop of the user's graph whose body holds the culprit."""
    measured: "Diagnosis | None" = None
    """The fault with the user's own values and shapes, if the test case has others."""
    neutral: "tuple[Diagnosis, Sequence[str]] | None" = None
    is_withheld: bool = False
    """Whether a neutral test case was asked for and could not be made."""
    occurs_at: Sequence[str] = ()
    """The user's nodes that the parser named for this fault, or that a build showed it in."""

    @property
    def verdict(self) -> Verdict:
        return verdict([self.evidence])

    @property
    def blame(self) -> Blame:
        return blame(self.evidence)

    @cached_property
    def culprit(self) -> NodeProto | None:
        name = self.blame.node
        return None if name is None else self.graph.nodes[self.graph.position(name)]

    @cached_property
    def kernels(self) -> list[kernels.Kernel]:
        """List the kernels of the test case's engine."""
        is_shown = self.test_case and not self.blame.is_set_up
        return kernels.around(self.blame.node, self.trial.log) if is_shown and self.trial else []

    @property
    def symptom(self) -> Symptom:
        failure = self.trial.failure if self.trial else None
        untraced = self.graph.nodes if failure else ()  # Its message may name any of them.
        nodes = self.test_case.model.graph.node if self.test_case else untraced
        return Symptom.of(self.verdict, failure, nodes, self.blame.node)

    @property
    def _needed_ops(self) -> list[str]:
        """List the other ops that the fault needs, without readers that any op could replace."""
        return sorted(walk.op(x) for x in self.others if x.name not in self.evidence.readers)

    def has_cause_of(self, other: "Diagnosis") -> bool:
        """Say whether two faults have one cause.

        They must be at the same op, with the same message or, for wrong values, among the same ops.
        """
        if self.culprit is None or other.culprit is None or self.verdict != other.verdict:
            return False
        ours, theirs = (x.trial.failure if x.trial else None for x in (self, other))
        graphs = (self.graph, other.graph)
        names = [
            n for x in graphs for node in x.nodes for n in (node.name, *node.input, *node.output)
        ]
        if ours and theirs:
            is_alike = same_failure(ours, theirs, names)
        else:
            is_alike = self._needed_ops == other._needed_ops
        return is_alike and walk.op(self.culprit) == walk.op(other.culprit)


@dataclass(frozen=True)
class Result:
    diagnoses: Sequence[Diagnosis] = ()
    """In graph order."""
    agreement: Agreement | None = None
    obstacle: Obstacle | None = None
    detail: str | None = None
    """The message, node or outputs that the obstacle is about."""
    flaw: Flaw | None = None
    stopped: str | None = None
    is_partial: bool = False
    """Whether a step left a part of the model out."""
    sample: int = 0
    """An index into the user's samples, and then into the made-up ones."""
    is_sample_right: Sequence[bool] = ()
    """Of several samples with given outputs, one of them wrong, for each that was judged."""
    whole: Trial | None = None
    """The run of the untouched model."""
    errors_so_far: Sequence[Difference] = ()
    """Each output's error, judged or not, for a search that stops before it has a verdict."""
    forgives_overflow: bool = False
    expected: Tensors = field(default_factory=dict)
    outputs: Tensors = field(default_factory=dict)
    outputs_of_all: Sequence[Tensors] = ()
    """The target's, for each sample."""
    expected_of_all: Sequence[Tensors] = ()
    """The reference's, if it has run a whole validation set."""
    scan: Scan = field(default_factory=Scan)
    bodies_run: frozenset[tuple[str, str]] = frozenset()
    """For each If and Loop of the main graph, its name with each body that some sample runs."""
    skipped: Sequence[NodeProto] = ()
    """The nodes whose ops the reference lacks."""
    refusal: str | None = None
    notes: Sequence[str] = ()
    hints: Sequence[str] = ()
    log: str = ""
    accuracy: Accuracy | None = None
    conversion: Conversion | None = None
    scales: ScaleCheck | None = None
    fix: Fix | None = None
    fixes_tried: Sequence[Change] = ()
    unavoided: Sequence[str] = ()
    """With no workaround, the nodes whose fault no change mended even in a subgraph."""
    fallback: Parts | None = None

    @property
    def verdict(self) -> Verdict:
        obstacle = Obstacle.FLAWED_MODEL if self.flaw else self.obstacle
        return verdict([each.evidence for each in self.diagnoses], self.agreement, obstacle)

    @property
    def differences(self) -> Sequence[Difference]:
        """Give each output's error, for a model in which no fault was found."""
        if self.agreement:
            return self.agreement.differences
        return self.errors_so_far if self.stopped and not self.diagnoses else ()

    @property
    def is_complete(self) -> bool:
        """Say whether every fault is listed. It is False whenever there may be others."""
        is_cut_short = self.stopped or self.is_partial or self.refusal
        is_traced = all(each.test_case and each.culprit is not None for each in self.diagnoses)
        is_open = self.verdict in ("unchecked", "inconclusive") or self.skipped
        return is_traced and not is_cut_short and not is_open

    @property
    def causes(self) -> list[list[Diagnosis]]:
        groups: list[list[Diagnosis]] = []
        for found in self.diagnoses:
            if group := next((x for x in groups if x[0].has_cause_of(found)), None):
                group.append(found)
            else:
                groups.append([found])
        return groups

    def as_the_user_has_it(self, found: Diagnosis) -> Trial | None:
        """Give the trial with the user's own values and shapes.

        If the set-up is at fault, what goes wrong in a subgraph would only mislead.
        """
        is_set_up = found.blame.is_set_up and self.whole and self.whole.is_faulty
        return self.whole if is_set_up else (found.measured or found).trial

    def noting(self, *notes: str) -> "Result":
        return replace(self, notes=[*self.notes, *notes])

    def misfed(self, hint: str) -> "Result":
        """Add a hint that the application feeds the model wrongly, and take back any `match`.

        Such an application cannot ship, however right the engine is.
        """
        obstacle = Obstacle.MISFED if self.verdict == "match" else self.obstacle
        return replace(self, hints=[hint, *self.hints], obstacle=obstacle)

    def as_part_of(self, whole: Graph, skipped: Sequence[NodeProto]) -> "Result":
        """Turn the result for the part that the reference can run into one for the whole model."""
        names = {node.name for node in (*skipped, *self.skipped)}
        taken = {name for node in skipped for name in node.output}  # Those were the target's.
        expected = {name: x for name, x in self.expected.items() if name not in taken}
        return replace(
            self,
            skipped=[x for x in whole.nodes if x.name in names],
            expected=expected,
            outputs_of_all=(),
        )
