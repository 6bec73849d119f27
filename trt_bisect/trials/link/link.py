"""The one connection that a call's workers share. It is made again when it is lost."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from trt_bisect.errors import BisectError
from trt_bisect.trials.budget import MachineFault
from trt_bisect.trials.link.connection import Connection, Lost
from trt_bisect.trials.waiting import POLL_SECONDS, Abandoned

logger = logging.getLogger(__name__)

# Seconds before each further try.
PAUSES = (0.0, 1.0, 2.0, 4.0, 8.0, 15.0)


class Link:
    def __init__(self, command: Sequence[str]) -> None:
        self._command, self._lock = command, threading.Lock()
        self._connection: Connection | None = None
        self._first: Mapping[str, str] = {}
        self._given_up: Exception | None = None

    def connection(self, is_unwanted: Callable[[], bool]) -> Connection:
        """Give the connection, and make one if there is none or it is lost.

        Raises BisectError if the command has never worked, and else MachineFault.
        """
        with self._lock:
            if self._given_up:
                raise self._given_up
            try:
                if self._connection is None:
                    self._connection = self._connect(is_unwanted)
                elif self._connection.is_lost:
                    self._connection.close()
                    self._connection = self._reconnect(is_unwanted)
            except (BisectError, MachineFault) as error:
                self._given_up = error
                raise
            return self._connection

    def hold_to_first(self, environment: Mapping[str, str]) -> None:
        """Raise MachineFault if the environment is not the first one.

        One search must not mix the results of two machines.
        """
        self._first = self._first or environment
        if environment != self._first:
            raise MachineFault("found another TensorRT, GPU or system when it connected again")

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _connect(self, is_unwanted: Callable[[], bool]) -> Connection:
        try:
            return Connection(self._command, is_unwanted)
        except Lost as lost:
            raise BisectError(
                f"The command for the other Python did not start one: {str(lost).rstrip('.')}. "
                "It must start Python 3.6 or later, ask for no password, and pass its standard "
                "input on, as `ssh host python3` and `docker run -i image python3` do."
            ) from None

    def _reconnect(self, is_unwanted: Callable[[], bool]) -> Connection:
        for pause in PAUSES:
            end = time.monotonic() + pause
            while time.monotonic() < end:
                if is_unwanted():
                    raise Abandoned
                time.sleep(POLL_SECONDS)
            try:
                return Connection(self._command, is_unwanted)
            except (Lost, BisectError) as error:
                why = str(error)
        # The command's own words may name the user's machines, so they stay out of reports.
        logger.warning("The other Python cannot be reached: %s", why)
        raise MachineFault("lost its connection, and could not make another")
