"""Run models on one backend, in a worker that is reused until it fails."""

import logging
import time
from collections.abc import Sequence

import cloudpickle
from onnx import ModelProto

from trt_bisect.backends.base import Backend, Capabilities, Job, Phase
from trt_bisect.errors import BisectError
from trt_bisect.tensors import Profile, Tensors
from trt_bisect.trials.outcome import Failure, Outcome
from trt_bisect.trials.process import Process, WorkerDied

logger = logging.getLogger(__name__)


class Runner:
    def __init__(self, backend: Backend, timeout: float | None = None) -> None:
        try:
            self._backend: bytes = cloudpickle.dumps(backend)
        except Exception as error:
            raise BisectError(
                f"The backend cannot be sent to a worker process ({error}). "
                "Create sessions, locks and open files inside the function, not outside it."
            ) from None
        self._timeout = timeout
        self._process: Process | None = None
        self._ready = False
        self._capabilities: Capabilities | None = None
        self.builds = 0

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def capabilities(self) -> Capabilities:
        if self._capabilities is None:
            self._wait_until_ready()
        assert self._capabilities
        return self._capabilities

    @property
    def description(self) -> str:
        return self._capabilities.description if self._capabilities else "not started"

    def start(self) -> Process:
        """Start the worker, without waiting for it."""
        if self._process is None:
            self._process = Process()
            self._process.send(self._backend)
        return self._process

    def stop(self) -> None:
        """End the worker. The next run starts a fresh one."""
        if self._process is not None:
            self._process.kill()
        self._process, self._ready = None, False

    def run(
        self, model: ModelProto, samples: Sequence[Tensors], profiles: Sequence[Profile] = ()
    ) -> Outcome:
        """Build the model and run every sample. Whatever goes wrong is in the outcome."""
        process = self._wait_until_ready()
        builds = 1 if self.capabilities.builds_once else len(samples)
        self.builds += builds
        process.send(Job(model.SerializeToString(), samples, profiles))
        started = time.monotonic()
        deadline = None if self._timeout is None else started + self._timeout * builds
        results, failure = self._await_result(process, deadline)
        outcome = Outcome(results, failure, process.new_log())
        logger.debug(
            "%s: %d nodes, %.2f s, %s",
            self.capabilities.description,
            len(model.graph.node),
            time.monotonic() - started,
            failure or "ran",
        )
        # A CUDA error poisons the context, and would fail the innocent models that follow.
        if failure and (failure.stage not in ("parse", "build") or "cuda" in outcome.log.lower()):
            self.stop()
        return outcome

    def _await_result(
        self, process: Process, deadline: float | None
    ) -> tuple[list[Tensors], Failure | None]:
        phase: Phase = "parse"
        try:
            kind, content = process.receive(deadline)
            while kind == "phase":
                phase = content
                kind, content = process.receive(deadline)
        except TimeoutError:
            return [], Failure("timeout", phase, f"no result within {self._timeout:g} s")
        except WorkerDied as death:
            return [], Failure("crash", phase, str(death))
        if kind == "misuse":
            raise BisectError(content)
        if kind == "failed":
            return [], Failure(phase, phase, *content)
        return content, None

    def _wait_until_ready(self) -> Process:
        process = self.start()
        if not self._ready:
            try:
                kind, content = process.receive()
            except WorkerDied as death:
                last_words = " ".join(process.new_log().strip().splitlines()[-3:])
                raise BisectError(
                    f"A worker could not start: {death}. {last_words} "
                    "Check that the backend's modules import in a new Python process."
                ) from None
            if kind == "misuse":
                raise BisectError(content)
            self._capabilities, self._ready = content, True
            process.new_log()
        return process
