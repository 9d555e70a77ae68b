"""vLLM's own parsers. Run as a script, this reports what vLLM is and which flags it takes."""

from __future__ import annotations

import argparse
from contextlib import suppress
from typing import Any

from launcher.engines.in_engine.inquiry import catalogue, main


def do_without_gpu() -> None:
    """Call before importing the rest of vLLM. Older ones ignore VLLM_TARGET_DEVICE, and fail where they see no GPU."""
    with suppress(ImportError, AttributeError):  # These are internals, which a fork or a later version may lack.
        from vllm import platforms

        if platforms.resolve_current_platform_cls_qualname().endswith("UnspecifiedPlatform"):
            platforms.builtin_platform_plugins["cpu"] = lambda: "vllm.platforms.cpu.CpuPlatform"
            platforms._current_platform = None  # This makes vLLM detect its platform again.


def flexible_parser() -> argparse.ArgumentParser:
    """Return an empty parser of vLLM's own kind, which moved after 0.11.0."""
    try:
        from vllm.utils.argparse_utils import FlexibleArgumentParser
    except ModuleNotFoundError:
        from vllm.utils import FlexibleArgumentParser
    parser: argparse.ArgumentParser = FlexibleArgumentParser()
    return parser


def serve_parsers() -> tuple[argparse.ArgumentParser, argparse.ArgumentParser]:
    """Return the parser of `vllm`, which takes ["serve", MODEL, …], and that of `vllm serve`, with the flags."""
    do_without_gpu()
    from vllm.entrypoints.cli.serve import ServeSubcommand

    whole = flexible_parser()
    return whole, ServeSubcommand().subparser_init(whole.add_subparsers(dest="subparser"))


def describe_flags() -> dict[str, Any]:
    _, parser = serve_parsers()
    import vllm.config
    import vllm.envs

    # From 0.35 the flag has no default of its own.
    usual = getattr(getattr(vllm.config, "CacheConfig", None), "DEFAULT_GPU_MEMORY_UTILIZATION", None)
    fraction = parser.get_default("gpu_memory_utilization") or usual
    return catalogue(parser, list(vllm.envs.environment_variables), vars(vllm.config), fraction)


if __name__ == "__main__":
    main(describe_flags)
