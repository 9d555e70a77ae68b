"""A model's weights on this machine's disk: where they are, and reading them before they are needed."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from launcher import storage, units
from launcher.engines.in_engine import hub
from launcher.engines.interface import USUAL_WEIGHTS
from launcher.errors import LaunchError, Say
from launcher.host import gpus, memory
from launcher.plan.model import Plan
from launcher.plan.pins import COMMIT

_CHUNK = 2**24
_MOST_OF_MEMORY = 0.8
_WORTH_A_WORD = 2**30


def _folder(plan: Plan, environ: Mapping[str, str]) -> Path:
    """Return the model's own folder or file, or its snapshot in the hub's cache. Raises OSError."""
    if os.path.exists(plan.model):
        return Path(plan.model)
    rank = plan.ranks[0]
    env = {**environ, **plan.inherited, **rank.env}
    home = env.get("HF_HOME") or Path(env.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = Path(rank.flags.value("download-dir") or env.get("HF_HUB_CACHE") or Path(home, "hub")).expanduser()
    repository = hub.repository_folder(cache, plan.model)
    commit = pin.commit if (pin := rank.model_pin) else rank.flags.value("revision", "main")
    if not COMMIT.fullmatch(commit):
        commit = (repository / "refs" / commit).read_text().strip()
    return repository / "snapshots" / commit


def revision(plan: Plan, environ: Mapping[str, str]) -> str | None:
    """Return the hub's commit, or for a folder a hash of its files' names, sizes and dates."""
    if pin := plan.ranks[0].model_pin:
        return pin.commit
    with suppress(OSError):
        if os.path.isdir(plan.model):
            entries = sorted((one.name, one.stat().st_size, one.stat().st_mtime_ns) for one in os.scandir(plan.model))
            return f"files:{storage.digest(entries)[:16]}"
        if not os.path.exists(plan.model):
            return _folder(plan, environ).name
    return None


def files(plan: Plan, environ: Mapping[str, str]) -> list[Path]:
    with suppress(OSError):
        if (folder := _folder(plan, environ)).is_file():
            return [folder]
        patterns = plan.kind.weight_patterns(plan.ranks[0].flags) or USUAL_WEIGHTS
        names = sorted(path.name for path in folder.iterdir() if path.is_file())
        return [folder / name for name in hub.weights_among(names, [*patterns, "*.gguf"])]
    return []


def size(plan: Plan, environ: Mapping[str, str]) -> int:
    return sum(path.stat().st_size for path in files(plan, environ))


def _fit_in_page_cache(plan: Plan, amount: int) -> bool:
    """On unified memory, the page cache takes from what the engine may have."""
    room = memory.of_process().available * _MOST_OF_MEMORY - plan.policy.min_free_ram
    return amount <= room and not (plan.ranks[0].gpus.count and any(gpu.unified for gpu in gpus.discover()))


def read_ahead(plan: Plan, secrets: dict[str, str], say: Say) -> int:
    """Read the weights into the page cache, so that the start does not wait for the disk. Returns how many bytes."""
    with suppress(OSError, LaunchError), open(os.devnull, "wb") as nowhere:  # The start will say what is wrong.
        if (amount := size(plan, os.environ)) and _fit_in_page_cache(plan, amount):
            if amount >= _WORTH_A_WORD:
                say(f"Reading {units.gib(amount)} of weights, before anything is stopped.")
            for path in files(plan, os.environ):
                with path.open("rb") as file:
                    while os.sendfile(nowhere.fileno(), file.fileno(), None, _CHUNK):
                        pass
            return amount
    return 0
