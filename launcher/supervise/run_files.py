"""A supervisor's writes to its run's folder. One thread makes them in order, so that a slow disk stalls nothing."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import structlog
from structlog.typing import EventDict, FilteringBoundLogger

from launcher.state.runs import Journal, Run
from launcher.state.status import Status

DISK_PATIENCE = 10
_NOT_IN_EVENTS = ("run", "exception")


class RunFiles:
    def __init__(self, run: Run) -> None:
        self.journal = Journal(run)
        self._run, self._thread = run, ThreadPoolExecutor(1)
        self._status: Status | None = None  # The last that was to be written.
        self._written: tuple[int, ...] = ()
        self._due: list[Callable[[], object]] = []

    def add(self, write: Callable[[], object]) -> None:
        """Queue a write for the next save. A write at once would compete with a restart for the interpreter."""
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

    async def repair(self) -> None:
        """Write the status again if that failed, or if something else has changed the file."""
        await self._submit(self._repair)

    def _repair(self) -> None:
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


def logger_of(
    run_id: str, record: Callable[..., None], complain: Callable[[str], None], redact: Callable[[str], str]
) -> FilteringBoundLogger:
    def hide_secrets(_: object, level: str, entry: EventDict) -> EventDict:
        return {key: redact(value) if isinstance(value, str) else value for key, value in entry.items()}

    def record_event(_: object, level: str, entry: EventDict) -> EventDict:
        facts = {key: value for key, value in entry.items() if key not in _NOT_IN_EVENTS}
        record(**{"process" if key == "program" else key: value for key, value in facts.items()})
        if level == "info":
            raise structlog.DropEvent
        return entry

    logger: FilteringBoundLogger = structlog.wrap_logger(
        SimpleNamespace(warning=complain, error=complain),
        processors=[
            structlog.processors.format_exc_info,
            hide_secrets,
            record_event,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            structlog.dev.ConsoleRenderer(colors=False, exception_formatter=structlog.dev.plain_traceback),
        ],
        wrapper_class=structlog.make_filtering_bound_logger("info"),
    )
    return logger.bind(run=run_id)
