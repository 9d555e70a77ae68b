"""A supervisor's writes to its run's folder. One thread makes them in order, so that a slow disk stalls nothing."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from launcher.records.journal import Journal
from launcher.records.runs import Run
from launcher.records.status import Status

DISK_PATIENCE = 10


class RunFiles:
    def __init__(self, run: Run) -> None:
        self.journal = Journal(run)
        self._run, self._thread = run, ThreadPoolExecutor(1)
        self._status: Status | None = None  # the last that was to be written
        self._written: tuple[int, ...] = ()
        self._due: list[Callable[[], object]] = []

    def add(self, write: Callable[[], object]) -> None:
        """For the next save. A write at once would compete with a restart for the interpreter."""
        self._due.append(write)

    def _submit_due(self) -> "asyncio.Future[None]":
        while self._due:
            self._submit(self._due.pop(0))
        return self._submit(self.journal.flush)

    def _submit(self, write: Callable[[], object]) -> "asyncio.Future[None]":
        def attempt() -> None:
            # A full disk must not end a healthy run, and a folder that was deleted must not come back in part.
            with suppress(OSError):
                if (self._run.dir / "record.json").exists():
                    write()

        return asyncio.get_running_loop().run_in_executor(self._thread, attempt)

    async def save(self, status: Status) -> None:
        """Returns once it is on disk, or the disk has failed or taken too long. The socket tells the truth anyway."""
        self._status = status
        self._submit_due()
        await asyncio.wait([self._submit(partial(self._write, status))], timeout=DISK_PATIENCE)

    async def flush(self) -> None:
        await asyncio.wait([self._submit_due()], timeout=DISK_PATIENCE)

    async def mend(self) -> None:
        """Write the status again if that failed, or if something else has changed the file."""
        await self._submit(self._mend)

    def _mend(self) -> None:
        if self._status and self._signature() != self._written:
            self._write(self._status)
        self.journal.flush()

    def _write(self, status: Status) -> None:
        self._written = ()
        self._run.write_status(status)
        self._written = self._signature() or ()

    def _signature(self) -> tuple[int, ...] | None:
        with suppress(OSError):
            found = (self._run.dir / "status.json").stat()
            return found.st_ino, found.st_size, found.st_mtime_ns
        return None
