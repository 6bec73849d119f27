"""What the steps hand to each other."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import NodeProto

from trt_bisect.graph import walk
from trt_bisect.judge import ErrorBound, Evidence
from trt_bisect.judge.verdict import Blame, Verdict, blame, verdict
from trt_bisect.search.oracle import Oracle, Trial
from trt_bisect.search.subgraph import Cutter, TestCase
from trt_bisect.tensors import Tensors
from trt_bisect.trials.strands import lazy


@dataclass(frozen=True, eq=False)
class Whole:
    """Holds the run of the untouched model, on the sample that the search is about."""

    oracle: Oracle
    trial: Trial
    bound: ErrorBound | None = None
    """None if the target failed."""
    runs: int = 0


@dataclass(frozen=True, eq=False)
class Fault:
    """Holds a test case that has been run and has gone wrong, and the evidence on it."""

    oracle: Oracle
    trial: Trial
    evidence: Evidence
    origin: "Fault | None" = None
    """For an edited test case, the fault as it was confirmed in the user's graph."""
    suspects: frozenset[str] = frozenset()
    """For an edited test case, the culprit is one of these. Empty if it may be any node."""
    is_minimal: bool = False
    """Whether every way to remove one more node has been tried."""
    full_bound: tuple[Tensors, Tensors] | None = None
    """The expected values, and their allowance by every draw."""
    neutral: "tuple[Fault, Sequence[str]] | None" = None
    """The same fault without the user's names and values, and what is original all the same."""

    @classmethod
    def of(cls, oracle: Oracle, trial: Trial) -> "Fault":
        evidence = Evidence(trial.failure, earlier=oracle.session.target.earlier)
        return cls(replace(oracle, failure=trial.failure), trial, evidence)

    @property
    def cutter(self) -> Cutter:
        return self.oracle.cutter

    @property
    def nodes(self) -> frozenset[int]:
        return self.trial.subgraph.nodes

    @lazy
    def test_case(self) -> TestCase:
        return self.cutter.test_case(self.trial.subgraph)

    @property
    def verdict(self) -> Verdict:
        return verdict([self.evidence])

    @property
    def blame(self) -> Blame:
        return blame(self.evidence)

    @lazy
    def culprit(self) -> int | None:
        name = self.blame.node
        return None if name is None else self.cutter.graph.position(name)

    @property
    def gives_nan_or_inf(self) -> bool:
        """Say whether a wrong tensor holds a NaN or an inf.

        Such values spread, and hide whatever goes wrong after them.
        """
        return not all(np.isfinite(self.trial.actual[x.tensor]).all() for x in self.trial.wrong)

    @property
    def named_node(self) -> int | None:
        """Give the node that the target's own error points to."""
        position = self.trial.failure.node if self.trial.failure else None
        order = sorted(self.nodes)
        return order[position] if position is not None and position < len(order) else None

    @property
    def mentioned_nodes(self) -> list[int]:
        """List its nodes that the message names, or whose result or inner node it names."""
        nodes, message = self.cutter.graph.nodes, self.trial.failure and self.trial.failure.message

        def mentioned(suffix: str) -> list[int]:
            def is_mentioned(name: str) -> bool:
                pattern = rf"(?<![\w/.]){re.escape(name)}{suffix}(?![\w/])"
                return bool(name and message and name in message and re.search(pattern, message))

            def names(index: int) -> Iterator[str]:
                return (n for x in walk.nested_nodes([nodes[index]]) for n in (x.name, *x.output))

            return [
                i for i in self.cutter.real_nodes(self.nodes) if any(map(is_mentioned, names(i)))
            ]

        # A parser may number the layers that it makes of a node.
        return mentioned("") or mentioned(r"_\d+")

    @property
    def users_node(self) -> NodeProto | None:
        """Give the culprit in the user's graph, or the If, Loop or call there that holds it."""
        origin, name = self.origin or self, self.blame.node
        nodes, outer = origin.cutter.graph.nodes, origin.cutter.holders
        holders = (
            *(node for node in nodes if node.name == name),
            *(() if origin.culprit is None else [nodes[origin.culprit]]),
            *(node for node in nodes if any(x.name == name for x in walk.nested_nodes([node]))),
        )
        return outer.get(holders[0].name, holders[0]) if name and holders else None

    @property
    def reportable(self) -> "Fault":
        """Give the fault to report.

        That is this one, unless it is an unconfirmed edit that gains nothing or may move the
        culprit. Then it is its origin.
        """
        is_unsure = self.trial.subgraph.untouched or len(self.suspects) > 1
        return self.origin if self.origin and not self.evidence.repeats and is_unsure else self

    def knowing(self, **evidence: Any) -> "Fault":
        """Give a copy with these fields of Evidence set."""
        return replace(self, evidence=replace(self.evidence, **evidence))

    def with_trial(self, trial: Trial) -> "Fault":
        """Give the fault as another subgraph shows it, which has not been built again yet."""
        return replace(self, trial=trial).knowing(repeats=None)

    def suspect_and_rest(self) -> tuple[int | None, frozenset[int]]:
        """Give the first wrong tensor's writer or a failure's last node, and the other nodes."""
        cutter, wrong = self.cutter, self.trial.wrong
        real = cutter.real_nodes(self.nodes) or sorted(self.nodes)
        writers = cutter.graph.producers(each.tensor for each in wrong)
        if wrong and not writers:
            return None, frozenset()
        suspect = writers[0] if writers else real[-1]
        return suspect, cutter.all_but(suspect, self.nodes)
