"""From the keys that are engine flags, and EXTRA_ARGS, to the engine's arguments."""

import difflib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from launcher.config.settings import Assignment, Settings
from launcher.engines.catalogue import Catalogue, Flag, key_of, name_of
from launcher.engines.kinds import Engine
from launcher.errors import did_you_mean
from launcher.plan import flag_values

SECRET_FLAGS = ("API_KEY", "HF_TOKEN")
_OPTION = re.compile(r"--?[A-Za-z]")


def near_miss(word: str, known: set[str], likeness: float = 0.86) -> str | None:
    """A known name that the word is almost certainly a slip for."""
    swapped = (word[:at] + word[at + 1] + word[at] + word[at + 2 :] for at in range(len(word) - 1))
    near = [name for name in (word, *swapped) if name in known] or difflib.get_close_matches(word, known, 1, likeness)
    return near[0] if near else None


def group_options(words: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Each option with its values. Words before the first option come under an empty one."""
    option, values = "", list[str]()
    for word in words:
        if not _OPTION.match(word):
            values.append(word)
            continue
        if option or values:
            yield option, values
        option, equals, attached = word.partition("=")
        values = [attached] if equals else []
        if re.fullmatch(r"-O\d?", option):
            option, values = "--optimization-level", [option[2:]] if option[2:] else values
    if option or values:
        yield option, values


@dataclass(frozen=True)
class Given:
    flag: Flag
    words: list[str]
    entry: Assignment

    @property
    def value(self) -> str:
        return self.words[1] if len(self.words) > 1 else ""


class Arguments:
    def __init__(self, settings: Settings, engine: Engine, catalogue: Catalogue, may_be_patched: bool) -> None:
        self._settings, self._findings, self._catalogue = settings, settings.findings, catalogue
        self._may_be_patched = may_be_patched  # an overlay or an unseen image may know more than the catalogue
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
        self.extra = settings.words("EXTRA_ARGS")
        for option, values in group_options(self.extra):
            self._check_extra(option, values, settings.current["EXTRA_ARGS"])

    def given(self, name: str) -> Given | None:
        return self.keyed.get(name) or self._from_extra.get(name)

    def value(self, name: str, default: str = "") -> str:
        return (given.value if (given := self.given(name)) else "") or default

    def document(self, name: str) -> dict[str, Any] | None:
        document = flag_values.parse_json(self.value(name, "null"))
        return document if isinstance(document, dict) else None

    def words(self, defaults: dict[str, list[str]], without: str) -> list[str]:
        """In a fixed order, so that the same settings give the same command however they were layered."""
        chosen = {name: words for name, words in defaults.items() if not self.given(name)}
        chosen |= {name: given.words for name, given in self.keyed.items() if name != without}
        order = sorted(chosen, key=lambda name: (name not in ("host", "port"), name))
        return [word for name in order for word in chosen[name]]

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
        """The last whole value, with the members that were set after it or in the same file."""
        wholes = [item for item in group if "__" not in item[0].key]
        entry, flag, negated = wholes[-1] if wholes else group[0]
        whole, text = entry, entry.value if wholes else ""
        members = [item[0] for item in group if "__" in item[0].key]
        members = [m for m in members if m.order >= whole.order or (text and m.line and m.file == whole.file)]
        try:
            if members:
                document = flag_values.parse_json(text or "{}")
                self._check_keys(flag, document, whole)
                for entry in members:
                    if not flag.type.startswith("json"):
                        raise ValueError(f"--{flag.name} is no JSON flag, so it has no members")
                    path = entry.key.lower().split("__")[1:]
                    document = flag_values.with_member(document, path, entry.value)
                    self._check_keys(flag, dict.fromkeys(path[:1]), entry)
                text = json.dumps(document, separators=(",", ":")) if document else ""
            if text == "auto" and flag.name == "port":
                self.keyed[flag.name] = Given(flag, ["--port", "${LAUNCH_PORT}"], entry)
            elif text.strip():
                self.keyed[flag.name] = Given(flag, flag_values.arguments(flag, text, entry.words, negated), entry)
                self._check_meaning(flag, text, entry, keys_too=not members)
        except ValueError as error:
            self._findings.error(entry.where, f"{entry.key}={self._settings.shown(entry)[:200]}: {error}.")

    def _check_meaning(self, flag: Flag, text: str, entry: Assignment, keys_too: bool = True) -> None:
        if flag.keys and keys_too:
            self._check_keys(flag, flag_values.parse_json(text), entry)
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

    def _check_extra(self, option: str, values: list[str], entry: Assignment) -> None:
        spelling, dotted, _ = option.partition(".")
        if not option:
            self._findings.error(entry.where, "EXTRA_ARGS must start with a flag. The model goes in MODEL.")
        elif not (found := self._catalogue.option(spelling)):
            self._report_unknown(spelling, entry)
        elif (flag := found[0]).name in self.keyed or flag.name in ("model", "model-path"):
            other = self.keyed[flag.name].entry.where if flag.name in self.keyed else "the key MODEL"
            self._findings.error(entry.where, f"{spelling} is in EXTRA_ARGS and also set by {other}. Keep one.")
        elif flag.key in SECRET_FLAGS:
            self._findings.error(entry.where, f"{spelling} would show in the process list. Use the key {flag.key}.")
        elif not dotted:
            try:
                self._check_extra_values(flag, values, entry)
                self._from_extra[flag.name] = Given(flag, [option, *values], entry)
            except ValueError as error:
                self._findings.error(entry.where, f"{spelling} in EXTRA_ARGS: {error}.")

    def _check_extra_values(self, flag: Flag, values: list[str], entry: Assignment) -> None:
        most = 0 if flag.type == "bool" else len(values) if flag.many else 1
        if len(values) > most or not (values or flag.type == "bool" or flag.optional_value):
            raise ValueError(f"expected {'no' if flag.type == 'bool' else 'one'} value")
        for value in values:
            if flag_values.checked(flag, value) != value:
                raise ValueError(f"the engine does not read {value}; the key {flag.key} does")
            self._check_meaning(flag, value, entry)

    def _report_unknown(self, option: str, entry: Assignment) -> None:
        near = near_miss(key_of(option), set(self._catalogue.keys))
        certain = near or key_of(option) in self._catalogue.removed or self._catalogue.asked
        report = self._findings.error if certain and (near or not self._may_be_patched) else self._findings.warn
        hint = f" Did you mean --{name_of(near)}?" if near else " Remove it, unless the engine is a fork."
        report(entry.where, f"{option} in EXTRA_ARGS is not a {self.title} flag.{hint}")
