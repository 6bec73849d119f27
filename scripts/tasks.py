"""Set up .venv in the checkout, and run the demo or the tests there, on any system.

python scripts/tasks.py demo [FOLDER]             bisect a real TensorRT-RTX failure, with no GPU
python scripts/tasks.py test [PYTEST ARGUMENTS]   run the linters and the tests
python scripts/tasks.py setup EXTRAS [PIP ARGUMENTS]
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
IS_WINDOWS = sys.platform == "win32"
PROGRAMS = ROOT / ".venv" / ("Scripts" if IS_WINDOWS else "bin")
PYTHON = PROGRAMS / "python"
RUNTIMES = "onnxruntime,tensorrt-rtx"


def run(*arguments, cwd=ROOT):
    """Run the Python of .venv, and exit with its status if it fails."""
    if status := subprocess.call([PYTHON, *arguments], cwd=cwd):
        # A crash prints nothing by itself.
        sys.exit(status if 0 < status < 128 else f"{arguments} ended with status {status}.")


def setup(extras, *arguments):
    if not any(PROGRAMS.glob("pip*")):
        venv.create(PROGRAMS.parent, with_pip=True, symlinks=not IS_WINDOWS)
    quiet = ("--quiet", "--disable-pip-version-check")
    run("-m", "pip", "install", *quiet, "--editable", f".[{extras}]", *arguments)


def demo(*arguments):
    setup(RUNTIMES)
    run(ROOT / "examples/first_bisection.py", *arguments, cwd=None)


def test(*arguments):
    # Compile only the modules that get imported, and keep them for the many workers that follow.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    setup(f"{RUNTIMES},dev", "--no-compile")
    os.environ["PATH"] = os.pathsep.join([str(PROGRAMS), *os.get_exec_path()])
    # Or NumPy's idle threads spin in each worker as it starts.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    run("-m", "ruff", "check", ".")
    run("-m", "ruff", "format", "--check", ".")
    # No more than the cores, since each test starts workers of its own.
    spread = ["--numprocesses", str(os.cpu_count()), "--dist", "worksteal"]
    # The other tests use Unix's shell and signals.
    paths = ["--override-ini", "testpaths=tests/windows"] if IS_WINDOWS else []
    with subprocess.Popen([PYTHON, "-m", "mypy"], cwd=ROOT) as mypy:
        run("-m", "pytest", "--quiet", *spread, *paths, *arguments)
    sys.exit(mypy.returncode)


if __name__ == "__main__":
    tasks = {each.__name__: each for each in (setup, demo, test)}
    if len(sys.argv) < 2 or sys.argv[1] not in tasks or sys.argv[1:] == ["setup"]:
        sys.exit(__doc__)
    try:
        tasks[sys.argv[1]](*sys.argv[2:])
    except KeyboardInterrupt:
        sys.exit(130)
