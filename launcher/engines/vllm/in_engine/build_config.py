"""Has vLLM build its whole configuration on the CPU platform, and traces each refusal to an option.

An option is {"name": its flag, "words": its part of the command line}.
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import io
import os
import re
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from launcher.engines.in_engine.prelude import read_request, reply
from launcher.engines.vllm.in_engine.parser import serve_parsers

Options = list[dict[str, Any]]
_MOST_REFUSALS, _TRACING_SECONDS = 6, 30
# The code that judges options against each other and the model. Elsewhere the CPU platform may be the cause.
_ON_ANY_DEVICE = re.compile(
    r"entrypoints/|renderers/|transformers_utils/|utils/|engine/arg_utils"
    r"|model_executor/(models/registry|model_loader/weight_utils)"
    r"|config/(model|scheduler|cache|parallel|lora|speculative|load|__init__)\.py"
)
_OF_THE_DEVICE = re.compile(r"platform|triton|\b(cpu|cuda|gpus?|rocm|device|inspected)\b", re.IGNORECASE)
_DEFAULTS_OF_THE_DEVICE = ("max-num-batched-tokens", "max-num-seqs", "block-size", "dtype")
_OF_CIRCUMSTANCE = re.compile("Import|ModuleNotFound|Memory|Connect|Timeout|HTTP|Offline|LocalEntry")
_REFUSING = re.compile("ValueError|AssertionError|FileNotFoundError|ValidationError|SystemExit")
_KV_BYTES = {"float16": 2, "bfloat16": 2, "fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1}


def stand_back() -> None:
    """Leave a serving engine its GPU, its Ray and its files, and be the first to go if memory runs out."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    for variable in ("VLLM_LOGGING_CONFIG_PATH", "PROMETHEUS_MULTIPROC_DIR"):
        os.environ.pop(variable, None)
    sys.modules["ray"] = None  # type: ignore[assignment]
    from vllm import platforms

    platforms.builtin_platform_plugins = {"cpu": lambda: "vllm.platforms.cpu.CpuPlatform"}
    platforms._current_platform = None


def waive_cpu_limits() -> None:
    """Waive them for a set-up that is meant for GPUs.

    From 0.35 these limits refuse any configuration in a CUDA build.
    """
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.check_and_update_config = classmethod(lambda cls, config: None)


def parse(parser: argparse.ArgumentParser, model: str, options: Options) -> argparse.Namespace:
    with contextlib.redirect_stderr(io.StringIO()) as complaint:
        try:
            args = parser.parse_args(["serve", model, *(word for option in options for word in option["words"])])
        except SystemExit:
            raise SystemExit(complaint.getvalue().rpartition(": error: ")[2]) from None
    args.model = model
    for name, value in list(vars(args).items()):
        if name in ("distributed_executor_backend", "data_parallel_backend") and value == "ray":
            setattr(args, name, "mp")
        if name in ("log_config_file", "logging_config"):
            setattr(args, name, None)
    return args


def validate(args: argparse.Namespace) -> argparse.Namespace:
    from vllm.entrypoints.cli.serve import ServeSubcommand

    try:
        ServeSubcommand().validate(args)
    except TypeError as error:  # This is vLLM's way to say that one flag needs another.
        raise ValueError(str(error)).with_traceback(error.__traceback__) from None
    return args


def unknown_parsers(args: argparse.Namespace) -> dict[str, list[str]]:
    """Return, for each flag that names one, the parsers that there are."""
    from vllm.reasoning import ReasoningParserManager as Reasoning

    try:
        from vllm.tool_parsers import ToolParserManager as Tools
    except ModuleNotFoundError:
        from vllm.entrypoints.openai.tool_parsers import ToolParserManager as Tools
    if args.tool_parser_plugin:
        Tools.import_tool_parser(args.tool_parser_plugin)
    if getattr(args, "reasoning_parser_plugin", ""):
        Reasoning.import_reasoning_parser(args.reasoning_parser_plugin)
    registries = {"reasoning-parser": (args.reasoning_parser, Reasoning, "reasoning_parsers")}
    if args.enable_auto_tool_choice and not getattr(args, "headless", False):
        registries["tool-call-parser"] = (args.tool_call_parser, Tools, "tool_parsers")
    unknown = {}
    for flag, (name, registry, older) in registries.items():
        known = registry.list_registered() if hasattr(registry, "list_registered") else getattr(registry, older)
        if name and name not in known:
            unknown[flag] = sorted(known)
    return unknown


def build(args: argparse.Namespace) -> Any:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    headless = {"headless": True} if getattr(args, "headless", False) else {}
    return AsyncEngineArgs.from_cli_args(args).create_engine_config(UsageContext.OPENAI_API_SERVER, **headless)


def sizes(config: Any) -> dict[str, int]:
    model, parallel, kv_type = config.model_config, config.parallel_config, config.cache_config.cache_dtype
    numbers = model.get_num_kv_heads(parallel) * model.get_head_size() * (1 if model.use_mla else 2)
    width = model.dtype.itemsize if kv_type == "auto" else _KV_BYTES.get(kv_type, 0)
    return {
        "context": model.max_model_len,
        "token_bytes": numbers * model.get_num_layers_by_block_type(parallel) * width,
    }


def unwrapped(error: BaseException) -> tuple[BaseException, str]:
    """Return the error inside pydantic's, whose own text would quote every argument."""
    if type(error).__module__.startswith("pydantic") and hasattr(error, "errors"):
        first = error.errors()[0]
        if isinstance(inner := first.get("ctx", {}).get("error"), BaseException):
            return unwrapped(inner)
        return error, f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    return error, " ".join(str(error).split()) or type(error).__name__


def mentions(text: str, flag: str) -> int:
    """Return how far into the text, in any spelling; -1 if nowhere."""
    words = re.sub("^(en|dis)able-", "", flag).split("-")
    found = re.search(rf"(?<![a-z]){'[-_ ]'.join(map(re.escape, words))}\b", text, re.IGNORECASE)
    return found.start() if found else -1


def conditions(frame: traceback.FrameSummary) -> str:
    """Return the tests of the `if`s and the `assert` around a line."""
    nodes = ast.walk(ast.parse(Path(frame.filename).read_bytes()))
    tested = (node for node in nodes if isinstance(node, (ast.If, ast.Assert)))
    return " ".join(ast.unparse(n.test) for n in tested if n.lineno <= (frame.lineno or 0) <= (n.end_lineno or 0))


def certainty(error: BaseException, text: str, options: Options) -> str:
    """Return whether it would come on `any` device, perhaps only on the `cpu`, or is no refusal at all: `none`."""
    kinds, cause = "", error
    while cause:
        kinds += " ".join(kind.__name__ for kind in type(cause).__mro__)
        cause = cause.__cause__  # type: ignore[assignment]
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/vllm/" in frame.filename]
    if _OF_CIRCUMSTANCE.search(kinds) or not (_REFUSING.search(kinds) or isinstance(error, NotImplementedError)):
        return "none"
    claim = re.split(r"\. ", text)[0]
    claim = re.sub(r"\S*/\S*", "", claim)  # A path may hold any word.
    if isinstance(error, SystemExit) or type(error).__module__.startswith("pydantic"):
        return "any"
    given = [option["name"] for option in options]
    is_portable = (
        frames
        and not isinstance(error, NotImplementedError)
        and _ON_ANY_DEVICE.match(frames[-1].filename.rpartition("/vllm/")[2])
        and not any("/vllm/platforms/" in frame.filename for frame in frames)
        and not _OF_THE_DEVICE.search(f"{claim} {conditions(frames[-1])}")
        and not any(mentions(claim, flag) >= 0 and flag not in given for flag in _DEFAULTS_OF_THE_DEVICE)
    )
    return "any" if is_portable else "cpu"


def culprit(step: Callable[[Options], Any], options: Options, text: str) -> str:
    """Return a flag that the text names and depends on, else the one whose removal helps most, else none."""

    def outcome(without: list[str]) -> str:
        try:
            step([option for option in options if option["name"] not in without])
        except (Exception, SystemExit) as error:
            return unwrapped(error)[1]
        return ""

    flags, deadline = [str(option["name"]) for option in options], time.monotonic() + _TRACING_SECONDS
    named = sorted((flag for flag in flags if mentions(text, flag) >= 0), key=lambda flag: mentions(text, flag))
    if found := next((flag for flag in named if outcome([flag]) != text), ""):
        return found
    if outcome(flags) == text:
        return ""
    changes_it = ""
    for flag in flags:
        if time.monotonic() > deadline:
            break
        if not (rest := outcome([flag])):
            return flag
        if rest != text and flag != "trust-remote-code":  # Without that flag, the check only fails sooner.
            changes_it = changes_it or flag
    return changes_it


def persist(step: Callable[[Options], Any], options: Options, refusals: list[dict[str, Any]]) -> Any:
    """Return the step's result, once each option that it refuses has been noted and removed; else None."""
    for _ in range(_MOST_REFUSALS):
        try:
            return step(options)
        except (Exception, SystemExit) as caught:
            error, text = unwrapped(caught)
        flag = culprit(step, options, text)
        refusals.append({"flag": flag, "text": text, "holds_on": certainty(error, text, options)})
        if not flag:
            break
        options[:] = [option for option in options if option["name"] != flag]
    return None


def main() -> None:
    request = read_request()
    stand_back()
    parser, model, options = serve_parsers()[0], request["model"], request["options"]
    if not request["runs_on_cpu"]:
        waive_cpu_limits()
    answer: dict[str, Any] = {"of_options": [], "of_config": [], "parsers": {}, "sizes": {}}
    if args := persist(lambda some: validate(parse(parser, model, some)), options, answer["of_options"]):
        from vllm.plugins import load_general_plugins

        load_general_plugins()
        with contextlib.suppress(ImportError, AttributeError):  # A fork may keep its registries elsewhere.
            answer["parsers"] = unknown_parsers(args)
        options = [option for option in options if option["name"] not in answer["parsers"]]
        if config := persist(lambda some: build(parse(parser, model, some)), options, answer["of_config"]):
            with contextlib.suppress(Exception):  # Only an estimate needs them.
                answer["sizes"] = sizes(config)
    reply(answer)
    os._exit(0)  # The engine's imports leave threads behind.


if __name__ == "__main__":
    main()
