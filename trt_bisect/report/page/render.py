"""Fill the templates, for a notebook's cell or for a file of its own."""

import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

from trt_bisect.report.files import Place, new_file
from trt_bisect.report.sources import short_path
from trt_bisect.report.words import printable
from trt_bisect.tensors import format_shape


def fragment(template: str, **facts: object) -> str:
    return str(_environment().get_template(f"{template}.html").render(facts))


def save(
    file: Place, verdict: str, body: str, overwrite: bool, given: Collection[Path] = ()
) -> Path:
    with new_file(file, overwrite=overwrite, given=given) as draft:
        draft.write_bytes(fragment("document", verdict=verdict, body=body).encode())
    return Path(file)


def clipped(name: str, most: int) -> str:
    """Exporters put what tells names apart at the end."""
    name = " ".join(printable(name).split())
    return name if len(name) <= most else f"…{name[1 - most :]}"


@functools.cache
def _environment() -> Any:
    import jinja2  # Here, since most calls from a script draw nothing.

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_finalize,
    )
    environment.filters |= {
        "clipped": clipped,
        "shape": format_shape,
        "short_path": short_path,
        "figure": lambda value: "" if value is None else f"{value:.2g}",
    }
    return environment


def _finalize(value: object) -> object:
    """Markup, which is ours, is a subclass of str and passes as it is."""
    if isinstance(value, float):
        return f"{round(value, 1):g}"
    return printable(value) if type(value) is str else value
