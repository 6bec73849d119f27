"""The worker process: start one backend, then serve jobs until the parent goes.

Messages are pickles on standard input and output. The worker answers the backend with
("ready", capabilities), and a job with any number of ("phase", name), ("reruns", Reruns) and
("result", (outputs, seconds)), and then one of ("done", None), ("misuse", message) or
("failed", (message, node, refusals)). It may send ("sample", index), and gets that back.
"""

import ctypes
import faulthandler
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from trt_bisect.backends.base import ONCE, Backend, Job, RuntimeFailure, working_in
from trt_bisect.errors import BisectError
from trt_bisect.portable.stopwatch import Stopwatch
from trt_bisect.trials import messages, reruns

_PR_SET_PDEATHSIG = 1


def serve(requests: int, replies: int) -> None:
    _die_quietly_and_with_parent()
    with os.fdopen(requests, "rb") as incoming, os.fdopen(replies, "wb") as outgoing:

        def send(kind: str, content: Any) -> None:
            messages.send(outgoing, (kind, content))

        def sample(index: int) -> Any:
            send("sample", index)
            return messages.receive(incoming)

        try:
            pickled, number = messages.receive(incoming)
            backend: Backend = pickle.loads(pickled)
            send("ready", backend._start(number))
        except BisectError as error:
            send("misuse", str(error))
            return
        while incoming.peek(1):
            if isinstance((job := messages.receive(incoming)).samples, messages.AskedFor):
                job.samples.ask = sample
            _serve_job(backend, job, send)
            del job  # Or its arrays would stay while the next ones arrive.


def _serve_job(backend: Backend, job: Job, send: Callable[[str, Any], None]) -> None:
    try:
        if job.options:
            backend = replace(backend, **job.options)  # type: ignore[type-var]
        with working_in(None if job.is_spilled else job.folder):
            if run := backend._build(job, lambda phase: send("phase", phase)):
                send("phase", "run")
                for sample in job.samples:
                    stopwatch = Stopwatch(job.timed)
                    outputs = run(sample, stopwatch)
                    send("result", (outputs, stopwatch.seconds))
                    if job.runs != ONCE:
                        again = partial(run, sample, Stopwatch(enabled=False))
                        seconds = reruns.SECONDS / len(job.samples)
                        send("reruns", reruns.rerun(again, outputs, job.runs, seconds))
        send("done", None)
    except BisectError as error:
        send("misuse", str(error))
    except RuntimeFailure as error:
        send("failed", (str(error), error.node, error.refusals))
    except Exception as error:
        traceback.print_exc()
        send("failed", (f"{type(error).__name__}: {error}", None))


def _die_quietly_and_with_parent() -> None:
    faulthandler.enable()
    if sys.platform == "linux":
        import resource

        # A search crashes its worker many times, and each core dump can take gigabytes.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # A hung worker would not notice that its pipe has closed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
