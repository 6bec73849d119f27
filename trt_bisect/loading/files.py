"""Read the user's files, and say what one is when it is not what was asked for."""

import contextlib
import re
from collections.abc import Iterator
from contextvars import ContextVar
from io import BufferedReader
from pathlib import Path

from trt_bisect.errors import BisectError

HEAD_BYTES = 64
_EXPORT = "Export the model to ONNX, and give that file."
_NOT_ONNX = {
    rb"[a-z]trt": "a TensorRT engine. Give the ONNX file that it was built from, and the engine "
    "as --loadEngine or tb.TensorRT(engine=...).",
    rb"PK\x03\x04": f"a zip archive, such as a PyTorch or Keras checkpoint. {_EXPORT}",
    rb"\x80[\x02-\x05]": f"a pickle, such as a PyTorch checkpoint. {_EXPORT}",
    rb'....\0\0\0\0\{"': f"a safetensors checkpoint. {_EXPORT}",
    rb"\x89HDF|GGUF|....TFL3": f"another framework's model. {_EXPORT}",
    rb"....ORTM": "in ONNX Runtime's own format. Give the ONNX file that it was made from.",
    rb"(?i)\s*<(!doctype|html)": "a web page. Download the raw file.",
}
_read: ContextVar[set[Path]] = ContextVar("read")


@contextlib.contextmanager
def recording() -> Iterator[set[Path]]:
    """Collect the files that are read inside, so that no result is saved over one."""
    token = _read.set(set())
    try:
        yield _read.get()
    finally:
        _read.reset(token)


def record(path: Path) -> None:
    _read.get(set()).add(path.absolute())


@contextlib.contextmanager
def opened(path: Path, role: str) -> Iterator[BufferedReader]:
    record(path)
    try:
        with path.open("rb") as file:
            refuse_pointer(file.peek(HEAD_BYTES), str(path))
            yield file
    except OSError as error:
        raise BisectError(
            f"Cannot read the {role} {path}: {error.strerror or error}. Check the path."
        ) from None


def read_file(path: Path, role: str) -> bytes:
    with opened(path, role) as file:
        return file.read()


def refuse_pointer(head: bytes, origin: str) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise BisectError(f"{origin} is a Git LFS pointer. Fetch the file with `git lfs pull`.")


def refuse_other_format(head: bytes, origin: str) -> None:
    """For the first bytes of what should be an ONNX model."""
    refuse_pointer(head, origin)
    for start, kind in _NOT_ONNX.items():
        if re.match(start, head, re.DOTALL):
            raise BisectError(f"{origin} is {kind}")
