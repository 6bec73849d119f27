"""A change with which the whole model agrees."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnx import ModelProto

from trt_bisect.backends.base import Backend
from trt_bisect.graph import edit, external
from trt_bisect.report import words
from trt_bisect.report.files import new_file
from trt_bisect.report.model_file import write_model
from trt_bisect.report.reproducer import as_given
from trt_bisect.search.result import Change, Fix
from trt_bisect.tensors import Profile, format_shape


@dataclass(frozen=True, eq=False, repr=False)
class Workaround:
    """`bisect(w.model, inputs, profile=w.profile, target=w.target)` builds it again.

    Attributes:
        description: What to change, and how that was verified.
        model: The whole model, patched if the workaround needs it.
        profile: The profile to build it with.
        target: The target, with the settings to use.
    """

    description: str
    model: ModelProto
    profile: Profile | list[Profile] | None
    target: Backend

    def __repr__(self) -> str:
        return f"<Workaround: {words.printable(self.description)}>"

    def save(self, file: str | os.PathLike[str]) -> Path:
        """Write the model to a new ONNX file."""
        with new_file(file) as draft:
            write_model(self.model, draft)
        return Path(file)


def workaround_for(fix: Fix, model: ModelProto, target: Backend) -> Workaround:
    changed = replace(target, **fix.options) if fix.options else target  # type: ignore[type-var]
    # Copied first, while spilled weights are still only references.
    patched = external.without_spill(edit.copy(fix.model or model))
    return Workaround(describe(fix), patched, as_given(list(fix.profiles)), changed)


def describe(fix: Fix) -> str:
    change = "; ".join(_changes(fix.change))
    if "fp32_nodes" in fix.options and fix.change.widened:
        change += f", with fp32_nodes={list(fix.options['fp32_nodes'])!r}"
    if fix.change.changes_profile:
        change += f": {words.listed([_profile(each) for each in fix.profiles])}"
    if fix.samples:
        shapes = list(dict.fromkeys(f"({words.shapes(sample)})" for sample in fix.samples))
        proof = f"With this change the whole model is right, tested at {words.listed(shapes)}."
    else:
        proof = "With this change the whole model builds. Its values could not be checked here."
    patched = (
        " Get the patched model from report.workaround.model, or with --save-workaround."
        if fix.model
        else ""
    )
    return f"{words.capitalised(change)}. {proof}{patched}"


def describe_tried(tried: Sequence[Change]) -> str:
    each = dict.fromkeys(" and ".join(_changes(change)) for change in tried)
    return f"None found. These did not help: {'; '.join(each)}."


def _changes(change: Change) -> Iterator[str]:
    def names(some: frozenset[str]) -> str:
        return words.listed([f"'{name}'" for name in sorted(some)])

    if change.folded:
        yield f"fold {names(change.folded)} into initializers"
    if change.marks:
        role = "an output" if len(change.marks) == 1 else "outputs"
        yield f"mark {names(change.marks)} as {role}"
    if change.widened:
        yield f"keep {names(change.widened)} in FP32"
    if change.options:
        yield f"build with {', '.join(f'{key}={value!r}' for key, value in change.options.items())}"
    if change.is_static:
        yield "use a static profile (min = opt = max)"
    elif change.split:
        yield "split the profile"


def _profile(profile: Profile) -> str:
    entries = (
        f"{name} {'/'.join(map(format_shape, bounds if len(set(bounds)) > 1 else bounds[:1]))}"
        for name, bounds in profile.items()
    )
    return f"({', '.join(entries)})"
