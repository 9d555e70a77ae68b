"""The models that a command line names, and whether a machine has them."""

import re
from dataclasses import asdict, dataclass, replace
from typing import Literal

from launcher import storage, units
from launcher.preflight.command_line import CommandLine, json_object
from launcher.preflight.interpreter import Interpreter

_USUAL = ("*.safetensors", "*.bin", "*.pt")
_WEIGHTS = {
    "auto": ("consolidated*.safetensors", *_USUAL),
    "mistral": ("consolidated*.safetensors",),
    "pt": ("*.pt",),
    "npcache": ("*.bin",),
    **dict.fromkeys(("hf", "bitsandbytes"), _USUAL),
    **dict.fromkeys(("safetensors", "fastsafetensors", "instanttensor", "runai_streamer"), ("*.safetensors",)),
}
# Object stores, and one file of a GGUF repository: the engine gets these by other means.
_NOT_THE_HUBS = re.compile(r"\w+://.*|[^/]+/[^/]+(:\w+|/.*\.gguf)")


@dataclass(frozen=True)
class Model:
    flag: str  # empty for the one that is served
    name: str
    revision: str = "main"
    patterns: tuple[str, ...] = ()  # of its weights, in the engine's order of preference
    markers: tuple[str, ...] = ("config.json", "params.json")  # a cached copy has one of these
    weights_cache: str = ""
    kind: Literal["model", "settings", "adapter"] = "model"  # `settings` are a tokenizer or a configuration alone
    is_pinned: bool = False  # `revision` is a commit that an earlier start has settled on


@dataclass(frozen=True)
class Found:
    model: Model
    state: Literal["here", "absent", "refused", "unknown"]  # an absent one can be downloaded
    why: str = ""
    path: str = ""  # of an absent one: the cache that it would go to
    weights: int = 0
    needed: int = 0
    free: int = 0
    files: tuple[str, ...] = ()  # those that are still to be downloaded
    commit: str = ""  # of a model from the hub
    is_mounted: bool = True  # its cache is not on the root file system, which a container loses

    @property
    def obstacle(self) -> str:
        """Why it cannot be had, for certain."""
        if self.state == "absent" and self.needed > self.free:
            room = f"{self.path} has {units.gib(self.free)} free"
            return f"it needs {units.gib(self.needed)}, and {room}. Make room, or set HF_HOME"
        return self.why if self.state == "refused" else ""


def named_by(line: CommandLine, engine: str) -> list[Model]:
    patterns = _WEIGHTS.get(line.value("load-format", "auto"), ())
    patterns = patterns if engine == "vllm" or not patterns else _USUAL
    revision, cache = line.value("revision", "main"), line.value("download-dir")
    models = [Model("", line.model, revision, patterns, weights_cache=cache)]
    speculation = line.document("speculative-config")
    drafts = {"speculative-config": str(speculation.get("model") or "")}
    drafts["speculative-draft-model-path"] = line.value("speculative-draft-model-path")
    for flag, name in drafts.items():
        if "/" in name:  # else it is a method or a class
            models.append(Model(flag, name, speculation.get("revision") or "main", patterns, weights_cache=cache))
    for flag in filter(line.value, ("tokenizer", "tokenizer-path")):
        markers = ("tokenizer_config.json", "tokenizer.json", "tekken.json")
        own_revision = line.value("tokenizer-revision", revision)
        models.append(Model(flag, line.value(flag), own_revision, markers=markers, kind="settings"))
    if line.value("hf-config-path"):
        models.append(Model("hf-config-path", line.value("hf-config-path"), revision, kind="settings"))
    for flag in ("lora-modules", "lora-paths"):
        for value in line.values(flag):
            document = json_object(value)
            path = str(document.get("path") or document.get("lora_path") or value.split("=", 1)[-1])
            models.append(Model(flag, path, "main", ("adapter_model.*",), ("adapter_config.json",), kind="adapter"))
    return [model for model in models if not _NOT_THE_HUBS.fullmatch(model.name) and "${" not in model.name]


def locate(interpreter: Interpreter, line: CommandLine) -> list[Found]:
    plan = interpreter.plan
    variables = plan.inherited | plan.ranks[0].env
    if variables.get(f"{plan.kind.variable_prefix}USE_MODELSCOPE", "0").lower() in ("1", "true"):
        return []
    pinned = {(pin.flag, pin.name): pin.commit for pin in plan.ranks[0].pins}
    models = [
        replace(model, revision=commit, is_pinned=True) if (commit := pinned.get((model.flag, model.name))) else model
        for model in named_by(line, plan.engine)
    ]
    answers = interpreter.run("hub", {"models": list(map(asdict, models))})["found"]
    return [storage.decode(Found, answer | {"model": asdict(m)}) for m, answer in zip(models, answers, strict=True)]
