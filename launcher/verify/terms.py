"""On what terms a start is verified: against which results, when, and what a loss means."""

from dataclasses import dataclass, replace
from enum import StrEnum, auto

from launcher import storage
from launcher.state.runs import RETURNS, Run
from launcher.state.status import Status
from launcher.verify import results
from launcher.verify.results import Results


class Mode(StrEnum):
    REFUSE = auto()  # The checks come before traffic, and a loss ends the start.
    DEGRADE = auto()  # They come before traffic too. Nothing else could serve, so a loss only degrades the run.
    AFTERWARDS = auto()  # Clients are waiting, so the engine serves first.
    SKIP = auto()


@dataclass(frozen=True)
class Terms:
    """They are part of a run's record, so that the predecessor need not be alive."""

    mode: Mode = Mode.AFTERWARDS
    baseline: Results | None = None
    plan: str = ""  # This is the Plan's digest. A node sees only its share of the Plan, and so is told.
    run_id: str = ""
    restarts: int = 0


def recorded(run: Run) -> Terms:
    return storage.decode(Terms, run.read_record().terms or {})


def baseline_from(run: Run) -> Results | None:
    """A run that never served hands on what it was held to."""
    status = run.read_status()
    return results.of_run(run, status) if status.ready_at else recorded(run).baseline


def of_repeat(run: Run, verb: str) -> Terms:
    """Return the terms of a new run with this one's Plan. What was refused is not let in by a retry."""
    if not (status := run.read_status()).ready_at:
        return recorded(run)
    mode = Mode.AFTERWARDS if verb in RETURNS else Mode.DEGRADE if verb == "restart" else Mode.REFUSE
    return Terms(mode, results.of_run(run, status))


def of_start(run: Run, status: Status, is_skipped: bool) -> Terms:
    """Return the terms of the start that a run is making now."""
    terms, record = recorded(run), run.read_record()
    if status.ready_at:
        mode = Mode.AFTERWARDS if status.streak else Mode.DEGRADE
        terms = replace(terms, mode=mode, baseline=results.of_run(run, status))
    else:
        if terms.mode is Mode.DEGRADE and record.overlaps:  # The predecessor still serves, and can stay.
            terms = replace(terms, mode=Mode.REFUSE)
        own = results.stored(status)
        if own and not own.losses:  # A sleeping standby has passed the checks before this engine.
            terms = replace(terms, baseline=own)
    if not record.is_node_run:
        terms = replace(terms, plan=results.plan_digest(run.setup), run_id=run.id, restarts=status.restarts)
    return replace(terms, mode=Mode.SKIP) if is_skipped else terms
