"""What is worth a page. Pure: a trouble is told once, again only if it gets worse, and then its end."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

MOMENT = 30.0  # A degradation that passes sooner wakes nobody, and a recovery has to last as long.
TOGETHER = 60.0  # Replicas with one cause of death are found dead within this time of each other.


class Kind(StrEnum):
    """Each value completes a title, after the name and the host."""

    DEGRADED = "is degraded"
    CRASH = "crashed"
    SUPERVISOR_DEAD = "lost its supervisor"
    DOWN = "is down"
    RECOVERED = "has recovered"
    ROLLED_BACK = "was rolled back"
    NOT_ROLLED_BACK = "could not be rolled back"
    DOOR_DIED = "lost the connections at its door"
    REGRESSION = "found a regression"
    TEST = "can reach you"


_SEVERITY = {Kind.DEGRADED: 1, Kind.SUPERVISOR_DEAD: 2, Kind.CRASH: 3, Kind.DOWN: 4}


class Origin(NamedTuple):
    """The run that a trouble or a recovery comes from."""

    replica: int = 0
    replicas: int = 1
    started: float = 0
    is_retry: bool = False  # It continues an earlier run's outage, since `ensure` started it or it never served.


@dataclass(frozen=True)
class Alarm:
    """One outage, of the replicas that failed together. It outlives runs, since another may bring the recovery."""

    keys: tuple[str, ...]  # The first names its incident. The others are of earlier alarms that it has taken over.
    since: float
    is_relapse: bool = False
    severity: int = 0
    failing: tuple[int, ...] = ()
    recovered: tuple[int, ...] = ()

    def covers(self, origin: Origin) -> bool:
        """Whoever started a run after this alarm believes the outage to be over, and has to hear of the next."""
        return origin.is_retry or origin.started <= self.since

    def without(self, replica: int) -> "Alarm":
        return replace(
            self,
            failing=tuple(other for other in self.failing if other != replica),
            recovered=tuple(other for other in self.recovered if other != replica),
        )


@dataclass(frozen=True)
class Alarms:
    """What a person has been told of one name. A replica is in one alarm at most."""

    standing: tuple[Alarm, ...] = ()
    recovered_at: float = 0

    def of(self, replica: int) -> Alarm | None:
        return next((alarm for alarm in self.standing if replica in alarm.failing), None)


class Notice(NamedTuple):
    """A page that is due: the incidents that it opens or resolves, and the replicas that it is about."""

    keys: tuple[str, ...]
    replicas: tuple[int, ...] = ()
    since: float = 0


def kind_of(state: str, streak: int, is_attended: bool) -> Kind | None:
    """Return what a run's new state would be told as. `is_attended`: it never came up, and someone waits for it."""
    if state == "restarting" and streak:  # A planned restart has no streak.
        return Kind.CRASH
    if state == "failed" and not is_attended:
        return Kind.DOWN
    return {"degraded": Kind.DEGRADED, "ready": Kind.RECOVERED}.get(state)


def patience(alarm: Alarm | None, kind: Kind, stable_after: float) -> float:
    """Return how long a state has to last before it is told. After one false dawn, a recovery has to prove stable."""
    if kind is Kind.RECOVERED and alarm and alarm.is_relapse:
        return stable_after
    return min(MOMENT, stable_after) if kind in (Kind.DEGRADED, Kind.RECOVERED) else 0


def decide(
    alarms: Alarms, kind: Kind, origin: Origin, now: float, stable_after: float, new_key: str
) -> tuple[Alarms, Notice | None]:
    """Return the alarms from now on, and the page to send, if any."""
    if kind is Kind.RECOVERED:
        return _recover(alarms, origin, now)
    if kind not in _SEVERITY:
        return alarms, Notice((new_key,))
    # An alarm covers the run that raised it, even if the clock has been set back since that run's start.
    fresh = Alarm((new_key,), max(now, origin.started), is_relapse=now - alarms.recovered_at < stable_after)
    return _fail(alarms, _alarm_to_join(alarms, origin, now) or fresh, origin.replica, _SEVERITY[kind])


def _alarm_to_join(alarms: Alarms, origin: Origin, now: float) -> Alarm | None:
    if (own := alarms.of(origin.replica)) and own.covers(origin):
        return own
    recent = (alarm for alarm in reversed(alarms.standing) if abs(now - alarm.since) < TOGETHER)
    return next((alarm for alarm in recent if alarm.covers(origin)), None)


def _fail(alarms: Alarms, joined: Alarm, replica: int, severity: int) -> tuple[Alarms, Notice | None]:
    """Move the replica into `joined`, which takes over the keys of an alarm that is left with no failing replica."""
    others = [alarm.without(replica) for alarm in alarms.standing if alarm is not joined]
    alarm = replace(
        joined.without(replica),
        keys=(*joined.keys, *(key for other in others if not other.failing for key in other.keys)),
        severity=max(severity, joined.severity),
        failing=tuple(sorted({*joined.failing, replica})),
    )
    standing = sorted((*(other for other in others if other.failing), alarm), key=lambda each: each.since)
    notice = Notice(alarm.keys[:1], (replica,), alarm.since) if severity > joined.severity else None
    return replace(alarms, standing=tuple(standing)), notice


def _recover(alarms: Alarms, origin: Origin, now: float) -> tuple[Alarms, Notice | None]:
    """An alarm ends with the recovery of its last failing replica."""
    updated = [_after_recovery(alarm, origin) for alarm in alarms.standing]
    standing = tuple(alarm for alarm in updated if alarm.failing)
    if not (ended := [alarm for alarm in updated if not alarm.failing]):
        return replace(alarms, standing=standing), None
    keys = tuple(key for alarm in ended for key in alarm.keys)
    replicas = tuple(sorted(replica for alarm in ended for replica in alarm.recovered))
    return Alarms(standing, now), Notice(keys, replicas, ended[0].since)


def _after_recovery(alarm: Alarm, origin: Origin) -> Alarm:
    well = {origin.replica}
    if origin.started > alarm.since:  # A replica that the set-up no longer has would never report a recovery.
        well.update(replica for replica in alarm.failing if replica >= origin.replicas)
    return replace(
        alarm,
        failing=tuple(replica for replica in alarm.failing if replica not in well),
        recovered=(*alarm.recovered, *(replica for replica in alarm.failing if replica in well)),
    )
