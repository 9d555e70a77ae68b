"""Runs in the engine's interpreter, not ours: what the scripts that we send there share.

They import it by this name, and `installation.script_text` sends it along. It uses the standard library alone.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from contextlib import suppress
from typing import Any

REPLY = "launch-inquiry "


def read_request() -> dict[str, Any]:
    """The first line of standard input. Its variables are set, and imports then find what the engine's would."""
    request: dict[str, Any] = json.loads(sys.stdin.readline())
    os.environ.update(request.get("environ", {}))
    sys.path[:] = [*request.get("script_dirs", ()), *filter(None, sys.path)]  # without the working folder
    return request


def reply(answer: dict[str, Any]) -> None:
    """The last one counts, so an early one survives a crash in the engine's code."""
    print(f"\n{REPLY}{json.dumps(answer)}", flush=True)


def do_without_gpu() -> None:
    """Call before importing the rest of vLLM. Older ones ignore VLLM_TARGET_DEVICE, and fail where they see no GPU."""
    with suppress(ImportError, AttributeError):  # these are internals, which a fork or a later version may lack
        from vllm import platforms

        if platforms.resolve_current_platform_cls_qualname().endswith("UnspecifiedPlatform"):
            platforms.builtin_platform_plugins["cpu"] = lambda: "vllm.platforms.cpu.CpuPlatform"
            platforms._current_platform = None  # so that it looks again


def flexible_parser() -> argparse.ArgumentParser:
    """An empty parser of vLLM's own kind, which moved after 0.11.0."""
    try:
        from vllm.utils.argparse_utils import FlexibleArgumentParser
    except ModuleNotFoundError:
        from vllm.utils import FlexibleArgumentParser
    parser: argparse.ArgumentParser = FlexibleArgumentParser()
    return parser


def serve_parsers() -> tuple[argparse.ArgumentParser, argparse.ArgumentParser]:
    """That of `vllm`, which takes ["serve", MODEL, …], and that of `vllm serve`, which has the flags."""
    do_without_gpu()
    from vllm.entrypoints.cli.serve import ServeSubcommand

    whole = flexible_parser()
    return whole, ServeSubcommand().subparser_init(whole.add_subparsers(dest="subparser"))
