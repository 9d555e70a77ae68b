"""What a unit and a job must say to keep an engine alive."""

import pytest

from launcher.api.exports import TARGETS, Export


def test_the_unit_outlives_an_oom_kill_and_waits_for_docker(composed):
    lines = TARGETS["systemd"](Export(composed("").plan, ["a"])).splitlines()
    assert {"OOMPolicy=continue", "LimitMEMLOCK=infinity"} <= set(lines[lines.index("[Service]") :])
    assert "After=network-online.target docker.service" in lines[: lines.index("[Service]")]


@pytest.mark.parametrize(
    ("partitions", "limit"),
    [("short 30:00\\nlong* 2-00:00:00", "2-00:00:00"), ("all* infinite", "UNLIMITED"), ("", "UNLIMITED")],
)
def test_the_job_asks_for_all_memory_and_the_longest_time(composed, machine, monkeypatch, partitions, limit):
    plan, sinfo = composed("").plan, machine.write("bin/sinfo", f"#!/bin/sh\nprintf '{partitions}'\n")
    sinfo.chmod(0o755)
    monkeypatch.setenv("PATH", str(sinfo.parent))
    assert {"#SBATCH --mem=0", f"#SBATCH --time={limit}"} <= set(TARGETS["slurm"](Export(plan, ["a"])).splitlines())
