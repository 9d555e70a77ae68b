"""An engine's flags and variables: from the installed engine, or as bundled with the launcher."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

from launcher.storage import Json

FOLDER = Path(__file__).parent / "catalogues"


@dataclass(frozen=True)
class Flag:
    name: str
    type: str = "text"  # or bool, int, size, float, json, json-or-text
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


@functools.cache
def bundled(engine: str) -> Json:
    data: Json = json.loads((FOLDER / f"{engine}.json").read_bytes())
    return data


class Catalogue:
    def __init__(self, engine: str, installed: Json | None = None, version: str = "") -> None:
        shipped = bundled(engine)
        data = installed or shipped
        self.asked = installed is not None
        self.version: str = version if installed else shipped["version"]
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
        # Keys that must never pass as variables. vLLM's count for every engine, since the shipped configs use them.
        known = (*shipped["flags"], *shipped["removed"], *bundled("vllm")["flags"])
        self.removed = set(map(key_of, known)) - {*self.keys, "HF_TOKEN"}

    def option(self, spelling: str) -> tuple[Flag, bool] | None:
        """As argparse reads it: `--max_num_seqs` and an unambiguous start of a name count too."""
        spelling = spelling.replace("_", "-")
        if spelling in self._options:
            return self._options[spelling]
        longer = [option for option in self._options if option.startswith(spelling) and len(spelling) > 3]
        return self._options[longer[0]] if len(longer) == 1 else None
