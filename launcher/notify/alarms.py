"""What is worth a page. Pure: a trouble is told once, again only if it gets worse, and then its end."""

from dataclasses import dataclass, replace
from enum import StrEnum

MOMENT = 30.0  # a degradation that passes sooner wakes nobody, and a recovery has to last as long


class Kind(StrEnum):
    """Each value completes a title, after the name and the host."""

    DEGRADED = "is degraded"
    CRASH = "crashed"
    SUPERVISOR_DEAD = "lost its supervisor"
    DOWN = "is down"
    RECOVERED = "has recovered"
    ROLLED_BACK = "was rolled back"
    REGRESSION = "found a regression"
    TEST = "can reach you"


_SEVERITY = {Kind.DEGRADED: 1, Kind.SUPERVISOR_DEAD: 2, Kind.CRASH: 3, Kind.DOWN: 4}


@dataclass(frozen=True)
class Alarm:
    """What a person has last been told of one name. It outlives runs, since another may bring the recovery."""

    severity: int = 0  # 0: all is well
    since: float = 0  # when the trouble, or its end, was told
    is_relapse: bool = False


def kind_of(state: str, streak: int, is_attended: bool) -> Kind | None:
    """What a run's new state would be told as. `is_attended`: it never came up, and someone waits for it."""
    if state == "restarting" and streak:  # a planned restart has no streak
        return Kind.CRASH
    if state == "failed" and not is_attended:
        return Kind.DOWN
    return {"degraded": Kind.DEGRADED, "ready": Kind.RECOVERED}.get(state)


def patience(alarm: Alarm, kind: Kind, stable_after: float) -> float:
    """How long a state has to last before it is told. After one false dawn, a recovery has to prove stable."""
    if kind is Kind.RECOVERED and alarm.is_relapse:
        return stable_after
    return min(MOMENT, stable_after) if kind in (Kind.DEGRADED, Kind.RECOVERED) else 0


def decide(alarm: Alarm, kind: Kind, now: float, stable_after: float) -> tuple[Alarm, bool]:
    """The alarm from now on, and whether to page."""
    if kind is Kind.RECOVERED:
        return (Alarm(since=now), True) if alarm.severity else (alarm, False)
    if kind not in _SEVERITY:
        return alarm, True
    if not alarm.severity:
        return Alarm(_SEVERITY[kind], now, is_relapse=now - alarm.since < stable_after), True
    if _SEVERITY[kind] > alarm.severity:
        return replace(alarm, severity=_SEVERITY[kind]), True
    return alarm, False
