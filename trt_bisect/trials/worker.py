"""The worker process: start one backend, then serve jobs until the parent goes.

Messages are pickles on standard input and output. The worker answers the backend with
("ready", capabilities), and a job with what `run_job` sends, and then one of ("done", None),
("misuse", message) or ("failed", (message, node, refusals)). It may send ("sample", index), and
gets that back.
"""

import os
import pickle
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from trt_bisect.backends.base import Backend, Job, RuntimeFailure
from trt_bisect.backends.state.restore import Restored
from trt_bisect.errors import BisectError
from trt_bisect.portable.folders import working_in
from trt_bisect.portable.processes import die_quietly_and_with_parent
from trt_bisect.trials import messages
from trt_bisect.trials.jobs import run_job


def serve(requests: int, replies: int) -> None:
    die_quietly_and_with_parent()
    with os.fdopen(requests, "rb") as incoming, os.fdopen(replies, "wb") as outgoing:

        def send(kind: str, content: Any) -> None:
            messages.send(outgoing, (kind, content))

        def sample(index: int) -> Any:
            send("sample", index)
            return messages.receive(incoming)

        try:
            pickled, number = messages.receive(incoming)
            packed, slots = pickle.loads(pickled)
            state = Restored(slots)
            backend: Backend = pickle.loads(packed)
            send("ready", backend._start(number))
        except BisectError as error:
            send("misuse", str(error))
            return
        while incoming.peek(1):
            if isinstance((job := messages.receive(incoming)).samples, messages.AskedFor):
                job.samples.ask = sample
            _serve_job(backend, state, job, send)
            del job  # Or its arrays would stay while the next ones arrive.


def _serve_job(
    backend: Backend, state: Restored, job: Job, send: Callable[[str, Any], None]
) -> None:
    try:
        if job.options:
            backend = replace(backend, **job.options)  # type: ignore[type-var]
        try:
            with working_in(None if job.is_spilled else job.folder):
                run_job(partial(backend._build, job), job, send)
        finally:
            state.check()  # A failure may come of missing state too.
        send("done", None)
    except BisectError as error:
        send("misuse", str(error))
    except RuntimeFailure as error:
        send("failed", (str(error), error.node, error.refusals))
    except Exception as error:
        traceback.print_exc()
        send("failed", (f"{type(error).__name__}: {error}", None))
