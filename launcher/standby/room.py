"""Whether a machine has the memory for a standby."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from launcher import units
from launcher.engines.installation import Installation
from launcher.errors import ConfigError, LaunchError
from launcher.host import gpu_choice, gpus
from launcher.host.gpus import Gpu
from launcher.plan import standbys, weights
from launcher.plan.machine import host_memory
from launcher.plan.model import ASLEEP, ENGINE, IMPORTED, Plan
from launcher.plan.placement import Placement

_INTERPRETER = 2**30  # An interpreter that has imported PyTorch and the engine takes this much.
_LEFT_ON_GPU = 2 * 2**30  # This holds a sleeper, and the CUDA context of the engine that starts beside it.
_PINNED = 1.3  # A byte of weights takes this much host memory, since the allocator rounds up.


def for_interpreters(plan: Plan) -> int:
    workers = plan.world_size // len(plan.ranks)
    return _INTERPRETER * (2 + (workers if workers > 1 else 0))


def for_sleeper(plan: Plan, environ: Mapping[str, str]) -> int:
    return int(weights.size(plan, environ) * _PINNED) + for_interpreters(plan)


def host_shortage(plan: Plan, needed: int, of_all: bool = False) -> str:
    """Say how much memory is lacking: of what is available now, or `of_all` that the machine has."""
    memory = host_memory(plan)
    room = (memory.limit - for_interpreters(plan) if of_all else memory.available) - plan.policy.min_free_ram
    if needed <= room:
        return ""
    return f"it needs {units.gib(needed)} of host memory, and {units.gib(max(0, room))} can be spared"


def fits_beside(plan: Plan, cards: Sequence[Gpu]) -> bool:
    """Return whether another engine could start on these now."""
    return all((gpu.free or 0) >= (gpu.total or 0) * plan.memory_fraction + _LEFT_ON_GPU / 2 for gpu in cards)


def against_sleeper(plan: Plan, cards: Sequence[Gpu], environ: Mapping[str, str]) -> str:
    """Say why this machine can never hold one."""
    if not cards:
        return f"{plan.kind.title} sleeps only on a GPU"
    for gpu in cards:
        if gpu.unified or not gpu.total:
            return (
                f"GPU {gpu.visible_as} has no memory of its own, so sleep frees nothing, and waking can freeze the host"
            )
        if plan.memory_fraction > (most := int(100 * (1 - _LEFT_ON_GPU / gpu.total)) / 100):
            left = f"a sleeper keeps about {units.gib(_LEFT_ON_GPU)} of GPU {gpu.visible_as}"
            return f"{left}, so GPU_MEMORY_UTILIZATION may be at most {most:g}"
    return host_shortage(plan, for_sleeper(plan, environ), of_all=True)


def survey(plan: Plan, installation: Installation, environ: Mapping[str, str]) -> str:
    """Say, for `doctor`: which kind this Plan could have here."""
    if plan.has_roles:
        return "none for a pair"
    request, cards = plan.ranks[0].gpus, []
    with suppress(LaunchError):  # `doctor` has said what is wrong with them.
        cards = (
            gpu_choice.choose(request, gpus.discover(), None, lambda gpu: "", gpus.distance) if request.count else []
        )
    imported = standbys.against_imported(plan) or host_shortage(plan, for_interpreters(plan), of_all=True)
    asleep = standbys.against_asleep(plan, installation) or against_sleeper(plan, cards, environ)
    kinds = {IMPORTED: (imported, for_interpreters(plan)), ASLEEP: (asleep, for_sleeper(plan, environ))}
    return "; ".join(
        f"{kind}: no, since {why}" if why else f"{kind}: fits, in about {units.gib(needed)} of host memory"
        for kind, (why, needed) in kinds.items()
    )


def require(plan: Plan, placement: Placement, environ: Mapping[str, str]) -> None:
    if plan.policy.standby == ASLEEP and (why := against_sleeper(plan, placement.gpus[ENGINE], environ)):
        raise ConfigError(f"LAUNCH_STANDBY=asleep cannot work here: {why}. LAUNCH_STANDBY=imported holds no GPU.")
