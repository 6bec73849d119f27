#!/usr/bin/env python3
"""Run this folder's Polygraphy or trtexec command on any system. No shell reads the model's names.

Usage: python run_with.py {polygraphy,trtexec} [FURTHER FLAGS]
The commands are in commands.json. Exit status: the tool's own, or 3 if it cannot be run.
"""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any, Dict, List

HERE = Path(__file__).resolve().parent


def cannot(why: str) -> int:
    print(why, file=sys.stderr)
    return 3


def run(tool: str, saved: Dict[str, Any], flags: List[str]) -> int:
    for note in saved["notes"]:
        print(f"Note: {note}", file=sys.stderr)
    if saved["refusal"]:
        return cannot(saved["refusal"])
    # It gets its arguments in the ANSI code page, where another letter may turn into a quote.
    if (os.name, tool) == ("nt", "trtexec") and max("".join(saved["arguments"])) > "~":
        return cannot("On Windows this tool takes only names in ASCII. Use reproduce.py.")
    # This Python's own Polygraphy is found also if its environment is not activated.
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    environment = {**saved["environment"], **os.environ}
    try:
        return subprocess.call([*saved["arguments"], *flags], cwd=str(HERE), env=environment)
    except (OSError, ValueError) as error:
        return cannot(f"Cannot run {saved['arguments'][0]}: {error}. Check that it is on the PATH.")


def main() -> int:
    commands = json.loads((HERE / "commands.json").read_text(encoding="utf-8"))
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        return cannot(str(__doc__))
    return run(sys.argv[1], commands[sys.argv[1]], sys.argv[2:])


if __name__ == "__main__":
    sys.exit(main())
