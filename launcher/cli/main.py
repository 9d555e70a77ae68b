"""The `launch` command."""

import gc
import io
import os
import sys

from launcher.cli.commands import COMMANDS
from launcher.errors import ConfigError, LaunchError, UnknownConfig, did_you_mean

_OBJECTS_BETWEEN_COLLECTIONS = 200_000  # Imports make no garbage, and looking for it slows them.


def _run(arguments: list[str]) -> int:
    if arguments[:1] == ["status"]:
        # The command that is typed and polled most answers before typer loads.
        from launcher.cli.status import answer_quickly

        if (code := answer_quickly(arguments[1:])) is not None:
            return code
    try:
        from launcher.cli.app import run

        return run(arguments)
    except ConfigError as error:
        is_guess = not set(arguments) & set(COMMANDS) and isinstance(error, UnknownConfig)
        hint = did_you_mean(arguments[0], COMMANDS).replace("mean", "mean the command") if is_guess else ""
        raise ConfigError(f"{error}{hint}") from None


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Output is encoded as the files are, in any locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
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
    os._exit(code)  # Tearing the interpreter down takes longer than most commands.
