"""Short-lived helper commands."""

import subprocess
from collections.abc import Mapping, Sequence

from launcher.errors import LaunchError

TIMED_OUT = 124


def run(
    argv: Sequence[str],
    stdin: str = "",
    timeout: float = 60,
    env: Mapping[str, str] | None = None,
    cwd: str | None = None,
) -> subprocess.CompletedProcess[str]:
    """A command that cannot start or does not end fails as in a shell, with 127 or 124."""
    try:
        return subprocess.run(
            argv, input=stdin, capture_output=True, errors="replace", timeout=timeout, env=env, cwd=cwd, check=False
        )
    except subprocess.TimeoutExpired as error:
        so_far = (error.stdout or b"").decode(errors="replace")
        return subprocess.CompletedProcess(argv, TIMED_OUT, so_far, f"{argv[0]} did not end within {timeout:g} s")
    except OSError as error:
        return subprocess.CompletedProcess(argv, 127, "", f"{argv[0]}: {error.strerror}")


def complaint(result: subprocess.CompletedProcess[str]) -> str:
    lines = (result.stderr.strip() or result.stdout.strip()).splitlines()
    return lines[-1].strip()[:500] if lines else f"exit code {result.returncode}"


def output(argv: Sequence[str], stdin: str = "", timeout: float = 60, env: Mapping[str, str] | None = None) -> str:
    result = run(argv, stdin, timeout, env)
    if result.returncode:
        raise LaunchError(f"{argv[0]} failed: {complaint(result)}")
    return result.stdout
