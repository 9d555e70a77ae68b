import json
import os
import signal
import sys
import time

import psutil
import pytest
from fake_nodes import FakeNodes
from harness import ENGINE, PROXY, STANDIN, free_port, is_alive, until
from standbys import MODULE, events, importing, parked_on_nodes, seen, standby_pid, stored


def crash(machine, restarts=1):
    killed_at = time.time()
    os.kill(machine.pid(), signal.SIGKILL)
    machine.reaches("ready", restarts=restarts)
    return killed_at


def head_starts(machine, since, prefix=""):
    return {role for role, told in seen(machine, prefix).items() if told["imported_at"] < since}


def test_an_engine_from_a_standby_sees_what_an_ordinary_one_does(machine):
    cpu = min(os.sched_getaffinity(0))
    importing(machine, f"LAUNCH_CPUS={cpu}", "API_KEY=sk-0123456789abcdef", f"PORT={(port := free_port())}")
    machine.launch("a", "--set", "LAUNCH_STANDBY=off")
    ordinary = {role: told["seen"] for role, told in seen(machine).items()}
    assert machine.status()["standby"] is None and str(port) in ordinary["server"]["argv"]
    machine.launch("stop")
    machine.launch("a")
    assert {role: told["seen"] for role, told in seen(machine).items()} == ordinary
    for restarts in (1, 2):
        parked = standby_pid(machine)
        assert machine.status()["standby"]["memory"] > 2**20
        assert head_starts(machine, crash(machine, restarts)) == {"server", "helper"}
        assert machine.pid() == parked
        assert {role: told["seen"] for role, told in seen(machine).items()} == ordinary
    assert ordinary["server"]["modules"]["of_server_later"]["SET_BY_SERVER"] == "plain"
    assert ordinary["helper"]["modules"]["of_helper"]["FOR_HELPER"] == "same"
    standby_pid(machine)
    assert machine.launch("logs", "a", "-n", "1000").stdout.count("imported of_helper") == 3  # and not the fourth's
    assert not events(machine, "standby lost")


def test_garbage_collections_pass_over_what_was_imported_ahead(machine):
    importing(machine)
    machine.launch("a")
    assert [told["is_collected"] for told in seen(machine).values()] == [True, True]
    standby_pid(machine)
    crash(machine)
    assert [told["is_collected"] for told in seen(machine).values()] == [False, False]


def test_a_restart_uses_it_and_brings_the_proxy_back(machine):
    importing(machine, PROXY)
    machine.launch("a")
    parked, proxy = standby_pid(machine), machine.pid("proxy")
    machine.launch("restart")
    assert machine.pid() == parked and machine.pid("proxy") != proxy
    assert "imported, " in machine.launch("status").stdout


def test_it_imports_at_low_priority_and_serves_at_the_usual(machine):
    importing(machine, "FAKE_LOW_PRIORITY=1")
    machine.launch("a")
    parked = psutil.Process(standby_pid(machine))
    members = [parked, *parked.children()]
    sessions = os.path.exists("/proc/self/autogroup")

    def priorities():
        told = [member.nice() for member in members] if os.getuid() == 0 else []
        with open(f"/proc/{parked.pid}/autogroup" if sessions else os.devnull) as file:
            return {*told, *map(int, file.read().split()[-1:])}

    if not priorities():
        pytest.skip("this user cannot lower a priority and raise it again")
    assert priorities() == {19}
    crash(machine)
    assert priorities() <= {0, os.nice(0)}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("role", ["server", "helper"])
def test_a_dead_or_hung_standby_costs_only_its_head_start(machine, role, number):
    importing(machine, "LAUNCH_HEALTH_INTERVAL=600")
    machine.launch("a")
    parked = psutil.Process(standby_pid(machine))
    victim, supervisor = parked if role == "server" else parked.children()[0], machine.pid("supervisor")
    engine = machine.pid()
    os.kill(supervisor, signal.SIGSTOP)  # so that it has no time to make another
    victim.send_signal(number)
    killed_at = time.time()
    os.kill(engine, signal.SIGKILL)
    os.kill(supervisor, signal.SIGCONT)
    machine.reaches("ready", restarts=1)
    assert role not in head_starts(machine, killed_at) and machine.word() == "token"
    assert not is_alive(victim.pid)
    standby_pid(machine, other_than=parked.pid)


def test_one_that_hangs_in_an_import_is_not_waited_for(machine, tmp_path):
    machine.write("lib/of_server_later.py", f"{MODULE}if os.path.exists({str(tmp_path / 'hang')!r}): time.sleep(600)")
    importing(machine)
    machine.launch("a")
    first = standby_pid(machine)
    (tmp_path / "hang").touch()
    os.kill(first, signal.SIGKILL)
    hung = until(lambda: (pid := stored(machine)["spares"][0]["pid"]) != first and pid)
    until(lambda: psutil.Process(hung).children() and psutil.Process(hung).status() == psutil.STATUS_SLEEPING)
    time.sleep(1)
    (tmp_path / "hang").unlink()
    assert machine.status()["standby"]["state"] == "preparing"
    assert head_starts(machine, crash(machine)) == set()
    assert "no answer" in events(machine, "standby lost")[-1]["why"] and not is_alive(hung)


@pytest.mark.parametrize(
    ("file", "fresh"),
    [("of_server.py", set()), ("of_helper.py", {"server"}), ("new-1.0.dist-info/METADATA", set())],
)
def test_a_stale_standby_is_not_used(machine, file, fresh):
    importing(machine)
    machine.launch("a")
    standby_pid(machine)
    machine.write(f"lib/{file}", MODULE + "SEEN = 'upgraded'\n")
    assert head_starts(machine, crash(machine)) == fresh
    assert ("upgraded" in json.dumps(seen(machine))) == file.endswith(".py")
    standby_pid(machine)
    assert head_starts(machine, crash(machine, 2)) == {"server", "helper"}


def test_a_child_that_needs_other_variables_is_started_anew(machine):
    importing(machine)
    machine.launch("a")
    standby_pid(machine)
    machine.knobs(for_helper="other")
    assert head_starts(machine, crash(machine)) == {"server"}
    assert seen(machine)["helper"]["seen"]["modules"]["of_helper"]["FOR_HELPER"] == "other"


def test_a_start_that_fails_from_a_standby_is_followed_by_an_ordinary_one(machine):
    importing(machine, "LAUNCH_MAX_RESTARTS=1", "FAKE_FAILS_IF_AHEAD=1")
    machine.launch("a")
    standby_pid(machine)
    time.sleep(0.3)
    assert head_starts(machine, crash(machine)) == set()
    until(lambda: "an ordinary one did not" in machine.status()["warnings"].get("standby", ""))
    assert machine.status()["standby"]["state"] == "none"


def test_a_module_that_starts_cuda_is_left_for_later(machine, tmp_path):
    touch = f"def _cuda_init():\n    print(file=open({str(tmp_path / 'contexts')!r}, 'a'))\n"
    machine.write("lib/torch/__init__.py", "from . import _C\nimport colorsys\n")
    machine.write("lib/torch/_C.py", touch)
    machine.write(
        "lib/of_server_later.py", f"{MODULE}import torch\ntry: torch._C._cuda_init()\nexcept BaseException: SEEN = 0"
    )
    importing(machine)
    machine.launch("a")
    standby_pid(machine)
    assert (tmp_path / "contexts").read_text() == "\n"
    assert "of_server_later starts CUDA" in events(machine, "standby lost")[0]["why"]
    crash(machine)
    assert (tmp_path / "contexts").read_text() == "\n\n"
    assert events(machine, "started from a standby") and seen(machine)["server"]["seen"]["modules"]["of_server_later"]


@pytest.mark.parametrize("how", ["replace", "reload"])
def test_a_successor_imports_while_the_old_engine_serves(machine, how):
    port = f"PORT={free_port()}"
    importing(machine, port)
    machine.launch("a")
    old = machine.status()["run_id"]
    importing(machine, port, "FAKE_WORD=new", name=(name := "b" if how == "replace" else "a"))
    machine.launch(*(("b", "--replace") if how == "replace" else ("restart", "--reload")))
    last_token = machine.json("runs", old)["down_since"]
    told = seen(machine)
    assert machine.word(name) == "new" and events(machine, "started from a standby", name)
    assert told["server"]["seen"]["modules"]["of_server_later"]["SET_BY_SERVER"] == "new"  # not the old Plan's
    assert psutil.Process(machine.pid(name=name)).create_time() < last_token + 1
    assert events(machine, "standby ready", name)[0]["at"] < events(machine, "state", old)[-2]["at"]
    assert len(machine.json("status")) == 1


def test_a_successor_that_fails_still_brings_production_back(machine):
    importing(machine, port := f"PORT={free_port()}")
    importing(machine, port, "FAKE_FAILS=broken", name="b")
    machine.launch("a")
    assert "broken" in machine.launch("b", "--replace", code=1).stderr
    assert machine.word() == "token"
    standby_pid(machine)


def test_it_does_not_outlive_its_supervisor_and_the_next_makes_another(machine):
    importing(machine)
    machine.launch("a")
    standby_pid(machine)
    crash(machine)
    engine, parked = machine.pid(), psutil.Process(standby_pid(machine))
    members = [parked, *parked.children()]
    os.kill(machine.pid("supervisor"), signal.SIGKILL)
    until(lambda: not any(is_alive(member.pid) for member in members))
    (machine.state / "runs" / machine.status()["run_id"] / "status.json").write_text("")
    machine.launch("ensure", "a")
    assert standby_pid(machine, other_than=parked.pid) and machine.pid() == engine


def test_none_outlives_a_run_that_fails(machine):
    importing(machine, "LAUNCH_MAX_RESTARTS=0")
    machine.launch("a")
    os.kill(standby_pid(machine), signal.SIGSTOP)
    os.kill(machine.pid(), signal.SIGKILL)
    machine.reaches("failed")
    until(lambda: not machine.processes())


def test_it_works_with_an_overlay(machine):
    machine.write("lib/vllm/__init__.py", "")
    machine.write("lib/vllm/words.py", "WORD = 'stock'\n")
    machine.write("lib/of_helper.py", f"{MODULE}import vllm.words\nSEEN = vllm.words.WORD")
    machine.write("mine/words.py", "WORD = 'patched'\n")
    importing(machine, "LAUNCH_OVERLAYS=mine/words.py=vllm/words.py")
    machine.launch("a")
    standby_pid(machine)
    assert head_starts(machine, crash(machine)) == {"server", "helper"}
    assert machine.word() == seen(machine)["helper"]["seen"]["modules"]["of_helper"] == "patched"


@pytest.mark.parametrize("form", ["script", "module"])
def test_the_engine_may_be_a_console_script_or_a_module(machine, form):
    script = machine.write("bin/serve", f"#!{sys.executable}\nimport engine\nengine.serve()\n")
    script.chmod(0o755)
    command = script if form == "script" else f"{sys.executable} -u -m engine"
    machine.config("a", f"LAUNCH_ENGINE_CMD={command}", f"PYTHONPATH={STANDIN}", "LAUNCH_STANDBY=imported")
    machine.launch("a")
    before, parked = machine.facts()["argv"], standby_pid(machine)
    crash(machine)
    assert (machine.pid(), machine.facts()["argv"]) == (parked, before)


@pytest.mark.parametrize("first_lines", [f'#!/bin/sh\nexec {ENGINE} "$@"', f"#!{sys.executable} -s\n"])
def test_an_engine_that_cannot_be_parked_says_so_and_starts_as_usual(machine, first_lines):
    script = machine.write("bin/serve", f"{first_lines}\nimport engine\nengine.serve()\n")
    script.chmod(0o755)
    machine.config("a", f"LAUNCH_ENGINE_CMD={script}", f"PYTHONPATH={STANDIN}", "LAUNCH_STANDBY=imported")
    machine.launch("a")
    until(lambda: f"{script} is not a" in machine.status()["warnings"].get("standby", ""))
    crash(machine)
    assert machine.status()["standby"] == {"kind": "imported", "state": "none", "memory": 0}


def test_a_secret_that_the_engine_copies_is_not_stored(machine):
    machine.write("lib/of_server.py", f"{MODULE}os.environ['COPY'] = os.environ['VLLM_API_KEY']")
    importing(machine, "API_KEY=sk-0123456789abcdef")
    machine.launch("a")
    standby_pid(machine)
    files = [path for path in machine.state.rglob("*") if path.is_file()]
    assert any(b"of_helper" in path.read_bytes() for path in files if path.parent.parent.name == "standbys")
    assert not [path for path in files if b"sk-0123456789abcdef" in path.read_bytes()]


def test_a_sweeps_arms_have_none(machine):
    importing(machine)
    machine.sweep("a")
    machine.launch("sweep", "s")
    (arm,) = machine.json("runs")
    assert not machine.json("runs", arm["run_id"]).get("standby") and not (machine.state / "standbys").exists()


def on_nodes(machine, *lines, name="a"):
    FakeNodes(machine)
    importing(machine, "LAUNCH_USE=nodes", *lines, name=name)


def ranks(machine, name="a"):
    return {machine.pid(rank, name) for rank in ("engine", "rank1")}


@pytest.mark.slow
def test_each_rank_on_a_node_has_its_own(machine):
    on_nodes(machine)
    machine.launch("a")
    parked = parked_on_nodes(machine)
    assert len(parked) == 2
    os.kill(machine.pid("rank1"), signal.SIGKILL)
    machine.reaches("ready", restarts=1, timeout=60)
    assert ranks(machine) == parked and machine.word() == "token"
    parked = parked_on_nodes(machine)
    os.kill(lost := parked.pop(), signal.SIGSTOP)
    machine.launch("restart")
    assert parked < ranks(machine) and not is_alive(lost)


@pytest.mark.slow
def test_a_rank_without_a_port_takes_notes_until_all_ranks_serve(machine):
    on_nodes(machine, "FAKE_FOLLOWER_TAKES=1.5")
    machine.launch("a")
    for restarts in (1, 2):  # the second goes by the notes of a start from a standby
        parked_on_nodes(machine)
        (machine.folder / "follower-server.json").unlink()
        killed_at = crash(machine, restarts)
        assert head_starts(machine, killed_at, "follower-") == head_starts(machine, killed_at) == {"server", "helper"}


@pytest.mark.slow
def test_a_successor_on_nodes_imports_ahead(machine):
    on_nodes(machine, port := f"PORT={free_port()}")
    on_nodes(machine, port, "FAKE_WORD=new", name="b")
    machine.launch("a")
    old = machine.status()["run_id"]
    machine.launch("b", "--replace")
    last_token = machine.json("runs", old)["down_since"]
    assert machine.word("b") == "new" and seen(machine)["server"]["seen"]["modules"]
    assert all(psutil.Process(pid).create_time() < last_token + 1 for pid in ranks(machine, "b"))


@pytest.mark.slow
def test_none_stays_on_a_node_when_the_head_has_gone(machine):
    on_nodes(machine)
    machine.launch("a")
    parked, serving = parked_on_nodes(machine), ranks(machine)
    os.kill(machine.pid("supervisor"), signal.SIGKILL)
    machine.launch("ensure", "a")
    until(lambda: len(parked_on_nodes(machine)) == 2, 60)
    assert ranks(machine) == serving
    os.kill(machine.pid("supervisor"), signal.SIGKILL)
    machine.launch("stop")
    assert not any(map(is_alive, parked))
    machine.assert_clean()
