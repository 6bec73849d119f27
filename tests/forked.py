"""Start workers by forking a process that has imported all that they need.

Importing takes half a second, and the tests start thousands of workers. Those marked
`real_workers` or `gpu`, and any that run a script or a notebook, start them as users do.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
from multiprocessing.reduction import DupFd
from multiprocessing.util import get_temp_dir

from trt_bisect.trials.worker import serve

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "tests.forked", "tests.warm_up"])
get_temp_dir()  # Now, or the server's socket may go in the temporary folder of one test.


class Forked:
    """As much of `processes.Group` as a worker's handle uses."""

    def __init__(self, log):
        requests, replies = os.pipe(), os.pipe()
        theirs = [_Inherited(each) for each in (requests[0], replies[1], log.fileno())]
        self._process = _CONTEXT.Process(target=_work, args=[dict(os.environ), *theirs])
        self._process.start()
        os.close(requests[0])
        os.close(replies[1])
        self.pid = self._process.pid
        self.stdin, self.stdout = os.fdopen(requests[1], "wb"), os.fdopen(replies[0], "rb")

    def kill(self):
        with contextlib.suppress(ProcessLookupError):  # It may not have its own group yet.
            os.killpg(self.pid, signal.SIGKILL)
        self._process.kill()

    def poll(self):
        return self._process.exitcode

    def wait(self):
        self._process.join()
        return self._process.exitcode


class _Inherited(int):
    def __reduce__(self):
        return _detach, (DupFd(int(self)),)


def _detach(duplicate):
    return duplicate.detach()


def _work(environment, requests, replies, log):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    for stream in (sys.__stdout__, sys.__stderr__):
        os.dup2(log, stream.fileno())
        stream.reconfigure(write_through=True)
    serve(requests, replies)
