import os
import subprocess
import sys
import tracemalloc

import psutil
import pytest
from harness import until

from launcher.supervise.process.logs import Log

MIB = 2**20
SECRET = "hunter2-key"


@pytest.fixture
def log(tmp_path):
    log = Log(tmp_path / "engine.log", [SECRET])
    log.begin()
    return log


def files(log):
    return [path.read_bytes() for path in sorted(log.path.parent.iterdir(), reverse=True)]


@pytest.mark.parametrize("unit", ["a line of the log\n", "endless "], ids=["lines", "one line"])
def test_a_flood_takes_little_memory_and_its_tail_is_kept(log, unit):
    log.append(unit * (40 * MIB // len(unit)) + "the last words")
    tracemalloc.start()
    try:
        log.new_lines()
        log.cap(20 * MIB)
        assert tracemalloc.get_traced_memory()[1] < 10 * MIB
    finally:
        tracemalloc.stop()
    older, newer = files(log)
    assert 9 * MIB < len(older) <= 10 * MIB
    assert (older.endswith(b"the last words"), newer) == (True, b"")
    log.append("\n")
    assert log.tail(100).endswith(f"{unit}the last words\n")
    assert log.new_lines()[-1].endswith("the last words")


def test_a_cap_takes_no_line_from_the_reader_and_the_tail_stays_within_this_start(log):
    log.append("an earlier start\n" * 100)
    log.begin()
    log.append("one\ntw")
    log.cap(1000)
    log.append("o\n")
    assert (log.new_lines(), log.tail()) == (["one", "two"], "one\ntwo\n")
    assert files(log)[0].startswith(b"an earlier start\n")


@pytest.mark.parametrize("before_the_seam", range(1, len(SECRET), 3))
def test_a_secret_is_hidden_wherever_a_read_cuts_it(log, before_the_seam):
    log.append("x" * (MIB - log.size() - before_the_seam) + SECRET + "\n")
    assert log.tail(before_the_seam + 1) == "*" * before_the_seam + "\n"
    assert log.scrub() == log.size()
    assert files(log)[0].endswith(b"x" + b"*" * len(SECRET) + b"\n")


def test_a_supervisor_keeps_up_with_100_mb_a_second_between_health_checks(machine):
    machine.config("a", "LAUNCH_HEALTH_INTERVAL=1h", "LAUNCH_LOG_MAX=40M", f"API_KEY={SECRET}")
    machine.launch("a")
    supervisor, (path,) = psutil.Process(machine.pid("supervisor")), machine.state.glob("runs/*/engine.log")
    before = supervisor.memory_info().rss
    flood = "import os, time\nfor _ in range(200): os.write(1, (b'x' * 99 + b'\\n') * 10000); time.sleep(0.01)"
    with path.open("ab") as output:
        subprocess.run([sys.executable, "-Sc", flood], stdout=output, check=True)
        os.write(output.fileno(), f"the end, {SECRET}\n".encode())
    logs = [path.with_name("engine.log.1"), path]
    until(lambda: path.stat().st_size <= 20 * MIB and b"the end, ***" in b"".join(log.read_bytes() for log in logs))
    assert sum(log.stat().st_size for log in logs) <= 41 * MIB
    with open(f"/proc/{supervisor.pid}/status") as facts:
        peak = next(int(line.split()[1]) * 1024 for line in facts if line.startswith("VmHWM"))
    assert peak - before < 20 * MIB
