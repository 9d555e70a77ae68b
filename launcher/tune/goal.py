"""What a tuning is for: its load, its metric and its benchmark, as a sweep without arms."""

from dataclasses import dataclass, replace
from pathlib import Path

from launcher.config.names import Source
from launcher.config.settings import Settings
from launcher.errors import ConfigError
from launcher.plan import options
from launcher.state.status import Shape
from launcher.sweep import values
from launcher.sweep.judge.capacity import MOST_CLIENTS
from launcher.sweep.judge.quality import QUALITY_MARGIN
from launcher.sweep.spec import TRAFFIC, Spec, find_file, read

_LOAD = {
    "--input-tokens": "SWEEP_INPUT_TOKENS",
    "--output-tokens": "SWEEP_OUTPUT_TOKENS",
    "--concurrency": "SWEEP_CONCURRENCY",
}
_KEYS = _LOAD | {"--objective": "SWEEP_OBJECTIVE", "--metric": "SWEEP_METRIC"}
_CLIENTS_ON_A_GPU, _CLIENTS_ON_A_CPU = 1024, 64  # A search for capacity may go this far at least.
_HEADROOM = 16


@dataclass(frozen=True)
class Goal:
    """The options, as they were typed."""

    input_tokens: int | str | None = None
    output_tokens: int | str | None = None
    concurrency: int | str | None = None
    objective: str | None = None
    metric: str | None = None
    sweep: str | None = None

    def settings(self, source: Source, sweep_sets: list[str]) -> Settings:
        """Return the sweep file's keys, under those of the command line."""
        settings = Settings(Path(source.root), {})
        if self.sweep:
            settings = Settings.load_layers(Source(str(self._path(source)), source.root, source.site))
            for key, entry in settings.current.items():
                if entry.file == str(self._path(source)) and not key.startswith(("SWEEP_", "_")):
                    settings.findings.warn(entry.where, f"{key} is left out, since a set-up is tuned as it serves.")
        for assignment in (*sweep_sets, f"SWEEP_ARMS={source.name}", "SWEEP_ROUNDS=1"):
            settings.override(assignment)
        for option, key in _KEYS.items():
            if (value := getattr(self, option.removeprefix("--").replace("-", "_"))) is not None:
                settings.override(f"{key}={value}", option)
        options.check_names(settings)
        return settings

    def _path(self, source: Source) -> Path:
        return find_file(source.root, self.sweep) if self.sweep else Path("tune")

    def spec(self, name: str, source: Source, settings: Settings, traffic: Shape | None, has_gpu: bool) -> Spec:
        if self.sweep and settings.get("SWEEP_DATASET") != TRAFFIC:
            traffic = None
        elif not traffic:
            _require_load(name, settings)
        if settings.get("SWEEP_OBJECTIVE") and not settings.get("SWEEP_METRIC") and (self.objective or not self.sweep):
            settings.override("SWEEP_METRIC=capacity", "--objective")
        if settings.get("SWEEP_METRIC") == "capacity" and not values.RANGE.fullmatch(settings.get("SWEEP_CONCURRENCY")):
            usual = settings.parse("SWEEP_CONCURRENCY", values.concurrency, (traffic.concurrency if traffic else 1,))
            most = max(_HEADROOM * max(usual), _CLIENTS_ON_A_GPU if has_gpu else _CLIENTS_ON_A_CPU)
            settings.override(f"SWEEP_CONCURRENCY=1-{min(most, MOST_CLIENTS)}", "--concurrency")
        spec = read(settings, self._path(source), traffic)
        margin = QUALITY_MARGIN if spec.quality_margin is None else spec.quality_margin  # A winner is always checked.
        return replace(spec, name=sweep_name(name), quality_margin=margin)


def sweep_name(name: str) -> str:
    return f"tune.{name}"


def _require_load(name: str, settings: Settings) -> None:
    """Settings that are tuned for a guessed load would be proven for nothing."""
    implied = {
        "--input-tokens": settings.get("SWEEP_DATASET") not in ("", "random", TRAFFIC),
        "--concurrency": bool(settings.get("SWEEP_REQUEST_RATE"))
        or (bool(settings.get("SWEEP_OBJECTIVE")) and settings.get("SWEEP_METRIC") in ("", "capacity")),
    }
    if missing := [option for option, key in _LOAD.items() if not (settings.get(key) or implied.get(option))]:
        raise ConfigError(
            f"No traffic of {name} is recorded here, so the load is not known. "
            f"Let it serve its clients first, or give {', '.join(missing)}."
        )
