"""Ops that the reference lacks, such as plugins: the rest is checked, and they are listed."""

import json

import numpy as np
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import locate, node_names, normal, parse, text

X = normal(2, 8)


def with_plugin(dims="2, 8"):
    return parse(
        f"""(float[{dims}] x) => (float[{dims}] y, float[{dims}] side) {{
            a = Tanh(x) p = local.Swirl(a) b = Softplus(p) y = Neg(b) side = Abs(a) }}"""
    )


def runs_plugin(model, inputs, profile):
    for node in model.graph.node:
        if node.domain:
            node.domain, node.op_type = "", "Sin"
    return targets.healthy(model, inputs, profile)


def test_a_healthy_model_is_unchecked_and_lists_them():
    report = tb.bisect(with_plugin(), X, target=runs_plugin)
    assert report.verdict == "unchecked"
    assert "All others agree" in text(report)
    assert "Not checked: 'P' (Swirl), because the reference lacks local.Swirl." in text(report)
    assert json.loads(report.to_json())["skipped"] == [{"name": "P", "op_type": "Swirl"}]
    assert {layer.node for layer in report.layers} == {"A", "B", "Y", "SIDE"}


@pytest.mark.parametrize("node", ["A", "B"])
def test_a_fault_before_or_after_one_is_found(node):
    profile = {"x": ((1, 8), (2, 8), (4, 8))}
    target = targets.Planted(node, base=runs_plugin)
    report = tb.bisect(with_plugin("n, 8"), X, profile=profile, target=target)
    assert (report.verdict, report.culprit.name, node_names(report)) == ("wrong", node, [node])


def test_a_fault_that_needs_the_plugin_blames_nobody():
    report = locate(with_plugin(), X, target=targets.downstream("P", "Y", base=runs_plugin))
    assert (report.verdict, report.culprit) == ("inconclusive", None)


def test_a_fault_that_only_the_cut_has_does_not_count():
    target = targets.Planted("B", lambda model, _: not targets.find(model, "P"), base=runs_plugin)
    report = locate(with_plugin(), X, target=target)
    assert (report.verdict, report.culprit) == ("unchecked", None)


def test_compare_checks_the_outputs_that_do_not_need_it():
    outputs = {"y": X, "side": np.abs(np.tanh(X))}
    report = tb.compare(with_plugin(), X, outputs=outputs)
    assert "['side'] were checked, and they agree" in text(report)
    assert tb.compare(with_plugin(), X, outputs=outputs | {"side": X}).verdict == "wrong"


def test_a_plugin_that_tensorrt_lacks_is_the_culprit(rtx):
    report = locate(with_plugin(), X)
    assert (report.verdict, report.stage, report.culprit.name) == ("fails", "parse", "P")
