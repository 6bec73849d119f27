"""Move a model's large weights to one temporary file, so that no cut or edit copies them."""

import contextlib
import hashlib
import logging
import shutil
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from onnx import ModelProto, TensorProto

from trt_bisect.graph import edit, external
from trt_bisect.loading.weights import can_be_external
from trt_bisect.tensors import seek_aligned

logger = logging.getLogger(__name__)

_WORTH_IT = 8 * 2**20
_ALIGNMENT = 4096
_FOLDER, _DRAFT = "trt_bisect-weights-", "weights"


@contextlib.contextmanager
def spilled(model: ModelProto) -> Iterator[ModelProto]:
    """The model, which is used up, with its weights in a file that lasts as long as the block."""
    large = [x for x in model.graph.initializer if can_be_external(x) and x.HasField("raw_data")]
    if any(external.weights(model)) or sum(map(external.byte_size, large)) < _WORTH_IT:
        yield model
        return
    with contextlib.ExitStack() as stack:
        try:
            _remove_orphans()
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=_FOLDER)))
            file = stack.enter_context((folder / _DRAFT).open("wb", buffering=0))
            _lock(file)
            name, offsets = _write(large, file)
            (folder / name).hardlink_to(folder / _DRAFT)
        except OSError as error:
            logger.warning("The weights stay in memory, which is slower: %s", error)
            stack.close()
        else:
            for weight, offset in zip(large, offsets, strict=True):
                external.point_at(weight, folder.resolve() / name, offset)
            model = edit.copy(model)  # Protobuf frees a cleared field only with its message.
        del large
        yield model


def _write(weights: list[TensorProto], file: BinaryIO) -> tuple[str, list[int]]:
    """The file is named after its content, so that the cache knows it in any later call."""
    digest, offsets = hashlib.sha256(), []
    with ThreadPoolExecutor(1) as hasher:
        for weight in weights:
            data = memoryview(weight.raw_data)
            hashed = hasher.submit(digest.update, data)
            offsets.append(seek_aligned(file, _ALIGNMENT))
            while data:
                data = data[file.write(data) :]
            hashed.result()
    return digest.hexdigest() + external.SPILLED, offsets


def _lock(file: BinaryIO) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_orphans() -> None:
    """`kill -9` leaves a folder behind, but releases its lock."""
    for path in Path(tempfile.gettempdir()).glob(f"{_FOLDER}*/{_DRAFT}"):
        with contextlib.suppress(OSError):
            # An empty one may be about to be locked.
            if sys.platform != "win32" and path.stat().st_size:
                with path.open("rb") as file:
                    _lock(file)
                    shutil.rmtree(path.parent)
