"""A door and streaming stand-ins, steered from the test's own process."""

import http.client
import json
import os
import shutil
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from harness import STANDIN, free_port, until

from launcher.config.names import Source
from launcher.door import control
from launcher.door.protocol import Server
from launcher.host import ports
from launcher.plan.model import Door, Plan, Secret

HAPROXY = shutil.which("haproxy", path=f"{os.environ['PATH']}:/usr/sbin")
STREAMING = f"{sys.executable} -SE {STANDIN / 'streaming.py'}"
needs_haproxy = pytest.mark.skipif(not HAPROXY, reason="HAProxy is not installed")


def certificate(folder, name="door"):
    files = [str(folder / f"{name} 'a' #$HOME.{kind}") for kind in ("crt", "key")]
    make = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN={name}".split()
    subprocess.run([*make, "-out", files[0], "-keyout", files[1]], check=True, capture_output=True)
    return files


def connect(port, tls=False, host="127.0.0.1"):
    if tls:
        return http.client.HTTPSConnection(host, port, timeout=60, context=ssl._create_unverified_context())
    return http.client.HTTPConnection(host, port, timeout=60)


def send(link, path="/v1/completions", method="POST", headers=None, **body):
    link.request(method, path, json.dumps({"max_tokens": 1} | body) if method == "POST" else None, headers or {})
    return link


def read(link):
    reply = link.getresponse()
    reply.content = reply.read()
    return reply


class Engine:
    def __init__(self, door, *options, **env):
        self.door, self.port, self.tls = door, free_port(), bool(options)
        argv = [*STREAMING.split(), "serve", "--host", "127.0.0.1", "--port", str(self.port), *options]
        self.process = subprocess.Popen(argv, env=door.machine.env | env)
        until(lambda: ports.accepts("127.0.0.1", self.port))

    def steer(self, is_admitted):
        """Return the requests that a withdrawn engine still has."""
        return self.standing(is_admitted).in_flight

    def standing(self, is_admitted=True, cuts=False, **facts):
        server = Server(f"run-{self.port}", "127.0.0.1", self.port, self.tls, is_admitted, **facts)
        return control.steer(self.door.port, server, cuts=cuts)

    def become(self, **model):
        read(send(connect(self.port), "/become", **model))

    def fact(self, name):
        return json.loads(read(send(connect(self.port, self.tls), "/facts", "GET")).content)[name]


class OpenDoor:
    def __init__(self, machine):
        self.machine, self.port, self.pool = machine, free_port(), ThreadPoolExecutor(16)
        self.plan = Plan("a", Source("a", str(machine.root), ""), (), door=Door((HAPROXY,)))

    def open(self, key="", host="127.0.0.1", **settings):
        secrets = (Secret("API_KEY", "VLLM_API_KEY", "--set"),) if key else ()
        plan = replace(self.plan, host=host, door=replace(self.plan.door, **settings), secrets=secrets)
        control.ensure_open(plan, self.port, {"API_KEY": key} if key else {})
        return self.view

    @property
    def view(self):
        return until(lambda: control.view(self.port))

    def engine(self, *options, **env):
        engine = Engine(self, *options, **env)
        engine.steer(True)
        return engine

    def send(self, *arguments, **body):
        return send(connect(self.port), *arguments, **body)

    def ask(self, *arguments, **body):
        return read(self.send(*arguments, **body))
