"""A change with which the whole model agrees."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onnx import ModelProto

from trt_bisect.backends.base import Backend, Options
from trt_bisect.graph import edit, external
from trt_bisect.graph.settled import Settling
from trt_bisect.loading.case import Case
from trt_bisect.report import accuracy, words
from trt_bisect.report.files import new_file
from trt_bisect.report.model_file import save_model
from trt_bisect.report.reproducer import as_given
from trt_bisect.rewrites import assumptions
from trt_bisect.search.remedy import Change, Fix, Parts
from trt_bisect.tensors import Profile, format_shape

_MOST_TRIED = 8


@dataclass(frozen=True, eq=False, repr=False)
class Workaround:
    """`bisect(w.model, inputs, profile=w.profile, target=w.target)` builds it again.

    Attributes:
        description: What to change, and how that was verified.
        model: The whole model, patched if the workaround needs it.
        profile: The profile to build it with.
        target: The target, with the settings to use.
        nodes: The names of your nodes that it changes, marks or keeps in a wider type.
        slowdown: The latency with it over the latency without. None if that was not measured.
        calibration_cache: The corrected cache, if the workaround changes its scales.
    """

    description: str
    model: ModelProto
    profile: Profile | list[Profile] | None
    target: Backend
    nodes: list[str] = field(default_factory=list)
    slowdown: float | None = None
    calibration_cache: bytes | None = None
    _given: frozenset[Path] = field(default=frozenset(), kw_only=True)

    def __repr__(self) -> str:
        return f"<Workaround: {words.printable(self.description)}>"

    def save(self, file: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write the model to an ONNX file, and any corrected cache beside it, as FILE.cache.

        Only with `overwrite` may they exist already.
        """
        with contextlib.ExitStack() as files:
            if self.calibration_cache:
                place = new_file(f"{os.fspath(file)}.cache", overwrite=overwrite, given=self._given)
                files.enter_context(place).write_bytes(self.calibration_cache)
            return save_model(self.model, file, overwrite, self._given)


def public(options: Options) -> dict[str, Any]:
    """Give the options that a user can set. A corrected calibration is a file of its own."""
    return {key: x for key, x in options.items() if key not in ("_scales", "calibration_cache")}


def workaround_for(fix: Fix, case: Case, target: Backend) -> Workaround:
    changed = replace(target, **fix.options) if fix.options else target  # type: ignore[type-var]
    # Copied first, while spilled weights are still only references.
    patched = external.without_spill(edit.copy(fix.model or case.graph.model))
    profile = as_given(list(fix.profiles))
    cache = fix.options["_scales"].cache if "_scales" in fix.options else None
    return Workaround(
        describe(fix),
        patched,
        profile,
        changed,
        list(fix.nodes),
        fix.slowdown,
        cache,
        _given=case.files,
    )


def describe(fix: Fix) -> str:
    return f"{what_to_change(fix)} {' '.join(what_was_shown(fix))}"


def what_to_change(fix: Fix, places: Sequence[str] = ()) -> str:
    """Give the steps of a workaround. `places` are those of its nodes, in the user's code."""
    change = steps(fix.changes)
    if "fp32_nodes" in fix.options and fix.changes[-1].widened:
        change += f", with fp32_nodes={list(fix.options['fp32_nodes'])!r}"
    if "refused_tactics" in fix.options:
        change += ". In your own code, an IAlgorithmSelector does that; trtexec has no flag for it"
    if "specialize" in fix.options:
        change += (
            ", which keeps it on its fallback kernels. In your own code, set the runtime config's "
            "dynamic_shapes_kernel_specialization_strategy to NONE"
        )
    if fix.changes[-1].changes_profile:
        change += f": {words.listed([_profile(each) for each in fix.profiles])}"
    where = [f"In your code, that is {words.listed(places)}."] if places else []
    return " ".join([f"{words.capitalised(change)}.", *where])


def steps(changes: Sequence[Change]) -> str:
    return "; then ".join("; ".join(_changes(each, is_brief=False)) for each in changes)


def describe_tried(tried: Sequence[Change]) -> str:
    """List the changes that did not help. Rewrites, which may be dozens, are only counted."""
    each = list(dict.fromkeys(" and ".join(_changes(x)) for x in tried if not x.rewritten))
    if len(each) > _MOST_TRIED + 1:
        each[_MOST_TRIED:] = [f"{len(each) - _MOST_TRIED} more changes"]
    if rewrites := [change for change in tried if change.rewritten]:
        nodes = _names({name for change in rewrites for name in change.rewritten})
        each.append(f"{len(rewrites)} other form{'s' * (len(rewrites) > 1)} of {nodes}")
    return f"These did not help: {'; '.join(each)}."


def tested(claim: str, found: Fix | Parts) -> str:
    """The claim, for the samples that bear it out."""
    left_out = set(map(id, found.uncompared))
    shown = [each for each in found.samples if id(each) not in left_out]
    sentences = [f"{claim}, tested at {words.shapes_of_each(shown)}."] if shown else []
    if left_out:
        sentences.append(
            f"At {words.shapes_of_each(found.uncompared)} it runs, but its values could not be "
            "compared, because a near tie can change the shape of an output."
        )
    return " ".join(sentences)


def unchecked(models: Iterable[ModelProto]) -> Iterator[str]:
    """Say what the rewrites in these patched models assume of the inputs."""
    for model in models:
        for condition, nodes in assumptions(model).items():
            yield f"Unchecked: the new form of {_names(nodes)} is the same only if {condition}."


def what_was_shown(fix: Fix) -> Iterator[str]:
    """Say how a workaround was verified, and where to get it."""
    if fix.repair:
        yield from accuracy.what_was_shown(fix, fix.repair)
    elif fix.samples and fix.in_subgraphs:
        yield "With this change the subgraphs that had the fault are right."
        yield tested("The whole model, whose rounding hides that fault, agrees too", fix)
    elif fix.samples:
        yield tested("With this change the whole model is right", fix)
    else:
        yield "With this change the whole model builds. Its values could not be checked here."
        if any(each.changes_nodes for each in fix.changes):
            yield "On the reference it equals the original."
    if fix.further:
        yield (
            f"The reference also ran both on {words.count(fix.further, 'further input')}, made to "
            "take other branches, counts or selections, and they agree."
        )
    yield from unchecked([fix.model] if fix.model else [])
    if fix.breach:
        yield f"Rounding is still too large, though: {fix.breach}."
    if fix.leaves_out:
        yield f"It leaves the fault at {_names(fix.leaves_out)}, which the outputs barely show."
    if fix.slowdown:
        yield f"A run takes {fix.slowdown:.2f} times as long as without it."
    if "_scales" in fix.options:
        yield "Get the cache from report.workaround.calibration_cache, or with --save-workaround."
    if fix.model:
        yield "Get the patched model from report.workaround.model, or with --save-workaround."


def _names(some: Iterable[str]) -> str:
    return words.listed([f"'{name}'" for name in sorted(some)])


def _changes(change: Change, *, is_brief: bool = True) -> Iterator[str]:
    if change.folded:
        yield f"fold {_names(change.folded)} into initializers"
    for form in dict.fromkeys(change.rewritten.values()):
        yield form.words.format(_names(n for n, x in change.rewritten.items() if x == form))
    if marks := [f"'{name}'" for name in sorted(change.marks)]:
        # Code that reads the outputs must know of each one that is added.
        listed = words.listed(marks) if is_brief else ", ".join(marks)
        yield f"mark {listed} as {'an output' if len(marks) == 1 else 'outputs'}"
    if change.rescaled:
        scales = [f"'{name}' to {x.item():.4g}" for name, x in change.rescaled.items()]
        yield f"correct the scale of {words.listed(scales)}"
    if change.widened:
        yield f"keep {_names(change.widened)} in FP32"
    if change.unquantised:
        yield f"remove the Q/DQ pairs that end in {_names(change.unquantised)}"
    if change.settling:
        yield from _settled(change.settling)
    if change.options and not change.rescaled:
        yield f"build with {', '.join(f'{key}={value!r}' for key, value in change.options.items())}"
    if change.is_static:
        yield "use a static profile (min = opt = max)"
    elif change.split:
        yield "split the profile"


def _settled(settling: Settling) -> Iterator[str]:
    shapes = {
        n: "x".join("?" if x is None else str(x) for x in dims)
        for n, dims in settling.sizes.items()
    }
    fixed = [f"'{name}' as {shape}" for name, shape in shapes.items()]
    fixed += (f"'{name}' = {format_shape(values)}" for name, values in settling.values.items())
    if fixed:
        yield f"declare what the profile fixes ({words.listed(fixed)})"
    yield "resolve the Ifs and sizes that cannot vary"
    for name, branch in settling.branches.items():
        kept = branch.replace("_", " ")
        yield f"keep only the {kept} of '{name}', whose other branch fails at these sizes"


def _profile(profile: Profile) -> str:
    entries = (
        f"{name} {'/'.join(map(format_shape, bounds if len(set(bounds)) > 1 else bounds[:1]))}"
        for name, bounds in profile.items()
    )
    return f"({', '.join(entries)})"
