"""The `launch` command."""

import io
import os
import sys

from launcher.errors import LaunchError


def _run(arguments: list[str]) -> int:
    if arguments[:1] == ["status"]:
        # The command that is typed and polled most answers before typer loads.
        from launcher.cli.status_view import answer_quickly

        if (code := answer_quickly(arguments[1:])) is not None:
            return code
    from launcher.cli.app import run

    return run(arguments)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # as the files are, in any locale
    try:
        try:
            code = _run(sys.argv[1:])
        except SystemExit as request:
            code = request.code if isinstance(request.code, int) else int(bool(request.code))
        sys.stdout.flush()
    except BrokenPipeError:
        code = 141
    except KeyboardInterrupt:
        code = 130
    except (LaunchError, OSError, UnicodeError) as error:
        print(f"error: {error}", file=sys.stderr)
        code = getattr(error, "code", 1)
    os._exit(code)  # tearing the interpreter down takes longer than most commands
