"""Holding a Plan to the commits that it was first started with.

An engine that is given a model's name asks the hub at every start, and takes what `main` has become. Given the
commit it still waits for the hub, so it gets the snapshot's folder.
"""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from launcher.engines.flags import Option
from launcher.plan.model import Pin, Plan, Program

COMMIT = re.compile(r"[0-9a-f]{40}")


def with_pins(plan: Plan, by_node: Mapping[str, tuple[Pin, ...]]) -> Plan:
    """An engine's own config file may name a revision that we cannot see, so such a Plan stays as it is."""
    if any(rank.flags.has("config") for rank in plan.ranks):
        return plan
    programs = (replace(p, pins=by_node.get(p.node, p.pins)) if p.is_rank else p for p in plan.programs)
    return replace(plan, programs=tuple(programs))


def by_node(plan: Plan) -> dict[str, tuple[Pin, ...]]:
    return {rank.node: rank.pins for rank in plan.ranks}


def commits(plan: Plan) -> dict[str, str]:
    return {pin.name: pin.commit for rank in plan.ranks[:1] for pin in rank.pins}


def changes(old: Plan, new: Plan) -> dict[str, tuple[str, str]]:
    """Return the models that both name, and have at different commits."""
    before, after = commits(old), commits(new)
    return {name: (commit, after[name]) for name, commit in before.items() if after.get(name, commit) != commit}


def to_served(plan: Plan, revision: str | None) -> Plan:
    """A Plan that could not be pinned before its start is held to the commit that it was then seen to serve."""
    if commits(plan) or plan.container or not COMMIT.fullmatch(revision or ""):
        return plan
    return with_pins(plan, dict.fromkeys(by_node(plan), (Pin("", plan.model, str(revision)),)))


def applied(plan: Plan, rank: Program) -> Program:
    """Give a rank each model's folder in place of its name."""
    engine, flags, command = plan.kind, rank.flags, rank.command
    at_hand = [pin for pin in rank.pins if pin.path and (plan.container or os.path.isdir(pin.path))]
    for pin in at_hand:
        if name := pin.flag or engine.model_flag:
            flags = flags.mapped(partial(_with_folder, pin, name == engine.adapters_flag), name)
        else:
            command = (*command[:-1], pin.path)
    if (model := rank.model_pin) in at_hand:
        if not flags.has("served-model-name"):
            flags = flags.plus(Option.of("served-model-name", plan.served_name))
    elif model:
        # The engine would look for that commit in a tokenizer's repository too. The last of a repeated flag wins.
        others = {engine.tokenizer_flag, engine.model_config_flag} - {pin.flag for pin in at_hand}
        if not any(map(flags.has, others)):
            flags = flags.plus(Option.of("revision", model.commit))
    return replace(rank, argv=(*command, *flags.words), flags=flags)


def _with_folder(pin: Pin, is_adapter: bool, word: str) -> str:
    if word == pin.name:
        return f"{pin.name}={pin.path}" if is_adapter else pin.path
    if word.endswith(f"={pin.name}"):
        return word.removesuffix(pin.name) + pin.path
    member = rf'("(?:model|path|lora_path)"\s*:\s*)"{re.escape(pin.name)}"'
    return re.sub(member, lambda found: found[1] + json.dumps(pin.path), word)
