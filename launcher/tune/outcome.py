"""What a stored tuning has come to."""

from dataclasses import dataclass
from functools import cached_property

from launcher.storage import Json
from launcher.sweep.judge.method import is_void
from launcher.sweep.judge.statistics import Comparison
from launcher.sweep.report.model import Report
from launcher.tune import scoring
from launcher.tune.record import Record


@dataclass(frozen=True)
class Tuned:
    report: Report  # This is the confirmation's.

    @cached_property
    def record(self) -> Record:
        return Record.of(self.report.sweep)

    @property
    def comparison(self) -> Comparison | None:
        return next((row for row in self.report.overall if row.change is not None), None)

    @property
    def objection(self) -> str:
        """Say what the finalist has done wrong in its confirmation, whatever its speed."""
        report = self.report
        own = [cell for cell in report.cells if cell["arm"] != report.control]
        if failed := next((row for row in report.quality[1:] if row.verdict == "failed"), None):
            return f"it fails the quality check: {failed.fault}"
        if invalid := next(filter(is_void, own), None):
            return f"it failed in round {invalid['round']}: {scoring.reason_of(invalid)}"
        return "" if scoring.meets_objective(report.method, own) else "it misses the objective"

    @property
    def verdict(self) -> str:
        return "better" if self.record.is_finished and self.report.winner and not self.objection else "keep"

    @property
    def settings(self) -> dict[str, str]:
        finalist = self.record.finalist
        return self.record.space.settings(finalist) if finalist and self.verdict == "better" else {}

    @property
    def change(self) -> float | None:
        return self.comparison.change if self.comparison else None

    @property
    def interval(self) -> tuple[float, float] | None:
        row = self.comparison
        return (row.low, row.high) if row and row.low is not None and row.high is not None else None

    @property
    def starts(self) -> int:
        made = {(cell["arm"], cell["round"]) for cell in self.report.cells if cell["run_id"]}
        return self.record.search_starts + len(made)

    @property
    def profile(self) -> str | None:
        return self.record.profile or None

    @property
    def deploy(self) -> str | None:
        return self.report.deploy or None

    @property
    def failures(self) -> list[str]:
        """A finalist that fails is a reason to keep the present settings, and no failure of the tuning."""
        return self.report.failures_without(self.report.sweep["arms"][1:])

    def as_json(self) -> Json:
        names = ("verdict", "settings", "change", "interval", "starts", "profile", "deploy", "failures")
        return {name: getattr(self, name) for name in names} | {"id": self.report.sweep["id"]}
