"""A hook's output on its way to hook.log. It passes a pipe, so that no secret is ever in the file."""

import asyncio
import os
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

from launcher import storage
from launcher.config import secrets
from launcher.supervise import lifetime

_CHUNK = 2**16


def _spellings(hidden: Iterable[str]) -> list[str]:
    """Also line by line, since the output is written so."""
    return secrets.searchable(text for value in hidden for text in (value, *value.splitlines()))


async def copy(descriptor: int, path: Path, hidden: Iterable[str]) -> None:
    """Until every writer has closed the pipe."""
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
                end = max(rest.rfind(b"\n") + 1, len(rest) - _CHUNK)  # half a line may end in half a secret
                await lifetime.in_thread(_append, path, rest[:end])
                rest = rest[end:]
    if rest:
        await lifetime.in_thread(_append, path, rest + b"\n")


def _append(path: Path, content: bytes) -> None:
    with suppress(OSError), open(storage.open_append(path), "ab") as file:
        file.write(content)
