"""An engine's flags and variables: from the installed engine, or as bundled with the launcher."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

from launcher.engines import DEFAULT_ENGINE
from launcher.storage import Json

_USUAL_FRACTION = 0.9


class Flag(NamedTuple):
    name: str
    type: str = "text"  # The others are bool, int, size, float, json and json-or-text.
    many: bool = False
    repeats: bool = False
    optional_value: bool = False
    takes_auto: bool = False
    choices: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    negations: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        return key_of(self.name)


def key_of(option: str) -> str:
    return option.lstrip("-").upper().replace("-", "_")


def name_of(key: str) -> str:
    return key.lower().replace("_", "-")


def path_of(engine: str, name: str = "catalogue") -> Path:
    return Path(__file__).parent / engine / f"{name}.json"


@functools.cache
def bundled(engine: str, name: str = "catalogue") -> Json:
    data: Json = json.loads(path_of(engine, name).read_bytes())
    return data


def other_flags(engine: str) -> Json:
    """Return those that only older or newer versions than the bundled one have, as `scripts/versions` found them."""
    return bundled(engine, "other_versions")["flags"] if path_of(engine, "other_versions").exists() else {}


def _of_any_version(engine: str) -> Json:
    """Make a catalogue for a version that could not be asked. It has every flag, with no choices or keys."""
    shipped = bundled(engine)
    flags = other_flags(engine) | shipped["flags"]
    lenient = {name: flag | {"choices": (), "keys": ()} for name, flag in flags.items()}
    return {"flags": lenient, "variables": shipped["variables"]}


class Catalogue:
    def __init__(self, engine: str, installed: Json | None = None, version: str = "") -> None:
        shipped = bundled(engine)
        self.engine, self.asked = engine, installed is not None
        self.version: str = version if installed else version or shipped["version"]
        self.is_guess = not installed and self.version != shipped["version"]
        data = installed or (_of_any_version(engine) if self.is_guess else shipped)
        self.memory_fraction: float = data.get("memory_fraction") or _USUAL_FRACTION
        self.variables = set(data["variables"])
        self.flags = {name: Flag(name, **fields) for name, fields in data["flags"].items()}
        # Each spelling of a flag, and whether it turns the flag off.
        self._options: dict[str, tuple[Flag, bool]] = {}
        for flag in self.flags.values():
            self._options |= dict.fromkeys((f"--{flag.name}", *flag.aliases), (flag, False))
            self._options |= dict.fromkeys(flag.negations, (flag, True))
        self.keys = {key_of(option): found for option, found in self._options.items() if option[1] == "-"}
        for flag in self.flags.values():
            verb, _, rest = flag.key.partition("_")
            if flag.type == "bool" and verb in ("ENABLE", "DISABLE"):
                self.keys.setdefault(f"{'DISABLE' if verb == 'ENABLE' else 'ENABLE'}_{rest}", (flag, True))
        # These keys must never pass as variables. The default engine's always count, since shipped configs use them.
        known = (*shipped["flags"], *shipped["removed"], *bundled(DEFAULT_ENGINE)["flags"], *other_flags(engine))
        self.removed = set(map(key_of, known)) - {*self.keys, "HF_TOKEN"}

    def option(self, spelling: str) -> tuple[Flag, bool] | None:
        """Find a flag as argparse reads it: `--max_num_seqs` and an unambiguous start of a name count too."""
        spelling = spelling.replace("_", "-")
        if spelling in self._options:
            return self._options[spelling]
        longer = [option for option in self._options if option.startswith(spelling) and len(spelling) > 3]
        return self._options[longer[0]] if len(longer) == 1 else None
