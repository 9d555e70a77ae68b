"""The stats file of the remote drafter's client, and the proxy process that it names."""

import json
import os
from contextlib import suppress

from launcher.engines.dspark import health
from launcher.engines.dspark import variables as dspark
from launcher.host import processes
from launcher.plan.invocation import container_name
from launcher.storage import Json
from launcher.supervise.context import Context
from launcher.supervise.process import lifetime
from launcher.supervise.programs.local_child import LocalChild


class DrafterStats:
    def __init__(self, context: Context, engine: LocalChild) -> None:
        self._context, self._engine = context, engine
        self._file = context.fill(engine.program.env.get(dspark.STATS_FILE, ""))
        self._proxy: processes.Identity | None = None
        self._outlived = 0  # This remembers a dead proxy after which drafts went on.
        self.latest: Json = {}

    async def check(self, drafts_flow: bool) -> None:
        if self._file and (stats := await lifetime.in_thread(self._read)):
            self._context.drafts.see_stats(stats, self._proxy_trouble(stats, drafts_flow))
            self.latest = stats

    def _read(self) -> Json | None:
        run_dir, container = self._context.run.dir, self._engine.container
        with suppress(OSError, ValueError):  # The file is not written yet, or only half of it.
            if container and not self._file.startswith(f"{run_dir}/"):
                named = container_name(run_dir, self._engine.program, self._engine.slot)
                stats = json.loads(container.read(named, self._file))
            else:
                with open(os.path.join(self._context.folder, self._file), "rb") as file:
                    is_this_starts = os.fstat(file.fileno()).st_mtime >= self._engine.started - 0.02
                    stats = json.load(file) if is_this_starts else None
            return stats if isinstance(stats, dict) else None
        return None

    def _proxy_trouble(self, stats: Json, drafts_flow: bool) -> str:
        """Say what is wrong with a proxy that the engine started.

        After a respawn the file names the old one for a while.
        """
        if (pid := health.proxy_pid(stats)) is None or self._engine.container:
            return ""
        if not self._proxy or self._proxy.pid != pid:
            self._proxy = processes.Identity.of(pid)
        if self._proxy.frozen:
            return f"the engine's proxy process (pid {pid}) is frozen"
        if drafts_flow and not self._proxy.alive:
            self._outlived = pid
        return "" if self._proxy.alive or self._outlived == pid else f"the engine's proxy process (pid {pid}) is gone"
