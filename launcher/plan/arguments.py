"""From the keys that are engine flags, and EXTRA_ARGS, to the engine's arguments."""

import difflib
import json
import re
from typing import Any, NamedTuple

from launcher.config.settings import Assignment, Settings
from launcher.engines.catalogue import Catalogue, Flag, key_of, name_of
from launcher.engines.flags import Flags, Option, is_option
from launcher.engines.interface import Engine
from launcher.errors import did_you_mean
from launcher.plan.flag_values import checked, options_for, parse_json, with_member

SECRET_FLAGS = ("API_KEY", "ADMIN_API_KEY", "HF_TOKEN")


def near_miss(word: str, known: set[str], likeness: float = 0.86) -> str | None:
    """Return a known name that the word is almost certainly a slip for."""
    swapped = (word[:at] + word[at + 1] + word[at] + word[at + 2 :] for at in range(len(word) - 1))
    near = [name for name in (word, *swapped) if name in known] or difflib.get_close_matches(word, known, 1, likeness)
    return near[0] if near else None


class Given(NamedTuple):
    flag: Flag
    options: tuple[Option, ...]  # A switch that is off and has no negation gives none.
    entry: Assignment

    @property
    def value(self) -> str:
        return next((value for option in self.options for value in option.values), "")

    @property
    def is_on(self) -> bool:
        return Flags(self.options).has(self.flag.name)


class Arguments:
    def __init__(self, settings: Settings, engine: Engine, catalogue: Catalogue, may_be_patched: bool) -> None:
        self._settings, self._findings, self._catalogue = settings, settings.findings, catalogue
        self._engine = engine
        self._may_be_patched = may_be_patched  # An overlay or an unseen image may know more than the catalogue.
        self.title = f"{engine.title} {catalogue.version}".strip()
        self.keyed: dict[str, Given] = {}
        self.flag_of: dict[str, str] = {}
        self._from_extra: dict[str, Given] = {}
        entries: dict[str, list[tuple[Assignment, Flag, bool]]] = {}
        for entry in sorted(settings.current.values(), key=lambda entry: entry.order):
            if found := self._flag_for(entry):
                self.flag_of[entry.key] = found[0].name
                entries.setdefault(found[0].name, []).append((entry, *found))
        for group in entries.values():
            self._add(group)
        extra = settings.words("EXTRA_ARGS")
        if extra and not is_option(extra[0]):
            message = "EXTRA_ARGS must start with a flag. The model goes in MODEL."
            self._findings.error(settings.where("EXTRA_ARGS"), message)
        self._extra = Flags.parse(extra, catalogue)
        for option in self._extra.options:
            self._check_extra(option, settings.current["EXTRA_ARGS"])

    def given(self, name: str) -> Given | None:
        return self.keyed.get(name) or self._from_extra.get(name)

    def value(self, name: str, default: str = "") -> str:
        return (given.value if (given := self.given(name)) else "") or default

    def document(self, name: str) -> dict[str, Any] | None:
        document = parse_json(self.value(name, "null"))
        return document if isinstance(document, dict) else None

    @property
    def checked_flags(self) -> Flags:
        """Return only the flags whose values have passed their checks, so that numbers among them can be read."""
        return Flags(tuple(option for given in (self._from_extra | self.keyed).values() for option in given.options))

    def flags(self, defaults: list[Option], without: str) -> Flags:
        """They come in a fixed order, so that the same settings give the same command however they were layered."""
        chosen: dict[str, tuple[Option, ...]] = {one.name: (one,) for one in defaults if not self.given(one.name)}
        chosen |= {name: given.options for name, given in self.keyed.items() if name != without}
        order = sorted(chosen, key=lambda name: (name not in ("host", "port"), name))
        return Flags(tuple(option for name in order for option in chosen[name])).plus(*self._extra.options)

    def _flag_for(self, entry: Assignment) -> tuple[Flag, bool] | None:
        key = entry.key.removeprefix("FLAG_").partition("__")[0]
        if entry.key in SECRET_FLAGS or (key not in self._catalogue.keys and not entry.key.startswith("FLAG_")):
            return None
        if key in self._catalogue.keys:
            return self._catalogue.keys[key]
        if self._catalogue.asked and not self._may_be_patched and entry.value:
            self._findings.warn(entry.where, f"{self.title} has no --{name_of(key)}, and may refuse to start.")
        # A fork's flag has no known type: only the words for yes and no make it a switch, since 1 may be a count.
        is_switch = entry.value.lower() in ("true", "false", "yes", "no", "on", "off") or (
            entry.value in ("0", "1") and key.startswith(("ENABLE_", "DISABLE_", "NO_", "USE_"))
        )
        return Flag(name_of(key), "bool" if is_switch and "__" not in entry.key else "json-or-text"), False

    def _add(self, group: list[tuple[Assignment, Flag, bool]]) -> None:
        """Take the last whole value, with the members that were set after it or in the same file."""
        wholes = [item for item in group if "__" not in item[0].key]
        entry, flag, negated = wholes[-1] if wholes else group[0]
        whole, text = entry, entry.value if wholes else ""
        members = [item[0] for item in group if "__" in item[0].key]
        members = [m for m in members if m.order >= whole.order or (text and m.line and m.file == whole.file)]
        try:
            if members:
                document = parse_json(text or "{}")
                self._check_keys(flag, document, whole)
                for entry in members:
                    if not flag.type.startswith("json"):
                        raise ValueError(f"--{flag.name} is no JSON flag, so it has no members")
                    path = entry.key.lower().split("__")[1:]
                    document = with_member(document, path, entry.value)
                    self._check_keys(flag, dict.fromkeys(path[:1]), entry)
                text = json.dumps(document, separators=(",", ":")) if document else ""
            if text == "auto" and flag.name == "port":
                self.keyed[flag.name] = Given(flag, (Option.of("port", "${LAUNCH_PORT}"),), entry)
            elif text.strip():
                self.keyed[flag.name] = Given(flag, options_for(flag, text, entry.words, negated), entry)
                self._check_meaning(flag, text, entry, keys_too=not members)
        except ValueError as error:
            self._findings.error(entry.where, f"{entry.key}={self._settings.shown(entry)[:200]}: {error}.")

    def _check_meaning(self, flag: Flag, text: str, entry: Assignment, keys_too: bool = True) -> None:
        if flag.keys and keys_too:
            self._check_keys(flag, parse_json(text), entry)
        if flag.type == "size" and re.search(r"\d ?[kmgt]b$", text, re.IGNORECASE):
            self._findings.warn(entry.where, f"{text} is taken as decimal. For binary, write {text[:-1]}iB.")
        if flag.name.endswith(("api-key", "hf-token", "password")):
            self._findings.error(entry.where, f"--{flag.name} would show in the process list. Use a variable.")

    def _check_keys(self, flag: Flag, document: Any, entry: Assignment) -> None:
        if flag.keys and not isinstance(document, dict):
            raise ValueError("expected a JSON object")
        for key in document if flag.keys and not entry.key.startswith("FLAG_") else ():
            if key not in flag.keys and (not self._may_be_patched or near_miss(key, set(flag.keys))):
                fix = did_you_mean(key, flag.keys) or f" For a fork's own, use FLAG_{flag.key}."
                self._findings.error(entry.where, f"--{flag.name} has no key {key!r} in {self.title}.{fix}")

    def _check_extra(self, option: Option, entry: Assignment) -> None:
        spelling = option.spelling.partition(".")[0]
        if not (flag := self._catalogue.flags.get(option.name)):
            self._report_unknown(spelling, entry)
        elif flag.name in self.keyed or flag.name in ("model", self._engine.model_flag):
            other = self.keyed[flag.name].entry.where if flag.name in self.keyed else "the key MODEL"
            self._findings.error(entry.where, f"{spelling} is in EXTRA_ARGS and also set by {other}. Keep one.")
        elif flag.key in SECRET_FLAGS:
            self._findings.error(entry.where, f"{spelling} would show in the process list. Use the key {flag.key}.")
        elif not option.member:
            try:
                self._check_extra_values(flag, list(option.values), entry)
                self._from_extra[flag.name] = Given(flag, (option,), entry)
            except ValueError as error:
                self._findings.error(entry.where, f"{spelling} in EXTRA_ARGS: {error}.")

    def _check_extra_values(self, flag: Flag, values: list[str], entry: Assignment) -> None:
        most = 0 if flag.type == "bool" else len(values) if flag.many else 1
        if len(values) > most or not (values or flag.type == "bool" or flag.optional_value):
            raise ValueError(f"expected {'no' if flag.type == 'bool' else 'one'} value")
        for value in values:
            if checked(flag, value) != value:
                raise ValueError(f"the engine does not read {value}; the key {flag.key} does")
            self._check_meaning(flag, value, entry)

    def _report_unknown(self, option: str, entry: Assignment) -> None:
        near = near_miss(key_of(option), set(self._catalogue.keys))
        certain = near or key_of(option) in self._catalogue.removed or self._catalogue.asked
        report = self._findings.error if certain and (near or not self._may_be_patched) else self._findings.warn
        hint = f" Did you mean --{name_of(near)}?" if near else " Remove it, unless the engine is a fork."
        report(entry.where, f"{option} in EXTRA_ARGS is not a {self.title} flag.{hint}")
