"""Holding a Plan to the commits that it was first started with.

An engine that is given a model's name asks the hub at every start, and takes what `main` has become. Given the
commit it still waits for the hub, so it gets the snapshot's folder.
"""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace

from launcher.plan.model import Pin, Plan, Program

COMMIT = re.compile(r"[0-9a-f]{40}")
_OPTION = re.compile(r"--?([A-Za-z][\w-]*)")
_ALIASES = {"sc": "speculative-config", "model-path": ""}
_FOLLOW_THE_REVISION = {"tokenizer", "tokenizer-path", "hf-config-path"}


def with_pins(plan: Plan, by_node: Mapping[str, tuple[Pin, ...]]) -> Plan:
    """An engine's own config file may name a revision that we cannot see, so such a Plan stays as it is."""
    if any(word.partition("=")[0] == "--config" for rank in plan.ranks for word in rank.argv):
        return plan
    programs = (replace(p, pins=by_node.get(p.node, p.pins)) if p.is_rank else p for p in plan.programs)
    return replace(plan, programs=tuple(programs))


def by_node(plan: Plan) -> dict[str, tuple[Pin, ...]]:
    return {rank.node: rank.pins for rank in plan.ranks}


def commits(plan: Plan) -> dict[str, str]:
    return {pin.name: pin.commit for rank in plan.ranks[:1] for pin in rank.pins}


def changes(old: Plan, new: Plan) -> dict[str, tuple[str, str]]:
    """The models that both name, and have at different commits."""
    before, after = commits(old), commits(new)
    return {name: (commit, after[name]) for name, commit in before.items() if after.get(name, commit) != commit}


def to_served(plan: Plan, revision: str | None) -> Plan:
    """A Plan that could not be pinned before its start is held to the commit that it was then seen to serve."""
    if commits(plan) or plan.container or not COMMIT.fullmatch(revision or ""):
        return plan
    return with_pins(plan, dict.fromkeys(by_node(plan), (Pin("", plan.model, str(revision)),)))


def command(plan: Plan, rank: Program) -> list[str]:
    """The rank's command, with each model's folder in place of its name."""
    at_hand = [pin for pin in rank.pins if pin.path and (plan.container or os.path.isdir(pin.path))]
    words, flag, given = list(rank.argv), "", set()
    for at, word in list(enumerate(words))[len(plan.command) + 1 :]:
        if option := _OPTION.match(word):
            given.add(flag := option[1].replace("_", "-"))
        for pin in at_hand:
            if pin.flag == _ALIASES.get(flag, flag):
                words[at] = _with_folder(words[at], pin)
    if (model := rank.model_pin) in at_hand:
        return words if "served-model-name" in given else [*words, "--served-model-name", plan.served_name]
    # The engine would look for that commit in a tokenizer's repository too. The last of a repeated flag wins.
    has_other_repositories = given & _FOLLOW_THE_REVISION - {pin.flag for pin in at_hand}
    return [*words, "--revision", model.commit] if model and not has_other_repositories else words


def _with_folder(word: str, pin: Pin) -> str:
    if word == pin.name:
        return f"{pin.name}={pin.path}" if pin.flag.startswith("lora") else pin.path
    if word.endswith(f"={pin.name}"):
        return word.removesuffix(pin.name) + pin.path
    member = rf'("(?:model|path|lora_path)"\s*:\s*)"{re.escape(pin.name)}"'
    return re.sub(member, lambda found: found[1] + json.dumps(pin.path), word)
