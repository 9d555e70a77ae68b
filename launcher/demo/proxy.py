"""The demo's draft proxy. It drafts by n-gram lookup, and is not the DSpark model.

One JSON line in, {"contexts": [[token, …], …], "depth": k}; one out, {"drafts": [[token, …], …]}.
"""

import json
import os
import socketserver
import statistics
from urllib.parse import urlsplit

LONGEST_MATCH = 4
GUESS_EVERY = 8  # A guess keeps the draft counters moving on text that never repeats.


def draft(context: list[int], depth: int) -> list[int]:
    """Return what followed the longest earlier occurrence of the context's end. A short match earns a short draft."""
    best_length, best_end = 0, 0
    for end in range(len(context) - 2, -1, -1):
        length = 0
        while length < LONGEST_MATCH and length <= end and context[end - length] == context[-1 - length]:
            length += 1
        if length > best_length:
            best_length, best_end = length, end
        if length == LONGEST_MATCH:
            break
    if best_length > 1:
        return context[best_end + 1 :][: min(depth, 2 * best_length - 3)]
    if context and len(context) % GUESS_EVERY == 0:
        return [context[best_end + 1] if best_length else statistics.mode(context)]
    return []


class Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self) -> None:
        for line in self.rfile:
            request = json.loads(line)
            drafts = [draft(context, request["depth"]) for context in request["contexts"]]
            self.wfile.write(json.dumps({"drafts": drafts}).encode() + b"\n")


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True


def main() -> None:
    endpoint = urlsplit(os.environ["VLLM_DSPARK_REMOTE"])
    with Server((endpoint.hostname or "", endpoint.port or 0), Handler) as server:
        print(f"n-gram draft proxy (not the DSpark model) listening on {endpoint.netloc}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
