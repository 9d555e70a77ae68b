"""Who hears of a run's state changes: LAUNCH_ON_EVENT and the pager. Neither can hold up the supervisor."""

import asyncio
import html
import json
import os
import tempfile
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

from launcher import storage
from launcher.config import secrets
from launcher.config.secrets import ON_EVENT
from launcher.errors import Busy
from launcher.host import processes
from launcher.host.ports import is_loopback
from launcher.host.processes import Identity
from launcher.storage import Json
from launcher.supervise.context import Context
from launcher.supervise.paging import Paging
from launcher.supervise.process import lifetime

TIMEOUT = 30
_ORDER_PATIENCE, _LAST_PATIENCE = 2, 3  # Events keep their order unless a hook is slow.
_MOST_AT_ONCE = 16
_CHUNK = 2**16


class Hooks:
    def __init__(self, context: Context) -> None:
        self._context, self._paging = context, Paging(context)
        self._running: list[asyncio.Task[None]] = []
        self._copying: list[asyncio.Task[None]] = []  # Lasts while a hook's background child does.
        secret = context.secret_values.get(ON_EVENT)
        self._words = [] if context.is_measured else (secret or "").split() or list(context.policy.on_event)
        if secret == "":
            context.warn("hook", f"{ON_EVENT} came from --set or a shell, and was not found again, so no event is sent")

    def fire(self, event: Json) -> None:
        self._paging.see_state()
        self._running = [task for task in self._running if not task.done()]
        if not self._words:
            return
        if len(self._running) < _MOST_AT_ONCE:
            self._running.append(self._context.background(self._deliver(self._completed(event), self._running[-1:])))
        else:
            self._report(f"{_MOST_AT_ONCE} are still running, so an event was dropped")

    async def finish(self) -> None:
        await lifetime.all_of(self._paging.finish(), self._finish_hooks())

    async def _finish_hooks(self) -> None:
        async def ends() -> None:
            for tasks in (self._running, self._copying):
                await asyncio.gather(*map(asyncio.shield, tasks), return_exceptions=True)

        await lifetime.first_of(ends(), asyncio.sleep(_LAST_PATIENCE))
        await lifetime.cancel(*self._running, *self._copying)

    def _completed(self, event: Json) -> Json:
        """Slack and its kin show `text`, and take angle brackets for markup."""
        record = self._context.record
        text = f"{event['name']} on {record.host} is {event['state']}: {event['reason']}".rstrip(": ")
        return event | {"host": record.host, "replica": record.replica, "text": html.escape(text, quote=False)}

    async def _deliver(self, event: Json, earlier: list["asyncio.Task[None]"]) -> None:
        if earlier:
            await asyncio.wait(earlier, timeout=_ORDER_PATIENCE)
        words = [self._context.fill(word) for word in self._words]
        is_web = words[0].startswith(("http://", "https://"))
        try:
            async with asyncio.timeout(TIMEOUT):
                problem = await (_post_to_each(words, event) if is_web else self._run(words, event))
        except (OSError, TimeoutError, Busy) as error:
            problem = str(error) or f"no end within {TIMEOUT} s"
        self._report(problem)

    def _report(self, problem: str) -> None:
        """The warning stands until an event gets through."""
        if problem:
            self._context.note(f"{ON_EVENT} failed", problem=self._context.redact(problem))
        self._context.warn("hook", problem and f"{ON_EVENT} failed: {problem}")

    async def _run(self, argv: list[str], event: Json) -> str:
        context, marker = self._context, self._context.hook_marker + os.urandom(8).hex()
        env = {f"LAUNCH_{key.upper()}": str(event[key] or "") for key in ("name", "run_id", "reason", "url")}
        env |= {"LAUNCH_EVENT": event["state"], **context.plan.secret_env("", context.secret_values)}
        source, sink = os.pipe()
        self._copying = [task for task in self._copying if not task.done()]
        self._copying.append(context.background(copy(source, context.run.log("hook"), context.hidden)))
        with open(sink, "wb") as output, tempfile.TemporaryFile() as stdin:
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
        return f"it {how}. See: launch logs {context.plan.name} -p hook" if hook.returncode else ""


async def _post_to_each(urls: list[str], event: Json) -> str:
    problems = await asyncio.gather(*(lifetime.in_thread(_post, url, event) for url in urls))
    return "; ".join(f"URL {number} {problem}" for number, problem in enumerate(problems, 1) if problem)


def _post(url: str, event: Json) -> str:
    import httpx

    try:
        # Unlike a probe, this may leave the machine, so the caller's proxy and certificates apply.
        response = httpx.post(url, json=event, timeout=TIMEOUT, trust_env=not is_loopback(httpx.URL(url).host))
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        return f"{type(error).__name__}: {error}"
    return "" if response.is_success else f"answered {response.status_code}"


def _spellings(hidden: Iterable[str]) -> list[str]:
    """Spell the secrets also line by line, since the output is written so."""
    return secrets.searchable(text for value in hidden for text in (value, *value.splitlines()))


async def copy(descriptor: int, path: Path, hidden: Iterable[str]) -> None:
    """Copy a pipe to a log without the secrets, until every writer has closed it."""
    reader, rest = asyncio.StreamReader(), b""
    spellings = [os.fsencode(text) for text in _spellings(hidden)]
    with open(descriptor, "rb", buffering=0) as pipe:
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), pipe
        )
        with closing(transport):
            while chunk := await reader.read(_CHUNK):
                rest += chunk
                for spelling in spellings:
                    rest = rest.replace(spelling, secrets.MASK.encode())
                end = max(rest.rfind(b"\n") + 1, len(rest) - _CHUNK)  # Half a line may end in half a secret.
                await lifetime.in_thread(_append, path, rest[:end])
                rest = rest[end:]
    if rest:
        await lifetime.in_thread(_append, path, rest + b"\n")


def _append(path: Path, content: bytes) -> None:
    with suppress(OSError), open(storage.open_append(path), "ab") as file:
        file.write(content)
