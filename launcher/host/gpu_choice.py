"""Which GPUs a request means. Pure: the machine's facts are passed in."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass

from launcher import units
from launcher.errors import Busy, ConfigError
from launcher.host.gpus import Gpu

_SAME_FREE = 2**30  # Cards within this much free memory count as equally free.


@dataclass(frozen=True)
class GpuRequest:
    """The GPUs that a program asks for."""

    count: int = 0
    named: tuple[str, ...] = ()  # These are indices or UUIDs. With none, any GPU will do.
    optional: bool = False  # Plain `auto` accepts a machine without NVIDIA GPUs.

    @classmethod
    def parse(cls, text: str, needed: int) -> "GpuRequest":
        if text.lower() in ("none", "-1"):
            return cls()
        if text == "auto":
            return cls(needed, optional=True)
        if text.startswith("auto:"):
            return cls(units.positive(text[5:]))
        named: list[str] = []
        for part in re.split(r"[,\s]+", text.strip()):
            if not re.fullmatch(r"(GPU|MIG)-[\w/-]+|\d+(-\d+)?", part):
                raise ValueError("expected auto, auto:N, none, indices such as 0,2 or 4-7, or UUIDs")
            named += map(str, units.indices(part)) if part[0].isdigit() else [part]
        if len(set(named)) < len(named):
            raise ValueError("a GPU is named twice")
        return cls(len(named), tuple(named))

    def __str__(self) -> str:
        return ",".join(self.named) or (f"auto:{self.count}" if self.count else "none")


def _matching(name: str, gpus: list[Gpu]) -> list[Gpu]:
    return [gpu for gpu in gpus if gpu.visible_as == name or (name[:1].isalpha() and gpu.uuid.startswith(name))]


def choose(
    request: GpuRequest,
    gpus: list[Gpu],
    bound: str | None,
    obstacle: Callable[[Gpu], str],
    distance: Callable[[int, int], int],
) -> list[Gpu]:
    """`bound` is the caller's CUDA_VISIBLE_DEVICES; `obstacle` says why a GPU cannot be had now."""
    if not request.count or (request.optional and not gpus):
        return []
    if not gpus:
        raise ConfigError(f"GPUs {request} were asked for, but this machine has no NVIDIA GPU. Use --gpus none.")
    allowed = gpus if bound is None else [gpu for name in bound.split(",") for gpu in _matching(name.strip(), gpus)]
    within = "" if bound is None else f" within CUDA_VISIBLE_DEVICES={bound}"
    if request.named:
        chosen = [_named(name, allowed, within) for name in request.named]
        if len(set(chosen)) < len(chosen):
            raise ConfigError(f"GPUs {request}: one GPU is named twice.")
        if reasons := list(filter(None, map(obstacle, chosen))):
            raise Busy(" ".join(reasons))
        return chosen
    # CUDA lets a process use only one MIG slice.
    usable = [gpu for gpu in allowed if not gpu.unusable and not (gpu.is_slice and request.count > 1)]
    if len(usable) < request.count:
        reasons = [f"GPU {gpu.visible_as} is {gpu.unusable}." for gpu in allowed if gpu.unusable]
        needed = "1 GPU is needed" if request.count == 1 else f"{request.count} GPUs are needed"
        if reasons:
            raise ConfigError(f"{needed}{within}, and too few are left. {' '.join(reasons)}")
        raise ConfigError(f"{needed}, but this machine has {len(usable)} usable{within}.")
    free = [gpu for gpu in usable if not obstacle(gpu)]
    if len(free) < request.count:
        raise Busy(
            f"{len(free)} of the {request.count} GPUs needed are free. " + " ".join(filter(None, map(obstacle, usable)))
        )
    return sorted(_best(free, request.count, distance), key=lambda gpu: gpu.index)


def _named(name: str, allowed: list[Gpu], within: str) -> Gpu:
    matches = _matching(name, allowed)
    if len(matches) != 1:
        known = ", ".join(gpu.visible_as for gpu in allowed) or "none"
        raise ConfigError(f"GPU {name} is not one of this machine's{within}: {known}.")
    if matches[0].unusable:
        raise ConfigError(f"GPU {name} is {matches[0].unusable}. `launch gpus` lists them.")
    return matches[0]


def _best(free: list[Gpu], count: int, distance: Callable[[int, int], int]) -> tuple[Gpu, ...]:
    """Choose the most free memory first; among cards that tie for the last places, the closest set."""
    last = sorted((gpu.free or 0 for gpu in free), reverse=True)[count - 1]
    certain = tuple(gpu for gpu in free if (gpu.free or 0) > last + _SAME_FREE)
    tied = [gpu for gpu in free if abs((gpu.free or 0) - last) <= _SAME_FREE]
    sets = (certain + more for more in itertools.combinations(tied, count - len(certain)))
    return min(sets, key=lambda gpus: sum(distance(a.index, b.index) for a, b in itertools.combinations(gpus, 2)))
