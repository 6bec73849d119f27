"""A model whose opset is newer than the target's parser."""

from dataclasses import dataclass, replace

import pytest

from tests.models import locate, normal, parse, text
from tests.targets import Compiled, Planted
from trt_bisect.portable.options import newest_opset


@dataclass(frozen=True)
class Old(Compiled):
    def _start(self, worker):
        return replace(super()._start(worker), newest_opset=13)


@pytest.mark.parametrize(
    ("version", "opset"),
    [
        *[("7.1.3.0", 11), ("7.2.3.4", 13), ("8.2.1.9", 13), ("8.5.2.2", 16), ("8.6.1", 17)],
        *[("9.3.0.post12.dev1", 19), ("10.3.0", None)],
    ],
)
def test_the_newest_opset_of_a_release(version, opset):
    assert newest_opset(version) == opset


@pytest.mark.parametrize(("culprit", "is_newer"), [("Y", True), ("A", False)])
def test_a_culprit_that_is_newer_than_the_parser_needs_another_export(culprit, is_newer):
    model = parse(
        """(float[3, 8] x) => (float[3, 1] y) <int64[1] axes = {1}>
        { a = Tanh(x) y = ReduceMean(a, axes) }""",
        opset=18,
    )
    report = locate(model, normal(3, 8), target=Old(Planted(culprit)))
    assert report.culprit.name == culprit
    assert ("opset_version=13" in text(report)) == is_newer
    assert ("file the bug report" in text(report)) != is_newer
    assert "knows opset 13, and these ops are newer: ReduceMean." in text(report)
