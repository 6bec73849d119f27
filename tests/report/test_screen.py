"""The printed report fits on a screen, and what it leaves out is still at hand."""

import json

import pytest

import trt_bisect as tb
from tests import targets
from tests.models import bisect_case, locate, normal, parse, text
from trt_bisect.prose import shortened
from trt_bisect.report import layout, screen, words
from trt_bisect.report.story import Story

WORDS = "alpha beta-gamma delta epsilon " * 200


@pytest.mark.parametrize("most", range(10, 40))
def test_a_message_is_cut_after_a_whole_word(most):
    cut = shortened(WORDS, most)
    assert len(cut) <= most and cut.endswith(" ...")
    assert WORDS.startswith(cut.removesuffix("..."))


def test_short_text_stays_and_one_endless_word_is_still_bounded():
    assert shortened("a  b\n", 5) == "a  b\n"
    assert shortened("x" * 100, 10) == "xxxxxx ..."


@pytest.mark.parametrize(
    ("given", "counted"),
    [
        ("Run 'a', 'b', 'c' and 4 more on it.", "Run 'a' and 6 more on it."),
        ("Mark 'a', 'b'; fold 'c', 'd', 'e'.", "Mark 'a', 'b'; fold 'c' and 2 more."),
        ("Use fp32_nodes=['a', 'b', 'c', 'd'].", "Use fp32_nodes=['a', 'b', 'c', 'd']."),
    ],
)
def test_lists_of_names_are_counted_unless_they_are_code(given, counted):
    assert words.counted(given) == counted


@pytest.mark.parametrize("filler", [WORDS, "x" * 5000, "a/b " * 2000, "one\ntwo\n" * 500])
def test_no_story_is_longer_than_a_screen(filler):
    section = layout.Section("fails", filler, filler, [])
    labels = ["Workaround", "Checked", "Fallback", *(f"Cause {n}" for n in range(1, 11))]
    labels += ["More causes"]
    gist = [*section.lead, *((label, filler) for label in labels)]
    story = Story([section], gist, None, None, [filler] * 30, [("Target", "TensorRT")])
    lines = screen.fitted(story, (), has_findings=True).splitlines()
    assert len(lines) <= 40 and lines[0].startswith("fails:")
    assert {"Next", *labels, "More"} <= {line.partition(":")[0].strip() for line in lines}


def test_a_path_with_spaces_is_whole_or_absent():
    path = "/home/ada/my secret project/net.py"
    for padding in range(20, 60):
        lines = layout.lines("Source", f"{'ab ' * padding}{path}:3 and so on", 2, [path])
        assert all(path in line for line in lines if "/home" in line or "secret" in line)


def test_a_real_report_leads_with_the_remedy_and_says_each_thing_once(rtx):
    report = bisect_case("many_blockers")
    said = text(report)
    assert said.index("Next:") < said.index("Workaround:") < said.index("Cause 1:")
    assert said.count("Next:") == said.count("Antialiasing") == said.count("no defect") == 1
    assert "Resize at 9 nodes, such as 'antialias0'" in said and "antialias1" not in said
    assert "antialias1" in report.workaround.description
    details = json.loads(report.to_json())["details"][1]
    for whole in (text(report.findings[1]), report._repr_html_(), str(details)):
        assert "It failed in 2 of 2 builds" in whole
    assert "It failed in" not in said and "print(report.findings[i])" in said


def test_a_dozen_causes_fit(rtx):
    nodes = " ".join(f"t{n + 1} = local.Op{n}(t{n})" for n in range(12))
    report = locate(parse(f"(float[2] t0) => (float[2] t12) {{ {nodes} }}"), normal(2))
    assert len(report.causes) > 10 and len(str(report).splitlines()) <= 40
    assert "more: print(report.findings[10])" in text(report)
    assert "at 'T11' (Op10)" in text(report.findings[10])


def test_causes_share_a_message_and_a_next_step():
    builder = targets.AtEach(targets.is_op("Sin", "Atan"), targets.refuse)
    model = parse("(float[2] x) => (float[2] a, float[2] b) { a = Sin(x) b = Atan(x) }")
    report = locate(model, target=targets.Compiled(builder))
    said = text(report)
    assert len(report.causes) == 2 and "Atan at 'B': As for cause 1." in said
    assert said.count("Save the reproducer") == 1


def test_one_finding_keeps_its_details_but_not_what_did_not_help():
    model = parse("(float[2, 8] x) => (float[2, 8] y) { a = Sin(x) y = Atan(a) }")
    report = tb.bisect(model, target=targets.downstream("A", "Y"))
    assert all(f"{label}:" in text(report) for label in ("Error", "Reproducer", "Confirmed"))
    assert "None found." in text(report) and "did not help" not in text(report)
    for whole in (text(report.findings[0]), report._repr_html_(), report.to_json()):
        assert "These did not help" in whole


def test_a_remedy_takes_back_the_advice_to_mend_first(rtx):
    graph = """(float[4] x) => (float[4] y) { d = Unique(x) narrow = Cast<to=2>(x)
        shifted = BitShift<direction="LEFT">(narrow, narrow) wide = Cast<to=1>(shifted)
        most = ReduceMax(d) s = Add(wide, most) y = MatMul(s, w) }"""
    model, x = parse(graph, w=normal(4, 4)), abs(normal(4))
    assert "Mend the causes above" in text(locate(model, x))
    report = tb.bisect(model, x)
    assert (report.workaround or report.fallback) and not report.is_complete
    assert "Mend the causes" not in report.to_json()
    assert "Other causes may lie behind" in text(report)
