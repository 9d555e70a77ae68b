"""Short-lived helper commands."""

import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from launcher.errors import LaunchError

TIMED_OUT, NOT_FOUND = 124, 127
Result = subprocess.CompletedProcess[str]


def run(
    argv: Sequence[str],
    stdin: str = "",
    timeout: float = 60,
    env: Mapping[str, str] | None = None,
    cwd: str | None = None,
    on_line: Callable[[str], None] | None = None,
) -> Result:
    """A command that cannot start or does not end fails as in a shell. `on_line` gets its output as it comes."""
    try:
        if on_line:
            return _stream(argv, stdin, timeout, env, cwd, on_line)
        return subprocess.run(
            argv, input=stdin, capture_output=True, errors="replace", timeout=timeout, env=env, cwd=cwd, check=False
        )
    except subprocess.TimeoutExpired as error:
        so_far = (error.stdout or b"").decode(errors="replace")
        return subprocess.CompletedProcess(argv, TIMED_OUT, so_far, f"{argv[0]} did not end within {timeout:g} s")
    except OSError as error:
        return subprocess.CompletedProcess(argv, NOT_FOUND, "", f"{argv[0]}: {error.strerror}")


def complaint(result: Result) -> str:
    lines = (result.stderr.strip() or result.stdout.strip()).splitlines()
    return lines[-1].strip()[:500] if lines else f"exit code {result.returncode}"


def output(argv: Sequence[str], stdin: str = "", timeout: float = 60, env: Mapping[str, str] | None = None) -> str:
    result = run(argv, stdin, timeout, env)
    if result.returncode:
        raise LaunchError(f"{argv[0]} failed: {complaint(result)}")
    return result.stdout


def _stream(
    argv: Sequence[str],
    stdin: str,
    timeout: float,
    env: Mapping[str, str] | None,
    cwd: str | None,
    on_line: Callable[[str], None],
) -> Result:
    """The command is killed at the time limit, and when the caller is interrupted."""
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        process = subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, env=env, cwd=cwd, errors="replace"
        )
        assert process.stdin and process.stdout
        lines, timer = [], threading.Timer(timeout, process.kill)
        timer.daemon = True
        timer.start()
        try:
            with suppress(BrokenPipeError), process.stdin:
                process.stdin.write(stdin)
            with process.stdout:
                for line in process.stdout:
                    lines.append(line)
                    on_line(line)
            process.wait()
        finally:
            timer.cancel()
            process.kill()
            process.wait()
        errors.seek(0)
        return subprocess.CompletedProcess(argv, process.returncode, "".join(lines), errors.read())
