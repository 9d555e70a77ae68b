"""A sweep file as a grid: arms, varied keys, concurrency, context length and rounds."""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from launcher import units
from launcher.config import names
from launcher.config.names import Source
from launcher.config.settings import Settings
from launcher.errors import ConfigError, did_you_mean
from launcher.plan import options
from launcher.plan.compose import run_name
from launcher.sweep.statistics import METRICS

MAX_CELLS = 10_000
_VARY = "SWEEP_VARY_"
_PRIVATE_ADDRESS = ("HOST=127.0.0.1", "PORT=auto")


@dataclass(frozen=True)
class Arm:
    label: str
    source: Source


@dataclass(frozen=True)
class Cell:
    arm: str
    round: int
    concurrency: int
    input_tokens: int


@dataclass(frozen=True)
class Spec:
    name: str
    path: str
    arms: tuple[Arm, ...]  # the first is the control
    concurrency: tuple[int, ...]
    input_tokens: tuple[int, ...]
    output_tokens: int
    prompts: int  # for each concurrent client
    rounds: int
    metric: str
    margin: float
    bench_cmd: tuple[str, ...]
    bench_args: tuple[str, ...]
    cell_timeout: float
    deadline: float | None
    allow_same: bool

    @classmethod
    def load(cls, source: Source) -> "Spec":
        path = names.find_named(Path(source.root, "configs/sweeps"), source.name, "sweep")
        settings = Settings.load(replace(source, name=str(path)))
        options.check_names(settings)
        listed = settings.words("SWEEP_ARMS")
        if not listed:
            settings.findings.error(f"{settings.label(path)}:1", "SWEEP_ARMS is not set. Name the control first.")
        spec = cls(
            name=run_name(str(path)),
            path=str(path),
            arms=(),
            concurrency=settings.parse("SWEEP_CONCURRENCY", _each(units.positive), (1,)),
            input_tokens=settings.parse("SWEEP_INPUT_TOKENS", _each(_tokens), (1024,)),
            output_tokens=settings.parse("SWEEP_OUTPUT_TOKENS", _tokens, 256),
            prompts=settings.parse("SWEEP_PROMPTS", units.positive, 4),
            rounds=settings.parse("SWEEP_ROUNDS", units.positive, 6),
            metric=settings.parse("SWEEP_METRIC", _metric, "output_throughput"),
            margin=settings.parse("SWEEP_MARGIN", _margin, 0.02),
            bench_cmd=settings.parse("SWEEP_BENCH_CMD", options.command, (), as_words=True),
            bench_args=settings.parse("SWEEP_BENCH_ARGS", options.command, (), as_words=True),
            cell_timeout=settings.parse("SWEEP_CELL_TIMEOUT", units.seconds, 1800) or math.inf,
            deadline=settings.parse("SWEEP_DEADLINE", units.seconds, None),
            allow_same=settings.parse("SWEEP_ALLOW_SAME", units.boolean, False),
        )
        varied = {key: settings.words(key) for key in settings.current if key.startswith(_VARY)}
        varied = {key.removeprefix(_VARY): values for key, values in varied.items() if values}
        for key, entry in settings.current.items():
            if key.startswith("SWEEP_") and settings.is_hidden(entry):
                settings.findings.error(entry.where, f"{key} would put a secret in the sweep's record.")
        if spec.bench_cmd and spec.bench_args:
            message = "SWEEP_BENCH_ARGS is for `vllm bench serve` only. Put them in SWEEP_BENCH_CMD."
            settings.findings.error(settings.where("SWEEP_BENCH_ARGS"), message)
        settings.findings.raise_errors()
        count = math.prod(len(axis) for axis in (listed, *varied.values()))
        count *= len(spec.concurrency) * len(spec.input_tokens) * spec.rounds
        if count > MAX_CELLS:
            raise ConfigError(f"{settings.label(path)}: {count:,} cells are past the limit of {MAX_CELLS:,}.")
        return replace(
            spec, arms=tuple(_arms(listed, varied, replace(source, sets=_for_every_arm(settings, source)), path))
        )

    @property
    def points(self) -> list[tuple[int, int]]:
        return list(itertools.product(self.concurrency, self.input_tokens))

    def order(self, round_number: int) -> list[Arm]:
        """Each pair of rounds runs one order and its reverse, so that a steady drift cancels."""
        shift = (round_number - 1) // 2 % len(self.arms)
        rotated = [*self.arms[shift:], *self.arms[:shift]]
        return rotated if round_number % 2 else rotated[::-1]

    def starts(self) -> list[tuple[Arm, list[Cell]]]:
        turns = ((arm, number) for number in range(1, self.rounds + 1) for arm in self.order(number))
        return [(arm, [Cell(arm.label, number, *point) for point in self.points]) for arm, number in turns]


def _for_every_arm(settings: Settings, source: Source) -> tuple[str, ...]:
    """The sweep's keys that are not SWEEP_*, which would otherwise do nothing."""
    site = Settings(settings.root, settings.environ)
    if source.site:
        site.apply(Path(source.site))
    own = {entry.key: entry for entry in settings.history[len(site.history) :] if not entry.key.startswith("SWEEP_")}
    return tuple(
        f"LAUNCH_UNSET={key}"
        if entry.removes
        else f"{key}={entry.words if key.endswith(('_CMD', '_ARGS')) else entry.value}"
        for key, entry in own.items()
    )


def _arms(listed: list[str], varied: dict[str, list[str]], shared: Source, path: Path) -> Iterator[Arm]:
    labels: list[str] = []
    for name, *values in itertools.product(listed, *varied.values()):
        sets = [f"{key}={value}" for key, value in zip(varied, values, strict=True)]
        labels.append(label := " ".join([name, *sets]))
        beside = path.parent / name
        found = str(beside) if name.endswith(".env") and beside.exists() else name
        source = replace(shared, name=found, sets=(*shared.sets, *sets, *_PRIVATE_ADDRESS))
        yield Arm(label if labels.count(label) == 1 else f"{label} #{labels.count(label)}", source)


def _each(parser: Callable[[str], int]) -> Callable[[str], tuple[int, ...]]:
    def parse(text: str) -> tuple[int, ...]:
        if re.search(r"\d,\d{3}\b", text) and " " in text.replace(", ", ","):
            raise ValueError("commas could be separators or thousands; use spaces alone")
        values = tuple(map(parser, text.replace(",", " ").split()))
        if not values or len(set(values)) < len(values):
            raise ValueError("expected different values, separated by spaces")
        return values

    return parse


def _tokens(text: str) -> int:
    if text.startswith("0") or units.size(text) < 1:
        raise ValueError("expected a number of tokens from 1, such as 256 or 4K")
    return units.size(text)


def _metric(text: str) -> str:
    if text not in METRICS:
        raise ValueError(f"not a metric.{did_you_mean(text, METRICS, 3)}".rstrip(".?"))
    return text


def _margin(text: str) -> float:
    if not (match := re.fullmatch(r"(\d{1,2}(?:\.\d+)?) ?%|(0(?:\.\d+)?|\.\d+)", text)):
        raise ValueError("expected a percentage such as 2%, or a fraction such as 0.02")
    return float(match[1]) / 100 if match[1] else float(match[2])
