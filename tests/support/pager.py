"""A server on loopback that takes pages and webhooks, and can refuse them."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        status = server.refusals.pop(0) if server.refusals else server.status
        status = server.judge(body) or status
        if status == 200:
            server.heard.append(body | {"path": self.path})
        self.send_response(status)
        self.send_header("Location", "/login")
        self.end_headers()
        self.wfile.write(b'{"requestId": "1"}')  # Opsgenie's answer

    def do_GET(self):
        self.send_response(200)  # the login page that a redirect leads to
        self.end_headers()


class Pager(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.heard, self.refusals, self.status = [], [], 200
        self.judge = lambda body: None  # A test's own may hold a request up, or return another status.
        self.url = f"json://127.0.0.1:{self.server_port}/pager-token"
        self.webhook = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def told(self):
        """Each title, after `NAME on HOST`."""
        return [page["title"].split(" ", 3)[3] for page in self.heard]
