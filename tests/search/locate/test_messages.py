"""A failure's message may point the way. Only cuts and controls may blame a node."""

from dataclasses import dataclass

import pytest

from tests import targets
from tests.models import chain, locate, node_names
from trt_bisect.errors import RuntimeFailure


def mentioning(name):
    def refuse():
        raise RuntimeFailure(f"No supported formats for {name}")

    return targets.Compiled(targets.fused("T70", "T71", effect=refuse))


@pytest.mark.parametrize("name", ["T70", "t71"])
def test_a_mentioned_node_or_tensor_saves_building_large_subgraphs(name):
    report = locate(chain(120), target=mentioning(name), workers=1)
    assert (report.culprit.name, node_names(report)) == ("T71", ["T70", "T71"])
    assert max(report._counts.sizes[1 : report._counts.confirmed[0].builds]) <= 5


def test_an_innocent_node_that_is_mentioned_is_not_blamed():
    report = locate(chain(120), target=mentioning("T7"), workers=1)
    assert (report.culprit.name, node_names(report)) == ("T71", ["T70", "T71"])


@dataclass(frozen=True)
class Tallying(targets.Compiled):
    tally: object = None

    def _build(self, job, enter):
        run = super()._build(job, enter)

        def counted(*arguments):
            with self.tally.open("a") as file:
                print(len(job.model), file=file)
            return run(*arguments)

        return counted


def test_cuts_for_a_failure_to_build_are_not_run(tmp_path):
    target = Tallying(targets.fused("T7", "T8", effect=targets.refuse), tally=tmp_path / "runs")
    report = locate(chain(12), target=target, workers=1)
    assert (report.stage, report.culprit.name) == ("build", "T8")
    assert len(set(target.tally.read_text().split())) == 1  # The rest of the model.
