"""A result as HTML, also in a real browser."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import chain, normal, parse
from trt_bisect.backends.base import Capabilities
from trt_bisect.judge.difference import describe, distance
from trt_bisect.report.page.chart import chart
from trt_bisect.report.page.drawing import drawing
from trt_bisect.report.page.places import places
from trt_bisect.report.page.shape_map import shape_map
from trt_bisect.report.points import Point
from trt_bisect.search.oracle.trials import Trial

HOSTILE = "</title></svg><img src=x onerror=alert(1)>\"'><script>alert(2)</script>{{7*7}}$a$"


@pytest.fixture(scope="module")
def report():
    model, shift = chain(4, "4, 8"), np.zeros((4, 8))
    model.graph.node[2].name = HOSTILE
    model.graph.node[2].output[0] = model.graph.node[3].input[0] = f"{HOSTILE}:0"
    shift[1:3, 6] = 1
    target = targets.fused("T1", HOSTILE, shift=shift)
    return tb.bisect(model, normal(4, 8), target=target, shrink_tensors=False, cache=None)


def sweep(*shapes):
    points = [Point({HOSTILE: each}, "wrong" if each[-1] % 2 else "match") for each in shapes]
    return tb.Sweep(points, Capabilities(HOSTILE), Capabilities("reference"), 1)


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if not program:
        pytest.skip("needs Chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def opened(browser, file, scheme="light"):
    page, events = browser.new_page(color_scheme=scheme, offline=True), []
    for event in ("dialog", "console", "pageerror"):
        page.on(event, events.append)
    page.on("request", lambda request: request.url == file.as_uri() or events.append(request))
    page.goto(file.as_uri())
    assert (events, page.locator("script, img").count()) == ([], 0)
    return page


@pytest.mark.parametrize(("scheme", "ink"), [("light", 0), ("dark", 255)])
def test_a_saved_report_in_a_browser(browser, report, tmp_path, scheme, ink):
    page = opened(browser, report.save_html(tmp_path / "report.html"), scheme)
    assert page.locator(".lead p").all_inner_texts() == [
        f"wrong: The target computes wrong values at '{HOSTILE}' (Asinh).",
        "Use the workaround below. "
        "Save the reproducer, and file the bug report that comes with it.",
    ]
    assert page.locator("h4").all_inner_texts() == [
        *("Error by layer", "The reproducer", "Where the wrong elements lie"),
        *("Workaround", "Before", "After", "This run"),
    ]
    assert page.locator(".chart circle title").count() == 4
    assert page.locator(".drawing .culprit text").last.text_content() == "out float32 4x8"
    assert page.locator(".places td:last-child").all_inner_texts() == ["1 to 2", "6"]
    page.locator("summary").click()
    assert page.locator("tr.culprit td").first.inner_text() == HOSTILE
    colours = page.locator("svg text").evaluate_all("all => all.map(x => getComputedStyle(x).fill)")
    assert set(colours) == {f"rgb({ink}, {ink}, {ink})"}
    page.set_viewport_size({"width": 600, "height": 600})
    assert page.evaluate("document.documentElement.scrollWidth") <= 600


def test_a_cell_is_safe_without_the_saved_pages_policy(browser, report, tmp_path):
    cells = report._repr_html_() + sweep((1, 2), (1, 3), (2, 2))._repr_html_()
    (tmp_path / "cells.html").write_text(f"<meta charset=utf-8>{cells}", encoding="utf-8")
    page = opened(browser, tmp_path / "cells.html")
    assert page.locator(".map td").all_inner_texts() == ["match", "wrong", "match", ""]


def test_a_page_never_overwrites(tmp_path):
    sweep((1,)).save_html(tmp_path / "a.html")
    with pytest.raises(tb.BisectError, match="in use"):
        sweep((1,)).save_html(tmp_path / "a.html")


def test_dimensions_that_go_together_are_one_axis_of_the_map():
    found = shape_map(sweep((1, 8, 8, 2), (1, 9, 9, 2), (1, 9, 9, 3)).points)
    assert (found.rows, found.columns) == ([(8,), (9,)], [2, 3])


def test_the_chart_keeps_one_bad_layer_in_20000(report):
    plain = replace(report.layers[0], own_error=1e-7, allowance=1e-6, inherited_error=1e-5)
    layers = [plain] * 20_000
    layers[777] = bad = replace(plain, own_error=float("inf"), is_suspect=True)
    layers[12_345] = hidden = replace(plain, own_error=0.0, allowance=None, is_culprit=True)
    found = chart(layers)
    assert len(found.columns) + len(found.rows) < 300
    assert {bad, hidden} <= {column.layer for column in found.columns} & set(found.rows)
    assert found.rows[:2] == [hidden, bad]


def test_only_a_reproducer_that_is_there_is_called_the_proof(report):
    model = parse("(float[4] x) => (float[4] y) { r = RandomUniformLike(x) y = Add(x, r) }")
    random = tb.bisect(model, target=targets.Planted("R", shift=0.01))
    assert (random.culprit.name, random.reproducer) == ("R", None)
    assert "the proof" in report._repr_html_() and "the proof" not in random._repr_html_()


def test_code_in_the_next_step_is_set_as_code():
    page = tb.bisect(chain(1), target=targets.healthy)._repr_html_()
    assert "<code>compare</code>" in page and "`" not in page


@pytest.mark.parametrize("seed", range(10))
def test_no_boxes_overlap_and_every_edge_goes_down_one_row(seed):
    random, names, lines = np.random.default_rng(seed), ["x", "z"], []
    for number in range(5 + 8 * seed):
        lines.append(f"t{number} = Sum({', '.join(random.choice(names, 3))})")
        names.append(f"t{number}")
    model = parse(f"(float[2] x, float[2] z) => (float[2] {names[-1]}) {{ {' '.join(lines)} }}")
    found = drawing(model, {}, "T3")
    assert [box.lines[1] for box in found.boxes if box.kind == "culprit"] == ["T3"]
    assert sum(box.kind in ("node", "culprit") for box in found.boxes) + found.left_out == len(
        lines
    )
    for box in found.boxes:
        assert box.width / 2 <= box.x <= found.width - box.width / 2
        assert all(each.row == box.row - 1 and each.bottom < box.top for each in box.above)
        beside = (each for each in found.boxes if each.row == box.row and each is not box)
        assert all(abs(each.x - box.x) > (each.width + box.width) / 2 for each in beside)


def test_one_wrong_element_in_a_million_is_shown():
    expected = np.zeros((1, 1000, 1000))
    actual = expected.copy()
    actual[0, 999, 0] = np.nan
    wrong = describe("y", expected, actual, distance(expected, actual), expected, 0)
    arrays = {"actual": {"y": actual}, "expected": {"y": expected}, "allowance": {"y": expected}}
    found = places(Trial(None, wrong=[wrong], **arrays))
    assert [(axis.number, axis.text) for axis in found.axes] == [(1, "999"), (2, "0")]
    assert [path for _, path in found.plane.shades] == ["M0 47h1v1h-1z"]
