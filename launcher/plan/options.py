"""The launcher's own settings: LAUNCH_* and SWEEP_*."""

import os
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher import units
from launcher.config.expansion import LATE, split_words
from launcher.config.secrets import ON_EVENT
from launcher.config.settings import COMMAND_LINE, Settings
from launcher.engines.pairing import ROLES
from launcher.errors import did_you_mean
from launcher.plan.model import OFF, STANDBYS, Policy

NODE_VARIABLE = re.compile(r"LAUNCH_NODE_(\d+)_ENV_(.+)")
ROLE_KEY = re.compile(rf"ROLE_({'|'.join(ROLES).upper()})_(.+)")
_LEAST_FLOOR = 2**20


def _duration(text: str) -> float:
    if not (duration := units.seconds(text)):
        raise ValueError("expected a time above zero")
    return duration


def _bytes(text: str) -> int:
    if 0 < (amount := units.size(text)) < _LEAST_FLOOR and text.isdigit():
        raise ValueError("that is in bytes; give a unit, such as 8GiB")
    return amount


def pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise ValueError(f"not a regular expression ({error}); in single quotes, write \\( for a bracket") from None


def _patterns(text: str) -> tuple[str, ...]:
    return tuple(pattern(line.strip()) for line in text.splitlines() if line.strip())


def command(text: str) -> tuple[str, ...]:
    words = split_words(text)
    if operator := next((word for word in words if word in ("|", "||", "&&", "&", ">", ">>", "2>&1")), None):
        raise ValueError(f"no shell runs this, so {operator} would be an argument; use sh -c '…'")
    return tuple(words)


def url(text: str) -> str:
    if not re.fullmatch(r"https?://[\w.:\[\]-]+/?", text):
        raise ValueError("expected http://HOST:PORT")
    return text.rstrip("/")


def cpus(text: str) -> str:
    return text if text in ("auto", "all") else ",".join(map(str, units.indices(text)))


def _standby(text: str) -> str:
    if (kind := OFF if text.lower() in ("0", "false", "no") else text.lower()) not in STANDBYS:
        raise ValueError("expected off, imported or asleep")
    return kind


_POLICY: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("start_timeout", "health_interval", "health_timeout", "stable_after"), _duration),
    **dict.fromkeys(("stop_timeout", "drain_timeout", "probation"), units.seconds),
    **dict.fromkeys(("expect_log", "reject_log"), _patterns),
    **dict.fromkeys(("before_start", "on_event"), command),
    **dict.fromkeys(("min_free_ram", "log_max"), _bytes),
    "health_failures": units.positive,
    "max_restarts": units.count,
    "gpu_share": units.boolean,
    "gpu_allow": lambda text: tuple(text.replace(",", " ").split()),
    "warmup_prompt": units.count,
    "standby": _standby,
    "warmup": lambda text: tuple(filter(None, units.indices(text))),
}
_OTHER = (
    "USE UNSET ENGINE ENGINE_CMD GPUS CPUS OVERLAYS OVERLAY_LOCK OVERLAY_FROM IMAGE CONTAINER_CMD CONTAINER_ARGS "
    "NODES NODE_PYTHON SSH_CMD MASTER_ADDR ROUTER_URL DOOR DOOR_WAIT DOOR_QUEUE DOOR_CMD DOOR_BALANCE REPLICAS "
    "NOTIFY VERIFY ROLES ROUTER_CMD"
)
_SWEEP = (
    "ARMS CONCURRENCY INPUT_TOKENS OUTPUT_TOKENS ROUNDS METRIC MARGIN PROMPTS BENCH_CMD BENCH_ARGS CELL_TIMEOUT "
    "DEADLINE ALLOW_SAME WITHOUT OBJECTIVE REQUEST_RATE DATASET QUALITY_MARGIN DRIFT"
)
KEYS = (
    *(f"LAUNCH_{name.upper()}" for name in (*_POLICY, *_OTHER.split())),
    *(f"SWEEP_{name}" for name in _SWEEP.split()),
)
_OF_THE_CALLER = tuple(f"LAUNCH_{name}" for name in ("ROOT", "SITE", "STATE", "LEASES", "AUTO_PORTS", "DEMO", "HOSTS"))


def has_secret_webhook(settings: Settings) -> bool:
    """Return whether LAUNCH_ON_EVENT is only URLs. They then go to the supervisor as a secret."""
    entry = settings.current.get(ON_EVENT)
    if not (entry and entry.value.strip() and settings.is_hidden(entry)):
        return False
    return all(word.startswith(("http://", "https://")) for word in entry.value.split())


def read_policy(settings: Settings) -> Policy:
    policy = Policy(**{
        name: settings.parse(f"LAUNCH_{name.upper()}", parser, getattr(Policy, name), as_words=parser is command)
        for name, parser in _POLICY.items()
    })  # fmt: skip
    return replace(policy, on_event=()) if has_secret_webhook(settings) else policy


def check_names(settings: Settings) -> None:
    for key, entry in settings.current.items():
        if key in _OF_THE_CALLER:
            settings.findings.error(entry.where, f"{key} is read from the caller's environment, not from a file.")
        elif key in LATE:
            settings.findings.error(entry.where, f"{key} is filled in at the start, and cannot be set.")
        elif key.startswith(("LAUNCH_", "SWEEP_")):
            if key not in KEYS and not key.startswith("SWEEP_VARY_") and not NODE_VARIABLE.fullmatch(key):
                settings.findings.error(entry.where, f"{key} is not a launcher setting.{did_you_mean(key, KEYS)}")
            elif key.startswith("SWEEP_") and not settings.get("SWEEP_ARMS"):
                settings.findings.error(entry.where, f"{key} does nothing outside a sweep file with SWEEP_ARMS.")


def locate(settings: Settings, key: str, path: str) -> Path:
    """Find the path from the root, or from beside the file that names it; for --set, first from the current folder."""
    entry = settings.current.get(key)
    typed = entry is None or entry.file == COMMAND_LINE
    folders = [Path.cwd(), settings.root] if typed or not entry else [settings.root, Path(entry.file).parent]
    candidates = [Path(os.path.abspath(folder / os.path.expanduser(path))) for folder in folders]
    return next(filter(os.path.exists, candidates), candidates[0])


def locate_command(
    settings: Settings, key: str, env: dict[str, str], is_local: bool, default: str = ""
) -> tuple[str, ...]:
    whole = settings.get(key)
    is_one_path = "/" in whole and os.path.isfile(locate(settings, key, whole))
    first, *rest = (whole,) if is_one_path else settings.parse(key, command, (), as_words=True) or (default,)
    if is_local and "${" not in first:
        search = os.pathsep.join(
            (env.get("PATH") or os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable))
        )
        found = str(locate(settings, key, first)) if "/" in first else shutil.which(first, path=search)
        first = os.path.abspath(found) if found else first
    return (first, *rest)
