"""Nothing around a supervisor stalls it: the GPU driver, the disk, locks, damaged files, or its own errors."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import LAUNCH, is_alive, until

from launcher import storage
from launcher.errors import Busy
from launcher.host import leases
from launcher.host.processes import Identity
from launcher.state.runs import Run
from launcher.supervise import control

DRIVER_MISMATCH = 18
# Root writes anywhere, unless it gives that right up.
BOUND_BY_MODES = ("setpriv", "--bounding-set=-dac_override") if os.getuid() == 0 else ()


@pytest.fixture(autouse=True)
def folders(machine, monkeypatch):
    for name in ("LAUNCH_STATE", "LAUNCH_LEASES"):
        monkeypatch.setenv(name, machine.env[name])


def started(machine, name="a", **options):
    machine.launch(name, **options)
    return Run(max(os.listdir(machine.state / "live")))


def told(run):
    return control.ask(run, "status")


def pid(run, name="engine"):
    return next(entry["pid"] for entry in told(run)["processes"] if entry["name"] == name)


def reaches(run, state, **facts):
    return until(lambda: (facts | {"state": state}).items() <= (status := told(run)).items() and status)


def checks_pass(machine):
    probes = machine.facts()["counters"]["request_success_total"]
    until(lambda: machine.facts()["counters"]["request_success_total"] > probes + 1)


def patch_supervisors(machine, code):
    script = f"import os\nif os.environ.get('LAUNCH_PROCESS') == 'supervisor':\n    exec({code!r})\n"
    folder = machine.write("patch/sitecustomize.py", script).parent
    machine.env["PYTHONPATH"] = os.pathsep.join(filter(None, (str(folder), machine.env.get("PYTHONPATH"))))


def test_causes_are_values(machine):
    machine.config()
    run = started(machine)
    os.kill(pid(run), signal.SIGKILL)
    assert "cause" not in reaches(run, "ready", restarts=1)
    machine.launch("stop")
    causes = [event["cause"] for event in run.events() if event["event"] == "state"]
    assert causes == [None, None, "killed", None, "asked", "asked"]
    assert {"process": "engine"}.items() <= next(e for e in run.events() if e["event"] == "process started").items()


def test_a_driver_that_hangs_holds_up_neither_health_checks_nor_a_stop(machine):
    machine.gpus({})
    machine.config("a", "LAUNCH_HEALTH_TIMEOUT=2")
    run = started(machine)
    machine.gpus({}, hangs=True)
    until(lambda: "the NVIDIA driver gave no answer" in told(run)["reason"])
    os.kill(pid(run), signal.SIGKILL)
    assert "driver gave no answer" in reaches(run, "restarting", blocked=True)["phase"]
    machine.launch("stop")


def test_adopting_and_stopping_need_no_nvml(machine):
    machine.gpus({})
    machine.config()
    run = started(machine)
    engine = pid(run)
    machine.gpus({}, error=DRIVER_MISMATCH)
    for command in (("ensure", "a"), ("stop",)):
        assert pid(run) == engine
        os.kill(supervisor := told(run)["supervisor"]["pid"], signal.SIGKILL)
        until(lambda supervisor=supervisor: not is_alive(supervisor))
        machine.launch(*command)
    machine.assert_clean()


def test_nvml_is_let_go_while_the_run_waits(machine):
    machine.gpus({})
    machine.config()
    run = started(machine)
    handle = Path(f"{machine.env['FAKE_NVML']}.open-{told(run)['supervisor']['pid']}")
    assert handle.exists()
    machine.launch("hold")
    os.kill(pid(run), signal.SIGKILL)
    until(lambda: not handle.exists())
    machine.gpus({"free": 3})
    machine.launch("release")
    reaches(run, "restarting", blocked=True)
    until(lambda: not handle.exists())
    machine.gpus({})
    reaches(run, "ready", blocked=False)
    machine.gpus({}, xids=[79])
    assert "Xid error 79" in reaches(run, "degraded")["reason"]


def test_a_disk_that_hangs_delays_only_the_news_of_the_first_ready(machine):
    gate, waiting = machine.folder / "gate", machine.folder / "waiting"
    hanging = f"def fsync(file):\n while os.path.exists('{gate}'): open('{waiting}', 'w').close(); time.sleep(0.05)"
    patience = "from launcher.supervise import run_files; run_files.DISK_PATIENCE = 600"
    patch_supervisors(machine, f"import time\n{hanging}\nos.fsync = fsync\n{patience}")
    machine.config()
    gate.touch()
    machine.launch("a", "--no-wait")
    run = Run(*os.listdir(machine.state / "live"))
    until(lambda: waiting.exists() and "start_seconds" in told(run))
    checks_pass(machine)
    assert (told(run)["state"], run.read_status().ready_at) == ("starting", None)
    gate.unlink()
    reaches(run, "ready")
    assert run.read_status().ready_at
    gate.touch()
    os.kill(pid(run), signal.SIGKILL)
    reaches(run, "ready", restarts=1)
    assert run.read_status().restarts == 0
    gate.unlink()


def test_a_suspended_holder_of_the_lease_lock_freezes_no_supervisor_and_is_named(machine, monkeypatch):
    machine.gpus({})
    machine.config("a", "LAUNCH_GPU_SHARE=1")
    run = started(machine)
    suspends = (
        f"import fcntl, os; fcntl.flock(os.open('{leases.folder()}', 0), fcntl.LOCK_EX); os.kill(os.getpid(), 19)"
    )
    with subprocess.Popen([sys.executable, "-Sc", suspends]) as holder:
        try:
            until(lambda: Identity.of(holder.pid).frozen)
            os.kill(pid(run), signal.SIGKILL)
            reaches(run, "ready", restarts=1)
            monkeypatch.setattr(leases, "LOCK_PATIENCE", 0.05)
            with pytest.raises(Busy, match=rf"locked by pid {holder.pid} \(.*suspended"), leases.locked():
                pass
            machine.launch("stop")
        finally:
            holder.kill()


@pytest.mark.parametrize("damage", [{"holders": 3}, {"holders": [{"pid": "x"}]}, {"since": None}, {"since": "x"}, {}])
def test_a_damaged_lease_is_named_and_hides_no_other(damage):
    for name in "ab":
        leases.write(leases.Lease(name, name, name, holders=(Identity.own(),)))
    path = leases.folder() / "a.json"
    path.write_text(json.dumps(damage and json.loads(path.read_text()) | damage))
    assert ([str(lease)[:7] for lease in leases.live()], leases.damaged()) == (["b (user"], [path])


def test_a_supervisor_mends_its_lease_and_its_status(machine):
    machine.config()
    run = started(machine)
    (leases.folder() / f"{run.id}.json").write_text("")
    (lease,) = until(leases.live)
    assert (lease.state_dir, lease.holders[0].pid) == (str(machine.state), told(run)["supervisor"]["pid"])
    (run.dir / "status.json").write_text("{}")
    until(lambda: run.status().get("state") == "ready")


def test_a_hold_that_cannot_be_read_burns_no_restart_and_makes_nothing_spin(machine):
    machine.config("a", "SERVICE_P_CMD=sleep 600", "LAUNCH_MAX_RESTARTS=1")
    run = started(machine)
    storage.write_text(hold := machine.state / "holds/a.json", "")
    os.kill(pid(run, "p"), signal.SIGKILL)
    until(lambda: str(hold) in told(run)["reason"])
    os.kill(pid(run), signal.SIGKILL)
    assert str(hold) in reaches(run, "restarting", waiting=True)["phase"]
    hold.unlink()
    reaches(run, "ready", restarts=1)


@pytest.mark.parametrize("fate", ["deleted", "read-only"])
def test_sigterm_stops_a_run_whose_state_folder_is_of_no_use(machine, fate):
    machine.config("a", "SERVICE_P_CMD=sleep 600")
    run = started(machine, command=(*BOUND_BY_MODES, LAUNCH))
    with run.log("supervisor").open() as complaints:
        if fate == "deleted":
            machine.state.rename(machine.folder / "trash")
            shutil.rmtree(machine.folder / "trash", ignore_errors=True)
        else:
            subprocess.run(["chmod", "-fR", "a-w", machine.state])
        (lease,) = leases.live()
        lease.holders[0].signal(signal.SIGTERM)
        until(lambda: not machine.processes())
        assert (complaints.read(), list(leases.folder().iterdir())) == ("", [])
    assert machine.state.exists() == (fate == "read-only")
    if fate == "read-only":
        assert run.read_status().state == "ready", "it could not write"
        subprocess.run(["chmod", "-R", "u+w", machine.state], check=True)


def test_a_service_of_any_name_degrades_the_run_and_says_why_it_cannot_restart(machine):
    names, broken = ("gpu", "memory", "probe"), machine.folder / "broken"
    script = machine.write("service", f"[ -e {broken} ] && echo no licence && exit 3\necho up; exec sleep 600\n")
    settings = (f"SERVICE_{name.upper()}_{key}" for name in names for key in (f"CMD=sh {script}", "READY=log:up"))
    machine.config("a", *settings)
    run = started(machine)
    broken.touch()
    for name in names:
        os.kill(pid(run, name), signal.SIGKILL)
    whys = [f"cannot restart: {name} exited with code 3: no licence" for name in names]
    until(lambda: all(why in told(run)["reason"] for why in whys))
    checks_pass(machine)
    assert all(why in reaches(run, "degraded")["reason"] for why in whys)
    broken.unlink()
    reaches(run, "ready", restarts=0)
    assert {event["process"] for event in run.events() if event["event"] == "service cannot restart"} == {*names}


def test_hooks_leave_no_child_and_no_secret(machine):
    hook = "sh -xc 'sleep 600 & setsid sleep 600 & : $WANDB_API_KEY $VLLM_API_KEY'"
    machine.config("a", f"LAUNCH_ON_EVENT={hook}", f"LAUNCH_BEFORE_START={hook}", "API_KEY=hunter2-key")
    machine.knobs(says="wandb: logged in with hunter2-wandb")
    run = started(machine, env={"WANDB_API_KEY": "hunter2-wandb"})
    os.kill(pid(run), signal.SIGKILL)
    reaches(run, "ready", restarts=1)
    machine.launch("stop")
    machine.assert_clean()
    stored = {path.name: path.read_text() for path in run.dir.rglob("*") if path.is_file()}
    assert [name for name, text in stored.items() if "hunter2" in text] == []
    assert "+ sleep 600" in stored["hook.log"]
    assert "logged in with ***" in stored[next(run.dir.glob("evidence/*")).name]


def test_an_error_in_a_task_is_logged_and_the_task_goes_on(machine):
    fails_once = (
        "from launcher.host import processes\n"
        "def fail(identity, real=processes.exit_descriptor):\n"
        "    processes.exit_descriptor = real\n"
        "    raise OSError('no descriptor for hunter2-key')\n"
        "processes.exit_descriptor = fail"
    )
    patch_supervisors(machine, fails_once)
    machine.config("a", "API_KEY=hunter2-key", "LAUNCH_HEALTH_INTERVAL=1h")
    run = started(machine)
    os.kill(pid(run), signal.SIGKILL)
    reaches(run, "ready", restarts=1)
    logged = run.log("supervisor").read_text()
    assert all(text in logged for text in ("the supervisor failed", "program=engine", f"run={run.id}", "Traceback"))
    assert "hunter2" not in logged
    (event,) = (event for event in run.events() if event["event"] == "the supervisor failed")
    assert set(event) == {"event", "at", "process", "problem"}
    run.log("supervisor").write_text("")
