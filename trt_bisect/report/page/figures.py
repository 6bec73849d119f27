"""Put a report's words and figures together."""

from collections.abc import Sequence
from dataclasses import dataclass

from trt_bisect.backends import kernels
from trt_bisect.report.layers import Layer
from trt_bisect.report.page import render
from trt_bisect.report.page.before_and_after import BeforeAndAfter
from trt_bisect.report.page.chart import chart
from trt_bisect.report.page.curves import Curves
from trt_bisect.report.page.drawing import Drawing, drawing
from trt_bisect.report.page.modules import module_tree
from trt_bisect.report.page.places import Places, places
from trt_bisect.report.reproducer import Reproducer
from trt_bisect.report.story import Story
from trt_bisect.search.oracle import Trial


@dataclass(frozen=True)
class Figures:
    """What is drawn of one fault. It holds no node of the user's model, so that can be freed."""

    reproducer: Reproducer | None = None
    trial: Trial | None = None
    """With the user's own values and shapes."""

    def drawing(self) -> Drawing | None:
        if not (shown := self.reproducer):
            return None
        culprit = shown._record.culprit["name"] if shown._record.culprit else None
        known = shown.inputs | shown.expected
        return drawing(shown.model, known, culprit, kernels.around(culprit, shown.log))

    def places(self) -> Places | None:
        return places(self.trial) if self.trial else None


def report_html(
    story: Story,
    figures: Sequence[Figures],
    layers: Sequence[Layer],
    before_and_after: BeforeAndAfter | None,
    curves: Curves | None,
) -> str:
    findings = zip(story.sections, figures or [Figures()], strict=True)
    return render.fragment(
        "report",
        findings=[(section, each.drawing(), each.places()) for section, each in findings],
        flaw=story.flaw,
        overview=story.overview,
        chart=chart(layers),
        modules=module_tree(layers),
        workaround=story.workaround,
        tried=story.tried,
        fallback=story.fallback,
        before_and_after=before_and_after,
        curves=curves,
        circumstances=story.circumstances,
    )
