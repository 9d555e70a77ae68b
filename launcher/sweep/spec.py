"""A sweep file: its arms, the load's axes, the rounds, and what decides."""

import itertools
import math
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from launcher import units
from launcher.config import names
from launcher.config.names import Source
from launcher.config.settings import Settings
from launcher.errors import ConfigError, Finding
from launcher.plan import options
from launcher.plan.compose import run_name
from launcher.state import shape
from launcher.state.status import Shape
from launcher.storage import Json
from launcher.sweep import values
from launcher.sweep.judge import capacity, objective
from launcher.sweep.judge.objective import Bound
from launcher.sweep.judge.quality import QUALITY_MARGIN
from launcher.sweep.judge.statistics import Point
from launcher.sweep.lineup import Arm, Lineup
from launcher.sweep.prompts import Dataset

MAX_CELLS = 10_000
DRIFT = 0.15
TRAFFIC = "traffic"  # As SWEEP_DATASET, this stands for random prompts in the shape of the control's traffic.
_MOST_CACHED = 0.95
_LEAST_ARRIVALS, _SECONDS_OF_ARRIVALS = 32, 16
_DESCRIPTIONS = {
    "arm": "{}",
    "concurrency": "{} at once",
    "input_tokens": "{} in",
    "output_tokens": "{} out",
    "request_rate": "{:g} a second",
}


@dataclass(frozen=True)
class Cell:
    arm: str
    round: int
    concurrency: int
    input_tokens: int  # 0 means the data set's own.
    output_tokens: int | None = None  # These are set only where they are an axis.
    request_rate: float | None = None


@dataclass(frozen=True)
class Spec:
    name: str
    path: str
    arms: tuple[Arm, ...]  # The first is the control.
    concurrency: tuple[int, ...]  # For capacity, these are the ends of the range.
    input_tokens: tuple[int, ...]
    output_tokens: int  # This is the longest of the output lengths.
    prompts: int  # Each concurrent client sends this many.
    rounds: int  # No more rounds are made.
    metric: str
    margin: float
    bench_cmd: tuple[str, ...]
    bench_args: tuple[str, ...]
    cell_timeout: float
    deadline: float | None
    allow_same: bool
    least_rounds: int = 0  # 0 means the number is fixed.
    output_lengths: tuple[int, ...] = ()  # This is empty unless there are several.
    request_rates: tuple[float, ...] = ()
    objective: tuple[Bound, ...] = ()
    dataset: Dataset | None = None
    quality_margin: float | None = QUALITY_MARGIN  # None means no check.
    drift: float = DRIFT
    fixes_output_length: bool = False  # The benchmark is known to ask for exactly the cell's output tokens.
    traffic: Shape | None = None  # The load was made to this shape.
    cached_share: float = 0  # All the prompts of a cell begin alike, for this share of their length.
    warnings: tuple[Finding, ...] = ()

    @classmethod
    def load(cls, source: Source, traffic: Shape | None = None) -> "Spec":
        """A sweep that is resumed gives the `traffic` that it began with."""
        path = find_file(source.root, source.name)
        settings = Settings.load_layers(replace(source, name=str(path)))
        options.check_names(settings)
        lineup = Lineup.read(settings, source, path)
        if settings.get("SWEEP_DATASET") == TRAFFIC and lineup.listed:
            control = run_name(lineup.listed[0])
            if not (traffic := traffic or shape.of_name(control)):
                settings.findings.error(settings.where("SWEEP_DATASET"), f"No traffic of {control} is recorded here.")
        spec = read(settings, path, traffic if settings.get("SWEEP_DATASET") == TRAFFIC else None)
        count = lineup.count * math.prod(map(len, spec._axes())) * spec.rounds
        count *= capacity.MOST_PROBES if spec.searches else 1
        if count > MAX_CELLS:
            raise ConfigError(f"{settings.label(path)}: {count:,} cells are past the limit of {MAX_CELLS:,}.")
        return replace(spec, arms=lineup.arms())

    @property
    def searches(self) -> bool:
        return self.metric == "capacity"

    @property
    def minds_latency(self) -> bool:
        return bool(self.objective) or not self.metric.endswith("_throughput")

    @property
    def has_own_lengths(self) -> bool:
        """Return whether a data set, and not SWEEP_INPUT_TOKENS, decides how long the prompts are."""
        return bool(self.dataset) or not dataset_in(self.bench_args).startswith("random")

    def _axes(self) -> list[Point]:
        further = [self.output_lengths or (None,), self.request_rates or (None,)]
        axes: list[Point] = [(0,) if self.searches else self.concurrency, self.input_tokens]
        return axes + (further if self.output_lengths or self.request_rates else [])

    @property
    def points(self) -> list[Point]:
        return list(itertools.product(*self._axes()))

    def order(self, round_number: int, labels: Collection[str] | None = None) -> list[Arm]:
        """Each pair of rounds runs one order and its reverse, so that a steady drift cancels."""
        arms = [arm for arm in self.arms if labels is None or arm.label in labels]
        shift = (round_number - 1) // 2 % len(arms)
        rotated = [*arms[shift:], *arms[:shift]]
        return rotated if round_number % 2 else rotated[::-1]

    def starts(self) -> list[tuple[Arm, list[Cell]]]:
        """List all of them, as if no arm were decided early. A search is one cell, with a concurrency of 0."""
        turns = ((arm, number) for number in range(1, self.rounds + 1) for arm in self.order(number))
        return [(arm, [Cell(arm.label, number, *point) for point in self.points]) for arm, number in turns]

    def facts(self) -> Json:
        """Return the spec as it is stored."""
        plain = {key: value for key, value in vars(self).items() if key not in ("cell_timeout", "warnings")}
        return plain | {
            "arms": [arm.label for arm in self.arms],
            "without": {arm.label: arm.without for arm in self.arms if arm.without},
            "dataset": self.dataset and asdict(self.dataset),
            "traffic": self.traffic and asdict(self.traffic),
            "deploy": {arm.label: arm.deploy for arm in self.arms if arm.deploy},
        }


def describe(cell: Json) -> str:
    """Describe its arm and its load, without what it leaves open."""
    return ", ".join(text.format(cell[key]) for key, text in _DESCRIPTIONS.items() if cell.get(key))


def dataset_in(bench_args: Collection[str]) -> str:
    """Return the data set that the benchmark's own arguments name."""
    words = [part for word in bench_args for part in word.split("=", 1)]
    named = [name for flag, name in itertools.pairwise(words) if flag.replace("_", "-") == "--dataset-name"]
    return named[-1] if named else "random"


def find_file(root: str, name: str) -> Path:
    return names.find_named(Path(root, "configs/sweeps"), name, "sweep")


def read(settings: Settings, path: Path, traffic: Shape | None) -> Spec:
    """Return it without arms. The `traffic` gives the load where the settings leave it open."""
    spec = _parsed(settings, path, traffic)
    for key, entry in settings.current.items():
        if key.startswith("SWEEP_") and settings.is_hidden(entry):
            settings.findings.error(entry.where, f"{key} would put a secret in the sweep's record.")
    if not settings.findings.failed:
        _check_together(spec, settings)
    settings.findings.raise_errors()
    return replace(spec, warnings=tuple(settings.findings))


def _parsed(settings: Settings, path: Path, traffic: Shape | None) -> Spec:
    usual = traffic or Shape(requests=0, input_tokens=1024, output_tokens=256, concurrency=1, cached_share=None)
    is_range = bool(values.RANGE.fullmatch(settings.get("SWEEP_CONCURRENCY")))
    metric = settings.parse("SWEEP_METRIC", values.metric, "capacity" if is_range else "output_throughput")
    least_rounds, rounds = settings.parse("SWEEP_ROUNDS", values.rounds, (0, 6))
    outputs = settings.parse("SWEEP_OUTPUT_TOKENS", values.each(values.tokens), (usual.output_tokens,))
    rates = settings.parse("SWEEP_REQUEST_RATE", values.each(values.rate), ())
    folders = [path.parent, settings.root, Path.cwd()]
    dataset = settings.parse("SWEEP_DATASET", lambda text: Dataset.find(text, folders), None)
    dataset = None if dataset in (Dataset("random"), Dataset(TRAFFIC)) else dataset
    usual_input = 0 if dataset else usual.input_tokens
    is_own_length = settings.get("SWEEP_BENCH_ARGS") or (dataset and not dataset.path)
    fixes_length = settings.get("SWEEP_OUTPUT_TOKENS") if settings.get("SWEEP_BENCH_CMD") else not is_own_length
    clients, prompts = usual.concurrency, 4
    if rates and not settings.get("SWEEP_CONCURRENCY"):  # Each request gets a client, so that no arrival waits.
        clients, prompts = max(_LEAST_ARRIVALS, math.ceil(_SECONDS_OF_ARRIVALS * max(rates))), 1
    return Spec(
        name=run_name(str(path)),
        path=str(path),
        arms=(),
        concurrency=settings.parse("SWEEP_CONCURRENCY", values.concurrency, (clients,)),
        input_tokens=settings.parse("SWEEP_INPUT_TOKENS", values.each(values.tokens), (usual_input,)),
        output_tokens=max(outputs),
        prompts=settings.parse("SWEEP_PROMPTS", units.positive, prompts),
        rounds=rounds,
        metric=metric,
        margin=settings.parse("SWEEP_MARGIN", values.fraction, capacity.RESOLUTION if is_range else 0.02),
        bench_cmd=settings.parse("SWEEP_BENCH_CMD", options.command, (), as_words=True),
        bench_args=settings.parse("SWEEP_BENCH_ARGS", options.command, (), as_words=True),
        cell_timeout=settings.parse("SWEEP_CELL_TIMEOUT", units.seconds, 1800) or math.inf,
        deadline=settings.parse("SWEEP_DEADLINE", units.seconds, None),
        allow_same=settings.parse("SWEEP_ALLOW_SAME", units.boolean, False),
        least_rounds=least_rounds,
        output_lengths=outputs if len(outputs) > 1 else (),
        request_rates=rates,
        objective=settings.parse("SWEEP_OBJECTIVE", objective.parse, ()),
        dataset=dataset,
        quality_margin=settings.parse("SWEEP_QUALITY_MARGIN", values.fraction_or_off, QUALITY_MARGIN),
        drift=settings.parse("SWEEP_DRIFT", values.fraction, DRIFT),
        fixes_output_length=bool(fixes_length),
        traffic=traffic,
        cached_share=0 if dataset else min(usual.cached_share or 0, _MOST_CACHED),
    )


def _check_together(spec: Spec, settings: Settings) -> None:
    def refuse(key: str, message: str) -> None:
        settings.findings.error(settings.where(key) or settings.where("SWEEP_CONCURRENCY"), message)

    if spec.bench_cmd and spec.bench_args:
        refuse("SWEEP_BENCH_ARGS", "SWEEP_BENCH_ARGS is for `vllm bench serve` only. Put them in SWEEP_BENCH_CMD.")
    if spec.searches != bool(values.RANGE.fullmatch(settings.get("SWEEP_CONCURRENCY"))):
        message = "SWEEP_METRIC=capacity searches a range such as SWEEP_CONCURRENCY=1-256. Other metrics take a list."
        refuse("SWEEP_METRIC", message)
    if spec.searches and not spec.objective:
        refuse("SWEEP_METRIC", "A search for capacity needs a SWEEP_OBJECTIVE, such as 'p99_ttft_ms<=2000'.")
    if spec.searches and spec.request_rates:
        refuse("SWEEP_REQUEST_RATE", "A fixed rate would hide the capacity. For rates, use SWEEP_METRIC=goodput.")
    if spec.metric == "goodput" and not objective.request_limits(spec.objective):
        refuse("SWEEP_METRIC", "Goodput needs a SWEEP_OBJECTIVE on ttft, tpot or e2el, such as 'p99_ttft_ms<=2000'.")
    if spec.has_own_lengths and settings.get("SWEEP_INPUT_TOKENS"):
        message = "SWEEP_INPUT_TOKENS does nothing here, since the data set has its own lengths."
        settings.findings.warn(settings.where("SWEEP_INPUT_TOKENS"), message)
    if spec.dataset and 0 < spec.dataset.count < (needed := max(spec.concurrency) * spec.prompts):
        message = f"The widest cell sends {needed} prompts, and {spec.dataset.name} has {spec.dataset.count}."
        settings.findings.warn(settings.where("SWEEP_DATASET"), f"{message} The prefix cache will serve the repeats.")
