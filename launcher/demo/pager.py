"""Prints the pages that LAUNCH_NOTIFY=json://127.0.0.1:PORT sends: `python -m launcher.demo.pager PORT`."""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer


class Pages(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        page = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        print(page["title"], page["message"], sep="\n", flush=True)
        self.send_response_only(200)
        self.end_headers()


if __name__ == "__main__":
    HTTPServer(("127.0.0.1", int(sys.argv[1])), Pages).serve_forever()
