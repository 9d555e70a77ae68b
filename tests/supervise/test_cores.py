import asyncio
import subprocess

import pytest

from launcher.host.processes import Identity
from launcher.supervise.process import cores
from launcher.supervise.process.activity import Activity, Use


@pytest.mark.parametrize(
    ("oom_kills", "can_tell", "how"),
    [
        (0, True, "was killed by signal 9, not from the kernel's OOM killer"),
        (1, True, "was killed by signal 9, from the kernel's OOM killer"),
        (1, False, "was killed by signal 9, from the kernel's OOM killer"),
        (0, False, "ended"),
    ],
)
def test_how_a_core_ended(monkeypatch, oom_kills, can_tell, how):
    """Before Linux 6.15, only the zombie can tell."""

    async def kill(core):
        watched, member = cores.Cores(), Identity.of(core.pid)
        watched.track("engine", [member, Identity.own()], ("sleep",), "the engine")
        assert (list(watched.living), watched.first_death()) == ([member], None)
        monkeypatch.setattr(cores, "oom_kills", lambda: 5 + oom_kills)
        core.kill()
        if not can_tell:
            core.wait()
        while not watched.first_death():
            await asyncio.sleep(0.01)
        return watched.first_death()

    monkeypatch.setattr(cores, "oom_kills", lambda: 5)
    monkeypatch.setattr(cores, "_PIDFD_GET_INFO", 0)
    with subprocess.Popen(["sleep", "60"]) as core:
        assert str(asyncio.run(kill(core))) == f"the engine's core (pid {core.pid}) {how}"


def test_spinning_is_told_from_giving_output_and_from_waiting():
    def rate(*use):
        return Activity(30, {Identity.own(): Use(*use)}).since(Activity(0, {}))

    waiting, spinning, decoding = rate(0.2, 500, 6), rate(30, 500, 6), rate(2, 9000, 900)
    assert [use.gives_output for use in (waiting, spinning, decoding)] == [False, False, True]
    assert (waiting.loads, spinning.computes, rate(0.2, 10**9, 0).loads) == (False, True, True)
