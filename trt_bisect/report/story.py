"""Choose what a report says, and in which order."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from trt_bisect.backends.base import Backend, Capabilities
from trt_bisect.graph import walk
from trt_bisect.loading.case import Case
from trt_bisect.report import (
    accuracy,
    advice,
    causes,
    conversion,
    differences,
    fallback,
    reasons,
    sources,
    words,
    workaround,
)
from trt_bisect.report.layout import Section
from trt_bisect.report.record import Record
from trt_bisect.search.result import Result, UntilMended
from trt_bisect.tensors import shapes_of
from trt_bisect.trials.counts import Counts


@dataclass(frozen=True)
class Sides:
    """What a result was made with."""

    target: Capabilities
    reference: Capabilities
    counts: Counts = field(default_factory=Counts)
    backend: Backend | None = None
    timeout: float | None = None
    saved: Record | None = None
    """For a rerun, what the reproducer showed when it was saved."""
    is_probe: bool = False

    @property
    def builds(self) -> int:
        return len(self.counts.sizes)


@dataclass(frozen=True)
class Story:
    """Holds all that a report says. The page shows the whole, and the text only its `gist`."""

    sections: list[Section]
    """One for each fault, or else one for the whole model."""
    gist: list[tuple[str, str]]
    """What leads the text: the verdict, the remedy, and the one fault's details or each cause."""
    workaround: str | None
    tried: str | None
    """With no workaround, the changes that did not help."""
    notes: list[str]
    facts: list[tuple[str, str]]
    overview: Section | None = None
    """The causes and their counts, if there are several faults."""
    fallback: str | None = None
    flaw: Section | None = None
    """What is wrong with the model itself, if the target has faults too. It comes first."""

    @property
    def lead(self) -> Section:
        """The section that a summary is taken from."""
        return self.flaw or self.sections[0]

    @property
    def circumstances(self) -> list[tuple[str, str]]:
        return [*(("Note", note) for note in self.notes), *self.facts]

    def of_finding(self, number: int) -> str:
        """Give one finding in full, with the changes that did not help."""
        section, tried = self.sections[number], [("Tried", self.tried)] if self.tried else []
        return replace(section, paragraphs=[*section.paragraphs, *tried]).as_text()


def tell(result: Result, case: Case, sides: Sides) -> Story:
    target, own = sides.target.name, _sections(result, case, sides)
    hints = [("Hint", hint) for hint in result.hints]
    figures = [
        *(
            conversion.paragraphs(result.conversion, case.graph, sides.target)
            if result.conversion
            else ()
        ),
        *(accuracy.paragraphs(result.accuracy, target) if result.accuracy else ()),
        *(accuracy.on_scales(result.scales) if result.scales else ()),
    ]
    skipped = [("Not checked", words.skipped(result.skipped))] if result.skipped else []
    sections = [replace(each, paragraphs=list(each.paragraphs)) for each in own]
    if len(sections) > 1:
        for number, section in enumerate(sections, 1):
            section.paragraphs.insert(0, ("Finding", f"{number} of {len(sections)}."))
    first = sections[0].paragraphs
    first[:] = [*hints, *first, *figures] if result.diagnoses else [*figures, *hints, *first]
    sections[-1].paragraphs.extend(skipped)

    overview, flaw = causes.overview(result, case.graph, target), None
    if result.flaw and result.diagnoses:
        what, step = reasons.of_flaw(result.flaw)
        flaw = Section(result.verdict, what, f"{step} The other faults follow.", [])
    change = _workaround(result, case)
    parts = fallback.describe(result.fallback, target) if result.fallback else None
    remedy = [*([("Fallback", parts)] if parts else ()), *change]
    if overview and len(sections) > 1:
        step = causes.next_step(result, own)
        step += "" if result.is_complete else f" {causes.MAY_BE_MORE}"
        each = causes.one_each(result, case.graph, own)
        gist = [*replace(overview, next_step=step).lead, *remedy, *each, *hints, *figures, *skipped]
    else:
        at = [("At", f"{causes.places(result.diagnoses, case.graph)}.")] if overview else []
        gist = [*sections[0].lead, *remedy, *at, *sections[0].paragraphs]
    is_mended = result.fix or not result.fixes_tried
    return Story(
        sections,
        [*(flaw.lead if flaw else ()), *gist],
        " ".join(text for _, text in change) or None,
        None if is_mended else workaround.describe_tried(result.fixes_tried),
        list(dict.fromkeys(_notes(result, case, sides))),
        list(_facts(result, case, sides)),
        overview,
        parts,
        flaw,
    )


def _sections(result: Result, case: Case, sides: Sides) -> list[Section]:
    """Tell of each fault by itself or, with none, of the whole model."""
    target = sides.target.name
    can_search = sides.backend is not None and sides.target.takes_any_model
    is_function = sides.target.is_function or (
        sides.reference.is_function and sides.backend is not None and result.verdict == "wrong"
    )
    sections = [
        Section(
            found.verdict,
            words.headline(found, target),
            advice.for_fault(found, result, target, can_search=can_search, is_function=is_function),
            list(words.details(found, result, target, is_rerun=sides.saved is not None)),
        )
        for found in result.diagnoses
    ] or [_without_fault(result, case, sides)]
    newer, known = _newer_ops(case, sides.target), sides.target.newest_opset
    for number, found in enumerate(result.diagnoses):
        if found.culprit and found.culprit.op_type in newer and found.verdict in ("wrong", "fails"):
            sections[number] = replace(sections[number], next_step=advice.for_opset(known, result))
    if sides.saved:
        step = advice.for_rerun(result, sides.saved, sections[0].next_step)
        sections[0] = replace(sections[0], next_step=step)
    if sides.is_probe:
        step = advice.for_probe(result, sections[0].next_step)
        headline = re.sub(r"\b([Tt])he model\b(?!')", r"\1his part", sections[0].headline)
        sections[0] = replace(sections[0], headline=headline, next_step=step)
    return sections


def _workaround(result: Result, case: Case) -> list[tuple[str, str]]:
    """Give the change and its proof apart, so that a long change leaves room for the caveats."""
    if not (fix := result.fix):
        when = " before the search stopped" if result.stopped and not result.fallback else ""
        return [("Workaround", f"None found{when}.")] if result.fixes_tried else []
    places = sources.briefly(sources.of_nodes(case.graph, fix.nodes))
    shown = list(workaround.what_was_shown(fix))
    if result.accuracy and not fix.repair:
        shown.append("To hold it to your original or to accept_all, bisect the patched model.")
    return [("Workaround", workaround.what_to_change(fix, places)), ("Checked", " ".join(shown))]


def _newer_ops(case: Case, target: Capabilities) -> list[str]:
    own, known = walk.opset(case.graph.model), target.newest_opset
    if known is None or own <= known:
        return []
    nodes = {walk.op(node): node for node in walk.every_node(case.graph.model)}
    return sorted(node.op_type for node in nodes.values() if walk.is_newer(node, own, known))


def _notes(result: Result, case: Case, sides: Sides) -> Iterator[str]:
    remedy = advice.remedy_of(result)
    for note in result.notes:
        if remedy and isinstance(note, UntilMended):
            yield f"Other causes may lie behind those listed. The {remedy} gets past them too."
        else:
            yield str(note)
    if result.stopped:
        yield f"The search {result.stopped}. This is the best result so far."
    if result.agreement and result.agreement.needs_fp16 and result.verdict != "match":
        yield f"{reasons.ONLY_FP16} {reasons.UNLESS_FP16}"
    if result.refusal:
        yield f"Some subgraphs could not be tried. {result.refusal}"
    yield from case.notes
    if result.verdict != "match" and (newer := _newer_ops(case, sides.target)):
        target, known = sides.target.name, sides.target.newest_opset
        yield f"This {target} knows opset {known}, and these ops are newer: {words.listed(newer)}."


def _without_fault(result: Result, case: Case, sides: Sides) -> Section:
    agreement = result.agreement
    target = sides.target.name
    headline = reasons.of_result(result, target)[0] or "The outputs agree, up to rounding."
    if agreement and result.verdict == "rounding":
        headline = f"The differences are only rounding, but {agreement.breach}."
        if case.original:
            headline = f"The model has lost accuracy against its original: {agreement.breach}."
    paragraphs = list(words.agreement(agreement)) if agreement and not agreement.is_all_nan else []
    if not agreement:
        paragraphs += words.errors_so_far(result.differences)
    if result.flaw and result.obstacle:
        paragraphs.append(("Also", reasons.of_result(replace(result, flaw=None), target)[0]))
    ranges = (bounds for profile in case.profiles for bounds in profile.values())
    is_one_shape = not case.is_generated and not case.made_up_samples
    untried = is_one_shape and any(low != high for low, _, high in ranges)
    step = advice.without_fault(
        result, target, is_own_code=sides.backend is None, has_other_shapes=untried
    )
    return Section(result.verdict, headline, conversion.next_step(result, step), paragraphs)


def _facts(result: Result, case: Case, sides: Sides) -> Iterator[tuple[str, str]]:
    if not result.diagnoses:
        yield from (("Also seen", notice) for notice in words.notices(result.log))
    samples, own = case.every_sample, len(case.samples)
    inputs = words.shapes(samples[result.sample]) or "none"
    if result.sample >= own:
        inputs = f"The figures are for inputs that were made from yours: {inputs}"
    elif own > 1:
        which = "the one with" if case.is_generated else f"inputs[{result.sample}]:"
        inputs = f"{own} samples. The figures are for {which} {inputs}"
        if not result.diagnoses:
            inputs += f". Shapes tried: {words.shapes_of_each(case.samples)}"
    yield "Inputs", inputs
    if result.is_sample_right:
        yield "Samples", differences.of_samples(result.is_sample_right, own)
    if case.made_up_samples and not result.diagnoses and result.agreement:
        made = words.count(len(case.made_up_samples), "more sample")
        shapes = words.shapes_of_each(case.made_up_samples)
        steered = sum(shapes_of(x) == shapes_of(case.samples[0]) for x in case.made_up_samples)
        why = f". Of these, {steered} had other values, to take another branch" if steered else ""
        yield "Also tested", f"{made}, made from yours: {shapes}{why}"
    yield "Target", sides.target.description
    yield "Reference", sides.reference.description
