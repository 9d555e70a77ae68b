"""Whether an engine's answers are garbage, by what is impossible or by this Plan's earlier answer."""

from contextlib import suppress

from launcher import storage
from launcher.engines import probes
from launcher.errors import LaunchError
from launcher.supervise.context import Context


def garbage(context: Context, timeout: float, rank: int | None = None) -> str:
    """Asks for a sample, and blocks. The first sound one is kept for later runs."""
    sample = context.api.sample(timeout, rank)
    known_as = storage.digest([context.plan.essence(), context.current.model_revision])
    path, earlier = storage.state_dir() / "answers" / f"{known_as[:32]}.json", None
    with suppress(OSError, LaunchError, TypeError):
        earlier = storage.decode(probes.Answer, storage.read_json(path))
    found = probes.garbage(sample, earlier)
    if sample.is_varied and not (earlier or found):
        with suppress(OSError):
            storage.write_json(path, sample, durable=False)
    return context.redact(found)
