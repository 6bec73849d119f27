"""Other Pythons, which scripts/other-pythons installs, and ways to upset their workers."""

import os
import sys
import textwrap
import time

import psutil
import pytest

import trt_bisect as tb
from tests.models import ROOT


def installed(*parts):
    path = ROOT.joinpath(".pythons", *parts)
    if not path.exists():
        script = "windows-python, with wine" if parts[0] == "windows" else "other-pythons"
        pytest.skip(f"needs {path.relative_to(ROOT)}: run scripts/{script}")
    return path


def program(environment, name="python"):
    return str(installed(environment, "bin", name))


def through_shell(script, python=sys.executable):
    """`script` starts Python as "$@"."""
    return ["sh", "-c", script, "sh", python]


def upset(folder, action, python=sys.executable):
    """Real TensorRT, with `action` run as each build starts. It sees `nodes` and `count`."""
    plugin = folder / "upset.py"
    source = f"""
        import ctypes, os, signal, time
        from pathlib import Path
        from trt_bisect.portable.build import Build

        def build(self, *arguments, real=Build.build, **keywords):
            nodes = [layer.name for layer in self._parsed[1]]
            tally = Path({str(folder / "tally")!r})
            with tally.open("a") as file:
                file.write(".")
            count = tally.stat().st_size
            {action}
            return real(self, *arguments, **keywords)

        Build.build = build
    """
    plugin.write_text(textwrap.dedent(source))
    return tb.TensorRT(python=python, plugins=[plugin])


def left_running(folder):
    """The processes whose TMPDIR is that folder, once those that are ending have had time to."""
    end = time.monotonic() + 10
    while True:
        found = psutil.process_iter(["environ", "status"])
        left = [
            each
            for each in found
            if (each.info["environ"] or {}).get("TMPDIR") == str(folder) and each.pid != os.getpid()
        ]
        if not left or time.monotonic() > end:
            return left
        time.sleep(0.05)
