"""The result: a config's keys, and an account of everything that is not among them."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from launcher import units
from launcher.config import secrets
from launcher.engines.catalogue import Catalogue, Flag, key_of
from launcher.engines.flags import Flags, is_option
from launcher.engines.registry import DEFAULT, ENGINES
from launcher.importing import deferred
from launcher.plan import synonyms
from launcher.plan.arguments import SECRET_FLAGS, near_miss

# Wider than the launcher's own rule, since other people's files follow no convention.
_SECRET_NAME = re.compile(
    r"(^|_)(\w*KEYS?|TOKEN|SECRETS?|PASS(WORD|WD|PHRASE)?|(?<=_)PWD|PAT|AUTH|CREDENTIALS?|WEBHOOK(_URL)?)(_?[0-9]+)?$"
    r"|(^|_)(SECRET|PASSWORD|API_?KEY|HF_TOKEN)_",
    re.IGNORECASE,
)
_SECRET_VALUE = re.compile(
    r"\b(hf_|sk-|nvapi-|ghp_|glpat-)(?=\w*[A-Z0-9])[A-Za-z0-9]{12,}|Bearer |[?&](token|key|sig)="
    rf"|(KEY|TOKEN|SECRET|PASSWORD)=\S|{secrets.SECRET_OPTION.pattern}"
    r'|"\w*(key|token|secret|password)":\s*"(?!<)'
)
_KEY_OF_A_TABLE = re.compile("(MODEL|PROFILE|PRESET|CONFIG|CACHE)_KEY$")
_FIXED_TAG = re.compile(r":(?!latest|nightly$)[^/]+$")
_INDISPENSABLE = ("MODEL", "LAUNCH_IMAGE")  # Without these, the site's would be taken in silence.
_REQUIRED = (*_INDISPENSABLE, "LAUNCH_ENGINE_CMD")
_ADDED_TO_THE_SITES = ("LAUNCH_CONTAINER_ARGS",)
_TAKEN = {*synonyms.COMMON, *synonyms.OLD, DEFAULT.internal_port_variable, "MODEL", "EXTRA_ARGS"}
_OURS = ("_", "LAUNCH_", "SERVICE_", "SWEEP_", "FLAG_", "ENV_")


def _plain(value: str) -> str:
    return {"true": "1", "false": "0"}.get(value.lower(), value)


@dataclass
class Imported:
    catalogue: Catalogue
    keys: dict[str, str] = field(default_factory=dict)
    builds_on: str = ""
    rest: str = ""  # Where the file is only a part of a set-up, this says where the rest is.
    left_out: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # Remarks are on what was carried over, but not as it stood.
    hidden: list[str] = field(default_factory=list)  # These are the secrets' values.

    @classmethod
    def begin(cls, engine: str) -> "Imported":
        return cls(Catalogue(engine), {} if engine == DEFAULT.name else {"LAUNCH_ENGINE": engine})

    def note_guessed_engine(self) -> None:
        self.remarks.append(f"{ENGINES[self.catalogue.engine].title} is a guess. For another engine, give --engine.")

    def is_secret(self, key: str, value: str) -> bool:
        flag = self.catalogue.keys.get(key, (None,))[0]
        is_named = _SECRET_NAME.search(key) and not (flag and flag.type != "text") and "__" not in key
        is_setting = value.lower() in ("0", "1", "true", "false") or key.endswith(("_FILE", "_PATH"))
        is_setting = is_setting or key in self.catalogue.variables
        holds_one = secrets.URL_PASSWORD.search(value) or _SECRET_VALUE.search(value)
        return bool((is_named and (secrets.is_secret(key) or not is_setting)) or holds_one)

    def hide(self, variables: Mapping[str, str]) -> None:
        """Remember these, so that nothing made from these is printed, whatever its name."""
        for name, value in variables.items():
            if self.is_secret(name, value) and not deferred.unknown_in(value) and not _KEY_OF_A_TABLE.search(name):
                self.hidden.append(value)

    def set(self, key: str, value: str) -> None:
        if self._can_carry(key, value):
            self.keys[key] = value
        elif key in _INDISPENSABLE:
            self.keys[key] = "CHANGE_ME"

    def _can_carry(self, key: str, value: str) -> bool:
        holds_hidden = secrets.redact(value, self.hidden) != value
        if holds_hidden or ((value or key in SECRET_FLAGS) and self.is_secret(key, value)):
            self.hide({key: value})
            verb = "is" if _SECRET_NAME.search(key) else "holds"
            self.left_out.append(f"{key} {verb} a secret: put it in a file that only you can read, and LAUNCH_USE that")
        elif source := deferred.unknown_in(value):
            self.left_out.append(f"{key}: its value comes from {source}. Write the value into the config")
        elif argument := next(filter(str.isdigit, deferred.unset_in(value)), None):
            self.left_out.append(f"{key}: it is the script's argument {argument}. Give the arguments after --")
        else:
            return True
        return False

    def append(self, key: str, value: str) -> None:
        if self._can_carry(key, value):
            self.keys[key] = f"{self.keys.get(key, '')} {value}".strip()

    def add_variable(self, name: str, value: str) -> None:
        """Add one that is certainly meant for the engine's environment."""
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            self.left_out.append(f"the variable {name!r}: a config's keys are letters, digits and _")
        elif name == DEFAULT.api_key_variable or self.is_secret(name, value):
            self.set("API_KEY" if name == DEFAULT.api_key_variable else name, value)
        else:
            self.set(name if self.is_plainly_a_variable(name) else f"ENV_{name}", value)

    def hint(self, meant: synonyms.Meaning | None, value: str) -> str:
        """Return a sentence on the setting that a key comes near, if that is free and the value would do for it."""
        is_likely = meant and meant.key not in self.keys and synonyms.fits(meant.key, value, self.catalogue)
        return f" If it is meant as the setting {meant.key}, set that." if meant and is_likely else ""

    def is_plainly_a_variable(self, name: str) -> bool:
        """Return whether a config takes it for one without the prefix ENV_."""
        is_a_flag = name.partition("__")[0] in self.catalogue.keys or name in self.catalogue.removed
        if is_a_flag or name in _TAKEN or name.startswith(_OURS):
            return False
        if name.startswith(DEFAULT.variable_prefix) and name.partition("_")[2] in self.catalogue.keys:
            return name in self.catalogue.variables
        if synonyms.is_read(name, self.catalogue):
            return True
        return not (synonyms.meaning(name, self.catalogue) or near_miss(name.upper(), {*self.catalogue.keys}))

    def add_arguments(self, words: list[str]) -> None:
        words = list(map(self.as_meant, words))
        if odd := next((word[0] for word in words if re.match("[\u2013\u2014\u2018\u201c]", word)), None):
            raise ValueError(f"an argument begins with a typographic {odd} (U+{ord(odd):04X}); retype it")
        if strays := list(itertools.takewhile(lambda word: not is_option(word), words)):
            self._add_stray(strays, "before the first flag")
        for given in Flags.parse(words).options:
            option, values = given.spelling, list(given.values)
            spelling, _, member = option.partition(".")
            flag, negated = self.catalogue.option(spelling) or (None, False)
            if flag is None:
                self._add_unknown(option, values)
            elif member and re.fullmatch(r"[a-z0-9]+([-_.][a-z0-9]+)*", member):
                self.set(f"{flag.key}__{key_of(member).replace('.', '__')}", " ".join(values))
            elif member:  # A key cannot keep its capitals or signs.
                self.append("EXTRA_ARGS", deferred.joined([option, *values]))
            else:
                self._add_flag(flag, negated, values)

    def as_meant(self, word: str) -> str:
        """In YAML, a flag and its value are often one item, and a folded backslash leaves a blank before a flag."""
        found = re.fullmatch(r" *(--[\w-]+)(?:(?: +|=)(.*))?", word, re.DOTALL)
        if not found or not self.catalogue.option(found[1]):
            return word
        return found[1] if found[2] is None else f"{found[1]}={found[2]}"

    def _add_unknown(self, option: str, values: list[str]) -> None:
        key, text = key_of(option), deferred.joined([option, *values])
        if self.is_secret(key, " ".join(values)) and values:
            self.set(key, " ".join(values))
        elif key in self.catalogue.removed:
            self.add_removed(key, deferred.shown(text), "EXTRA_ARGS", text)
        else:
            self.append("EXTRA_ARGS", text)
            near = near_miss(key, {*self.catalogue.keys})
            advice = f"Did you mean {near}?" if near else "That is right for a fork, or for another version."
            self.remarks.append(f"{option} is no flag of {self.catalogue.version}, so it is in EXTRA_ARGS. {advice}")

    def add_removed(self, flag_key: str, written: str, key: str, value: str) -> None:
        """Add a flag that the known version lacks. An image with a fixed tag is taken to have it."""
        gone = f"{written}: version {self.catalogue.version} has no such flag"
        if _FIXED_TAG.search(self.keys.get("LAUNCH_IMAGE", "")):
            self.append(key, value)
            self.remarks.append(f"{gone}, but it is kept for the image that the file names.")
        else:
            advice = ENGINES[self.catalogue.engine].successors.get(flag_key, "If yours has it, put it in EXTRA_ARGS")
            self.left_out.append(f"{gone}. {advice}")

    def _add_stray(self, values: list[str], place: str) -> None:
        for value in values:
            if source := next((f"${name}" for name in deferred.unset_in(value)), deferred.unknown_in(value)):
                self.left_out.append(f"the arguments in {source}, which is not known here: add them to EXTRA_ARGS")
            elif "MODEL" not in self.keys and value.strip():
                self.set("MODEL", value)
            elif value.strip():
                self.left_out.append(f"{deferred.quoted(value)} {place}: the engine takes no value there")

    def _add_flag(self, flag: Flag, negated: bool, values: list[str]) -> None:
        key = "MODEL" if flag.name == "model-path" else flag.key
        if flag.type == "bool" and values and values[0].lower() in ("true", "false"):
            negated = units.boolean(values.pop(0)) == negated
        used = 0 if flag.type == "bool" else 1
        while flag.many and used < len(values) and not deferred.is_unset(values[used]):
            used += 1
        values, strays = values[:used], values[used:]
        if key in SECRET_FLAGS:
            self.hidden += [value for value in values if not deferred.unknown_in(value)]
        earlier = self.keys.get(key)
        if flag.type == "bool":
            self.set(key, "0" if negated else "1")
        elif not values and not flag.optional_value:
            self.left_out.append(f"--{flag.name}: it has no value. Set {key}")
        elif flag.repeats:
            self.append(key, deferred.joined(values))
        else:
            self.set(key, deferred.joined(values) if flag.many else values[0] if values else "true")
        if earlier and not flag.repeats and _plain(earlier) != _plain(self.keys[key]):
            self.remarks.append(f"{key} is given twice. {self.keys[key]} wins over {earlier}.")
        strays = list(filter(deferred.is_unset, strays)) if key in SECRET_FLAGS else strays
        self._add_stray(strays, f"after --{flag.name}")

    def text(self, origin: str) -> str:
        lines = [" ".join(f"# Imported from {origin}. {self.rest}".split())]
        lines += [f"LAUNCH_USE={self.builds_on}"] if self.builds_on else []
        for key, value in self.keys.items():
            # A setting cannot do without its variable. A list or a search path can.
            value = deferred.with_operation(value, ":?" if key in self.catalogue.keys or key in _REQUIRED else "-")
            adds = key in _ADDED_TO_THE_SITES
            lines.append(f"{key}+={deferred.quoted(f' {value}')}" if adds else f"{key}={deferred.quoted(value)}")
        return "\n".join(lines)

    def account(self) -> list[str]:
        """Write the account for stderr: all that was left out or changed."""
        needed = {name: key for key, value in self.keys.items() for name in deferred.unset_in(value) if name != key}
        lines = [f"not carried over: {line}" for line in self.left_out] + [f"note: {line}" for line in self.remarks]
        lines += [f"note: {key} needs ${name}, which the file does not set." for name, key in needed.items()]
        lines += [f"note: {self.rest}"] if self.rest else []
        return list(map(self.without_secrets, dict.fromkeys(lines)))

    def without_secrets(self, text: str) -> str:
        return deferred.shown(secrets.redact(text, [value for value in self.hidden if not deferred.is_unset(value)]))
