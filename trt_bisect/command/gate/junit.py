"""Write the rulings as JUnit XML, with a test case for each model."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from trt_bisect.command.gate.rulings import Ruling
from trt_bisect.report.files import new_file
from trt_bisect.report.words import printable

_NAME = "trt-bisect"
_START = f"<?xml version='1.0' encoding='utf-8'?>\n<testsuites name=\"{_NAME}\"".encode()
# A known cause is shown as pytest shows an expected failure. Any other status is an error.
_TAGS = {"passed": None, "known": "skipped", "failed": "failure"}


def is_ours(file: Path) -> bool:
    """Say whether an earlier run wrote the file, which each run is then expected to replace."""
    with contextlib.suppress(OSError):
        if file.is_file():
            with file.open("rb") as opened:
                return opened.read(len(_START)) == _START
    return False


def save(rulings: Sequence[Ruling], file: Path, *, overwrite: bool) -> Path:
    tags = [_TAGS.get(each.status, "error") for each in rulings]
    counts = Counter(tags)
    totals = {
        "name": _NAME,
        "tests": str(len(rulings)),
        "failures": str(counts["failure"]),
        "errors": str(counts["error"]),
        "time": f"{sum(each.seconds for each in rulings):.3f}",
    }
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, skipped=str(counts["skipped"]))
    # XML cannot hold most control characters at all, so `printable` spells them out.
    for ruling, tag in zip(rulings, tags, strict=True):
        name, time = printable(ruling.model.as_posix()), f"{ruling.seconds:.3f}"
        case = ElementTree.SubElement(suite, "testcase", classname=_NAME, name=name, time=time)
        said = {"message": printable(ruling.reason)} if tag else {}
        ElementTree.SubElement(case, tag or "system-out", said).text = printable(
            f"{ruling.reason}\n\n{ruling.details}".rstrip()
        )
    ElementTree.indent(root)
    with new_file(file, overwrite=overwrite or is_ours(file)) as draft:
        draft.write_bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True) + b"\n")
    return file
