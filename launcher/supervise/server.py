"""The supervisor's socket, from inside. The run folder's permissions decide who may connect."""

import asyncio
import json
from contextlib import suppress
from dataclasses import asdict

from launcher import storage
from launcher.config import secrets
from launcher.errors import ConfigError, LaunchError
from launcher.plan import machine
from launcher.plan.model import OwnCheck
from launcher.storage import Json
from launcher.supervise.control import PROTOCOL
from launcher.supervise.process import lifetime
from launcher.supervise.start import verification
from launcher.supervise.states import Event
from launcher.supervise.supervisor import Message, Supervisor

_VERBS = ("status", "follow", "check", "compare", "scrub", "go", "learn", "verify", "restart", "stop", "abandon")
_MOST_UNREAD = 2**20  # A follower that has stopped reading gets no more.


async def serve(supervisor: Supervisor, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    context = supervisor.context

    def send(reply: Json | None = None) -> None:
        if not writer.is_closing() and writer.transport.get_write_buffer_size() < _MOST_UNREAD:
            writer.write(storage.to_json(reply or context.told.to_json()).encode() + b"\n")

    with suppress(OSError, ValueError, KeyError):
        request = json.loads(await reader.readline())
        try:
            send(await _answer(supervisor, request))
        except LaunchError as error:
            send({"error": str(error), "code": error.code})
        if request["do"] == "follow":
            context.followers.append(send)
            try:
                await reader.read()
            finally:
                context.followers.remove(send)
    writer.close()


async def _answer(supervisor: Supervisor, request: Json) -> Json | None:
    context, do = supervisor.context, request["do"]
    if request["protocol"] > PROTOCOL or do not in _VERBS:
        raise LaunchError(f"This run's supervisor is too old for that. Run `launch ensure {context.plan.name}`.")
    if do == "compare":
        own = secrets.digests(context.secret_values)
        differing = sorted(key for key, digest in request.get("each", {}).items() if own.get(key) != digest)
        return {"same": request["secrets"] == secrets.joint_digest(context.secret_values), "differing": differing}
    if do == "scrub":
        return {"sizes": await lifetime.call_with_timeout(supervisor.upkeep.tend_logs)}
    if do == "check" and context.check_now:
        await context.check_now()
        await asyncio.sleep(0.005)  # This lets the loop act on what the check has found.
    if do == "verify":
        return asdict(await verification.on_request(context, storage.decode(tuple[OwnCheck, ...], request["checks"])))
    if do == "go":
        context.called.set()
    if do == "learn" and context.learn_now:
        await context.learn_now()
    if do == "restart":
        if len(context.secret_values) < len(context.plan.secrets):
            raise ConfigError("This run's secrets were not found again. Stop it, and start it anew.")
        (await lifetime.in_thread(machine.check, context.plan)).raise_errors()
        context.skips_checks = request.get("no_verify", False)
    if do in ("restart", "stop", "abandon"):
        supervisor.inbox.put_nowait(Message(Event(do), request["reason"], request.get("now", False)))
        await asyncio.sleep(0)
    return None
