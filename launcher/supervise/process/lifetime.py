"""Starting processes, waiting for them and ending them, without ever blocking the loop."""

import asyncio
import os
import signal
import subprocess
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from launcher.errors import Busy
from launcher.host import processes
from launcher.host.processes import MARKER, Identity

T = TypeVar("T")
CALL_TIMEOUT = 20
_started: dict[int, "subprocess.Popen[bytes]"] = {}


def spawn(
    argv: Sequence[str], env: Mapping[str, str], marker: str, cpus: Sequence[int] = (), **options: Any
) -> "subprocess.Popen[bytes]":
    """Start a process in a session, and so a process group, of its own."""
    own_cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus or own_cpus)  # The child inherits this, so it holds from the first instruction.
    try:
        options.setdefault("stdin", subprocess.DEVNULL)
        process = subprocess.Popen(argv, env={**env, MARKER: marker}, start_new_session=True, **options)
    finally:
        os.sched_setaffinity(0, own_cpus)
    _started[process.pid] = process
    return process


def reap() -> None:
    """Collect dead children, orphans too. Helper commands share our group, and their callers collect them."""
    with suppress(ChildProcessError, ProcessLookupError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if process := _started.pop(ended.si_pid, None):
                process.poll()
            elif (found := processes.stat(ended.si_pid)) and found.group != os.getpgrp():
                os.waitpid(ended.si_pid, 0)
            else:
                asyncio.get_running_loop().call_later(0.05, reap)
                return


async def exit_of(identity: Identity) -> None:
    if (descriptor := processes.exit_descriptor(identity)) is None:
        return
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ended.set)
    try:
        await ended.wait()
    finally:
        loop.remove_reader(descriptor)
        os.close(descriptor)


def how_it_ended(process: "subprocess.Popen[bytes] | None") -> str:
    reap()
    code = process.poll() if process else None
    if code is None:
        return "exited"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"


async def ask_to_end(identities: list[Identity], patience: float) -> None:
    for identity in identities:
        identity.signal(signal.SIGTERM)
        identity.signal(signal.SIGCONT)
    with suppress(TimeoutError):
        async with asyncio.timeout(patience):
            for identity in identities:
                await exit_of(identity)


async def kill_all(members: Callable[[], list[Identity]]) -> None:
    """Kill until no member is left, since one may fork while it is being killed."""
    began = time.monotonic()
    while alive := await call_with_timeout(members):
        processes.kill(alive, began)
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                for identity in alive:
                    await exit_of(identity)
    reap()


async def first_of(*work: Coroutine[Any, Any, T]) -> T:
    """The result of whichever ends first. The others are cancelled."""
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await cancel(*tasks)


async def all_of(*work: Awaitable[Any]) -> None:
    """Wait for all, like gather, but the first failure cancels the others."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        await asyncio.gather(*tasks)
    finally:
        await cancel(*tasks)


async def cancel(*tasks: "asyncio.Future[Any]") -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def in_thread(function: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
    """Use a thread for each call: in a pool, abandoned probes of a frozen engine would starve the rest."""
    executor = ThreadPoolExecutor(1)
    try:
        return asyncio.get_running_loop().run_in_executor(executor, function, *arguments)
    finally:
        executor.shutdown(wait=False)


async def call_with_timeout(function: Callable[..., T], *arguments: Any) -> T:
    """Call what takes milliseconds, but can hang on a dead disk or on a process that is stuck in a driver."""
    try:
        async with asyncio.timeout(CALL_TIMEOUT):
            return await in_thread(function, *arguments)
    except TimeoutError:
        raise Busy(f"this machine's disk or /proc gave no answer within {CALL_TIMEOUT} s") from None
