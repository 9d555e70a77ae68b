"""Going back to a change's fallback: whether that can work, and whom it has to tell."""

from contextlib import suppress

from launcher.errors import Findings, LaunchError
from launcher.lifecycle.adoption import Credentials
from launcher.lifecycle.request import Request
from launcher.notify.alarms import Kind
from launcher.notify.pages import page
from launcher.operate import displacement
from launcher.operate.snapshot import Snapshot
from launcher.state import history
from launcher.state.intent import Intent
from launcher.state.runs import Run


def with_rotated_keys(returning: Intent, its_own: Credentials, failed: Intent, newer: Credentials) -> Credentials:
    """The change's command has returned, and clients may have moved to a new key. So a rotation is not undone."""
    (secrets, environ), rotated = its_own, newer[0]
    shared = (secret.key for secret in returning.plan.secrets if secret in failed.plan.secrets)
    return secrets | {key: rotated[key] for key in shared if rotated.get(key)}, environ


def require_startable(returning: Intent, credentials: Credentials, failed: Intent) -> None:
    """Raise unless the predecessor could start once the change has stopped."""
    Request.again(returning.run, "rollback", *credentials, plan=returning.plan)
    displacement.require_room(returning.plan, list(filter(None, failed.runs)), Findings())


def store_rollback(
    snapshot: Snapshot, failed: Intent, back: Intent, credentials: dict[str, Credentials], pages: bool
) -> None:
    served = [run_id for run_id in failed.runs if snapshot.run(run_id).has_served]
    history.mark_rolled_back(map(Run, served), back.failure if pages else "")
    back.write()
    if not pages:
        return
    returning = back if back.wanted else back.restores[0]
    secrets = credentials[returning.run_id][0] if returning.run_id in credentials else None
    cause = (
        f"{failed.name} {'failed under traffic' if back.failed_run in served else 'did not come up'}: {back.failure}"
    )
    with suppress(LaunchError, OSError):
        page(Kind.ROLLED_BACK, returning.run.setup, cause, run_id=back.failed_run, secret_values=secrets)
