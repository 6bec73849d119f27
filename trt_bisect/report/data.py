"""A search's facts as JSON data."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from onnx import NodeProto

from trt_bisect.graph import walk
from trt_bisect.graph.sources import source_of
from trt_bisect.judge.failure_kinds import Kind, Setting, kind_of, setting_named
from trt_bisect.report import reasons, sources, words
from trt_bisect.search.result import Diagnosis
from trt_bisect.tensors import Profile


def node_as_data(node: NodeProto) -> dict[str, str]:
    return {"name": node.name, "op_type": node.op_type}


def culprit_as_data(found: Diagnosis) -> dict[str, str] | None:
    return None if found.culprit is None else node_as_data(found.culprit)


def kind_of_failure(found: Diagnosis) -> Kind | None:
    """Classify a finding that is a failure. None for any other."""
    failure = found.trial.failure if found.trial else found.evidence.failure
    return kind_of(failure, has_culprit=found.culprit is not None) if failure else None


def lacking_setting(found: Diagnosis) -> Setting | None:
    """Give the setting for lack of which the model fails, if that is the finding."""
    failure = found.evidence.failure
    return setting_named(failure) if failure and kind_of_failure(found) == "setting" else None


def finding_as_data(found: Diagnosis, target: str) -> dict[str, Any]:
    trial, test_case = found.trial, found.test_case
    failure = trial and trial.failure
    measured = found.measured or found
    evidence, culprit = found.evidence, culprit_as_data(found)
    source = None if found.culprit is None else source_of(found.culprit)
    setting = lacking_setting(found)
    return {
        "verdict": found.verdict,
        "stage": failure and failure.stage,
        "kind": kind_of_failure(found),
        "setting": setting and {"option": setting.option, "flag": setting.flag},
        "culprit": culprit and (culprit | ({"source": asdict(source)} if source else {})),
        "inside": found.inside and node_as_data(found.inside),
        "summary": words.headline(found, target),
        "message": failure.message if failure else reasons.why(measured.evidence, target),
        "differences": _differences(measured),
        "needs": list(map(node_as_data, found.others)),
        "needed_sources": list(map(asdict, sources.distinct(found.others))),
        "kernels": list(map(asdict, found.kernels)),
        "begins_at": evidence.onset and asdict(evidence.onset),
        "needs_dynamic_shape": evidence.needs_dynamic_shape,
        "needs_earlier_calls": evidence.earlier is not None,
        "needs_serving": [name for each in evidence.needs_serving for name in each],
        "passes_in": evidence.passes_in,
        "hidden_by_marking": evidence.marking.hides_fault,
        "evaluator_agrees": evidence.evaluator_gives and evidence.evaluator_gives == "expected",
        "repeats": evidence.repeats and asdict(evidence.repeats),
        "reproducer": test_case
        and {
            "nodes": len(list(walk.nested_nodes(test_case.model.graph.node))),
            "differences": _differences(found),
            "is_minimal": found.is_minimal,
            "profiles": profiles_as_data(test_case.profiles),
        },
    }


def _differences(found: Diagnosis) -> list[dict[str, Any]]:
    return [asdict(each) for each in found.trial.wrong] if found.trial else []


def profiles_as_data(profiles: Sequence[Profile]) -> list[dict[str, object]]:
    return [
        {
            name: dict(zip(("min", "opt", "max"), bounds, strict=True))
            for name, bounds in each.items()
        }
        for each in profiles
    ]


def json_safe(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings "nan", "inf" and "-inf"."""
    if isinstance(value, dict):
        return {key: json_safe(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(each) for each in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
