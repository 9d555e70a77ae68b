"""One HTTP request with a total deadline. httpx limits only each read, which a reply that drips never reaches."""

import socket
import threading
from contextlib import ExitStack, suppress
from typing import Any

import httpx

LARGEST_REPLY = 32 * 2**20


class ProbeFailed(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class TimedOut(ProbeFailed):
    pass


def client() -> httpx.Client:
    # The peer is our own process, whose certificate need not name the address that we reach it on.
    # Without keep-alive, no probe fails on a connection that the server has just closed.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.Client(trust_env=False, verify=False, limits=limits)


def fetch(http: httpx.Client, method: str, url: str, timeout: float, **options: Any) -> tuple[int, str]:
    """The status and the text of the reply."""
    links: list[socket.socket] = []
    expired, body = threading.Event(), bytearray()
    path = "/" + url.partition("?")[0].split("/", 3)[-1]

    def cut_off() -> None:
        expired.set()
        for link in links:
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def keep_link(event: str, facts: dict[str, Any]) -> None:
        if event == "connection.connect_tcp.complete":  # a copy, since TLS takes the original over
            links.append(cleanup.enter_context(facts["return_value"].get_extra_info("socket").dup()))
            if expired.is_set():
                cut_off()

    with ExitStack() as cleanup:
        timer = threading.Timer(timeout, cut_off)
        timer.daemon = True
        timer.start()
        cleanup.callback(timer.cancel)
        try:
            with http.stream(method, url, timeout=timeout, extensions={"trace": keep_link}, **options) as reply:
                for chunk in reply.iter_bytes():
                    body += chunk
                    if len(body) > LARGEST_REPLY:
                        raise ProbeFailed(f"{path} answered with over {LARGEST_REPLY >> 20} MiB", reply.status_code)
            if not expired.is_set():
                return reply.status_code, body.decode(errors="replace")
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            if not (expired.is_set() or isinstance(error, httpx.TimeoutException)):
                raise ProbeFailed(f"{path}: {error}") from None
    raise TimedOut(f"{path} gave no answer in {timeout:g} s")
