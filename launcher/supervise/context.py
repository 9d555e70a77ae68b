"""What every part of a supervisor shares: the run, its secrets, and the status that it publishes."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING, Any

from launcher import __version__
from launcher.config import secrets
from launcher.config.expansion import fill
from launcher.engines.draft_health import DraftHealth
from launcher.host.processes import Identity
from launcher.records.journal import Journal
from launcher.records.runs import Run
from launcher.storage import Json

if TYPE_CHECKING:
    from launcher.engines.api import Api


class Context:
    def __init__(self, run: Run, secret_values: dict[str, str], environ: dict[str, str]) -> None:
        self.run, self.plan, self.placement = run, run.plan, run.placement
        self.policy, self.secret_values = run.plan.policy, secret_values
        self.environ = {name: value for name, value in environ.items() if name not in self.plan.unset}
        self.is_measured = bool(run.record.get("measured"))  # a sweep's arm gets no probes once it is ready
        self.status: Json = run.status() | {"supervisor": asdict(Identity.own()), "launcher_version": __version__}
        self.journal = Journal(run)
        self.drafts = DraftHealth()
        self.last_metrics: dict[str, float] = {}
        self.check_now: Callable[[], Awaitable[None]] | None = None
        self.followers: list[Callable[[], None]] = []
        self._save: asyncio.Handle | None = None
        self._is_saved = True

    @cached_property
    def api(self) -> "Api":
        return self.plan.api(self.placement.port, self.secret_values)

    @property
    def folder(self) -> str:
        """The programs' working directory, unless it has gone."""
        return self.plan.folder if os.access(self.plan.folder, os.X_OK) else str(self.run.dir)

    def fill(self, text: str, program: str = "") -> str:
        return fill(text, self.placement.late_values(program, self.run.dir))

    def redact(self, text: str) -> str:
        return secrets.redact(text, self.secret_values.values())

    def publish(self, **changes: Any) -> None:
        """Followers hear at once; the file is written a moment later, so that a restart never waits for a disk."""
        if self._is_saved and all(self.status.get(key) == value for key, value in changes.items()):
            return
        self.status |= changes
        for follower in list(self.followers):
            follower()
        self._is_saved = False
        self._save = self._save or asyncio.get_running_loop().call_later(0.01, self.save)

    def note(self, event: str, **facts: Any) -> None:
        self.journal.add(event, **facts)
        self._is_saved = False
        self.publish()

    def save(self) -> None:
        self._save = None
        with suppress(OSError):  # a full disk must not end a healthy run; the socket still tells the truth
            self.run.write_status(self.status)
            self._is_saved = True
        self.journal.flush()
