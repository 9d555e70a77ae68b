"""A model's weights on this machine's disk: how large they are, and reading them before they are needed."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from launcher import units
from launcher.errors import LaunchError
from launcher.host import gpus, memory
from launcher.plan.model import Plan
from launcher.records.provenance import model_folder

_KINDS = ("consolidated*.safetensors", "*.safetensors", "*.bin", "*.pt", "*.gguf")  # a model may come in several
_CHUNK = 2**24
_MOST_OF_MEMORY = 0.8
_WORTH_A_WORD = 2**30


def files(plan: Plan, environ: Mapping[str, str]) -> list[Path]:
    rank = plan.ranks[0]
    argv = (*rank.argv, "--revision", pin.commit) if (pin := rank.model_pin) else rank.argv
    if not (folder := model_folder(plan.model, argv, {**environ, **plan.inherited, **rank.env})):
        return []
    found = [folder] if folder.is_file() else next(filter(None, (sorted(folder.glob(kind)) for kind in _KINDS)), [])
    return [path for path in found if path.is_file()]


def size(plan: Plan, environ: Mapping[str, str]) -> int:
    return sum(path.stat().st_size for path in files(plan, environ))


def _fit_in_page_cache(plan: Plan, amount: int) -> bool:
    """On unified memory, the page cache takes from what the engine may have."""
    room = memory.of_process().available * _MOST_OF_MEMORY - plan.policy.min_free_ram
    return amount <= room and not (plan.ranks[0].gpus.count and any(gpu.unified for gpu in gpus.discover()))


def read_ahead(plan: Plan, secrets: dict[str, str], say: Callable[[str], None]) -> int:
    """Into the page cache, so that the start does not wait for the disk. Returns how many bytes."""
    with suppress(OSError, LaunchError), open(os.devnull, "wb") as nowhere:  # the start will say what is wrong
        if (amount := size(plan, os.environ)) and _fit_in_page_cache(plan, amount):
            if amount >= _WORTH_A_WORD:
                say(f"Reading {units.gib(amount)} of weights, before anything is stopped.")
            for path in files(plan, os.environ):
                with path.open("rb") as file:
                    while os.sendfile(nowhere.fileno(), file.fileno(), None, _CHUNK):
                        pass
            return amount
    return 0
