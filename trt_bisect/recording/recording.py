"""What `record` returns."""

import contextlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, overload

from trt_bisect.errors import BisectError
from trt_bisect.recording.models import Models, Recorded
from trt_bisect.recording.modules import watch_modules
from trt_bisect.recording.sessions import watch_sessions

logger = logging.getLogger(__name__)


class Recording(Sequence[Recorded]):
    """Records inside a `with` block. After it, has one item for each model that was called."""

    def __init__(self, modules: Sequence[Any]) -> None:
        self._modules, self._patches = modules, contextlib.ExitStack()
        self._models: Models | None = None
        self._found: list[Recorded] | None = None

    def __enter__(self) -> "Recording":
        if self._models:
            raise BisectError("A recording has one block. Call tb.record() again for another.")
        self._models = models = Models()
        with contextlib.ExitStack() as patches:
            if self._modules:
                watch_modules(self._modules, models, patches)
            else:
                watch_sessions(models, patches)
            self._patches = patches.pop_all()
        return self

    def __exit__(self, kind: object, *rest: object) -> None:
        assert self._models
        self._patches.close()
        self._found = self._models.close()
        if not self._found and kind is None:
            what = "given module" if self._modules else "ONNX Runtime session of this process"
            logger.warning("Nothing was recorded: no %s was run inside the block.", what)

    def _finished(self) -> list[Recorded]:
        if self._found is None:
            raise BisectError(
                "A recording is read after its block. Write `with tb.record() as recording:`, "
                "run your program inside, and then loop over the recording."
            )
        return self._found

    def __len__(self) -> int:
        return len(self._finished())

    @overload
    def __getitem__(self, index: int) -> Recorded: ...
    @overload
    def __getitem__(self, index: slice) -> list[Recorded]: ...
    def __getitem__(self, index: int | slice) -> Any:
        return self._finished()[index]

    def __repr__(self) -> str:
        return "<Recording>" if self._found is None else f"<Recording of {self._found}>"


def unpacked(model: Any, inputs: Any, profile: Any) -> tuple[Any, Any, Any]:
    """Take the model, inputs and profile from a recording, or an item, given for either."""
    if isinstance(model, Recording | Recorded) and inputs is None:
        model, inputs = None, model
    if isinstance(model, Recorded):  # With other inputs, which its profile may not admit.
        model = model.model
    if not isinstance(inputs, Recording | Recorded):
        return model, inputs, profile
    found = [inputs] if isinstance(inputs, Recorded) else list(inputs)
    if len(found) > 1 and model is not None:
        found = [each for each in found if _is_same(each.model, model)]
    if len(found) != 1:
        raise BisectError(
            f"Which model of {inputs!r} is meant? Give one of its items, such as recording[0]."
        )
    (each,) = found
    return each.model if model is None else model, each.inputs, profile or each.profile


def _is_same(recorded: Any, given: Any) -> bool:
    if isinstance(recorded, Path) and isinstance(given, str | os.PathLike):
        return recorded.resolve() == Path(given).resolve()
    return recorded is given or (isinstance(given, bytes) and recorded == given)
