"""A command whose replies are read as they come, so that a long one can show its progress."""

import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from launcher.errors import LaunchError
from launcher.host import commands


def stream(
    argv: Sequence[str], stdin: str, on_line: Callable[[str], None], timeout: float,
    env: Mapping[str, str] | None = None, cwd: str | None = None,
) -> tuple[int, str]:  # fmt: skip
    """Its exit code, and its last complaint. It is killed at the time limit, or when the caller is interrupted."""
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        try:
            process = subprocess.Popen(
                argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, env=env, cwd=cwd, errors="replace"
            )
        except OSError as error:
            raise LaunchError(f"{argv[0]}: {error.strerror}") from None
        assert process.stdin and process.stdout
        timer = threading.Timer(timeout, process.kill)
        timer.start()
        try:
            with suppress(BrokenPipeError), process.stdin:
                process.stdin.write(stdin)
            with process.stdout:
                for line in process.stdout:
                    on_line(line)
            code = process.wait()
        finally:
            timer.cancel()
            process.kill()
            process.wait()
        if code < 0:
            return code, f"it was killed by signal {-code}, or did not end within {timeout:g} s"
        errors.seek(0)
        return code, commands.complaint(subprocess.CompletedProcess(argv, code, "", errors.read()))
