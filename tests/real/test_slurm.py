"""Under a real one-node Slurm, in a network namespace of its own, since its daemons listen on every address."""

import os
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest
from harness import LAUNCH, PROXY, until

CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes={host} Default=YES State=UP
"""


@pytest.fixture
def slurm(private_network, machine):
    """Runs a command that knows the cluster."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        Path(folder, "slurm.conf").write_text(CONFIG.format(host=socket.gethostname().partition(".")[0], folder=folder))
        Path(folder, "key").write_bytes(os.urandom(64))
        Path(folder, "key").chmod(0o600)
        machine.env["SLURM_CONF"] = f"{folder}/slurm.conf"
        files = (
            f"--key-file {folder}/key --socket {folder}/munge.socket --pid-file {folder}/pid --seed-file {folder}/seed"
        )
        script = f"""munged --foreground --force {files} &
            while [ ! -S {folder}/munge.socket ]; do sleep 0.1; done
            slurmctld -D & slurmd -D & wait"""
        env = {"PATH": "/usr/sbin:/usr/bin", "SLURM_CONF": machine.env["SLURM_CONF"]}
        with (machine.folder / "slurm.log").open("w") as log:
            cluster = subprocess.Popen(["sh", "-c", script], env=env, stdout=log, stderr=log)

        def inside(*command):
            return machine.launch(*command, command=(), code=None).stdout

        try:
            until(lambda: Path(folder, "munge.socket").exists() and "idle" in inside("sinfo"), 60)
            yield inside
        finally:
            for process in psutil.Process(cluster.pid).children(recursive=True):
                process.kill()
            cluster.wait()


def submit(machine, slurm, *name):
    script = machine.write("job.sh", slurm(LAUNCH, "export", "slurm", *name))
    return int(slurm("sbatch", "--parsable", script))


def serves_until_scancel(machine, slurm, name, *options):
    job = submit(machine, slurm, name, *options)
    machine.reaches("ready", name, 400)
    assert "SLURM_STEP_ID" in psutil.Process(machine.pid(name=name)).environ()
    answer = machine.post(name=name, prompt="Hello", max_tokens=4, ignore_eos=True).json()
    assert answer["usage"]["completion_tokens"] == 4
    slurm("scancel", job)
    until(lambda: not slurm("squeue", "--noheader") and not machine.processes(), 90)
    assert machine.json("runs")[0]["state"] == "stopped"
    machine.assert_clean()


def test_scancel_ends_a_job_cleanly(machine, slurm):
    machine.config("a", PROXY)
    serves_until_scancel(machine, slurm, "a")


@pytest.mark.long
def test_scancel_ends_real_vllm_cleanly(demo, slurm):
    serves_until_scancel(demo, slurm, "D-small", "--set", "HF_HUB_OFFLINE=1")


def test_a_killed_rank_restarts_within_the_allocation(machine, slurm):
    machine.config(
        "a", "TENSOR_PARALLEL_SIZE=2", "LAUNCH_NODES=${SLURM_JOB_NODELIST:+$SLURM_JOB_NODELIST $SLURM_JOB_NODELIST}"
    )
    job = submit(machine, slurm, "a")
    machine.reaches("ready", timeout=90)
    psutil.Process(machine.pid("rank1")).kill()
    machine.reaches("ready", restarts=1, timeout=90)
    slurm(LAUNCH, "stop")
    until(lambda: "COMPLETED" in slurm("scontrol", "show", "job", job), 60)


def test_a_sweep_as_a_job(machine, slurm):
    machine.config()
    machine.sweep("a")
    job = submit(machine, slurm, "s")
    until(lambda: "COMPLETED" in slurm("scontrol", "show", "job", job), 120)
    assert machine.json("report")["cells"][0]["ok"]
