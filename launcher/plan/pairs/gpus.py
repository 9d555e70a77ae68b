"""The GPUs of a pair's engines."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from launcher.config.settings import Settings
from launcher.engines.catalogue import key_of
from launcher.host.gpu_choice import GpuRequest
from launcher.plan.model import Program
from launcher.plan.pairs.roles import RolePlan


def divided(settings: Settings, parts: list[RolePlan]) -> list[GpuRequest]:
    """The engines that one key applies to take its GPUs in order, on each machine."""
    chosen, takers = [part.engine.gpus for part in parts], defaultdict(list)
    for at, part in enumerate(parts):
        if part.given.gpus:
            takers[part.given.gpus, part.engine.node].append(at)
    for (entry, _), places in takers.items():
        needs = [chosen[at].count for at in places]
        parse = partial(GpuRequest.parse, needed=1)
        named = settings.with_current({entry.key: entry}).parse(entry.key, parse, GpuRequest()).named
        is_shared = parts[0].plan.policy.gpu_share and set(needs) == {len(named)}
        if len(named) != sum(needs) and not is_shared:
            users = ", ".join(f"{parts[at].given.name} {need}" for at, need in zip(places, needs, strict=True))
            message = f"{len(named)} GPUs are named, but the engines need {sum(needs)} ({users})."
            settings.findings.error(entry.where, message)
            continue
        for number, at in enumerate(places):
            first = 0 if is_shared else sum(needs[:number])
            chosen[at] = GpuRequest(needs[number], named[first : first + needs[number]])
    return chosen


def in_turn_where_shared(settings: Settings, parts: list[RolePlan], engines: list[Program]) -> Iterator[Program]:
    """Two engines that load at once on one GPU each count the other's memory as their own."""
    for at, engine in enumerate(engines):
        sharing = [
            before
            for before, other in enumerate(engines[:at])
            if other.node == engine.node and set(other.gpus.named) & set(engine.gpus.named)
        ]
        if sharing and (taken := sum(parts[one].plan.memory_fraction for one in (*sharing, at))) > 1 + 1e-9:
            key, entry = key_of(parts[at].plan.kind.fraction_flag), parts[at].given.gpus
            message = f"{engine.name} shares a GPU with {engines[sharing[0]].name}, and they would take {taken:g} of it"
            settings.findings.error(entry.where if entry else "", f"{message}. Lower {key}.")
        yield replace(engine, after=(*engine.after, *(engines[before].name for before in sharing)))
