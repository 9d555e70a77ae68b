"""Importing must not slow the engine that serves. Only what can be undone is done."""

from __future__ import annotations

import os
import time
from contextlib import suppress

_LOWEST = 19
_ATTEMPTS = 20


class Priority:
    """The CPU priority of this process's group, which holds all of a standby."""

    def __init__(self) -> None:
        self._usual: int | None = None
        self._of_session = False

    def lower(self) -> None:
        with suppress(PermissionError):
            usual = os.getpriority(os.PRIO_PROCESS, 0)
            os.setpriority(os.PRIO_PROCESS, 0, usual - 1)  # Whoever may do this may also come back up.
            os.setpriority(os.PRIO_PGRP, 0, _LOWEST)
            self._usual = usual
        self._of_session = _set_session(_LOWEST)

    def restore(self) -> None:
        if self._usual is not None:
            os.setpriority(os.PRIO_PGRP, 0, self._usual)
        if self._of_session:
            _set_session(0)
        self._usual, self._of_session = None, False


def _set_session(nice: int) -> bool:
    """Where the kernel shares the CPUs between sessions first, this is the value that counts. Any user may set it."""
    for _ in range(_ATTEMPTS):
        try:
            with open("/proc/self/autogroup", "wb", buffering=0) as file:
                file.write(b"%d" % nice)
            return True
        except BlockingIOError:  # The whole machine gets ten changes a second.
            time.sleep(0.1)
        except OSError:
            break
    return False
