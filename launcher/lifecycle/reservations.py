"""Keeping a displaced run's GPUs and ports, in case it has to come back."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from launcher.host import leases
from launcher.host.leases import Lease
from launcher.host.processes import Identity
from launcher.plan import placement
from launcher.state.runs import Run, readable

_FOR_A_ROLLBACK = "-reserved"  # This ends the id of a reservation that an operation made. A sweep's also has its pid.


def split_leases(leaving: Iterable[str], returning: Iterable[str] = ()) -> tuple[list[Lease], list[Lease]]:
    """Return the leases to respect, and those that count as free. The places kept for `returning` runs may be taken."""
    own, leaving = Identity.own(), set(leaving)
    # What was reserved while a run started yields to whoever displaces that run in turn.
    earlier = (run_id for run in readable(map(Run, leaving)) for run_id in run.read_record().previous)
    yielding = {run_id + _FOR_A_ROLLBACK for run_id in (*returning, *earlier)}

    def yields(lease: Lease) -> bool:
        return lease.id in yielding if lease.id.endswith(_FOR_A_ROLLBACK) else own in lease.holders

    held = [lease for lease in leases.live() if not (lease.is_reservation and yields(lease))]
    return [lease for lease in held if lease.id not in leaving], [lease for lease in held if lease.id in leaving]


def reserve(displaced: Iterable[Run], candidate: Identity | None = None) -> None:
    """Keep these runs' GPUs and ports while this process lives, or the supervisor of the run that displaces them."""
    for run in readable(displaced):
        suffix = _FOR_A_ROLLBACK if candidate else f"{_FOR_A_ROLLBACK}-{os.getpid()}"
        lease = placement.lease_for(run.plan, run.placement, run.id + suffix, run.id)
        with suppress(OSError):  # A colleague's stands there already.
            leases.write(replace(lease, holders=tuple(filter(None, (candidate, Identity.own()))), is_reservation=True))


def release_reservations() -> None:
    """Release the reservations of this process's sweep."""
    for lease in leases.live():
        if lease.is_reservation and not lease.id.endswith(_FOR_A_ROLLBACK) and Identity.own() in lease.holders:
            leases.release(lease.id)


def keep_places_only_for(returning: set[str]) -> None:
    for lease in leases.live():
        if lease.id == lease.group + _FOR_A_ROLLBACK and lease.group not in returning and Run(lease.group).exists:
            leases.release(lease.id)
