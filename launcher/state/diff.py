"""What differs between two set-ups or two runs."""

import shlex
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from launcher import storage
from launcher.engines.installation import fingerprint_path
from launcher.plan import pins
from launcher.plan.model import Plan
from launcher.storage import Json

Facts = dict[str, dict[str, Any]]  # A section maps names to values.
_MOST_CHANGES_TOLD = 12


@dataclass(frozen=True)
class Difference:
    section: str
    name: str
    a: Any
    b: Any


def plan_facts(plan: Plan, settings: Json) -> Facts:
    server = plan.ranks[0]
    arguments = {"command": shlex.join(server.command)}
    arguments |= {option.spelling: shlex.join(option.values) for option in server.flags.options}
    others = [program for program in plan.programs if program is not server]
    return {
        "settings": {key: entry["value"].strip() for key, entry in settings.items() if not key.startswith("_")},
        "arguments": {option: value or "on" for option, value in arguments.items()},
        "variables": plan.tuning | server.env | {secret.variable: "<secret>" for secret in plan.secrets},
        "processes": {p.name: f"on {p.node}" if p.is_rank and not p.role else shlex.join(p.argv) for p in others},
        "policy": asdict(plan.policy),
        "own checks": {check.name: storage.digest(asdict(check))[:8] for check in plan.checks},
        "overlay files": plan.overlay.files if plan.overlay else {},
        "image": {"id": plan.container.image_id or plan.container.image} if plan.container else {},
    }


def engine_facts(engine: Json) -> Facts:
    stored: Json = {}
    with suppress(FileNotFoundError):
        stored = storage.read_json(fingerprint_path(engine.get("fingerprint", "")))
    packages = stored.get("packages", {}) | ({"python": stored["python"]} if stored else {})
    return {"packages": packages, "engine files": stored.get("files", {})}


def machine_facts(whole: Json) -> Facts:
    machines = {"": whole} | {f"{p['name']}: ": p["machine"] for p in whole["processes"] if p.get("machine")}
    facts: Json = {}
    for prefix, found in machines.items():
        facts |= {f"{prefix}{key}": found[key] for key in ("host", "driver")}
        if prefix and (engine := found.get("engine")):
            facts[f"{prefix}engine"] = f"{engine['version']} {engine['fingerprint'][:12]}"
        facts |= {f"{prefix}GPU {gpu['index']}": f"{gpu['name']} {gpu['uuid']}" for gpu in found["gpu_details"]}
    return {"machine": facts}


def run_facts(whole: Json) -> Facts:
    measured = {"start-up seconds": whole.get("start_seconds"), "KV cache tokens": whole.get("kv_cache_tokens")}
    return {
        **plan_facts(storage.decode(Plan, whole["plan"]), whole.get("settings", {})),
        **engine_facts(whole["engine"]),
        **machine_facts(whole),
        "caller's environment": whole["plan"]["inherited"],
        "model": {"revision": whole.get("model_revision")},
        "measured": measured,
    }


def compare(a: Facts, b: Facts) -> list[Difference]:
    """Compare only the sections that both sides have, so that a name can be compared with a run."""
    return [
        Difference(section, name, a[section].get(name), b[section].get(name))
        for section in a
        if section in b
        for name in sorted({*a[section], *b[section]})
        if a[section].get(name) != b[section].get(name)
    ]


def in_words(old: Plan, old_settings: Json | None, new: Plan, new_settings: Json | None) -> list[str]:
    """Return a line for each setting and each model's weights that a change alters."""
    before, after = plan_facts(old, old_settings or {}), plan_facts(new, new_settings or {})
    differences = compare({"settings": before["settings"]}, after)
    changed = [change for change in differences if change.name != "LAUNCH_REPLICAS"]  # A run outlives their number.
    lines = []
    for change in changed[:_MOST_CHANGES_TOLD]:
        was, becomes = ("(absent)" if value is None else value[:80] for value in (change.a, change.b))
        lines.append(f"{change.name}: {was} -> {becomes}")
    if len(changed) > _MOST_CHANGES_TOLD:
        lines.append(f"and {len(changed) - _MOST_CHANGES_TOLD} more settings")
    for name, (was, becomes) in pins.changes(old, new).items():
        lines.append(f"the weights of {name}: commit {was[:12]} -> {becomes[:12]}")
    return lines
