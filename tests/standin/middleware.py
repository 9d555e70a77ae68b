"""`--middleware` for the stand-ins: the named ASGI classes see each request first, the last one outermost."""

import importlib
import os
import sys


def passed(method, path, headers):
    """The headers that reach the server's own routes, or else the status of the refusal."""
    outcome = []

    async def app(scope, receive, send):
        outcome.append({name.decode(): value.decode() for name, value in scope["headers"]})

    async def send(message):
        outcome.append(message.get("status"))

    sys.path += [folder for folder in os.environ.get("PYTHONPATH", "").split(":") if folder not in sys.path]
    for at, word in enumerate(sys.argv):
        if word == "--middleware":
            module, _, name = sys.argv[at + 1].rpartition(".")
            app = getattr(importlib.import_module(module), name)(app)
    pairs = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    scope = {"type": "http", "method": method, "path": path.partition("?")[0], "headers": pairs}
    next(app(scope, None, send).__await__(), None)
    return outcome[0]
