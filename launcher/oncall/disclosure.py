"""What a bundle may show of a run's settings: only the values that are known to be harmless.

Elsewhere a value is hidden if it looks like a secret. A bundle leaves the machine, so here doubt hides it too.
"""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from launcher.config import secrets
from launcher.engines.catalogue import Catalogue, bundled, key_of
from launcher.errors import LaunchError
from launcher.host import processes
from launcher.notify.pages import recovered
from launcher.plan.model import TUNING
from launcher.state.diff import Difference
from launcher.state.runs import Run
from launcher.storage import Json

WITHHELD = "<withheld>"
_SWITCH = re.compile(r"|-?\d{1,3}|true|false|yes|no|on|off|auto|<secret>", re.IGNORECASE)
_NAMES_AND_NUMBERS = re.compile(r"(?!.*://)[\w .,:/+-]*")
_OUR_OWN = ("LAUNCH_", "PYTORCH_", "CUDA_", "HF_HUB_", "HF_HOME", "TMPDIR", "PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
_FREE_TEXT = re.compile(r"(?:_CMD|_ARGS|_LOG|_START|_EVENT|_PYTHON|_IDENTITY)$|_ENV_")
_HARMLESS_MEMBERS = ("method", "model", "mode", "backend", "cudagraph_mode", "kv_connector", "kv_role", "publisher")
_OF_THE_RECORD = (
    "format run_id name started_at verb user host launcher_version replica engine gpu_details driver git placement"
)
_SECTIONS_WITHOUT_SETTINGS = ("packages", "engine files", "overlay files", "image", "machine", "model")
_SHORTEST_WORD = 8  # Shorter words of a command are too common to search for.


def record(run: Run) -> Json:
    """Return the record without the Plan and the files' text, which repeat the values."""
    stored, known = run.read_record(), _known_keys(run)
    return {key: run.record.get(key) for key in _OF_THE_RECORD.split()} | {
        "layers": [{"path": layer["path"], "sha256": layer["sha256"]} for layer in stored.layers or ()],
        "settings": {
            key: entry | {"value": _shown(key, entry["value"], known)} for key, entry in (stored.settings or {}).items()
        },
        "inherited": {key: _shown(key, value, known) for key, value in stored.plan["inherited"].items()},
    }


def differences(found: list[Difference], run: Run) -> list[Difference]:
    """Arguments, variables and commands are left out, since they follow from the settings."""
    known = _known_keys(run)

    def shown(one: Difference) -> Difference:
        a, b = (value and _shown(one.name, value, known) for value in (one.a, one.b))
        return replace(one, a=a, b=b)

    of_settings = [shown(one) for one in found if one.section in ("settings", "caller's environment")]
    return of_settings + [one for one in found if one.section in _SECTIONS_WITHOUT_SETTINGS]


def withheld(run: Run) -> list[str]:
    """Return the values that `record` does not show, and their parts, since a program may have logged them."""
    found: list[str] = []
    with suppress(LaunchError, OSError):
        stored, known = run.read_record(), _known_keys(run)
        values = {key: entry["value"] for key, entry in (stored.settings or {}).items()}
        for key, value in (*values.items(), *stored.plan["inherited"].items()):
            _shown(key, value, known, found)
        shown = {value for key, value in values.items() if _shown(key, value, known) == value}
        words = (word for text in found for word in re.split(r"""[\s=;,&'"]+""", text))
        found += [word for word in words if len(word) >= _SHORTEST_WORD and not word.startswith(("-", "/", "$"))]
        found = [text for text in found if text not in shown]  # A helper such as _MODEL may hold a value that is shown.
    return found


def _known_keys(run: Run) -> set[str]:
    engine = run.plan.engine
    return {*Catalogue(engine).keys, *map(key_of, bundled(engine)["variables"]), "MODEL", "HOST", "PORT"}


def _shown(key: str, value: str, known: set[str], found: list[str] | None = None) -> str:
    """Add what it withholds to `found`."""
    found = [] if found is None else found
    flag, _, member = key.removeprefix("FLAG_").partition("__")
    is_known = flag in known or flag.startswith((*_OUR_OWN, *TUNING))
    if _SWITCH.fullmatch(value):
        return value
    if is_known and value.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            return json.dumps(_of_json(json.loads(value), "", found))
    is_plain = _NAMES_AND_NUMBERS.fullmatch(value) and not (_FREE_TEXT.search(key) or secrets.is_secret(key))
    if is_known and is_plain and (not member or member.rpartition("__")[2].lower() in _HARMLESS_MEMBERS):
        return value
    found.append(value)
    return WITHHELD


def _of_json(value: Any, member: str, found: list[str]) -> Any:
    if isinstance(value, dict):
        return {name: _of_json(inner, name, found) for name, inner in value.items()}
    if isinstance(value, list):
        return [_of_json(inner, member, found) for inner in value]
    if not isinstance(value, str):
        is_harmless = not secrets.SECRET_MEMBER.search(member)
    else:
        is_harmless = bool((_NAMES_AND_NUMBERS if member in _HARMLESS_MEMBERS else _SWITCH).fullmatch(value))
    if not is_harmless:
        found.append(str(value))
    return value if is_harmless else WITHHELD


def secrets_of(run: Run) -> list[str]:
    """Find the run's secrets from its files, our environment and its live processes, as far as each can be read."""
    values = secrets.in_environment(os.environ)
    with suppress(LaunchError, OSError):
        values += secrets.parts(recovered(run.plan))
        for process in run.read_status().processes:
            if process.identity and process.identity.stat():
                environ = processes.environment(process.identity.pid)
                values += secrets.in_environment(environ)
                values += secrets.parts({secret.key: environ.get(secret.variable, "") for secret in run.plan.secrets})
    return list(dict.fromkeys(values))
