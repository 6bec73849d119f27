"""Check reproducer.json as it is loaded, since people edit it by hand."""

import math
from collections.abc import Iterator, Set
from typing import Any, get_args

from trt_bisect.backends.earlier import Step
from trt_bisect.judge.verdict import WORST_FIRST
from trt_bisect.report.record import DEFAULT_SETTINGS

_FLAGS = [name for name, default in DEFAULT_SETTINGS.items() if isinstance(default, bool)]
# A type, or a set of values; a list of one form; a dict of given keys, or of any under `str`;
# or a tuple of a form and None.
_FORM = {
    "profiles": [{str: {"min": [int], "opt": [int], "max": [int]}}],
    **dict.fromkeys(("summary", "target", "reference"), str),
    "verdict": set(WORST_FIRST),
    "details": [[str]],
    "culprit": ({"name": str, "op_type": str}, None),
    "phase": ({"parse", "build", "run"}, None),
    "timeout": (int | float, None),
    "environment": {str: str},
    "settings": {
        "product": {"tensorrt", "tensorrt_rtx"},
        **dict.fromkeys(_FLAGS, bool),
        **dict.fromkeys(("workspace", "optimization_level"), (int, None)),
        **dict.fromkeys(("fp32_nodes", "plugins"), [str]),  # noqa: RUF024
        "tactic_sources": ({str: bool}, None),
    },
    "active_profile": int,
    "extents": {str: [int]},
    "kept": ([str], None),
}
# Settings that are saved only where they were given.
_OPTIONAL = {
    **dict.fromkeys(("sparsity", "gpu_fallback", "dummy_ranges", "cuda_graph"), bool),
    **{key: {str: str} for key in ("layer_precisions", "layer_output_types", "io_formats")},
    "precision_constraints": {"prefer", "obey"},
    "dla_core": int,
    "contexts": int,
    "compute_capability": str,
    "refused_tactics": [str],
    "parser_flags": {str: bool},
    "scales": {str: int | float},
}


def first_bad_key(manifest: Any, inputs: Set[str]) -> str | None:
    """The path of the first value that is missing or of the wrong kind."""
    if path := next(misfits(manifest, _FORM, ""), None):
        return path.removeprefix(".")
    if not isinstance(manifest.get("earlier_calls", 0), int):
        return "earlier_calls"
    lists = {"versions": [[str]], "files": [str], "earlier_steps": [set(get_args(Step))]}
    for key, form in lists.items():
        if path := next(misfits(manifest.get(key, []), form, key), None):
            return path
    settings = manifest["settings"]
    optional = {key: form for key, form in _OPTIONAL.items() if key in settings}
    optional |= {"calibrator": str} if "scales" in settings else {}
    if path := next(misfits(settings, optional, "settings"), None):
        return path
    profiles, active, timeout = (manifest[x] for x in ("profiles", "active_profile", "timeout"))
    if active not in range(len(profiles) or 1):
        return "active_profile"
    fits = {
        "details": all(len(each) == 2 for each in manifest["details"]),
        "versions": len({len(row) for row in manifest.get("versions", ())}) <= 1,
        "profiles": all(each.keys() <= inputs for each in profiles),
        "extents": not profiles or profiles[active].keys() <= manifest["extents"].keys(),
        "timeout": timeout is None or 0 < timeout < math.inf,
    }
    return next((key for key, is_right in fits.items() if not is_right), None)


def misfits(value: Any, form: Any, path: str) -> Iterator[str]:
    if isinstance(form, tuple):
        yield from () if value is None else misfits(value, form[0], path)
    elif isinstance(form, list | dict) and not isinstance(value, type(form)):
        yield path
    elif isinstance(form, list):
        for index, each in enumerate(value):
            yield from misfits(each, form[0], f"{path}[{index}]")
    elif isinstance(form, dict):
        for key, inner in (dict.fromkeys(value, form[str]) if str in form else form).items():
            yield from misfits(value.get(key, ...), inner, f"{path}.{key}")
    elif not (value in list(form) if isinstance(form, set) else isinstance(value, form)):
        yield path
