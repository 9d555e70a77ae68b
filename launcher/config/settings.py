"""Layers applied in order, with every value's origin kept."""

import copy
import itertools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

from launcher.config import envfile, names, secrets
from launcher.config.expansion import Expander, check_length, split_words
from launcher.config.values import Value
from launcher.errors import ConfigError, Findings, did_you_mean
from launcher.storage import digest

T = TypeVar("T")
Default = TypeVar("Default")
MAX_DEPTH = 32
MAX_APPLICATIONS = 1000  # Files that each use another twice would otherwise take for ever.
MAX_TOTAL_BYTES = 32 * 2**20  # This bounds all expanded values together, since the overridden ones are kept too.
_BYTES_A_READ = 16  # In a chain of references, each value lists all that came before it.
COMMAND_LINE = "--set"
_SAMPLING = "OVERRIDE_GENERATION_CONFIG"
_NEVER_FROM_CALLER = ("LAUNCH_", "SERVICE_", "SWEEP_", "FLAG_", "EXTRA_ARGS")


class Assignment(NamedTuple):
    key: str
    value: str
    words: str  # This is the value with its inner quotes kept, for splitting into a command.
    file: str
    line: int
    where: str
    order: int
    reads: frozenset[str] = frozenset()  # These variables went into the value, directly or not.
    appends: bool = False
    removes: bool = False
    span: tuple[int, int] = (0, 0)
    has_unset_parts: bool = False  # A variable without a default has expanded to nothing.


@dataclass(frozen=True)
class Layer:
    """A file that was applied, as the record keeps it."""

    path: str
    sha256: str
    text: str


class Settings:
    def __init__(self, root: Path, environ: Mapping[str, str]) -> None:
        self.root, self.environ = root, environ
        self.findings = Findings()
        self.history: list[Assignment] = []
        self.current: dict[str, Assignment] = {}
        self.layers: dict[str, Layer] = {}
        self.caller_reads: dict[str, str] = {}
        self._forced: dict[str, str] = {}
        self._without: tuple[str, ...] = ()
        self._secret_sets: tuple[str, ...] = ()
        self._left_out: Path | None = None
        self._users: dict[Path, set[str]] = {}  # Each file maps to the files whose LAUNCH_USE names it.
        self._applications = 0
        self._total_bytes = 0

    @classmethod
    def load(cls, source: names.Source, environ: Mapping[str, str] = os.environ) -> "Settings":
        """As the default site, the demo is only for set-ups whose files take their model from it."""
        settings = cls.load_layers(source, environ)
        if not (demo := settings._default_demo(source)):
            return settings
        its_own = {entry.key: entry for entry in settings.history if entry.file == str(demo)}
        models = [entry for entry in settings.history if entry.key == "MODEL" and entry.file != COMMAND_LINE]
        # On the demo's own engine, a profile may try another model.
        is_its_engine = settings.current.get("LAUNCH_ENGINE_CMD") is its_own.get("LAUNCH_ENGINE_CMD")
        if not any("_MODEL" in entry.reads for entry in (models if is_its_engine else models[-1:])):
            settings = cls.load_layers(source, environ, left_out=demo)
            settings.findings.warn("", "This set-up has its own model, so it does without the demo (--site demo).")
            return settings
        is_another_model = "_MODEL" in its_own and settings.get("MODEL") != its_own["_MODEL"].value
        if is_another_model and (sampling := its_own.get(_SAMPLING)) and settings.current.get(_SAMPLING) is sampling:
            settings._unset(_SAMPLING, sampling)
        return settings

    def _default_demo(self, source: names.Source) -> Path | None:
        """Return the demo's file, if only `configs/site.env` has brought it in."""
        demo = (self.root / "configs/sites/demo.env").resolve()
        return demo if source.site_name == "site" and self._users.get(demo) == {source.site} else None

    @classmethod
    def load_layers(
        cls, source: names.Source, environ: Mapping[str, str] = os.environ, left_out: Path | None = None
    ) -> "Settings":
        """Load the site, the named files and the overrides.

        By itself this is for a sweep's file, which has no model.
        """
        root = Path(source.root)
        settings = cls(root, environ)
        config, *profiles = names.resolve(root, source.name)
        overrides = [_split_override(text) for text in source.sets]
        settings._forced = {key: value for key, appends, value in overrides if not appends}
        settings._without, settings._secret_sets = source.without, source.secret_sets
        settings._left_out = left_out
        if source.site:
            settings.apply(Path(source.site))
        settings.apply(config)
        settings._apply_profiles([path for path in profiles if path.stem not in source.without])
        for text in source.sets:
            settings.override(text)
        if other := names.reordered_config(root, source.name):
            settings.findings.warn("", f"{source.name} is not the config {other}, which may set more.")
        return settings

    def override(self, assignment: str, option: str = "") -> None:
        """Apply KEY=VALUE from the command line, where it was given with --set or as an option of its own."""
        key, appends, value = _split_override(assignment)
        statement = envfile.Statement(key, Value((value,), False), appends, 0, (0, 0))
        self._execute(statement, COMMAND_LINE, option or f"--set {key}", ())

    def with_current(self, current: dict[str, Assignment]) -> "Settings":
        """Return a view with other values. It has the same history, and adds to the same findings."""
        view = copy.copy(self)
        view.current = current
        return view

    def get(self, key: str, default: str = "") -> str:
        return (key in self.current and self.current[key].value) or default

    def where(self, key: str) -> str:
        return self.current[key].where if key in self.current else ""

    def parse(self, key: str, parser: Callable[[str], T], default: Default, as_words: bool = False) -> T | Default:
        """Return a typed value. A bad one becomes a finding, so that the other checks still run."""
        if not self.get(key):
            return default
        entry = self.current[key]
        try:
            return parser(entry.words if as_words else entry.value)
        except ValueError as error:
            self.findings.error(entry.where, f"{key}={self.shown(entry)[:200]}: {error}.")
            return default

    def words(self, key: str) -> list[str]:
        return self.parse(key, split_words, list[str](), as_words=True)

    def label(self, path: Path) -> str:
        return str(path.relative_to(self.root) if path.is_relative_to(self.root) else path)

    def is_hidden(self, entry: Assignment) -> bool:
        """Return whether it is a secret, something made from one, or a `_HELPER` that one is made from."""
        if any(name in self._secret_sets for name in (entry.key, *entry.reads)):
            return True
        if any(map(secrets.is_secret, (entry.key, *entry.reads))) or _holds_secret(entry):
            return True
        return entry.key.startswith("_") and self.feeds_secret(entry.key)

    def feeds_secret(self, name: str) -> bool:
        return name in self._secret_inputs

    @cached_property
    def _secret_inputs(self) -> set[str]:
        """Values are searched only once all files are read, so that input past a limit is refused quickly."""
        made = (entry for entry in self.history if entry.reads)
        return {name for entry in made if secrets.is_secret(entry.key) or _holds_secret(entry) for name in entry.reads}

    def shown(self, entry: Assignment) -> str:
        return secrets.MASK if entry.value and self.is_hidden(entry) else entry.value

    def redacted_layers(self) -> list[Layer]:
        layers = []
        for path, layer in self.layers.items():
            text = layer.text
            hidden = {entry.span for entry in self.history if entry.file == path and self.is_hidden(entry)}
            for start, end in sorted(hidden - {(0, 0)}, reverse=True):
                text = text[:start] + secrets.MASK + "\n" * text.count("\n", start, end) + text[end:]
            layers.append(Layer(path, layer.sha256, secrets.redact_comments(text)))
        return layers

    def apply(self, path: Path, using: tuple[Path, ...] = ()) -> None:
        label, raw = self.label(path), envfile.read_bytes(path)
        text = envfile.decode_text(raw, label)
        for statement in envfile.statements(text, label, self.findings):
            self._execute(statement, str(path), f"{label}:{statement.line}", (*using, path))
        self.layers.setdefault(str(path), Layer(str(path), digest(raw), text))

    def _apply_profiles(self, profiles: list[Path]) -> None:
        earlier: dict[str, Assignment] = {}
        for path in profiles:
            first = len(self.history)
            self.apply(path)
            for entry in self.history[first:]:
                other = earlier.get(entry.key)
                builds_on_it = entry.appends or entry.key in entry.reads
                if other and other.value != entry.value and not builds_on_it:
                    self.findings.warn(entry.where, f"{entry.key} overrides the profile {other.where}.")
            earlier |= {entry.key: entry for entry in self.history[first:]}

    def _execute(self, statement: envfile.Statement, file: str, where: str, using: tuple[Path, ...]) -> None:
        try:
            entry = self._evaluate(statement, file, where)
        except ValueError as error:
            self.findings.error(where, f"{statement.key}: {error}.")
            return
        self._total_bytes += max(len(entry.value), len(entry.words)) + _BYTES_A_READ * len(entry.reads)
        if self._total_bytes > MAX_TOTAL_BYTES:
            raise ConfigError(f"{where}: by here, the values expand to more than the limit of 32 MiB in all.")
        if entry.key == "LAUNCH_USE":
            for name in entry.value.split():
                self._use(name, where, using)
        elif entry.key == "LAUNCH_UNSET":
            for key in entry.value.replace(",", " ").split():
                self._unset(key, entry)
        else:
            self.history.append(entry)
            self.current[entry.key] = entry

    def _evaluate(self, statement: envfile.Statement, file: str, where: str) -> Assignment:
        key, parts = statement.key, statement.value.parts
        reads: set[str] = set()

        def lookup(name: str, as_words: bool = False) -> str | None:
            reads.add(name)
            if name in self._forced and not (file == COMMAND_LINE and name in self.current):
                return self._forced[name]
            if earlier := self.current.get(name):
                reads.update(earlier.reads)
                return earlier.words if as_words else earlier.value
            if name in self.environ:
                self.caller_reads[name] = self.environ[name]
            return self.environ.get(name)

        expander = Expander(lookup)
        value = expander.expand(parts)
        words = Expander(lambda name: lookup(name, True), statement.value.has_bare_spaces).expand(parts)
        if statement.appends and (key in self.current or not key.startswith(_NEVER_FROM_CALLER)):
            value, words = (lookup(key) or "") + value, (lookup(key, True) or "") + words
            check_length(len(value.encode(errors="replace")))
        for name in expander.unset:
            self.findings.warn(where, f"${name} is not set, and expands to nothing. If so meant: ${{{name}-}}")
        return Assignment(
            key, value, words, file, statement.line, where, len(self.history),
            frozenset(reads), statement.appends, span=statement.span, has_unset_parts=bool(expander.unset),
        )  # fmt: skip

    def _unset(self, key: str, cause: Assignment) -> None:
        doomed = [name for name in self.current if name == key or name.startswith(f"{key}__")]
        if not doomed and key not in self.environ and (hint := did_you_mean(key, self.current)):
            self.findings.warn(cause.where, f"LAUNCH_UNSET: {key} is not set.{hint}")
        for name in {key, *doomed}:
            self.current.pop(name, None)
            order = len(self.history)
            self.history.append(Assignment(name, "", "", cause.file, cause.line, cause.where, order, removes=True))

    def _use(self, name: str, where: str, using: tuple[Path, ...]) -> None:
        beside = using[-1].parent if using else Path.cwd()
        folders = (self.root / "profiles", self.root / "configs")
        candidates = [*(folder / f"{name}.env" for folder in folders), beside / name, beside / f"{name}.env"]
        found = [path.resolve() for path in candidates if os.path.isfile(path)]
        if not found:
            hint = did_you_mean(name, itertools.chain(*map(names.files_in, folders)), 3)
            self.findings.error(where, f"LAUNCH_USE: there is no profile, config or file {name!r}.{hint}")
            return
        chain = [path.resolve() for path in using]
        self._applications += 1
        if found[0] in chain:
            cycle = " -> ".join(map(self.label, [*chain[chain.index(found[0]) :], found[0]]))
            raise ConfigError(f"{where}: LAUNCH_USE makes a cycle: {cycle}")
        if len(using) > MAX_DEPTH or self._applications > MAX_APPLICATIONS:
            limits = f"{MAX_DEPTH} levels or {MAX_APPLICATIONS} files"
            raise ConfigError(f"{where}: LAUNCH_USE goes past the limit of {limits}.")
        self._users.setdefault(found[0], set()).add(str(using[-1]) if using else COMMAND_LINE)
        if found[0].stem not in self._without and found[0] != self._left_out:
            self.apply(found[0], using)


def _holds_secret(entry: Assignment) -> bool:
    """Return whether it holds a secret, whatever its key is called."""
    if entry.key == secrets.ON_EVENT and entry.value.lstrip().startswith(("http://", "https://")):
        return True  # A webhook's token may be anywhere in its URL.
    is_command = entry.key.endswith(("_ARGS", "_CMD"))
    return bool(secrets.embedded(entry.value) or (is_command and secrets.SECRET_OPTION.search(entry.value)))


def _split_override(text: str) -> tuple[str, bool, str]:
    if not (match := re.fullmatch(r"([A-Za-z_][A-Za-z0-9_]*)(\+?)=(.*)", text, re.DOTALL)):
        raise ConfigError("--set takes KEY=VALUE, such as --set MAX_NUM_SEQS=8")
    return match[1], bool(match[2]), match[3]
