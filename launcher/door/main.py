"""The keeper's process: `python -m launcher.door.main PORT SOCKET_FD`. One JSON line in, the door's view out."""

import json
import os
import select
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import asdict

from launcher import storage
from launcher.door import protocol
from launcher.door.configuration import CODE, Setup
from launcher.door.keeper import Keeper, say
from launcher.door.protocol import Server
from launcher.errors import LaunchError
from launcher.host import leases, unix_sockets
from launcher.storage import Json

_TICK = 1.0
_QUICK_TICK = 0.2  # This applies while nothing serves, and between the starts of an HAProxy that keeps dying.
_UNUSED_SECONDS = 30  # After this long, a keeper's starter has died without saying what to run.


def answer(keeper: Keeper, request: Json) -> Json:
    reply: Json = {"waiting": keeper.sample()}  # Sampling also notices a dead HAProxy.
    match request["do"]:
        case "open":
            keeper.open(storage.decode(Setup, request["setup"]), request["name"], request["is_revival"])
        case "steer":
            server = storage.decode(Server, request["server"])
            keeper.steer(server, request["insist"])
            reply |= asdict(keeper.standing(server))
            if request.get("cuts"):
                keeper.cut(server)
        case "refuse":
            keeper.refuse()
        case "view":
            reply["shares"] = keeper.shares()
    reply |= {"keeper_pid": os.getpid(), "keeper_code": CODE, "is_set_up": bool(keeper.setup)}
    reply |= {"died_at": keeper.saved.died_at, "cut": keeper.saved.cut}
    return reply | asdict(keeper.saved.requests) | {"pid": keeper.current and keeper.current.process.pid}


def serve(keeper: Keeper, link: socket.socket) -> bool:
    """Return whether the door stays open."""
    link.settimeout(2)
    with suppress(OSError, ValueError), link, link.makefile("rb") as lines:
        request = json.loads(lines.readline())
        if request["do"] == "close":
            keeper.close()
            return False
        try:
            reply = answer(keeper, request)
        except (LaunchError, OSError) as error:
            reply = {"error": str(error), "code": getattr(error, "code", 1)}
        link.sendall(json.dumps(reply).encode() + b"\n")
    return True


def keep(keeper: Keeper, listener: socket.socket) -> None:
    began = repaired = time.monotonic()
    while keeper.setup or keeper.current or time.monotonic() - began < _UNUSED_SECONDS:
        due = repaired + (_TICK if keeper.current and keeper.admitted else _QUICK_TICK)
        links = [haproxy.link for haproxy in keeper.haproxies]  # Readable only once it has died.
        readable = select.select([listener, *links], [], [], max(0, due - time.monotonic()))[0]
        try:
            if any(link in readable for link in links):
                keeper.sample()
            elif time.monotonic() >= due:
                repaired = time.monotonic()
                if not (keeper.folder / protocol.SOCKET).exists():  # The state folder was deleted.
                    listener = unix_sockets.listen_at(storage.make_dir(keeper.folder) / protocol.SOCKET)
                keeper.repair()
            elif readable and not serve(keeper, listener.accept()[0]):
                break
        except (LaunchError, OSError) as error:
            say(str(error))
        except Exception:  # A fault of ours must not close the port.
            say(traceback.format_exc())
        with suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
    leases.release(protocol.lease_id(keeper.port))


def main() -> None:
    signal.signal(signal.SIGHUP, lambda *_: None)
    keep(Keeper(int(sys.argv[1])), socket.socket(fileno=int(sys.argv[2])))


if __name__ == "__main__":
    main()
