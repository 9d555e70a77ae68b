import socket
from pathlib import Path

import pytest
from door_parts import needs_haproxy
from fake_nodes import FakeNodes
from harness import PROXY, free_port

from launcher.host import ports

LOOPBACK = "127.0.0.1"


def test_the_kernel_gives_a_picked_port_to_nobody_while_its_engine_starts(monkeypatch):
    if int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[1]) > 60999:
        pytest.skip("this machine hands out more ports than Linux does by default")
    monkeypatch.delenv("LAUNCH_AUTO_PORTS", raising=False)
    picked = {ports.pick(LOOPBACK, ()) for _ in range(20)}
    for _ in range(5000):
        with socket.create_server((LOOPBACK, 0)) as stranger:
            assert stranger.getsockname()[1] not in picked


def test_a_port_that_is_leased_bound_or_just_closed_is_not_picked(monkeypatch):
    leased, bound, closed, unused = (free_port() for _ in range(4))
    monkeypatch.setenv("LAUNCH_AUTO_PORTS", f"{leased},{bound},{closed},{unused}")
    with socket.create_server((LOOPBACK, closed)) as server, socket.create_connection((LOOPBACK, closed)):
        server.accept()[0].close()
    with socket.socket() as loading_engine:
        loading_engine.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        loading_engine.bind((LOOPBACK, bound))
        assert {ports.pick(LOOPBACK, {leased}) for _ in range(30)} == {unused}


def test_a_run_keeps_to_the_range_and_a_full_one_is_refused_before_the_start(machine):
    allowed = {free_port(), free_port()}
    machine.env["LAUNCH_AUTO_PORTS"] = ", ".join(map(str, allowed))
    machine.config("a", PROXY)
    machine.config("b")
    machine.launch("a")
    placement = machine.json("runs", "a")["placement"]
    assert {placement["port"], placement["spare_port"]} == allowed
    assert "Give LAUNCH_AUTO_PORTS a wider range" in machine.launch("b", code=75).stderr


@needs_haproxy
@pytest.mark.parametrize("name", ["a", "a-nodes"])
def test_an_engine_does_not_pick_the_port_of_its_door(machine, name):
    FakeNodes(machine)
    machine.config("a", "LAUNCH_DOOR=1")
    assert "No port of" in machine.launch(name, env={"LAUNCH_AUTO_PORTS": str(free_port())}, code=75).stderr


@needs_haproxy
@pytest.mark.parametrize("door", [0, 1])
def test_the_port_of_a_door_that_is_down_is_kept_for_it(machine, door):
    machine.config("a", "LAUNCH_DOOR=1", f"PORT={(port := free_port())}")
    machine.config("b", f"LAUNCH_DOOR={door}")
    machine.launch("a")
    machine.power_cut()
    assert "No port of" in machine.launch("b", env={"LAUNCH_AUTO_PORTS": str(port)}, code=75).stderr


def test_the_port_of_an_engine_that_its_node_has_yet_to_start_is_kept_for_it(machine):
    FakeNodes(machine)
    machine.env["LAUNCH_AUTO_PORTS"] = str(free_port())
    machine.config("a", "SERVICE_FIRST_CMD=sleep 600", "SERVICE_FIRST_READY=log:never")
    machine.config("b")
    machine.launch("a-nodes", "--no-wait")
    assert "No port of" in machine.launch("b", code=75).stderr


@pytest.mark.parametrize("text", ["many", "0-9", "65536", "62000-61000", "61000,61000"])
def test_a_bad_range_is_named(machine, text):
    machine.config("a")
    refused = machine.launch("a", env={"LAUNCH_AUTO_PORTS": text}, code=2)
    assert f"LAUNCH_AUTO_PORTS={text}: expected ports" in refused.stderr
