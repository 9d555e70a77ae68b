"""What a report says, in the one shape that the terminal, Markdown and HTML all render."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from launcher.sweep.report import summary, tables
from launcher.sweep.report.model import Report
from launcher.sweep.report.tables import Table

if TYPE_CHECKING:
    from launcher.sweep.report.plots import Plot

TO_DEPLOY = "To deploy it:"


@dataclass(frozen=True)
class Document:
    title: str
    sentences: list[str]  # The most important comes first.
    deploy: str
    headline: str
    findings: list[Table]
    details: list[Table]
    alarms: list[Table]  # Cron should mail these.
    plots: Callable[[], Iterable["Plot"]]  # Only a page is worth matplotlib's import.

    @property
    def answer(self) -> str:
        return " ".join(self.sentences)

    @property
    def tables(self) -> list[Table]:
        return [*self.findings, *self.details]


def of_sweep(report: Report) -> Document:
    def drawn() -> Iterable["Plot"]:
        from launcher.sweep.report.plots import plots

        return plots(report)

    return Document(
        title=f"Sweep {report.sweep['name']}",
        sentences=summary.answer_sentences(report),
        deploy=report.deploy,
        headline=tables.headline(report),
        findings=tables.findings(report),
        details=tables.details(report),
        alarms=tables.alarms(report),
        plots=drawn,
    )
