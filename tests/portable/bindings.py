"""Call a function with the real Python bindings of a TensorRT whose libraries are not here.

The bindings import only if libraries of the right names load, so a nearly empty one is put in
their place. Every class and enum is then the release's own, and nothing can be built.
"""

import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.models import ROOT
from tests.pythons import installed

RELEASES = ("10.3", "10.16", "11.4")
# The bindings take the addresses of all but the last. That fails as TensorRT's does when CUDA
# cannot start: it calls the logger's first virtual function with a warning, and gives no builder.
_LIBRARY = """
int initLibNvInferPlugins(void) { return 0; }
int getNvOnnxParserVersion(void) { return 0; }
void *getPluginRegistry(void) { return 0; }
void *getBuilderPluginRegistry(void) { return 0; }
void *createInferBuilder_INTERNAL(void (***logger)(void *, int, const char *)) {
    (**logger)(logger, 2, "CUDA initialization failure with error: 35");
    return 0;
}
"""


def with_bindings(release, function):
    """Give the result of `function(trt)`, as JSON types. Each release needs its own process."""
    folder = installed(f"bindings-{release}")
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    with tempfile.TemporaryDirectory() as path:
        compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", f"{path}/library"]
        subprocess.run(compiler, input=_LIBRARY, text=True, check=True)
        for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
            Path(path, f"lib{name}.so.{release.partition('.')[0]}").symlink_to("library")
        command = [sys.executable, "-m", __name__, folder, function.__module__, function.__name__]
        done = subprocess.run(
            command,
            cwd=ROOT,
            env=os.environ | {"LD_LIBRARY_PATH": path},
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr
    version, result = json.loads(done.stdout.splitlines()[-1])
    assert version.startswith(f"{release}.")
    return result


def _main(folder, module, name):
    function = getattr(importlib.import_module(module), name)
    sys.path.insert(0, folder)
    sys.setdlopenflags(os.RTLD_LAZY)  # Or every missing function would stop the import.
    trt = importlib.import_module("tensorrt_bindings")
    print(json.dumps([trt.__version__, function(trt)]))


if __name__ == "__main__":
    _main(*sys.argv[1:])
