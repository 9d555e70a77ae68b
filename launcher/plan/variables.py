"""The keys that become environment variables, the secrets among them, and what the caller contributes."""

import re
from collections.abc import Iterable

from launcher.config import secrets
from launcher.config.settings import Assignment, Settings
from launcher.engines.interface import Engine
from launcher.plan import options
from launcher.plan.model import CALLER, SUPERVISOR, TUNING, Secret

_NOT_VARIABLES = ("_", "LAUNCH_", "SERVICE_", "SWEEP_")
_CONTRIBUTING = re.compile(
    r"(CUDA|NVIDIA|HF|TRITON|FLASHINFER|TRANSFORMERS|LD|SSL)_\w+|PATH|PYTHONPATH|DO_NOT_TRACK|\w+_CA_BUNDLE"
    r"|(?i:(https?|all|no)_proxy)"
)


def contributes(name: str) -> bool:
    """Return whether a variable of the caller's bears on the engine, and so belongs in the record."""
    return name.startswith(TUNING) or bool(_CONTRIBUTING.fullmatch(name))


class Variables:
    def __init__(self, settings: Settings, engine: Engine, flag_keys: Iterable[str]) -> None:
        self._settings = settings
        self.shared: dict[str, str] = {}
        self.entries: dict[str, Assignment] = {}
        self.secrets: list[Secret] = []
        self.secret_values: dict[str, str] = {}
        not_ours = {*flag_keys, "MODEL", "EXTRA_ARGS", "CUDA_VISIBLE_DEVICES", "ENV_CUDA_VISIBLE_DEVICES"}
        for entry in sorted(settings.current.values(), key=lambda entry: entry.order):
            if not (entry.key in not_ours or entry.key.startswith(_NOT_VARIABLES) or options.ROLE_KEY.match(entry.key)):
                name = (engine.api_key_variable or "API_KEY") if entry.key == "API_KEY" else entry.key
                self.entries[name.removeprefix("ENV_")] = entry
        for name, entry in sorted(self.entries.items()):
            self.add(self.shared, name, entry)
        self.unset = sorted({entry.key for entry in settings.history if entry.removes} - set(settings.current))
        if settings.get(secrets.NOTIFY):
            self.add({}, secrets.NOTIFY, settings.current[secrets.NOTIFY], SUPERVISOR)
            self.unset.append(secrets.NOTIFY)  # The caller may have exported it too.
        if options.has_secret_webhook(settings):
            self.add({}, secrets.ON_EVENT, settings.current[secrets.ON_EVENT], SUPERVISOR)
        self.inherited = self._inherit()

    def add(self, env: dict[str, str], name: str, entry: Assignment, program: str = "") -> None:
        if name == "CUDA_VISIBLE_DEVICES":
            self._settings.findings.error(
                entry.where, f"{entry.key} would be overridden. Use a key that ends in _GPUS."
            )
        elif entry.value and self._settings.is_hidden(entry):
            self.add_secret(Secret(entry.key, name, entry.file, program), entry.value)
        else:
            env[name] = entry.value

    def add_secret(self, secret: Secret, value: str) -> None:
        self.secrets.append(secret)
        self.secret_values[secret.key] = value

    def _inherit(self) -> dict[str, str]:
        settings, inherited = self._settings, {}
        for name, value in sorted(settings.environ.items()):
            reaches_engine = contributes(name) and name not in self.entries and name not in self.unset
            if value and (secrets.is_secret(name) or secrets.embedded(value)):
                if reaches_engine:
                    self.add_secret(Secret(name, name, CALLER), value)
            elif reaches_engine or (name in settings.caller_reads and not settings.feeds_secret(name)):
                inherited[name] = value
        return inherited
