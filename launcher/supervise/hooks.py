"""LAUNCH_ON_EVENT: a command or a URL that hears of state changes, and can never hold up the supervisor."""

import asyncio
import json
import os
import tempfile

from launcher import storage
from launcher.errors import Busy
from launcher.host import processes
from launcher.host.ports import is_loopback
from launcher.host.processes import Identity
from launcher.storage import Json
from launcher.supervise import lifetime
from launcher.supervise.context import Context

TIMEOUT = 30
_ORDER_PATIENCE, _LAST_PATIENCE = 2, 3  # events keep their order unless a hook is slow
_MOST_AT_ONCE = 16


class Hooks:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._running: list[asyncio.Task[None]] = []

    def fire(self, event: Json) -> None:
        self._running = [task for task in self._running if not task.done()]
        if self._context.policy.on_event and len(self._running) < _MOST_AT_ONCE:
            self._running.append(asyncio.create_task(self._deliver(event, self._running[-1:])))

    async def finish(self) -> None:
        if self._running:
            await asyncio.wait(self._running, timeout=_LAST_PATIENCE)
            await lifetime.cancel(*self._running)

    async def _deliver(self, event: Json, earlier: list["asyncio.Task[None]"]) -> None:
        if earlier:
            await asyncio.wait(earlier, timeout=_ORDER_PATIENCE)
        argv = [self._context.fill(word) for word in self._context.policy.on_event]
        is_url = argv[0].startswith(("http://", "https://"))
        try:
            async with asyncio.timeout(TIMEOUT):
                problem = await (lifetime.in_thread(_post, argv[0], event) if is_url else self._run(argv, event))
        except (OSError, TimeoutError, Busy) as error:
            problem = str(error) or f"no end within {TIMEOUT} s"
        if problem:
            self._context.note("LAUNCH_ON_EVENT failed", problem=self._context.redact(problem))

    async def _run(self, argv: list[str], event: Json) -> str:
        context, marker = self._context, f"event-{os.urandom(8).hex()}"
        env = {f"LAUNCH_{key.upper()}": str(event[key] or "") for key in ("name", "run_id", "reason", "url")}
        env |= {"LAUNCH_EVENT": event["state"], **context.plan.secret_env("", context.secret_values)}
        with tempfile.TemporaryFile() as stdin, open(storage.open_append(context.run.log("hook")), "ab") as output:
            os.pwrite(stdin.fileno(), json.dumps(event).encode() + b"\n", 0)
            hook = lifetime.spawn(
                argv, context.environ | env, marker, cwd=context.folder, stdin=stdin, stdout=output, stderr=output
            )
        identity = Identity.of(hook.pid)
        try:
            await lifetime.exit_of(identity)
        except asyncio.CancelledError:
            await lifetime.kill_all(lambda: processes.family(marker, [identity]))
            raise
        how = lifetime.how_it_ended(hook)
        return how if hook.returncode else ""


def _post(url: str, event: Json) -> str:
    import httpx

    try:
        # Unlike a probe, this may leave the machine, so the caller's proxy and certificates apply.
        response = httpx.post(url, json=event, timeout=TIMEOUT, trust_env=not is_loopback(httpx.URL(url).host))
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        return f"{type(error).__name__}: {error}"
    return f"answered {response.status_code}" if response.is_error else ""
