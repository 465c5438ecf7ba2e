"""Ends the process when a step takes too long, so that the doctor never hangs."""

import faulthandler
import os
import threading
import time
from collections.abc import Callable

_LAST_WORDS_SECONDS = 5


class Watchdog:
    def __init__(self, seconds: float, last_words: Callable[[str], None]) -> None:
        self._seconds, self._last_words = seconds, last_words
        self._timer: threading.Timer | None = None
        self.doing = ""  # a step may keep this more exact

    def begin(self, step: str) -> None:
        self.end()
        self.doing = step
        self._timer = threading.Timer(self._seconds, self._expire)
        self._timer.daemon = True
        self._timer.start()
        # For a call that hangs with the GIL, as MPI_Init can: this one shows where, and needs none.
        faulthandler.dump_traceback_later(self._seconds + _LAST_WORDS_SECONDS, exit=True, file=2)

    def end(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            faulthandler.cancel_dump_traceback_later()

    def _expire(self) -> None:
        try:
            self._last_words(f"{self.doing} did not finish in {self._seconds:g} s")
            time.sleep(1)  # the launcher ends every rank as soon as one has gone
        finally:
            os._exit(1)
