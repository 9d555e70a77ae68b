"""Runs in the engine's interpreter, and reports what SGLang is and which flags it takes."""

from __future__ import annotations

import argparse
from typing import Any

from launcher.engines.in_engine.inquiry import catalogue, main


def describe_flags() -> dict[str, Any]:
    from sglang.srt.environ import Envs
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    # A flag that was removed stays in the parser, only to refuse the start.
    parser._actions = [action for action in parser._actions if not getattr(action, "error_message", None)]
    return catalogue(parser, [name for name in vars(Envs) if name.isupper()], {})


if __name__ == "__main__":
    main(describe_flags)
