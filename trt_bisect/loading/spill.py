"""Move a model's large weights to one temporary file, so that no cut or edit copies them."""

import contextlib
import hashlib
import logging
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from filelock import BaseFileLock, FileLock
from onnx import ModelProto, TensorProto

from trt_bisect.graph import edit, external
from trt_bisect.loading.weights import can_be_external
from trt_bisect.tensors import seek_aligned

logger = logging.getLogger(__name__)

_WORTH_IT = 8 * 2**20
_ALIGNMENT = 4096
_FOLDER, _DRAFT, _LOCK = "trt-bisect-weights-", "draft", "lock"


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
            # Windows cannot remove a file that is still mapped. A later call then does.
            temporary = tempfile.TemporaryDirectory(prefix=_FOLDER, ignore_cleanup_errors=True)
            folder = Path(stack.enter_context(temporary))
            stack.enter_context(_lock(folder))
            # On Windows, ONNX Runtime cannot read it until it is closed.
            with (folder / _DRAFT).open("wb", buffering=0) as file:
                name, offsets = _write(large, file)
            (folder / _DRAFT).rename(folder / name)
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


def _lock(folder: Path) -> BaseFileLock:
    """Give the lock that marks a folder as in use. Entering it raises OSError if it is held."""
    return FileLock(folder / _LOCK, timeout=0, thread_local=False)


def _remove_orphans() -> None:
    """Remove the folders of calls that were killed, which has released their locks."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_FOLDER}*"):
        with contextlib.suppress(OSError):
            # One with nothing else in it may be about to be locked. A link is not of our making.
            if not folder.is_symlink() and any(each.name != _LOCK for each in folder.iterdir()):
                with _lock(folder):
                    pass
                shutil.rmtree(folder)
