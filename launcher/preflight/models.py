"""The models that a Plan names, and whether a machine has them."""

import re
from dataclasses import asdict, dataclass, replace
from typing import Literal

from launcher import storage, units
from launcher.engines import scripts
from launcher.engines.flags import json_object
from launcher.plan.model import Plan
from launcher.preflight.sandbox import Sandbox

HUB_SCRIPT = scripts.SHARED / "hub.py"
# Object stores, and one file of a GGUF repository: the engine gets these by other means.
_NOT_THE_HUBS = re.compile(r"\w+://.*|[^/]+/[^/]+(:\w+|/.*\.gguf)")


@dataclass(frozen=True)
class Model:
    """A model, a tokenizer or an adapter that a Plan names."""

    flag: str  # The served model has no flag.
    name: str
    revision: str = "main"
    patterns: tuple[str, ...] = ()  # These match its weights, in the engine's order of preference.
    markers: tuple[str, ...] = ("config.json", "params.json")  # A cached copy has one of these.
    weights_cache: str = ""
    kind: Literal["model", "settings", "adapter"] = "model"  # `settings` are a tokenizer or a configuration alone.
    is_pinned: bool = False  # `revision` is then a commit that an earlier start has settled on.


@dataclass(frozen=True)
class Found:
    """Where a Model is, or what keeps it away."""

    model: Model
    state: Literal["here", "absent", "refused", "unknown"]  # An absent one can be downloaded.
    why: str = ""
    path: str = ""  # For an absent model, this is the cache that it would go to.
    weights: int = 0
    needed: int = 0
    free: int = 0
    files: tuple[str, ...] = ()  # These files are still to be downloaded.
    commit: str = ""  # Only a model from the hub has a commit.
    is_mounted: bool = True  # Its cache is not on the root file system, which a container loses.

    @property
    def obstacle(self) -> str:
        """Say why it cannot be had, for certain."""
        if self.state == "absent" and self.needed > self.free:
            room = f"{self.path} has {units.gib(self.free)} free"
            return f"it needs {units.gib(self.needed)}, and {room}. Make room, or set HF_HOME"
        return self.why if self.state == "refused" else ""


def named_by(plan: Plan) -> list[Model]:
    engine, flags = plan.kind, plan.ranks[0].flags
    patterns = engine.weight_patterns(flags)
    revision, cache = flags.value("revision", "main"), flags.value("download-dir")
    models = [Model("", plan.model, revision, patterns, weights_cache=cache)]
    flag, name, draft_revision = engine.draft_model(flags)
    if "/" in name:  # Without one, it names a method or a class.
        models.append(Model(flag, name, draft_revision, patterns, weights_cache=cache))
    if name := flags.value(engine.tokenizer_flag):
        markers = ("tokenizer_config.json", "tokenizer.json", "tekken.json")
        own_revision = flags.value("tokenizer-revision", revision)
        models.append(Model(engine.tokenizer_flag, name, own_revision, markers=markers, kind="settings"))
    if name := flags.value(engine.model_config_flag):
        models.append(Model(engine.model_config_flag, name, revision, kind="settings"))
    for value in flags.values(engine.adapters_flag):
        document = json_object(value)
        path = str(document.get("path") or document.get("lora_path") or value.split("=", 1)[-1])
        adapter = Model(engine.adapters_flag, path, patterns=("adapter_model.*",), kind="adapter")
        models.append(replace(adapter, markers=("adapter_config.json",)))
    return [model for model in models if not _NOT_THE_HUBS.fullmatch(model.name) and "${" not in model.name]


def locate(sandbox: Sandbox) -> list[Found]:
    plan = sandbox.plan
    variables = plan.inherited | plan.ranks[0].env
    if variables.get(f"{plan.kind.variable_prefix}USE_MODELSCOPE", "0").lower() in ("1", "true"):
        return []
    pinned = {(pin.flag, pin.name): pin.commit for pin in plan.ranks[0].pins}
    models = [
        replace(model, revision=commit, is_pinned=True) if (commit := pinned.get((model.flag, model.name))) else model
        for model in named_by(plan)
    ]
    answers = sandbox.run(HUB_SCRIPT, {"models": list(map(asdict, models))})["found"]
    return [storage.decode(Found, answer | {"model": asdict(m)}) for m, answer in zip(models, answers, strict=True)]
