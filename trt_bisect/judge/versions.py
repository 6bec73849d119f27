"""Decide which of several releases have one and the same fault."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from onnx import NodeProto

from trt_bisect.judge.failures import got_further, same_failure
from trt_bisect.trials.outcome import Failure


class Symptom(NamedTuple):
    """Holds how a fault showed in one release, so that it can be recognised in another."""

    verdict: str
    failure: Failure | None
    nodes: frozenset[str]
    """Those of its test case."""
    names: frozenset[str]
    """Of those nodes and their tensors, which a message may hold."""
    culprit: str | None = None

    @classmethod
    def of(
        cls, verdict: str, failure: Failure | None, nodes: Iterable[NodeProto], culprit: str | None
    ) -> "Symptom":
        nodes = list(nodes)
        names = frozenset(name for x in nodes for name in (x.name, *x.input, *x.output))
        return cls(verdict, failure, frozenset(x.name for x in nodes), names, culprit)

    def is_same(self, other: "Symptom") -> bool:
        if self.verdict != other.verdict:
            return False
        if self.failure and other.failure:
            return same_failure(self.failure, other.failure, self.names | other.names)
        if not (self.nodes and other.nodes):
            return self is other
        # Two releases may fuse, and so be cut, in other ways.
        is_among = self.culprit in other.nodes or other.culprit in self.nodes
        return is_among or self.nodes <= other.nodes or other.nodes <= self.nodes


def has_fault(
    fault: Symptom | None, verdict: str, seen: Sequence[Symptom], *, has_built: bool
) -> bool | None:
    """Say whether a target has the fault.

    Gives None where it stopped too early to show it, or went wrong in a way that may hide it.
    """
    if fault and any(map(fault.is_same, seen)):
        return True
    if verdict == "match" or (verdict == "rounding" and not seen):
        return False
    if not fault or not fault.failure:
        return None
    failures = [each.failure for each in seen if each.failure]
    if failures:
        return False if all(got_further(each, fault.failure) for each in failures) else None
    has_run = bool(seen) or verdict in ("rounding", "overflow")
    return False if has_run or (has_built and fault.failure.phase != "run") else None


def first_change(answers: Sequence[bool | None], *, to: bool) -> int | None:
    """Find the first index whose answer is `to`, after one with the opposite answer."""
    changes = (n for n, answer in enumerate(answers) if answer is to and (not to) in answers[:n])
    return next(changes, None)
